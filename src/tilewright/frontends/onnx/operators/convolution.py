"""Convolutions. The IR's has its channels last, so each is wrapped in transposes."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from math import gcd

import numpy as np

from tilewright.errors import UnsupportedError
from tilewright.frontends.onnx.node import OnnxNode
from tilewright.frontends.onnx.operators.shapes import natural_sizes
from tilewright.frontends.onnx.operators.slicing import pad_or_crop
from tilewright.frontends.onnx.operators.sliding import (
    Slide,
    auto_pad,
    channels_first,
    channels_last,
    padding_before,
    slides,
)
from tilewright.frontends.onnx.registry import operator
from tilewright.ir import composites
from tilewright.ir.builder import Builder
from tilewright.ir.dtypes import I64, Array, DType, working_type
from tilewright.ir.functions import Combiner
from tilewright.ir.graph import Node, expect
from tilewright.ir.sizes import Size, maximum, product


def _emit_conv(
    b: Builder, x: Node, w: Node, axes: Sequence[Slide], groups: int, dtype: DType
) -> Node:
    """Takes and gives the IR's layouts."""
    expect(groups > 0, f"it has {groups} groups")
    channels = w.shape[-2] * groups
    b.require_equal(x.shape[-1], channels, "the input has <0> channels, and the weights take <1>")
    fields = zip(*((s.stride, s.dilation, s.before, s.after) for s in axes), strict=True)
    strides, dilations, before, after = fields
    op = composites.Conv(strides, dilations, before, after, groups, dtype)
    return b.emit(op, b.conform(x, (*x.shape[:-1], channels)), w)


def convolve(b: Builder, node: OnnxNode, x: Node, w: Node, dtype: DType) -> Node:
    """Convolves operands in ONNX's layouts as `node` says. The result has its channels last."""
    axes = slides(node, x.shape[2:], w.shape[2:])
    filters = b.transpose(w, [*range(2, w.rank), 1, 0])
    return _emit_conv(b, channels_last(b, x), filters, axes, node.integer("group", 1), dtype)


def with_bias(b: Builder, y: Node, bias: Node | None, dtype: DType) -> Node:
    """Finishes a result that has its channels last."""
    if bias:
        y = b.add(y, b.cast(b.conform(bias, y.shape[-1:]), y.dtype))
    return channels_first(b, b.cast(y, dtype))


@operator("Conv")
def conv(b: Builder, node: OnnxNode) -> Node:
    x = node[0]
    y = convolve(b, node, x, node[1], working_type(x.dtype))
    return with_bias(b, y, node.optional(2), x.dtype)


@dataclass(frozen=True)
class _Phases:
    """Neighbouring positions within a stride of the output that read the same inputs.

    Together they are one ordinary convolution with stride 1, so no zero is ever inserted.
    """

    taps: Array
    """`[window, phase]`: the position in the transposed convolution's own window."""
    slide: Slide
    length: Size
    """How many strides the whole output has."""


def _phases(axis: Slide) -> list[_Phases]:
    """Input `i` and tap `k` meet at output `i*stride + k*dilation`."""
    if not isinstance(axis.window, int):
        raise UnsupportedError("the size of its window must be fixed")
    stride, dilation = axis.stride, axis.dilation
    reach = [k * dilation for k in reversed(range(axis.window))]
    by_phase = [[n for n in reach if n % stride == phase] for phase in range(stride)]
    result = []
    for lags, run in groupby(by_phase, lambda offsets: [n // stride for n in offsets]):
        taps = np.array(list(run), I64).T // dilation
        before, after = max(lags, default=0), reach[0] // stride - min(lags, default=0)
        step = dilation // gcd(stride, dilation)
        slide = Slide(axis.size, len(lags), 1, step, before, after)
        result.append(_Phases(taps, slide, axis.size + reach[0] // stride))
    return result


def _convolve_phases(b: Builder, x: Node, w: Node, chosen: Sequence[_Phases]) -> Node:
    """Gives `[n, strides, phases, …, channels]`. `w` is `[groups, inputs, outputs, *window]`."""
    rank, (groups, inputs, outputs), dtype = len(chosen), w.shape[:3], working_type(x.dtype)
    assert isinstance(groups, int)
    widths = [phases.taps.shape[1] for phases in chosen]
    axes = [phases.slide for phases in chosen]
    if any(axis.window == 0 for axis in axes):
        spans = [n for phases in chosen for n in (phases.length, phases.taps.shape[1])]
        return b.full((x.shape[0], *spans, groups * outputs), 0, dtype)
    for i, phases in enumerate(chosen):
        w = b.take(w, b.constant(phases.taps), 3 + 2 * i)
    w = b.transpose(w, [*range(3, w.rank, 2), 1, 0, *range(4, w.rank, 2), 2])
    w = b.reshape(w, (*w.shape[:rank], inputs, groups * product(widths) * outputs))
    y = _emit_conv(b, x, w, axes, groups, dtype)
    y = b.reshape(y, (*y.shape[:-1], groups, *widths, outputs))
    paired = [axis for i in range(rank) for axis in (1 + i, 2 + rank + i)]
    y = b.transpose(y, [0, *paired, 1 + rank, -1])
    return b.reshape(y, (*y.shape[:-2], groups * outputs))


def _transposed_ends(node: OnnxNode, axes: Sequence[Slide]) -> list[tuple[Size, Size]]:
    """Where the result starts within all that the inputs reach, and its length, for each axis."""
    extras = node.integers("output_padding", [0] * len(axes))
    given = node.integers("output_shape", [])[-len(axes) :]
    ends = []
    for i, axis in enumerate(axes):
        whole = (axis.size - 1) * axis.stride + axis.extent + extras[i]
        if given or auto_pad(node).startswith("SAME"):
            length = given[i] if given else axis.size * axis.stride
            ends.append((padding_before(node, maximum(whole - length, 0)), length))
        else:
            ends.append((axis.before, whole - axis.before - axis.after))
    return ends


@operator("ConvTranspose")
def conv_transpose(b: Builder, node: OnnxNode) -> Node:
    x, w, groups = channels_last(b, node[0]), node[1], node.integer("group", 1)
    axes = slides(node, x.shape[1:-1], w.shape[2:])
    w = b.reshape(w, (groups, w.shape[0] // groups, *w.shape[1:]))

    def interleaved(*chosen: _Phases) -> Node:
        if len(chosen) == len(axes):
            return _convolve_phases(b, x, w, chosen)
        parts = [interleaved(*chosen, phases) for phases in _phases(axes[len(chosen)])]
        return b.concat(parts, 2 + 2 * len(chosen))

    y = interleaved()
    space = [y.shape[i] * y.shape[i + 1] for i in range(1, y.rank - 1, 2)]
    y = b.reshape(y, (y.shape[0], *space, y.shape[-1]))
    ends = _transposed_ends(node, axes)
    before = [-start for start, _ in ends]
    after = [start + length - size for (start, length), size in zip(ends, space, strict=True)]
    y = pad_or_crop(b, y, (0, *before, 0), (0, *after, 0))
    return with_bias(b, y, node.optional(2), x.dtype)


@operator("Col2Im")
def columns_to_image(b: Builder, node: OnnxNode) -> Node:
    x = node[0]
    space, window = (tuple(natural_sizes(b, node.sizes(i))) for i in (1, 2))
    axes = slides(node, space, window)
    leading = (x.shape[0], x.shape[1] // product(window))
    x = b.conform(x, (*x.shape[:2], product(axis.count() for axis in axes)))
    x = b.reshape(x, (*leading, *window, *(axis.count() for axis in axes)))
    indices = [b.iota(x.shape, 0), b.iota(x.shape, 1)]
    for i, axis in enumerate(axes, 2):
        tap, block = b.iota(x.shape, i), b.iota(x.shape, i + len(axes))
        indices.append(b.add(b.mul(tap, axis.dilation), b.mul(block, axis.stride)))
    canvas = b.full((*leading, *(s.before + s.size + s.after for s in axes)), 0, x.dtype)
    image = b.scatter(canvas, indices, x, Combiner.SUM)
    for i, axis in enumerate(axes, 2):
        image = b.slice(image, i, axis.before, axis.size)
    return image
