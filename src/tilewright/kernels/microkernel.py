"""The inner loops of every matmul, attention and convolution: a block of A times one panel of B.

A panel is `width` columns of B, one row after another. The product goes to scratch memory in the
same layout, so that one function serves every kernel, and epilogues read it from the first cache.
Each element is summed in the order of K, however the work is split.
"""

from dataclasses import dataclass

from tilewright.ir.dtypes import DType, short_name
from tilewright.ir.sizes import Size, ceil_div
from tilewright.kernels.matrices import Matrix, Span, address_of, stage
from tilewright.kernels.task import Task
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


def left_block(
    task: Task, a: Matrix, rows: Span, depth: Span, most: tuple[Size, Size], dtype: DType
) -> Left:
    """A block of `a` where it lies if that will do, or else a copy. `most` bounds its sides."""
    layout = a.in_memory
    if layout and a.node.dtype == dtype and 1 in (layout.row_stride, layout.column_stride):
        stride = layout.column_stride if a.lies_by_columns else layout.row_stride
        return Left(address_of(task, layout, rows[0], depth[0]), stride, a.lies_by_columns)
    copy = task.scratch(dtype, most[0] * most[1])
    if a.lies_by_columns:
        stage(task, a.flipped, depth, rows, copy, most[0], dtype)
        return Left(copy, most[0], True)
    stage(task, a, rows, depth, copy, most[1], dtype)
    return Left(copy, most[1], False)


@dataclass(frozen=True)
class Panel:
    address: Value
    dtype: DType
    """As it is stored, which may be narrower than the product."""
    width: int
    upcoming: Value | None = None
    """The panel after this one, if it must be fetched from memory meanwhile."""


def stage_panel(
    task: Task, source: Matrix, depth: Span, columns: Span, to: Value, width: int, dtype: DType
) -> None:
    """Spare columns are zeroed, as junk could be subnormal and so slow to multiply."""
    b = task.b
    if columns[1] != width:
        with b.when(b.size(columns[1]) < width), b.each(depth[1]) as k:
            b.store(b.constant(0, Type(dtype, (width,))), b.at(to, k * width, dtype))
    stage(task, source, depth, columns, to, width, dtype)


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
    b = task.b
    variant = _Variant(dtype, panel.dtype, panel.width, a.by_columns, panel.upcoming is not None)
    height = task.target.product_tile[0]
    if variant.name not in b.module:
        variant.define(Builder(b.module, variant.name, [POINTER] * 4 + [INDEX] * 5), height)
    # Spread over all the tiles of the block, so that the memory system is never flooded.
    pace = ceil_div(CACHE_LINE, b.let(ceil_div(rows, height)))
    addresses = [a.address, panel.address, product, panel.upcoming or panel.address]
    b.call(variant.name, [*addresses, *map(b.size, (a.stride, rows, depth, resume, pace))])


@dataclass(frozen=True)
class _Variant:
    dtype: DType
    panel_dtype: DType
    width: int
    by_columns: bool
    prefetches: bool

    @property
    def name(self) -> str:
        types = f"{short_name(self.dtype)}_{short_name(self.panel_dtype)}"
        return (
            f"multiply_{types}_{self.width}" + "_t" * self.by_columns + "_ahead" * self.prefetches
        )

    def define(self, b: Builder, height: int) -> None:
        rows = b.arguments[5]
        upcoming = b.arguments[3]
        whole = rows - b.arith("rem", rows, height)
        (upcoming,) = b.fold(
            0, whole, height, [upcoming], lambda row, x: [self._tile(b, row, height, UNROLL, x[0])]
        )
        # A tile of each lesser height, so that no FMA is wasted on rows that do not exist.
        for rest in range(1, height):
            with b.when(b.compare("eq", rows - whole, rest)):
                self._tile(b, whole, rest, 1, upcoming)
        b.finish()

    def _tile(self, b: Builder, row: Value, height: int, unroll: int, upcoming: Value) -> Value:
        """Multiplies `height` rows from `row` on, and says how far the prefetching has come."""
        a, panel, product, _, stride, _, depth, resume, pace = b.arguments
        type, width = Type(self.dtype, (height, self.width)), self.width
        a = b.offset(a, row if self.by_columns else row * stride, self.dtype)
        product = b.offset(product, row * width, self.dtype)
        lines = -(-width * self.panel_dtype.itemsize // CACHE_LINE) if self.prefetches else 0

        def steps(count: int, k: Value, carried: Values) -> Values:
            total, ahead = carried
            start = b.offset(a, k * stride if self.by_columns else k, self.dtype)
            left = b.read_tile(
                Type(self.dtype, (height, count)),
                start,
                stride,
                transposed=self.by_columns,
                frozen=True,
            )
            start = b.offset(panel, k * width, self.panel_dtype)
            right = b.read_tile(Type(self.panel_dtype, (count, width)), start, width, frozen=True)
            for q in range(count):
                for _ in range(lines):
                    b.prefetch(ahead)
                    ahead = b.offset(ahead, pace)
                widened = b.convert(b.line(right, 0, q), self.dtype)
                total = b.outer_product(b.line(left, 1, q), widened, total)
            return total, ahead

        (total,) = b.branch(
            resume > 0, lambda: [b.read_tile(type, product, width)], lambda: [b.constant(0, type)]
        )
        unrolled = depth & -unroll
        carried = b.fold(0, unrolled, unroll, [total, upcoming], lambda k, x: steps(unroll, k, x))
        if unroll > 1:
            carried = b.fold(unrolled, depth, 1, carried, lambda k, x: steps(1, k, x))
        b.write_tile(carried[0], product, width)
        return carried[1]
