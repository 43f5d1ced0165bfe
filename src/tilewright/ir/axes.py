"""What an op does to axes, said once for every pass that moves something through ops.

It is what linalg's indexing maps say. For `[batch, m, k] @ [batch, k, n]`, the operands' axes run
with the result's `(0, 1, None)` and `(0, None, 2)`. So a slice of the result's rows needs only that
slice of the first operand, and a transpose of the batch axes passes through both.
"""

from collections.abc import Collection, Iterable
from typing import NamedTuple, TypeAlias, TypeVar

T = TypeVar("T")

Order: TypeAlias = tuple[int, ...]
"""Putting `x` in order `p` means `transpose(x, p)`."""

Partners: TypeAlias = tuple[int | None, ...]
"""For each axis of an operand, the axis of the result that it runs with, if there is one."""


class AxisMap(NamedTuple):
    operands: tuple[Partners, ...]
    mixed: Collection[int] = ()
    """The result's axes along which an element depends on other positions, as in a softmax."""
    pinned: int = 0
    """So many last axes of each tensor have a meaning by their place, and cannot be permuted."""

    def parallel(self, axis: int) -> dict[int, int]:
        """By operand, the axis whose each position makes just that position of the result's `axis`.

        The other operands are the same for all positions. It is empty if positions are not apart.
        """
        operands = () if axis in self.mixed else self.operands
        return {i: partners.index(axis) for i, partners in enumerate(operands) if axis in partners}


def alike(ranks: Iterable[int], mixed: Collection[int] = ()) -> AxisMap:
    """Each operand has the result's axes, or is a scalar."""
    return AxisMap(tuple([tuple(range(rank)) for rank in ranks]), mixed)


def permute(items: tuple[T, ...], order: Order) -> tuple[T, ...]:
    return tuple([items[axis] for axis in order])


def places(axes: Iterable[int], order: Order) -> Order:
    """Where `axes` stand in `order`. So it is also the transpose from `order` to another order."""
    return tuple(map(order.index, axes))
