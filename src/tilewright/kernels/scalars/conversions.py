"""How each dtype is stored, and conversions between dtypes.

In registers every value has its working type. Narrow formats are decoded on a load and encoded on
a store, with integer operations wherever some target lacks an instruction.
"""

import math

import numpy as np

from tilewright.ir.dtypes import (
    BOOL,
    F16,
    F32,
    F64,
    FLOATS,
    I8,
    I32,
    I64,
    MINIFLOATS,
    POWERS_OF_TWO,
    SIGNED_SUB_BYTE,
    U8,
    U16,
    U32,
    UNSIGNED_SUB_BYTE,
    DType,
    extremes,
    is_bf16,
    limits,
    working_type,
)
from tilewright.vector.builder import Builder
from tilewright.vector.ir import Value

_SUB_BYTE = SIGNED_SUB_BYTE | UNSIGNED_SUB_BYTE
_STORED_AS_BYTES = MINIFLOATS | _SUB_BYTE | {BOOL}
_F32_MANTISSA, _F32_BIAS = 23, 127


def storage_type(dtype: DType) -> DType:
    return U8 if dtype in _STORED_AS_BYTES else dtype


def decode(b: Builder, stored: Value, dtype: DType) -> Value:
    if dtype == BOOL:
        return b.compare("ne", stored, 0)
    if dtype in POWERS_OF_TWO:
        return _decode_power(b, stored)
    if dtype in MINIFLOATS:
        return _decode_minifloat(b, stored, dtype)
    if dtype in _SUB_BYTE:
        spare = 8 - _bits(dtype)
        return b.bitcast(stored << spare, I8 if dtype in SIGNED_SUB_BYTE else U8) >> spare
    return b.convert(stored, working_type(dtype))


def encode(b: Builder, x: Value, dtype: DType) -> Value:
    if is_bf16(dtype):
        bits = b.select(b.is_nan(x), 0x7FC0, _round_off(b.bitcast(x, U32), 16))
        return b.bitcast(b.convert(bits, U16), dtype)
    if dtype in POWERS_OF_TWO:
        return _encode_power(b, x)
    if dtype in MINIFLOATS:
        return _encode_minifloat(b, x, dtype)
    if dtype in _SUB_BYTE:
        return b.bitcast(x, U8) & (1 << _bits(dtype)) - 1
    return b.convert(x, storage_type(dtype))


def cast(b: Builder, x: Value, dtype: DType) -> Value:
    """The meaning of `ops.Cast`, between working types."""
    wide = working_type(dtype)
    if dtype == BOOL:
        return b.compare("ne", x, 0)
    if x.dtype in FLOATS and dtype not in FLOATS:
        return _saturate(b, x, dtype)
    if wide == dtype:
        return b.convert(x, dtype)
    x = _round_to_odd(b, x) if x.dtype == F64 and dtype == F16 else b.convert(x, wide)
    return decode(b, encode(b, x, dtype), dtype)


def _bits(dtype: DType) -> int:
    low, high = extremes(dtype)
    return int(high - low).bit_length()


def _saturate(b: Builder, x: Value, dtype: DType) -> Value:
    low, high = extremes(dtype)
    # The float nearest to the highest integer may be beyond it.
    inside = np.nextafter(np.array(high + 1, x.dtype), np.array(0, x.dtype)).item()
    number = b.select(b.is_nan(x), 0, x) if low else x  # `max` gives its second operand for NaN.
    clamped = b.min(b.max(number, float(low)), inside)
    whole = b.convert(
        b.convert(clamped, I32) if dtype.itemsize < 4 else clamped, working_type(dtype)
    )
    return b.select(x > inside, high, whole) if int(inside) < high else whole


def _round_to_odd(b: Builder, x: Value) -> Value:
    """Narrows f64 to f32 so that rounding again gives what rounding once would."""
    bits, dropped = b.bitcast(x, I64), (1 << 29) - 1
    sticky = b.convert(b.compare("ne", bits & dropped, 0), I64) << 29
    return b.convert(b.bitcast(bits & ~dropped | sticky, F64), F32)


def _round_off(bits: Value, count: int) -> Value:
    """Drops the low `count` bits, rounding to even."""
    return (bits + ((1 << count - 1) - 1) + (bits >> count & 1)) >> count


def _code(value: float, dtype: DType) -> int:
    with np.errstate(all="ignore"):
        return int(np.array(value, F32).astype(dtype).view(U8))


def _decode_power(b: Builder, stored: Value) -> Value:
    """The code is an f32's exponent. The lowest stands for a subnormal, and the highest for NaN."""
    code = b.convert(stored, I32)
    x = b.bitcast(b.max(code << _F32_MANTISSA, 1 << _F32_MANTISSA - 1), F32)
    return b.select(code < 255, x, math.nan)


def _encode_power(b: Builder, x: Value) -> Value:
    """Ties round up, and what is not positive becomes NaN."""
    bits, half = b.bitcast(x, I32), 1 << _F32_MANTISSA - 1
    code = b.select(bits > half, b.min(bits + half >> _F32_MANTISSA, 255), 0)
    return b.convert(b.select(x > 0, code, 255), U8)


def _decode_minifloat(b: Builder, stored: Value, dtype: DType) -> Value:
    info = limits(dtype)
    sign_bit, bias = 1 << info.bits - 1, 1 - info.minexp
    code = b.convert(stored, I32)
    size = code & sign_bit - 1
    normal = b.bitcast(
        (size << _F32_MANTISSA - info.nmant) + (_F32_BIAS - bias << _F32_MANTISSA), F32
    )
    tiny = b.convert(size, F32) * float(info.smallest_subnormal)
    x = b.select(size < 1 << info.nmant, tiny, normal)
    x = b.select(b.compare("ne", code & sign_bit, 0), -x, x)
    every_value = np.arange(2 * sign_bit, dtype=U8).view(dtype).astype(F32)
    for special in np.flatnonzero(~np.isfinite(every_value)).tolist():
        x = b.select(b.compare("eq", code, special), every_value[special].item(), x)
    return x


def _encode_minifloat(b: Builder, x: Value, dtype: DType) -> Value:
    info = limits(dtype)
    sign_bit, bias = 1 << info.bits - 1, 1 - info.minexp
    size, smallest_normal = abs(x), float(info.smallest_normal)
    normal = _round_off(b.bitcast(size, I32), _F32_MANTISSA - info.nmant)
    steps = b.min(size, smallest_normal) / float(info.smallest_subnormal)
    tiny = b.convert(b.arith("round", steps), I32)
    code = b.select(size < smallest_normal, tiny, normal - (_F32_BIAS - bias << info.nmant))
    code = b.select(code > _code(float(info.max), dtype), _code(math.inf, dtype), code)
    negative = b.select(b.compare("eq", code, 0), _code(-0.0, dtype), code | sign_bit)
    code = b.select(b.bitcast(x, I32) < 0, negative, code)
    return b.convert(b.select(b.is_nan(x), _code(math.nan, dtype), code), U8)
