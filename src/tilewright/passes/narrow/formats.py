"""Chooses the fastest number format that a target has within a budget of bits."""

from collections.abc import Iterator
from dataclasses import replace

from tilewright.ir.dtypes import F32, FLOATS, SIGNED
from tilewright.ir.formats import NumberFormat
from tilewright.ir.formats.codings import Coding, Field
from tilewright.ir.sizes import ceil_div, ints, round_up
from tilewright.targets import ProductInstruction, Target

GRANULE = 16
"""Every block is a multiple of this, the most lanes that a vector of floats has."""

BLOCK_OF_BITS = {16: 384, 8: 64, 6: 32, 5: 32, 4: 32}
"""The longest that keeps each budget's promise, where no instruction asks for another."""

BLOCK_COST = 24
"""Scaling a block's sums takes about as long as so many of its values."""


def _instructions(target: Target, precision: int) -> Iterator[ProductInstruction]:
    """Those whose A has the bits that `precision` asks for, the fastest first."""
    yield from (x for x in target.scaled_products if 8 * x.left.itemsize >= precision)
    yield target.multiply_add(F32)


def _block(depth: int, longest: int) -> int:
    """The length that wastes the least on padding and on scales."""
    lengths = range(min(longest, ints([round_up(depth, GRANULE)])[0]), 0, -GRANULE)
    return min(
        lengths, key=lambda length: ints([ceil_div(depth, length)])[0] * (length + BLOCK_COST)
    )


def _format(x: ProductInstruction, coding: Coding) -> NumberFormat:
    """Codes that fill a signed operand are stored as that type, and need no widening."""
    fills = coding.bits == 8 * x.right.itemsize and (x.right in SIGNED or x.right in FLOATS)
    return x.format(replace(coding, native=x.right if fills else None))


def format_for_floats(target: Target, precision: int, depth: int) -> NumberFormat:
    """For weights that are narrowed here, in runs of `depth`."""
    for x in _instructions(target, precision):
        if precision == 8 * x.right.itemsize:
            return _format(x, Coding(precision, _block(depth, x.block)))
        # Blocks short enough for fewer bits would stall a matrix unit.
        for longest in range(BLOCK_OF_BITS[precision], 0, -GRANULE) if x.unit.computes else ():
            format = _format(x, _few_bits(precision, _block(depth, longest), depth))
            if format.takes_any_values:
                return format
    raise AssertionError("f32 takes any weights")


def _few_bits(bits: int, block: int, depth: int) -> Coding:
    """Below a byte, scales are so many that two share a word, where blocks come in pairs."""
    is_paired = -(-depth // block) % 2 == 0 or block * bits % 32
    if bits < 8 and is_paired:
        return Coding(bits, block, 2, (Field("scale", "bf16"),))
    return Coding(bits, block)


def format_for_codes(target: Target, precision: int, *codings: Coding) -> NumberFormat:
    """For weights that the model has quantised: the first of `codings` that fits the fastest."""
    for x in _instructions(target, precision):
        for coding in codings if x.unit.computes else ():
            has_room = coding.value_bits + coding.own_zeros <= 8 * x.right.itemsize
            if has_room and (format := _format(x, coding)).takes_any_values:
                return format
    raise AssertionError("f32 takes any weights")


def codings_of_blocks(bits: int, block: int, own_zeros: bool) -> list[Coding]:
    """Those that hold such blocks exactly, by cutting each into equal parts. The longest first."""
    lengths = range(min(block, max(BLOCK_OF_BITS.values())), 0, -GRANULE)
    return [Coding(bits, x, own_zeros=own_zeros) for x in lengths if block % x == 0]


def speed_of(target: Target, precision: int) -> float:
    """About how many times faster than in f32 a large product runs."""
    return next(_instructions(target, precision)).speed
