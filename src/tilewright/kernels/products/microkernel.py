"""The inner loops of every matmul, attention and convolution: a block of A times one panel of B.

It is a function of its own, with one variant for each instruction and layout. It covers the block
with tiles, each of which goes through K in contractions. With a number format, it does that
for one of the format's blocks at a time, and adds the scaled result to the total in memory.
"""

from collections.abc import Callable
from functools import partial
from math import ceil, gcd, lcm, prod
from typing import NamedTuple

from tilewright.ir.dtypes import F32, I32, I64, DType
from tilewright.ir.formats import NumberFormat
from tilewright.ir.formats.codings import WORD_BITS
from tilewright.kernels.blocks import CACHE_LINE
from tilewright.kernels.products import words
from tilewright.kernels.products.decoding import StoredBlock, group_rows
from tilewright.kernels.routines import Frame, Routine
from tilewright.records import record
from tilewright.targets import ProductInstruction, Target
from tilewright.vector.builder import Builder, Values
from tilewright.vector.ir import INDEX, POINTER, Operand, Type, Value

UNROLL = 4

MANY_TILES = 4
"""So many cover the next panel if each makes that share of the prefetches."""

SHORT_BLOCK = 64
"""The length of a longer block is an argument, so that one function serves every such length."""


class Arguments(NamedTuple):
    a: Value
    panel: Value
    product: Value
    upcoming: Value
    """What to prefetch."""
    decoded: Value
    """What `DecodePanel` made of the panel, if the kernel `is_decoded`."""
    stride: Value
    """Of A, in words. Or of the table that lists it, from one group's addresses to the next's."""
    rows: Value
    depth: Value
    """In words of B: all of K, or with a format the low plane of one block."""
    groups: Value
    resume: Value
    """Whether to add to the product, and not overwrite it."""
    pace: Value
    """The bytes from one prefetch to the next."""


@record
class Microkernel(Routine):
    instruction: ProductInstruction
    panel_dtype: DType
    width: int
    columns: int
    """How many it computes: a panel's, the first of those, or several whole panels' in a row."""
    product_width: int
    by_columns: bool
    prefetches: bool
    format: NumberFormat | None = None
    is_listed: bool = False
    """Whether A is an indirection table, with an address for each group of each row."""
    is_decoded: bool = False
    parameters = (POINTER,) * 5 + (INDEX,) * 6

    @property
    def unroll(self) -> int:
        """The steps in a trip of the inner loop."""
        return lcm(UNROLL, self.instruction.shape.k // self.instruction.ways)

    def stored_depth(self, b: Builder, format: NumberFormat) -> Value:
        if format.block > SHORT_BLOCK:
            return Arguments(*b.arguments).depth
        return b.constant(format.block * format.coding.low_bits // WORD_BITS)

    def define(self, frame: Frame, arguments: Values) -> None:
        streams = frame.b.function.streaming = self.instruction.unit.streams
        cover = self._cover_with_masks if streams else self._cover_exactly
        cover(frame.b, frame.target, Arguments(*arguments))

    def _cover_exactly(self, b: Builder, target: Target, given: Arguments) -> None:
        """A tile of each lesser height, so that no FMA is wasted on rows that do not exist.

        A panel that is wider than a tile is taken in slivers, each of which stays in the first
        cache while all of the rows pass.
        """
        (height, widest), dtype = self.instruction.tile, self.instruction.result
        width = self.columns if self.columns <= widest else gcd(self.columns, widest)

        def sliver(column: Value, carried: Values) -> Values:
            def tile(
                height: int, unroll: int, row: Value, carried: Values, share: int = 1
            ) -> Values:
                type = Type(dtype, (height, width))
                return self._tile(b, target, type, unroll, row, column, carried, share)

            full, start = partial(tile, height, self.unroll), b.constant(0)
            if self.prefetches:
                start = b.select(given.rows >= MANY_TILES * height, whole, 0)
                carried = b.fold(0, start, height, carried, partial(full, share=MANY_TILES))
            carried = b.fold(start, whole, height, carried, full)
            for rest in range(1, height):
                is_rest = b.compare("eq", given.rows - whole, rest)
                carried = b.branch(
                    is_rest, partial(tile, rest, 1, whole, carried), partial(list, carried)
                )
            return carried

        whole = given.rows - b.arith("rem", given.rows, height)
        if width == self.columns:
            sliver(b.constant(0), [given.upcoming])
        else:
            b.fold(0, self.columns, width, [given.upcoming], sliver)

    def _cover_with_masks(self, b: Builder, target: Target, given: Arguments) -> None:
        """With a tile whose size is known only at run time."""
        type = Type(self.instruction.result, self.instruction.tile, scalable=True)
        height, width = map(b.scaled, type.shape)

        def strip(row: Value, carried: Values) -> Values:
            tile = partial(self._tile, b, target, type, self.unroll, row)
            return b.fold(0, self.columns, width, carried, tile)

        b.fold(0, given.rows, height, [given.upcoming], strip)

    def _tile(
        self,
        b: Builder,
        target: Target,
        type: Type,
        unroll: int,
        row: Value,
        column: Value,
        upcoming: Values,
        share: int = 1,
    ) -> Values:
        """Multiplies the tile at `row` and `column`, and says how far the prefetching has come."""
        tile = _Tile(self, b, type, row, column, share)
        if self.format:
            return tile.sum_blocks(target, self.format, unroll, upcoming)
        return tile.sum_all(unroll, upcoming)


class _Tile:
    def __init__(
        self, kernel: Microkernel, b: Builder, type: Type, row: Value, column: Value, share: int
    ):
        self.share = share
        self.kernel, self.b, self.type, self.instruction = kernel, b, type, kernel.instruction
        self.given = given = Arguments(*b.arguments)
        self.a_word = words.word_type(self.instruction.left, self.instruction.ways)
        ways = 1 if kernel.format else self.instruction.ways
        self.b_word = words.word_type(kernel.panel_dtype, ways)
        apart = b.constant(1) if kernel.by_columns or kernel.is_listed else given.stride
        self.a = b.offset(given.a, row * apart, I64 if kernel.is_listed else self.a_word)
        self.panel, self.decoded = (
            b.offset(x, column, self.b_word) for x in (given.panel, given.decoded)
        )
        self.product = b.offset(given.product, row * kernel.product_width + column, type.dtype)
        self.bounds = [given.rows - row, kernel.columns - column] if type.scalable else []
        self.abreast = max(kernel.columns // kernel.width, 1)

    def sum_all(self, unroll: int, upcoming: Values) -> Values:
        b, depth, width = self.b, self.given.depth, self.kernel.product_width
        stored, wanted = self.kernel.panel_dtype, self.instruction.right

        def steps(count: int, k: Value, carried: Values) -> Values:
            total, ahead = carried
            left = self._left_tile([self.a], k, count, count)
            right = self._right_tile(self.panel, k, count, count)
            if stored != wanted:
                rows = (b.bitcast(b.line(right, 0, step), stored) for step in range(count))
                right = b.stack([b.convert(row, wanted) for row in rows])
            ahead = self._prefetch(ahead, count)
            return self._add(total, left, right), ahead

        def masked_steps(k: Value, carried: Values) -> Values:
            left = self._left_tile([self.a], k, unroll, depth - k)
            right = self._right_tile(self.panel, k, unroll, depth - k)
            return self._add(carried[0], left, right, depth - k), carried[1]

        (total,) = b.branch(
            self.given.resume > 0,
            lambda: [b.read_tile(self.type, self.product, width, self.bounds)],
            lambda: [b.constant(0, self.type)],
        )
        unrolled = depth & -unroll if unroll.bit_count() == 1 else depth / unroll * unroll
        carried = b.fold(0, unrolled, unroll, [total, *upcoming], partial(steps, unroll))
        if self.bounds and self.instruction.left == stored == self.type.dtype:
            carried = b.fold(unrolled, depth, unroll, carried, masked_steps)
        elif unroll > 1:
            carried = b.fold(unrolled, depth, 1, carried, partial(steps, 1))
        b.write_tile(carried[0], self.product, width, self.bounds)
        return carried[1:]

    def sum_blocks(
        self, target: Target, format: NumberFormat, unroll: int, upcoming: Values
    ) -> Values:
        b, given, coding, per_word = self.b, self.given, format.coding, format.steps_per_word
        depth, width = self.kernel.stored_depth(b, format), self.kernel.width
        read = partial(b.read_tile, self.type.of(F32), stride=width)
        count = gcd(max(unroll // per_word, 1), format.block * coding.low_bits // WORD_BITS)

        def block(panel: Value, earlier: Value, number: Value | int, carried: Values) -> Values:
            *a, so_far, ahead = carried
            stored = StoredBlock(b, target, format, width, self._row, panel, number)
            a_values = self._along_a(a, format.left_header)

            def steps(k: Value, carried: Values) -> Values:
                total, ahead = carried
                left = self._left_tile(a_values, k * per_word, count * per_word, count * per_word)
                if self.kernel.is_decoded:
                    word = (earlier * coding.group + number) * depth + k
                    lines = self._rows(self.decoded, word * per_word, count * per_word)
                    rights = [b.bitcast(x, format.right) for x in lines]
                else:
                    rights = [x for i in range(count) for x in stored.values(k, i)]
                ahead = self._prefetch(ahead, count)
                right = b.stack(list(map(stored.weights, rights)) if is_whole else rights)
                return self._add(total, left, right), ahead

            start = b.constant(format.bias, self.type)
            if format.zero and format.narrows_left:
                start = b.spread(b.bitcast(self._columns(a, 1, 1)[0], I32), 1, self.type)
            ahead = self._prefetch(ahead, coding.low_start / coding.group)
            sums, ahead = b.fold(0, depth, count, [start, ahead], steps)

            def total() -> Value:
                return so_far if has_room else read(so_far)

            added = sums + total() if is_whole else self._scaled(stored, sums, a, total)
            if not has_room:
                b.write_tile(added, self.product, width)
            return (
                *self._along_a(a_values, depth * per_word),
                added if has_room else self.product,
                ahead,
            )

        def group(earlier: Value, carried: Values) -> Values:
            panel, a, *rest = carried
            start = [*(self._listed_rows(a) if self.kernel.is_listed else [a]), *rest]
            if coding.group == 1:
                end = block(panel, earlier, 0, start)
            else:
                end = b.fold(0, coding.group, 1, start, partial(block, panel, earlier))
            a = b.offset(a, given.stride, I64) if self.kernel.is_listed else end[0]
            return self._down_panel(panel, group_rows(format, depth)), a, *end[-2:]

        # An A in f32 has no header with the sums that offsets need, so it takes whole weights.
        is_whole = bool(coding.offset) and not format.narrows_left
        # Stores are a large part of a short block's time, so totals stay in registers if they can.
        has_room = 2 * prod(self.type.shape) <= prod(target.product_tile) * target.lanes(F32)
        zeros = b.data(bytes(self.instruction.tile[0] * width * F32.itemsize))
        first = b.select(given.resume > 0, self.product, zeros)
        start = [self.panel, self.a, read(first) if has_room else first, *upcoming]
        _, _, total, ahead = b.fold(0, given.groups, 1, start, group)
        if has_room:
            b.write_tile(total, self.product, width)
        return [ahead]

    def _scaled(
        self, stored: StoredBlock, sums: Value, a: Values, total: Callable[[], Value]
    ) -> Value:
        """The total, with a block's sums added."""
        b, type = self.b, self.type.of(F32)
        sums = self.instruction.joined(b, sums)

        def of_a(place: int) -> Value:
            return b.spread(b.bitcast(self._columns(a, place, 1)[0], F32), 1, type)

        return stored.added(sums, of_a, total, lambda row: b.spread(row, 0, type))

    def _add(self, total: Value, left: Value, right: Value, *depth: Value) -> Value:
        return self.b.contract(left, right, total, [*self.bounds, *depth], self.instruction.name)

    def _listed_rows(self, table: Value) -> Values:
        return [
            self.b.load(POINTER, self.b.offset(table, i, I64)) for i in range(self.type.shape[0])
        ]

    def _along_a(self, a: Values, k: Operand) -> Values:
        """`a` is the address of a tile, or if they are listed that of each row."""
        words = self.given.stride * k if self.kernel.by_columns else k
        return [self.b.offset(x, words, self.a_word) for x in a]

    def _down_panel(self, panel: Value, k: Operand) -> Value:
        return self.b.offset(panel, k * self.kernel.width, self.b_word)

    def _left_tile(self, a: Values, k: Operand, count: int, depth: Operand) -> Value:
        """The words of A for `count` steps from `k` on, of which `depth` exist."""
        type = Type.mixed(self.a_word, (self.type.shape[0], count), [self.type.scalable, False])
        if self.kernel.is_listed:
            return self.b.read_rows(type, self._along_a(a, k))
        return self.b.read_tile(
            type,
            self._along_a(a, k)[0],
            self.given.stride,
            [self.bounds[0], depth] if self.bounds else [],
            transposed=self.kernel.by_columns,
            frozen=True,
        )

    def _right_tile(self, panel: Value, k: Operand, count: int, depth: Operand) -> Value:
        type = Type.mixed(self.b_word, (count, self.type.shape[1]), [False, self.type.scalable])
        start, width = self._down_panel(panel, k), self.kernel.width
        if self.abreast > 1:
            starts = [self.b.offset(start, self._panel_bytes * i) for i in range(self.abreast)]
            return self.b.read_panels(type, width, starts)
        bounds = [depth, self.bounds[1]] if self.bounds else []
        return self.b.read_tile(type, start, width, bounds, frozen=True)

    def _columns(self, a: Values, k: Operand, count: int) -> list[Value]:
        tile = self._left_tile(a, k, count, count)
        return [self.b.line(tile, 1, step) for step in range(count)]

    def _rows(self, panel: Value, k: Operand, count: int) -> list[Value]:
        tile = self._right_tile(panel, k, count, count)
        return [self.b.line(tile, 0, step) for step in range(count)]

    def _row(self, address: Value) -> Value:
        return self._rows(address, 0, 1)[0]

    def _prefetch(self, ahead: Value, rows: float) -> Value:
        """All before the steps, as one between two makes LLVM load all of A first, and spill it."""
        b, kernel = self.b, self.kernel
        covered = kernel.width if self.type.scalable else self.type.shape[1]
        lines = -(-covered * self.b_word.itemsize // CACHE_LINE)
        count, apart, advance = self._streams(lines)
        for _ in range(ceil(rows * lines / self.share / count) if kernel.prefetches else 0):
            for i in range(count):
                b.prefetch(b.offset(ahead, apart * i if i else 0))
            ahead = b.offset(ahead, advance)
        return ahead

    def _streams(self, lines: int) -> tuple[int, Value, Value]:
        """How many prefetches go together, how far apart, and how far the next ones are.

        Few rows wait for memory, which serves several streams a tenth faster than one. With more
        rows one is better, and a scaled tile of full height has no registers for more addresses.
        """
        b, given, (tallest, _) = self.b, self.given, self.instruction.tile
        pace, is_scaled = given.pace * self.share, bool(self.kernel.format)
        part = self._panel_bytes * self.abreast / lines
        if self.type.shape[0] == tallest:
            count = 1 if is_scaled or self.share > 1 or self.type.scalable else lines
            return count, part, pace
        is_one = given.rows >= (1 if is_scaled else MANY_TILES) * tallest
        return lines, b.select(is_one, pace, part), b.select(is_one, pace * lines, pace)

    @property
    def _panel_bytes(self) -> Value:
        """Of this block of K."""
        rows, format = self.given.depth, self.kernel.format
        if format:
            rows = self.given.groups * group_rows(format, rows)
        return rows * (self.kernel.width * self.b_word.itemsize)
