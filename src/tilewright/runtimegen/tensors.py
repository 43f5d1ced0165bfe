"""Row-major tensors whose rank is known only at run time."""

import ctypes

from tilewright.ir.dtypes import I64
from tilewright.runtime.abi import Tensor
from tilewright.runtimegen import libc
from tilewright.runtimegen.heap import IMPOSSIBLE_BYTES
from tilewright.runtimegen.language import Code, Int, Ref, routine, variable
from tilewright.vector.ir import Value


def rank_of(b: Code, tensor: Ref[Tensor]) -> Value:
    return b.convert(tensor.rank, I64)


def assign(b: Code, to: Ref[Tensor], source: Ref[Tensor]) -> None:
    """Both then describe the same data."""
    libc.memcpy(b, to, source, ctypes.sizeof(Tensor))


def clear(b: Code, tensor: Ref[Tensor]) -> None:
    libc.memset(b, tensor, 0, ctypes.sizeof(Tensor))


@routine
def times(b: Code, x: Int, y: Int) -> Int:
    """The product of two numbers that are not negative, or `IMPOSSIBLE_BYTES` if that is less."""
    b.return_if(b.equal(y, 0), 0)
    return b.select(x > b.constant(IMPOSSIBLE_BYTES) / y, IMPOSSIBLE_BYTES, x * y)


@routine
def volume(b: Code, tensor: Ref[Tensor], first: Int, end: Int) -> Int:
    """The product of the sizes of these axes, by `times`."""
    total = variable(b, 1)
    with b.loop(first, end) as axis:
        total.value = times(b, total.value, tensor.sizes[axis])
    return b.coerce(total.value)


def count_of(b: Code, tensor: Ref[Tensor]) -> Value:
    return volume(b, tensor, 0, rank_of(b, tensor))


@routine
def copy_first(
    b: Code, to: Ref[Tensor], source: Ref[Tensor], axis: Int, length: Int, element_bytes: Int
) -> None:
    """Copies `length` positions along `axis`, the only one on which the two may differ.

    They may have the same data, if `to` is the smaller.
    """
    b.return_if(b.equal(count_of(b, source), 0))
    width = volume(b, source, axis + 1, rank_of(b, source)) * element_bytes
    with b.loop(0, volume(b, source, 0, axis)) as row:
        ends = (b.offset(x.data, row * x.sizes[axis] * width) for x in (to, source))
        libc.memmove(b, *ends, length * width)


@routine
def zero_between(
    b: Code, tensor: Ref[Tensor], axis: Int, start: Int, end: Int, element_bytes: Int
) -> None:
    """Clears these positions along `axis`."""
    b.return_if(b.equal(count_of(b, tensor), 0))
    width = volume(b, tensor, axis + 1, rank_of(b, tensor)) * element_bytes
    with b.loop(0, volume(b, tensor, 0, axis)) as row:
        first = b.offset(tensor.data, (row * tensor.sizes[axis] + start) * width)
        libc.memset(b, first, 0, (end - start) * width)
