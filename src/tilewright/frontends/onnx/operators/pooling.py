"""Pooling: a reduction over windows, with the channels last as for convolution."""

from tilewright.frontends.onnx.node import OnnxNode
from tilewright.frontends.onnx.operators.norms import lp_norm
from tilewright.frontends.onnx.operators.shapes import natural_sizes
from tilewright.frontends.onnx.operators.sliding import (
    Slide,
    auto_pad,
    channels_first,
    channels_last,
    slides,
)
from tilewright.frontends.onnx.registry import operator
from tilewright.ir import functions as fn
from tilewright.ir import ops
from tilewright.ir.builder import Builder, Operand
from tilewright.ir.dtypes import FLOATS, DType, extremes, working_type
from tilewright.ir.functions import Combiner
from tilewright.ir.graph import Node
from tilewright.ir.sizes import product


class _Pool:
    """The windows of a pooling node."""

    def __init__(self, b: Builder, node: OnnxNode) -> None:
        self.b = b
        self.slides = slides(node, node[0].shape[2:], tuple(node.integers("kernel_shape")))
        self.ceil = node.flag("ceil_mode") and not auto_pad(node).startswith("SAME")
        self.axes = range(1 + len(self.slides), 1 + 2 * len(self.slides))
        """Those of `windows` to reduce."""

    def windows(self, x: Node, fill: Operand) -> Node:
        """`[n, *space, c]` → `[n, *counts, *window, c]`"""
        along = self.slides
        before = [s.before for s in along]
        after = [s.after + self.ceil * (s.stride - 1) for s in along]
        fields = ((s.count(self.ceil), s.window, s.stride, s.dilation) for s in along)
        op = ops.Windows(1, *zip(*fields, strict=True))
        return self.b.emit(op, self.b.pad(x, (0, *before, 0), (0, *after, 0), fill))

    def coverage(self, slide: Slide, with_padding: bool, dtype: DType) -> Node:
        """How many elements each window along one axis averages.

        What overhangs the padding does not count, as in PyTorch and ONNX Runtime. Dilated windows,
        which PyTorch lacks, follow ONNX's conformance tests instead, and count it as padding.
        """
        b = self.b
        whole = with_padding and slide.dilation > 1
        if whole or (not self.ceil and (with_padding or slide.before == slide.after == 0)):
            return b.full([slide.count(self.ceil)], slide.window, dtype)
        shape = (slide.count(self.ceil), slide.window)
        position = b.add(
            b.mul(b.iota(shape, 0), slide.stride), b.mul(b.iota(shape, 1), slide.dilation)
        )
        start, end = slide.before, slide.before + slide.size
        start, end = (0, end + slide.after) if with_padding else (start, end)
        inside = b.apply(fn.AND, b.apply(fn.LE, start, position), b.apply(fn.LT, position, end))
        return b.sum(b.cast(inside, dtype), [1])


@operator("AveragePool")
def average_pool(b: Builder, node: OnnxNode) -> Node:
    pool, x = _Pool(b, node), channels_last(b, node[0])
    total = b.sum(pool.windows(b.cast(x, working_type(x.dtype)), 0), pool.axes)
    count = b.constant(1, total.dtype)
    for slide in pool.slides:
        along = pool.coverage(slide, node.flag("count_include_pad"), total.dtype)
        count = b.mul(b.unsqueeze(count, [-1]), along)
    return channels_first(b, b.cast(b.div(total, b.unsqueeze(count, [-1])), x.dtype))


@operator("LpPool")
def lp_pool(b: Builder, node: OnnxNode) -> Node:
    pool, order = _Pool(b, node), node.integer("p", 2)
    x = channels_last(b, node[0])
    y = b.in_working_type(x, lambda x: lp_norm(b, pool.windows(x, 0), pool.axes, order))
    return channels_first(b, y)


@operator("MaxPool")
def max_pool(b: Builder, node: OnnxNode) -> list[Node]:
    pool, x = _Pool(b, node), node[0]
    windows = pool.windows(channels_last(b, x), extremes(x.dtype)[0])
    peak = b.reduce(Combiner.MAXIMUM, windows, pool.axes)
    if not node.wants(1):
        return [channels_first(b, peak)]
    found = b.apply(fn.EQ, windows, b.unsqueeze(peak, pool.axes))
    if x.dtype in FLOATS:
        found = b.apply(fn.OR, found, b.apply(fn.IS_NAN, windows))
    count = x.type.count
    offsets = pool.windows(channels_last(b, b.reshape(b.iota([count], 0), x.shape)), count)
    first = b.reduce(Combiner.MINIMUM, b.select(found, offsets, count), pool.axes)
    if node.flag("storage_order"):
        mirrored = b.reshape(b.iota([count], 0), (*x.shape[:2], *x.shape[:1:-1]))
        column_major = b.transpose(mirrored, [0, 1, *reversed(range(2, x.rank))])
        first = b.take(b.reshape(column_major, [count]), first, 0)
    return [channels_first(b, peak), channels_first(b, first)]


@operator("MaxUnpool")
def max_unpool(b: Builder, node: OnnxNode) -> Node:
    x = node[0]
    axes = slides(node, x.shape[2:], tuple(node.integers("kernel_shape")))
    space = ((s.size - 1) * s.stride + s.window - s.before - s.after for s in axes)
    shape = natural_sizes(b, node.sizes(2) if node.optional(2) else [*x.shape[:2], *space])
    flat = b.scatter(b.full([product(shape)], 0, x.dtype), [b.conform(node[1], x.shape)], x)
    return b.reshape(flat, shape)


@operator("GlobalAveragePool")
def global_average_pool(b: Builder, node: OnnxNode) -> Node:
    return b.mean(node[0], range(2, node[0].rank), keep=True)


@operator("GlobalMaxPool")
def global_max_pool(b: Builder, node: OnnxNode) -> Node:
    return b.reduce(Combiner.MAXIMUM, node[0], range(2, node[0].rank), keep=True)


@operator("GlobalLpPool")
def global_lp_pool(b: Builder, node: OnnxNode) -> Node:
    axes, order = range(2, node[0].rank), node.integer("p", 2)
    return b.in_working_type(node[0], lambda x: lp_norm(b, x, axes, order, keep=True))
