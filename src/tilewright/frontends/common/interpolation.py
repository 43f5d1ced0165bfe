"""The filters that resizing and sampling share. Each weighs an element by its distance."""

from tilewright.ir import functions as fn
from tilewright.ir.builder import Builder
from tilewright.ir.dtypes import FLOATS, DType
from tilewright.ir.graph import Node

RADIUS = {"linear": 1, "cubic": 2}
"""How far each filter reaches."""

DEFAULT_SHARPNESS = -0.75


def filter_weight(b: Builder, mode: str, offset: Node, a: float = DEFAULT_SHARPNESS) -> Node:
    """The triangle, or Keys's cubic with the parameter `a`."""
    t = b.minimum(b.apply(fn.ABS, offset), RADIUS[mode])
    if mode == "linear":
        return b.sub(1, t)
    near = b.mul(b.sub(b.mul(b.sub(b.mul(t, a + 2), 1), t), 1), b.sub(t, 1))
    far = b.mul(b.mul(b.sub(t, 1), a), b.mul(b.sub(t, 2), b.sub(t, 2)))
    return b.select(b.apply(fn.LT, t, 1), near, far)


def weighted(b: Builder, values: Node, weights: Node) -> Node:
    """An element without weight does not count, even if it is infinite or NaN."""
    return b.select(b.apply(fn.EQ, weights, 0), 0, b.mul(b.cast(values, weights.dtype), weights))


def narrowed(b: Builder, x: Node, dtype: DType) -> Node:
    """An interpolated value as `dtype`, which for an integer is the nearest."""
    return b.cast(x if dtype in FLOATS or x.dtype == dtype else b.apply(fn.ROUND, x), dtype)
