"""The `onednn_graph` dialect of Intel's graph compiler."""

import numpy as np

from tilewright.errors import Error
from tilewright.frontends.mlir.lowering.basics import conformed
from tilewright.frontends.mlir.lowering.scope import Call, Value, lowers
from tilewright.frontends.mlir.syntax import Literal
from tilewright.ir import functions as fn
from tilewright.ir.dtypes import FLOATS
from tilewright.ir.graph import Node, expect

_BINARY = {f"onednn_graph.{f.name}": f for f in (fn.ADD, fn.SUB, fn.MUL, fn.DIV)}


def _floats(call: Call) -> Node:
    x = call.tensor()
    expect(x.dtype in FLOATS, f"it takes floats, not {x.type}")
    return x


def _matrix(call: Call, flag: str) -> Node:
    x = _floats(call)
    return call.b.move_axis(x, -1, -2) if call.op.integer(flag, 0) and x.rank > 1 else x


@lowers("onednn_graph.matmul")
def matmul(call: Call) -> Value:
    b, left, right = call.b, _matrix(call, "transpose_a"), _matrix(call, "transpose_b")
    expect(left.dtype == right.dtype, f"{left.type} and {right.type} differ in element type")
    result = b.matmul(left, right)
    if result.rank == 0:
        result = b.unsqueeze(result, [0])
    if not call.operands:
        return result
    bias = _floats(call)
    expect(bias.rank in (1, result.rank), f"the bias {bias.type} does not suit {result.type}")
    return b.add(result, bias)


@lowers(*_BINARY)
def binary(call: Call) -> Value:
    operands = [_floats(call), _floats(call)]
    if not call.op.integer("auto_broadcast", 1):
        operands = conformed(call.b, operands)
    return call.b.apply(_BINARY[call.op.name], *operands)


@lowers("onednn_graph.relu")
def relu(call: Call) -> Value:
    return call.b.maximum(_floats(call), 0)


@lowers("onednn_graph.sigmoid")
def sigmoid(call: Call) -> Value:
    return call.b.apply(fn.SIGMOID, _floats(call))


@lowers("onednn_graph.pow")
def power(call: Call) -> Value:
    """The exponent is an f32, even where the base is narrower."""
    beta = call.op.attribute("beta", Literal).data
    if not isinstance(beta, np.ndarray) or beta.ndim:
        raise Error("the attribute 'beta' is not a number")
    return call.b.in_working_type(_floats(call), lambda x: call.b.apply(fn.POW, x, float(beta)))


@lowers("onednn_graph.type_cast")
def type_cast(call: Call) -> Value:
    return call.b.cast(_floats(call), call.result_dtype)


@lowers("onednn_graph.reduce_sum", "onednn_graph.reduce_mean")
def reduction(call: Call) -> Value:
    """Without axes, nothing is reduced."""
    reduce = call.b.sum if call.op.name.endswith("sum") else call.b.mean
    return reduce(
        _floats(call), call.op.integers("axes", []), bool(call.op.integer("keep_dims", 0))
    )
