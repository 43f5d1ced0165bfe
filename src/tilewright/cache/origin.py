"""Where a model came from, and the hashes that tell whether it still holds the same."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, cast

from tilewright.errors import Error
from tilewright.frontends import EXPORTED, format_of
from tilewright.frontends.data_folder import DataFolder
from tilewright.runtime.files import Chunk, open_regular, version_of
from tilewright.runtime.threads import usable_cpus

if TYPE_CHECKING:
    from onnx import ModelProto

    from tilewright.frontends import Source

_PIECE = 2 << 20
_MOST_THREADS = 16
"""Each holds a piece."""


class Origin:
    """`data_folder` is where the further files that the model names lie, if not beside it."""

    def __init__(self, source: Source, data_folder: str | None = None) -> None:
        self.source: Source = source
        self._folder = DataFolder.of(source, data_folder)
        self.path = self._folder.model
        self.is_folder = isinstance(source, str | os.PathLike) and os.path.isdir(source)
        # It has no digest, and so no entry in the cache: its weights may change at any time.
        self.is_live = not self.path and format_of(source) == EXPORTED
        kind = "an exported program" if self.is_live else "an ONNX model"
        self.label = str(source) if self.path else kind
        self._version = self.path and version_of(self.path)
        if not isinstance(source, str | os.PathLike | bytes) and not self.is_live:
            from google.protobuf.message import EncodeError  # type: ignore[import-untyped]

            with suppress(EncodeError, ValueError):  # Protobuf writes no more than 2 GiB.
                self.source = cast("ModelProto", source).SerializeToString(deterministic=True)

    @cached_property
    def digest(self) -> bytes | None:
        """Of the model, without its further files. None if that cannot be had."""
        if self.path:
            return _digest_of_file(self.path)
        return _digest_of_bytes(self.source) if isinstance(self.source, bytes) else None

    def fingerprint(self, data_files: Iterable[str]) -> bytes | None:
        """Of the model and these files. One that is missing may not be needed, so it counts too.

        None if the model may not name one of them, which its reader will then say.
        """
        try:
            paths = list(map(self._folder.find, data_files))
        except Error:
            return None
        return self.digest and self.digest + b"".join(_digest_of_file(x) or b"-" for x in paths)

    def fingerprint_as_read(self, versions: Mapping[str, object]) -> bytes | None:
        """None if a file has changed since, as it may then not be what was compiled."""
        fingerprint = self.fingerprint(versions)
        return fingerprint if self.is_as_read(versions) else None

    def is_as_read(self, versions: Mapping[str, object]) -> bool:
        """Whether nothing has written the model since, nor the files that had these versions."""
        folder = self._folder.path
        then = {folder / name: x for name, x in versions.items()} if folder else {}
        then |= {self.path: self._version} if self.path else {}
        return all(version_of(path) == x for path, x in then.items())


def _digest_of_file(path: Path) -> bytes | None:
    def piece(start: int) -> bytes:
        with open_regular(path) as file:
            file.seek(start)
            return file.read(_PIECE)

    try:
        return _digest(piece, path.stat().st_size)
    except (OSError, ValueError):
        return None


def _digest_of_bytes(data: bytes) -> bytes:
    return _digest(lambda start: memoryview(data)[start : start + _PIECE], len(data))


def _digest(piece: Callable[[int], Chunk], size: int) -> bytes:
    """A hash of the hashes of pieces, so that every core can help."""
    starts = range(0, size + 1, _PIECE)
    with ThreadPoolExecutor(min(usable_cpus(), _MOST_THREADS)) as pool:
        spread = pool.map if size > _PIECE else map
        digests = spread(lambda start: hashlib.sha256(piece(start)).digest(), starts)
        return hashlib.sha256(b"".join(digests)).digest()
