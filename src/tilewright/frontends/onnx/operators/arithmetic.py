"""Elementwise arithmetic, comparisons, logic and casts."""

import math
from functools import partial, reduce

from tilewright.frontends.common.quantization import convert
from tilewright.frontends.onnx.node import OnnxNode
from tilewright.frontends.onnx.registry import operator
from tilewright.ir import functions as fn
from tilewright.ir import ops
from tilewright.ir.builder import Builder
from tilewright.ir.dtypes import (
    BOOL,
    F64,
    FLOATS,
    I32,
    I64,
    INTEGERS,
    POWERS_OF_TWO,
    U8,
    UNSIGNED,
    DType,
    bit_width,
    working_type,
)
from tilewright.ir.folding import scalar_of, sizes_of
from tilewright.ir.graph import Node, expect
from tilewright.ir.sizes import known_le

_FUNCTIONS = {
    "Abs": fn.ABS,
    "Acos": fn.ACOS,
    "Acosh": fn.ACOSH,
    "Add": fn.ADD,
    "And": fn.AND,
    "Asin": fn.ASIN,
    "Asinh": fn.ASINH,
    "Atan": fn.ATAN,
    "Atanh": fn.ATANH,
    "BitwiseAnd": fn.AND,
    "BitwiseNot": fn.NOT,
    "BitwiseOr": fn.OR,
    "BitwiseXor": fn.XOR,
    "Ceil": fn.CEIL,
    "Cos": fn.COS,
    "Cosh": fn.COSH,
    "Div": fn.DIV,
    "Equal": fn.EQ,
    "Erf": fn.ERF,
    "Exp": fn.EXP,
    "Expm1": fn.EXPM1,
    "Floor": fn.FLOOR,
    "IsNaN": fn.IS_NAN,
    "Less": fn.LT,
    "LessOrEqual": fn.LE,
    "Log": fn.LOG,
    "Log1p": fn.LOG1P,
    "Mul": fn.MUL,
    "Neg": fn.NEG,
    "Not": fn.NOT,
    "Or": fn.OR,
    "Round": fn.ROUND,
    "Sigmoid": fn.SIGMOID,
    "Sin": fn.SIN,
    "Sinh": fn.SINH,
    "Sqrt": fn.SQRT,
    "Sub": fn.SUB,
    "Tan": fn.TAN,
    "Tanh": fn.TANH,
    "Where": fn.SELECT,
    "Xor": fn.XOR,
}
_MIRRORED = {"Greater": fn.LT, "GreaterOrEqual": fn.LE}
_VARIADIC = {"Max": fn.MAX, "Min": fn.MIN, "Sum": fn.ADD}


@operator(*_FUNCTIONS)
def elementwise(b: Builder, node: OnnxNode) -> Node:
    function = _FUNCTIONS[node.op_type]
    return b.apply(function, *(node[i] for i in range(function.arity)))


@operator(*_MIRRORED)
def greater(b: Builder, node: OnnxNode) -> Node:
    return b.apply(_MIRRORED[node.op_type], node[1], node[0])


@operator(*_VARIADIC)
def variadic(b: Builder, node: OnnxNode) -> Node:
    return reduce(partial(b.apply, _VARIADIC[node.op_type]), b.broadcast_together(*node.operands))


@operator("Mean")
def mean(b: Builder, node: OnnxNode) -> Node:
    total = reduce(b.add, (b.cast(x, working_type(x.dtype)) for x in node.operands))
    return b.cast(b.div(total, len(node.inputs)), node[0].dtype)


@operator("Reciprocal")
def reciprocal(b: Builder, node: OnnxNode) -> Node:
    return b.div(1, node[0])


@operator("Pow")
def power(b: Builder, node: OnnxNode) -> Node:
    base, exponent = node[0], node[1]
    dtype, value = base.dtype, scalar_of(exponent)
    if exponent.dtype != dtype and FLOATS & {dtype, exponent.dtype}:
        fits = value is not None and scalar_of(b.cast(exponent, dtype)) == value
        dtype = dtype if fits else F64
    return b.cast(b.apply(fn.POW, b.cast(base, dtype), b.cast(exponent, dtype)), base.dtype)


def _holds_naturals(x: Node) -> bool:
    sizes = sizes_of(x)
    return x.dtype in UNSIGNED or (sizes is not None and all(known_le(0, n) for n in sizes.flat))


@operator("Mod")
def modulo(b: Builder, node: OnnxNode) -> Node:
    """Without `fmod`, the result has the sign of the divisor."""
    x, y = node[0], node[1]
    rest = b.apply(fn.REM, x, y)
    if node.flag("fmod") or (_holds_naturals(x) and _holds_naturals(y)):
        return rest
    negative = b.apply(fn.LT, y, 0)
    opposed = b.apply(fn.XOR, b.apply(fn.LT, rest, 0), negative)
    zero = b.select(negative, b.scalar(-0.0, x.dtype), 0)
    return b.select(b.apply(fn.EQ, rest, 0), zero, b.select(opposed, b.add(rest, y), rest))


@operator("BitShift")
def bit_shift(b: Builder, node: OnnxNode) -> Node:
    shifts = {"LEFT": fn.SHIFT_LEFT, "RIGHT": fn.SHIFT_RIGHT}
    return b.apply(shifts[node.choice("direction", shifts)], node[0], node[1])


@operator("Sign")
def sign(b: Builder, node: OnnxNode) -> Node:
    x = node[0]
    if x.dtype in UNSIGNED:
        return b.minimum(x, 1)
    return b.select(b.apply(fn.LT, 0, x), 1, b.select(b.apply(fn.LT, x, 0), -1, x))


@operator("IsInf")
def is_inf(b: Builder, node: OnnxNode) -> Node:
    x = b.cast(node[0], working_type(node[0].dtype))
    ends = {"detect_negative": -math.inf, "detect_positive": math.inf}
    # Nothing equals NaN, which so stands for an end that is not to be detected.
    low, high = (end if node.flag(name, True) else math.nan for name, end in ends.items())
    return b.apply(fn.OR, b.apply(fn.EQ, x, low), b.apply(fn.EQ, x, high))


@operator("Clip")
def clip(b: Builder, node: OnnxNode) -> Node:
    x = node[0]
    for position, name, function in (1, "min", fn.MAX), (2, "max", fn.MIN):
        if name in node.attributes:
            x = b.apply(function, x, node.real(name))
        elif (limit := node.optional(position)) is not None:
            x = b.apply(function, x, b.reshape(limit, ()))
    return x


def _to_power_of_two(b: Builder, node: OnnxNode, dtype: DType) -> Node:
    """Rounds the exponent of an f64, as ONNX's reference does. It ignores the sign."""
    mantissa, bias, widest = 52, 1023, 127
    carries = {"up": (1 << mantissa) - 1, "down": 0, "nearest": 1 << mantissa - 1}
    size = b.apply(fn.ABS, b.cast(node[0], F64))
    rounded = b.add(b.emit(ops.Bitcast(I64), size), carries[node.choice("round_mode", carries)])
    code = b.sub(b.apply(fn.SHIFT_RIGHT, rounded, mantissa), bias - widest)
    code = b.clamp(code, 0, 254 if node.flag("saturate", True) else 255)
    code = b.select(b.apply(fn.LT, size, math.inf), code, 255)
    return b.emit(ops.Bitcast(dtype), b.cast(code, U8))


@operator("Cast", "CastLike")
def cast(b: Builder, node: OnnxNode) -> Node:
    x, dtype = node[0], node.dtype("to") if node.op_type == "Cast" else node[1].dtype
    if dtype in POWERS_OF_TWO:
        return _to_power_of_two(b, node, dtype)
    if x.dtype in FLOATS and dtype in INTEGERS and bit_width(dtype) < 8:
        x = b.cast(x, I32)  # Out of range, ONNX leaves the result undefined. ONNX Runtime wraps.
    return convert(b, x, dtype, node.flag("saturate", True))


@operator("BitCast")
def bit_cast(b: Builder, node: OnnxNode) -> Node:
    x, dtype = node[0], node.dtype("to")
    expect(bit_width(x.dtype) == bit_width(dtype), f"{x.type} is not as wide as {dtype}")
    return b.cast(x, dtype) if BOOL in (x.dtype, dtype) else b.emit(ops.Bitcast(dtype), x)
