"""Where a model came from, and the hashes that tell whether it still holds the same."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from tilewright.runtime.files import let_go, map_file, version_of
from tilewright.runtime.threads import usable_cpus

if TYPE_CHECKING:
    from tilewright.frontends import Source

_PIECE = 8 << 20


class Origin:
    """`data_folder` is where the further files that the model names lie, if not beside it."""

    def __init__(self, source: Source, data_folder: str | None = None) -> None:
        self.source: Source = source
        self.path = Path(source).absolute() if isinstance(source, str | os.PathLike) else None
        self._folder = Path(data_folder) if data_folder else self.path and self.path.parent
        self._version = self.path and version_of(self.path)
        if not isinstance(source, str | os.PathLike | bytes):
            from google.protobuf.message import EncodeError  # type: ignore[import-untyped]

            with suppress(EncodeError, ValueError):  # Protobuf writes no more than 2 GiB.
                self.source = source.SerializeToString(deterministic=True)

    @cached_property
    def digest(self) -> bytes | None:
        """Of the model, without its further files. None if that cannot be had."""
        if self.path:
            return _digest_of_file(self.path)
        return digest_of(memoryview(self.source)) if isinstance(self.source, bytes) else None

    def fingerprint(self, data_files: Iterable[str]) -> bytes | None:
        """Of the model and these files. One that is missing may not be needed, so it counts too."""
        paths = [self._folder / name for name in data_files] if self._folder else []
        return self.digest and self.digest + b"".join(_digest_of_file(x) or b"-" for x in paths)

    def fingerprint_as_read(self, versions: Mapping[str, object]) -> bytes | None:
        """None if a file has changed since, as it may then not be what was compiled."""
        fingerprint = self.fingerprint(versions)
        then = {self._folder / name: x for name, x in versions.items()} if self._folder else {}
        then |= {self.path: self._version} if self.path else {}
        return fingerprint if all(version_of(path) == x for path, x in then.items()) else None


def _digest_of_file(path: Path) -> bytes | None:
    try:
        return digest_of(map_file(path))
    except (OSError, ValueError):
        return None


def digest_of(data: memoryview) -> bytes:
    """A hash of the hashes of pieces, so that every core can help."""
    if len(data) <= _PIECE:
        digest = hashlib.sha256(data).digest()
        let_go(np.frombuffer(data, np.uint8))
        return digest
    pieces = [data[start : start + _PIECE] for start in range(0, len(data), _PIECE)]
    with ThreadPoolExecutor(usable_cpus()) as pool:
        return hashlib.blake2s(b"".join(pool.map(digest_of, pieces))).digest()
