"""What every system's C library has, and LLVM's bit counts."""

import ctypes
from typing import Any, TypeVar

from tilewright.runtimegen.language import CFunction, Code, Flag, Int, Int32, Pointer, Ref, local
from tilewright.vector.ir import Value

T = TypeVar("T", bound=ctypes.Structure)

calloc = CFunction("calloc", Pointer, Int, Int)
free = CFunction("free", None, Pointer)
memcpy = CFunction("memcpy", Pointer, Pointer, Pointer, Int)
memmove = CFunction("memmove", Pointer, Pointer, Pointer, Int)
memset = CFunction("memset", Pointer, Pointer, Int32, Int)
snprintf = CFunction("snprintf", Int32, Pointer, Int, Pointer, ...)

count_ones = CFunction("llvm.ctpop.i64", Int, Int)
_leading_zeros = CFunction("llvm.ctlz.i64", Int, Int, Flag)
_trailing_zeros = CFunction("llvm.cttz.i64", Int, Int, Flag)


def highest_one(b: Code, word: Value) -> Value:
    """The bit's number. The word is not 0."""
    return 63 - _leading_zeros(b, word, True)


def lowest_one(b: Code, word: Value) -> Value:
    """The bit's number. The word is not 0."""
    return _trailing_zeros(b, word, True)


def new(b: Code, record: type[T], count: int = 1) -> Ref[T]:
    """Zeros, to give to `free`. Null if there is no memory."""
    return Ref(b, record, calloc(b, count, ctypes.sizeof(record)))


def zeroed_local(b: Code, record: type[Any]) -> Ref[Any]:
    place = local(b, record)
    memset(b, place, 0, ctypes.sizeof(record))
    return place
