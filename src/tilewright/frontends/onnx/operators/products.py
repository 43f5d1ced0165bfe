"""Matrix products, determinants and inverses."""

from tilewright.frontends.onnx.node import OnnxNode
from tilewright.frontends.onnx.registry import operator
from tilewright.ir.algorithms.elimination import MOST_UNROLLED, Eliminate
from tilewright.ir.builder import Builder
from tilewright.ir.dtypes import F64, FLOATS, working_type
from tilewright.ir.graph import Node, expect
from tilewright.ir.sizes import known_le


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
@operator("Inverse", domain="com.microsoft")
def eliminate(b: Builder, node: OnnxNode) -> Node:
    x, op = node[0], Eliminate(inverts=node.op_type == "Inverse")
    expect(x.rank >= 2 and x.dtype in FLOATS, f"{x.type} does not hold matrices of floats")
    *batch, _, size = x.shape
    x = b.cast(b.conform(x, (*batch, size, size)), working_type(x.dtype))
    y = op.decompose(b, x) if known_le(size, MOST_UNROLLED) else b.emit(op, x)
    return b.cast(y, node[0].dtype)
