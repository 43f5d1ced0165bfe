"""Scalar functions and casts as `arith` and `math` ops.

Where MLIR leaves a result undefined (a zero divisor, a long shift, a float too large for its
integer), guards give the one that the graph defines.
"""

from tilewright.frontends.mlir.syntax import bit_width
from tilewright.frontends.mlir.writer.text import Function, Value, element_type
from tilewright.ir import functions as fn
from tilewright.ir.dtypes import BOOL, F32, FLOATS, SIGNED, DType, extremes, working_type

_OPS = {
    fn.ADD: ("arith.addf", "arith.addi", "arith.addi"),
    fn.SUB: ("arith.subf", "arith.subi", "arith.subi"),
    fn.MUL: ("arith.mulf", "arith.muli", "arith.muli"),
    fn.DIV: ("arith.divf", "arith.divsi", "arith.divui"),
    fn.REM: ("arith.remf", "arith.remsi", "arith.remui"),
    fn.MAX: ("arith.maximumf", "arith.maxsi", "arith.maxui"),
    fn.MIN: ("arith.minimumf", "arith.minsi", "arith.minui"),
    fn.SHIFT_RIGHT: ("", "arith.shrsi", "arith.shrui"),
    fn.EQ: ("oeq", "eq", "eq"),
    fn.LT: ("olt", "slt", "ult"),
    fn.LE: ("ole", "sle", "ule"),
}
"""For floats, for signed integers, and for the rest."""

_UNIFORM = {
    fn.SELECT: "arith.select",
    fn.AND: "arith.andi",
    fn.OR: "arith.ori",
    fn.XOR: "arith.xori",
    fn.SHIFT_LEFT: "arith.shli",
    fn.NEG: "arith.negf",
    fn.ABS: "math.absf",
    fn.POW: "math.powf",
    fn.ROUND: "math.roundeven",
}


def op_name(function: fn.Function, dtype: DType) -> str:
    if function in _OPS:
        return _OPS[function][0 if dtype in FLOATS else 1 if dtype in SIGNED else 2]
    return _UNIFORM.get(function, f"math.{function.name}")


def compute(f: Function, function: fn.Function, dtype: DType, *operands: Value) -> Value:
    x, name = operands[0], op_name(function, dtype)
    if function is fn.IS_NAN:
        return f.compare("uno", x, x)
    if function.predicate:
        return f.compare(name, *operands)
    if function is fn.SIGMOID:
        one = f.scalar(1, dtype)
        power = f.apply("math.exp", f.apply("arith.negf", x))
        return f.apply("arith.divf", one, f.apply("arith.addf", one, power))
    if dtype in FLOATS:
        return f.apply(name, *operands)
    match function:
        case fn.NOT:
            return f.apply(
                "arith.xori", x, f.scalar(-1 if dtype in SIGNED else extremes(dtype)[1], dtype)
            )
        case fn.NEG:
            return f.apply("arith.subi", f.scalar(0, dtype), x)
        case fn.ABS:
            return f.apply("math.absi", x) if dtype in SIGNED else x
        case fn.DIV | fn.REM:
            return _divide(f, function, dtype, *operands)
        case fn.SHIFT_LEFT | fn.SHIFT_RIGHT:
            return _shift(f, name, dtype, *operands)
        case fn.POW:
            return _power(f, dtype, *operands)
    return f.apply(name, *operands)


def _divide(f: Function, function: fn.Function, dtype: DType, x: Value, y: Value) -> Value:
    """Dividing by 0, and by -1 (which may overflow), is multiplying by it."""
    special = f.compare("eq", y, f.scalar(0, dtype))
    if dtype in SIGNED:
        special = f.apply("arith.ori", special, f.compare("eq", y, f.scalar(-1, dtype)))
    divisor = f.apply("arith.select", special, f.scalar(1, dtype), y)
    result = f.apply(op_name(function, dtype), x, divisor)
    if function is fn.REM:
        return result
    return f.apply("arith.select", special, f.apply("arith.muli", x, y), result)


def _shift(f: Function, name: str, dtype: DType, x: Value, count: Value) -> Value:
    longest = f.scalar(bit_width(dtype) - 1, dtype)
    shifted = f.apply(name, x, f.apply("arith.minui", count, longest))
    if name == "arith.shrsi":
        return shifted
    return f.apply("arith.select", f.compare("ule", count, longest), shifted, f.scalar(0, dtype))


def _power(f: Function, dtype: DType, x: Value, y: Value) -> Value:
    """`math.ipowi` takes its exponent as signed, and divides by a base of 0 if that is negative."""
    zero, one = f.scalar(0, dtype), f.scalar(1, dtype)
    if dtype in SIGNED:
        undefined = f.apply("arith.andi", f.compare("eq", x, zero), f.compare("slt", y, zero))
        return f.apply("math.ipowi", x, f.apply("arith.select", undefined, one, y))
    even = f.apply("math.ipowi", f.apply("arith.muli", x, x), f.apply("arith.shrui", y, one))
    is_odd = f.compare("eq", f.apply("arith.andi", y, one), one)
    return f.apply("arith.select", is_odd, f.apply("arith.muli", even, x), even)


def cast(f: Function, x: Value, source: DType, target: DType) -> Value:
    type = element_type(target)
    if source == target:
        return x
    if target == BOOL:
        return f.compare("une" if source in FLOATS else "ne", x, f.scalar(0, source))
    if source not in FLOATS and target not in FLOATS:
        extend = "arith.extsi" if source in SIGNED else "arith.extui"
        return f.converted(
            extend if bit_width(source) < bit_width(target) else "arith.trunci", x, type
        )
    if source not in FLOATS:
        wide = working_type(target)
        name = "arith.sitofp" if source in SIGNED else "arith.uitofp"
        return cast(f, f.converted(name, x, element_type(wide)), wide, target)
    if target not in FLOATS:
        return _saturate(f, cast(f, x, source, working_type(source)), working_type(source), target)
    if source.itemsize == target.itemsize:
        return cast(f, cast(f, x, source, F32), F32, target)
    return f.converted(
        "arith.extf" if source.itemsize < target.itemsize else "arith.truncf", x, type
    )


def _saturate(f: Function, x: Value, source: DType, target: DType) -> Value:
    low, high = extremes(target)
    result = f.converted("arith.fptosi" if low else "arith.fptoui", x, element_type(target))
    for predicate, end in (("ole", low), ("oge", high)):
        beyond = f.compare(predicate, x, f.scalar(float(end), source))
        result = f.apply("arith.select", beyond, f.scalar(end, target), result)
    return f.apply("arith.select", f.compare("uno", x, x), f.scalar(0, target), result)
