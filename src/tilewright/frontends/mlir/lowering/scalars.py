"""The `arith` and `math` ops, as functions of nodes that have one shape.

MLIR's integers have no sign: the op says how to read them. They are held as signed types, and
`i1` as a boolean, so an op views its operands as it needs and wraps its result back.
"""

import math
from collections.abc import Callable
from typing import TypeAlias

from tilewright.errors import UnsupportedError
from tilewright.frontends.common.arithmetic import atan2, copysign, truncate
from tilewright.frontends.mlir.syntax import Operation, bit_width, integer_type
from tilewright.ir import functions as fn
from tilewright.ir import ops
from tilewright.ir.builder import Builder
from tilewright.ir.dtypes import (
    ALL,
    BOOL,
    FLOATS,
    I8,
    INTEGERS,
    U8,
    DType,
    Family,
    working_type,
)
from tilewright.ir.folding import scalar_of
from tilewright.ir.functions import Function
from tilewright.ir.graph import Node, expect
from tilewright.records import record

BITS = INTEGERS | {BOOL}

Formula: TypeAlias = Callable[..., Node]
"""Takes a builder, and then the operands."""


@record
class ScalarOp:
    arity: int
    domain: Family
    """What the last operand may be."""
    formula: Formula


def as_integer(b: Builder, x: Node, signed: bool) -> Node:
    """The bits of `x` as a signed or an unsigned number. A signed `true` is -1."""
    if x.dtype == BOOL:
        return b.apply(fn.NEG, b.cast(x, I8)) if signed else b.cast(x, U8)
    return b.cast(x, integer_type(x.dtype, signed))


def wrapped(b: Builder, x: Node, dtype: DType) -> Node:
    """`x` as `dtype`, where a boolean is the lowest bit."""
    if dtype == BOOL and x.dtype != BOOL:
        x = b.apply(fn.AND, b.cast(x, I8), 1)
    return b.cast(x, dtype)


def convert(b: Builder, x: Node, dtype: DType, signed: bool = True) -> Node:
    if x.dtype == dtype:
        return x
    if x.dtype in BITS and (signed or x.dtype != BOOL):
        x = as_integer(b, x, signed)
    elif x.dtype in FLOATS and dtype in INTEGERS:
        x = b.cast(x, integer_type(dtype, signed))
    return wrapped(b, x, dtype)


def bitcast(b: Builder, x: Node, dtype: DType) -> Node:
    if x.dtype in BITS and dtype in BITS and bit_width(x.dtype) == bit_width(dtype):
        return b.cast(x, dtype)
    return b.emit(ops.Bitcast(dtype), x)


def floor_divide(b: Builder, x: Node, y: Node) -> Node:
    rest = b.apply(fn.REM, x, y)
    inexact = b.apply(fn.NOT, b.apply(fn.EQ, rest, 0))
    rounds_up = b.apply(fn.AND, inexact, b.apply(fn.LT, b.apply(fn.XOR, rest, y), 0))
    return b.sub(b.div(x, y), b.cast(rounds_up, x.dtype))


def _ceil_divide(b: Builder, x: Node, y: Node) -> Node:
    inexact = b.apply(fn.NOT, b.apply(fn.EQ, b.apply(fn.REM, x, y), 0))
    return b.add(floor_divide(b, x, y), b.cast(inexact, x.dtype))


def _formula(how: Function | Formula) -> Formula:
    return (lambda b, *xs: b.apply(how, *xs)) if isinstance(how, Function) else how


def _float(how: Function | Formula, arity: int = 1) -> ScalarOp:
    return ScalarOp(how.arity if isinstance(how, Function) else arity, FLOATS, _formula(how))


def _unrounded(formula: Formula, arity: int = 1) -> ScalarOp:
    """A formula of several steps, which rounds to a narrow float only at the end."""

    def compute(b: Builder, *operands: Node) -> Node:
        wide = (b.cast(x, working_type(x.dtype)) for x in operands)
        return b.cast(formula(b, *wide), operands[0].dtype)

    return ScalarOp(arity, FLOATS, compute)


def _integer(how: Function | Formula, signed: bool = True, arity: int = 2) -> ScalarOp:
    def compute(b: Builder, *operands: Node) -> Node:
        result = _formula(how)(b, *(as_integer(b, x, signed) for x in operands))
        return wrapped(b, result, operands[0].dtype)

    return ScalarOp(arity, BITS, compute)


def _ignoring_nan(function: Function) -> Formula:
    def compute(b: Builder, x: Node, y: Node) -> Node:
        def unless_nan(value: Node, other: Node) -> Node:
            known = scalar_of(value)
            if known is None:
                return b.select(b.apply(fn.IS_NAN, value), other, value)
            return other if math.isnan(known) else value

        return b.apply(function, unless_nan(x, y), unless_nan(y, x))

    return compute


def _round_away(b: Builder, x: Node) -> Node:
    size = b.apply(fn.ABS, x)
    whole = b.apply(fn.FLOOR, size)
    return copysign(b, b.add(whole, b.cast(b.apply(fn.LE, 0.5, b.sub(size, whole)), x.dtype)), x)


def _integer_power(b: Builder, x: Node, power: Node) -> Node:
    expect(x.dtype in FLOATS, f"the base is {x.type}, not a float")
    return b.in_working_type(x, lambda x: b.apply(fn.POW, x, convert(b, power, x.dtype)))


_SAME_NAME = [
    *(fn.ACOS, fn.ACOSH, fn.ASIN, fn.ASINH, fn.ATAN, fn.ATANH, fn.CEIL, fn.COS, fn.COSH, fn.ERF),
    *(fn.EXP, fn.EXPM1, fn.FLOOR, fn.LOG, fn.LOG1P, fn.SIN, fn.SINH, fn.SQRT, fn.TAN, fn.TANH),
]

SCALAR_OPS: dict[str, ScalarOp] = {
    "arith.addf": _float(fn.ADD),
    "arith.subf": _float(fn.SUB),
    "arith.mulf": _float(fn.MUL),
    "arith.divf": _float(fn.DIV),
    "arith.remf": _float(fn.REM),
    "arith.negf": _float(fn.NEG),
    "arith.maxf": _float(fn.MAX),
    "arith.minf": _float(fn.MIN),
    "arith.maximumf": _float(fn.MAX),
    "arith.minimumf": _float(fn.MIN),
    "arith.maxnumf": _float(_ignoring_nan(fn.MAX), 2),
    "arith.minnumf": _float(_ignoring_nan(fn.MIN), 2),
    "arith.addi": _integer(fn.ADD),
    "arith.subi": _integer(fn.SUB),
    "arith.muli": _integer(fn.MUL),
    "arith.divsi": _integer(fn.DIV),
    "arith.divui": _integer(fn.DIV, signed=False),
    "arith.remsi": _integer(fn.REM),
    "arith.remui": _integer(fn.REM, signed=False),
    "arith.floordivsi": _integer(floor_divide),
    "arith.ceildivsi": _integer(_ceil_divide),
    "arith.ceildivui": _integer(_ceil_divide, signed=False),
    "arith.maxsi": _integer(fn.MAX),
    "arith.maxui": _integer(fn.MAX, signed=False),
    "arith.minsi": _integer(fn.MIN),
    "arith.minui": _integer(fn.MIN, signed=False),
    "arith.shli": _integer(fn.SHIFT_LEFT),
    "arith.shrsi": _integer(fn.SHIFT_RIGHT),
    "arith.shrui": _integer(fn.SHIFT_RIGHT, signed=False),
    "arith.andi": ScalarOp(2, BITS, _formula(fn.AND)),
    "arith.ori": ScalarOp(2, BITS, _formula(fn.OR)),
    "arith.xori": ScalarOp(2, BITS, _formula(fn.XOR)),
    "arith.select": ScalarOp(3, ALL, Builder.select),
    **{f"math.{function.name}": _float(function) for function in _SAME_NAME},
    "math.absf": _float(fn.ABS),
    "math.absi": _integer(fn.ABS, arity=1),
    "math.powf": _float(fn.POW),
    "math.ipowi": _integer(fn.POW),
    "math.fpowi": ScalarOp(2, BITS, _integer_power),
    "math.roundeven": _float(fn.ROUND),
    "math.round": _unrounded(_round_away),
    "math.trunc": _float(truncate),
    "math.copysign": _unrounded(copysign, 2),
    "math.atan2": _unrounded(atan2, 2),
    "math.fma": _unrounded(lambda b, x, y, z: b.add(b.mul(x, y), z), 3),
    "math.clampf": _float(lambda b, x, low, high: b.maximum(b.minimum(x, high), low), 3),
    "math.rsqrt": _unrounded(lambda b, x: b.div(1, b.apply(fn.SQRT, x))),
    "math.cbrt": _unrounded(
        lambda b, x: copysign(b, b.apply(fn.POW, b.apply(fn.ABS, x), 1 / 3), x)
    ),
    "math.exp2": _unrounded(lambda b, x: b.apply(fn.POW, 2, x)),
    "math.log2": _unrounded(lambda b, x: b.div(b.apply(fn.LOG, x), math.log(2))),
    "math.log10": _unrounded(lambda b, x: b.div(b.apply(fn.LOG, x), math.log(10))),
    "math.isnan": _float(fn.IS_NAN),
    "math.isinf": _float(lambda b, x: b.apply(fn.EQ, b.apply(fn.ABS, x), math.inf)),
    "math.isfinite": _float(lambda b, x: b.apply(fn.EQ, b.sub(x, x), 0)),
}

CASTS: dict[str, tuple[Family, Family, bool]] = {
    "arith.extf": (FLOATS, FLOATS, True),
    "arith.truncf": (FLOATS, FLOATS, True),
    "arith.extsi": (BITS, BITS, True),
    "arith.extui": (BITS, BITS, False),
    "arith.trunci": (BITS, BITS, True),
    "arith.index_cast": (BITS, BITS, True),
    "arith.index_castui": (BITS, BITS, False),
    "arith.sitofp": (BITS, FLOATS, True),
    "arith.uitofp": (BITS, FLOATS, False),
    "arith.fptosi": (FLOATS, BITS, True),
    "arith.fptoui": (FLOATS, BITS, False),
}
"""What each takes, what it gives, and whether its integers are signed."""

BITCASTS = ("arith.bitcast", "tensor.bitcast", "builtin.unrealized_conversion_cast")

PREDICATES = {
    "arith.cmpi": ("eq", "ne", "slt", "sle", "sgt", "sge", "ult", "ule", "ugt", "uge"),
    "arith.cmpf": (
        *("false", "oeq", "ogt", "oge", "olt", "ole", "one", "ord"),
        *("ueq", "ugt", "uge", "ult", "ule", "une", "uno", "true"),
    ),
}
"""In the order of the numbers that generic syntax gives them."""

_OPPOSITES = {
    **{"ueq": "one", "une": "oeq", "ord": "uno"},
    **{"ugt": "ole", "uge": "olt", "ult": "oge", "ule": "ogt"},
}

NAMES = [*SCALAR_OPS, *CASTS, *BITCASTS, *PREDICATES]


def predicate_of(op: Operation) -> str:
    names, written = PREDICATES[op.name], op.attributes.get("predicate")
    name = (
        written if isinstance(written, str) else dict(enumerate(names)).get(op.integer("predicate"))
    )
    expect(name in names, f"the predicate is none of {', '.join(names)}")
    return str(name)


def _relate(b: Builder, relation: str, x: Node, y: Node) -> Node:
    if relation == "ne":
        return b.apply(fn.NOT, b.apply(fn.EQ, x, y))
    function = fn.EQ if relation == "eq" else fn.LT if relation[1] == "t" else fn.LE
    return b.apply(function, y, x) if relation[0] == "g" else b.apply(function, x, y)


def _compare_floats(b: Builder, predicate: str, x: Node, y: Node) -> Node:
    match predicate:
        case "true" | "false":
            return b.full(x.shape, predicate == "true", BOOL)
        case "uno":
            either = [b.apply(fn.IS_NAN, operand) for operand in dict.fromkeys([x, y])]
            return b.apply(fn.OR, *either) if len(either) > 1 else either[0]
        case "une" if x is y:
            return b.apply(fn.IS_NAN, x)
        case "one":
            return b.apply(fn.OR, _relate(b, "lt", x, y), _relate(b, "gt", x, y))
        case "oeq" | "ogt" | "oge" | "olt" | "ole":
            return _relate(b, predicate[1:], x, y)
    return b.apply(fn.NOT, _compare_floats(b, _OPPOSITES[predicate], x, y))


def _compare_integers(b: Builder, predicate: str, x: Node, y: Node) -> Node:
    if len(predicate) == 3:
        x, y = (as_integer(b, operand, predicate[0] == "s") for operand in (x, y))
    return _relate(b, predicate[-2:], x, y)


def _described(op: Operation) -> ScalarOp:
    if op.name in PREDICATES:
        predicate, floats = predicate_of(op), op.name == "arith.cmpf"
        compare = _compare_floats if floats else _compare_integers
        return ScalarOp(2, FLOATS if floats else BITS, lambda b, x, y: compare(b, predicate, x, y))
    if op.name in SCALAR_OPS:
        return SCALAR_OPS[op.name]
    dtype = op.result_type.dtype
    assert dtype is not None
    if op.name in BITCASTS:
        return ScalarOp(1, ALL, lambda b, x: bitcast(b, x, dtype))
    if op.integer("roundingmode", 0):
        raise UnsupportedError("only rounding to the nearest even value is supported")
    sources, targets, signed = CASTS[op.name]
    expect(dtype in targets, f"it cannot give {op.result_type}")
    return ScalarOp(1, sources, lambda b, x: convert(b, x, dtype, signed))


def compute(b: Builder, op: Operation, operands: list[Node]) -> Node:
    described = _described(op)
    alike = operands[1:] if op.name in ("arith.select", "math.fpowi") else operands
    dtypes = {x.dtype for x in alike}
    valid = len(operands) == described.arity and len(dtypes) == 1 and dtypes <= described.domain
    expect(valid, f"it cannot take {', '.join(x.dtype.name for x in operands) or 'nothing'}")
    return described.formula(b, *operands)
