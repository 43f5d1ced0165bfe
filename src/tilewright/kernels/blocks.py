"""Cutting work into blocks and tasks. The cuts may depend on the threads, but no result does."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeAlias

from tilewright.ir.dtypes import DType
from tilewright.ir.sizes import Size, Symbol, ceil_div, known_le, maximum, minimum, round_up
from tilewright.records import record
from tilewright.vector.symbolic import SizeBuilder

THREADS = Symbol("?threads")
"""How many threads the run may use."""

TEAM_CYCLES = 4000
"""About what it costs to hand out a launch and to wait for it."""

THREAD_CYCLES = 1000
"""The least work that repays one more thread."""

TASK_CYCLES, LONGEST_TASK = 4096, 16384
"""About the least work that hides the cost of taking a task, and enough to hide it well."""

TASKS_PER_THREAD = 4
"""Enough for the others to make up for a thread that falls behind."""

CACHE_LINE = 64

Span: TypeAlias = tuple[Size, Size]
"""A start and a length."""


@record
class Blocks:
    """`total` elements in blocks of `size`, of which the last may be shorter."""

    total: Size
    size: Size

    @staticmethod
    def even(total: Size, count: Size, multiple: Size = 1) -> Blocks:
        """At most `count` blocks of about equal size."""
        return Blocks(total, round_up(maximum(ceil_div(total, maximum(count, 1)), 1), multiple))

    @property
    def count(self) -> Size:
        if known_le(1, self.total) and known_le(self.total, self.size):
            return 1
        return ceil_div(self.total, self.size)

    def span(self, b: SizeBuilder, number: Size, longest: int | None = None) -> Span:
        """Where a block starts, and its length, which is known to be at most `longest`."""
        if self.count == 1:
            return 0, self.total
        size = b.let(self.size)
        if self.total % self.size == 0:
            return number * size, size
        length = minimum(size, self.total - number * size)
        return number * size, b.let(length, None if longest is None else longest + 1)


def team_for(cycles: Size) -> Size:
    """How many threads so much work repays."""
    return minimum(maximum((cycles - TEAM_CYCLES) // THREAD_CYCLES, 1), THREADS)


def short_tasks(pieces: Size, cycles: Size) -> Blocks:
    """For pieces of work that share nothing, and take so many `cycles` in all.

    Each thread gets the same number of tasks.
    """
    each = cycles // THREADS
    wanted = maximum(minimum(each // TASK_CYCLES, 2 * TASKS_PER_THREAD), each // LONGEST_TASK, 1)
    return Blocks.even(pieces, wanted * team_for(cycles))


def few_tasks(pieces: Size, most: Size, lists: Size, finest: Size) -> Blocks:
    """For pieces that share some work, as the panels of a product share a block of A.

    A task takes up to `most` of them, if that leaves enough tasks. There are so many `lists` of
    pieces, which more than two threads may cut into as many as `finest`.
    """
    wanted = TASKS_PER_THREAD * THREADS
    spare = minimum(
        pieces * lists // minimum(wanted, 2 * TASKS_PER_THREAD), pieces * finest // wanted
    )
    return Blocks(pieces, minimum(maximum(spare, 1), most))


def fewest_tasks(pieces: Size, most: Size, fewest: Size) -> Blocks:
    """For pieces that share much work. A task takes up to `most` of them.

    It takes fewer, down to `fewest`, if the threads then get equal shares.
    """
    needed = ceil_div(pieces, most)
    return Blocks.even(
        pieces, maximum(needed, minimum(round_up(needed, THREADS), pieces // fewest))
    )


def odd_lines(length: Size, dtype: DType) -> Size:
    """A pitch of an odd number of cache lines, so that arrays fall into different sets."""
    line = CACHE_LINE // dtype.itemsize
    return round_up(length, 2 * line) + line


@contextmanager
def pieces(
    b: SizeBuilder, span: Span, size: Size, count: Size | None = None
) -> Iterator[tuple[Size, Size, Size]]:
    """Loops over the pieces of `size` that a span touches, with the span's bounds within each.

    `count` is how many pieces there are in all, if that helps to simplify indices.
    """
    start, end = span[0], span[0] + span[1]
    with b.each(b.let(ceil_div(end, size)), b.let(start // size), count) as number:
        low = 0 if start % size == 0 else b.let(maximum(start - number * size, 0))
        high = size if end % size == 0 else b.let(minimum(end - number * size, size))
        yield number, low, high
