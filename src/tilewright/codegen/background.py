"""Threads for work that releases the GIL."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Generic, Self, TypeVar

T = TypeVar("T")


class Background(Generic[T]):
    """Starts jobs in order. An error or Ctrl-C in the `with` block waits only for those begun."""

    def __init__(self, threads: int = 1) -> None:
        self._executor = ThreadPoolExecutor(threads, "tilewright-compile")
        self._futures: list[Future[T]] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._executor.shutdown(cancel_futures=True)

    def submit(self, job: Callable[[], T]) -> Future[T]:
        self._futures.append(self._executor.submit(job))
        return self._futures[-1]

    def results(self) -> list[T]:
        return [future.result() for future in self._futures]
