"""The scalar functions that `Elementwise` applies, and the ways that reductions combine."""

import math
import operator
from collections.abc import Callable
from enum import Enum
from typing import Any

import numpy as np

from tilewright.ir import sizes
from tilewright.ir.dtypes import (
    ALL,
    BOOL,
    FLOATS,
    INTEGERS,
    NUMBERS,
    Array,
    DType,
    Family,
    Scalar,
    extremes,
)
from tilewright.ir.sizes import Size, known_le
from tilewright.records import record


@record(eq=False)
class Function:
    name: str
    arity: int
    domain: Family
    numpy: Callable[..., Any]
    on_sizes: Callable[..., "Size | None"] | None = None
    """Its meaning on symbolic sizes, which is None where that cannot be decided."""
    commutative: bool = False
    predicate: bool = False
    costly: bool = False
    """Whether it is worth storing rather than computing again."""

    def __repr__(self) -> str:
        return self.name


def _divide(a: Array, b: Array) -> Any:
    if a.dtype.kind == "f":
        return a / b
    return (a - np.fmod(a, b)) // b


def _power(base: Array, exponent: Array) -> Any:
    if base.dtype.kind == "f":
        return np.power(base, exponent)
    # 1 / base**n truncates to 0, unless the base is 1 or -1.
    inverse = np.where(np.abs(base) == 1, np.power(base, exponent & 1), 0)
    return np.where(exponent < 0, inverse, np.power(base, np.maximum(exponent, 0)))


def _erf(x: Array) -> Any:
    return np.asarray(np.frompyfunc(math.erf, 1, 1)(x), x.dtype)


def _truncating(function: Callable[[Size, Size], Size]) -> Callable[[Size, Size], "Size | None"]:
    """A quotient or remainder that rounds down, turned into one that rounds towards zero."""

    def on_sizes(a: Size, b: Size) -> "Size | None":
        if b == 0 or not known_le(0, b):
            return None
        truncated = function(sizes.maximum(a, 0), b) - function(sizes.maximum(-a, 0), b)
        return truncated * sizes.minimum(b, 1)  # Dividing by 0 gives 0.

    return on_sizes


def _sizes_le(a: Size, b: Size) -> bool | None:
    return True if known_le(a, b) else False if known_le(b + 1, a) else None


def _sizes_equal(a: Size, b: Size) -> bool | None:
    return True if a == b else False if known_le(a + 1, b) or known_le(b + 1, a) else None


def _transcendental(name: str, numpy: Callable[..., Any]) -> Function:
    return Function(name, 1, FLOATS, numpy, costly=True)


_BITS = INTEGERS | {BOOL}

ADD = Function("add", 2, NUMBERS, np.add, operator.add, commutative=True)
SUB = Function("sub", 2, NUMBERS, np.subtract, operator.sub)
MUL = Function("mul", 2, NUMBERS, np.multiply, operator.mul, commutative=True)
# Integer division truncates. Dividing by 0 gives 0, and the lowest value over -1 wraps.
DIV = Function("div", 2, NUMBERS, _divide, _truncating(operator.floordiv), costly=True)
# The remainder of that division, so it has the sign of the dividend.
REM = Function("rem", 2, NUMBERS, np.fmod, _truncating(operator.mod), costly=True)
POW = Function("pow", 2, NUMBERS, _power, costly=True)
# MAX and MIN give NaN if either operand is NaN.
MAX = Function("max", 2, ALL, np.maximum, sizes.maximum, commutative=True)
MIN = Function("min", 2, ALL, np.minimum, sizes.minimum, commutative=True)
NEG = Function("neg", 1, NUMBERS, np.negative, operator.neg)
ABS = Function("abs", 1, NUMBERS, np.abs, lambda a: sizes.maximum(a, -a))

EQ = Function("eq", 2, ALL, np.equal, _sizes_equal, commutative=True, predicate=True)
LT = Function("lt", 2, NUMBERS, np.less, lambda a, b: _sizes_le(a + 1, b), predicate=True)
LE = Function("le", 2, NUMBERS, np.less_equal, _sizes_le, predicate=True)
IS_NAN = Function("is_nan", 1, FLOATS, np.isnan, predicate=True)
SELECT = Function("select", 3, ALL, np.where, lambda condition, a, b: a if condition else b)

AND = Function("and", 2, _BITS, np.bitwise_and, commutative=True)
OR = Function("or", 2, _BITS, np.bitwise_or, commutative=True)
XOR = Function("xor", 2, _BITS, np.bitwise_xor, commutative=True)
NOT = Function("not", 1, _BITS, np.invert)
# A count that is negative, or at least the width, shifts every bit out.
SHIFT_LEFT = Function("shift_left", 2, INTEGERS, np.left_shift)
SHIFT_RIGHT = Function("shift_right", 2, INTEGERS, np.right_shift)

FLOOR = Function("floor", 1, FLOATS, np.floor)
CEIL = Function("ceil", 1, FLOATS, np.ceil)
ROUND = Function("round", 1, FLOATS, np.rint)  # Halves go to the even neighbour.

SQRT = _transcendental("sqrt", np.sqrt)
EXP = _transcendental("exp", np.exp)
EXPM1 = _transcendental("expm1", np.expm1)
LOG = _transcendental("log", np.log)
LOG1P = _transcendental("log1p", np.log1p)
SIGMOID = _transcendental("sigmoid", lambda x: np.exp(np.minimum(x, 0)) / (1 + np.exp(-abs(x))))
ERF = _transcendental("erf", _erf)
SIN = _transcendental("sin", np.sin)
COS = _transcendental("cos", np.cos)
TAN = _transcendental("tan", np.tan)
ASIN = _transcendental("asin", np.arcsin)
ACOS = _transcendental("acos", np.arccos)
ATAN = _transcendental("atan", np.arctan)
SINH = _transcendental("sinh", np.sinh)
COSH = _transcendental("cosh", np.cosh)
TANH = _transcendental("tanh", np.tanh)
ASINH = _transcendental("asinh", np.arcsinh)
ACOSH = _transcendental("acosh", np.arccosh)
ATANH = _transcendental("atanh", np.arctanh)


class Combiner(Enum):
    """How a reduction, a scan or a scatter merges two elements."""

    SUM = ADD
    PRODUCT = MUL
    MAXIMUM = MAX
    MINIMUM = MIN

    @property
    def ufunc(self) -> Any:
        return self.value.numpy

    def identity(self, dtype: DType) -> Scalar:
        lowest, highest = extremes(dtype)
        return {ADD: 0, MUL: 1, MAX: lowest, MIN: highest}[self.value]

    def __repr__(self) -> str:
        return self.name.lower()
