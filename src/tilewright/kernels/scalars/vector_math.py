"""Vector versions of the f32 functions that models spend their time in, and of three in f64.

The polynomials are minimax fits (by iteratively reweighted least squares, rounding one coefficient
at a time), lowest power first. Clamps put the constant first, so that NaN passes through.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from tilewright.ir.dtypes import F32, F64, I32, I64, DType
from tilewright.vector.builder import Builder
from tilewright.vector.ir import Value

LOG2_E = math.log2(math.e)
_LN2_HIGH = 0.693145751953125  # Short, so that multiplying it by an exponent is exact.
_LN2_LOW = math.log(2) - _LN2_HIGH

# (exp(r) - 1 - r) / r² for |r| <= ln(2)/2
_EXPM1 = (0.49999997, 0.16666545, 0.041667435, 0.008366452, 0.001387089)
# 2^r for |r| <= 1/2
_EXP2 = {
    32: (1.0, 0.693147, 0.24022247, 0.055507112, 0.009671294, 0.0013269406),
    16: (1.0, 0.69328296, 0.24221118, 0.05500891),
    8: (1.0, 0.70294243, 0.23986311),
}
# erf(x)/x - 1 in x², for |x| <= 1
_ERF_NEAR = (
    *(0.12837917, -0.3761263, 0.11283618, -0.026855126),
    *(0.005190734, -0.00080307614, 7.920368e-05),
)
# log2(erfc(x)) for 1 <= x <= 4
_ERF_FAR = (
    *(-0.0005102941, -1.6259751, -0.9207649, -0.14865157),
    *(0.03145844, -0.004240953, 0.00026772486),
)
# log2 of the normal distribution's tail beyond x, for 0 <= x <= 6
_NORMAL_TAIL = (
    *(-0.9999997, -1.1511221, -0.4590633, -0.052942462),
    *(0.007703795, -0.000612954, 1.4752612e-06, 2.4341848e-06),
)
# (log(1 + f) - f) / f² for sqrt(1/2) <= 1 + f <= sqrt(2)
_LOG1P = (
    *(-0.49999988, 0.33333325, -0.250016, 0.20002, -0.16608763),
    *(0.14181219, -0.13244689, 0.12908499, -0.07622862),
)
# (atan(t)/t - 1) / t² in t², for |t| <= 1
_ATAN = (
    *(-0.33333153, 0.19993773, -0.14211053, 0.10665992),
    *(-0.07552186, 0.04321152, -0.016367715, 0.0029206383),
)
# sin(r)/r in r², by Taylor, for |r| <= π/2
_SINE = tuple((-1) ** k / math.factorial(2 * k + 1) for k in range(7))
_PI_LOW = math.sin(math.pi)  # What math.pi lacks.


class _Format(NamedTuple):
    """What the exponential needs to know of a type."""

    bits: DType
    mantissa: int
    bias: int
    ln2: tuple[float, float]
    expm1: Sequence[float]
    limits: tuple[float, float]
    """Beyond these, exp is 0 or infinite."""
    flat: float
    """From here on, tanh is 1."""

    @property
    def rounder(self) -> float:
        """Adding it leaves a biased exponent in the low bits."""
        return 1.5 * 2.0**self.mantissa + self.bias


_LN2_F64 = math.log(2), 2.3190468138462996e-17
_TAYLOR = tuple(1 / math.factorial(k) for k in range(2, 14))
_FORMATS = {
    F32: _Format(I32, 23, 127, (_LN2_HIGH, _LN2_LOW), _EXPM1, (-104, 89), 10),
    F64: _Format(I64, 52, 1023, _LN2_F64, _TAYLOR, (-746, 710), 20),
}


def _polynomial(b: Builder, x: Value, coefficients: Sequence[float]) -> Value:
    total = b.constant(coefficients[-1], x.type)
    for coefficient in reversed(coefficients[:-1]):
        total = b.fma(total, x, coefficient)
    return total


def _power_of_two(b: Builder, biased: Value) -> Value:
    format = _FORMATS[biased.dtype]
    return b.bitcast(b.bitcast(biased, format.bits) << format.mantissa, biased.dtype)


def _split_exp(b: Builder, x: Value) -> tuple[Value, Value]:
    """`n + rounder` and `p`, where `exp(x) == 2^n * (1 + p)`."""
    format = _FORMATS[x.dtype]
    biased = b.fma(x, LOG2_E, format.rounder)
    n, (high, low) = biased - format.rounder, format.ln2
    r = b.fma(n, -low, b.fma(n, -high, x))
    return biased, b.fma(r * r, _polynomial(b, r, format.expm1), r)


def _with_sign(b: Builder, size: Value, like: Value) -> Value:
    bits = _FORMATS[size.dtype].bits
    sign = b.bitcast(like, bits) & -(1 << 8 * bits.itemsize - 1)
    return b.bitcast(b.bitcast(size, bits) | sign, size.dtype)


def exp(b: Builder, x: Value) -> Value:
    format = _FORMATS[x.dtype]
    biased, p = _split_exp(b, b.min(format.limits[1], b.max(format.limits[0], x)))
    # Two factors reach the subnormals and infinity, which one exponent field cannot.
    n = b.bitcast(biased, format.bits) - b.bitcast(b.constant(format.rounder, x.type), format.bits)
    halves = (b.bitcast(half + format.bias, x.dtype) for half in (n >> 1, n - (n >> 1)))
    first, second = (_power_of_two(b, half) for half in halves)
    return b.fma(p, first, first) * second


def decaying_exp2(b: Builder, x: Value, bits: int = 32) -> Value:
    """2^x for x <= 0 in ten instructions, within 3 ulp. It is 0 from -126.5 down.

    For a result that is to be narrowed to 16 or 8 `bits` it is shorter, and within 1e-4 or 2e-3.
    """
    x = b.max(-127.0, x)
    biased = x + (rounder := _FORMATS[F32].rounder)
    return _polynomial(b, x - (biased - rounder), _EXP2[bits]) * _power_of_two(b, biased)


def expm1(b: Builder, x: Value) -> Value:
    biased, p = _split_exp(b, b.min(89.0, b.max(-20.0, x)))
    half = _power_of_two(b, biased - 1)  # The whole may not fit where the result does.
    return b.select(abs(x) < 2.0**-30, x, b.fma(half, p, half - 0.5) * 2)


def tanh(b: Builder, x: Value) -> Value:
    biased, p = _split_exp(b, b.min(_FORMATS[x.dtype].flat, abs(x)) * 2)
    scale = _power_of_two(b, biased)
    grown = b.fma(scale, p, scale - 1)
    return _with_sign(b, grown / (grown + 2), x)


def sigmoid(b: Builder, x: Value) -> Value:
    biased, p = _split_exp(b, b.max(-(_FORMATS[x.dtype].bias // LOG2_E), -abs(x)))
    scale = _power_of_two(b, biased)
    small = b.fma(p, scale, scale)
    return b.select(x > 0, 1, small) / (small + 1)


def erf(b: Builder, x: Value) -> Value:
    size = b.min(4.0, abs(x))
    near = b.fma(_polynomial(b, size * size, _ERF_NEAR), size, size)
    far = 1 - decaying_exp2(b, _polynomial(b, size, _ERF_FAR))
    return _with_sign(b, b.select(size < 1, near, far), x)


def gelu(b: Builder, x: Value) -> Value:
    """Through the tail of the distribution, which takes one polynomial where erf takes two."""
    size = abs(x)
    tail = b.select(size < 6, decaying_exp2(b, _polynomial(b, size, _NORMAL_TAIL)), 0)
    return x * b.select(x > 0, 1 - tail, tail)


def log(b: Builder, x: Value) -> Value:
    subnormal = x < 2.0**-126
    bits = b.bitcast(b.select(subnormal, x * 2.0**23, x), I32)
    exponent = (bits - b.bitcast(b.constant(math.sqrt(0.5), x.type), I32)) >> 23
    f = b.bitcast(bits - (exponent << 23), F32) - 1
    n = b.convert(b.select(subnormal, exponent - 23, exponent), F32)
    result = b.fma(n, _LN2_HIGH, b.fma(f * f, _polynomial(b, f, _LOG1P), n * _LN2_LOW) + f)
    special = b.select(x < 0, math.nan, b.select(b.compare("eq", x, 0), -math.inf, x))
    return b.select((x > 0) & (x < math.inf), result, special)


def log1p(b: Builder, x: Value) -> Value:
    """The logarithm of the rounded sum, corrected by what the rounding lost."""
    total = x + 1
    lost = b.select((total > 0) & (total < math.inf), (x - (total - 1)) / total, 0)
    return b.select(abs(x) < 2.0**-30, x, log(b, total) + lost)


def _angle(b: Builder, opposite: Value, adjacent: Value) -> Value:
    """In a right triangle. Neither side is negative, and at most one is infinite."""
    is_steep = adjacent < opposite
    t = b.select(is_steep, adjacent, opposite) / b.select(is_steep, opposite, adjacent)
    small = b.fma(t * t * t, _polynomial(b, t * t, _ATAN), t)
    return b.select(is_steep, math.pi / 2 - small, small)


def atan(b: Builder, x: Value) -> Value:
    return _with_sign(b, _angle(b, abs(x), b.constant(1, x.type)), x)


def asin(b: Builder, x: Value) -> Value:
    return _with_sign(b, _angle(b, abs(x), b.arith("sqrt", b.fma(-x, x, 1))), x)


def acos(b: Builder, x: Value) -> Value:
    acute = _angle(b, b.arith("sqrt", b.fma(-x, x, 1)), abs(x))
    return b.select(x < 0, math.pi - acute, acute)


def sine(name: str, b: Builder, x: Value) -> Value:
    """`sin` or `cos`, reduced by multiples of π in f64. Huge angles go to the C library."""

    def reduced() -> list[Value]:
        wide, shift = b.convert(x, F64), 0.5 if name == "cos" else 0.0
        turns = b.arith("round", b.fma(wide, 1 / math.pi, shift))
        r = b.fma(turns - shift, -_PI_LOW, b.fma(turns - shift, -math.pi, wide))
        result = b.convert(r * _polynomial(b, r * r, _SINE), F32)
        odd = b.convert(b.bitcast(turns + 1.5 * 2**52, I64), I32) << 31
        signed = b.bitcast(b.bitcast(result, I32) ^ odd, F32)
        return [signed if name == "cos" else b.select(b.compare("eq", x, 0), x, signed)]

    huge = abs(x) > 2.0**24
    (result,) = b.branch(
        b.any(huge), lambda: [b.select(huge, b.math_call(name, x), *reduced())], reduced
    )
    return result


def remainder(b: Builder, x: Value, y: Value) -> Value:
    """C's `fmod`. In f64 each step is exact while the quotient is small."""
    size, divisor = (b.convert(abs(value), F64) for value in (x, y))
    quotient = b.arith("floor", size / divisor)
    result = _with_sign(b, b.convert(b.fma(-quotient, divisor, size), F32), x)
    is_hard = ~((quotient < 2.0**28) & (divisor < math.inf))
    return b.branch(b.any(is_hard), lambda: [b.math_call("fmod", x, y)], lambda: [result])[0]
