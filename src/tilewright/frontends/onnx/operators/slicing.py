"""Operators that cut, join and pad along axes."""

from collections.abc import Sequence

from tilewright.frontends.onnx.node import OnnxNode
from tilewright.frontends.onnx.operators.shapes import natural_sizes
from tilewright.frontends.onnx.registry import operator
from tilewright.ir import functions as fn
from tilewright.ir.builder import Builder, normal_axis
from tilewright.ir.graph import Node, expect
from tilewright.ir.sizes import MAX_SIZE, Expr, Size, ceil_div, known_le, maximum, minimum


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
    return [b.slice(x, axis, sum(lengths[:i]), length) for i, length in enumerate(lengths)]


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


def _slice_axis(b: Builder, x: Node, axis: int, start: Size, end: Size, step: int) -> Node:
    expect(step != 0, "a step is 0")
    size = x.shape[axis]
    start, end = _position(start, size), _position(end, size)
    # The span is the least of all distances between limits, which cancels more than clamping does.
    if step > 0:
        first = maximum(start, 0)
        span = minimum(end - start, end, size - start, size)
    else:
        start = maximum(start, 0)
        first = minimum(start, size - 1)
        span = minimum(start - end, start + 1, size - 1 - end, size)
    step = max(min(step, MAX_SIZE), -MAX_SIZE)
    return b.slice(x, axis, first, ceil_div(maximum(span, 0), abs(step)), step)


@operator("Slice")
def slice_(b: Builder, node: OnnxNode) -> Node:
    x, starts, ends = node[0], node.sizes(1, "starts"), node.sizes(2, "ends")
    axes = node.known_ints(3, "axes") or range(len(starts))
    steps = node.known_ints(4) or [1] * len(starts)
    expect(len(starts) == len(ends) == len(axes) == len(steps), "its lists differ in length")
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        x = _slice_axis(b, x, normal_axis(axis, x.rank), start, end, step)
    return x


def pad_or_crop(
    b: Builder, x: Node, before: Sequence[Size], after: Sequence[Size], fill: Node | float = 0
) -> Node:
    """Pads with a constant, and crops where an amount is negative."""
    padded = b.pad(x, [maximum(n, 0) for n in before], [maximum(n, 0) for n in after], fill)
    for axis, (front, size, back) in enumerate(zip(before, x.shape, after, strict=True)):
        (length,) = natural_sizes(b, [front + size + back])
        padded = b.slice(padded, axis, maximum(-front, 0), length)
    return padded


def _extend(b: Builder, x: Node, axis: int, before: Size, after: Size, mode: str) -> Node:
    """Pads one axis with its own elements, once negative amounts have cropped it."""
    (size,) = natural_sizes(b, [x.shape[axis] + minimum(before, 0) + minimum(after, 0)])
    x = b.slice(x, axis, maximum(-before, 0), size)
    before, after = maximum(before, 0), maximum(after, 0)
    if before == after == 0:
        return x
    position = b.sub(b.iota([before + size + after], 0), before)
    if mode == "edge":
        position = b.clamp(position, 0, size - 1)
    elif mode == "wrap":
        position = b.apply(fn.REM, position, size)  # A negative index counts from the end.
    else:
        phase = b.apply(fn.REM, b.apply(fn.ABS, position), maximum(2 * size - 2, 1))
        position = b.minimum(phase, b.sub(2 * size - 2, phase))
    return b.take(x, position, axis)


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
    for axis in range(x.rank):
        x = _extend(b, x, axis, before[axis], after[axis], mode)
    return x


@operator("Trilu")
def trilu(b: Builder, node: OnnxNode) -> Node:
    x = node[0]
    offset = b.reshape(node[1], ()) if node.optional(1) else 0
    diagonal = b.sub(b.iota(x.shape[-2:], 1), b.iota(x.shape[-2:], 0))
    low, high = (offset, diagonal) if node.flag("upper", True) else (diagonal, offset)
    return b.select(b.apply(fn.LE, low, high), x, 0)
