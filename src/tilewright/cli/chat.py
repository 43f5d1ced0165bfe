"""`tilewright chat`."""

from __future__ import annotations

import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from tilewright.cli import options
from tilewright.cli.terminal import printable

if TYPE_CHECKING:
    from tilewright.language import Usage

_CONTROL_CODES = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_SOURCE = "A .gguf file, a Transformers folder, a name on the hub, or hub/name:file.gguf."


def chat(
    source: Annotated[str, Argument(metavar="SOURCE", help=_SOURCE)],
    system: Annotated[str | None, Option(help="A system prompt.")] = None,
    max_tokens: Annotated[int | None, Option(min=0, help="The most in one reply.")] = None,
    temperature: Annotated[float, Option(min=0, help="0 takes the likeliest token.")] = 0.7,
    top_p: Annotated[float, Option(min=0, max=1, help="The probability to draw from.")] = 0.9,
    top_k: Annotated[int | None, Option(min=0, help="The most tokens to draw from.")] = None,
    stop: Annotated[list[str] | None, Option(help="Text that ends a reply.")] = None,
    seed: Annotated[int | None, Option(min=0, help="Makes the draws repeatable.")] = None,
    stats: Annotated[bool, Option("--stats", help="Print tokens a second.")] = False,
    precision: options.Precision = "8",
    threads: options.Threads = None,
    cache: options.Cache = True,
) -> None:
    """Chats with a language model. Each line of standard input is a turn."""
    from tilewright.language import LanguageModel

    model = LanguageModel(source, options.parse_precision(precision), threads, cache=cache)
    messages = [] if system is None else [{"role": "system", "content": system}]
    for turn in _turns():
        messages.append({"role": "user", "content": turn})
        reply = model.chat(
            messages,
            max_tokens=max_tokens,
            temperature=temperature,
            top_p=top_p,
            top_k=top_k,
            stop=stop,
            seed=seed,
        )
        messages.append({"role": "assistant", "content": _shown(reply)})
        if stats:
            print(_speeds(model.usage), file=sys.stderr)


def _turns() -> Iterator[str]:
    is_typed = sys.stdin.isatty() and sys.stdout.isatty()
    if is_typed:
        with suppress(ImportError):  # Windows edits lines by itself.
            import readline  # noqa: F401
    with suppress(EOFError):
        while True:
            if line := input("> " if is_typed else "").strip():
                yield line


def _shown(reply: Iterator[str]) -> str:
    """Prints it as it comes, until it ends or Ctrl-C ends it."""
    text = ""
    try:
        for piece in reply:
            text += piece
            print(_CONTROL_CODES.sub(lambda code: printable(code[0]), piece), end="", flush=True)
    except KeyboardInterrupt:
        pass
    finally:
        print(flush=True)
    return text


def _speeds(usage: Usage) -> str:
    def rate(tokens: int, seconds: float) -> str:
        return f" at {tokens / seconds:.1f} tokens/s" if seconds else ""

    read = usage.prompt_tokens - usage.reused_tokens
    return (
        f"read {read} tokens{rate(read, usage.prompt_seconds)}, reused {usage.reused_tokens}, "
        f"wrote {usage.reply_tokens}{rate(usage.reply_tokens - 1, usage.reply_seconds)}"
    )
