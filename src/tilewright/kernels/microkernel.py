"""The inner loops of every matmul, attention and convolution: a block of A times one panel of B.

A panel is `width` columns of B, one row after another. The product goes to scratch memory in the
same layout, so that one function serves every kernel, and epilogues read it from the first cache.
Each element is summed in the order of K, however the work is split.

`dtype` is the type of the sums. Narrow operands are converted to it, unless the caller passes an
`instruction` from `Target.product`. They are then laid out in `words`, and a block of K must start
at a multiple of the instruction's ways, and end at one or at the end of K.
"""

from dataclasses import dataclass
from functools import partial
from math import gcd

from tilewright.ir.dtypes import DType, short_name
from tilewright.ir.sizes import Size, ceil_div
from tilewright.kernels import words
from tilewright.kernels.matrices import Matrix, Span, address_of, transpose_block
from tilewright.kernels.task import Task
from tilewright.targets import Product, Target
from tilewright.vector.builder import Builder, Values
from tilewright.vector.ir import INDEX, POINTER, Type, Value

UNROLL = 4
CACHE_LINE = 64


@dataclass(frozen=True)
class Left:
    """A block of A in memory, whose rows are contiguous, or else its columns."""

    address: Value
    stride: Size
    by_columns: bool
    instruction: Product | None = None
    """What it was laid out for. Any layout will do for the plain multiply-add."""


def left_block(
    task: Task,
    a: Matrix,
    rows: Span,
    depth: Span,
    most: tuple[Size, Size],
    dtype: DType,
    instruction: Product | None = None,
) -> Left:
    """A block of `a` where it lies if that will do, or else a copy. `most` bounds its sides."""
    instruction = instruction or task.target.product(dtype, dtype, dtype)
    element, ways, layout = instruction.left, instruction.ways, a.in_memory
    if layout and a.lies_by_columns and a.node.dtype == element and ways == 1:
        address = address_of(task, layout, rows[0], depth[0])
        return Left(address, layout.column_stride, True, instruction)
    if a.lies_by_columns:
        copy = task.scratch(words.word_type(element, ways), most[0] * ceil_div(most[1], ways))
        words.interleave(task, a.flipped, depth, rows, copy, most[0], element, ways)
        return Left(copy, most[0], True, instruction)
    place = words.rows_in_place(task, a, rows, depth, element, ways)
    place = place or words.stage_rows(task, a, rows, depth, most, element, ways)
    return left_from_rows(task, *place, (rows[1], depth[1]), most, instruction)


def left_from_rows(
    task: Task,
    address: Value,
    stride: Size,
    sides: tuple[Size, Size],
    most: tuple[Size, Size],
    instruction: Product,
) -> Left:
    """A block with contiguous rows. A matrix unit cannot gather its columns, so it gets a copy."""
    if not instruction.scalable:
        return Left(address, stride, False, instruction)
    ways = instruction.ways
    word = words.word_type(instruction.left, ways)
    copy = task.scratch(word, most[0] * ceil_div(most[1], ways))
    transpose_block(task, word, address, stride, copy, most[0], ceil_div(sides[1], ways), sides[0])
    return Left(copy, most[0], True, instruction)


@dataclass(frozen=True)
class Panel:
    address: Value
    dtype: DType
    """As it is stored, which may be narrower than the product."""
    width: int
    upcoming: Value | None = None
    """The panel after this one, if it must be fetched from memory meanwhile."""


def stage_panel(
    task: Task,
    source: Matrix,
    depth: Span,
    columns: Span,
    to: Value,
    width: int,
    dtype: DType,
    instruction: Product | None = None,
) -> Panel:
    """Spare columns are zeroed, as junk could be subnormal and so slow to multiply."""
    b, instruction = task.b, instruction or Product.plain(dtype)
    if columns[1] != width:
        with b.when(b.size(columns[1]) < width), b.each(ceil_div(depth[1], instruction.ways)) as k:
            b.store(b.constant(0, Type(dtype, (width,))), b.at(to, k * width, dtype))
    words.interleave(task, source, depth, columns, to, width, instruction.right, instruction.ways)
    return Panel(to, instruction.right, width)


def multiply(
    task: Task,
    a: Left,
    panel: Panel,
    product: Value,
    dtype: DType,
    rows: Size,
    depth: Size,
    resume: Size,
) -> None:
    """Overwrites `product` if `resume` is 0, and otherwise adds to it."""
    b, instruction = task.b, a.instruction or Product.plain(dtype)
    prefetches = panel.upcoming is not None
    variant = _Variant(instruction, panel.dtype, panel.width, a.by_columns, prefetches)
    if variant.name not in b.module:
        variant.define(Builder(b.module, variant.name, [POINTER] * 4 + [INDEX] * 5), task.target)
    # Spread over all the tiles of the block, so that the memory system is never flooded.
    pace = ceil_div(CACHE_LINE, b.let(ceil_div(rows, task.target.block_height(instruction))))
    addresses = [a.address, panel.address, product, panel.upcoming or panel.address]
    sizes = (a.stride, rows, ceil_div(depth, instruction.ways), resume, pace)
    b.call(variant.name, [*addresses, *map(b.size, sizes)])


@dataclass(frozen=True)
class _Variant:
    instruction: Product
    panel_dtype: DType
    width: int
    by_columns: bool
    prefetches: bool

    @property
    def name(self) -> str:
        types = "_".join(map(short_name, (self.instruction.left, self.panel_dtype)))
        flags = {"t": self.by_columns, "ahead": self.prefetches, "za": self.instruction.scalable}
        parts = [f"x{self.instruction.ways}"] * (self.instruction.ways > 1)
        parts += [flag for flag, is_set in flags.items() if is_set]
        return "_".join(["multiply", types, str(self.width), *parts])

    def define(self, b: Builder, target: Target) -> None:
        b.function.streaming = self.instruction.scalable
        (self._cover_with_masks if self.instruction.scalable else self._cover_exactly)(b, target)
        b.finish()

    def _cover_exactly(self, b: Builder, target: Target) -> None:
        """A tile of each lesser height, so that no FMA is wasted on rows that do not exist."""
        upcoming, rows, dtype = b.arguments[3], b.arguments[5], self.instruction.result
        height, registers = target.product_tile
        widest = registers * target.lanes(dtype)
        width = self.width if self.width <= widest else gcd(self.width, widest)

        def strip(height: int, unroll: int, row: Value, carried: Values) -> Values:
            tile = partial(self._tile, b, Type(dtype, (height, width)), unroll, row)
            if width == self.width:
                return tile(b.constant(0), carried)
            return b.fold(0, self.width, width, carried, tile)

        # LLVM regroups a chain of separate additions, which takes more registers than there are.
        unroll = UNROLL if self.instruction.accumulates else 1
        whole = rows - b.arith("rem", rows, height)
        carried = b.fold(0, whole, height, [upcoming], partial(strip, height, unroll))
        for rest in range(1, height):
            with b.when(b.compare("eq", rows - whole, rest)):
                strip(rest, 1, whole, carried)

    def _cover_with_masks(self, b: Builder, target: Target) -> None:
        """Two by two of the matrix unit's tiles, however large those turn out to be."""
        upcoming, rows, dtype = b.arguments[3], b.arguments[5], self.instruction.result
        side = 2 * target.lanes(dtype)
        type, step = Type(dtype, (side, side), scalable=True), b.scaled(side)

        def strip(row: Value, carried: Values) -> Values:
            return b.fold(0, self.width, step, carried, partial(self._tile, b, type, UNROLL, row))

        b.fold(0, rows, step, [upcoming], strip)

    def _tile(
        self, b: Builder, type: Type, unroll: int, row: Value, column: Value, upcoming: Values
    ) -> Values:
        """Multiplies the tile at `row` and `column`, and says how far the prefetching has come."""
        a, panel, product, _, stride, rows, depth, resume, pace = b.arguments
        instruction, width = self.instruction, self.width
        a_word = words.word_type(instruction.left, instruction.ways)
        b_word = words.word_type(self.panel_dtype, instruction.ways)
        a = b.offset(a, row if self.by_columns else row * stride, a_word)
        panel = b.offset(panel, column, b_word)
        product = b.offset(product, row * width + column, type.dtype)
        bounds = [rows - row, width - column] if type.scalable else []
        covered = width if type.scalable else type.shape[1]
        lines = -(-covered * b_word.itemsize // CACHE_LINE) if self.prefetches else 0

        def steps(count: int, k: Value, carried: Values) -> Values:
            total, ahead = carried
            left = b.read_tile(
                Type(a_word, (type.shape[0], count), type.scalable),
                b.offset(a, k * stride if self.by_columns else k, a_word),
                stride,
                [bounds[0], count] if bounds else [],
                transposed=self.by_columns,
                frozen=True,
            )
            right = b.read_tile(
                Type(b_word, (count, type.shape[1]), type.scalable),
                b.offset(panel, k * width, b_word),
                width,
                [count, bounds[1]] if bounds else [],
                frozen=True,
            )
            # A prefetch between two steps makes LLVM load all of A first, and spill it.
            for _ in range(count * lines):
                b.prefetch(ahead)
                ahead = b.offset(ahead, pace)
            for q in range(count):
                of_a = b.bitcast(b.line(left, 1, q), instruction.left)
                of_b = b.bitcast(b.line(right, 0, q), self.panel_dtype)
                total = b.outer_product(of_a, b.convert(of_b, instruction.right), total, bounds)
            return total, ahead

        (total,) = b.branch(
            resume > 0,
            lambda: [b.read_tile(type, product, width, bounds)],
            lambda: [b.constant(0, type)],
        )
        unrolled = depth & -unroll
        carried = b.fold(0, unrolled, unroll, [total, *upcoming], partial(steps, unroll))
        if unroll > 1:
            carried = b.fold(unrolled, depth, 1, carried, partial(steps, 1))
        b.write_tile(carried[0], product, width, bounds)
        return carried[1:]
