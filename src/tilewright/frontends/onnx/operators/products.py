"""Matrix products."""

from tilewright.frontends.onnx.node import OnnxNode
from tilewright.frontends.onnx.registry import operator
from tilewright.ir.builder import Builder
from tilewright.ir.dtypes import F64, FLOATS, working_type
from tilewright.ir.graph import Node, expect


@operator("MatMul")
def matmul(b: Builder, node: OnnxNode) -> Node:
    expect(node[0].dtype == node[1].dtype, f"{node[0].type} and {node[1].type} differ in type")
    return b.matmul(node[0], node[1])


@operator("Gemm")
def gemm(b: Builder, node: OnnxNode) -> Node:
    x, w, bias = node[0], node[1], node.optional(2)
    expect(x.rank == w.rank == 2, f"{x.type} and {w.type} are not both matrices")
    x = b.transpose(x, (1, 0)) if node.flag("transA") else x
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
