"""Sequences of tensors. They exist only in the reader: the graph sees the tensors that hold them.

Each kind keeps what is known, so that the usual uses cost nothing. An element of a split is a
slice, and joining what a loop has appended is a view of its stack. `Ragged` can hold any sequence.
"""

from __future__ import annotations

from collections.abc import Iterable
from enum import Enum
from functools import reduce
from typing import TypeAlias

from tilewright.errors import Error
from tilewright.frontends.common.shapes import size_from
from tilewright.frontends.onnx.values import Compound, Packed
from tilewright.ir import functions as fn
from tilewright.ir import ops
from tilewright.ir.builder import Builder, normal_axis
from tilewright.ir.dtypes import I64, DType
from tilewright.ir.functions import Combiner
from tilewright.ir.graph import Node, expect
from tilewright.ir.regions import RankError
from tilewright.ir.sizes import Shape, Size, ceil_div, maximum, minimum, product
from tilewright.records import record
from tilewright.runtime import edges
from tilewright.runtime.abi import MAX_RANK


class NoShape(Enum):
    NO_ELEMENTS = 0
    ANY_RANK = 1


CommonShape: TypeAlias = tuple[int | None, ...] | NoShape
"""What all elements share. None stands for a size that may differ."""


def fixed_sizes(shape: Shape) -> CommonShape:
    return tuple(size if isinstance(size, int) else None for size in shape)


def common_shape(shapes: Iterable[CommonShape]) -> CommonShape:
    def of_both(a: CommonShape, b: CommonShape) -> CommonShape:
        if isinstance(a, tuple) and isinstance(b, tuple) and len(a) == len(b):
            return tuple(x if x == y else None for x, y in zip(a, b, strict=True))
        return NoShape.ANY_RANK

    known: list[CommonShape] = [shape for shape in shapes if shape is not NoShape.NO_ELEMENTS]
    return reduce(of_both, known) if known else NoShape.NO_ELEMENTS


@record
class TensorSequence(Compound):
    """Whoever passes a position or a range has checked that it lies within the sequence."""

    kind = "a sequence"

    @property
    def dtype(self) -> DType:
        raise NotImplementedError

    @property
    def length(self) -> Size:
        raise NotImplementedError

    @property
    def common(self) -> CommonShape:
        raise NotImplementedError

    def item(self, b: Builder, position: Size) -> Node:
        return self.ragged(b).item(b, position)

    def part(self, b: Builder, start: Size, count: Size) -> TensorSequence:
        return self.ragged(b).part(b, start, count)

    def concatenated(self, b: Builder, axis: int) -> Node:
        return self.ragged(b).concatenated(b, axis)

    def stacked(self, b: Builder) -> Node:
        """With a new first axis. The run fails if the elements differ in shape."""
        return self.ragged(b).stacked(b)

    def ragged(self, b: Builder) -> Ragged:
        raise NotImplementedError

    def appended(self, b: Builder, x: Node) -> TensorSequence:
        return joined(b, self, Listed(x.dtype, (x,)))

    @property
    def uniform_shape(self) -> Shape | None:
        """The shape that every element is known to have."""
        return None

    def packed(self, b: Builder) -> Packed:
        ragged = self.ragged(b)
        return Packed(edges.Ragged(), (ragged.elements, ragged.shapes), self.dtype, None)


@record
class Listed(TensorSequence):
    """Its length is known, and each element is a value of its own."""

    element_type: DType
    items: tuple[Node, ...] = ()

    @property
    def dtype(self) -> DType:
        return self.element_type

    @property
    def length(self) -> Size:
        return len(self.items)

    @property
    def common(self) -> CommonShape:
        return common_shape(fixed_sizes(x.shape) for x in self.items)

    @property
    def uniform_shape(self) -> Shape | None:
        shapes = {x.shape for x in self.items}
        return shapes.pop() if len(shapes) == 1 else None

    def _as_one(self, b: Builder) -> TensorSequence:
        return self.ragged(b) if self.uniform_shape is None else Stacked(self.stacked(b))

    def item(self, b: Builder, position: Size) -> Node:
        if isinstance(position, int):
            return self.items[position]
        return self._as_one(b).item(b, position)

    def part(self, b: Builder, start: Size, count: Size) -> TensorSequence:
        if isinstance(start, int) and isinstance(count, int):
            return Listed(self.dtype, self.items[start : start + count])
        return self._as_one(b).part(b, start, count)

    def concatenated(self, b: Builder, axis: int) -> Node:
        return b.concat(self.items, axis)

    def stacked(self, b: Builder) -> Node:
        return b.concat([b.unsqueeze(x, [0]) for x in self.items], 0)

    def ragged(self, b: Builder) -> Ragged:
        rows = [b.reshape(x, [x.type.count]) for x in self.items] or [b.full([0], 0, self.dtype)]
        shapes = b.sizes([shape_row(x.shape) for x in self.items])
        return Ragged.of(
            b, b.concat(rows, 0), b.reshape(shapes, (self.length, MAX_RANK)), self.common
        )


@record
class Stacked(TensorSequence):
    """Its elements lie along the first axis of one tensor."""

    stack: Node

    @property
    def dtype(self) -> DType:
        return self.stack.dtype

    @property
    def length(self) -> Size:
        return self.stack.shape[0]

    @property
    def common(self) -> CommonShape:
        return fixed_sizes(self.uniform_shape)

    @property
    def uniform_shape(self) -> Shape:
        return self.stack.shape[1:]

    def item(self, b: Builder, position: Size) -> Node:
        return b.index(self.stack, 0, position)

    def part(self, b: Builder, start: Size, count: Size) -> TensorSequence:
        return Stacked(b.slice(self.stack, 0, start, count))

    def concatenated(self, b: Builder, axis: int) -> Node:
        shape = list(self.uniform_shape)
        axis = normal_axis(axis, len(shape))
        shape[axis] *= self.length
        return b.reshape(b.move_axis(self.stack, 0, axis), shape)

    def stacked(self, b: Builder) -> Node:
        return self.stack

    def ragged(self, b: Builder) -> Ragged:
        shapes = b.broadcast(b.sizes(shape_row(self.uniform_shape)), (self.length, MAX_RANK))
        return Ragged.of(b, b.reshape(self.stack, [self.stack.type.count]), shapes, self.common)


@record
class Chunks(TensorSequence):
    """A tensor cut along `axis` into pieces of `size`, of which the last may be shorter."""

    whole: Node
    axis: int
    size: Size

    @property
    def dtype(self) -> DType:
        return self.whole.dtype

    @property
    def length(self) -> Size:
        return ceil_div(self.whole.shape[self.axis], self.size)

    @property
    def common(self) -> CommonShape:
        return _all_but(self.whole.shape, self.axis)

    def item(self, b: Builder, position: Size) -> Node:
        start = position * self.size
        count = maximum(minimum(self.size, self.whole.shape[self.axis] - start), 0)
        return b.slice(self.whole, self.axis, start, b.simplified(count))

    def concatenated(self, b: Builder, axis: int) -> Node:
        is_whole = normal_axis(axis, self.whole.rank) == self.axis
        return self.whole if is_whole else super().concatenated(b, axis)

    def ragged(self, b: Builder) -> Ragged:
        left = b.sub(self.whole.shape[self.axis], b.mul(b.iota([self.length], 0), self.size))
        return Ragged.split(b, self.whole, self.axis, b.minimum(left, self.size))


@record
class Ragged(TensorSequence):
    """Any sequence, in the form that `edges.Ragged` has."""

    elements: Node
    shapes: Node
    starts: Node
    """Where each tensor starts among `elements`, and then where the last ends."""
    shared: CommonShape

    @staticmethod
    def of(b: Builder, elements: Node, shapes: Node, shared: CommonShape) -> Ragged:
        counts = b.reduce(Combiner.PRODUCT, b.apply(fn.ABS, shapes), [1])
        return Ragged(elements, shapes, _starts(b, counts), shared)

    @staticmethod
    def split(b: Builder, x: Node, axis: int, lengths: Node) -> Ragged:
        """The caller vouches that `lengths` are not negative, and add up to the axis."""
        total, outer, inner = x.shape[axis], product(x.shape[:axis]), product(x.shape[axis + 1 :])
        is_cut = b.apply(fn.EQ, b.iota([MAX_RANK], 0), axis)
        shapes = b.select(is_cut, b.unsqueeze(lengths, [1]), b.sizes(shape_row(x.shape)))
        rows = b.reshape(x, (outer * total, inner))
        if outer != 1:
            row = b.iota([outer * total], 0)
            start, length = (b.take(y, b.div(row, outer), 0) for y in _pieces(b, lengths, total))
            within = b.sub(row, b.mul(start, outer))
            column = b.add(start, b.apply(fn.REM, within, length))
            source = b.add(b.mul(b.div(within, length), total), column)
            rows = b.take(rows, source, 0)
        return Ragged.of(b, b.reshape(rows, [x.type.count]), shapes, _all_but(x.shape, axis))

    @property
    def dtype(self) -> DType:
        return self.elements.dtype

    @property
    def length(self) -> Size:
        return self.shapes.shape[0]

    @property
    def common(self) -> CommonShape:
        return self.shared

    def ragged(self, b: Builder) -> Ragged:
        return self

    def item(self, b: Builder, position: Size) -> Node:
        row = b.index(self.shapes, 0, position)
        shape = [
            size_from(b, b.index(row, 0, axis)) if size is None else size
            for axis, size in enumerate(self._fixed_sizes())
        ]
        return self._tensor(b, self._start(b, position), shape)

    def part(self, b: Builder, start: Size, count: Size) -> TensorSequence:
        first, end = self._start(b, start), self._start(b, start + count)
        elements = self._tensor(b, first, [maximum(end - first, 0)])
        return Ragged.of(b, elements, b.slice(self.shapes, 0, start, count), self.shared)

    def stacked(self, b: Builder) -> Node:
        shape = [self._one_size(b, axis) for axis in range(len(self._fixed_sizes()))]
        return b.reshape(self.elements, (self.length, *shape))

    def concatenated(self, b: Builder, axis: int) -> Node:
        rank = len(self._fixed_sizes())
        axis = normal_axis(axis, rank)
        if self._fixed_sizes()[axis] is not None:
            return Stacked(self.stacked(b)).concatenated(b, axis)
        lengths = b.index(self.shapes, 1, axis)
        total = size_from(b, b.sum(lengths, [0]))
        shape = [total if i == axis else self._one_size(b, i) for i in range(rank)]
        outer, inner = product(shape[:axis]), product(shape[axis + 1 :])
        rows = b.reshape(self.elements, (outer * total, inner))
        if outer != 1:
            start, length = _pieces(b, lengths, total)
            before, column = (b.iota((outer, total), i) for i in (0, 1))
            within = b.add(b.mul(before, length), b.sub(column, start))
            rows = b.take(rows, b.add(b.mul(start, outer), within), 0)
        return b.reshape(rows, shape)

    def _fixed_sizes(self) -> tuple[int | None, ...]:
        if self.shared is NoShape.NO_ELEMENTS:
            raise Error("the sequence is empty")
        if self.shared is NoShape.ANY_RANK:
            raise RankError("the sequence's tensors may differ in rank, and a rank must be fixed")
        return self.shared

    def _one_size(self, b: Builder, axis: int) -> Size:
        if (fixed := self._fixed_sizes()[axis]) is not None:
            return fixed
        sizes = b.index(self.shapes, 1, axis)
        ends = (Combiner.MINIMUM, Combiner.MAXIMUM)
        least, most = (size_from(b, b.reduce(end, sizes, [0])) for end in ends)
        b.require_equal(
            least, most, f"the sequence's tensors have sizes <0> and <1> on axis {axis}"
        )
        return most

    def _start(self, b: Builder, position: Size) -> Size:
        if position in (0, self.length):
            return 0 if position == 0 else self.elements.shape[0]
        return size_from(b, b.index(self.starts, 0, position))

    def _tensor(self, b: Builder, start: Size, shape: list[Size]) -> Node:
        # A caller from C makes the table of shapes itself, so it is not trusted.
        problem = "a sequence's shapes need <0> elements, and it has <1>"
        b.require_at_most(start + product(shape), self.elements.shape[0], problem)
        return b.reshape(b.slice(self.elements, 0, start, product(shape)), shape)


def joined(b: Builder, *sequences: TensorSequence) -> TensorSequence:
    """One after another."""
    dtype = sequences[0].dtype
    for other in sequences:
        expect(other.dtype == dtype, f"a sequence of {dtype} cannot hold {other.dtype}")
    parts = [x for x in sequences if x.length != 0]
    if len(parts) == 1:
        return parts[0]
    if len(lists := [x for x in parts if isinstance(x, Listed)]) == len(parts):
        return Listed(dtype, tuple(item for x in lists for item in x.items))
    shapes = {x.uniform_shape for x in parts}
    if len(shapes) == 1 and None not in shapes:
        return Stacked(b.concat([x.stacked(b) for x in parts], 0))
    ragged = [x.ragged(b) for x in parts]
    elements, tables = [x.elements for x in ragged], [x.shapes for x in ragged]
    shared = common_shape(x.common for x in parts)
    return Ragged.of(b, b.concat(elements, 0), b.concat(tables, 0), shared)


def shape_row(shape: Shape) -> list[Size]:
    expect(len(shape) <= MAX_RANK, f"a sequence holds rank {len(shape)}; the limit is {MAX_RANK}")
    return [*shape, *[-1] * (MAX_RANK - len(shape))]


def _all_but(shape: Shape, axis: int) -> CommonShape:
    return tuple(n if isinstance(n, int) and i != axis else None for i, n in enumerate(shape))


def _starts(b: Builder, lengths: Node) -> Node:
    return b.pad(b.emit(ops.Scan(Combiner.SUM, 0), lengths), [1], [0])


def _pieces(b: Builder, lengths: Node, total: Size) -> tuple[Node, Node]:
    """For each of `total` positions, the start and the length of the piece that holds it."""
    starts = _starts(b, lengths)
    ends = b.slice(starts, 0, 1, lengths.shape[0])
    ending = b.scatter(
        b.full([total + 1], 0, I64), [ends], b.full(ends.shape, 1, I64), Combiner.SUM
    )
    piece = b.emit(ops.Scan(Combiner.SUM, 0), b.slice(ending, 0, 0, total))
    return b.take(starts, piece, 0), b.take(lengths, piece, 0)
