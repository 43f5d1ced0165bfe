"""The cache's folder: files that are each named by a hash of all that went into them.

It takes no locks. An entry appears by a rename, and its reader must verify it. A cache that fails
costs time and one warning, and never an error.

Entries are machine code, so whoever can write them can run code as this user. Only what nobody but
this user and root can write is read.
"""

import hashlib
import os
import stat
import sys
import time
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from importlib import metadata
from io import BufferedReader
from pathlib import Path
from typing import Self, TypeVar

from platformdirs import user_cache_path

from tilewright.errors import Error
from tilewright.records import record
from tilewright.runtime import windows
from tilewright.runtime.files import PARTIAL_FILES, Chunk, open_regular, write_atomically

T = TypeVar("T")

SIZE_LIMIT = 4 << 30

_ENTRIES = "[0-9a-f]" * 64 + ".*"
_DEPENDENCIES = ("llvmlite", "ml_dtypes", "numpy", "onnx")
_ABANDONED_AFTER = 3600

_SCAN_INTERVAL = 16 << 20
"""A process sees what others have added each time it has written so many bytes."""

_warned: set[Path] = set()
_usage: dict[Path, tuple[int, int]] = {}
"""The bytes in each folder at its last scan, and those that this process has written since."""


def entry_name(suffix: str, *material: bytes | str) -> str:
    """For what this very compiler makes of the material."""
    parts = (x if isinstance(x, bytes) else ascii(x).encode() for x in material)
    digests = b"".join(hashlib.sha256(part).digest() for part in parts)
    return hashlib.sha256(_compiler_digest() + digests).hexdigest() + suffix


@record
class Store:
    folder: Path

    @classmethod
    def open(cls) -> Self | None:
        """None if the folder cannot be made or trusted."""
        folder = Path(os.environ.get("TILEWRIGHT_CACHE_DIR") or user_cache_path("tilewright"))
        with _warning_of(folder):
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            _require_trusted(folder, folder.stat())
            return cls(folder)
        return None

    def read(self, name: str, parse: Callable[[BufferedReader], T]) -> T | None:
        """None if there is no such entry, or if `parse` raises `Error` or `ValueError`."""
        path = self.folder / name
        with _warning_of(self.folder), suppress(FileNotFoundError), open_regular(path) as file:
            _require_trusted(path, os.fstat(file.fileno()))
            with suppress(OSError):  # A read-only cache still serves.
                os.utime(path)
            return parse(file)
        return None

    def write(self, entries: Mapping[str, Sequence[Chunk]]) -> None:
        size = sum(len(chunk) for chunks in entries.values() for chunk in chunks)
        if entries and size <= SIZE_LIMIT:
            with _warning_of(self.folder):
                self._make_room(size)
                for name, chunks in entries.items():
                    write_atomically(self.folder / name, chunks, durable=False, mode=0o644)

    def _make_room(self, size: int) -> None:
        """A scan of thousands of entries takes longer than a small graph does to compile."""
        held, added = _usage.get(self.folder, (0, _SCAN_INTERVAL))
        added += size
        if added >= _SCAN_INTERVAL or held + added > SIZE_LIMIT:
            held, added = self._evict(SIZE_LIMIT - size), size
        _usage[self.folder] = held, added

    def _evict(self, room: int) -> int:
        """Keeps the most recently used entries that fit, and gives their size.

        It touches no file but the cache's own.
        """
        for status, file in self._newest_first(PARTIAL_FILES):
            if status.st_mtime < time.time() - _ABANDONED_AFTER:
                file.unlink(missing_ok=True)
        kept = 0
        for status, file in self._newest_first(_ENTRIES):
            room -= status.st_size
            if room >= 0:
                kept += status.st_size
            else:
                with suppress(FileNotFoundError, PermissionError):  # Windows keeps an open file.
                    file.unlink()
        return kept

    def _newest_first(self, pattern: str) -> list[tuple[os.stat_result, Path]]:
        found = []
        for file in self.folder.glob(pattern):
            with suppress(FileNotFoundError):  # Another process evicted it.
                found.append((file.stat(), file))
        return sorted(found, key=lambda item: -item[0].st_mtime_ns)


@cache
def source_digest() -> bytes:
    """Of the package's Python files, wherever it is installed."""
    package, digests = Path(__file__).parents[1], []
    for folder, inner, names in os.walk(package):
        inner[:] = [name for name in inner if name != "__pycache__"]
        prefix = Path(folder).relative_to(package).as_posix()
        for name in names:
            if name.endswith(".py"):
                with open(os.path.join(folder, name), "rb", buffering=0) as file:
                    content = hashlib.blake2b(file.read()).digest()
                digests.append(os.fsencode(f"{prefix}/{name}") + content)
    return hashlib.sha256(b"".join(sorted(digests))).digest()


@cache
def _compiler_digest() -> bytes:
    versions = repr([metadata.version(name) for name in _DEPENDENCIES])
    return hashlib.sha256(versions.encode() + source_digest()).digest()


def _require_trusted(path: Path, status: os.stat_result) -> None:
    if sys.platform == "win32":
        is_trusted = windows.is_own(path)
    else:
        is_shared = status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
        is_trusted = status.st_uid in (0, os.geteuid()) and not is_shared
    if not is_trusted:
        raise Error(f"other users can write to {path}")


@contextmanager
def _warning_of(folder: Path) -> Iterator[None]:
    """Turns a failure of the cache into one warning for each folder."""
    try:
        yield
    except (OSError, Error, TypeError, ValueError) as error:
        if folder not in _warned:
            _warned.add(folder)
            problem = f"Tilewright's compile cache at {folder} failed, so models are compiled"
            warnings.warn(f"{problem}: {error}", RuntimeWarning, stacklevel=3)
