"""Antialiased interpolation. PyTorch decomposes the other kinds."""

from typing import Any

from tilewright.errors import UnsupportedError
from tilewright.frontends.common.resizing import Resampling, Stretch, resize_axis
from tilewright.frontends.torch.registry import Call, lowers, typed
from tilewright.ir import functions as fn
from tilewright.ir.builder import Builder
from tilewright.ir.dtypes import F64, FLOATS
from tilewright.ir.graph import Node

_FILTERS = {"_upsample_bilinear2d_aa": "linear", "_upsample_bicubic2d_aa": "cubic"}
_PILLOW_SHARPNESS = -0.5


@lowers(*(f"{name}.default" for name in _FILTERS))
def antialiased(b: Builder, call: Call, x: Node, _: Any, aligned: bool, *scales: Any) -> Node:
    """Aligning the corners changes only the scale. An axis that keeps its size is left alone."""
    if x.dtype not in FLOATS:
        raise UnsupportedError("the antialiasing of integers is not supported")
    how = Resampling(_FILTERS[call.name], "half_pixel", "floor", True, True, _PILLOW_SHARPNESS)
    for axis, scale in zip((2, 3), scales, strict=True):
        size, length = x.shape[axis], call.shape[axis]
        if size == length:
            continue
        over, under = (b.sizes(n - aligned, F64) for n in (length, size))
        if aligned:
            over, under = b.maximum(over, 1), b.mul(under, b.minimum(over, 1))
        elif scale:
            over = b.select(b.apply(fn.EQ, over, under), 1, typed(b, scale, F64))
            under = b.constant(1, F64)
        x = resize_axis(b, x, axis, Stretch(size, length, over, under), how)
    return x
