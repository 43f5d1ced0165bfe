"""Element types. They are NumPy's; one narrower than a byte still takes a whole byte.

Those that NumPy lacks come from `ml_dtypes`, which takes longer to import than most models take to
compile. So they are known by name, and only a model that has one brings it in. To keep that so, ask
`is_bf16(dtype)` or `dtype in FLOATS`: importing `BF16` or listing a family imports `ml_dtypes`.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Set
from functools import cache
from importlib import import_module
from typing import Any, TypeAlias

import numpy as np

from tilewright.runtime.dtypes import dtype_named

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
BF16: DType
F32: DType = np.dtype(np.float32)
F64: DType = np.dtype(np.float64)


def __getattr__(name: str) -> DType:
    if name != "BF16":
        raise AttributeError(name)
    return dtype_named("bfloat16")


@cache
def _name(dtype: object) -> str:
    return dtype.name if isinstance(dtype, np.dtype) and dtype.isnative else ""


class Family(Set[DType]):
    """A set of types, by their names."""

    def __init__(self, *names: str) -> None:
        self.names = dict.fromkeys(names)

    def __contains__(self, dtype: object) -> bool:
        return _name(dtype) in self.names

    def __iter__(self) -> Iterator[DType]:
        return map(dtype_named, self.names)

    def __len__(self) -> int:
        return len(self.names)

    def __hash__(self) -> int:
        return hash(frozenset(self.names))

    def __or__(self, other: Set[Any]) -> Family:
        return Family(*self.names, *_names(other))

    def __sub__(self, other: Set[Any]) -> Family:
        return Family(*(name for name in self.names if name not in _names(other)))

    @classmethod
    def _from_iterable(cls, dtypes: Iterable[Any]) -> frozenset[Any]:
        return frozenset(dtypes)


def _names(dtypes: Set[DType]) -> Iterable[str]:
    return dtypes.names if isinstance(dtypes, Family) else map(_name, dtypes)


HALF_FLOATS = Family("float16", "bfloat16")
POWERS_OF_TWO = Family("float8_e8m0fnu")
"""The scales of block formats. They have no sign, no zero and no mantissa."""
MINIFLOATS = (
    Family("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "float4_e2m1fn")
    | POWERS_OF_TWO
)
SIGNED_SUB_BYTE = Family("int4", "int2")
UNSIGNED_SUB_BYTE = Family("uint4", "uint2")

FLOATS = HALF_FLOATS | {F32, F64} | MINIFLOATS
SIGNED = SIGNED_SUB_BYTE | {I8, I16, I32, I64}
UNSIGNED = UNSIGNED_SUB_BYTE | {U8, U16, U32, U64}
INTEGERS = SIGNED | UNSIGNED
NUMBERS = FLOATS | INTEGERS
ALL = NUMBERS | {BOOL}


def is_bf16(dtype: DType) -> bool:
    return _name(dtype) == "bfloat16"


@cache
def limits(dtype: DType) -> Any:
    """NumPy's `finfo` or `iinfo`, for any type of number."""
    home = np if dtype.type.__module__ == "numpy" else import_module("ml_dtypes")
    return home.finfo(dtype) if dtype in FLOATS else home.iinfo(dtype)


@cache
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
    return int(limits(dtype).min), int(limits(dtype).max)


def bit_width(dtype: DType) -> int:
    """The bits that an element needs, which for some is less than the byte that it takes."""
    return 8 if dtype == BOOL else int(limits(dtype).bits)


@cache
def short_name(dtype: DType) -> str:
    """`f32`, `i64`, `u8`, `bf16`, `bool`."""
    return dtype.name.replace("float", "f").replace("uint", "u").replace("int", "i")
