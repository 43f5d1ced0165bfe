"""Element types. They are NumPy's; one narrower than a byte still takes a whole byte."""

import math
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np

DType: TypeAlias = np.dtype[Any]
Array: TypeAlias = np.ndarray[Any, Any]
Scalar: TypeAlias = bool | int | float

BOOL: DType = np.dtype(np.bool_)
I8: DType = np.dtype(np.int8)
I16: DType = np.dtype(np.int16)
I32: DType = np.dtype(np.int32)
I64: DType = np.dtype(np.int64)
U8: DType = np.dtype(np.uint8)
U16: DType = np.dtype(np.uint16)
U32: DType = np.dtype(np.uint32)
U64: DType = np.dtype(np.uint64)
F16: DType = np.dtype(np.float16)
BF16: DType = np.dtype(ml_dtypes.bfloat16)
F32: DType = np.dtype(np.float32)
F64: DType = np.dtype(np.float64)

MINIFLOATS: tuple[DType, ...] = tuple(
    np.dtype(kind)
    for kind in (
        ml_dtypes.float8_e4m3fn,
        ml_dtypes.float8_e4m3fnuz,
        ml_dtypes.float8_e5m2,
        ml_dtypes.float8_e5m2fnuz,
        ml_dtypes.float4_e2m1fn,
    )
)
SIGNED_SUB_BYTE: tuple[DType, ...] = (np.dtype(ml_dtypes.int4), np.dtype(ml_dtypes.int2))
UNSIGNED_SUB_BYTE: tuple[DType, ...] = (np.dtype(ml_dtypes.uint4), np.dtype(ml_dtypes.uint2))

FLOATS = frozenset([F16, BF16, F32, F64, *MINIFLOATS])
SIGNED = frozenset([I8, I16, I32, I64, *SIGNED_SUB_BYTE])
UNSIGNED = frozenset([U8, U16, U32, U64, *UNSIGNED_SUB_BYTE])
INTEGERS = SIGNED | UNSIGNED
NUMBERS = FLOATS | INTEGERS
ALL = NUMBERS | {BOOL}


def working_type(dtype: DType) -> DType:
    """The type that arithmetic on `dtype` is done in."""
    if dtype in FLOATS:
        return F64 if dtype == F64 else F32
    return I8 if dtype in SIGNED_SUB_BYTE else U8 if dtype in UNSIGNED_SUB_BYTE else dtype


def extremes(dtype: DType) -> tuple[Scalar, Scalar]:
    """The lowest and highest value, which for floats are the infinities."""
    if dtype == BOOL:
        return False, True
    if dtype in FLOATS:
        return -math.inf, math.inf
    limits = ml_dtypes.iinfo(dtype)  # type: ignore[no-untyped-call]
    return int(limits.min), int(limits.max)


def bit_width(dtype: DType) -> int:
    """The bits that an element needs, which for some is less than the byte that it takes."""
    describe: Any = ml_dtypes.finfo if dtype in FLOATS else ml_dtypes.iinfo
    return 8 if dtype == BOOL else int(describe(dtype).bits)


def short_name(dtype: DType) -> str:
    """`f32`, `i64`, `u8`, `bf16`, `bool`."""
    return dtype.name.replace("float", "f").replace("uint", "u").replace("int", "i")
