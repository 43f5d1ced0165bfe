"""ONNX's quantised operators. Their products are taken on the integers themselves."""

from tilewright.frontends.common.quantization import convert, spread
from tilewright.frontends.common.sliding import channels_first
from tilewright.frontends.onnx.node import OnnxNode
from tilewright.frontends.onnx.operators.convolution import convolve_as
from tilewright.frontends.onnx.registry import operator
from tilewright.ir import functions as fn
from tilewright.ir.builder import Builder
from tilewright.ir.composites import Conv
from tilewright.ir.dtypes import F32, FLOATS, I32, INTEGERS, U8, DType
from tilewright.ir.functions import Combiner
from tilewright.ir.graph import Node, expect
from tilewright.ir.quantization import Dequantize, Quantize, integer_conv, integer_matmul, scaled


def zero_point(b: Builder, given: Node | None, dtype: DType) -> Node:
    zero = given or b.constant(0, dtype)
    expect(zero.dtype == dtype, f"a zero point is {zero.type}, but the values are {dtype}")
    return zero


def quantize(b: Builder, x: Node, scale: Node, zero: Node) -> Node:
    """With one scale for the whole tensor."""
    return b.emit(Quantize(), x, spread(b, b.cast(scale, x.dtype), x), spread(b, zero, x))


def dequantize(b: Builder, x: Node, scale: Node, zero: Node | None) -> Node:
    """With one scale for the whole tensor."""
    return b.emit(Dequantize(), x, spread(b, scale, x), spread(b, zero_point(b, zero, x.dtype), x))


def _parameters(b: Builder, node: OnnxNode, values: DType, precision: DType) -> list[Node]:
    axis, block = node.integer("axis", 1), node.integer("block_size", 0)
    axis = 0 if node[0].rank == 1 else axis
    given = b.cast(node[1], precision), zero_point(b, node.optional(2), values)
    return [spread(b, parameter, node[0], axis, block) for parameter in given]


def _chosen_type(node: OnnxNode, attribute: str, default: DType) -> DType:
    return node.dtype(attribute) if node.integer(attribute, 0) else default


@operator("QuantizeLinear")
def quantize_linear(b: Builder, node: OnnxNode) -> Node:
    dtype = _chosen_type(node, "output_dtype", node[2].dtype if node.optional(2) else U8)
    precision = _chosen_type(node, "precision", node[1].dtype if node[1].dtype in FLOATS else F32)
    x, (scale, zero) = b.cast(node[0], precision), _parameters(b, node, dtype, precision)
    if dtype in INTEGERS:
        return b.emit(Quantize(), x, scale, zero)
    # Subtracting 0 keeps the sign of -0, where adding would not.
    shifted = b.sub(b.div(x, scale), b.sub(0, b.cast(zero, precision)))
    return convert(b, shifted, dtype, node.flag("saturate", True))


@operator("DequantizeLinear")
def dequantize_linear(b: Builder, node: OnnxNode) -> Node:
    dtype = _chosen_type(node, "output_dtype", node[1].dtype)
    return b.emit(Dequantize(), node[0], *_parameters(b, node, node[0].dtype, dtype))


def quantize_dynamically(b: Builder, x: Node) -> list[Node]:
    """The u8 values, scale and zero point whose range just holds `x` and 0."""
    low = b.minimum(b.reduce(Combiner.MINIMUM, x, range(x.rank)), 0)
    high = b.maximum(b.reduce(Combiner.MAXIMUM, x, range(x.rank)), 0)
    scale = b.select(b.apply(fn.EQ, low, high), 1, b.div(b.sub(high, low), 255))
    zero = b.cast(b.apply(fn.ROUND, b.div(b.apply(fn.NEG, low), scale)), U8)
    return [quantize(b, x, scale, zero), scale, zero]


@operator("DynamicQuantizeLinear")
def dynamic_quantize_linear(b: Builder, node: OnnxNode) -> list[Node]:
    return quantize_dynamically(b, node[0])


def _for_operand(b: Builder, parameter: Node, x: Node, axis: int) -> Node:
    """A parameter of a matmul's operand, which varies along `axis` and the batch at most."""
    if parameter.rank < 2 or parameter.type.count == 1:
        return spread(b, parameter, x, axis)
    depth = parameter.shape[-3 - axis]
    b.require_equal(depth, 1, "a scale or a zero point varies along the inner size")
    return parameter


def multiply(
    b: Builder, x: Node, x_zero: Node | None, w: Node, w_zero: Node | None, *scales: Node
) -> Node:
    """NumPy's `matmul` of quantised operands: in i32, or in f32 if given the scales of both."""
    expect(x.rank > 0 and w.rank > 0, "a scalar cannot be multiplied as a matrix")
    vectors = [axis for axis, operand in ((-2, x), (-1, w)) if operand.rank == 1]
    x = b.unsqueeze(x, [0]) if x.rank == 1 else x
    w = b.unsqueeze(w, [1]) if w.rank == 1 else w
    x_zero = _for_operand(b, zero_point(b, x_zero, x.dtype), x, -2)
    w_zero = _for_operand(b, zero_point(b, w_zero, w.dtype), w, -1)
    if x.dtype in FLOATS or w.dtype in FLOATS:
        x, x_zero, w, w_zero = (b.cast(y, F32) for y in (x, x_zero, w, w_zero))
        y = b.matmul(b.sub(x, x_zero), b.sub(w, w_zero))
    else:
        y = integer_matmul(b, x, x_zero, w, w_zero)
    if scales:
        y = scaled(b, y, _for_operand(b, scales[0], x, -2), _for_operand(b, scales[1], w, -1))
    return b.squeeze(y, vectors)


@operator("MatMulInteger")
def matmul_integer(b: Builder, node: OnnxNode) -> Node:
    return multiply(b, node[0], node.optional(2), node[1], node.optional(3))


@operator("QLinearMatMul")
def qlinear_matmul(b: Builder, node: OnnxNode) -> Node:
    y = multiply(b, node[0], node[2], node[3], node[5], node[1], node[4])
    if node[7].dtype in FLOATS:
        return convert(b, b.div(y, b.cast(node[6], F32)), node[7].dtype, True)
    return quantize(b, y, node[6], node[7])


def _convolve_integers(
    b: Builder, node: OnnxNode, x: Node, x_zero: Node | None, w: Node, w_zero: Node | None
) -> Node:
    """The result has its channels last."""
    plain = convolve_as(b, node, x, w, I32)
    assert isinstance(plain.op, Conv)
    x, w = plain.operands
    x_zero = spread(b, zero_point(b, x_zero, x.dtype), x)
    w_zero = spread(b, zero_point(b, w_zero, w.dtype), w, -1)
    return integer_conv(b, plain.op, x, x_zero, w, w_zero)


@operator("ConvInteger")
def conv_integer(b: Builder, node: OnnxNode) -> Node:
    y = _convolve_integers(b, node, node[0], node.optional(2), node[1], node.optional(3))
    return channels_first(b, y)


@operator("QLinearConv")
def qlinear_conv(b: Builder, node: OnnxNode) -> Node:
    y = _convolve_integers(b, node, node[0], node[2], node[3], node[5])
    if bias := node.optional(8):
        y = b.add(y, b.conform(bias, y.shape[-1:]))
    y = scaled(b, y, spread(b, node[1], y), spread(b, node[4], y, -1))
    return channels_first(b, quantize(b, y, node[6], node[7]))
