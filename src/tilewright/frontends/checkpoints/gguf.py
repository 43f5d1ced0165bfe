"""GGUF's container: a header, typed keys, a list of tensors, and then their data."""

import io
import os
import re
import struct
from itertools import pairwise
from typing import Any

import numpy as np

from tilewright.errors import Error, UnsupportedError
from tilewright.frontends.checkpoints.files import Files
from tilewright.frontends.checkpoints.settings import Settings
from tilewright.frontends.checkpoints.weights import Stored, require_within
from tilewright.frontends.common import blocks
from tilewright.frontends.common.errors import located
from tilewright.ir.dtypes import BF16, F16, F32, DType
from tilewright.ir.graph import expect

_U32, _U64 = struct.Struct("<I"), struct.Struct("<Q")
_NUMBERS = {0: "u1", 1: "i1", 2: "u2", 3: "i2", 4: "u4", 5: "i4", 6: "f4", 7: "?"}
_NUMBERS |= {10: "u8", 11: "i8", 12: "f8"}
_STRING, _ARRAY = 8, 9
_MOST_AXES = 4
_DEFAULT_ALIGNMENT = 32

_TYPES: dict[int, DType | blocks.Format] = {0: F32, 1: F16, 30: BF16, **blocks.FORMATS}
_OTHER_TYPES = {9: "Q8_1", 15: "Q8_K", 16: "IQ2_XXS", 17: "IQ2_XS", 18: "IQ3_XXS", 19: "IQ1_S"}
_OTHER_TYPES |= {21: "IQ3_S", 22: "IQ2_S", 24: "I8", 25: "I16", 26: "I32", 27: "I64", 28: "F64"}
_OTHER_TYPES |= {29: "IQ1_M", 34: "TQ1_0", 35: "TQ2_0", 40: "NVFP4"}


def read_container(files: Files, texts: bool = True) -> tuple[dict[str, Any], dict[str, Stored]]:
    """The first shard's keys, and every tensor. Lists of strings stay empty without `texts`."""
    keys, tensors = _read_shard(files, files.first, texts)
    split = Settings(keys, "split.")
    if (count := split.get("count", int, 1)) > 1:
        first, *others = names = shard_names(files.first)
        expect(len(names) == count, f"it is one of {count} shards, and its name does not say so")
        expect(split.get("no", int) == 0, f"it is not the first shard: give {first!r}")
        for number, name in enumerate(others, 1):
            with located(f"shard {name!r}"):
                own, more = _read_shard(files, name, False)
                expect(own.get("split.no") == number, f"it is not shard {number + 1}")
            tensors += more
        wanted = split.get("tensors.count", int)
        expect(len(tensors) == wanted, f"its shards hold {len(tensors)} tensors of {wanted}")
    by_name = {x.name: x for x in tensors}
    expect(len(by_name) == len(tensors), "two of its tensors have one name")
    return keys, by_name


def shard_names(name: str) -> list[str]:
    """Those of all the files that belong with this one, itself included."""
    found = re.fullmatch(r"(.*)-[0-9]{5}-of-([0-9]{5})\.gguf", name)
    if not found:
        return [name]
    return [f"{found[1]}-{i + 1:05}-of-{found[2]}.gguf" for i in range(int(found[2]) or 1)]


def _read_shard(files: Files, name: str, texts: bool) -> tuple[dict[str, Any], list[Stored]]:
    with files.open(name) as file:
        expect(file.read(4) == b"GGUF", "it is not a GGUF file")
        header = _Header(file, texts)
        if (version := header.number(_U32)) not in (2, 3):
            kind = f"version {version}" if version & 0xFFFF else "big-endian"
            raise UnsupportedError(f"{kind} GGUF is not supported")
        tensor_count, key_count = header.count("tensors"), header.count("keys")
        keys = {header.string(): header.value(header.number(_U32)) for _ in range(key_count)}
        expect(len(keys) == key_count, "two of its keys have one name")
        entries = [header.tensor() for _ in range(tensor_count)]
        alignment = Settings(keys).count("general.alignment", _DEFAULT_ALIGNMENT)
        start = file.tell() + -file.tell() % alignment
    for tensor, *_, offset in entries:
        expect(offset % alignment == 0, f"tensor {tensor!r} is not aligned to {alignment} bytes")
    tensors = [Stored(x, shape, type, name, start + offset) for x, shape, type, offset in entries]
    require_within(tensors, header.size)
    return keys, tensors


class _Header:
    """Reads in order. Every count is checked against what is left of the file."""

    def __init__(self, file: io.BufferedReader, texts: bool) -> None:
        self._texts = texts
        self._file, self.size = file, os.fstat(file.fileno()).st_size
        self._left = self.size - file.tell()

    def take(self, count: int) -> bytes:
        if count > self._left or len(data := self._file.read(count)) < count:
            raise self._overrun()
        self._left -= count
        return data

    def _overrun(self) -> Error:
        return Error(f"it is cut short or damaged: its header goes past its {self.size} bytes")

    def number(self, layout: struct.Struct) -> int:
        return int(layout.unpack(self.take(layout.size))[0])

    def count(self, things: str) -> int:
        """Of things that each begin with a length."""
        count = self.number(_U64)
        problem = f"{self.size} bytes cannot hold {count} {things}"
        expect(count * _U64.size <= self._left, f"it is cut short or damaged: {problem}")
        return count

    def string(self) -> str:
        return self.take(self.number(_U64)).decode("utf-8", "replace")

    def _strings(self, count: int) -> list[str]:
        """A vocabulary has hundreds of thousands, so they are cut from large pieces of the file."""
        strings: list[str] = []
        length_at, width = _U64.unpack_from, _U64.size
        while count:
            piece, end = self._file.peek()[: self._left], 0
            ends, size = [0], len(piece)
            for _ in range(count):
                if end + width > size or (end := end + width + length_at(piece, end)[0]) > size:
                    break
                ends.append(end)
            self.take(ends[-1])
            if self._texts:
                strings += [
                    piece[a + width : z].decode("utf-8", "replace") for a, z in pairwise(ends)
                ]
            if count := count - len(ends) + 1:
                strings.append(self.string())  # It crosses into the next piece.
                count -= 1
        return strings if self._texts else []

    def value(self, type: int) -> Any:
        if type == _STRING:
            return self.string()
        if type != _ARRAY:
            return self._numbers(type, 1)[0]
        if (inner := self.number(_U32)) == _STRING:
            return self._strings(self.count("strings"))
        if inner == _ARRAY:
            return [self.value(inner) for _ in range(self.count("arrays"))]
        return self._numbers(inner, self.number(_U64))

    def _numbers(self, type: int, count: int) -> list[Any]:
        expect(type in _NUMBERS, f"it is damaged: {type} is no type of a key")
        dtype = np.dtype(_NUMBERS[type])
        return list(np.frombuffer(self.take(count * dtype.itemsize), dtype).tolist())

    def tensor(self) -> tuple[str, tuple[int, ...], DType | blocks.Format, int]:
        """Its name, shape, type and offset. The file lists the fastest axis first."""
        name, rank = self.string(), self.number(_U32)
        expect(0 < rank <= _MOST_AXES, f"tensor {name!r:.80} has {rank} axes")
        sizes = [self.number(_U64) for _ in range(rank)]
        if (code := self.number(_U32)) not in _TYPES:
            kind = _OTHER_TYPES.get(code, code)
            raise UnsupportedError(f"tensor {name!r:.80} has type {kind}, which is not supported")
        if isinstance(type := _TYPES[code], blocks.Format):
            problem = f"rows of {sizes[0]}, which are not whole blocks of {type.name}"
            expect(sizes[0] % type.values == 0, f"tensor {name!r:.80} has {problem}")
        return name, tuple(reversed(sizes)), type, self.number(_U64)
