"""How the operands of a scaled product are stored, and why none of its sums can overflow.

Each row of A and each column of B is cut into blocks along K. The values of two blocks are
multiplied and summed as they are, and the result joins the f32 total once, times the two scales.
`codings` says how B lies in 32-bit words. A block of A is these words:

    the scale
    if B's values have a `zero`, the sum that takes it back out, plus the format's `bias`
    if B has offsets, the sum of the block as a float, which they multiply
    the values, `ways` to a word

Where a word of B holds several steps of the instruction, step `j` takes value `j` of each of the
word's `ways` fields. A's values are put in that order, so that B's stay in the order of K.
"""

import math
from functools import cached_property

from tilewright.ir.dtypes import F32, FLOATS, I8, U8, DType, extremes, short_name
from tilewright.ir.formats.codings import WORD_BITS, Coding
from tilewright.ir.sizes import Size
from tilewright.records import record

GRANULE = 16
"""Every block is a multiple of this, the most lanes that a vector of floats has."""

FLOAT_LARGEST = 2.0**14
"""What a block of narrow floats is scaled to, which leaves them most of their exponents."""

ROUNDER = 1.5 * 2**23
ROUNDER_BITS = 0x4B400000
"""The floats near it are the integers, so its bits plus a small `n` are those of `ROUNDER + n`."""

SCALE_DIGITS = 22
"""A scale with no more significant bits can be multiplied by `ROUNDER` exactly."""

LONGEST_BIASED = 128


@record
class Limits:
    """What a block's values keep within. Its scale is the least that makes them do so."""

    largest: float
    norm: float = math.inf
    """On their L2 norm before rounding."""
    by_halves: bool = False
    """Whether `norm` holds for each half: the even pairs of values, and the odd ones."""
    by_pairs: bool = False
    """Whether `largest` holds for the sum of each pair too."""


@record
class NumberFormat:
    left: DType
    """What the instruction takes from A. If that is f32, A stays as it is and has no headers."""
    right: DType
    """What it takes from B."""
    coding: Coding
    """How B is stored. Its codes are widened to `right` in registers."""
    halves: bool = False
    """Whether the instruction keeps two 16-bit sums in a word, and not one of 32 bits."""
    rotation: int = 0
    """The length of the runs of K that both operands are rotated in, if they are."""
    addable: bool = False
    """Whether values keep to half of their range, so that one of A and one of B can be added."""

    def __repr__(self) -> str:
        return f"{short_name(self.left)}*{self.coding}{' rotated' * bool(self.rotation)}"

    @property
    def block(self) -> int:
        return self.coding.block

    @property
    def narrows_left(self) -> bool:
        return self.left != F32

    @property
    def ways(self) -> int:
        """How many values one step of the instruction takes from each operand."""
        return WORD_BITS // (8 * self.left.itemsize)

    @property
    def steps_per_word(self) -> int:
        """Of B."""
        return WORD_BITS // (self.ways * self.coding.low_bits)

    @property
    def is_verbatim(self) -> bool:
        """Whether the instruction takes B's words as they are stored."""
        coding = self.coding
        return self.steps_per_word == 1 and not (coding.table or coding.own_zeros)

    @property
    def zero(self) -> int:
        """What stands for 0 among the values that the instruction takes from B."""
        coding = self.coding
        if coding.native or (coding.table and self.right == I8):
            return 0
        return 1 << coding.value_bits - (not coding.own_zeros)

    @property
    def left_header(self) -> int:
        return 1 + (self.zero != 0) + bool(self.coding.offset) if self.narrows_left else 0

    @property
    def left_words(self) -> int:
        return self.left_header + self.block // self.ways

    @property
    def left_order(self) -> list[int]:
        """Which element comes at each place, among those that one word of B is multiplied by."""
        steps = self.steps_per_word
        return [way * steps + step for step in range(steps) for way in range(self.ways)]

    @property
    def keeps_order(self) -> bool:
        """Whether each of A's values stands for the element at its own place."""
        return self.steps_per_word == 1 and not self.rotation

    def left_places(self, row: Size, k: Size) -> tuple[Size, Size]:
        """Where an element's value and its scale lie, if its row starts at word `row`.

        Each counts in its own type.
        """
        start = row + k // self.block * self.left_words
        return (start + self.left_header) * self.ways + k % self.block, start

    @property
    def _sums(self) -> tuple[int, int]:
        """The most that one sum holds, and how many terms it has."""
        return (2**15 - 1, self.block // 2) if self.halves else (2**31 - 1, self.block)

    @property
    def _largest_term(self) -> float:
        bits, is_lopsided = (
            self.coding.value_bits,
            self.coding.own_zeros or self.coding.native == U8,
        )
        farthest = (1 << bits) - 1 if is_lopsided else 1 << bits - 1
        return extremes(self.left)[1] * farthest

    @property
    def takes_any_values(self) -> bool:
        """Whether the sums fit with every value at its extreme, as a model's own may be."""
        capacity, terms = self._sums
        return self.left in FLOATS or terms * self._largest_term <= capacity

    @property
    def bias(self) -> int:
        """What a short block's sum starts from, so that it ends as a float with no conversion.

        One FMA then takes `ROUNDER` back out and scales the sum, with a single rounding.
        """
        if self.left in FLOATS or self.halves or self.block > LONGEST_BIASED:
            return 0
        is_exact = sum(field.digits for field in self.coding.scale) <= SCALE_DIGITS
        return ROUNDER_BITS if is_exact and self.block * self._largest_term < ROUNDER / 3 else 0

    @cached_property
    def limits(self) -> tuple[Limits, Limits]:
        """Of A and of B.

        By Cauchy and Schwarz, a sum is at most the product of its two L2 norms. Sums wrap, so only
        their true values must fit, and B's `zero` does not count.
        """
        left = FLOAT_LARGEST if self.left in FLOATS else extremes(self.left)[1]
        right = FLOAT_LARGEST if self.coding.native in FLOATS else (1 << self.coding.bits - 1) - 1
        if self.addable:
            left, right = left // 2, right // 2
        if self.takes_any_values:
            return Limits(left), Limits(right)
        capacity, terms = self._sums
        assert self.steps_per_word == 1, f"{self} can overflow"
        # Rounding adds at most a half to each value, and the norm itself is a little inexact.
        norm = 0.999 * math.sqrt(capacity) - 0.5 * math.sqrt(terms)
        # The instruction with halves saturates the sum of each pair of products.
        return Limits(left, norm, self.halves, self.halves), Limits(right, norm, self.halves)
