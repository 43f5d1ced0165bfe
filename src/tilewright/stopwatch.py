"""Times the stages of a compile, and logs each to `tilewright.time` at DEBUG."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

_LOGGER = logging.getLogger("tilewright.time")


class Lap(NamedTuple):
    stage: str
    subject: str
    seconds: float
    """Of CPU time, in the thread that did the work. Stages overlap, so a clock would mislead."""


def log_lap(lap: Lap) -> None:
    what = f"{lap.stage} {lap.subject}".rstrip()
    _LOGGER.debug("%s took %.1f ms", what, 1e3 * lap.seconds, extra={"lap": lap})


@contextmanager
def timed(stage: str, subject: str = "") -> Iterator[None]:
    start = time.thread_time()
    yield
    log_lap(Lap(stage, subject, time.thread_time() - start))


@contextmanager
def recorded_laps() -> Iterator[list[Lap]]:
    """Those that any thread logs within the block."""
    laps: list[Lap] = []

    class Recorder(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            laps.append(vars(record)["lap"])

    recorder, level = Recorder(), _LOGGER.level
    _LOGGER.addHandler(recorder)
    _LOGGER.setLevel(logging.DEBUG)
    try:
        yield laps
    finally:
        _LOGGER.setLevel(level)
        _LOGGER.removeHandler(recorder)
