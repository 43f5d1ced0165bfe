"""Leaves the channels first for a pool or a depthwise convolution that stands alone.

Their kernel has a pixel's channels in a vector. That does not repay two transposes, and with one
channel it fills one lane. As arithmetic on shifted slices, a vector holds part of a line.
"""

import itertools
from collections.abc import Iterator, Sequence
from functools import partial, reduce

from tilewright.ir import ops
from tilewright.ir.builder import Builder
from tilewright.ir.composites import Conv
from tilewright.ir.convolution import is_pool
from tilewright.ir.dtypes import F32, Scalar
from tilewright.ir.folding import scalar_of
from tilewright.ir.graph import Node
from tilewright.ir.sizes import Shape, Size, estimate, ints, is_static, known_le, maximum, product
from tilewright.rewrite.driver import RuleSet
from tilewright.targets.target import WIDEST_SPAN

SHORTEST_LINE = 16

MOST_TAPS = 9
"""In a larger window, the loads that the kernel shares between pixels outweigh the transposes."""

rules = RuleSet()


def _is_wanted_channels_first(node: Node) -> bool:
    while len(node.users) == 1:
        (node,) = node.users
        if not isinstance(node.op, ops.Pointwise):
            return node.op == ops.Transpose((0, node.rank - 1, *range(1, node.rank - 1)))
    return False


def _without_border(x: Node, fill: Scalar) -> tuple[Node, Shape, Shape]:
    """What an image surrounds with `fill`, and the amounts before and after each axis of space."""
    if isinstance(x.op, ops.Pad) and scalar_of(x.operands[1]) == fill:
        inner = x.operands[0]
        if (inner.shape[0], inner.shape[-1]) == (x.shape[0], x.shape[-1]):
            return inner, x.op.before[1:-1], x.op.after[1:-1]
    return x, (0,) * (x.rank - 2), (0,) * (x.rank - 2)


def _suits_planes(node: Node, image: Node, windows: ops.Windows, taps: Size) -> bool:
    if node.dtype != F32 or image.dtype != F32 or windows.strides[-1] >= WIDEST_SPAN:
        return False
    is_small = is_static(windows.window) and known_le(1, taps) and known_le(taps, MOST_TAPS)
    if not is_small or estimate(windows.counts[-1]) < SHORTEST_LINE:
        return False
    if image.shape[-1] == 1:
        return True
    image = image.operands[0] if isinstance(image.op, ops.Pad) else image
    is_turned = image.op == ops.Transpose((0, *range(2, image.rank), 1)) and len(image.users) == 1
    return is_turned and _is_wanted_channels_first(node)


def _taps(b: Builder, x: Node, op: ops.Windows, axes: Sequence[int]) -> Iterator[Node]:
    """What each place of a window along these axes of space passes over in `[n, c, *space]`."""
    for place in itertools.product(*map(range, ints([op.window[i] for i in axes]))):
        starts, steps, shape = [0] * x.rank, [1] * x.rank, list(x.shape)
        for i, tap in zip(axes, place, strict=True):
            starts[2 + i], steps[2 + i] = tap * op.dilations[i], op.strides[i]
            shape[2 + i] = op.counts[i]
        yield b.emit(ops.Slice(tuple(starts), tuple(steps), tuple(shape)), x)


@rules.add
def pool_planes(b: Builder, node: Node, op: ops.Reduce) -> Node | None:
    """`pool(transpose(x))` → `transpose(max(x[:-1], x[1:]))`, one axis at a time"""
    view = node.operands[0]
    if not is_pool(node) or not isinstance(windows := view.op, ops.Windows):
        return None
    (image,) = view.operands
    if not _suits_planes(node, image, windows, maximum(0, *windows.window)):
        return None
    x, *borders = _without_border(image, neutral := op.combiner.identity(node.dtype))
    x = b.move_axis(x, -1, 1)
    for axis in range(len(windows.window)):
        before, after = ([side[axis] * (i == 2 + axis) for i in range(x.rank)] for side in borders)
        x = b.pad(x, before, after, neutral)
        x = reduce(partial(b.apply, op.combiner.value), _taps(b, x, windows, [axis]))
    return b.move_axis(x, 1, -1)


@rules.add
def convolve_planes(b: Builder, node: Node, op: Conv) -> Node | None:
    """`depthwise(transpose(x), w)` → `transpose(x[:-1] * w[0] + x[1:] * w[1])`"""
    x, w = node.operands
    windows, taps = op.windows(x.shape, w.shape), product(w.shape[:-2])
    if w.shape[-2:] != (1, op.groups) or not _suits_planes(node, x, windows, taps):
        return None
    x = b.move_axis(b.pad(x, (0, *op.before, 0), (0, *op.after, 0)), -1, 1)
    w = b.reshape(w, (taps, op.groups))
    terms = (
        b.mul(tap, b.broadcast(b.index(w, 0, i), tap.shape, [1]))
        for i, tap in enumerate(_taps(b, x, windows, range(node.rank - 2)))
    )
    return b.move_axis(reduce(b.add, terms), 1, -1)
