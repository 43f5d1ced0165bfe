"""The `.tw` file, whose layout docs/deployment.md gives. Every later release must read it.

A header, a JSON description and the object code come first, and the weights last, on a page
boundary so that they can be mapped. Nothing is used until the checksum has been verified.
"""

import io
import json
import mmap
import struct
import zlib
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from tilewright.errors import Error
from tilewright.runtime.abi import ALIGNMENT
from tilewright.runtime.description import decode, encode
from tilewright.runtime.executable import Compilation, Executable
from tilewright.runtime.files import Chunk, WatchedFile, contents, open_regular, write_atomically
from tilewright.runtime.memory import Bytes, weights_buffer

MAGIC = b"\x89TWM\r\n\x1a\n"
VERSION = 2

_PREAMBLE = struct.Struct("<8sII")
"""The magic, the version, and the CRC-32 of all that follows."""
_EXTENTS = struct.Struct("<QQQQ")
"""The sizes of the description and the code, and the offset and size of the weights."""
_HEADER_SIZE = _PREAMBLE.size + _EXTENTS.size
_PAGE = 16384
_PIECE = 8 << 20


def write(compiled: Compilation | Executable, path: Path) -> None:
    whole = Compilation.of(compiled) if isinstance(compiled, Executable) else compiled
    write_atomically(path, chunks(whole))


def to_bytes(compilation: Compilation) -> bytes:
    return b"".join(chunks(compilation))


def read(path: Path) -> Compilation:
    try:
        with open_regular(path) as file:
            return from_file(file, str(path))
    except OSError as error:
        raise Error(f"{path} cannot be read: {error.strerror}") from None


def from_file(file: BinaryIO, label: str) -> Compilation:
    """Large weights stay in the file, mapped read-only, so processes share them."""
    data, watched = contents(file), None
    if isinstance(data.obj, mmap.mmap):
        header = bytes(data[:_HEADER_SIZE])
        watched = WatchedFile(
            file, label, lambda: data[:_HEADER_SIZE] == header and not _fault(data)
        )
    return _parse(data, label, watched)


def from_bytes(data: bytes) -> Compilation:
    return _parse(memoryview(data), "the pickled model", None)


class _WeightsArea:
    """Lays out the weights of all variants, with what they share only once."""

    def __init__(self, first: Bytes) -> None:
        self.chunks: list[Chunk] = [first.data]
        self._first, self._size = first, first.size
        self._offsets: dict[tuple[int, int], int] = {}

    def extent(self, constant: Bytes) -> tuple[int, int]:
        address, size = constant.ctypes.data, constant.size
        if 0 <= (offset := address - self._first.ctypes.data) <= self._first.size - size:
            return offset, size
        if (address, size) not in self._offsets:
            padding = bytes(-self._size % ALIGNMENT)
            self.chunks += [padding, constant.data]
            self._offsets[address, size] = self._size + len(padding)
            self._size += len(padding) + size
        return self._offsets[address, size], size


def chunks(compilation: Compilation) -> list[Chunk]:
    first, *others = compilation.variants
    if first.file:
        first.file.check()
    assert all(x.indirect for x in others), "only the first variant has a block of weights"
    weights = _WeightsArea(first.weights)
    described = {
        "triple": first.triple,
        "metadata": compilation.metadata,
        **_describe(first, weights),
        "variants": [_describe(x, weights) for x in others],
    }
    if compilation.interface != first.interface:
        described["interface"] = encode(compilation.interface)
    description = json.dumps(described).encode()
    code = b"".join(code for x in compilation.variants for code in x.objects)
    used = _HEADER_SIZE + len(description) + len(code)
    padding, size = bytes(-used % _PAGE), sum(map(len, weights.chunks))
    extents = _EXTENTS.pack(len(description), len(code), used + len(padding), size)
    body: list[Chunk] = [extents, description, code, padding, *weights.chunks]
    checksum = 0
    for chunk in body:
        checksum = zlib.crc32(chunk, checksum)
    return [_PREAMBLE.pack(MAGIC, VERSION, checksum), *body]


def _describe(executable: Executable, weights: _WeightsArea) -> dict[str, Any]:
    return {
        "features": sorted(executable.features),
        "entry": executable.entry,
        "objects": list(map(len, executable.objects)),
        "inputs": encode(executable.inputs),
        "outputs": encode(executable.outputs),
        "declared": encode(executable.declared),
        "guards": encode(executable.guards),
        "constants": list(map(weights.extent, executable.constants)),
        "indirect": executable.indirect,
    }


def _parse(data: memoryview, label: str, file: WatchedFile | None) -> Compilation:
    if fault := _fault(data):
        raise Error(f"{label} {fault}")
    description_size, code_size, weights_offset, _ = _EXTENTS.unpack_from(data, _PREAMBLE.size)
    code_offset = _HEADER_SIZE + description_size
    code = io.BytesIO(data[code_offset : code_offset + code_size])
    weights = np.frombuffer(data[weights_offset:], np.uint8)
    if file is None:
        unaligned, weights = weights, weights_buffer(weights.size)
        weights[:] = unaligned

    def variant(item: dict[str, Any]) -> Executable:
        """Version 1 has none of the entries that have a default here."""
        first, *units = map(code.read, item.get("objects", [code_size]))
        return Executable(
            code=first,
            units=tuple(units),
            entry=item["entry"],
            weights=weights,
            inputs=decode(item["inputs"]),
            outputs=decode(item["outputs"]),
            metadata=description["metadata"],
            triple=description["triple"],
            features=frozenset(item["features"]),
            declared=decode(item.get("declared")),
            guards=decode(item.get("guards", [])),
            constants=tuple(weights[at : at + size] for at, size in item.get("constants", [])),
            indirect=item.get("indirect", False),
            file=file,
        )

    try:
        description = json.loads(bytes(data[_HEADER_SIZE:code_offset]))
        variants = tuple(map(variant, [description, *description.get("variants", [])]))
        interface = decode(description.get("interface")) or variants[0].interface
        return Compilation(variants, interface, description["metadata"])
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise Error(f"{label} has a description that cannot be understood: {error}") from None


def _fault(data: memoryview) -> str | None:
    if bytes(data[:_HEADER_SIZE]).startswith(b"version https://git-lfs"):
        return "is a Git LFS pointer and not the real file: run `git lfs pull`"
    if not MAGIC.startswith(data[: len(MAGIC)]):
        return "is not a saved Tilewright model"
    if len(data) < _HEADER_SIZE:
        return f"is cut short: it has only {len(data)} bytes"
    _, version, checksum = _PREAMBLE.unpack_from(data)
    if not 1 <= version <= VERSION:
        return f"has format version {version}, and this Tilewright reads 1 to {VERSION}: upgrade it"
    size = sum(_EXTENTS.unpack_from(data, _PREAMBLE.size)[2:])
    if len(data) < size:
        return f"is cut short or damaged: it has {len(data)} of {size} bytes"
    if _checksum(data) != checksum:
        return "is damaged: its checksum does not match"
    return None


def _checksum(data: memoryview) -> int:
    """Lets go of a file's pages as it passes, so that only the weights in use stay resident."""
    checksum = 0
    for start in range(0, len(data), _PIECE):
        checksum = zlib.crc32(data[max(start, _PREAMBLE.size) : start + _PIECE], checksum)
        if isinstance(data.obj, mmap.mmap):
            data.obj.madvise(mmap.MADV_DONTNEED, start, _PIECE)
    return checksum
