"""Narrows rows of floats to the scaled blocks of a number format.

One shared function takes a run of blocks, as many at a time as a vector has lanes. Their statistics
are then gathered into one vector, so that a scale costs a few instructions and no scalar division.
"""

from collections.abc import Callable
from functools import reduce
from math import inf, sqrt

from tilewright.ir import ops
from tilewright.ir.access import accesses, is_swept
from tilewright.ir.dtypes import F32, FLOATS, I32, I64, U32
from tilewright.ir.formats import ROUNDER, ROUNDER_BITS, Limits, NumberFormat
from tilewright.ir.formats.narrowing import SMALLEST_SCALE
from tilewright.ir.formats.rotation import left_factors
from tilewright.ir.indexing import coordinate, unflatten
from tilewright.ir.scaled import Narrow
from tilewright.ir.sizes import Size, product, round_up
from tilewright.kernels.blocks import Span, short_tasks
from tilewright.kernels.launches import Launch
from tilewright.kernels.matrices import Matrix, address_of, stage
from tilewright.kernels.routines import Frame, Routine
from tilewright.kernels.task import Task
from tilewright.plans.kernels import NarrowKernel
from tilewright.records import record
from tilewright.targets import Target
from tilewright.vector.builder import Builder, Values
from tilewright.vector.ir import INDEX, POINTER, Type, Value

SAFE_RANGE = 2.0**50
"""Squares of a block whose largest is within this factor of 1 neither overflow nor vanish."""

MOST_UNROLLED = 4


def emit_narrow(task: Task, kernel: NarrowKernel) -> Launch:
    """Its body may compute the rows too, as a norm does."""
    b, elements, node = task.b, task.elements, kernel.anchor
    assert isinstance(node.op, Narrow)
    (x,), (output,) = node.operands, task.outputs[node]
    total, depth = product(x.shape[:-1]), x.shape[-1]
    source = Matrix(x, lambda i, j: (*unflatten(i, x.shape[:-1]), j), total, depth)
    others = [y for y in task.outputs if y is not node]
    reduces = any(isinstance(y.op, ops.Reduce) for y in task.body.nodes())
    cycles = x.type.count // (1 if reduces else 2)
    chunks = short_tasks(total, cycles)
    rows = chunks.span(b, task.index)

    def compute(floats: Value, stride: Size) -> None:
        with b.each(rows[1]) as i:
            row = source.index(b.let(rows[0] + i, total), 0)[:-1]
            for y, index in accesses(task.body, (*row, coordinate("k", depth))):
                if isinstance(y.op, ops.Reduce) and not is_swept(index):
                    elements.value(y, index)

            def write(k: Size) -> None:
                elements.store(elements.value(x, (*row, k)), floats, i * stride + k, F32)
                for y in others:
                    task.write(y, (*row, k), elements.value(y, (*row, k)))

            elements.across(depth, write)

    to = b.at(output, rows[0] * node.shape[-1], U32)
    fill = compute if reduces or others else None
    narrow_rows(task, node.op.format, source, rows, chunks.size, to, fill)
    return task.finish(chunks.count, cycles)


def narrow_rows(
    task: Task,
    format: NumberFormat,
    source: Matrix,
    rows: Span,
    most: Size,
    to: Value,
    fill: Callable[[Value, Size], None] | None = None,
) -> None:
    """Writes the words of at most `most` rows, one row after another.

    `fill(address, stride)` writes their floats, if staging them will not do.
    """
    b, layout, depth = task.b, None if fill else source.in_memory, source.columns
    padded = round_up(depth, format.coding.span)
    if layout and (layout.node.dtype, layout.column_stride, depth) == (F32, 1, padded):
        floats, stride = address_of(task, layout, rows[0], 0), layout.row_stride
    else:
        floats, stride, zero = task.scratch(F32, most * padded), padded, b.constant(0, Type(F32))
        with b.each(rows[1] if padded != depth else 0) as i:
            spare = round_up(padded - depth, task.elements.width)
            end = b.at(floats, (i + 1) * padded - spare, F32)
            task.elements.across(spare, lambda k: task.elements.store(zero, end, k, F32))
        if fill:
            fill(floats, padded)
        else:
            stage(task, source, rows, (0, depth), floats, padded, F32)
    per_row = padded // format.block
    routine, room = NarrowBlocks(format), task.scratch(F32, rotated_floats(format, task.target))
    if per_row == 1 or stride == padded:
        apart = stride if per_row == 1 else format.block
        task.call(routine, floats, apart, to, rows[1] * per_row, room)
        return
    with b.each(rows[1]) as i:
        row, words = b.at(floats, i * stride, F32), b.at(to, i * per_row * format.left_words, U32)
        task.call(routine, row, format.block, words, per_row, room)


def blocks_at_once(format: NumberFormat, target: Target) -> int:
    return max(target.lanes(F32), len(format.left_order))


def rotated_floats(format: NumberFormat, target: Target) -> int:
    """The room that `NarrowBlocks` needs."""
    return blocks_at_once(format, target) * format.block if format.rotation else 0


@record
class NarrowBlocks(Routine):
    """Takes the floats, the stride of their blocks, the words, the count of blocks, and room.

    The room may be where the floats are, if their blocks lie end to end.
    """

    format: NumberFormat
    is_listed: bool = False
    """Whether it takes a list of each block's address, and not words that lie end to end."""
    parameters = (POINTER, INDEX, POINTER, INDEX, POINTER)

    def define(self, frame: Frame, arguments: Values) -> None:
        lanes = blocks_at_once(self.format, frame.target)
        _Narrowing(frame.b, self.format, lanes).define(self.is_listed)


def scale_for(b: Builder, least: Value, poison: Value) -> tuple[Value, Value]:
    """A block's scale and multiplier. `poison` is 0, or NaN if the block is not finite."""
    usable = b.max(least, SMALLEST_SCALE)
    return b.select(least > 0, usable, 0) + poison, 1 / usable


def rounded_bits(b: Builder, x: Value, multiplier: Value) -> Value:
    """An i32 whose low 16 bits are the nearest integer to the product."""
    return b.bitcast(b.fma(x, multiplier, ROUNDER), I32)


class _Narrowing:
    def __init__(self, b: Builder, format: NumberFormat, lanes: int) -> None:
        self.b, self.format, self.limits, self.lanes = b, format, format.limits[0], lanes
        self.vector = Type(F32, (lanes,))
        size = lanes * F32.itemsize
        self.largest, self.squares, self.sums = (b.reserve(lanes * size, size) for _ in range(3))
        self.scales, self.multipliers, self.fields = (b.reserve(size, size) for _ in range(3))

    def define(self, is_listed: bool) -> None:
        b, format = self.b, self.format
        floats, apart, words, total, room = b.arguments
        with b.loop(total, self.lanes) as i:  # Junk could be subnormal, and so slow.
            for vectors in self.largest, self.squares:
                b.store(b.constant(0, self.vector), b.offset(vectors, i * self.lanes, F32))
        with b.loop(0, total, self.lanes) as first:
            count = b.min(total - first, self.lanes)

            def given(i: Value) -> Value:
                return b.offset(floats, (first + i) * apart, F32)

            def source(i: Value) -> Value:
                return b.offset(room, i * format.block, F32) if format.rotation else given(i)

            def destination(i: Value) -> Value:
                if is_listed:
                    return b.load(POINTER, b.offset(words, first + i, I64))
                return b.offset(words, (first + i) * format.left_words, U32)

            with b.loop(0, count) as i:
                self._measure(given(i), source(i), i)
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
        together = self.format.rotation // self.lanes
        together = together or next(n for n in range(MOST_UNROLLED, 0, -1) if vectors % n == 0)
        places = [start + i for start in range(0, self.lanes, len(order)) for i in order]

        def trip(position: Value, carried: Values) -> Values:
            loaded = self._load(b.offset(block, position, F32), together)
            return advance(position, [b.shuffle(x, x, places) for x in loaded], carried)

        if together == vectors:
            return trip(b.constant(0), initial)
        return b.fold(0, self.format.block, together * self.lanes, initial, trip)

    def _load(self, address: Value, count: int) -> list[Value]:
        b = self.b
        return [b.load(self.vector, b.offset(address, i * self.lanes, F32)) for i in range(count)]

    def _measure(self, block: Value, rotated: Value, number: Value) -> None:
        b = self.b

        def size(x: Value) -> Value:
            """As integers, floats rank as they did, and NaN is the largest of all."""
            if not self.limits.by_pairs:
                return b.bitcast(abs(x), I32)
            # Halved, so that the sum is finite.
            half, neighbour = x * 0.5, b.shuffle(x, x, [i ^ 1 for i in range(self.lanes)])
            return b.max(*(b.bitcast(abs(y), I32) for y in (half, b.fma(neighbour, 0.5, half))))

        def advance(position: Value, vectors: Values, carried: Values) -> Values:
            if self.format.rotation:
                vectors = self._rotated(vectors)
                for i, x in enumerate(vectors):
                    b.store(x, b.offset(b.offset(rotated, position, F32), i * self.lanes, F32))
            is_first = carried[0].constant is not None
            largest = reduce(b.max, [*map(size, vectors), *carried[: not is_first]])
            if self.limits.norm == inf:
                return [largest]
            squares = vectors[0] * vectors[0]
            squares = reduce(lambda total, x: b.fma(x, x, total), vectors[1:], squares)
            return largest, squares if is_first else squares + carried[1]

        zeros = [b.constant(0, self.vector.of(x)) for x in (I32, F32)]
        results = self._fold(block, zeros[: 1 + (self.limits.norm < inf)], advance)
        for result, place in zip(results, (self.largest, self.squares), strict=False):
            b.store(result, b.offset(place, number * self.lanes, F32))

    def _rotated(self, vectors: Values) -> Values:
        """The fast Walsh-Hadamard transform: first within each vector, then between them."""
        b, lanes = self.b, range(self.lanes)
        factors = self._load(b.data(left_factors(self.format.rotation).tobytes()), len(vectors))
        runs = [x * factor for x, factor in zip(vectors, factors, strict=True)]
        for apart in (1 << i for i in range(self.lanes.bit_length() - 1)):
            one, minus_one = (b.constant(x, self.vector) for x in (1, -1))
            signs = b.shuffle(one, minus_one, [self.lanes * bool(i & apart) for i in lanes])
            runs = [b.fma(x, signs, b.shuffle(x, x, [i ^ apart for i in lanes])) for x in runs]
        for apart in (1 << i for i in range(len(runs).bit_length() - 1)):
            runs = [
                runs[i ^ apart] - x if i & apart else x + runs[i ^ apart]
                for i, x in enumerate(runs)
            ]
        return runs

    def _choose_scales(self) -> None:
        b, limits = self.b, self.limits
        largest = b.bitcast(self._of_each(self.largest, self.vector.of(I32), b.max), F32)
        reach = 2 if limits.by_pairs else 1
        least = largest * (reach / limits.largest)
        if limits.norm < inf:
            squares = self._of_each(self.squares, self.vector, Value.__add__, limits.by_halves)
            least = b.max(least, self._by_norm(limits, largest, squares, reach))
        poison = largest * 0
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

        bias = -(format.block // self.lanes) * ROUNDER_BITS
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
        correction = sums * -zero + self.format.bias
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
        return b.combine_each(vectors, combine, b.max if by_halves else None)
