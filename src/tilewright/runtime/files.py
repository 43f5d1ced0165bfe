"""Maps files, and writes them whole or not at all."""

import errno
import mmap
import os
import stat
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import TypeAlias

from tilewright.errors import Error

Chunk: TypeAlias = bytes | memoryview

PARTIAL_FILES = ".tilewright-*.partial"
"""Matches what a process leaves behind if it is killed while it writes."""


def map_file(path: Path) -> memoryview:
    """Read-only, for as long as any view of it lives. Raises `OSError`."""
    status = path.stat()
    if not stat.S_ISREG(status.st_mode):
        raise OSError(errno.EINVAL, "it is not a regular file")
    if status.st_size == 0:
        return memoryview(b"")
    with path.open("rb") as file:
        return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))


def write_atomically(path: Path, chunks: Iterable[Chunk], *, durable: bool = True) -> None:
    """Replaces by renaming, so those who have mapped the old file keep it.

    A `durable` file is whole even after a power cut, at the price of waiting for the disk.
    """
    real = Path(os.path.realpath(path))
    partial = real.parent / PARTIAL_FILES.replace("*", os.urandom(8).hex())
    try:
        if real.exists() and not real.is_file():
            raise Error(f"{path} cannot be written: it is not a regular file")
        with partial.open("xb") as file:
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
