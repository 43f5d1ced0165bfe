"""Determinants and inverses, by Gaussian elimination with partial pivoting."""

from tilewright.ir import functions as fn
from tilewright.ir.builder import Builder
from tilewright.ir.composites import Composite
from tilewright.ir.dtypes import F32, F64
from tilewright.ir.functions import Combiner
from tilewright.ir.graph import Node, TensorType, expect
from tilewright.ir.regions import Trip, loop
from tilewright.ir.sizes import Size
from tilewright.records import record

MOST_UNROLLED = 4
"""Matrices this small are best decomposed, as several then share a vector."""


@record
class Eliminate(Composite):
    """The determinant of each square matrix, or with `inverts` its inverse."""

    inverts: bool
    reported = False

    def infer(self, *operands: TensorType) -> TensorType:
        (x,) = operands
        is_square = x.rank >= 2 and x.shape[-1] == x.shape[-2]
        expect(is_square and x.dtype in (F32, F64), f"{x} does not hold square matrices of floats")
        return x if self.inverts else TensorType(x.dtype, x.shape[:-2])

    def decompose(self, b: Builder, *operands: Node) -> Node:
        (x,) = operands
        *batch, _, size = x.shape
        if self.inverts:
            identity = b.apply(fn.EQ, b.iota(x.shape, -1), b.iota(x.shape, -2))
            x = b.concat([x, b.cast(identity, x.dtype)], -2)
        state = [x, b.full((*batch, 1, 1), 1, x.dtype)]
        if isinstance(size, int) and size <= MOST_UNROLLED:
            for k in range(size):
                state = _clear_row(b, k, *state)
        else:
            state = loop(b, size, state, lambda b, k, state: Trip(_clear_row(b, k, *state)))
        return b.slice(state[0], -2, size, size) if self.inverts else b.squeeze(state[1], [-2, -1])


def _clear_row(b: Builder, k: Size, x: Node, determinant: Node) -> list[Node]:
    """One step, on columns, so that the search for a pivot reads neighbours in memory."""
    row, column, last = b.slice(x, -2, k, 1), b.iota(x.shape[-1:], 0), x.rank - 1
    sizes = b.select(b.apply(fn.LT, column, k), -1, b.apply(fn.ABS, row))
    is_less = b.apply(fn.LT, sizes, b.reduce(Combiner.MAXIMUM, sizes, [last], keep=True))
    best = b.reduce(Combiner.MAXIMUM, b.select(is_less, 0, column), [last], keep=True)

    def best_column(x: Node) -> Node:
        return b.gather(x, b.indices_along(b.broadcast(best, (*x.shape[:-1], 1)), -1))

    def swapped(x: Node) -> Node:
        return b.select(b.apply(fn.EQ, column, best), b.slice(x, -1, k, 1), x)

    pivot = best_column(row)
    factors = b.div(best_column(x), pivot)
    cleared = b.sub(swapped(x), b.mul(factors, swapped(row)))
    cleared = b.select(b.apply(fn.EQ, column, k), factors, cleared)
    signed = b.select(b.apply(fn.EQ, best, k), pivot, b.apply(fn.NEG, pivot))
    # After a pivot of 0, the rest of the matrix is not finite.
    return [cleared, b.select(b.apply(fn.EQ, determinant, 0), 0, b.mul(determinant, signed))]
