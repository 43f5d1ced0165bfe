"""Code for each pointwise op, on scalars and vectors of working types."""

from collections.abc import Callable, Sequence
from functools import partial

from tilewright.ir import functions as fn
from tilewright.ir import ops
from tilewright.ir.composites import Gelu
from tilewright.ir.dtypes import F32, F64, FLOATS, SIGNED, working_type
from tilewright.ir.folding import scalar_of
from tilewright.ir.functions import Function
from tilewright.ir.graph import Graph, Node
from tilewright.kernels.scalars import conversions, vector_math
from tilewright.vector.builder import Builder, Values
from tilewright.vector.ir import Type, Value


def has_own_code(node: Node) -> bool:
    """Whether a raised op is emitted as it is, and not through its decomposition."""
    return node.op == Gelu(approximate=False) and working_type(node.dtype) == F32


def constant(b: Builder, node: Node) -> Value:
    value = scalar_of(node)
    assert value is not None
    return b.constant(value, Type(working_type(node.dtype)))


def compute(b: Builder, node: Node, operands: Sequence[Value]) -> Value:
    match node.op:
        case ops.Elementwise(function):
            return apply(b, function, *operands)
        case ops.Cast(dtype):
            return conversions.cast(b, operands[0], dtype)
        case ops.Bitcast(dtype):
            bits = conversions.encode(b, operands[0], node.operands[0].dtype)
            return conversions.decode(b, b.bitcast(bits, conversions.storage_type(dtype)), dtype)
    assert has_own_code(node), f"no code for {node}"
    return vector_math.gelu(b, *operands)


def call(b: Builder, function: Graph, *arguments: Value) -> Values:
    """The results of a graph of scalars, such as an attention's score."""
    values = dict(zip(function.inputs, arguments, strict=True))
    for node in function.nodes()[len(values) :]:
        if isinstance(node.op, ops.Constant):
            values[node] = constant(b, node)
        else:
            values[node] = compute(b, node, [values[x] for x in node.operands])
    return [values[x] for x in function.outputs]


def apply(b: Builder, function: Function, *operands: Value) -> Value:
    if operands[0].dtype == F32 and function in _SINGLE_PRECISION:
        return _SINGLE_PRECISION[function](b, *operands)
    if function in _CODE:
        return _CODE[function](b, *operands)
    return b.math_call(function.name, *operands)


def _arith(name: str) -> Callable[..., Value]:
    return lambda b, *operands: b.arith(name, *operands)


def _compare(name: str) -> Callable[..., Value]:
    return lambda b, x, y: b.compare(name, x, y)


def _extremum(name: str, b: Builder, x: Value, y: Value) -> Value:
    if y.constant is not None:
        x, y = y, x
    result = b.arith(name, x, y)
    never_nan = x.dtype not in FLOATS or (x.constant is not None and x.constant == x.constant)
    return result if never_nan else b.select(b.is_nan(x), x, result)


def _divide(name: str, b: Builder, x: Value, y: Value) -> Value:
    """Integer division steps around the two divisors that can trap."""
    if x.dtype in FLOATS:
        return x / y if name == "div" else b.math_call("fmod", x, y)
    if y.constant not in (None, 0, -1):
        return b.arith(name, x, y)
    zero = b.compare("eq", y, 0)
    minus_one = b.compare("eq", y, -1) if x.dtype in SIGNED else zero
    y = b.select(zero | minus_one, 1, y)
    if y.type.shape and x.dtype.itemsize <= 4:  # No vector unit divides integers. This is exact.
        quotient = b.convert(b.convert(x, F64) / b.convert(y, F64), x.dtype)
        result = quotient if name == "div" else x - quotient * y
    else:
        result = b.arith(name, x, y)
    return b.select(zero, 0, b.select(minus_one, -x, result)) if name == "div" else result


def _shift(name: str, b: Builder, x: Value, count: Value) -> Value:
    last = 8 * x.dtype.itemsize - 1
    valid = (count >= 0) & (count <= last)
    result = b.arith(name, x, b.select(valid, count, last))
    return result if name == "shr" and x.dtype in SIGNED else b.select(valid, result, 0)


def _power(b: Builder, base: Value, exponent: Value) -> Value:
    if base.dtype in FLOATS:
        return b.math_call("pow", base, exponent)

    def square(_: Value, carried: Values) -> Values:
        total, factor, bits = carried
        odd = b.compare("ne", bits & 1, 0)
        return b.select(odd, total * factor, total), factor * factor, bits >> 1

    type = base.type if base.type.shape else exponent.type
    start = [b.constant(1, type), b.splat(base, type), b.splat(exponent, type)]
    total = b.fold(0, 8 * base.dtype.itemsize, 1, start, square)[0]
    return b.select((exponent < 0) & b.compare("ne", abs(base), 1), 0, total)


_PLAIN = (fn.ADD, fn.SUB, fn.MUL, fn.NEG, fn.ABS, fn.AND, fn.OR, fn.XOR)

_CODE: dict[Function, Callable[..., Value]] = {
    **{f: _arith(f.name) for f in (*_PLAIN, fn.FLOOR, fn.CEIL, fn.ROUND, fn.SQRT)},
    **{f: _compare(f.name) for f in (fn.EQ, fn.LT, fn.LE)},
    **{f: partial(_extremum, f.name) for f in (fn.MAX, fn.MIN)},
    **{f: partial(_divide, f.name) for f in (fn.DIV, fn.REM)},
    fn.SHIFT_LEFT: partial(_shift, "shl"),
    fn.SHIFT_RIGHT: partial(_shift, "shr"),
    fn.POW: _power,
    fn.EXP: vector_math.exp,
    fn.TANH: vector_math.tanh,
    fn.SIGMOID: vector_math.sigmoid,
    fn.NOT: lambda b, x: ~x,
    fn.IS_NAN: Builder.is_nan,
    fn.SELECT: Builder.select,
}
"""Any other function is the C library's of the same name."""

_SINGLE_PRECISION: dict[Function, Callable[..., Value]] = {
    fn.EXPM1: vector_math.expm1,
    fn.LOG1P: vector_math.log1p,
    fn.SIN: partial(vector_math.sine, "sin"),
    fn.COS: partial(vector_math.sine, "cos"),
    fn.ASIN: vector_math.asin,
    fn.ACOS: vector_math.acos,
    fn.ATAN: vector_math.atan,
    fn.REM: vector_math.remainder,
    fn.LOG: vector_math.log,
    fn.ERF: vector_math.erf,
}
