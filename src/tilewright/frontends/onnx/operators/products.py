"""Matrix products, determinants and inverses."""

from tilewright.frontends.common.selection import position_of
from tilewright.frontends.onnx.node import OnnxNode
from tilewright.frontends.onnx.registry import operator
from tilewright.ir import functions as fn
from tilewright.ir.builder import Builder
from tilewright.ir.dtypes import F64, FLOATS, working_type
from tilewright.ir.functions import Combiner
from tilewright.ir.graph import Node, expect
from tilewright.ir.regions import Trip, loop
from tilewright.ir.sizes import Size

_MOST_UNROLLED = 4


@operator("MatMul")
def matmul(b: Builder, node: OnnxNode) -> Node:
    expect(node[0].dtype == node[1].dtype, f"{node[0].type} and {node[1].type} differ in type")
    return b.matmul(node[0], node[1])


@operator("Gemm")
def gemm(b: Builder, node: OnnxNode) -> Node:
    x, w, bias = node[0], node[1], node.optional(2)
    expect(x.rank > 0 and w.rank == 2, f"{x.type} cannot be multiplied by {w.type}")
    x = b.move_axis(x, -1, -2) if node.flag("transA") and x.rank > 1 else x
    w = b.transpose(w, (1, 0)) if node.flag("transB") else w
    alpha, beta = node.real("alpha", 1), node.real("beta", 1)
    result = b.matmul(x, w, working_type(x.dtype))
    if x.dtype not in FLOATS and not (alpha.is_integer() and beta.is_integer()):
        result = b.cast(result, F64)
    if alpha != 1:
        result = b.mul(result, alpha)
    if bias and beta != 0:
        bias = b.cast(bias, result.dtype)
        bias = bias if beta == 1 else b.mul(bias, beta)
        result = b.add(result, b.broadcast(bias, result.shape))
    return b.cast(result, x.dtype)


def _eliminate(b: Builder, k: Size, x: Node, determinant: Node) -> list[Node]:
    """One step of Gauss-Jordan elimination, which clears row `k`.

    It works on columns, so that the search for a pivot reads neighbours in memory.
    """
    row, column = b.slice(x, -2, k, 1), b.iota(x.shape[-1:], 0)
    candidates = b.select(b.apply(fn.LT, column, k), -1, b.apply(fn.ABS, row))
    best = b.unsqueeze(position_of(b, Combiner.MAXIMUM, candidates, x.rank - 1), [-1])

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


def _solve(b: Builder, x: Node, inverts: bool) -> list[Node]:
    """The reduced matrices, with their inverses below them if asked, and the determinants."""
    expect(x.rank >= 2, f"{x.type} does not hold matrices")
    *batch, _, size = x.shape
    x = b.cast(b.conform(x, (*batch, size, size)), working_type(x.dtype))
    if inverts:
        identity = b.apply(fn.EQ, b.iota(x.shape, -1), b.iota(x.shape, -2))
        x = b.concat([x, b.cast(identity, x.dtype)], -2)
    state = [x, b.full((*batch, 1, 1), 1, x.dtype)]
    if not isinstance(size, int) or size > _MOST_UNROLLED:
        return loop(b, size, state, lambda b, k, state: Trip(_eliminate(b, k, *state)))
    for k in range(size):
        state = _eliminate(b, k, *state)
    return state


@operator("Det")
def determinant(b: Builder, node: OnnxNode) -> Node:
    return b.cast(b.squeeze(_solve(b, node[0], inverts=False)[1], [-2, -1]), node[0].dtype)


@operator("Inverse", domain="com.microsoft")
def inverse(b: Builder, node: OnnxNode) -> Node:
    reduced, size = _solve(b, node[0], inverts=True)[0], node[0].shape[-1]
    return b.cast(b.slice(reduced, -2, size, size), node[0].dtype)
