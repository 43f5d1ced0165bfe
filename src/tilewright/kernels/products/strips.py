"""The microkernel of an instruction that pays only for many rows.

The usual one takes a tile through all of K. This takes a block of B down all the strips of rows,
so that the block is arranged once and stays in the first cache. Each strip's sums are then added to
the product by the usual one's arithmetic, in the same order.
"""

from functools import partial

from tilewright.ir.dtypes import F32, I32, I64, U32, DType
from tilewright.ir.formats import NumberFormat
from tilewright.kernels.blocks import CACHE_LINE
from tilewright.kernels.products.decoding import StoredBlock, group_rows
from tilewright.kernels.products.microkernel import Arguments, Microkernel
from tilewright.kernels.routines import Frame
from tilewright.records import record
from tilewright.vector.builder import Builder, Values
from tilewright.vector.ir import POINTER, Operand, Type, Value
from tilewright.vector.strips import DEEPEST, PanelBlock, Strip, StripInstruction

_FRACTION = 16
"""The bits after the point, in a ratio of rows to steps."""


@record
class StripKernel(Microkernel):
    instruction: StripInstruction

    @property
    def is_possible(self) -> bool:
        x = self.instruction
        is_verbatim = bool(self.format) or self.panel_dtype == x.right
        return is_verbatim and self.width <= x.tile[1] and (x.takes_columns or not self.by_columns)

    def define(self, frame: Frame, arguments: Values) -> None:
        b, given, format = frame.b, Arguments(*arguments), self.format
        if not format:
            with b.loop(0, given.depth, DEEPEST) as k:
                _ExactBlock(self, frame, k).multiply()
            return
        with b.loop(0, given.groups) as group:
            if format.coding.group == 1:
                _ScaledBlock(self, frame, format, group, 0).multiply()
                return
            with b.loop(0, format.coding.group) as number:
                _ScaledBlock(self, frame, format, group, number).multiply()


class _Block:
    """A block of K."""

    words: PanelBlock
    a: Value
    """Where the block starts in the first row, or the table of its group's rows."""
    before: Operand = 0
    """The words from an address in that table to the block."""
    header = 0
    is_first: Value
    stored: tuple[Value, Value]
    """The bytes of the panel before it, and its own."""

    def __init__(self, kernel: StripKernel, frame: Frame) -> None:
        self.kernel, self.b, self.x = kernel, frame.b, kernel.instruction
        self.given = given = Arguments(*frame.b.arguments)
        self.strides: tuple[Operand, Operand] = (
            (1, given.stride) if kernel.by_columns else (given.stride, 1)
        )
        self.vector = Type(I32, (frame.target.lanes(I32),))
        self.columns = range(0, kernel.width, self.vector.shape[0])
        self.heights = self.x.heights(kernel.width)
        self.row_bytes = kernel.width * I32.itemsize

    def multiply(self) -> None:
        """The last strip overlaps the one before it, and adds only its new rows.

        A unit that runs apart leaves each strip's rows *pending*, to be added during the next.
        """
        b, rows, size = self.b, self.given.rows, self.heights[0] * self.row_bytes
        arranged = self.x.arrange(b, self.words)
        room = b.reserve(size * (1 + self.x.runs_apart), CACHE_LINE)

        def strip(height: int, row: Value, carried: Values) -> Values:
            half, *pending = carried
            first = b.min(row, rows - height)
            sums, count = self.destination(first, b.offset(room, half), first + height - row)
            a = self._strip(first, height, row / self.heights[0], pending)
            self.x.multiply(b, a, self.words, arranged, sums)
            done = b.offset(sums, first * -self.row_bytes), row, row + count
            if self.x.runs_apart:
                return size - half, *done
            self._add_rows(*done)
            return (half,)

        start = zero = b.constant(0)
        carried: Values = [zero, room, zero, zero] if self.x.runs_apart else [zero]
        for height, lower in zip(self.heights, [*self.heights[1:], 0], strict=True):
            count = b.select(rows >= height, (rows - start + (height - lower - 1)) / height, 0)
            end = start + count * height
            carried, start = b.fold(start, end, height, carried, partial(strip, height)), end
        if self.x.runs_apart:
            self._add_rows(*carried[1:])

    def destination(self, row: Value, room: Value, count: Value) -> tuple[Value, Value]:
        """Where a strip's sums go, and how many of its `count` new rows must then be added."""
        return room, count

    def added(self, a: Value, column: int, sums: Value, total: Value) -> Value:
        """`a` is the address of the row's block, and `total` that of the product so far."""
        raise NotImplementedError

    def _row(self, row: Value) -> Value:
        b = self.b
        if self.kernel.is_listed:
            return b.offset(b.load(POINTER, b.offset(self.a, row, I64)), self.before, U32)
        return b.offset(self.a, row * self.strides[0], U32)

    def _strip(self, first: Value, height: int, number: Value, pending: Values) -> Strip:
        b, meanwhile = self.b, partial(self._meanwhile, number, pending)

        def values(row: Value) -> Value:
            return b.offset(self._row(row), self.strides[1] * self.header, U32)

        if not self.kernel.is_listed:
            return Strip(values(first), self.strides, height, meanwhile)
        rows = [values(first + i) for i in range(height)]
        return Strip(rows[0], (0, 1), height, meanwhile, rows)

    def _meanwhile(self, number: Value, pending: Values, step: Value, count: int) -> None:
        """Each step of each strip takes its share of the pending rows, and of the next panel."""
        b, depth, tallest = self.b, self.words.depth, self.heights[0]
        if pending:
            sums, start, stop = pending
            ratio = _rounded_up(b, tallest << _FRACTION, depth)
            low, high = (start + (x * ratio >> _FRACTION) for x in (step, step + count))
            self._add_rows(sums, low, b.min(high, stop))
        if not self.kernel.prefetches:
            return
        before, size = self.stored
        pace = _rounded_up(b, size, (self.given.rows + tallest - 1) / tallest * depth)
        ahead = b.offset(b.offset(self.given.upcoming, before + number * depth * pace), step * pace)
        if self.x.runs_apart:
            with b.loop(0, pace * count, CACHE_LINE) as line:
                b.prefetch(b.offset(ahead, line))
            return
        # As many as the fewest strips need, since a loop here would cost more than it saves.
        per_word = self.kernel.format.steps_per_word if self.kernel.format else 1
        most = count * self.row_bytes * tallest // (self.x.fewest_rows * per_word)
        for offset in range(0, most, CACHE_LINE):
            b.prefetch(b.offset(ahead, offset))

    def _add_rows(self, sums: Value, start: Value, stop: Value) -> None:
        """`sums` is where row 0 would lie. The first block adds to one row of zeros."""
        b, product = self.b, self.given.product
        totals = b.select(self.is_first, b.data(bytes(self.row_bytes)), product)
        pitch = b.select(self.is_first, 0, self.row_bytes)
        with b.loop(start, stop) as i:
            new, to = (b.offset(x, i * self.row_bytes) for x in (sums, product))
            a, old = self._row(i), b.offset(totals, i * pitch)
            results = [
                self.added(a, j, b.load(self.vector, b.offset(new, j, I32)), b.offset(old, j, I32))
                for j in self.columns
            ]
            for j, result in zip(self.columns, results, strict=True):
                b.store(result, b.offset(to, j, I32))


class _ExactBlock(_Block):
    def __init__(self, kernel: StripKernel, frame: Frame, k: Value) -> None:
        super().__init__(kernel, frame)
        b, given = self.b, self.given
        depth, before = b.min(given.depth - k, DEEPEST), k * self.row_bytes
        self.words = PanelBlock(b.offset(given.panel, before), kernel.width, depth)
        self.a = b.offset(given.a, k * self.strides[1], U32)
        self.is_first, self.stored = given.resume + k <= 0, (before, depth * self.row_bytes)

    def destination(self, row: Value, room: Value, count: Value) -> tuple[Value, Value]:
        """The first block's sums are the product. Rows that overlap get the same ones again."""
        b, product = self.b, self.b.offset(self.given.product, row * self.row_bytes)
        return b.select(self.is_first, product, room), b.select(self.is_first, 0, count)

    def added(self, a: Value, column: int, sums: Value, total: Value) -> Value:
        return sums + self.b.load(self.vector, total)


class _ScaledBlock(_Block):
    def __init__(
        self,
        kernel: StripKernel,
        frame: Frame,
        format: NumberFormat,
        group: Value,
        number: Value | int,
    ) -> None:
        super().__init__(kernel, frame)
        b, given, coding, width = self.b, self.given, format.coding, kernel.width
        self.format, self.header = format, format.left_header
        depth = kernel.stored_depth(b, format)
        steps = b.value(depth * format.steps_per_word)
        size = b.value(group_rows(format, depth) * self.row_bytes)
        start, read = b.offset(given.panel, group * size), partial(b.load, self.vector.of(U32))
        self.blocks = {
            j: StoredBlock(b, frame.target, format, width, read, b.offset(start, j, U32), number)
            for j in self.columns
        }
        values = b.offset(start, (number * depth + coding.low_start) * self.row_bytes)
        self.words = PanelBlock(values, width, steps, None if format.is_verbatim else self._decoded)
        index, length = group * coding.group + number, steps + self.header
        if kernel.is_listed:
            self.a, self.before = b.offset(given.a, group * given.stride, I64), length * number
        else:
            self.a = b.offset(given.a, index * length * self.strides[1], U32)
        share = size / coding.group
        self.is_first, self.stored = given.resume + index <= 0, (index * share, share)

    def _decoded(self, step: Value, column: int) -> Values:
        per_word, block = self.format.steps_per_word, self.blocks[column]
        word = step >> per_word.bit_length() - 1
        return [x for i in range(4 // per_word) for x in block.values(word, i)]

    def added(self, a: Value, column: int, sums: Value, total: Value) -> Value:
        b, format = self.b, self.format

        def of_a(place: int, dtype: DType = F32) -> Value:
            return b.load(Type(dtype), b.offset(a, self.strides[1] * place, U32))

        sums += of_a(1, I32) if format.zero else format.bias
        return self.blocks[column].added(sums, of_a, partial(b.load, self.vector.of(F32), total))


def _rounded_up(b: Builder, dividend: Operand, divisor: Value) -> Value:
    """The quotient. It may be worked out ahead of a test that the divisor is not 0."""
    return (b.value(dividend) + divisor - 1) / b.max(divisor, 1)
