"""Products of operands that are cut into scaled blocks, as `number_formats` describes."""

import numpy as np

from tilewright.ir import functions as fn
from tilewright.ir.axes import AxisMap
from tilewright.ir.builder import Builder
from tilewright.ir.composites import Attention, Composite
from tilewright.ir.dtypes import F32, FLOATS, U8, U32, Array, working_type
from tilewright.ir.graph import Node, Op, TensorType, expect
from tilewright.ir.layouts import Pack
from tilewright.ir.number_formats import NumberFormat
from tilewright.ir.scaled_blocks import encode_left, encode_right
from tilewright.ir.sizes import ceil_div, ints
from tilewright.records import record

ELEMENTS_AT_ONCE = 1 << 17
"""So many weights are narrowed at a time, which keeps NumPy's temporaries in the cache."""


@record
class BlockMatMul(Composite):
    """`block_matmul(a, codes, scales, zeros)` is `a @ ((codes - zeros) * scales)` in f32.

    The weights lie by columns: `codes` is `[n, blocks, bytes]`, with values of `bits` bits and the
    lowest first. `scales` and `zeros` are `[n, blocks]`. Values past the end of K are ignored.
    """

    bits: int
    allowed_precision: int | None = None
    """What the model's file says would do for A."""
    reported = False

    def block(self, codes: TensorType) -> int:
        return ints(codes.shape[-1:])[0] * 8 // self.bits

    def infer(self, *operands: TensorType) -> TensorType:
        a, codes, scales, zeros = operands
        valid = a.dtype in FLOATS and a.rank >= 2 and codes.dtype == U8 and codes.rank == 3
        valid = valid and codes.shape[1] == ceil_div(a.shape[-1], self.block(codes))
        valid = valid and (scales, zeros) == tuple(
            TensorType(x, codes.shape[:2]) for x in (F32, U8)
        )
        expect(valid, f"{a} cannot be multiplied by {codes}, with {scales} and {zeros}")
        return TensorType(F32, (*a.shape[:-1], codes.shape[0]))

    def axis_map(self, *operands: TensorType) -> AxisMap:
        *rows, columns = range(operands[0].rank)
        weights = (columns, None, None), (columns, None), (columns, None)
        return AxisMap(((*rows, None), *weights), pinned=max(columns + 1, 3))

    def decompose(self, b: Builder, *operands: Node) -> Node:
        a, codes, scales, zeros = operands
        (columns, blocks, _), block = codes.shape, self.block(codes.type)
        shifts = b.constant(range(0, 8, self.bits), U8)
        fields = b.apply(fn.SHIFT_RIGHT, b.unsqueeze(codes, [3]), shifts)
        values = b.reshape(b.apply(fn.AND, fields, (1 << self.bits) - 1), (columns, blocks, block))
        centred = b.sub(b.cast(values, F32), b.cast(b.unsqueeze(zeros, [2]), F32))
        weights = b.reshape(b.mul(centred, b.unsqueeze(scales, [2])), (columns, blocks * block))
        return b.matmul(a, b.transpose(b.slice(weights, 1, 0, a.shape[-1]), (1, 0)), F32)


@record
class Narrow(Op):
    """Turns each row of floats into the words of its blocks. The last block is padded with 0."""

    format: NumberFormat
    foldable = False
    arithmetic = True

    def infer(self, *operands: TensorType) -> TensorType:
        (x,) = operands
        expect(working_type(x.dtype) == F32 and x.rank > 1, f"{x} cannot be narrowed")
        blocks = ceil_div(x.shape[-1], self.format.block)
        return TensorType(U32, (*x.shape[:-1], blocks * self.format.left_words))

    def evaluate(self, *operands: Array) -> Array:
        return encode_left(self.format, operands[0].astype(F32))


@record(kw_only=True)
class NarrowAndPack(Pack):
    """Turns each column of float weights into the words of its blocks, and packs those.

    K is `runs` equal parts, such as the taps of a filter, and each part starts a new block.
    """

    format: NumberFormat
    runs: int = 1

    def infer(self, *operands: TensorType) -> TensorType:
        *batch, depth, columns = operands[0].shape
        blocks = self.runs * ceil_div(depth // self.runs, self.format.block)
        return super().infer(TensorType(U32, (*batch, blocks * self.format.right_words, columns)))

    def fill(self, packed: Array, x: Array) -> None:
        depth, panels = x.shape[-2], packed.shape[-3]
        step = max(ELEMENTS_AT_ONCE // (depth * self.width), 1)
        for item in np.ndindex(x.shape[:-2]):
            for first in range(0, panels, step):
                part = x[item][:, first * self.width : (first + step) * self.width]
                runs = np.ascontiguousarray(part, F32).reshape(self.runs, depth // self.runs, -1)
                words = encode_right(self.format, runs).reshape(-1, part.shape[1])
                super().fill(packed[item][first : first + step], words)


@record(kw_only=True)
class ScaledAttention(Attention):
    """An attention whose kernel may narrow the operands of both products to 16-bit integers."""

    format: NumberFormat
    """Of the product of queries and keys."""
