"""What turns text into a model's tokens and back: its tokenizer and its chat template."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from tilewright.errors import Error, InputError
from tilewright.frontends.checkpoints.files import Files
from tilewright.frontends.checkpoints.gguf import read_container
from tilewright.frontends.checkpoints.settings import Settings
from tilewright.frontends.common.errors import located
from tilewright.language.gguf_tokenizer import tokenizer_of
from tilewright.language.templates import render
from tilewright.records import record

_ENDS_OF_TURNS = {"<|endoftext|>", "<|im_end|>", "<|eot_id|>", "<|end|>", "<end_of_turn>"}
"""Special tokens that end a reply, though many files list only the end of a document."""

_UNFINISHED = "\N{REPLACEMENT CHARACTER}"


@record(eq=False)
class Vocabulary:
    tokenizer: Tokenizer
    template: str
    named_tokens: Mapping[str, str]
    ends: frozenset[int]

    def encode(self, text: str, add_special_tokens: bool = False) -> list[int]:
        try:
            str.encode(text)
        except (TypeError, UnicodeError):
            raise InputError(f"a prompt must be a string of Unicode, not {text!a:.80}") from None
        return list(self.tokenizer.encode(text, add_special_tokens=add_special_tokens).ids)

    def prompt_for(self, messages: Sequence[Mapping[str, Any]]) -> str:
        if not self.template:
            raise Error("the model has no chat template, so it can only continue text: `generate`")
        return render(self.template, messages, self.named_tokens)

    def pieces(self, tokens: Iterable[int], before: Sequence[int] = ()) -> Iterator[str]:
        """Their text, in whole characters. A token's text can depend on the one before it."""
        shown, waiting = list(before), []
        for token in tokens:
            waiting.append(token)
            text = self.tokenizer.decode(shown + waiting)[len(self.tokenizer.decode(shown)) :]
            if text and not text.endswith(_UNFINISHED):
                yield text
                shown, waiting = waiting, []


def read_vocabulary(path: Path) -> Vocabulary:
    # `tokenizers` raises nothing more particular.
    with located(f"the tokenizer of {path}", Exception):
        return _of_folder(Files(path)) if path.is_dir() else _of_gguf(Files(path))


def _of_gguf(files: Files) -> Vocabulary:
    keys, _ = read_container(files)
    tokenizer, settings = tokenizer_of(keys), Settings(keys, "tokenizer.ggml.")
    ids = {x: settings.get(f"{x}_token_id", int, -1) for x in ("bos", "eos", "eot", "eom")}
    named = {f"{x}_token": tokenizer.id_to_token(i) for x, i in ids.items() if i >= 0}
    template = Settings(keys).get("tokenizer.chat_template", str, "")
    ends = _ends(tokenizer, [ids["eos"], ids["eot"], ids["eom"]])
    return Vocabulary(tokenizer, template, {x: text or "" for x, text in named.items()}, ends)


def _of_folder(files: Files) -> Vocabulary:
    tokenizer = Tokenizer.from_buffer(files.read("tokenizer.json"))
    tokenizer.no_truncation()
    tokenizer.no_padding()
    names = ("tokenizer_config.json", "generation_config.json", files.first)
    own, *others = (files.json(name) if files.has(name) else {} for name in names)
    named = {
        name: x["content"] if isinstance(x, dict) else x
        for name, x in own.items()
        if name.endswith("_token") and isinstance(x, dict | str)
    }
    template = own.get("chat_template") or ""
    if files.has("chat_template.jinja"):
        template = files.read("chat_template.jinja").decode()
    elif isinstance(template, list):
        template = {x["name"]: x["template"] for x in template}.get("default", "")
    listed = [tokenizer.token_to_id(named.get("eos_token", ""))]
    for ids in (config.get("eos_token_id") for config in others):
        listed += ids if isinstance(ids, list) else [ids]
    return Vocabulary(tokenizer, template, named, _ends(tokenizer, listed))


def _ends(tokenizer: Tokenizer, listed: Iterable[int | None]) -> frozenset[int]:
    added = tokenizer.get_added_tokens_decoder().items()
    usual = (number for number, token in added if token.content in _ENDS_OF_TURNS)
    return frozenset(x for x in (*listed, *usual) if x is not None)
