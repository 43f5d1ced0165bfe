"""Reads files, and writes them whole or not at all."""

import errno
import io
import os
import stat
from collections.abc import Iterable
from contextlib import suppress
from itertools import product
from pathlib import Path
from typing import TypeAlias

from tilewright.errors import Error

Chunk: TypeAlias = bytes | memoryview

PARTIAL_FILES = ".tilewright-*.partial"
"""Matches what a process leaves behind if it is killed while it writes."""

_READ_ATTEMPTS = 3


def checked_path(path: object, subject: str) -> Path:
    try:
        if isinstance(path, str | os.PathLike) and b"\0" not in os.fsencode(path):
            return Path(os.fsdecode(path))
    except (TypeError, ValueError):
        pass
    raise Error(f"{subject} needs a path, and {path!r:.80} is not one")


def open_regular(path: Path) -> io.BufferedReader:
    """Raises `OSError`, also for a pipe, which opening would wait for."""
    if not stat.S_ISREG(path.stat().st_mode):
        raise OSError(errno.EINVAL, "it is not a regular file")
    return path.open("rb")


def read_file(path: Path) -> bytes:
    """Never a mix of its contents before and after a write. Raises `OSError`."""
    for _ in range(_READ_ATTEMPTS):
        version = version_of(path)
        with open_regular(path) as file:
            data = file.read()
        if version_of(path) == version:
            return data
    raise OSError(errno.EBUSY, "something keeps writing to it")


def version_of(path: Path) -> tuple[int, ...] | None:
    """What differs after a file has been written or replaced. None if there is no such file."""
    try:
        status = path.stat()
    except (OSError, ValueError):
        return None
    return status.st_ino, status.st_size, status.st_ctime_ns, status.st_mtime_ns


def refuse_overwriting(results: Iterable[Path], sources: Iterable[Path]) -> None:
    for result, source in product(results, sources):
        if os.path.exists(result) and os.path.exists(source) and result.samefile(source):
            raise Error(f"{result} holds the model's source, which writing to it would destroy")


def write_atomically(
    path: Path, chunks: Iterable[Chunk], *, durable: bool = True, mode: int = 0o666
) -> None:
    """Replaces by renaming, so those who have mapped the old file keep it.

    A `durable` file is whole even after a power cut, at the price of waiting for the disk.
    """
    real = Path(os.path.realpath(path))
    partial = real.parent / PARTIAL_FILES.replace("*", os.urandom(8).hex())
    try:
        if real.exists() and not real.is_file():
            raise Error(f"{path} cannot be written: it is not a regular file")
        with open(partial, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            file.writelines(chunks)
            if durable:
                file.flush()
                os.fsync(file.fileno())
        partial.replace(real)
    except OSError as error:
        raise Error(f"{path} cannot be written: {error.strerror}") from None
    finally:
        with suppress(OSError):
            partial.unlink()
