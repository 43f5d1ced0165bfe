"""Reductions and running totals."""

from collections.abc import Callable, Sequence

from tilewright.frontends.common.norms import lp_norm
from tilewright.frontends.common.selection import position_of
from tilewright.frontends.onnx.node import OnnxNode
from tilewright.frontends.onnx.registry import operator
from tilewright.ir import functions as fn
from tilewright.ir import ops
from tilewright.ir.builder import Builder, normal_axes, normal_axis
from tilewright.ir.dtypes import F64, FLOATS, extremes, working_type
from tilewright.ir.functions import Combiner
from tilewright.ir.graph import Node

Reduction = Callable[[Builder, Node, Sequence[int]], Node]


def _log_sum_exp(b: Builder, x: Node, axes: Sequence[int]) -> Node:
    peak = b.reduce(Combiner.MAXIMUM, x, axes)
    shift = b.select(b.apply(fn.LT, b.apply(fn.ABS, peak), extremes(x.dtype)[1]), peak, 0)
    total = b.sum(b.apply(fn.EXP, b.sub(x, b.unsqueeze(shift, axes))), axes)
    return b.add(b.apply(fn.LOG, total), shift)


_EXACT: dict[str, Reduction] = {
    "ReduceL1": lambda b, x, axes: lp_norm(b, x, axes, 1),
    "ReduceMax": lambda b, x, axes: b.reduce(Combiner.MAXIMUM, x, axes),
    "ReduceMean": lambda b, x, axes: b.mean(x, axes),
    "ReduceMin": lambda b, x, axes: b.reduce(Combiner.MINIMUM, x, axes),
    "ReduceProd": lambda b, x, axes: b.reduce(Combiner.PRODUCT, x, axes),
    "ReduceSum": lambda b, x, axes: b.sum(x, axes),
}
_WIDENED: dict[str, Reduction] = {
    "ReduceL2": lambda b, x, axes: lp_norm(b, x, axes, 2),
    "ReduceLogSum": lambda b, x, axes: b.apply(fn.LOG, b.sum(x, axes)),
    "ReduceLogSumExp": _log_sum_exp,
    "ReduceSumSquare": lambda b, x, axes: b.sum(b.mul(x, x), axes),
}
"""Those whose steps would overflow or round in the operand's own type."""


@operator(*_EXACT, *_WIDENED)
def reduction(b: Builder, node: OnnxNode) -> Node:
    x, name = node[0], node.op_type
    every = () if node.flag("noop_with_empty_axes") else range(x.rank)
    axes = normal_axes(node.known_ints(1, "axes") or every, x.rank)
    if name in _EXACT:
        result = _EXACT[name](b, x, axes)
    else:
        dtype = working_type(x.dtype) if x.dtype in FLOATS or name == "ReduceSumSquare" else F64
        result = b.cast(_WIDENED[name](b, b.cast(x, dtype), axes), x.dtype)
    return b.unsqueeze(result, axes) if node.flag("keepdims", True) else result


@operator("ArgMax", "ArgMin")
def arg_extreme(b: Builder, node: OnnxNode) -> Node:
    x, axis = node[0], node.axis(0)
    b.require_at_most(1, x.shape[axis], "an empty axis has no extreme element")
    extreme = Combiner.MAXIMUM if node.op_type == "ArgMax" else Combiner.MINIMUM
    result = position_of(b, extreme, x, axis, node.flag("select_last_index"))
    return b.unsqueeze(result, [axis]) if node.flag("keepdims", True) else result


@operator("CumSum", "CumProd")
def cumulative(b: Builder, node: OnnxNode) -> Node:
    x, reverse = node[0], node.flag("reverse")
    axis = normal_axis(int(node.constant(1).item()), x.rank)
    combiner = Combiner.SUM if node.op_type == "CumSum" else Combiner.PRODUCT
    x = b.flip(x, axis) if reverse else x
    if node.flag("exclusive"):
        before = [int(i == axis) for i in range(x.rank)]
        shifted = b.pad(x, before, [0] * x.rank, combiner.identity(x.dtype))
        x = b.slice(shifted, axis, 0, x.shape[axis])
    totals = b.emit(ops.Scan(combiner, axis), x)
    return b.flip(totals, axis) if reverse else totals
