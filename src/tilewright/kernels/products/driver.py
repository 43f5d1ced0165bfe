"""The driver: the one loop nest of every product. All that it knows comes from its closure.

A task takes a block of rows and a few panels of columns. It goes through K in blocks, so that the
block of A stays in cache while the panels stream past, each prefetching the next.

A product may have several *parts*, whose results one sink combines: the gate and the values of an
MLP, or the positions in a tile of Winograd's method.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

from tilewright.ir.sizes import Size, maximum, minimum, round_up
from tilewright.kernels.blocks import odd_lines
from tilewright.kernels.launches import CallSite, Work, Worker, is_last_of, poll
from tilewright.kernels.products.cuts import Axis, Cell, Cuts, Grid
from tilewright.kernels.products.multiply import multiplier
from tilewright.kernels.products.sources import Block
from tilewright.kernels.routines import Captures, Closure, Frame, Slot
from tilewright.plans.products import Plan
from tilewright.records import record
from tilewright.runtime.abi import Status
from tilewright.vector.builder import Values
from tilewright.vector.ir import POINTER, STATUS, Value

BLOCKS_PER_POLL = 16

Range: TypeAlias = tuple[Value, Value]
"""A start and a length."""


@record
class Walk:
    """A product's operands, and how it is cut."""

    plan: Plan
    cuts: Cuts
    parts: int
    a: Block
    b: Block
    sink: Closure
    cycles: Size
    together: int = 1
    """How many panels the sink takes at once."""
    is_row_whole: bool = False
    """Whether a single row goes through all the panels of a group at once, and to the sink."""

    def work(self, site: CallSite) -> Work:
        driver, tasks = self.driver(site, keep := Captures())
        return Work(keep.close(driver), tasks, self.cycles)

    def driver(self, site: CallSite, keep: Captures) -> tuple[Driver, Size]:
        """With the number of tasks."""
        plan, cuts = self.plan, self.cuts
        grid, tasks = Grid.of(keep, cuts, plan.instruction, self.cycles)
        driver = Driver(
            grid=grid,
            depth=Axis.of(keep, cuts.depth, maximum(cuts.depth.count, 1)),
            columns=keep.size(cuts.columns),
            width=keep.size(plan.width),
            abreast=keep.size(plan.abreast),
            abreast_of_one=keep.size(self._abreast_of_one),
            parts=keep.size(self.parts),
            a_pitch=keep.size(self.a.pitch),
            itemsize=keep.size(plan.sums.itemsize),
            is_deep=keep.size(self._is_deep),
            together=keep.size(self.together),
            a=keep.closure(self.a.source),
            b=keep.closure(self.b.source),
            sink=keep.closure(self.sink),
            **self.working_room(site, keep),
        )
        return driver, tasks

    def working_room(self, site: CallSite, keep: Captures) -> dict[str, Any]:
        """The driver's fields that depend on the size of a cell, and on the layout of A."""
        plan, cuts = self.plan, self.cuts
        held = maximum(self.together, self._is_deep * cuts.groups.size)
        rows = cuts.most_rows * round_up(held, plan.abreast)
        pitch = odd_lines(maximum(rows, self._abreast_of_one) * plan.width, plan.sums)
        return {
            "totals": keep.size(site.reserve(plan.sums, self.parts * pitch)),
            "pitch": keep.size(pitch),
            "multiply": keep.closure(multiplier(site, plan, self.a, self.b, cuts.most_rows)),
        }

    @property
    def _is_deep(self) -> Size:
        """With one block of K, a panel is finished at once, and the next can take its place."""
        return minimum(maximum(self.cuts.depth.count, 1) - 1, 1)

    @property
    def _abreast_of_one(self) -> Size:
        return self.cuts.groups.size if self.is_row_whole else self.plan.abreast


@record
class Driver(Worker):
    grid: Grid
    depth: Axis
    columns: Size
    width: Size
    abreast: Size
    abreast_of_one: Size
    """How many panels rows take at once, and a single row. Their results lie side by side."""
    parts: Size
    a_pitch: Size
    """The bytes from one part's block of A to the next one's."""
    totals: Size
    pitch: Size
    """The elements from one part's totals to the next one's."""
    itemsize: Size
    is_deep: Size
    """1 if each panel needs totals of its own, and else 0."""
    together: Size
    a: Slot
    b: Slot
    multiply: Slot
    sink: Slot

    def define(self, frame: Frame, arguments: Values) -> Value:
        (task, thread, context), own = (
            arguments,
            (partial(self.fetch, frame), partial(self.finish, frame)),
        )
        with self.grid.cells_of(frame.b, task) as cell:
            self.multiply_cell(frame, cell, thread, context, *own)
        return frame.b.constant(Status.OK, STATUS)

    def fetch(self, frame: Frame, cell: Cell, depth: Range) -> Value:
        return frame.invoke(self.a, 0, cell.item, *cell.rows, *depth, gives=POINTER)

    def finish(self, frame: Frame, cell: Cell, columns: Range, totals: Value) -> None:
        block = totals, self.abreast * self.width, self.pitch
        frame.invoke(self.sink, cell.item, *cell.rows, *columns, *block)

    def multiply_cell(
        self,
        frame: Frame,
        cell: Cell,
        thread: Value,
        context: Value,
        fetch: Callable[[Cell, Range], Value],
        finish: Callable[[Cell, Range, Value], None],
    ) -> None:
        """A joint product has a `fetch` and a `finish` of its own."""
        b, (item, rows, (first, panels)) = frame.b, cell
        width, parts, end = b.size(self.width), b.size(self.parts), first + panels
        abreast = b.select(rows[1] > 1, b.size(self.abreast), b.size(self.abreast_of_one))
        panel_bytes = rows[1] * b.size(self.width * self.itemsize)
        with b.loop(0, b.size(self.depth.count)) as step:
            with b.when(is_last_of(b, step, BLOCKS_PER_POLL)):
                poll(b, thread, context)
            depth, is_last = self.depth.span(b, step), step + 1 >= b.size(self.depth.count)
            a = fetch(cell, depth)
            with b.loop(first, end, abreast) as panel:
                count, column = b.min(abreast, end - panel), panel * width
                columns = column, b.min(count * width, b.size(self.columns) - column)
                waiting = b.arith("rem", panel - first, b.size(self.together))
                held = b.select(b.size(self.is_deep) > 0, panel - first, waiting)
                totals = b.offset(frame.room(self.totals), held * panel_bytes)
                # The next panel at this depth, or the first at the next, or the next task's first.
                wraps = panel + count >= end
                next_panel = b.select(wraps & ~is_last, first, panel + count)
                next_k = b.select(wraps, b.select(is_last, 0, depth[0] + depth[1]), depth[0])
                with b.loop(0, parts) as part:
                    more = part + 1 < parts
                    ahead = b.select(more, column, next_panel * width)
                    place = ahead, 0, b.select(more, depth[0], next_k), 0
                    following = b.select(more, part + 1, 0)
                    upcoming = frame.invoke(self.b, following, item, *place, gives=POINTER)
                    right = frame.invoke(self.b, part, item, *columns, *depth, gives=POINTER)
                    left = b.offset(a, part * b.size(self.a_pitch))
                    to = b.offset(totals, part * b.size(self.pitch * self.itemsize))
                    sizes = rows[1], count, depth[1], step
                    frame.invoke(self.multiply, left, right, to, upcoming, *sizes)
                with b.when(is_last & (wraps | (waiting + count >= b.size(self.together)))):
                    span = column - waiting * width, columns[1] + waiting * width
                    finish(cell, span, b.offset(totals, waiting * panel_bytes * -1))
