"""Weights in blocks of bytes that hold their own scales: GGUF's formats, and a few others."""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import NamedTuple, TypeAlias

import numpy as np
from onnx import TensorProto

from tilewright.errors import UnsupportedError
from tilewright.frontends.common import blocks
from tilewright.frontends.common.blocks_in_graph import Traced, decode
from tilewright.frontends.common.quantization import spread, unpacked
from tilewright.frontends.common.shapes import natural_sizes, repeat
from tilewright.frontends.onnx.files import element_type
from tilewright.frontends.onnx.node import OnnxNode
from tilewright.frontends.onnx.operators.microsoft import microsoft
from tilewright.frontends.onnx.registry import operator
from tilewright.ir import functions as fn
from tilewright.ir import ops
from tilewright.ir.builder import Builder, Operand
from tilewright.ir.dtypes import F16, F32, I8, I32, U8, U16, U32
from tilewright.ir.graph import Node, expect
from tilewright.ir.sizes import Size, ceil_div, product
from tilewright.records import record

E2M1 = [sign * size for sign in (1, -1) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6)]
_BNB_FP4 = [sign * size / 12 for sign in (1, -1) for size in (0, 0.0625, 8, 12, 4, 6, 2, 3)]
_BNB_NF4 = [
    *(-1, -0.6961928, -0.52507305, -0.3949175, -0.28444138, -0.18477343, -0.091050036, 0),
    *(0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1),
]


def looked_up(b: Builder, table: Sequence[float], codes: Node) -> Node:
    return b.take(b.constant(table, F32), codes, 0)


@record
class Blocks:
    """Reads little-endian fields from `[blocks, bytes]`. Each result is `[blocks, count]`."""

    b: Builder
    data: Node

    def bytes(self, start: int, count: int = 1) -> Node:
        return self.b.slice(self.data, 1, start, count)

    def signed(self, start: int, count: int) -> Node:
        return self.b.emit(ops.Bitcast(I8), self.bytes(start, count))

    def _joined(self, start: int, count: int) -> Node:
        parts = (self.b.cast(self.bytes(start + i), U32) for i in range(count))
        return reduce(self.b.add, (self.b.mul(x, 1 << 8 * i) for i, x in enumerate(parts)))

    def half(self, start: int) -> Node:
        return self.b.emit(ops.Bitcast(F16), self.b.cast(self._joined(start, 2), U16))

    def single(self, start: int, count: int = 4) -> Node:
        """An f32, of which only the highest `count` bytes may be stored."""
        bits = self.b.mul(self._joined(start, count), 1 << 32 - 8 * count)
        return self.b.emit(ops.Bitcast(F32), bits)

    def fields(self, start: int, count: int, bits: int, run: int = 1) -> Node:
        """Each `run` of the bytes gives its lowest fields first, then its next ones, and so on."""
        part = Traced(self.b, self.bytes(start, count))
        return self.b.cast(blocks.spread(part, bits, run).node, I32)

    def scaled(self, values: Node, scales: Node, zero: Operand = 0) -> Node:
        """`(values - zero) * scales`. Fewer scales than values each serve a run of them."""
        b, run = self.b, values.shape[1] // scales.shape[1]
        return b.mul(repeat(b, b.cast(scales, F32), 1, run), b.cast(b.sub(values, zero), F32))


Decoder: TypeAlias = Callable[[Builder, Blocks], Node]


class Format(NamedTuple):
    elements: int
    bytes: int
    decode: Decoder


def _shared(format: blocks.Format) -> Format:
    """One that checkpoints have too."""
    return Format(format.values, format.nbytes, lambda b, x: decode(format, b, x.data))


def _tq1_0(b: Builder, x: Blocks) -> Node:
    """A byte is a fraction, whose first digits in base 3 are the values."""
    parts = [
        b.apply(fn.AND, b.mul(b.cast(x.bytes(start, count), I32), 3**digit), 255)
        for start, count, digits in ((0, 32, 5), (32, 16, 5), (48, 4, 4))
        for digit in range(digits)
    ]
    return x.scaled(b.div(b.mul(b.concat(parts, 1), 3), 256), x.half(52), zero=1)


def _nvfp4(b: Builder, x: Blocks) -> Node:
    exponent, mantissa = np.divmod(np.arange(256) % 128, 8)
    scales = np.ldexp(mantissa + 8.0 * (exponent > 0), np.maximum(exponent, 1) - 10)
    scales[127] = 0  # The code for NaN.
    values = looked_up(b, E2M1, x.fields(4, 32, 4, 8))
    return x.scaled(values, looked_up(b, scales.tolist(), x.bytes(0, 4)))


GGUF = {
    **{x.name.lower(): _shared(x) for x in blocks.FORMATS.values()},
    "q1_0": Format(128, 18, lambda b, x: x.scaled(b.mul(x.fields(2, 16, 1), 2), x.half(0), zero=1)),
    "q2_0": Format(64, 18, lambda b, x: x.scaled(x.fields(2, 16, 2), x.half(0), zero=1)),
    "q8_1": Format(32, 36, lambda b, x: x.scaled(x.signed(4, 32), x.half(0))),
    "q8_k": Format(256, 292, lambda b, x: x.scaled(x.signed(4, 256), x.single(0))),
    "tq1_0": Format(256, 54, _tq1_0),
    "tq2_0": Format(256, 66, lambda b, x: x.scaled(x.fields(0, 64, 2, 32), x.half(64), zero=1)),
    "nvfp4": Format(64, 36, _nvfp4),
}

GGUF_BY_NUMBER = {
    0: Format(1, 4, lambda b, x: x.single(0)),
    1: Format(1, 2, lambda b, x: x.half(0)),
    2: GGUF["q4_0"],
    6: GGUF["q5_0"],
    8: GGUF["q8_0"],
    13: GGUF["q5_k"],
    14: GGUF["q6_k"],
    20: GGUF["iq4_nl"],
    23: GGUF["iq4_xs"],
    30: Format(1, 2, lambda b, x: x.single(0, 2)),
    42: GGUF["q2_0"],
}

_MLAS = {
    0: Format(32, 20, lambda b, x: x.scaled(x.fields(4, 16, 4, 16), x.single(0), zero=8)),
    1: Format(
        32, 21, lambda b, x: x.scaled(x.fields(5, 16, 4, 16), x.single(0), zero=x.fields(4, 1, 8))
    ),
    2: Format(64, 36, lambda b, x: x.scaled(x.fields(4, 32, 4, 16), x.single(0), zero=8)),
    4: Format(128, 68, lambda b, x: x.scaled(x.fields(4, 64, 4, 16), x.single(0), zero=8)),
}


def _decoded(
    b: Builder, data: Node, format: Format | None, name: str, shape: Sequence[Size]
) -> Node:
    """Rows end in whole blocks, of which `shape` may leave out some elements."""
    if format is None:
        raise UnsupportedError(f"the format {name} cannot be compiled")
    expect(data.dtype == U8 and len(shape) > 0, f"{data.type} does not hold rows of blocks")
    per_row = ceil_div(shape[-1], format.elements)
    count = product(shape[:-1]) * per_row
    b.require_equal(data.type.count, count * format.bytes, "it has <0> bytes, and needs <1>")
    values = format.decode(b, Blocks(b, b.reshape(data, (count, format.bytes))))
    return b.slice(b.reshape(values, (*shape[:-1], per_row * format.elements)), -1, 0, shape[-1])


@operator("DequantizePacked")
def dequantize_packed(b: Builder, node: OnnxNode) -> Node:
    name, shape = node.text("format"), natural_sizes(b, node.integers("shape"))
    format = GGUF.get(name.removeprefix("gguf:"))
    return b.cast(_decoded(b, node[0], format, f"'{name}'", shape), node.dtype("output_dtype", F32))


@microsoft("GatherPacked")
def gather_packed(b: Builder, node: OnnxNode) -> Node:
    """An index out of range selects row 0."""
    number, indices = node.integer("packed_type"), node[1]
    is_valid = b.apply(fn.EQ, indices, b.clamp(indices, 0, node[0].shape[0] - 1))
    rows = b.take(node[0], b.select(is_valid, indices, 0), 0)
    shape = (*indices.shape, node.integer("K"))
    values = _decoded(b, rows, GGUF_BY_NUMBER.get(number), str(number), shape)
    return b.cast(values, element_type(node.integer("output_dtype", TensorProto.BFLOAT16)))


@microsoft("MatMulFpQ4")
def matmul_q4(b: Builder, node: OnnxNode) -> Node:
    number, (depth, columns) = node.integer("blk_quant_type", 1), natural_sizes(b, node.sizes(2))
    w = _decoded(b, node[1], _MLAS.get(number), str(number), (columns, depth))
    return b.matmul(node[0], b.transpose(w, (1, 0)))


@microsoft("MatMulBnb4")
def matmul_bnb4(b: Builder, node: OnnxNode) -> Node:
    """Blocks run on from one row to the next, and the high half of a byte comes first."""
    x, rows, columns = node[0], node.integer("N"), node.integer("K")
    pairs = unpacked(b, b.reshape(node[1], (node[1].type.count, 1)), 1, 4)
    b.require_at_most(rows * columns, pairs.type.count, "<0> values are needed, and <1> are packed")
    codes = b.slice(b.reshape(b.flip(pairs, 1), [pairs.type.count]), 0, 0, rows * columns)
    values = looked_up(b, _BNB_NF4 if node.integer("quant_type") else _BNB_FP4, codes)
    scales = spread(b, b.cast(node[2], F32), values, 0, node.integer("block_size"))
    w = b.reshape(b.mul(values, scales), (rows, columns))
    return b.cast(
        b.matmul(x, b.transpose(w, (1, 0)) if node.flag("transB", True) else w, F32), x.dtype
    )
