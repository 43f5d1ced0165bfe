"""Chat templates, rendered as Transformers does. One is a stranger's code, so it has a sandbox."""

import json
import time
from collections.abc import Mapping, Sequence
from functools import lru_cache, partial
from typing import Any, NoReturn

from jinja2 import Template, TemplateError
from jinja2.sandbox import ImmutableSandboxedEnvironment

from tilewright.errors import InputError


def render(template: str, messages: Sequence[Mapping[str, Any]], tokens: Mapping[str, str]) -> str:
    """The prompt for the assistant's next turn. `tokens` has the likes of `bos_token`."""
    if (
        not isinstance(messages, list | tuple)
        or not messages
        or not all(map(_is_message, messages))
    ):
        example = "[{'role': 'user', 'content': 'Hello'}]"
        raise InputError(f"messages must be a list such as {example}, not {messages!r:.80}")
    try:
        return _compiled(template).render(
            tokens, messages=messages, add_generation_prompt=True, tools=None, documents=None
        )
    except Exception as error:  # A template can raise whatever Python's operators do.
        raise InputError(f"the model's chat template fails on these messages: {error}") from None


def _is_message(message: object) -> bool:
    keys = ("role", "content")
    return isinstance(message, Mapping) and all(isinstance(message.get(x), str) for x in keys)


@lru_cache(maxsize=4)
def _compiled(template: str) -> Template:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = partial(json.dumps, ensure_ascii=False)
    functions = {"raise_exception": _refuse, "strftime_now": lambda layout: time.strftime(layout)}
    return environment.from_string(template, functions)


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)
