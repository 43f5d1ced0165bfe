"""The `.tw` file, whose layout docs/deployment.md gives. Every later release must read it.

A header, a JSON description and the object code come first, and the weights last, on a page
boundary so that they can be mapped. Nothing is used until the checksum has been verified.
"""

import io
import json
import os
import struct
import zlib
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import chain, pairwise
from pathlib import Path
from typing import Any

from tilewright.errors import Error
from tilewright.runtime.abi import ALIGNMENT
from tilewright.runtime.description import decode, encode
from tilewright.runtime.executable import Compilation, Executable
from tilewright.runtime.files import Chunk, open_regular, write_atomically
from tilewright.runtime.memory import Bytes, mapped_file, weights_buffer

MAGIC = b"\x89TWM\r\n\x1a\n"
VERSION = 3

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


def read(path: Path, mapped: bool = False) -> Compilation:
    try:
        with open_regular(path) as file:
            return from_file(file, str(path), mapped)
    except OSError as error:
        raise Error(f"{path} cannot be read: {error.strerror}") from None


def from_file(file: io.BufferedReader, label: str, mapped: bool = False) -> Compilation:
    """Unless it is `mapped`, the checksum is taken of the copy, which no one else can change."""
    size = os.fstat(file.fileno()).st_size
    _check_header(file.read(_HEADER_SIZE), size, label)
    if mapped:
        return _parse(mapped_file(file, size), label)
    file.seek(0)
    data = weights_buffer(size)

    def read_piece(start: int) -> int:
        file.readinto(data[start : start + _PIECE].data)
        return start + _PIECE

    if size <= _PIECE:
        return _parse(data, label, [read_piece(0)])
    with ThreadPoolExecutor(1) as reader:  # It reads ahead while this thread takes the checksum.
        return _parse(data, label, reader.map(read_piece, range(0, size, _PIECE)))


def from_bytes(pickled: bytes) -> Compilation:
    data = weights_buffer(len(pickled))
    data.data[:] = pickled
    return _parse(data, "the pickled model")


class WeightsArea:
    """Lays out constants one after another, with what several variants share only once."""

    def __init__(self) -> None:
        self.chunks: list[Chunk] = []
        self.size = 0
        self._offsets: dict[tuple[int, int], int] = {}

    def extent(self, constant: Bytes) -> tuple[int, int]:
        """Its offset and its size."""
        address, size = constant.ctypes.data, constant.size
        block, room = next(iter(self._offsets), (0, -1))
        if 0 <= address - block <= room - size:  # An older file's constants lie within its first.
            return address - block, size
        if (address, size) not in self._offsets:
            padding = bytes(-self.size % ALIGNMENT)
            self.chunks += [padding, constant.data]
            self._offsets[address, size] = self.size + len(padding)
            self.size += len(padding) + size
        return self._offsets[address, size], size


def chunks(compilation: Compilation) -> list[Chunk]:
    first, *others = compilation.variants
    weights = WeightsArea()
    described = {
        "triple": first.triple,
        "metadata": compilation.metadata,
        **_describe(first, weights),
        "variants": [_describe(x, weights) for x in others],
    }
    if compilation.interface != first.interface:
        described["interface"] = encode(compilation.interface)
    description = json.dumps(described).encode()
    each = (x for variant in compilation.variants for x in variant.by_target)
    code = b"".join(code for x in each for code in x.objects)
    used = _HEADER_SIZE + len(description) + len(code)
    padding = bytes(-used % _PAGE)
    extents = _EXTENTS.pack(len(description), len(code), used + len(padding), weights.size)
    body: list[Chunk] = [extents, description, code, padding, *weights.chunks]
    checksum = 0
    for chunk in body:
        checksum = zlib.crc32(chunk, checksum)
    return [_PREAMBLE.pack(MAGIC, VERSION, checksum), *body]


def _describe(executable: Executable, weights: WeightsArea) -> dict[str, Any]:
    left_out = {mixture.number for mixture in executable.mixtures}
    constants = enumerate(executable.constants)
    return {
        "features": sorted(executable.features),
        "entry": executable.entry,
        "objects": list(map(len, executable.objects)),
        "inputs": encode(executable.inputs),
        "outputs": encode(executable.outputs),
        "declared": encode(executable.declared),
        "guards": encode(executable.guards),
        "constants": [(0, 0) if i in left_out else weights.extent(x) for i, x in constants],
        "mixtures": encode(executable.mixtures),
        "indirect": not executable.takes_block,
        "launches": executable.launches,
        "alternatives": [_describe(x, weights) for x in executable.alternatives],
    }


def _parse(whole: Bytes, label: str, filled: Iterable[int] = ()) -> Compilation:
    """While the data is still arriving, `filled` yields how much of it is there."""
    data, checksum = whole.data, 0
    for start, end in pairwise(chain([_PREAMBLE.size], filled, [len(data)])):
        checksum = zlib.crc32(data[start:end], checksum)
    _check_header(bytes(data[:_HEADER_SIZE]), len(data), label)
    if checksum != _PREAMBLE.unpack_from(data)[2]:
        raise Error(f"{label} is damaged: its checksum does not match")
    description_size, code_size, weights_offset, _ = _EXTENTS.unpack_from(data, _PREAMBLE.size)
    code_offset = _HEADER_SIZE + description_size
    code = io.BytesIO(data[code_offset : code_offset + code_size])
    weights = whole[weights_offset:]
    mixed: dict[object, Bytes] = {}

    def variant(item: dict[str, Any]) -> Executable:
        first, *others = map(for_one_target, [item, *item.get("alternatives", [])])
        return replace(first, alternatives=tuple(others))

    def for_one_target(item: dict[str, Any]) -> Executable:
        """Version 1 has none of the entries that have a default here."""
        first, *units = map(code.read, item.get("objects", [code_size]))
        takes_block = not item.get("indirect", False)
        extents = [(0, weights.size)] if takes_block else item["constants"]
        constants = [weights[at : at + size] for at, size in extents]
        mixtures = decode(item.get("mixtures", []))
        for x in mixtures:
            if (key := (*extents[x.source], x.matrix)) not in mixed:
                mixed[key] = x.of(constants[x.source])
            constants[x.number] = mixed[key]
        return Executable(
            code=first,
            units=tuple(units),
            entry=item["entry"],
            constants=tuple(constants),
            mixtures=mixtures,
            inputs=decode(item["inputs"]),
            outputs=decode(item["outputs"]),
            metadata=description["metadata"],
            triple=description["triple"],
            features=frozenset(item["features"]),
            declared=decode(item.get("declared")),
            guards=decode(item.get("guards", [])),
            takes_block=takes_block,
            launches=decode(item.get("launches", [])),
        )

    try:
        description = json.loads(bytes(data[_HEADER_SIZE:code_offset]))
        variants = tuple(map(variant, [description, *description.get("variants", [])]))
        interface = decode(description.get("interface")) or variants[0].interface
        return Compilation(variants, interface, description["metadata"])
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise Error(f"{label} has a description that cannot be understood: {error}") from None


def _check_header(header: bytes, size: int, label: str) -> None:
    """`size` is the whole file's."""
    if header.startswith(b"version https://git-lfs"):
        raise Error(f"{label} is a Git LFS pointer and not the real file: run `git lfs pull`")
    if not MAGIC.startswith(header[: len(MAGIC)]):
        raise Error(f"{label} is not a saved Tilewright model")
    if len(header) < _HEADER_SIZE:
        raise Error(f"{label} is cut short: it has only {len(header)} bytes")
    if not 1 <= (version := _PREAMBLE.unpack_from(header)[1]) <= VERSION:
        known = f"this Tilewright reads 1 to {VERSION}"
        raise Error(f"{label} has format version {version}, and {known}: upgrade it")
    if size < (needed := sum(_EXTENTS.unpack_from(header, _PREAMBLE.size)[2:])):
        raise Error(f"{label} is cut short or damaged: it has {size} of {needed} bytes")
