"""A checkpoint's tensors: where they lie, and the nodes that use them."""

import math
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from typing import Self

import numpy as np

from tilewright.errors import Error, UnsupportedError
from tilewright.frontends.checkpoints.files import Files
from tilewright.frontends.common import blocks
from tilewright.ir.builder import Builder
from tilewright.ir.dtypes import F32, U8, Array, DType
from tilewright.ir.formats.codings import Coding
from tilewright.ir.graph import Node, expect
from tilewright.ir.scaled import CodedMatMul, Decode
from tilewright.records import record
from tilewright.runtime.memory import weights_buffer
from tilewright.runtime.threads import usable_cpus

_LARGE_TENSOR = 1 << 17
"""It stays out of the C library's heap, which keeps what is freed within it."""


@record(eq=False)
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
    """It has a row of `depth` weights for each output: floats, or the words of a coding."""

    data: Array
    depth: int
    coding: Coding | None = None

    @classmethod
    def of_blocks(cls, raw: Array, format: blocks.Format) -> Self:
        return cls(format.words(raw), format.depth(raw), format.coding)

    def part(self, rows: slice | Array) -> Self:
        return replace(self, data=self.data[rows])

    def floats(self) -> Array:
        if self.coding:
            return self.coding.decode(self.data[..., None])[:, : self.depth, 0]
        return self.data.astype(F32)

    def product(self, b: Builder, x: Node) -> Node:
        if self.coding:
            return b.emit(CodedMatMul(self.coding), x, b.constant(self.data))
        return b.matmul(x, b.cast(b.constant(self.data.T), F32))

    def rows(self, b: Builder, indices: Node) -> Node:
        rows = b.take(b.constant(self.data), indices, 0)
        if self.coding:
            return b.slice(b.emit(Decode(self.coding), rows), indices.rank, 0, self.depth)
        return b.cast(rows, F32)


class Weights:
    """They are asked for by Transformers' names, which `rename` turns into the file's."""

    def __init__(
        self, files: Files, tensors: Mapping[str, Stored], rename: Callable[[str], str]
    ) -> None:
        self._files, self._tensors, self._rename = files, tensors, rename
        self._unused = dict.fromkeys(tensors)
        self._ahead: dict[Stored, Future[Matrix]] = {}

    @contextmanager
    def loading(self) -> Iterator[None]:
        """Meanwhile every core reads matrices and recodes their blocks, which releases the GIL."""
        pool = ThreadPoolExecutor(usable_cpus(), "tilewright-read")
        try:
            large = (x for x in self._tensors.values() if x.nbytes >= _LARGE_TENSOR)
            self._ahead = {x: pool.submit(self._load, x) for x in large}
            yield
        finally:
            pool.shutdown(cancel_futures=True)

    def __contains__(self, name: str) -> bool:
        return self._rename(name) in self._tensors

    def __len__(self) -> int:
        return len(self._tensors)

    def matrix(self, name: str, rows: int | None, columns: int) -> Matrix:
        stored = self._find(name)
        return self._take(stored, (*(stored.shape[:1] if rows is None else [rows]), columns))

    def vector(self, name: str, size: int) -> Array:
        return self._take(self._find(name), (size,)).floats().ravel()

    def refuse_unused(self) -> None:
        """A model would answer wrongly without them."""
        for name in self._unused:
            raise UnsupportedError(f"it has a tensor {name!r}, for which its family has no use")

    def _find(self, name: str) -> Stored:
        if name not in self:
            raise Error(f"it lacks the tensor {self._rename(name)!r}")
        self._unused.pop(self._rename(name), None)
        return self._tensors[self._rename(name)]

    def _take(self, stored: Stored, shape: tuple[int, ...]) -> Matrix:
        problem = f"has shape {list(stored.shape)}, and its settings need {list(shape)}"
        expect(stored.shape == shape and 0 not in shape, f"tensor {stored.name!r} {problem}")
        return self._ahead.pop(stored).result() if stored in self._ahead else self._load(stored)

    def _load(self, stored: Stored) -> Matrix:
        nbytes, (*rows, depth) = stored.nbytes, stored.shape
        # Blocks are recoded at once, so the next tensor's can reuse their pages.
        is_kept = nbytes >= _LARGE_TENSOR and not isinstance(stored.type, blocks.Format)
        data = weights_buffer(nbytes) if is_kept else np.empty(nbytes, U8)
        with self._files.open(stored.file) as file:
            file.seek(stored.start)
            file.readinto(data.data)
        data = data.reshape(math.prod(rows), -1)
        if isinstance(stored.type, blocks.Format):
            return Matrix.of_blocks(data, stored.type)
        return Matrix(data.view(stored.type), depth)
