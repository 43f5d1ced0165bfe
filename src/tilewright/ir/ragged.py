"""Ragged rows: the tokens that are kept of a padded batch, end to end.

A *packed* tensor has the axes of the padded one, as a batch of one long item. So
`[batch, heads, length, size]` becomes `[1, heads, count, size]`, and an op that treats each token
alone needs no change.
"""

from __future__ import annotations

from collections.abc import Iterable
from enum import IntEnum
from typing import NamedTuple

from tilewright.ir import functions as fn
from tilewright.ir import ops
from tilewright.ir.axes import Order, permute, places
from tilewright.ir.builder import Builder, run_time_symbol
from tilewright.ir.dtypes import I64
from tilewright.ir.functions import Combiner
from tilewright.ir.graph import Node
from tilewright.ir.sizes import Shape, Size


class Side(IntEnum):
    """Of an attention. The result goes with the queries, and the values with the keys."""

    QUERIES = 0
    KEYS = 1

    @staticmethod
    def of(operand: int) -> Side:
        return Side.KEYS if operand else Side.QUERIES

    @property
    def operands(self) -> tuple[int, ...]:
        return (1, 2) if self is Side.KEYS else (0,)

    def __repr__(self) -> str:
        return self.name.lower()


class Digit(NamedTuple):
    """Sees `axis` as `[outer, size, inner]`, and stands for the middle."""

    axis: int
    size: Size
    inner: Size = 1


class Tokens(NamedTuple):
    """Where a tensor has its items and their positions. One axis may hold both, or heads too."""

    items: Digit | None
    """None if there is just one."""
    positions: Digit

    @staticmethod
    def in_heads(shape: Shape, items: Size) -> Tokens:
        """For an operand or the result of an attention."""
        first = None if items == 1 else Digit(0, items, shape[0] // items)
        return Tokens(first, Digit(len(shape) - 2, shape[-2]))

    @property
    def digits(self) -> tuple[Digit, ...]:
        return (self.items, self.positions) if self.items else (self.positions,)

    @staticmethod
    def of(digits: Iterable[Digit | None]) -> Tokens | None:
        """The inverse of `digits`, unless one is missing."""
        found = list(digits)
        *items, positions = found
        return Tokens(next(iter(items), None), positions) if positions and all(found) else None

    def packed(self, shape: Shape, count: Size) -> Shape:
        sizes = list(shape)
        for digit in self.digits:
            sizes[digit.axis] //= digit.size
        sizes[self.positions.axis] *= count
        return tuple(sizes)

    def apart(self, shape: Shape) -> tuple[Shape, Order]:
        """`shape` with an axis for each digit, and the order that puts those first."""
        sizes: list[Size] = []
        axes: dict[Digit, int] = {}
        for axis, rest in enumerate(shape):
            within = [x for x in self.digits if x.axis == axis]
            if within and within[0].inner % (within[-1].inner * within[-1].size) != 0:
                within.reverse()
            for digit in within:
                outer = rest // (digit.size * digit.inner)
                sizes += [digit.size] if outer == 1 else [outer, digit.size]
                axes[digit], rest = len(sizes) - 1, digit.inner
            sizes += [] if within and rest == 1 else [rest]
        first = [axes[x] for x in self.digits]
        return tuple(sizes), (*first, *(i for i in range(len(sizes)) if i not in first))


class Rows(NamedTuple):
    """The tables that say which tokens are kept."""

    offsets: Node
    """`[items, length + 1]`: how many rows come before each position, and before the item's end."""
    places: Node
    """`[count]`: the `item * length + position` of each row."""

    @staticmethod
    def of(b: Builder, kept: Node) -> Rows:
        """From a boolean `[items, length]`."""
        ones = b.pad(b.cast(kept, I64), (0, 1), (0, 0))
        sums = b.emit(ops.Scan(Combiner.SUM, 0), b.reshape(ones, (ones.type.count,)))
        last = b.index(b.pad(sums, [1], [0]), 0, ones.type.count)  # There may be no item.
        b.emit(ops.BindSize(total := run_time_symbol(), kept.type.count), last)
        places = b.emit(ops.TruePositions(total), b.reshape(kept, (kept.type.count,)))
        return Rows(b.reshape(sums, ones.shape), places)

    @property
    def items(self) -> Size:
        return self.offsets.shape[0]

    @property
    def length(self) -> Size:
        return self.offsets.shape[1] - 1

    @property
    def total(self) -> Size:
        return self.places.shape[0]

    def kept(self, b: Builder) -> Node:
        return b.apply(fn.LT, *(b.slice(self.offsets, 1, i, self.length) for i in (0, 1)))

    def pack(self, b: Builder, x: Node, tokens: Tokens) -> Node:
        split, order = tokens.apart(x.shape)
        rest = permute(split, order)[len(tokens.digits) :]
        rows = b.transpose(viewed(b, x, split), order)
        rows = b.take(viewed(b, rows, (self.items * self.length, *rest)), self.places, 0)
        rows = viewed(b, rows, (*[1] * bool(tokens.items), *rows.shape))
        packed = b.transpose(rows, places(range(len(order)), order))
        return viewed(b, packed, tokens.packed(x.shape, self.total))

    def unpack(self, b: Builder, x: Node, tokens: Tokens, shape: Shape, shown: Node) -> Node:
        """A tensor of `shape`, with zeros but where `shown`, which holds only for kept tokens."""
        split, order = tokens.apart(shape)
        first, rest = order[: len(tokens.digits)], order[len(tokens.digits) :]
        sizes = (*[1] * bool(tokens.items), self.total, *permute(split, rest))
        back = places(range(len(order)), order)
        rows = b.transpose(viewed(b, x, permute(sizes, back)), order)
        rows = viewed(b, rows, sizes[len(first) - 1 :])
        # A token that is left out gets the row before it, and -1 is a valid index too.
        numbers = b.sub(b.slice(self.offsets, 1, 1, self.length), 1)
        spread = b.take(rows, numbers, 0)
        spread = b.select(b.broadcast(shown, spread.shape, [0, 1]), spread, 0)
        return viewed(b, b.transpose(viewed(b, spread, permute(split, order)), back), shape)


def viewed(b: Builder, x: Node, shape: Shape) -> Node:
    """A reshape that needs no check."""
    return x if x.shape == shape else b.emit(ops.Reshape(shape), x)


def shape_in_items(shape: Shape, items: Size) -> Shape:
    """That of an attention's operand, with the items on an axis of their own and then the heads."""
    if len(shape) > 2 and shape[0] == items:
        return shape
    return (1, *shape) if items == 1 else (items, shape[0] // items, *shape[1:])


def in_items(b: Builder, x: Node, items: Size) -> Node:
    return viewed(b, x, shape_in_items(x.shape, items))
