"""Two axes of a node as a matrix, and copying blocks of one into the layout a kernel wants."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property
from math import gcd

from tilewright.ir import ops
from tilewright.ir.access import through_views, variables
from tilewright.ir.dtypes import F32, DType
from tilewright.ir.graph import Node
from tilewright.ir.indexing import Index, coordinate, flatten, split_linear, unflatten
from tilewright.ir.sizes import Size, product, terms
from tilewright.kernels.blocks import Span
from tilewright.kernels.routines import Frame, Routine
from tilewright.kernels.scalars import conversions
from tilewright.records import record
from tilewright.vector.builder import Values
from tilewright.vector.ir import INDEX, POINTER, Type, Value
from tilewright.vector.symbolic import SizeBuilder

MOST_WOVEN = 4
"""Rows as short as a pixel's colours would fill little of a square."""


@record
class Strided:
    """Element `(i, j)` is `base + i*row_stride + j*column_stride` elements into `node`."""

    node: Node
    base: Size
    row_stride: Size
    column_stride: Size

    def offset(self, row: Size, column: Size) -> Size:
        return self.base + row * self.row_stride + column * self.column_stride

    @property
    def is_by_columns(self) -> bool:
        return self.row_stride == 1 != self.column_stride


@record
class Matrix:
    node: Node
    index: Callable[[Size, Size], Index]
    rows: Size
    columns: Size
    item: Size = 0
    """The variable in `index` that says which matrix of a batch this is."""

    @staticmethod
    def any_of(node: Node, batch_rank: int) -> Matrix:
        """The first axes are the batch, the last is the columns, and the others are the rows."""
        batch, rows = node.shape[:batch_rank], node.shape[batch_rank:-1]
        item = coordinate("item", product(batch))

        def index(row: Size, column: Size) -> Index:
            return (*unflatten(item, batch), *unflatten(row, rows), column)

        return Matrix(node, index, product(rows), node.shape[-1], item)

    @property
    def flipped(self) -> Matrix:
        return Matrix(self.node, lambda i, j: self.index(j, i), self.columns, self.rows, self.item)

    @cached_property
    def coordinates(self) -> Index:
        return self.item, coordinate("row", self.rows), coordinate("column", self.columns)

    @cached_property
    def any_index(self) -> Index:
        return self.index(*self.coordinates[1:])

    def strided(self, node: Node, offset: Size) -> Strided | None:
        """The layout, if `any_index` lies at `offset` in `node` and that has strides."""
        _, row, column = self.coordinates
        by_row = split_linear(offset, row)
        by_column = by_row and split_linear(by_row[0], column)
        if not by_row or not by_column or column in variables((by_row[1],)):
            return None
        return Strided(node, by_column[0], by_row[1], 1 if column == 0 else by_column[1])

    @cached_property
    def in_memory(self) -> Strided | None:
        node, index = through_views(self.node, self.any_index)
        is_input = isinstance(node.op, ops.Input)
        return self.strided(node, flatten(index, node.shape)) if is_input else None

    @property
    def lies_by_columns(self) -> bool:
        return self.in_memory is not None and self.in_memory.is_by_columns


@record
class Alignment:
    """What a routine knows of the spans of an axis that it is given, so that it can use vectors."""

    of_start: int
    of_length: int
    length: int | None = None
    """Kept for a ragged row that is always taken whole, since a mask that is fixed costs less."""

    @staticmethod
    def of(total: Size, block: Size, lanes: int) -> Alignment:
        """For spans that start at multiples of `block`, and end at one or at `total`."""
        if isinstance(total, int) and isinstance(block, int) and total <= block:
            return Alignment(lanes, lanes) if total % lanes == 0 else Alignment(lanes, 1, total)
        of_start = gcd(lanes, *terms(block).values())
        return Alignment(of_start, lanes if of_start == lanes and total % lanes == 0 else 1)

    def span(self, b: SizeBuilder, start: Value, length: Value) -> Span:
        if self.length is not None:
            return 0, self.length
        pairs = (start, self.of_start), (length, self.of_length)
        first, count = (n * b.name(x >> n.bit_length() - 1) for x, n in pairs)
        return first, count


def address_of(frame: Frame, layout: Strided, row: Size, column: Size) -> Value:
    start = frame.elements.inputs[layout.node]
    return frame.b.at(start, layout.offset(row, column), layout.node.dtype)


def stage(
    frame: Frame, source: Matrix, rows: Span, columns: Span, to: Value, stride: Size, dtype: DType
) -> None:
    """Copies a block to `to` as rows `stride` apart, converting and computing it on the way."""
    b, elements, layout = frame.b, frame.elements, source.in_memory
    if layout and layout.is_by_columns and source.node.dtype == dtype:
        start = address_of(frame, layout, rows[0], columns[0])
        transpose_block(frame, dtype, start, layout.column_stride, to, stride, rows[1], columns[1])
        return
    with b.each(rows[1]) as i:

        def copy(j: Size) -> None:
            value = elements.value(source.node, source.index(rows[0] + i, columns[0] + j))
            if source.node.dtype != dtype:
                value = conversions.cast(b, value, dtype)
            elements.store(value, to, i * stride + j, dtype)

        elements.across(columns[1], copy)


def transpose_block(
    frame: Frame,
    dtype: DType,
    source: Value,
    source_stride: Size,
    to: Value,
    stride: Size,
    rows: Size,
    columns: Size,
) -> None:
    """Writes a block of `rows` by `columns` whose columns are contiguous in `source`."""
    b, stored = frame.b, conversions.storage_type(dtype)
    if isinstance(columns, int) and 1 < columns <= MOST_WOVEN and stride == columns:
        done = _weave(frame, stored, source, source_stride, to, rows, columns)
        source, to, rows = b.at(source, done, stored), b.at(to, done * stride, stored), rows - done
    frame.call(TransposeBlock(stored), source, source_stride, to, stride, rows, columns)


def _weave(
    frame: Frame, dtype: DType, source: Value, stride: Size, to: Value, rows: Size, columns: int
) -> Size:
    """Shuffles a vector of each column into rows that lie end to end. Gives the rows it did."""
    b, lanes = frame.b, frame.elements.width
    count = b.let(rows // lanes)
    with b.each(count) as i:
        starts = (b.at(source, min(j, columns - 1) * stride + i * lanes, dtype) for j in range(4))
        parts = [b.load(Type(dtype, (lanes,)), start) for start in starts]
        low, high = (b.shuffle(parts[j], parts[j + 1], range(2 * lanes)) for j in (0, 2))
        order = [j * lanes + lane for lane in range(lanes) for j in range(columns)]
        b.store(b.shuffle(low, high, order), b.at(to, i * lanes * columns, dtype))
    return count * lanes


@record
class TransposeBlock(Routine):
    dtype: DType
    parameters = (POINTER, INDEX, POINTER, INDEX, INDEX, INDEX)

    def define(self, frame: Frame, arguments: Values) -> None:
        b, dtype, (source, source_stride, to, stride, rows, columns) = (
            frame.b,
            self.dtype,
            arguments,
        )
        side = min(8, frame.target.lanes(F32), frame.target.lanes(dtype))
        with b.loop(0, rows, side) as i, b.loop(0, columns, side) as j:
            start = b.offset(source, j * source_stride + i, dtype)
            end = b.offset(to, i * stride + j, dtype)

            def copy() -> tuple[()]:
                tile = b.read_tile(Type(dtype, (side, side)), start, source_stride, transposed=True)
                b.write_tile(tile, end, stride)
                return ()

            def edge() -> tuple[()]:
                # Masks would do, but x86 takes hundreds of cycles over a masked-off, unmapped row.
                with (
                    b.loop(0, b.min(rows - i, side)) as r,
                    b.loop(0, b.min(columns - j, side)) as c,
                ):
                    value = b.load(Type(dtype), b.offset(start, c * source_stride + r, dtype))
                    b.store(value, b.offset(end, r * stride + c, dtype))
                return ()

            b.branch((i + side <= rows) & (j + side <= columns), copy, edge)
