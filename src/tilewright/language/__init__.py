"""Text in and text out, around a compiled decoder. The libraries for it are the extra `chat`."""

from __future__ import annotations

import os
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

from tilewright.compiler import compile
from tilewright.errors import Error, InputError
from tilewright.language.replies import Replies
from tilewright.language.sampling import TEMPERATURE, TOP_P, Sampler
from tilewright.language.sources import local_path
from tilewright.language.text import checked_stops, until_stop
from tilewright.options import Bits
from tilewright.runtime.shield import shielded

_LIBRARIES = ("huggingface_hub", "jinja2", "tokenizers")


@dataclass
class Usage:
    """What a reply has taken so far. The time to its first token is the prompt's."""

    prompt_tokens: int = 0
    reused_tokens: int = 0
    """Those of the prompt that were in the cache."""
    prompt_seconds: float = 0
    reply_tokens: int = 0
    reply_seconds: float = 0


class LanguageModel:
    """A GGUF file, a Transformers folder, a name on Hugging Face's hub, or `hub/name:file.gguf`.

    It keeps the KV cache of its last call, and a call reuses any prefix that it shares with that.
    Threads that call it at once share its steps.
    """

    def __init__(
        self,
        source: str | os.PathLike[str],
        precision: Bits = 8,
        threads: int | None = None,
        *,
        cache: bool = True,
    ) -> None:
        if missing := [name for name in _LIBRARIES if not find_spec(name)]:
            raise Error(f"a language model needs {missing[0]}: install tilewright[chat]")
        from tilewright.language.vocabulary import read_vocabulary

        path = local_path(source)
        # The tokenizer is built while this thread waits for the weights to be hashed and read.
        with shielded(), ThreadPoolExecutor(1, "tilewright-tokenizer") as pool:
            vocabulary = pool.submit(read_vocabulary, path)
            model = compile(
                path,
                precision=precision,
                threads=threads,
                cache=cache,
                shapes={"input_ids": (1, None)},
                outputs=["logits[:, -1]"],
            )
        self._vocabulary = vocabulary.result()
        self._replies = Replies(model)
        self.context = int(model.metadata["context"])
        """The most tokens that a prompt and its reply can have together."""
        self.usage = Usage()
        """Of the latest reply."""

    def generate(
        self,
        prompt: str,
        *,
        max_tokens: int | None = None,
        temperature: float = TEMPERATURE,
        top_p: float = TOP_P,
        top_k: int | None = None,
        stop: str | Sequence[str] | None = None,
        seed: int | None = None,
    ) -> Iterator[str]:
        """The text that continues `prompt`, piece by piece."""
        sampler, stops = Sampler(max_tokens, temperature, top_p, top_k, seed), checked_stops(stop)
        tokens = self._vocabulary.encode(prompt, add_special_tokens=True)
        return until_stop(self._vocabulary.pieces(self._reply(tokens, sampler), tokens), stops)

    def chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        *,
        max_tokens: int | None = None,
        temperature: float = TEMPERATURE,
        top_p: float = TOP_P,
        top_k: int | None = None,
        stop: str | Sequence[str] | None = None,
        seed: int | None = None,
    ) -> Iterator[str]:
        """The assistant's answer to `messages`, which each have a `role` and a `content`."""
        sampler, stops = Sampler(max_tokens, temperature, top_p, top_k, seed), checked_stops(stop)
        tokens = self._vocabulary.encode(self._vocabulary.prompt_for(messages))
        return until_stop(self._vocabulary.pieces(self._reply(tokens, sampler)), stops)

    def _reply(self, prompt: list[int], sampler: Sampler) -> Iterator[int]:
        if not prompt:
            raise InputError("the prompt is empty")
        self._require_room(len(prompt))
        self.usage = usage = Usage(prompt_tokens=len(prompt))
        return self._sampled(list(prompt), sampler, usage)

    def _sampled(self, tokens: list[int], sampler: Sampler, usage: Usage) -> Iterator[int]:
        with self._replies.open() as reply:
            while usage.reply_tokens != sampler.max_tokens:
                self._require_room(len(tokens))
                began = time.perf_counter()
                tokens.append(sampler.choose(self._replies.logits_after(reply, tokens)))
                seconds = time.perf_counter() - began
                if usage.reply_tokens:
                    usage.reply_seconds += seconds
                else:
                    usage.reused_tokens, usage.prompt_seconds = reply.reused, seconds
                usage.reply_tokens += 1
                if tokens[-1] in self._vocabulary.ends:
                    return
                yield tokens[-1]

    def _require_room(self, count: int) -> None:
        if count >= self.context:
            raise InputError(
                f"the context is full: the model holds {self.context} tokens, "
                f"and the text has {count} with more to come"
            )
