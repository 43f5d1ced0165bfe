"""Linear quantisation, with scales and zero points as attributes or as operands.

oneDNN lets a zero point lie outside the type of the values, and adds it before it rounds.
"""

import numpy as np

from tilewright.frontends.common.quantization import convert, spread
from tilewright.frontends.common.shapes import repeat
from tilewright.frontends.onednn.call import Call, kind
from tilewright.ir import functions as fn
from tilewright.ir.builder import Builder
from tilewright.ir.dtypes import BOOL, F32, FLOATS, I64, INTEGERS, DType, extremes
from tilewright.ir.folding import constant_of, scalar_of
from tilewright.ir.graph import Node, expect
from tilewright.ir.quantization import Dequantize, Quantize
from tilewright.ir.sizes import ceil_div


def _spread(b: Builder, call: Call, parameter: Node) -> Node:
    x, qtype = call.operands[0], call.choice("qtype", ["per_tensor", "per_channel", "per_group"])
    if qtype == "per_tensor" or parameter.type.count == 1:
        b.require_equal(
            parameter.type.count, 1, "per_tensor takes one scale or zero point, not <0>"
        )
        return spread(b, parameter, x)
    if qtype == "per_channel":
        count, axis = parameter.type.count, call.axis("axis", 1)
        b.require_equal(count, x.shape[axis], "it has <0> scales or zero points for <1> channels")
        return spread(b, b.reshape(parameter, [count]), x, axis)
    groups = call.integers("group_shape")
    expect(len(groups) == x.rank and min(groups) > 0, f"{x.type} has no groups of {groups}")
    parameter = b.conform(parameter, list(map(ceil_div, x.shape, groups)))
    for axis, (size, group) in enumerate(zip(x.shape, groups, strict=True)):
        if group > 1 and parameter.shape[axis] != 1:
            parameter = b.slice(repeat(b, parameter, axis, group), axis, 0, size)
    return parameter


def _parameters(b: Builder, call: Call, values: DType) -> tuple[Node, Node]:
    """An f32 scale, and a zero point that has the type of the values if it is sure to fit."""
    if call.op.kind.startswith("Dynamic"):
        scale, *given = call.operands[1:]
        expect(scale.dtype in FLOATS, f"its scales are {scale.type}, not floats")
        zero = given[0] if given else b.constant(0, values)
    else:
        zeros, (low, high) = call.integers("zps", []) or [0], extremes(values)
        fits = not any(zeros) or (values in INTEGERS and low <= min(zeros) <= max(zeros) <= high)
        scale = b.constant(call.reals("scales"), F32)
        zero = b.cast(b.constant(zeros, I64), values if fits else I64)
    return _spread(b, call, b.cast(scale, F32)), _spread(b, call, zero)


def _is_even(zero: Node) -> bool:
    """Whether a tie rounds the same before and after it is added."""
    known = constant_of(zero)
    return known is not None and not np.any(known.astype(I64) % 2)


@kind("Quantize")
@kind("DynamicQuantize", inputs=2, optional=1)
def quantize(b: Builder, call: Call) -> Node:
    x, dtype = call.operands[0], call.dtype
    expect(x.dtype in FLOATS and dtype != BOOL, f"{x.type} cannot be quantised to {dtype}")
    x, (scale, zero) = b.cast(x, F32), _parameters(b, call, dtype)
    if dtype in INTEGERS and zero.dtype == dtype and _is_even(zero):
        return b.emit(Quantize(), x, scale, zero)
    steps = b.div(x, scale)
    steps = steps if scalar_of(zero) == 0 else b.add(steps, b.cast(zero, F32))
    return convert(b, b.apply(fn.ROUND, steps) if dtype in INTEGERS else steps, dtype)


@kind("Dequantize")
@kind("DynamicDequantize", inputs=2, optional=1)
def dequantize(b: Builder, call: Call) -> Node:
    x = call.operands[0]
    expect(x.dtype != BOOL, f"{x.type} cannot be dequantised")
    scale, zero = _parameters(b, call, x.dtype)
    if zero.dtype != x.dtype:
        x, zero = b.cast(x, F32), b.cast(zero, F32)
    return b.emit(Dequantize(), x, scale, zero)
