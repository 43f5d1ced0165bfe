"""Saturating casts, and the layouts of scales and zero points."""

import ml_dtypes

from tilewright.ir.builder import Builder, normal_axis
from tilewright.ir.dtypes import FLOATS, MINIFLOATS, DType, working_type
from tilewright.ir.graph import Node, expect
from tilewright.ir.sizes import ceil_div


def convert(b: Builder, x: Node, dtype: DType, saturate: bool = True) -> Node:
    """A cast. With `saturate`, what is too large for an 8-bit float becomes its largest."""
    if dtype in MINIFLOATS and saturate:
        largest = float(ml_dtypes.finfo(dtype).max)  # type: ignore[no-untyped-call]
        x = b.cast(x, working_type(x.dtype if x.dtype in FLOATS else dtype))
        x = b.clamp(x, -largest, largest)
    return b.cast(x, dtype)


def spread(b: Builder, parameter: Node, x: Node, axis: int | None = None, block: int = 0) -> Node:
    """A scale or a zero point with the rank of `x`.

    It is one for the whole tensor, for each position along `axis`, or for each block along it.
    """
    if parameter.type.count == 1 or axis is None:
        return b.reshape(parameter, (1,) * x.rank)
    axis = normal_axis(axis, x.rank)
    before, length, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    if not block:
        others = [i for i in range(x.rank) if i != axis]
        return b.unsqueeze(b.conform(parameter, [length]), others)
    expect(block > 0, f"its block size is {block}")
    blocks = ceil_div(length, block)
    parameter = b.unsqueeze(b.conform(parameter, (*before, blocks, *after)), [axis + 1])
    repeated = b.broadcast(parameter, (*before, blocks, block, *after))
    return b.slice(b.reshape(repeated, (*before, blocks * block, *after)), axis, 0, length)
