"""The parts that normalisations are made of."""

from collections.abc import Sequence

from tilewright.ir import functions as fn
from tilewright.ir.builder import Builder
from tilewright.ir.dtypes import F32
from tilewright.ir.graph import Node

DEFAULT_EPSILON = float(F32.type(1e-5))


def scale_and_shift(b: Builder, x: Node, scale: Node, bias: Node | None) -> Node:
    """`x * scale + bias`, in the type of `scale`."""
    x = b.mul(b.cast(x, scale.dtype), b.broadcast(scale, x.shape))
    return b.add(x, b.broadcast(bias, x.shape)) if bias else x


def moments(b: Builder, x: Node, axes: Sequence[int]) -> tuple[Node, Node]:
    """The mean and the variance, which keep `axes`."""
    mean = b.mean(x, axes, keep=True)
    centred = b.sub(x, mean)
    return mean, b.mean(b.mul(centred, centred), axes, keep=True)


def lp_norm(b: Builder, x: Node, axes: Sequence[int], order: int, keep: bool = False) -> Node:
    if order == 1:
        return b.sum(b.apply(fn.ABS, x), axes, keep)
    if order == 2:
        return b.apply(fn.SQRT, b.sum(b.mul(x, x), axes, keep))
    total = b.sum(b.apply(fn.POW, b.apply(fn.ABS, x), order), axes, keep)
    return b.apply(fn.POW, total, 1 / order)
