"""The quantised operators that ONNX Runtime's tools write."""

from dataclasses import replace

from tilewright.errors import UnsupportedError
from tilewright.frontends.common.quantization import spread, unpacked
from tilewright.frontends.common.sliding import channels_first, channels_last
from tilewright.frontends.onnx.node import OnnxNode
from tilewright.frontends.onnx.operators.microsoft import (
    add_all,
    embed_layer_norm,
    microsoft,
    refuse_options,
    standard,
)
from tilewright.frontends.onnx.operators.quantization import (
    dequantize,
    multiply,
    quantize,
    quantize_dynamically,
    zero_point,
)
from tilewright.ir import composites
from tilewright.ir import functions as fn
from tilewright.ir.builder import Builder, normal_axis
from tilewright.ir.dtypes import F32, I32, I64, U8, DType
from tilewright.ir.graph import Node, expect
from tilewright.ir.scaled import BlockMatMul
from tilewright.ir.sizes import ceil_div


@microsoft("DynamicQuantizeMatMul")
def dynamic_quantize_matmul(b: Builder, node: OnnxNode) -> Node:
    x, scale, zero = quantize_dynamically(b, node[0])
    y = multiply(b, x, zero, node[1], node.optional(3), scale, node[2])
    return add_all(b, y, node.optional(4))


@microsoft("MatMulIntegerToFloat")
def matmul_integer_to_float(b: Builder, node: OnnxNode) -> Node:
    y = multiply(b, node[0], node.optional(4), node[1], node.optional(5), node[2], node[3])
    return add_all(b, b.cast(y, node[2].dtype), node.optional(6))


@microsoft("QGemm")
def quantized_gemm(b: Builder, node: OnnxNode) -> Node:
    x = b.transpose(node[0], (1, 0)) if node.flag("transA") else node[0]
    w = b.transpose(node[3], (1, 0)) if node.flag("transB") else node[3]
    total = add_all(b, multiply(b, x, node[2], w, node[5]), node.optional(6))
    y = b.mul(b.cast(total, F32), b.mul(b.mul(node[1], node.real("alpha", 1)), node[4]))
    return _requantized(b, node, y, 7, x.dtype) if node.optional(7) else y


def _real(b: Builder, node: OnnxNode, position: int) -> Node:
    """The operand at `position`, which its scale and its zero point follow."""
    return dequantize(b, node[position], node[position + 1], node.optional(position + 2))


def _requantized(b: Builder, node: OnnxNode, y: Node, scale: int, dtype: DType) -> Node:
    """`y` under the scale at that position, and the zero point after it."""
    return quantize(b, y, node[scale], node.optional(scale + 1) or zero_point(b, None, dtype))


@microsoft("QLinearAdd", "QLinearMul")
def qlinear_binary(b: Builder, node: OnnxNode) -> Node:
    function = fn.ADD if node.op_type == "QLinearAdd" else fn.MUL
    y = b.apply(function, _real(b, node, 0), _real(b, node, 3))
    return _requantized(b, node, y, 6, node[0].dtype)


@microsoft("QLinearSigmoid", "QLinearLeakyRelu", "QLinearReduceMean")
@microsoft("QLinearAveragePool", "QLinearGlobalAveragePool")
def qlinear_unary(b: Builder, node: OnnxNode) -> Node:
    x, name = _real(b, node, 0), node.op_type.removeprefix("QLinear")
    if node.flag("channels_last"):
        y = channels_last(b, standard(b, node, name, channels_first(b, x)))
    else:
        y = standard(b, node, name, x)
    return _requantized(b, node, y, 3, node[0].dtype)


@microsoft("QLinearSoftmax")
def qlinear_softmax(b: Builder, node: OnnxNode) -> Node:
    axis = node.axis(-1)
    axes = (axis,) if node.integer("opset") >= 13 else tuple(range(axis, node[0].rank))
    y = b.emit(composites.Softmax(axes), _real(b, node, 0))
    return _requantized(b, node, y, 3, node[0].dtype)


@microsoft("QLinearConcat")
def qlinear_concat(b: Builder, node: OnnxNode) -> Node:
    parts = [_real(b, node, position) for position in range(2, len(node.inputs), 3)]
    return quantize(b, b.concat(parts, node.integer("axis")), node[0], node[1])


@microsoft("QLinearWhere")
def qlinear_where(b: Builder, node: OnnxNode) -> Node:
    return quantize(b, b.select(node[0], _real(b, node, 1), _real(b, node, 4)), node[7], node[8])


@microsoft("QEmbedLayerNormalization")
def quantized_embed_layer_norm(b: Builder, node: OnnxNode) -> list[Node]:
    """Three tables, a gain and a shift are inputs 2 to 6. Their scales and zeros come last."""
    reals = [
        node.optional(i) and dequantize(b, node[i], node[i + 6], node[i + 11]) for i in range(2, 7)
    ]
    return embed_layer_norm(b, replace(node, inputs=[*node.inputs[:2], *reals, node.optional(7)]))


def _bits(node: OnnxNode) -> int:
    bits = node.integer("bits", 4)
    if bits not in (2, 4, 8):
        raise UnsupportedError(f"its weights have {bits} bits, not 2, 4 or 8")
    return bits


_PRECISION_OF_LEVEL = {2: 16, 3: 16, 4: 8}
"""`accuracy_level` allows A in f16, bf16 or int8."""


@microsoft("MatMulNBits")
def matmul_n_bits(b: Builder, node: OnnxNode) -> Node:
    refuse_options(node, {}, ["weight_prepacked"])
    x, bits, block = node[0], _bits(node), node.integer("block_size")
    depth, columns = node.integer("K"), node.integer("N")
    expect(block > 0 and block % 16 == 0, f"its block size is {block}, not a multiple of 16")
    blocks = ceil_div(depth, block)

    def by_columns(stored: Node) -> Node:
        return b.reshape(stored, (columns, stored.type.count // max(columns, 1)))

    a = b.conform(x if x.rank > 1 else b.unsqueeze(x, [0]), (*(x.shape[:-1] or (1,)), depth))
    claim = f"node '{node.name}' has no weights"
    if node.scope.model.assumed.is_zero(b, node[1].type.count, claim):  # An unused LoRA branch.
        return add_all(b, b.full((*x.shape[:-1], columns), 0, x.dtype), node.optional(5))
    codes = b.reshape(node[1], (columns, blocks, block * bits // 8))
    scales = b.cast(b.reshape(node[2], (columns, blocks)), F32)
    zeros = b.full(scales.shape, 1 << bits - 1, U8)
    if given := node.optional(3):
        zeros = by_columns(given)
        zeros = b.cast(unpacked(b, zeros, 1, bits, blocks), U8) if given.dtype == U8 else zeros
    groups = node.optional(4)
    if groups or zeros.dtype != U8:
        groups = groups or b.div(b.iota([depth], 0), block)
        values = b.cast(unpacked(b, by_columns(codes), 1, bits, depth), F32)
        zero, scale = (
            b.take(b.cast(y, F32), b.slice(groups, 0, 0, depth), 1) for y in (zeros, scales)
        )
        y = b.matmul(a, b.transpose(b.mul(b.sub(values, zero), scale), (1, 0)), F32)
    else:
        allowed = _PRECISION_OF_LEVEL.get(node.integer("accuracy_level", 0))
        y = b.emit(BlockMatMul(bits, allowed), a, codes, scales, zeros)
    y = b.reshape(y, (*x.shape[:-1], columns))
    return add_all(b, b.cast(y, x.dtype), node.optional(5))


@microsoft("GatherBlockQuantized")
def gather_block_quantized(b: Builder, node: OnnxNode) -> Node:
    """An index out of range selects zeros."""
    values, scale, zero = node[0], node[2], node.optional(3)
    axis = normal_axis(node.integer("quantize_axis", 1), values.rank)
    if values.dtype == U8:
        bits, last = _bits(node), values.rank - 1
        values = unpacked(b, values, last, bits)
        middle = b.constant(1 << (bits - 1), I32)
        zero = unpacked(b, zero, last, bits, scale.shape[last]) if zero else middle
    zero, block = zero_point(b, zero, values.dtype), node.integer("block_size", 128)
    along, indices = normal_axis(node.integer("gather_axis", 0), values.rank), b.cast(node[1], I64)
    length = values.shape[along]
    is_valid = b.apply(fn.EQ, indices, b.clamp(indices, -length, length - 1))

    def gathered(x: Node) -> Node:
        return b.cast(b.take(x, b.select(is_valid, indices, 0), along), F32)

    def of_each(parameter: Node) -> Node:
        if block and parameter.type.count != 1:
            blocks = [ceil_div(n, block) if i == axis else n for i, n in enumerate(values.shape)]
            parameter = spread(b, b.broadcast(parameter, blocks), values, axis, block)
        return gathered(b.broadcast(parameter, values.shape))

    y = b.mul(b.sub(gathered(values), of_each(zero)), of_each(scale))
    is_kept = b.reshape(is_valid, (*indices.shape, *[1] * (values.rank - along - 1)))
    return b.cast(b.select(is_kept, y, 0), scale.dtype)
