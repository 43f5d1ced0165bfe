"""Operators that cut, join and pad along axes."""

from itertools import accumulate

from tilewright.frontends.common.shapes import natural_sizes, pad_or_crop
from tilewright.frontends.onnx.node import OnnxNode
from tilewright.frontends.onnx.registry import operator
from tilewright.ir import functions as fn
from tilewright.ir import ops
from tilewright.ir.builder import Builder, normal_axis, run_time_symbol
from tilewright.ir.graph import Node, expect
from tilewright.ir.sizes import (
    MAX_SIZE,
    Expr,
    Maximum,
    Size,
    ceil_div,
    is_static,
    known_le,
    maximum,
    minimum,
    stage,
    terms,
)


@operator("Concat")
def concat(b: Builder, node: OnnxNode) -> Node:
    # Exporters start a cache from an empty tensor whose other sizes are arbitrary.
    parts = [x for x in node.operands if x.shape[normal_axis(node.integer("axis"), x.rank)] != 0]
    return b.concat(parts or node.operands, node.integer("axis"))


@operator("Split")
def split(b: Builder, node: OnnxNode) -> list[Node]:
    x, axis, count = node[0], node.axis(0), len(node.outputs)
    total = x.shape[axis]
    if node.optional(1) or "split" in node.attributes:
        lengths = node.sizes(1, "split")
    elif "num_outputs" in node.attributes:
        longest = ceil_div(total, count)
        lengths = [longest] * (count - 1) + [total - longest * (count - 1)]
    else:
        lengths = [total // count] * count
    expect(len(lengths) == count, f"{len(lengths)} lengths are given for {count} outputs")
    b.require_equal(sum(lengths), total, "the parts add up to <0>, and the axis has <1>")
    lengths = natural_sizes(b, lengths)
    starts = accumulate(lengths, initial=0)
    return [b.slice(x, axis, start, n) for start, n in zip(starts, lengths, strict=False)]


def _position(index: Size, size: Size) -> Size:
    """`index` counted from the front. It may lie beyond either end."""
    if isinstance(index, int) and isinstance(size, Expr) and abs(index) >= MAX_SIZE:
        return size if index > 0 else -1  # How exporters write "to the end".
    if known_le(0, index):
        return index
    if known_le(index, -1):
        return index + size
    near = maximum(minimum(index, size), -size - 1)
    return near - size * maximum(minimum(near, 0), -1)


def _slice_axis(b: Builder, x: Node, axis: int, start: Size, end: Size, step: Size) -> Node:
    size = x.shape[axis]
    start, end = maximum(_position(start, size), 0), _position(end, size)
    step = maximum(minimum(step, MAX_SIZE), -MAX_SIZE)
    stride = maximum(step, -step)
    b.require_at_most(1, stride, "a step is 0")
    forward = maximum(minimum(step, 1), 0)
    # A span is the least distance between its limits, which cancels more than clamping them does.
    starts = start.parts if isinstance(start, Maximum) else [start]
    ahead = minimum(*(limit - first for limit in (end, size) for first in starts))
    behind = minimum(start - end, start + 1, size - 1 - end, size)
    span = forward * maximum(ahead, 0) + (1 - forward) * maximum(behind, 0)
    first = forward * start + (1 - forward) * minimum(start, size - 1)
    count = ceil_div(maximum(span, 0), maximum(stride, 1))
    return b.slice(x, axis, b.simplified(first), b.simplified(count), step)


@operator("Slice")
def slice_(b: Builder, node: OnnxNode) -> Node:
    x, starts, ends = node[0], node.sizes(1, "starts"), node.sizes(2, "ends")
    axes = node.known_ints(3, "axes") or range(len(starts))
    steps = node.sizes(4) if node.optional(4) else [1] * len(starts)
    expect(len(starts) == len(ends) == len(axes) == len(steps), "its lists differ in length")
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        x = _slice_axis(b, x, normal_axis(axis, x.rank), start, end, step)
    return x


def reflected(b: Builder, position: Node, size: Size, repeat_edge: bool = False) -> Node:
    """The element at `position`, on an axis that is mirrored at both ends over and over."""
    period = 2 * size if repeat_edge else maximum(2 * size - 2, 1)
    distance = b.maximum(position, b.sub(-int(repeat_edge), position))
    phase = b.apply(fn.REM, distance, period)
    return b.minimum(phase, b.sub(period - int(repeat_edge), phase))


def _abbreviated(b: Builder, size: Size) -> Size:
    """A new symbol for a sum of run-time sizes, as products of such sums get very long.

    The caller vouches that the size is not negative.
    """
    if not stage(size) or len(terms(size)) == 1:
        return size
    symbol = run_time_symbol()
    b.emit(ops.BindSize(symbol), b.sizes(size))
    return symbol


def _extend(b: Builder, x: Node, before: list[Size], after: list[Size], mode: str) -> Node:
    """Pads with its own elements, once negative amounts have cropped it."""
    x = pad_or_crop(b, x, [minimum(n, 0) for n in before], [minimum(n, 0) for n in after])
    before, after = ([maximum(n, 0) for n in side] for side in (before, after))
    if set(before + after) <= {0}:
        return x

    def sources(size: Size, first: Size, count: Size) -> Node:
        """Where the elements of a run come from, along an axis of that size."""
        if (first, count) == (0, size):
            return b.iota([size], 0)
        position = b.add(b.iota([_abbreviated(b, count)], 0), first)
        if mode == "edge":
            return b.clamp(position, 0, size - 1)
        if mode == "wrap":
            return b.apply(fn.REM, position, size)  # A negative index counts from the end.
        return reflected(b, position, size)

    def taken(*runs: Node) -> Node:
        shape = [run.shape[0] for run in runs]
        return b.gather(x, [b.broadcast(run, shape, [axis]) for axis, run in enumerate(runs)])

    whole = [sources(n, -i, i + n + j) for i, n, j in zip(before, x.shape, after, strict=True)]
    axis = x.rank - 1
    if before[axis] == after[axis] == 0 and known_le(x.shape[axis], 4):  # The colours of a pixel.
        axis -= 1
    length, left, right = x.shape[axis], before[axis], after[axis]
    if not is_static([left, right]):
        return taken(*whole)
    # The middle of a row is then a plain copy, and only its ends are gathered.
    runs = [(-left, left)] * (left != 0) + [(0, length)] + [(length, right)] * (right != 0)
    parts = [taken(*whole[:axis], sources(length, *run), *whole[axis + 1 :]) for run in runs]
    return b.concat(parts, axis)


@operator("Pad")
def pad(b: Builder, node: OnnxNode) -> Node:
    x, amounts = node[0], node.sizes(1, "pads")
    axes = node.known_ints(3) or range(x.rank)
    expect(len(amounts) == 2 * len(axes), f"{len(axes)} axes cannot take {len(amounts)} pads")
    before: list[Size] = [0] * x.rank
    after = before.copy()
    for i, axis in enumerate(normal_axis(axis, x.rank) for axis in axes):
        before[axis], after[axis] = amounts[i], amounts[len(axes) + i]
    mode = node.choice("mode", ["constant", "reflect", "edge", "wrap"])
    if mode == "constant":
        fill = node.optional(2)
        given = b.reshape(fill, ()) if fill and fill.type.count != 0 else node.real("value", 0)
        return pad_or_crop(b, x, before, after, given)
    return _extend(b, x, before, after, mode)


@operator("Trilu")
def trilu(b: Builder, node: OnnxNode) -> Node:
    x = node[0]
    offset = b.reshape(node[1], ()) if node.optional(1) else 0
    diagonal = b.sub(b.iota(x.shape[-2:], 1), b.iota(x.shape[-2:], 0))
    low, high = (offset, diagonal) if node.flag("upper", True) else (diagonal, offset)
    return b.select(b.apply(fn.LE, low, high), x, 0)
