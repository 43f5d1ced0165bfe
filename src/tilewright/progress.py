"""Says what the compiler is doing: to the logger `tilewright`, and on a terminal if that lasts."""

import logging
import shutil
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import TextIO

LOGGER = logging.getLogger("tilewright")

QUIET_SECONDS = 2.0
_REFRESH_SECONDS = 0.25

_TERMINAL = threading.Lock()
"""Held by the one activity that is shown."""


class _Line(threading.Thread):
    """A line that rewrites itself, such as `Compiling m.onnx: kernel 12 of 40 (3 s)`."""

    def __init__(self, terminal: TextIO, activity: str) -> None:
        super().__init__(name="tilewright-progress", daemon=True)
        self._terminal, self._activity, self._began = terminal, activity, time.monotonic()
        self.stage, self.finished = "", threading.Event()

    def run(self) -> None:
        width, pause = 0, QUIET_SECONDS
        with suppress(OSError, ValueError):  # The terminal may have been closed.
            while not self.finished.wait(pause):
                text = self._text()
                print(f"\r{text:{width}}", end="", file=self._terminal, flush=True)
                width, pause = len(text), _REFRESH_SECONDS
            if width:
                print(f"\r{'':{width}}\r", end="", file=self._terminal, flush=True)

    def _text(self) -> str:
        """In ASCII, so that a name holds no control code, and the line's width is known."""
        stage = f": {self.stage}" if self.stage else ""
        ending = f"{stage} ({time.monotonic() - self._began:.0f} s)"
        activity, room = ascii(self._activity)[1:-1], shutil.get_terminal_size().columns - 1
        if (excess := len(activity + ending) - room) > 0:
            head = activity.find(" ") + 1
            activity = f"{activity[:head]}...{activity[head + excess + 3 :]}"
        return (activity + ending)[:room]


_line: ContextVar[_Line | None] = ContextVar("line", default=None)


@contextmanager
def working(activity: str) -> Iterator[None]:
    """Shows the activity on a terminal once it has taken a while, and leaves no trace of it."""
    if not _is_terminal(sys.stderr) or not _TERMINAL.acquire(blocking=False):
        yield
        return
    token = _line.set(line := _Line(sys.stderr, activity))
    try:
        with suppress(RuntimeError):  # The system may refuse a thread.
            line.start()
        yield
    finally:
        line.finished.set()
        _line.reset(token)
        _TERMINAL.release()
        if line.is_alive():
            line.join()


def reached(stage: str) -> None:
    if line := _line.get():
        line.stage = stage


@contextmanager
def compiling(subject: str) -> Iterator[None]:
    LOGGER.info("compiling %s", subject)
    began = time.monotonic()
    with working(f"Compiling {subject}"):
        yield
        reached("")
    LOGGER.info("compiled %s in %.2f s", subject, time.monotonic() - began)


def _is_terminal(stream: TextIO | None) -> bool:
    with suppress(AttributeError, ValueError):  # A program may replace or close it.
        return stream is not None and stream.isatty()
    return False
