"""Products of operands that are cut into scaled blocks, as `formats` describes."""

from dataclasses import replace
from functools import cached_property, reduce

import numpy as np

from tilewright.ir import functions as fn
from tilewright.ir import ops
from tilewright.ir.axes import AxisMap
from tilewright.ir.builder import Builder
from tilewright.ir.composites import Attention, Composite
from tilewright.ir.dtypes import F16, F32, FLOATS, I8, U8, U16, U32, Array, working_type
from tilewright.ir.formats import NumberFormat
from tilewright.ir.formats.codings import OWN_ZERO, WORD_BITS, Coding, Field
from tilewright.ir.formats.narrowing import decode_left, encode_left, encode_right
from tilewright.ir.graph import Node, Op, TensorType, expect
from tilewright.ir.layouts import Pack
from tilewright.ir.sizes import ceil_div, ints
from tilewright.records import record

ELEMENTS_AT_ONCE = 1 << 17
"""So many weights are narrowed at a time, which keeps NumPy's temporaries in the cache."""

KEY_BLOCK = 128
"""Attention takes so many keys at a time, and their weights share a scale."""


@record
class Decode(Composite):
    """The weights in f32, from the words of whole groups along the last axis."""

    coding: Coding
    reported = False

    def infer(self, *operands: TensorType) -> TensorType:
        (x,) = operands
        groups, rest = divmod(ints(x.shape[-1:])[0], self.coding.words)
        expect(x.dtype == U32 and not rest, f"{x} does not hold groups of {self.coding}")
        return TensorType(F32, (*x.shape[:-1], groups * self.coding.span))

    def decompose(self, b: Builder, *operands: Node) -> Node:
        (x,), coding = operands, self.coding
        shape, last = (*x.shape[:-1], x.shape[-1] // coding.words), x.rank
        groups = b.reshape(x, (*shape, coding.words))

        def fields(start: int, end: int, bits: int) -> Node:
            """With one more axis, along a word."""
            words = b.unsqueeze(b.slice(groups, last, start, end - start), [last + 1])
            shifted = b.apply(fn.SHIFT_RIGHT, words, b.constant(range(0, WORD_BITS, bits), U32))
            return b.apply(fn.AND, shifted, (1 << bits) - 1)

        def value(field: Field) -> Node:
            header = fields(0, coding.header_words, field.bits)
            header = b.reshape(header, (*shape, coding.header_words * header.shape[-1], 1))
            bits = b.slice(header, last, coding.places[field] // field.bits, coding.count(field))
            match field.kind:
                case "f32" | "bf16":
                    return b.emit(ops.Bitcast(F32), b.mul(bits, 1 << WORD_BITS - field.bits))
                case "f16":
                    bits = b.emit(ops.Bitcast(F16), b.cast(bits, U16))
                case "i8":
                    bits = b.emit(ops.Bitcast(I8), b.cast(bits, U8))
            return b.cast(bits, F32)

        blocks = (*shape, coding.group, coding.block)
        codes = b.reshape(fields(coding.low_start, coding.words, coding.low_bits), blocks)
        if coding.high_bits:
            tops = fields(coding.header_words, coding.low_start, coding.high_bits)
            tops = b.reshape(tops, (*tops.shape[:-1], WORD_BITS // coding.low_bits, coding.served))
            tops = b.reshape(b.move_axis(tops, last + 2, last + 1), blocks)
            codes = b.add(codes, b.mul(tops, 1 << coding.low_bits))
        if coding.table:
            codes = b.take(b.constant(coding.table, F32), codes, 0)
        elif coding.native:
            stored = b.cast(codes, np.dtype(f"u{coding.native.itemsize}"))
            codes = b.emit(ops.Bitcast(coding.native), stored)
        values = b.sub(b.cast(codes, F32), value(OWN_ZERO) if coding.own_zeros else coding.zero)
        weights = b.mul(values, reduce(b.mul, map(value, coding.scale)))
        if coding.offset:
            weights = b.add(weights, reduce(b.mul, map(value, coding.offset)))
        return b.reshape(weights, (*shape[:-1], shape[-1] * coding.span))


@record
class CodedMatMul(Composite):
    """`coded_matmul(a, words)` is `a @ decode(words)ᵀ`. Weights past the end of K are ignored."""

    coding: Coding
    reported = False

    def infer(self, *operands: TensorType) -> TensorType:
        a, words = operands
        valid = a.dtype in FLOATS and a.rank >= 2 and words.dtype == U32 and words.rank == 2
        groups = ceil_div(a.shape[-1], self.coding.span) if valid else 0
        valid = valid and words.shape[1] == groups * self.coding.words
        expect(valid, f"{a} cannot be multiplied by {words} as {self.coding}")
        return TensorType(F32, (*a.shape[:-1], words.shape[0]))

    def axis_map(self, *operands: TensorType) -> AxisMap:
        *rows, columns = range(operands[0].rank)
        return AxisMap(((*rows, None), (columns, None)), pinned=columns + 1)

    def decompose(self, b: Builder, *operands: Node) -> Node:
        a, words = operands
        weights = b.slice(Decode(self.coding).decompose(b, words), 1, 0, a.shape[-1])
        return b.matmul(a, b.transpose(weights, (1, 0)), F32)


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

    def words(self, coding: Coding, codes: Array, scales: Array, zeros: Array) -> Array:
        """The weights as `[n, words]`, in a coding whose blocks may be parts of these."""
        shape = (len(codes), -1, coding.words - coding.low_start)
        payload = np.ascontiguousarray(codes).view(U32).reshape(shape)
        fields = [np.ascontiguousarray(scales).view(U32), zeros.astype(U32)][: coding.low_start]
        headers = np.stack(fields, -1).repeat(payload.shape[1] // codes.shape[1], 1)
        return np.concatenate([headers, payload], -1).reshape(len(codes), -1)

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
    """Turns each row of floats into the words of its blocks. The last group is padded with 0."""

    format: NumberFormat
    foldable = False
    arithmetic = True

    def infer(self, *operands: TensorType) -> TensorType:
        (x,) = operands
        expect(working_type(x.dtype) == F32 and x.rank > 1, f"{x} cannot be narrowed")
        blocks = ceil_div(x.shape[-1], self.format.coding.span) * self.format.coding.group
        return TensorType(U32, (*x.shape[:-1], blocks * self.format.left_words))

    def evaluate(self, *operands: Array) -> Array:
        return encode_left(self.format, operands[0].astype(F32))


@record
class Widen(Op):
    """The floats that a `Narrow` made its words of, as nearly as those hold them.

    Like a view, it is never stored. Whoever needs an element reads a value and its scale.
    """

    format: NumberFormat
    depth: int
    foldable = False

    def infer(self, *operands: TensorType) -> TensorType:
        floats = TensorType(F32, (*operands[0].shape[:-1], self.depth))
        valid = self.format.keeps_order and operands[0] == Narrow(self.format).infer(floats)
        expect(valid, f"{operands[0]} does not hold rows of {self.depth} as {self.format}")
        return floats

    def evaluate(self, *operands: Array) -> Array:
        return decode_left(self.format, operands[0])[..., : self.depth]


@record(eq=False)
class Channels:
    """The mean square of each column of A. The weights for a large one deserve finer steps."""

    importance: Array

    @cached_property
    def gains(self) -> Array:
        """What the weights are multiplied by before they are rounded, and A divided by (AWQ)."""
        return np.asarray(self.importance**0.2, F32)

    @cached_property
    def losses(self) -> Array:
        """One array for all the products of one A, so that they go on sharing it."""
        return 1 / self.gains

    def __repr__(self) -> str:
        return "by importance"


@record(kw_only=True)
class NarrowAndPack(Pack):
    """Turns each column of weights into the words of the format, and packs those.

    K is `runs` equal parts, such as the taps of a filter, and each part starts a new group.
    """

    format: NumberFormat
    runs: int = 1
    source: Coding | None = None
    """That of the weights, if they are words and not floats."""
    channels: Channels | None = None

    def _depth(self, stored: int) -> int:
        return stored // self.source.words * self.source.span if self.source else stored

    def infer(self, *operands: TensorType) -> TensorType:
        (*batch, stored, columns), coding = ints(operands[0].shape), self.format.coding
        groups = self.runs * ceil_div(self._depth(stored) // self.runs, coding.span)
        return super().infer(TensorType(U32, (*batch, groups * coding.words, columns)))

    def fill(self, packed: Array, x: Array) -> None:
        depth, panels = self._depth(x.shape[-2]), packed.shape[-3]
        step = max(ELEMENTS_AT_ONCE // (depth * self.width), 1)
        for item in np.ndindex(x.shape[:-2]):
            for first in range(0, panels, step):
                part = x[item][:, first * self.width : (first + step) * self.width]
                words = self._words(part).reshape(-1, part.shape[1])
                super().fill(packed[item][first : first + step], words)

    def _words(self, part: Array) -> Array:
        coding = self.format.coding
        if self.source == coding:
            return part
        if self.source == replace(coding, native=None):
            groups = part.reshape(-1, coding.words, part.shape[1]).copy()
            groups[:, coding.low_start :] ^= np.uint32(0x80808080)
            return groups
        with np.errstate(all="ignore"):  # A file's scales need not be finite.
            floats = self.source.decode(np.ascontiguousarray(part)) if self.source else part
            runs = np.ascontiguousarray(floats, F32).reshape(self.runs, -1, part.shape[1])
            if self.channels is None:
                return encode_right(self.format, runs)
            gains, importance = self.channels.gains, self.channels.importance
            return encode_right(self.format, runs * gains[:, None], importance / gains**2)


@record(kw_only=True)
class ScaledAttention(Attention):
    """An attention whose kernel may narrow the operands of both products to integers."""

    format: NumberFormat
    """Of the product of queries and keys."""
    weighing: NumberFormat
    """Of the product of the transposed values and the probabilities."""
