"""How a column of weights is stored in 32-bit words, whatever instruction will read it.

A weight is a small *code* times the scale of its *block*, perhaps plus an offset. A few blocks make
a *group* (llama.cpp's super-block), so that narrow scales fill whole words. A group is, in order:

    header       the fields that make up each block's scale, offset and zero, the widest first
    high plane   the top bits of codes of 3, 5 or 6 bits
    low plane    the other 2, 4, 8 or 16 bits of each code, the first code lowest

A word of the high plane serves several of the low one. Shifted right by `high_bits` for each of
those that come before, it has every code's top bits where that word has its others.

In this file K is the last axis but one, as a matrix of weights has it.
"""

from collections.abc import Mapping
from functools import cached_property
from typing import Literal

import numpy as np

from tilewright.ir.dtypes import F16, F32, FLOATS, I8, U8, U16, U32, Array, DType
from tilewright.records import record

WORD_BITS = 32


@record
class Field:
    """A number in the header: one for each block, unless the group shares it."""

    name: str
    kind: Literal["f32", "f16", "bf16", "i8", "u8", "u4"]
    shared: bool = False
    spare: int = 0
    """How many of its lowest bits are always 0."""

    @property
    def digits(self) -> int:
        """Its significant bits."""
        return {"f32": 24, "f16": 11, "bf16": 8}.get(self.kind, self.bits) - self.spare

    @property
    def bits(self) -> int:
        return int(self.kind.lstrip("bfiu"))

    def value(self, bits: Array) -> Array:
        match self.kind:
            case "f32" | "bf16":
                return np.asarray(bits.astype(U32) << np.uint32(WORD_BITS - self.bits)).view(F32)
            case "f16":
                return bits.astype(U16).view(F16).astype(F32)
        return bits.astype(I8 if self.kind == "i8" else U8).astype(F32)


OWN_ZERO = Field("zero", "u8")


@record
class Coding:
    """A weight is `(code - zero) * scale + offset`, or `table[code] * scale`."""

    bits: int
    block: int
    group: int = 1
    scale: tuple[Field, ...] = (Field("scale", "f32"),)
    offset: tuple[Field, ...] = ()
    """Each of the two is the product of its fields. With no fields there is no offset."""
    own_zeros: bool = False
    """Whether each block has a zero point of its own, in the field `OWN_ZERO`."""
    table: tuple[int, ...] = ()
    """Sixteen signed bytes."""
    native: DType | None = None
    """The type that the codes are, if they stand for themselves."""

    def __repr__(self) -> str:
        kind = "t" if self.table else "f" if self.native in FLOATS else "i"
        return f"{kind}{self.bits}{'+offset' * bool(self.offset)}/{self.block}"

    @property
    def zero(self) -> int:
        """The code that stands for 0, unless blocks have their own."""
        is_centred = not (self.native or self.offset or self.table or self.own_zeros)
        return 1 << self.bits - 1 if is_centred else 0

    @property
    def value_bits(self) -> int:
        """What a value takes, once it is looked up."""
        return 1 + max(max(x, ~x) for x in self.table).bit_length() if self.table else self.bits

    @property
    def span(self) -> int:
        """How many weights a group holds."""
        return self.block * self.group

    @property
    def low_bits(self) -> int:
        return 1 << self.bits.bit_length() - 1

    @property
    def high_bits(self) -> int:
        return self.bits - self.low_bits

    def count(self, field: Field) -> int:
        return 1 if field.shared else self.group

    @cached_property
    def places(self) -> dict[Field, int]:
        """The bit of the header at which each field starts."""
        fields = *self.scale, *self.offset, *[OWN_ZERO] * self.own_zeros
        places, end = {}, 0
        for field in sorted(fields, key=lambda x: -x.bits):
            places[field], end = end, end + field.bits * self.count(field)
        return places

    @cached_property
    def header_words(self) -> int:
        return -(-sum(x.bits * self.count(x) for x in self.places) // WORD_BITS)

    @property
    def low_start(self) -> int:
        return self.header_words + self.span * self.high_bits // WORD_BITS

    @property
    def words(self) -> int:
        """Of a group."""
        return self.low_start + self.span * self.low_bits // WORD_BITS

    def join(self, codes: Array, fields: Mapping[str, Array]) -> Array:
        """`[..., groups, words, n]`, from `[..., groups, span, n]` and each field's bits."""
        *groups, _, columns = codes.shape
        words = np.zeros((*groups, self.words, columns), U32)
        for field, start in self.places.items():
            bits = fields[field.name].view(f"u{fields[field.name].itemsize}").astype(U32)
            for block in range(self.count(field)):
                row, shift = divmod(start + block * field.bits, WORD_BITS)
                words[..., row, :] |= bits[..., block, :] << np.uint32(shift)
        if self.high_bits:
            tops = packed(codes >> self.low_bits, self.low_bits).reshape(-1, self.served, columns)
            plane = sum(tops[:, i] << np.uint32(i * self.high_bits) for i in range(self.served))
            rows = self.low_start - self.header_words
            words[..., self.header_words : self.low_start, :] = np.reshape(
                plane, (*groups, rows, -1)
            )
            codes = codes & (1 << self.low_bits) - 1
        words[..., self.low_start :, :] = packed(codes, self.low_bits)
        return words

    @property
    def served(self) -> int:
        """How many words of the low plane one of the high plane serves."""
        return self.low_bits // self.high_bits

    def decode(self, words: Array, dtype: DType = F32) -> Array:
        """`[..., groups * words, n]` as `[..., groups * span, n]`."""
        *batch, length, columns = words.shape
        shape = (*batch, length // self.words)
        groups = words.reshape(*shape, self.words, columns)

        def product(*fields: Field) -> Array:
            result = np.ones((), dtype)
            for field in fields:
                bits = unpacked(groups[..., : self.header_words, :], field.bits)
                first = self.places[field] // field.bits
                result = result * field.value(bits[..., first : first + self.count(field), None, :])
            return result

        codes = unpacked(groups[..., self.low_start :, :], self.low_bits)
        if self.high_bits:
            shifts = np.arange(0, self.low_bits, self.high_bits, dtype=U32)[:, None]
            tops = groups[..., self.header_words : self.low_start, None, :] >> shifts
            tops = unpacked(tops, self.low_bits).reshape(codes.shape) & (1 << self.high_bits) - 1
            codes |= tops << self.low_bits
        if self.native:
            codes = codes.astype(f"u{self.native.itemsize}").view(self.native)
        values = np.array(self.table, dtype)[codes] if self.table else codes.astype(dtype)
        values = values.reshape(*shape, self.group, self.block, columns)
        values -= product(OWN_ZERO) if self.own_zeros else self.zero
        values *= product(*self.scale)
        if self.offset:
            values += product(*self.offset)
        return values.reshape(*batch, shape[-1] * self.span, columns)


def packed(values: Array, bits: int) -> Array:
    """Unsigned values of `bits` bits as words, the first lowest."""
    if values.shape[-1] == 1 and values.dtype == U8:  # Neighbours in memory join far faster.
        run = np.ascontiguousarray(values[..., 0])
        while bits < 8:
            pairs = run.view(U16)
            run, bits = (pairs | pairs >> 8 - bits).astype(U8), 2 * bits
        return run.view(U32)[..., None]
    count = WORD_BITS // bits
    words = values[..., ::count, :].astype(U32)
    for place in range(1, count):
        words |= values[..., place::count, :].astype(U32) << np.uint32(place * bits)
    return words


def unpacked(words: Array, bits: int) -> Array:
    shifts = np.arange(0, WORD_BITS, bits, dtype=U32)[:, None]
    fields = words[..., None, :] >> shifts & np.uint32((1 << bits) - 1)
    shape = (*words.shape[:-2], words.shape[-2] * len(shifts), words.shape[-1])
    return np.asarray(fields.reshape(shape))
