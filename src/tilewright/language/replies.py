"""Lets the replies that threads want from one model share its steps (continuous batching).

There is no thread for that. Whichever caller finds no step under way takes one, for all who wait.
Only that caller touches a stream, so a reply may end at any moment.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from tilewright.errors import Error
from tilewright.language.sampling import Logits
from tilewright.runtime.model import Model
from tilewright.runtime.stream import Stream

TOKENS_AT_ONCE = 512
"""A longer prompt is read in parts, which bounds the workspace."""

MOST_PATIENCE = 0.025
"""In seconds: how long a step waits for those of the last, who are choosing their tokens."""


@dataclass(eq=False)
class Cache:
    stream: Stream
    tokens: list[int] = field(default_factory=list)
    """The stream has read a prefix of these, wherever a call was interrupted."""

    def shared_length(self, tokens: list[int]) -> int:
        length = min(len(tokens), self.stream.length)
        if tokens[:length] == self.tokens[:length]:
            return length
        return next(i for i in range(length) if tokens[i] != self.tokens[i])


@dataclass(eq=False)
class Reply:
    tokens: list[int] = field(default_factory=list)
    logits: Logits | None = None
    """Those that follow the tokens, once they are known."""
    cache: Cache | None = None
    reused: int = 0
    """How many tokens of its prompt were in a cache."""
    thread: int = 0


class Replies:
    """It has as many caches as it has had replies at once."""

    def __init__(self, model: Model) -> None:
        self._model, self._changed = model, threading.Condition()
        self._open: set[Reply] = set()
        self._caches: list[Cache] = []
        """The one that a reply took longest ago is first."""
        self._waiting: list[Reply] = []
        self._stepping: Reply | None = None
        self._expected: set[Reply] = set()
        self._deadline = 0.0

    @contextmanager
    def open(self) -> Iterator[Reply]:
        reply = Reply()
        try:
            with self._changed:
                self._open.add(reply)
            yield reply
        finally:
            with self._changed:
                self._open.discard(reply)
                self._expected.discard(reply)
                self._changed.notify_all()

    def logits_after(self, reply: Reply, tokens: list[int]) -> Logits:
        reply.tokens, reply.logits, reply.thread = list(tokens), None, threading.get_ident()
        try:
            with self._changed:
                self._waiting.append(reply)
                self._expected = {x for x in self._expected if x.thread != reply.thread}
                if not self._expected:
                    self._changed.notify_all()
            while (logits := self._take_turn(reply)) is None:
                pass
            return logits
        finally:
            with self._changed:
                self._waiting = [x for x in self._waiting if x is not reply]

    def _take_turn(self, reply: Reply) -> Logits | None:
        """Takes a step, unless another's has given the logits."""
        try:
            with self._changed:
                self._changed.wait_for(lambda: reply.logits is not None or not self._stepping)
                if reply.logits is not None:
                    return reply.logits
                self._stepping = reply
                self._changed.wait_for(
                    lambda: not self._expected, self._deadline - time.perf_counter()
                )
                company, self._expected = list(self._waiting), set()
            try:
                self._step(company)
            except Error:
                if len(company) == 1:
                    raise
                self._step([reply])  # Each then meets only its own error.
            return reply.logits
        finally:
            with self._changed:
                if self._stepping is reply:
                    self._stepping = None
                    self._changed.notify_all()

    def _step(self, replies: list[Reply]) -> None:
        caches, began = list(map(self._cache_for, replies)), time.perf_counter()
        streams, feeds = [cache.stream for cache in caches], []
        for reply, cache in zip(replies, caches, strict=True):
            # The last token has a call of its own, so it rounds alike when a prompt is repeated.
            start, cache.tokens = cache.stream.length, reply.tokens
            end = max(min(start + TOKENS_AT_ONCE, len(reply.tokens) - 1), start + 1)
            feeds.append({"input_ids": [reply.tokens[start:end]]})
        if len(streams) == 1:
            results = [streams[0].run(feeds[0])]
        else:
            results = self._model.run_streams(streams, feeds)
        with self._changed:
            for reply, stream, result in zip(replies, streams, results, strict=True):
                if stream.length == len(reply.tokens) and reply in self._waiting:
                    self._waiting.remove(reply)
                    self._expected.add(reply)
                    reply.logits = result["logits"][0]
            now = time.perf_counter()
            self._deadline = now + min(now - began, MOST_PATIENCE)

    def _cache_for(self, reply: Reply) -> Cache:
        """It holds the start of the reply's tokens, and never the last."""
        earlier, is_new = reply.tokens[:-1], reply.cache is None
        cache = reply.cache = reply.cache or self._best_cache(earlier)
        if (length := cache.shared_length(earlier)) < cache.stream.length:
            cache.stream.truncate(length)
        if is_new:
            reply.reused = length
        return cache

    def _best_cache(self, tokens: list[int]) -> Cache:
        """The one that shares most, or a copy of it if it is in use or would lose most of itself.

        A copy takes the place of the oldest that is free.
        """
        with self._changed:
            used = {reply.cache for reply in (*self._open, *self._waiting)}
        free = [cache for cache in self._caches if cache not in used]
        shared = {cache: cache.shared_length(tokens) for cache in self._caches}
        best = max(self._caches, key=lambda x: (shared[x], x in free), default=None)
        is_continued = best in free and best and 2 * shared[best] >= best.stream.length
        replaced = best if is_continued else next(iter(free), None)
        if best is None or shared[best] == 0:
            cache = Cache(self._model.stream())
        else:
            cache = best if best is replaced else Cache(best.stream.copy(), best.tokens)
        self._caches = [*(x for x in self._caches if x is not replaced), cache]
        return cache
