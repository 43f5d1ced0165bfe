"""One row of A times several panels of B at once, as in each step of a recurrent layer.

One panel gives that row too few sums to hide the latency of an FMA. Each sum still goes through K
in order, so it has the bits that the microkernel would give it.
"""

from functools import partial
from math import ceil, prod

from tilewright.ir.dtypes import DType
from tilewright.kernels.routines import Frame, Routine
from tilewright.plans.products import MOST_PANELS
from tilewright.records import record
from tilewright.vector.builder import Builder, Values
from tilewright.vector.ir import INDEX, POINTER, Type, Value

FEWEST_PANELS = 2


@record
class MultiplyRow(Routine):
    """Takes A, the first panel and the row of products.

    Then A's stride, the bytes from panel to panel, how many there are, K, and whether to resume.
    """

    dtype: DType
    stored: DType
    """The type of B's elements."""
    width: int
    parameters = (POINTER,) * 3 + (INDEX,) * 5

    def define(self, frame: Frame, arguments: Values) -> None:
        lanes = frame.target.lanes(self.dtype)
        most = prod(frame.target.product_tile)  # More sums would not stay in registers.
        for count in range(FEWEST_PANELS, MOST_PANELS + 1):
            with frame.b.when(frame.b.compare("eq", arguments[5], count)):
                columns = range(0, count * self.width, lanes)
                run = ceil(len(columns) / ceil(len(columns) / most))
                for start in range(0, len(columns), run):
                    self._sum_columns(frame.b, arguments, columns[start : start + run])

    def _sum_columns(self, b: Builder, arguments: Values, columns: range) -> None:
        """A register at a time: LLVM carries a vector of three round a loop as scalars."""
        a, first, product, stride, pitch, _, depth, resume = arguments
        dtype, stored, sums = self.dtype, self.stored, Type(self.dtype, (columns.step,))
        panels = [
            b.offset(b.offset(first, pitch * (j // self.width)), j % self.width, stored)
            for j in columns
        ]
        products = [b.offset(product, j, dtype) for j in columns]

        def step(k: Value, totals: Values) -> Values:
            left = b.load(Type(dtype), b.offset(a, k * stride, dtype))
            rows = (b.load(sums.of(stored), b.offset(x, k * self.width, stored)) for x in panels)
            return [b.fma(left, b.convert(x, dtype), t) for x, t in zip(rows, totals, strict=True)]

        start = b.branch(
            resume > 0,
            lambda: list(map(partial(b.load, sums), products)),
            lambda: [b.constant(0, sums)] * len(columns),
        )
        for total, address in zip(b.fold(0, depth, 1, start, step), products, strict=True):
            b.store(total, address)
