"""Sources: each gives the address of a block of A or a panel of B, as the microkernel reads it.

One finds the block where it lies if that will do. Others *stage* it: they copy it to scratch
memory, and convert or compute it on the way.
"""

from __future__ import annotations

from tilewright.ir.dtypes import F32, U32, DType
from tilewright.ir.sizes import Size, ceil_div, minimum, round_up
from tilewright.kernels.blocks import Blocks, Span
from tilewright.kernels.formulas import ANY_LENGTH, Formula, Tracer, at_index, axis_symbol
from tilewright.kernels.launches import CallSite
from tilewright.kernels.matrices import Alignment, Matrix, Strided, stage, transpose_block
from tilewright.kernels.products import words
from tilewright.kernels.routines import Captures, Closure, ClosureRoutine, Frame, Slot
from tilewright.plans.products import Plan
from tilewright.records import record
from tilewright.vector.builder import Values
from tilewright.vector.ir import INDEX, POINTER, Type, Value


@record
class Source(ClosureRoutine):
    """Takes a part, an item, a span of A's rows or B's columns, and a span of the steps of K.

    With no steps it stages nothing, and gives an address that is worth prefetching.
    """

    parameters = (INDEX,) * 6


@record
class Block:
    """A source, and the layout of what it gives."""

    source: Closure
    stride: Size = 0
    """Of A, in words: from row to row, or `by_columns` from step to step."""
    by_columns: bool = False
    pitch: Size = 0
    """In bytes: for A from one part to the next, and for a packed B from one panel to the next."""
    is_listed: bool = False
    """Whether it gives an indirection table, whose lines are `stride` apart."""


@record
class Depth:
    """Turns steps of K into elements, for a source that stages them."""

    step: int
    length: Size
    alignment: Alignment

    @staticmethod
    def of(keep: Captures, length: Size, step: int, alignment: Alignment) -> Depth:
        return Depth(step, alignment.length or keep.size(length, step), alignment)

    def span(self, frame: Frame, first: Value, count: Value) -> Span:
        b, start = frame.b, first * self.step
        length = b.min(count * self.step, b.size(self.length) - start)
        return self.alignment.span(b, start, length)


@record
class Staging:
    """What a source of A must know in order to stage it."""

    site: CallSite
    plan: Plan
    most_rows: Size
    most_steps: Size
    alignment: Alignment
    """Of the blocks of K, in elements."""

    @staticmethod
    def of(site: CallSite, plan: Plan, most_rows: Size, depth: Blocks, length: Size) -> Staging:
        alignment = Alignment.of(length, depth.size * plan.left_step, site.target.lanes(F32))
        return Staging(site, plan, most_rows, minimum(depth.total, plan.depth), alignment)

    @property
    def element(self) -> DType:
        """A format's blocks are copied as the words that they are."""
        narrowed = self.plan.format and self.plan.format.narrows_left
        return U32 if narrowed else self.plan.instruction.left

    @property
    def ways(self) -> int:
        return self.plan.instruction.result.itemsize // self.element.itemsize

    @property
    def row(self) -> Size:
        """The elements in a row of a staged block."""
        return self.most_steps * self.plan.left_step

    def room(self, keep: Captures) -> Size:
        return keep.size(self.site.reserve(self.element, self.most_rows * self.row))

    def depth(self, keep: Captures, length: Size) -> Depth:
        return Depth.of(keep, length, self.plan.left_step, self.alignment)

    def staged_rows(self, source: Closure, length: Size) -> Block:
        """For a source that writes rows of `row` elements, from a K of `length`."""
        if length % self.ways != 0:
            keep = Captures()
            sizes = self.depth(keep, length), keep.size(self.row)
            source = keep.close(WholeWords(keep.closure(source), self.element, *sizes))
        return self.rows(source, self.row // self.ways)

    def rows(self, source: Closure, stride: Size) -> Block:
        """A matrix unit cannot gather the columns of such a block, so it gets a copy."""
        if not self.plan.instruction.left_by_columns:
            return Block(source, stride)
        keep, word = Captures(), words.word_type(self.element, self.ways)
        sizes = keep.size(stride), self.room(keep), keep.size(self.most_rows)
        routine = Transposed(keep.closure(source), word, self.plan.left_step // self.ways, *sizes)
        return Block(keep.close(routine), self.most_rows, True)


def left_source(staging: Staging, a: Matrix) -> Block:
    site, layout, element, ways = staging.site, a.in_memory, staging.element, staging.ways
    step, keep = staging.plan.left_step, Captures()
    if layout and layout.is_by_columns and a.node.dtype == element and ways == 1:
        return Block(in_place(site, a.item, layout, step), layout.column_stride, True)
    if layout and words.has_rows_of_words(a, element, ways):
        return staging.rows(in_place(site, a.item, layout, step), layout.row_stride // ways)
    room, depth = staging.room(keep), staging.depth(keep, a.columns)
    if a.lies_by_columns:
        formula, stride = _formula(site, keep, a.flipped, ways), keep.size(staging.most_rows)
        routine = StagedColumns(formula, depth, Alignment(1, 1), element, ways, room, stride)
        return Block(keep.close(routine), staging.most_rows, True)
    rows = StagedRows(_formula(site, keep, a, 1), depth, element, room, keep.size(staging.row))
    return staging.staged_rows(keep.close(rows), a.columns)


def copied_panels(site: CallSite, plan: Plan, b: Matrix, most_steps: Size) -> Block:
    """For a B that is not packed."""
    keep, instruction, ways = Captures(), plan.instruction, plan.instruction.ways
    room = keep.size(site.reserve(instruction.result, most_steps * plan.width))
    formula, depth = _formula(site, keep, b, ways), Depth.of(keep, b.rows, ways, Alignment(1, 1))
    columns = Alignment.of(b.columns, plan.width, site.target.lanes(F32))
    routine = StagedColumns(formula, depth, columns, instruction.right, ways, room, plan.width)
    return Block(keep.close(routine))


def in_place(site: CallSite, item: Size, layout: Strided, step: Size, part: Size = 0) -> Closure:
    """A step of K is so many columns, and the parts are so many elements apart."""
    keep, itemsize = Captures(), layout.node.dtype.itemsize
    address = keep.word(site.inputs[layout.node])
    offset = Tracer(site, keep, (item, 0)).offset(layout.base * itemsize)
    for axis, stride in enumerate((part, layout.row_stride, layout.column_stride * step), 1):
        offset += axis_symbol(axis) * keep.signed(stride * itemsize)
    return keep.close(InPlace(address, offset))


def one_for_each_part(sources: list[Closure]) -> Closure:
    keep = Captures()
    first, *others = map(keep.closure, sources)
    return keep.close(ByPart(first)) if others else sources[0]


def _formula(site: CallSite, keep: Captures, matrix: Matrix, ways: int) -> Formula:
    tracer = Tracer(site, keep, matrix.coordinates, ways)
    tracer.trace(matrix.node, matrix.any_index)
    return tracer.formula


def _matrix(frame: Frame, formula: Formula, item: Value, rows: Size, columns: Size) -> Matrix:
    number = frame.b.name(item)
    return Matrix(formula.nodes(frame)[-1], lambda i, j: (number, i, j), rows, columns)


@record
class InPlace(Source):
    address: Slot
    offset: Size

    def define(self, frame: Frame, arguments: Values) -> Value:
        part, item, row, _, step, _ = map(frame.b.name, arguments)
        offset = at_index(self.offset, (item, part, row, step))
        return frame.b.at(frame.word(self.address, POINTER), offset)


@record
class ByPart(Source):
    first: Slot

    def define(self, frame: Frame, arguments: Values) -> Value:
        return frame.invoke(arguments[0] + self.first, *arguments, gives=POINTER)


@record
class StagedRows(Source):
    formula: Formula
    depth: Depth
    dtype: DType
    room: Size
    stride: Size

    def define(self, frame: Frame, arguments: Values) -> Value:
        a = _matrix(frame, self.formula, arguments[1], ANY_LENGTH, ANY_LENGTH)
        first, rows = map(frame.b.name, arguments[2:4])
        depth, to = self.depth.span(frame, *arguments[4:]), frame.room(self.room)
        stage(frame, a, (first, rows), depth, to, self.stride, self.dtype)
        return to


@record
class StagedColumns(Source):
    """Copies a matrix with K down its columns, as rows of words: a panel, or a transposed A."""

    formula: Formula
    depth: Depth
    columns: Alignment
    dtype: DType
    ways: int
    room: Size
    stride: Size
    """If it is fixed, spare columns are zeroed, as junk could be subnormal and slow to multiply."""

    def define(self, frame: Frame, arguments: Values) -> Value:
        b, to, word = frame.b, frame.room(self.room), words.word_type(self.dtype, self.ways)
        source = _matrix(frame, self.formula, arguments[1], self.depth.length, ANY_LENGTH)
        with b.when(arguments[5] > 0):
            columns = self.columns.span(b, *arguments[2:4])
            depth = self.depth.span(frame, *arguments[4:])
            if isinstance(self.stride, int):
                zeros = b.constant(0, Type(word, (self.stride,)))
                with b.when(arguments[3] < self.stride), b.each(ceil_div(depth[1], self.ways)) as k:
                    b.store(zeros, b.at(to, k * self.stride, word))
            words.interleave(frame, source, depth, columns, to, self.stride, self.dtype, self.ways)
        return to


@record
class WholeWords(Source):
    """Where K ends within a word, this fills the rest of it with 0."""

    rows: Slot
    dtype: DType
    depth: Depth
    stride: Size

    def define(self, frame: Frame, arguments: Values) -> Value:
        b, block = frame.b, frame.invoke(self.rows, *arguments, gives=POINTER)
        length = self.depth.span(frame, *arguments[4:])[1]
        with (
            b.each(b.name(arguments[3])) as i,
            b.each(round_up(length, self.depth.step), length) as k,
        ):
            b.store(b.constant(0, Type(self.dtype)), b.at(block, i * self.stride + k, self.dtype))
        return block


@record
class Transposed(Source):
    rows: Slot
    word: DType
    words_per_step: int
    source_stride: Size
    room: Size
    stride: Size

    def define(self, frame: Frame, arguments: Values) -> Value:
        block, to = frame.invoke(self.rows, *arguments, gives=POINTER), frame.room(self.room)
        sides = frame.b.name(arguments[5]) * self.words_per_step, frame.b.name(arguments[3])
        transpose_block(frame, self.word, block, self.source_stride, to, self.stride, *sides)
        return to
