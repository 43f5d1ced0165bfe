"""How a product is cut into tasks.

It is first cut to suit the caches, into *cells*: one item of the batch, one block of rows and one
group of panels. There are seldom as many cells as would give each thread the same work. So they are
laid end to end, and that line is cut into equal *shares*, between two rows of a cell if need be:

    cells    │    144 rows    │    144 rows    │    144 rows    │
    shares   │  thread 0  │  thread 1  │  thread 2  │  thread 3 │

A task is one cell of a share, or the part of it that the share has. A share that crosses
from one cell to the next fetches the panels of both. Where that does not pay, the blocks of rows
are forgotten: each *column*, which is all the rows of one item and one group, is cut among the same
number of threads, and any others stay idle.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from tilewright.ir.sizes import Size, maximum, minimum, round_up
from tilewright.kernels.blocks import Blocks, team_for
from tilewright.kernels.routines import Captures
from tilewright.records import record
from tilewright.targets import ProductInstruction
from tilewright.vector.builder import Values
from tilewright.vector.ir import Arith, Value
from tilewright.vector.symbolic import SizeBuilder

CROSSING_ROWS = 12
"""Going on to another cell means fetching other panels, which takes as long as so many rows."""

FEWEST_ROWS = 4
"""In the average share. Fewer would leave the microkernel too few sums."""

MANY_CELLS = 16
"""A thread with so many gains too little from a share of exactly the right size."""


@record
class Cuts:
    items: Size
    rows: Blocks
    most_rows: Size
    columns: Size
    groups: Blocks
    """Of panels."""
    depth: Blocks
    """Of the steps of K."""


class Cell(NamedTuple):
    item: Value
    rows: tuple[Value, Value]
    panels: tuple[Value, Value]


@record
class Axis:
    """`Blocks`, in a routine's terms."""

    total: Size
    size: Size
    count: Size

    @staticmethod
    def of(keep: Captures, blocks: Blocks, count: Size) -> Axis:
        return Axis(*map(keep.size, (blocks.total, blocks.size, count)))

    def span(self, b: SizeBuilder, number: Value) -> tuple[Value, Value]:
        start = number * b.size(self.size)
        return start, b.min(b.size(self.size), b.size(self.total) - start)


@record
class Grid:
    """The cells and the shares, in a routine's terms."""

    items: Size
    rows: Axis
    groups: Axis
    shares: Size
    tasks: Size
    granule: Size
    """A share ends at a multiple of so many rows."""

    @staticmethod
    def of(
        keep: Captures, cuts: Cuts, instruction: ProductInstruction, cycles: Size
    ) -> tuple[Grid, Size]:
        """With the number of tasks."""
        granule = instruction.granule
        columns, rows = cuts.items * cuts.groups.count, cuts.rows
        most = columns * (rows.total // max(FEWEST_ROWS, granule))
        shares = maximum(minimum(team_for(cycles), most), 1)
        tasks = round_up(columns * rows.count, shares)
        axes = (Axis.of(keep, x, x.count) for x in (rows, cuts.groups))
        sizes = map(keep.size, (shares, tasks, granule))
        return Grid(keep.size(cuts.items), next(axes), next(axes), *sizes), tasks

    @contextmanager
    def cells_of(self, b: SizeBuilder, task: Value) -> Iterator[Cell]:
        """A loop over what a task has of each cell."""
        shares = b.size(self.shares)
        rows, groups, tasks = map(b.size, (self.rows.count, self.groups.count, self.tasks))
        cells, whole = b.size(self.items) * rows * groups, b.size(self.rows.size)
        first, top, last, bottom = b.branch(
            (shares > 1) & (tasks < shares * MANY_CELLS),
            lambda: b.branch(
                self._is_worth_crossing(b, cells, _pinned(b, shares)),
                lambda: self._part_of_share(b, task, _pinned(b, shares)),
                lambda: self._part_of_column(b, task, cells, _pinned(b, shares)),
            ),
            lambda: [task, b.constant(0), b.min(task, cells - 1), whole],
        )
        with b.loop(first, last + 1) as cell:
            line = cell / groups
            item = line / rows
            start, count = self.rows.span(b, line - item * rows)
            low = b.select(cell > first, 0, top)
            high = b.min(b.select(cell < last, count, bottom), b.size(self.rows.total) - start)
            with b.when(low < high):
                panels = self.groups.span(b, cell - line * groups)
                yield Cell(item, (start + low, high - low), panels)

    def _item_weight(self) -> Size:
        """A cell weighs its rows times its panels."""
        return (self.rows.total + CROSSING_ROWS * self.rows.count) * self.groups.total

    def _is_worth_crossing(self, b: SizeBuilder, cells: Value, shares: Value) -> Value:
        """Whether shares that cross between cells are shorter than the longest that does not."""
        each = b.max(shares / b.size(self.items * self.groups.count), 1)
        rows = (b.size(self.rows.total) + each - 1) / each
        longest = rows * b.size(minimum(self.groups.size, self.groups.total))
        return (cells > shares) | (b.size(self.items * self._item_weight()) < longest * shares)

    def _part_of_column(self, b: SizeBuilder, task: Value, cells: Value, shares: Value) -> Values:
        """As `_part_of_share`, with rows that count from the column's first cell.

        There are no fewer shares than cells, so none has more rows than a block.
        """
        groups, granule = b.size(self.groups.count), b.size(self.granule)
        each = shares / (b.size(self.items) * groups)
        column = task / each
        cell = column + column / groups * groups * (b.size(self.rows.count) - 1)
        granules = (b.size(self.rows.total) + granule - 1) / _pinned(b, granule)
        top, bottom = (granules * (task - column * each + n) / each * granule for n in (0, 1))
        return [cell, top, b.min(cell, cells - 1), bottom]

    def _part_of_share(self, b: SizeBuilder, task: Value, shares: Value) -> Values:
        """Its first cell and the row at which it starts there, and the same for its end."""
        each = b.size(self.tasks) / shares
        share = task / each
        turn = task - share * each
        (first, top), (last, bottom) = (self._locate(b, n, shares) for n in (share, share + 1))
        count = last - first + b.min(bottom, 1)
        start, stop = (first + count * n / each for n in (turn, turn + 1))
        top = b.select(start > first, 0, top)
        whole = b.size(self.rows.size)
        return [start, top, stop - 1, b.select(stop > last, b.min(bottom, whole), whole)]

    def _locate(self, b: SizeBuilder, share: Value, shares: Value) -> tuple[Value, Value]:
        """The cell and the row at which a share starts."""
        blocks, panels = b.size(self.rows.count), b.size(self.groups.total)
        item_weight = b.size(self._item_weight())
        place = b.size(self.items) * item_weight * share / shares

        def enter(weight: Value) -> Value:
            """The number of the part that `place` is in, which then counts from its start."""
            nonlocal place
            number = place / weight
            place = place - number * weight
            return number

        item = enter(item_weight)
        block = enter((b.size(self.rows.size) + CROSSING_ROWS) * panels)
        group = enter((self.rows.span(b, block)[1] + CROSSING_ROWS) * b.size(self.groups.size))
        granule = b.size(self.granule)
        row = enter(self.groups.span(b, group)[1] * granule) * granule
        return (item * blocks + block) * b.size(self.groups.count) + group, row


def _pinned(b: SizeBuilder, x: Value) -> Value:
    """A copy in the current branch, so that the builder hoists no division that follows from it."""
    return b.perform(Arith("add"), [x, b.constant(0)], [x.type])[0]
