"""Decodes GGUF's blocks within a graph, for bytes that only the run may know.

The functions of `blocks` that take a block apart are run on a stand-in for NumPy's array.
"""

from __future__ import annotations

from functools import partialmethod, reduce

from tilewright.frontends.common import blocks
from tilewright.frontends.common.quantization import unpacked
from tilewright.frontends.common.shapes import repeat
from tilewright.ir import functions as fn
from tilewright.ir import ops
from tilewright.ir.builder import Builder
from tilewright.ir.dtypes import BF16, F16, F32, I8, U8, U16, Array
from tilewright.ir.formats.codings import Field
from tilewright.ir.graph import Node
from tilewright.ir.sizes import ints
from tilewright.records import record

_TYPES = {"f16": F16, "bf16": BF16, "i8": I8, "u8": U8, "u4": U8}


@record
class Traced:
    """Unsigned numbers, `[blocks, count]`."""

    b: Builder
    node: Node

    def __getitem__(self, place: tuple[slice, slice]) -> Traced:
        start, stop, _ = place[1].indices(*ints(self.node.shape[1:]))
        return Traced(self.b, self.b.slice(self.node, 1, start, stop - start))

    def _apply(self, function: fn.Function, other: Traced | int) -> Traced:
        operand = other.node if isinstance(other, Traced) else other
        return Traced(self.b, self.b.apply(function, self.node, operand))

    __and__, __or__ = partialmethod(_apply, fn.AND), partialmethod(_apply, fn.OR)
    __xor__ = partialmethod(_apply, fn.XOR)
    __lshift__ = partialmethod(_apply, fn.SHIFT_LEFT)
    __rshift__ = partialmethod(_apply, fn.SHIFT_RIGHT)
    __mul__, __sub__ = partialmethod(_apply, fn.MUL), partialmethod(_apply, fn.SUB)


@blocks.spread.register
def _spread(data: Traced, bits: int, run: int) -> Traced:
    b, (rows, count) = data.b, data.node.shape
    values = unpacked(b, b.reshape(data.node, (rows, count // run, run)), 1, bits)
    return Traced(b, b.cast(b.reshape(values, (rows, count * 8 // bits)), U8))


@blocks.half.register
def _half(x: Traced, start: int) -> Traced:
    low, high = (x.b.cast(x[:, at : at + 1].node, U16) for at in (start, start + 1))
    return Traced(x.b, x.b.add(low, x.b.mul(high, 256)))


@blocks.side_by_side.register
def _side_by_side(left: Traced, right: Traced) -> Traced:
    return Traced(left.b, left.b.concat([left.node, right.node], 1))


@blocks.looked_up.register
def _looked_up(codes: Traced, table: Array) -> Traced:
    return Traced(codes.b, codes.b.take(codes.b.constant(table), codes.node, 0))


def decode(format: blocks.Format, b: Builder, data: Node) -> Node:
    """`[blocks, bytes]` → `[blocks, values]` in f32"""
    (codes, fields), coding = format.split(Traced(b, data)), format.coding

    def value(field: Field) -> Node:
        return b.cast(b.emit(ops.Bitcast(_TYPES[field.kind]), fields[field.name].node), F32)

    def for_each_value(factors: tuple[Field, ...]) -> Node:
        total = reduce(b.mul, map(value, factors))
        return repeat(b, total, 1, format.values // total.shape[1])

    if coding.table:
        values = b.take(b.constant(coding.table, F32), codes.node, 0)
    else:
        values = b.sub(b.cast(codes.node, F32), coding.zero)
    values = b.mul(for_each_value(coding.scale), values)
    return b.add(values, for_each_value(coding.offset)) if coding.offset else values
