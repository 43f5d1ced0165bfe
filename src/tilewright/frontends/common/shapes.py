"""Sizes that a model computes, and the views that repeat, pad and crop."""

from collections.abc import Sequence

from tilewright.ir.builder import Builder
from tilewright.ir.dtypes import I64
from tilewright.ir.graph import Node
from tilewright.ir.sizes import Size, maximum


def natural_sizes(b: Builder, sizes: Sequence[Size]) -> list[Size]:
    """`sizes`, checked not to be negative."""
    for size in sizes:
        b.require_at_most(0, size, "a shape holds the negative size <1>")
    return [b.simplified(maximum(size, 0)) for size in sizes]


def size_from(b: Builder, scalar: Node) -> Size:
    """A computed scalar as a size: truncated, and 0 if it is negative."""
    return b.read_sizes(b.maximum(b.cast(scalar, I64), 0), signed=False)[0]


def repeat(b: Builder, x: Node, axis: int, times: Size) -> Node:
    """Each element along `axis`, `times` in a row."""
    before, size, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    spread = b.broadcast(b.unsqueeze(x, [axis + 1]), (*before, size, times, *after))
    return b.reshape(spread, (*before, size * times, *after))


def pad_or_crop(
    b: Builder, x: Node, before: Sequence[Size], after: Sequence[Size], fill: Node | float = 0
) -> Node:
    """Pads with a constant, and crops where an amount is negative."""
    padded = b.pad(x, [maximum(n, 0) for n in before], [maximum(n, 0) for n in after], fill)
    for axis, (front, size, back) in enumerate(zip(before, x.shape, after, strict=True)):
        (length,) = natural_sizes(b, [front + size + back])
        padded = b.slice(padded, axis, maximum(-front, 0), length)
    return padded
