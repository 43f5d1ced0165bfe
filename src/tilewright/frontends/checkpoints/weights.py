"""A checkpoint's tensors: where they lie, and the nodes that use them."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Self

import numpy as np

from tilewright.errors import Error, UnsupportedError
from tilewright.frontends.checkpoints import blocks
from tilewright.frontends.checkpoints.files import Files
from tilewright.ir.builder import Builder
from tilewright.ir.dtypes import F32, U8, Array, DType
from tilewright.ir.graph import Node, expect
from tilewright.ir.scaled import CodedMatMul, Decode
from tilewright.records import record
from tilewright.runtime.memory import weights_buffer

_LARGE_TENSOR = 1 << 17
"""It stays out of the C library's heap, which keeps what is freed within it."""


@record
class Stored:
    """A tensor in a file. Blocks run along its last axis."""

    name: str
    shape: tuple[int, ...]
    type: "DType | blocks.Format"
    file: str
    start: int

    @property
    def nbytes(self) -> int:
        count = math.prod(self.shape)
        if isinstance(self.type, blocks.Format):
            return count // self.type.values * self.type.nbytes
        return count * self.type.itemsize


def require_within(tensors: list[Stored], size: int) -> None:
    """A header cannot make us allocate more than its file holds."""
    for x in tensors:
        end = x.start + x.nbytes
        expect(end <= size, f"it is cut short: tensor {x.name!r} ends at byte {end} of {size}")
    expect(sum(x.nbytes for x in tensors) <= size, "its tensors overlap")


@record(eq=False)
class Matrix:
    """It has a row for each output: of floats, or of the bytes of blocks."""

    data: Array
    format: blocks.Format | None

    @cached_property
    def _words(self) -> Array:
        """A tied embedding needs them twice."""
        assert self.format
        return self.format.words(self.data)

    def part(self, rows: slice | Array) -> Self:
        return replace(self, data=self.data[rows])

    def product(self, b: Builder, x: Node) -> Node:
        if self.format:
            return b.emit(CodedMatMul(self.format.coding), x, b.constant(self._words))
        return b.matmul(x, b.cast(b.constant(self.data.T), F32))

    def rows(self, b: Builder, indices: Node) -> Node:
        if self.format:
            rows = b.emit(Decode(self.format.coding), b.take(b.constant(self._words), indices, 0))
            return b.slice(rows, indices.rank, 0, self.format.depth(self.data))
        return b.cast(b.take(b.constant(self.data), indices, 0), F32)


class Weights:
    """They are asked for by Transformers' names, which `rename` turns into the file's."""

    def __init__(
        self, files: Files, tensors: Mapping[str, Stored], rename: Callable[[str], str]
    ) -> None:
        self._files, self._tensors, self._rename = files, tensors, rename
        self._unused = dict.fromkeys(tensors)

    def __contains__(self, name: str) -> bool:
        return self._rename(name) in self._tensors

    def __len__(self) -> int:
        return len(self._tensors)

    def matrix(self, name: str, rows: int | None, columns: int) -> Matrix:
        stored = self._find(name)
        return self._read(stored, (*(stored.shape[:1] if rows is None else [rows]), columns))

    def vector(self, name: str, size: int) -> Array:
        row = self._read(self._find(name), (size,))
        return np.asarray((row.format.decoded(row.data) if row.format else row.data)[0], F32)

    def refuse_unused(self) -> None:
        """A model would answer wrongly without them."""
        for name in self._unused:
            raise UnsupportedError(f"it has a tensor {name!r}, for which its family has no use")

    def _find(self, name: str) -> Stored:
        if name not in self:
            raise Error(f"it lacks the tensor {self._rename(name)!r}")
        self._unused.pop(self._rename(name), None)
        return self._tensors[self._rename(name)]

    def _read(self, stored: Stored, shape: tuple[int, ...]) -> Matrix:
        problem = f"has shape {list(stored.shape)}, and its settings need {list(shape)}"
        expect(stored.shape == shape and 0 not in shape, f"tensor {stored.name!r} {problem}")
        nbytes = stored.nbytes
        data = weights_buffer(nbytes) if nbytes >= _LARGE_TENSOR else np.empty(nbytes, U8)
        with self._files.open(stored.file) as file:
            file.seek(stored.start)
            file.readinto(data.data)
        rows = data.reshape(math.prod(shape[:-1]), -1)
        if isinstance(stored.type, blocks.Format):
            return Matrix(rows, stored.type)
        return Matrix(rows.view(stored.type), None)
