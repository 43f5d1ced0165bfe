"""Chooses the fastest number format that a target has within a budget of bits."""

from collections.abc import Iterator
from dataclasses import replace
from math import gcd

from tilewright.ir.dtypes import F32, FLOATS, I8, I16, SIGNED, U8
from tilewright.ir.formats import GRANULE, SCALE_DIGITS, NumberFormat
from tilewright.ir.formats.codings import Coding, Field
from tilewright.ir.formats.rotation import LONGEST_ROTATION
from tilewright.ir.scaled import KEY_BLOCK
from tilewright.targets import ProductInstruction, Target

BLOCK_OF_BITS = {16: 384, 8: 64, 6: 32, 5: 32, 4: 32}
"""The longest that keeps each budget's promise unrotated, where no instruction asks for another."""

PIXEL_BLOCK = 128
"""A pixel's channels have no such outliers as a token's, and are never rotated."""

BLOCK_COST = 24
"""Scaling a block's sums takes about as long as so many of its values."""

SHORTEST_ROTATION = 32


def _instructions(
    target: Target, precision: int, is_unsigned: bool = False
) -> Iterator[ProductInstruction]:
    """Those whose A has the bits that `precision` asks for, the fastest first."""
    found = (x for x in target.scaled_products if 8 * x.left.itemsize >= precision)
    yield from (x for x in found if is_unsigned or x.left != U8)
    yield target.multiply_add(F32)


def _block(depth: int, longest: int, multiple: int = GRANULE) -> int:
    """The length that wastes the least on padding and on scales."""
    lengths = range(min(longest // multiple, -(-depth // multiple)) * multiple, 0, -multiple)
    return min(lengths, key=lambda length: _cost(depth, length))


def _cost(depth: int, block: int) -> int:
    return -(-depth // block) * (block + BLOCK_COST)


def _format(x: ProductInstruction, coding: Coding) -> NumberFormat:
    """Codes that fill a signed operand are stored as that type, and need no widening."""
    fills = coding.bits == 8 * x.right.itemsize and (x.right in SIGNED or x.right in FLOATS)
    return x.format(replace(coding, native=x.right if fills else None))


def format_for_floats(target: Target, precision: int, depth: int) -> NumberFormat:
    """For weights that are narrowed here, and rows of `depth`."""
    x = next(_instructions(target, precision))
    if precision != 8 or x.left != I8 or min(depth, x.block) <= BLOCK_OF_BITS[8]:
        return _unrotated(target, precision, depth, BLOCK_OF_BITS[8], False)
    # The longest rotation that costs no padding.
    rotation = gcd(LONGEST_ROTATION, -(-depth // SHORTEST_ROTATION) * SHORTEST_ROTATION)
    return replace(_format(x, _own(8, _block(depth, x.block, rotation), x)), rotation=rotation)


def format_for_pixels(
    target: Target, precision: int, channels: int, is_unsigned: bool
) -> NumberFormat:
    """The same for an image. If none of it is negative, it needs no bit for the sign."""
    return _unrotated(target, precision, channels, PIXEL_BLOCK, is_unsigned)


def format_for_probabilities(target: Target, precision: int) -> NumberFormat:
    """For an attention's second product, in which they are B, and so may be unsigned bytes."""
    for x in _instructions(target, precision):
        coding = replace(_own(8 * x.right.itemsize, KEY_BLOCK, x), native=x.right)
        if x.right == I16 or (x.right == U8 and x.format(coding).takes_any_values):
            return x.format(coding)
    raise AssertionError("the target has a 16-bit product")


def _unrotated(
    target: Target, precision: int, depth: int, most_bytes: int, is_unsigned: bool
) -> NumberFormat:
    for x in _instructions(target, precision, is_unsigned and precision == 8):
        if precision == 8 * x.right.itemsize:
            longest = min(x.block, most_bytes) if precision == 8 else x.block
            return _format(x, _own(precision, _block(depth, longest), x))
        # Blocks short enough for fewer bits would stall a matrix unit.
        for longest in range(BLOCK_OF_BITS[precision], 0, -GRANULE) if x.unit.computes else ():
            format = _format(x, _few_bits(precision, _block(depth, longest), depth, x))
            if format.takes_any_values:
                return format
    raise AssertionError("f32 takes any weights")


def _own(bits: int, block: int, x: ProductInstruction) -> Coding:
    """With scales that are short enough for a format's `bias`."""
    spare = 24 - SCALE_DIGITS if x.unit.computes else 0
    return Coding(bits, block, scale=(Field("scale", "f32", spare=spare),))


def _few_bits(bits: int, block: int, depth: int, x: ProductInstruction) -> Coding:
    """Below a byte, scales are so many that two share a word, where blocks come in pairs."""
    is_paired = -(-depth // block) % 2 == 0 or block * bits % 32
    if bits < 8 and is_paired:
        return Coding(bits, block, 2, (Field("scale", "bf16"),))
    return _own(bits, block, x)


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
