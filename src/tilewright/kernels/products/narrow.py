"""Narrows rows of floats to the scaled blocks of a number format.

One shared function takes a run of blocks, as many at a time as a vector has lanes. Their statistics
are then gathered into one vector, so that a scale costs a few instructions and no scalar division.
"""

from collections.abc import Callable
from functools import reduce
from math import inf, sqrt

from tilewright.ir.dtypes import F32, FLOATS, I32, U32
from tilewright.ir.formats import Limits, NumberFormat
from tilewright.ir.formats.narrowing import SMALLEST_SCALE
from tilewright.ir.indexing import unflatten
from tilewright.ir.scaled import Narrow
from tilewright.ir.sizes import Size, product, round_up
from tilewright.kernels.blocks import Span, short_tasks
from tilewright.kernels.launches import Launch
from tilewright.kernels.matrices import Matrix, address_of, stage
from tilewright.kernels.routines import Frame, Routine
from tilewright.kernels.task import Task
from tilewright.plans.kernels import NarrowKernel
from tilewright.records import record
from tilewright.vector import ir
from tilewright.vector.builder import Builder, Values
from tilewright.vector.ir import INDEX, POINTER, Type, Value

ROUNDER = 1.5 * 2**23
"""Adding it rounds a small float to an integer, which is then in the low bits."""

SAFE_RANGE = 2.0**50
"""Squares of a block whose largest is within this factor of 1 neither overflow nor vanish."""

MOST_UNROLLED = 4


def emit_narrow(task: Task, kernel: NarrowKernel) -> Launch:
    b, node = task.b, kernel.anchor
    assert isinstance(node.op, Narrow)
    (x,), (output,) = node.operands, task.outputs[node]
    total, depth = product(x.shape[:-1]), x.shape[-1]
    source = Matrix(x, lambda i, j: (*unflatten(i, x.shape[:-1]), j), total, depth)
    cycles = x.type.count // 2
    chunks = short_tasks(total, cycles)
    rows = chunks.span(b, task.index)
    to = b.at(output, rows[0] * node.shape[-1], U32)
    narrow_rows(task, node.op.format, source, rows, chunks.size, to)
    return task.finish(chunks.count, cycles)


def narrow_rows(
    task: Task, format: NumberFormat, source: Matrix, rows: Span, most: Size, to: Value
) -> None:
    """Writes the words of at most `most` rows, one row after another."""
    b, layout, depth = task.b, source.in_memory, source.columns
    padded = round_up(depth, format.coding.span)
    if layout and (layout.node.dtype, layout.column_stride, depth) == (F32, 1, padded):
        floats, stride = address_of(task, layout, rows[0], 0), layout.row_stride
    else:
        floats, stride = task.scratch(F32, most * padded), padded
        stage(task, source, rows, (0, depth), floats, padded, F32)
        with b.each(rows[1] if padded != depth else 0) as i, b.each(padded, depth) as k:
            b.store(b.constant(0, Type(F32)), b.at(floats, i * padded + k, F32))
    per_row = padded // format.block
    routine = NarrowBlocks(format)
    if per_row == 1 or stride == padded:
        apart = stride if per_row == 1 else format.block
        task.call(routine, floats, apart, to, rows[1] * per_row)
        return
    with b.each(rows[1]) as i:
        row, words = b.at(floats, i * stride, F32), b.at(to, i * per_row * format.left_words, U32)
        task.call(routine, row, format.block, words, per_row)


@record
class NarrowBlocks(Routine):
    """Takes the floats, the stride of their blocks, the words, and the count of blocks."""

    format: NumberFormat
    parameters = (POINTER, INDEX, POINTER, INDEX)

    def define(self, frame: Frame, arguments: Values) -> None:
        _Narrowing(frame.b, self.format, frame.elements.width).define()


def scale_for(b: Builder, least: Value, poison: Value) -> tuple[Value, Value]:
    """A block's scale and multiplier. `poison` is 0, or NaN if the block is not finite."""
    usable = b.max(least, SMALLEST_SCALE)
    return b.select(least > 0, usable, 0) + poison, 1 / usable


def rounded_bits(b: Builder, x: Value, multiplier: Value) -> Value:
    """An i32 whose low 16 bits are the nearest integer to the product."""
    return b.bitcast(b.fma(x, multiplier, ROUNDER), I32)


class _Narrowing:
    """Takes the floats, how far apart their blocks are, the words, and how many blocks."""

    def __init__(self, b: Builder, format: NumberFormat, lanes: int) -> None:
        self.b, self.format, self.limits = b, format, format.limits[0]
        self.lanes = max(lanes, len(format.left_order))
        self.vector = Type(F32, (self.lanes,))
        self.largest, self.squares, self.sums = (self._reserve(self.lanes) for _ in range(3))
        self.scales, self.multipliers, self.fields = (self._reserve(1) for _ in range(3))

    def _reserve(self, vectors: int) -> Value:
        """Zeroed, since a short run leaves some unwritten, and junk could be slow to add."""
        b = self.b
        address = b.emit(ir.Reserve(vectors * self.lanes * F32.itemsize), [], POINTER)
        for i in range(vectors):
            b.store(b.constant(0, self.vector), b.offset(address, i * self.lanes, F32))
        return address

    def define(self) -> None:
        b, format = self.b, self.format
        floats, apart, words, total = b.arguments
        with b.loop(0, total, self.lanes) as first:
            count = b.min(total - first, self.lanes)

            def source(i: Value) -> Value:
                return b.offset(floats, (first + i) * apart, F32)

            def destination(i: Value) -> Value:
                return b.offset(words, (first + i) * format.left_words, U32)

            with b.loop(0, count) as i:
                self._measure(source(i), i)
            self._choose_scales()
            with b.loop(0, count) as i:
                self._convert(source(i), destination(i), i)
            for place, field in enumerate(self._header() if format.zero else (), 1):
                b.store(field, self.fields)
                with b.loop(0, count) as i:
                    word = b.load(Type(field.dtype), b.offset(self.fields, i, U32))
                    b.store(word, b.offset(destination(i), place, U32))

    def _fold(
        self, block: Value, initial: Values, advance: Callable[[Value, Values, Values], Values]
    ) -> Values:
        """`advance(position, vectors, carried)` over a block, whose values come in their order."""
        b, order, vectors = self.b, self.format.left_order, self.format.block // self.lanes
        together = next(n for n in range(MOST_UNROLLED, 0, -1) if vectors % n == 0)
        places = [start + i for start in range(0, self.lanes, len(order)) for i in order]

        def trip(position: Value, carried: Values) -> Values:
            start = b.offset(block, position, F32)
            loaded = [
                b.load(self.vector, b.offset(start, i * self.lanes, F32)) for i in range(together)
            ]
            return advance(position, [b.shuffle(x, x, places) for x in loaded], carried)

        if together == vectors:
            return trip(b.constant(0), initial)
        return b.fold(0, self.format.block, together * self.lanes, initial, trip)

    def _measure(self, block: Value, number: Value) -> None:
        b = self.b

        def size(x: Value) -> Value:
            if not self.limits.by_pairs:
                return abs(x)
            # Halved, so that the sum is finite.
            neighbours = b.shuffle(x, x, [i ^ 1 for i in range(self.lanes)])
            return b.max(abs(x) * 0.5, abs(b.fma(x, 0.5, neighbours * 0.5)))

        def advance(_: Value, vectors: Values, carried: Values) -> Values:
            squares = reduce(
                lambda total, x: b.fma(x, x, total), vectors[1:], vectors[0] * vectors[0]
            )
            largest = reduce(b.max, map(size, vectors))
            if carried[0].constant is not None:
                return largest, squares
            return b.max(largest, carried[0]), squares + carried[1]

        results = self._fold(block, [b.constant(0, self.vector)] * 2, advance)
        for result, place in zip(results, (self.largest, self.squares), strict=True):
            b.store(result, b.offset(place, number * self.lanes, F32))

    def _choose_scales(self) -> None:
        b, limits = self.b, self.limits
        largest = self._of_each(self.largest, self.vector, b.max)
        squares = self._of_each(self.squares, self.vector, Value.__add__, limits.by_halves)
        reach = 2 if limits.by_pairs else 1
        least = largest * (reach / limits.largest)
        if limits.norm < inf:
            least = b.max(least, self._by_norm(limits, largest, squares, reach))
        # A sum of squares is NaN only if an element is.
        poison = b.select(b.is_nan(squares), squares, largest * 0)
        for value, place in zip(
            scale_for(b, least, poison), (self.scales, self.multipliers), strict=True
        ):
            b.store(value, place)

    def _by_norm(self, limits: Limits, largest: Value, squares: Value, reach: int) -> Value:
        """Outside the safe range, as if every element were the largest."""
        b, terms = self.b, self.format.block // (2 if limits.by_halves else 1)
        is_safe = (largest > 1 / SAFE_RANGE) & (largest < SAFE_RANGE)
        exact = b.arith("sqrt", squares) * (1 / limits.norm)
        return b.select(is_safe, exact, largest * (reach * sqrt(terms) / limits.norm))

    def _convert(self, block: Value, words: Value, number: Value) -> None:
        b, format, integers = self.b, self.format, self.vector.of(I32)
        scale, multiplier = (
            b.load(Type(F32), b.offset(x, number, F32)) for x in (self.scales, self.multipliers)
        )
        b.store(scale, words)
        values = b.offset(words, format.left_header, U32)

        def advance(position: Value, vectors: Values, carried: Values) -> Values:
            if format.left in FLOATS:
                results = [x * multiplier for x in vectors]
            else:
                results = [rounded_bits(b, x, multiplier) for x in vectors]
            start = b.offset(values, position, format.left)
            for i, result in enumerate(results):
                b.store(
                    b.convert(result, format.left), b.offset(start, i * self.lanes, format.left)
                )
            return [reduce(Value.__add__, results, total) for total in carried]

        bias = -(format.block // self.lanes) * int(F32.type(ROUNDER).view(I32))
        for total in self._fold(
            block, [b.constant(bias, integers)] if format.zero else [], advance
        ):
            if format.halves:
                total = b.select(b.compare("ne", b.step(self.lanes) & 2, 0), total << 16, total)
            b.store(total, b.offset(self.sums, number * self.lanes, I32))

    def _header(self) -> list[Value]:
        """What B's zero adds to the sums of each block, negated. Then what its offsets multiply."""
        b, zero = self.b, self.format.zero
        sums = self._of_each(self.sums, self.vector.of(I32), Value.__add__)
        correction = sums * -zero
        if self.format.halves:
            low = sums << 16 >> 16
            correction, sums = low * -zero & 0xFFFF | (sums - low) * -zero, low + (sums - low >> 16)
        if not self.format.coding.offset:
            return [correction]
        return [correction, b.convert(sums, F32) * b.load(self.vector, self.scales)]

    def _of_each(
        self,
        address: Value,
        type: Type,
        combine: Callable[[Value, Value], Value],
        by_halves: bool = False,
    ) -> Value:
        """Lane `i` combines vector `i`. `by_halves` gives the greater result of its halves."""
        b = self.b
        starts = (b.offset(address, i * self.lanes, type.dtype) for i in range(self.lanes))
        vectors = [b.load(type, start) for start in starts]
        return b.combine_each(vectors, combine, self._greater if by_halves else None)

    def _greater(self, x: Value, y: Value) -> Value:
        """Of two sums of squares, and NaN if either is."""
        return self.b.select(self.b.is_nan(x + y), x + y, self.b.max(x, y))
