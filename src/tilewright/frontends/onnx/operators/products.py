"""Matrix products and determinants."""

from tilewright.errors import UnsupportedError
from tilewright.frontends.common.selection import position_of
from tilewright.frontends.onnx.node import OnnxNode
from tilewright.frontends.onnx.registry import operator
from tilewright.ir import functions as fn
from tilewright.ir.builder import Builder
from tilewright.ir.dtypes import F64, FLOATS, working_type
from tilewright.ir.functions import Combiner
from tilewright.ir.graph import Node, expect

LARGEST_DETERMINANT = 32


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


@operator("Det")
def determinant(b: Builder, node: OnnxNode) -> Node:
    """Gaussian elimination with row pivoting, unrolled."""
    x = b.cast(node[0], working_type(node[0].dtype))
    size, rows = x.shape[-1], x.rank - 2
    if not isinstance(size, int) or size > LARGEST_DETERMINANT:
        raise UnsupportedError(f"a matrix must have a fixed size of at most {LARGEST_DETERMINANT}")
    x = b.conform(x, (*x.shape[:-2], size, size))
    result = b.full((*x.shape[:-2], 1, 1), 1, x.dtype)
    for left in reversed(range(size)):
        column = b.apply(fn.ABS, b.slice(x, -1, 0, 1))
        best = b.unsqueeze(position_of(b, Combiner.MAXIMUM, column, rows), [rows])
        row = b.iota(x.shape, rows)
        source = b.select(b.apply(fn.EQ, row, 0), best, b.select(b.apply(fn.EQ, row, best), 0, row))
        x = b.gather(x, b.indices_along(source, rows))
        top, below = b.slice(x, rows, 0, 1), b.slice(x, rows, 1, left)
        pivot = b.slice(top, -1, 0, 1)
        result = b.mul(result, b.select(b.apply(fn.EQ, best, 0), pivot, b.apply(fn.NEG, pivot)))
        factors = b.div(b.slice(below, -1, 0, 1), b.select(b.apply(fn.EQ, pivot, 0), 1, pivot))
        x = b.slice(b.sub(below, b.mul(factors, top)), -1, 1, left)
    return b.cast(b.squeeze(result, [-2, -1]), node[0].dtype)
