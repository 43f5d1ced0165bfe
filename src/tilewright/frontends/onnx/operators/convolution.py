"""Convolutions. The IR's has its channels last, so each is wrapped in transposes."""

from tilewright.frontends.common.convolution import (
    as_filters,
    convolve,
    convolve_transposed,
    with_bias,
)
from tilewright.frontends.common.shapes import natural_sizes
from tilewright.frontends.common.sliding import channels_first, channels_last
from tilewright.frontends.onnx.node import OnnxNode
from tilewright.frontends.onnx.operators.sliding import geometry_of, slides
from tilewright.frontends.onnx.registry import operator
from tilewright.ir.builder import Builder
from tilewright.ir.dtypes import DType, working_type
from tilewright.ir.functions import Combiner
from tilewright.ir.graph import Node
from tilewright.ir.sizes import product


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
    indices = [b.iota(x.shape, 0), b.iota(x.shape, 1)]
    for i, axis in enumerate(axes, 2):
        tap, block = b.iota(x.shape, i), b.iota(x.shape, i + len(axes))
        indices.append(b.add(b.mul(tap, axis.dilation), b.mul(block, axis.stride)))
    canvas = b.full((*leading, *(s.before + s.size + s.after for s in axes)), 0, x.dtype)
    image = b.scatter(canvas, indices, x, Combiner.SUM)
    for i, axis in enumerate(axes, 2):
        image = b.slice(image, i, axis.before, axis.size)
    return image
