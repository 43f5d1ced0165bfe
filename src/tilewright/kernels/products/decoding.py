"""Decodes blocks of weights, with one column of B in each lane."""

from collections.abc import Callable, Iterable
from functools import partial, reduce

from tilewright.ir.dtypes import F16, F32, I32, U8, U16, U32
from tilewright.ir.formats import ROUNDER, NumberFormat
from tilewright.ir.formats.codings import OWN_ZERO, WORD_BITS, Field
from tilewright.kernels.routines import Frame, Routine
from tilewright.records import record
from tilewright.targets import Target
from tilewright.vector import ir
from tilewright.vector.builder import Builder, Values
from tilewright.vector.ir import INDEX, POINTER, Operand, Type, Value


def group_rows(format: NumberFormat, depth: Value) -> Value:
    """The rows of a panel that one group takes, if each block's low plane has `depth` of them."""
    return depth * format.coding.group + format.coding.low_start


class StoredBlock:
    """Block `number` of the group at `address`, in a panel of `width` columns.

    `read` gives the words at an address, for the columns in hand.
    """

    def __init__(
        self,
        b: Builder,
        target: Target,
        format: NumberFormat,
        width: int,
        read: Callable[[Value], Value],
        address: Value,
        number: Value | int,
    ) -> None:
        self.b, self.target, self.format, self.width = b, target, format, width
        self.read, self.address, self.number = read, address, number
        self.coding = coding = format.coding
        self.scale = self._product(coding.scale)
        if coding.offset:
            self.offset = self._product(coding.offset)
            """What a value of `format.zero` stands for, or with an A in f32 a code of 0."""
            if format.narrows_left:
                self.offset = b.fma(self.scale, format.zero, self.offset)
        if coding.own_zeros:
            self._to_zero = (self._bits(OWN_ZERO) * -1 + format.zero) * self._each_way(1)
        if coding.table:
            table = bytes(x + format.zero & 0xFF for x in coding.table)
            self._table = b.bitcast(read(b.data(table * (width * U32.itemsize // len(table)))), U8)

    def values(self, start: Value, more: int = 0) -> list[Value]:
        """For each step that the block's word `start + more` holds, what the instruction takes."""
        b, coding = self.b, self.coding
        place = start + self.number * (coding.block * coding.low_bits // WORD_BITS)
        low, high = self._word(place, coding.low_start + more), None
        if coding.high_bits:
            # `start` is a multiple of a power of two that exceeds `more`, so nothing carries.
            row = self._word(place >> coding.served.bit_length() - 1, self._high_row(more))
            high = row >> b.convert((place & coding.served - 1) * coding.high_bits, U32)
        steps = range(self.format.steps_per_word)
        return [self._value(self._codes(low, high, step, more)) for step in steps]

    def weights(self, values: Value) -> Value:
        """From values in f32, where there are offsets."""
        return self.b.fma(values, self.scale, self.offset)

    def added(
        self,
        sums: Value,
        of_a: Callable[[int], Value],
        total: Callable[[], Value],
        spread: Callable[[Value], Value] = lambda row: row,
    ) -> Value:
        """The total, with the block's sums added. `of_a` reads a float of A's header."""
        b, format, scale = self.b, self.format, spread(self.scale)
        if not format.narrows_left:
            return b.fma(sums, scale, total())
        # One after the other, as the product of two scales may be too small for a float.
        if format.bias:
            scaled = b.fma(b.bitcast(sums, F32), scale, spread(self.scale * -ROUNDER))
        else:
            scaled = b.convert(sums, F32) * scale
        added = b.fma(scaled, of_a(0), total())
        if not self.coding.offset:
            return added
        return b.fma(spread(self.offset), of_a(format.left_header - 1), added)

    def _high_row(self, more: int) -> int:
        return self.coding.header_words + more // self.coding.served

    def _codes(self, low: Value, high: Value | None, step: int, more: int) -> Value:
        coding, format = self.coding, self.format
        if step + 1 < format.steps_per_word:
            codes = low >> step * coding.low_bits & self._each_way((1 << coding.low_bits) - 1)
        else:  # The top of each way needs no mask, where a CPU can shift lanes so narrow.
            ways = self.b.bitcast(low, {1: U32, 2: U16, 4: U8}[format.ways]) if step else low
            codes = self.b.bitcast(ways >> step * coding.low_bits, U32)
        if high:
            shift = (step - 1) * coding.low_bits + more % coding.served * coding.high_bits
            tops = high >> shift if shift > 0 else high << -shift
            codes |= tops & self._each_way((1 << coding.bits) - (1 << coding.low_bits))
        return codes

    def _value(self, codes: Value) -> Value:
        b, coding, format = self.b, self.coding, self.format
        if coding.table:
            lookup, table = ir.Intrinsic(self.target.byte_lookup), self._table
            codes = b.bitcast(b.emit(lookup, [table, b.bitcast(codes, U8)], table.type), U32)
            if format.right.itemsize > 1:
                codes &= self._each_way(0xFF)
        if coding.own_zeros:
            codes += self._to_zero
        if format.narrows_left or coding.native == F32:
            return b.bitcast(codes, format.right)
        return b.convert(b.bitcast(codes, I32) - (0 if coding.offset else format.zero), F32)

    def _each_way(self, value: int) -> int:
        ways = self.format.ways
        return sum(value << WORD_BITS // ways * way for way in range(ways))

    def _word(self, row: Operand, more: int = 0) -> Value:
        start = self.b.offset(self.address, row * self.width, U32)
        return self.read(self.b.offset(start, more * self.width, U32))

    def _product(self, fields: Iterable[Field]) -> Value:
        return reduce(Value.__mul__, map(self._float, fields))

    def _float(self, field: Field) -> Value:
        b, spare = self.b, WORD_BITS - field.bits
        match field.kind:
            case "f32" | "bf16":
                return b.bitcast(self._lowest(field) << spare, F32)
            case "f16":
                return b.convert(b.bitcast(b.convert(self._lowest(field), U16), F16), F32)
            case "i8":
                return b.convert(b.bitcast(self._lowest(field), I32) << spare >> spare, F32)
        return b.convert(b.bitcast(self._bits(field), I32), F32)

    def _bits(self, field: Field) -> Value:
        return self._lowest(field) & (1 << field.bits) - 1

    def _lowest(self, field: Field) -> Value:
        """A word whose lowest bits are the field's."""
        start = self.coding.places[field]
        bit = start if self.coding.count(field) == 1 else self.number * field.bits + start
        shift = bit & WORD_BITS - 1
        word = self._word(bit >> WORD_BITS.bit_length() - 1)
        return word >> (self.b.convert(shift, U32) if isinstance(shift, Value) else shift)


@record
class DecodePanel(Routine):
    """Takes a panel, room for its values, the words in a block's low plane, and the groups.

    The values of all blocks follow one another, without their headers.
    """

    format: NumberFormat
    width: int
    parameters = (POINTER, POINTER, INDEX, INDEX)

    def define(self, frame: Frame, arguments: Values) -> None:
        b, (panel, room, depth, groups), width = frame.b, arguments, self.width
        coding, per_word, lanes = (
            self.format.coding,
            self.format.steps_per_word,
            frame.target.lanes(U32),
        )
        read = partial(b.load, Type(U32, (lanes,)))
        with b.loop(0, groups) as group, b.loop(0, coding.group) as number:
            start = b.offset(panel, group * group_rows(self.format, depth) * width, U32)
            blocks = {
                j: StoredBlock(
                    b, frame.target, self.format, width, read, b.offset(start, j, U32), number
                )
                for j in range(0, width, lanes)
            }
            with b.loop(0, depth) as k:
                word = (group * coding.group + number) * depth + k
                to = b.offset(room, word * (per_word * width), U32)
                for j, block in blocks.items():
                    for step, values in enumerate(block.values(k)):
                        b.store(values, b.offset(to, step * width + j, U32))
