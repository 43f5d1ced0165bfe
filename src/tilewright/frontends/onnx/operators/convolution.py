"""Convolutions. The IR's has its channels last, so each is wrapped in transposes."""

from functools import reduce

from tilewright.frontends.common.convolution import (
    as_filters,
    convolve,
    convolve_transposed,
    with_bias,
)
from tilewright.frontends.common.shapes import natural_sizes, pad_or_crop
from tilewright.frontends.common.sliding import Slide, channels_first, channels_last
from tilewright.frontends.onnx.node import OnnxNode
from tilewright.frontends.onnx.operators.sliding import geometry_of, slides
from tilewright.frontends.onnx.registry import operator
from tilewright.ir.builder import Builder
from tilewright.ir.dtypes import DType, working_type
from tilewright.ir.functions import Combiner
from tilewright.ir.graph import Node
from tilewright.ir.sizes import Size, product

_MOST_LAYERS = 8
"""Windows that overlap more deeply are scattered, and not added up as shifted slices."""


def convolve_as(b: Builder, node: OnnxNode, x: Node, w: Node, dtype: DType) -> Node:
    """Convolves operands in ONNX's layouts as `node` says. The result has its channels last."""
    axes, groups = slides(node, x.shape[2:], w.shape[2:]), node.integer("group", 1)
    return convolve(b, channels_last(b, x), as_filters(b, w), axes, groups, dtype)


@operator("Conv")
def conv(b: Builder, node: OnnxNode) -> Node:
    x = node[0]
    y = convolve_as(b, node, x, node[1], working_type(x.dtype))
    return channels_first(b, with_bias(b, y, node.optional(2), x.dtype))


@operator("ConvTranspose")
def conv_transpose(b: Builder, node: OnnxNode) -> Node:
    x, groups, rank = channels_last(b, node[0]), node.integer("group", 1), node[0].rank - 2
    extras = node.integers("output_padding", [0] * rank)
    lengths = node.integers("output_shape", [])[-rank:]
    y = convolve_transposed(b, x, node[1], geometry_of(node, rank), groups, extras, lengths)
    return channels_first(b, with_bias(b, y, node.optional(2), x.dtype))


@operator("Col2Im")
def columns_to_image(b: Builder, node: OnnxNode) -> Node:
    x = node[0]
    space, window = (tuple(natural_sizes(b, node.sizes(i))) for i in (1, 2))
    axes = slides(node, space, window)
    leading = (x.shape[0], x.shape[1] // product(window))
    x = b.conform(x, (*x.shape[:2], product(axis.count() for axis in axes)))
    x = b.reshape(x, (*leading, *window, *(axis.count() for axis in axes)))
    x = b.transpose(x, [0, 1, *(i + j for i in range(2, 2 + len(axes)) for j in (0, len(axes)))])
    for i, slide in reversed(list(enumerate(axes))):
        x = _overlap_add(b, x, 2 + 2 * i, slide)
    return x


def _overlap_add(b: Builder, x: Node, axis: int, slide: Slide) -> Node:
    """Joins an axis of taps and the next, of windows, into the image's."""
    before, (taps, count), after = x.shape[:axis], x.shape[axis : axis + 2], x.shape[axis + 2 :]
    stride, run = slide.stride, slide.stride if slide.dilation == 1 else 1
    if not isinstance(taps, int) or taps > _MOST_LAYERS * run:
        indices = [b.iota(x.shape, i) for i in range(x.rank)]
        tap, window = indices[axis : axis + 2]
        indices[axis : axis + 2] = [b.add(b.mul(tap, slide.dilation), b.mul(window, stride))]
        canvas = b.full((*before, slide.before + slide.size + slide.after, *after), 0, x.dtype)
        return b.slice(b.scatter(canvas, indices, x, Combiner.SUM), axis, slide.before, slide.size)

    def layer(first: int) -> Node:
        """Neighbouring taps within one stride, which no two windows put in one place."""
        part = b.slice(x, axis, first, min(taps - first, run))
        shift, phase = divmod(first * slide.dilation, stride)
        return b.pad(
            part, along(phase, shift), along(stride - phase - part.shape[axis], reach - shift)
        )

    def along(*amounts: Size) -> list[Size]:
        return [*[0] * len(before), *amounts, *[0] * len(after)]

    reach = (taps - 1) * slide.dilation // stride
    total = b.move_axis(reduce(b.add, map(layer, range(0, taps, run))), axis, axis + 1)
    length = (count + reach) * stride
    joined = b.reshape(total, (*before, length, *after))
    return pad_or_crop(b, joined, along(-slide.before), along(slide.before + slide.size - length))
