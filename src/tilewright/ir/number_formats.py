"""How the operands of a scaled product are stored, and why none of its sums can overflow.

Each row of A and each column of B is cut into blocks along K. A block is a run of 32-bit words: a
header, then its values. The values of two blocks are multiplied and summed as they are, and the
result joins the f32 total once, times the two scales.

| Operand | Header | Values |
|---|---|---|
| A | The scale; then, if B has a `zero`, the sum that takes it back out | `ways` to a word |
| B | The scale; then, with `own_zeros`, what moves the block's zero to `zero` | `bits` each |

Where a word of B holds several steps of the instruction, step `j` takes value `j` of each of the
word's `ways` fields. A's values are put in that order, so that B's stay in the order of K.
"""

import math
from functools import cached_property

from tilewright.ir.dtypes import F32, FLOATS, SIGNED, DType, extremes, short_name
from tilewright.records import record

WORD_BITS = 32

FLOAT_LARGEST = 2.0**14
"""What a block of narrow floats is scaled to, which leaves them most of their exponents."""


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
    block: int
    bits: int
    """Of a stored value of B, which is widened to `right` in registers."""
    own_zeros: bool = False
    """Whether each block of B has a zero point of its own."""
    halves: bool = False
    """Whether the instruction keeps two 16-bit sums in a word, and not one of 32 bits."""

    def __repr__(self) -> str:
        kind = "f" if self.stores_floats else "i"
        return f"{short_name(self.left)}*{kind}{self.bits}/{self.block}"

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
        return WORD_BITS // (self.ways * self.bits)

    @property
    def is_signed(self) -> bool:
        """Whether B's values are stored as they are, with no `zero`."""
        return self.steps_per_word == 1 and (self.right in SIGNED or self.right in FLOATS)

    @property
    def stores_floats(self) -> bool:
        return self.is_signed and self.right in FLOATS

    @property
    def zero(self) -> int:
        """What stands for 0 among B's values."""
        if self.is_signed:
            return 0
        return 1 << self.bits if self.own_zeros else 1 << self.bits - 1

    @property
    def left_header(self) -> int:
        return 1 + (self.zero != 0) if self.narrows_left else 0

    @property
    def right_header(self) -> int:
        return 1 + self.own_zeros

    @property
    def left_words(self) -> int:
        return self.left_header + self.block // self.ways

    @property
    def right_words(self) -> int:
        return self.right_header + self.block * self.bits // WORD_BITS

    @property
    def left_order(self) -> list[int]:
        """Which element comes at each place, among those that one word of B is multiplied by."""
        steps = self.steps_per_word
        return [way * steps + step for step in range(steps) for way in range(self.ways)]

    @property
    def _sums(self) -> tuple[int, int]:
        """The most that one sum holds, and how many terms it has."""
        return (2**15 - 1, self.block // 2) if self.halves else (2**31 - 1, self.block)

    @property
    def takes_any_values(self) -> bool:
        """Whether the sums fit with every value at its extreme, as a model's own may be."""
        capacity, terms = self._sums
        farthest = (1 << self.bits) - 1 if self.own_zeros else 1 << self.bits - 1
        return self.left in FLOATS or terms * extremes(self.left)[1] * farthest <= capacity

    @cached_property
    def limits(self) -> tuple[Limits, Limits]:
        """Of A and of B.

        By Cauchy and Schwarz, a sum is at most the product of its two L2 norms. Sums wrap, so only
        their true values must fit, and B's `zero` does not count.
        """
        left = FLOAT_LARGEST if self.left in FLOATS else extremes(self.left)[1]
        right = FLOAT_LARGEST if self.stores_floats else (1 << self.bits - 1) - 1
        if self.takes_any_values:
            return Limits(left), Limits(right)
        capacity, terms = self._sums
        assert self.steps_per_word == 1, f"{self} can overflow"
        # Rounding adds at most a half to each value, and the norm itself is a little inexact.
        norm = 0.999 * math.sqrt(capacity) - 0.5 * math.sqrt(terms)
        # The instruction with halves saturates the sum of each pair of products.
        return Limits(left, norm, self.halves, self.halves), Limits(right, norm, self.halves)
