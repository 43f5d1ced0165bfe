"""Maps files, and writes them whole or not at all."""

import errno
import mmap
import os
import stat
import sys
import weakref
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO, TypeAlias

import numpy as np

from tilewright.errors import Error

Chunk: TypeAlias = bytes | memoryview

PARTIAL_FILES = ".tilewright-*.partial"
"""Matches what a process leaves behind if it is killed while it writes."""

SMALL_FILE = 1 << 20
"""Up to this size a file is read. A larger one is mapped, which saves a copy."""


def checked_path(path: object, subject: str) -> Path:
    try:
        if isinstance(path, str | os.PathLike) and b"\0" not in os.fsencode(path):
            return Path(os.fsdecode(path))
    except (TypeError, ValueError):
        pass
    raise Error(f"{subject} needs a path, and {path!r:.80} is not one")


def open_regular(path: Path) -> BinaryIO:
    """Raises `OSError`, also for a pipe, which opening would wait for."""
    if not stat.S_ISREG(path.stat().st_mode):
        raise OSError(errno.EINVAL, "it is not a regular file")
    return path.open("rb")


def contents(file: BinaryIO) -> memoryview:
    """Read-only, for as long as any view of it lives."""
    # Windows would let nobody replace or delete a file for as long as it is mapped.
    if os.fstat(file.fileno()).st_size <= SMALL_FILE or sys.platform == "win32":
        return memoryview(file.read())
    return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))


def map_file(path: Path) -> memoryview:
    with open_regular(path) as file:
        return contents(file)


def let_go(array: np.ndarray[Any, Any]) -> None:
    """If it lies in a mapped file, its pages leave this process until they are read again."""
    owner: Any = array
    while isinstance(owner, np.ndarray):
        owner = owner.base
    if isinstance(owner, memoryview) and isinstance(owner.obj, mmap.mmap) and owner.readonly:
        origin = np.frombuffer(owner.obj, np.uint8).ctypes.data
        start, end = (address - origin for address in np.lib.array_utils.byte_bounds(array))
        first = start - start % mmap.PAGESIZE
        if first < end:
            owner.obj.madvise(mmap.MADV_DONTNEED, first, end - first)


def version_of(path: Path) -> tuple[int, ...] | None:
    """What differs after a file has been written or replaced. None if there is no such file."""
    try:
        status = path.stat()
    except (OSError, ValueError):
        return None
    return status.st_ino, status.st_size, status.st_ctime_ns, status.st_mtime_ns


class WatchedFile:
    """A mapped file that nobody should write into, and the means to notice if somebody has."""

    def __init__(self, file: BinaryIO, label: str, is_intact: Callable[[], bool]) -> None:
        self._descriptor = os.dup(file.fileno())
        weakref.finalize(self, os.close, self._descriptor).atexit = False
        self._label, self._is_intact = label, is_intact
        status = os.fstat(self._descriptor)
        self._size, self._modified = status.st_size, status.st_mtime_ns

    def check(self) -> None:
        """One system call, unless the file has been written or touched."""
        status = os.fstat(self._descriptor)
        if status.st_size == self._size and (
            status.st_mtime_ns == self._modified or self._is_intact()
        ):
            self._modified = status.st_mtime_ns
        else:
            raise Error(
                f"{self._label} holds this model's weights, and has been written into: load the "
                "model again, and next time replace the file by renaming another over it"
            )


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
