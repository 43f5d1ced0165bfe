"""The driver: the one loop nest of every product. All that it knows comes from its closure.

A task takes a block of rows and a few panels of columns. It goes through K in blocks, so that the
block of A stays in cache while the panels stream past, each prefetching the next.

A product may have several *parts*, whose results one sink combines: the gate and the values of an
MLP, or the positions in a tile of Winograd's method.
"""

from tilewright.ir.sizes import Size, maximum, minimum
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


def walk(
    site: CallSite,
    plan: Plan,
    cuts: Cuts,
    parts: int,
    a: Block,
    b: Block,
    sink: Closure,
    cycles: Size,
) -> Work:
    keep, steps, itemsize = Captures(), maximum(cuts.depth.count, 1), plan.sums.itemsize
    # With one block of K, a panel is finished at once, and the next can take its place.
    is_deep = minimum(steps - 1, 1)
    abreast = cuts.groups.size if b.pitch != 0 else 1
    area = maximum(cuts.most_rows * (1 + is_deep * (cuts.groups.size - 1)), abreast) * plan.width
    pitch = odd_lines(area, plan.sums)
    grid, tasks = Grid.of(keep, cuts, plan.instruction, cycles)
    driver = Driver(
        grid=grid,
        depth=Axis.of(keep, cuts.depth, steps),
        columns=keep.size(cuts.columns),
        width=keep.size(plan.width),
        abreast=keep.size(abreast),
        parts=keep.size(parts),
        a_pitch=keep.size(a.pitch),
        totals=keep.size(site.reserve(plan.sums, parts * pitch)),
        pitch=keep.size(pitch),
        itemsize=keep.size(itemsize),
        is_deep=keep.size(is_deep),
        a=keep.closure(a.source),
        b=keep.closure(b.source),
        multiply=keep.closure(multiplier(site, plan, a, b, cuts.most_rows)),
        sink=keep.closure(sink),
    )
    return Work(keep.close(driver), tasks, cycles)


@record
class Driver(Worker):
    grid: Grid
    depth: Axis
    columns: Size
    width: Size
    abreast: Size
    """How many panels a single row takes at once. Their results then lie side by side."""
    parts: Size
    a_pitch: Size
    """The bytes from one part's block of A to the next one's."""
    totals: Size
    pitch: Size
    """The elements from one part's totals to the next one's."""
    itemsize: Size
    is_deep: Size
    """1 if each panel needs totals of its own, and else 0."""
    a: Slot
    b: Slot
    multiply: Slot
    sink: Slot

    def define(self, frame: Frame, arguments: Values) -> Value:
        with self.grid.cells_of(frame.b, arguments[0]) as cell:
            self._multiply_cell(frame, cell, *arguments[1:])
        return frame.b.constant(Status.OK, STATUS)

    def _multiply_cell(self, frame: Frame, cell: Cell, thread: Value, context: Value) -> None:
        b, (item, rows, (first, panels)) = frame.b, cell
        width, parts, end = b.size(self.width), b.size(self.parts), first + panels
        abreast = b.select(rows[1] > 1, 1, b.size(self.abreast))
        with b.loop(0, b.size(self.depth.count)) as step:
            with b.when(is_last_of(b, step, BLOCKS_PER_POLL)):
                poll(b, thread, context)
            depth, is_last = self.depth.span(b, step), step + 1 >= b.size(self.depth.count)
            a = frame.invoke(self.a, 0, item, *rows, *depth, gives=POINTER)
            with b.loop(first, end, abreast) as panel:
                count, column = b.min(abreast, end - panel), panel * width
                columns = column, b.min(count * width, b.size(self.columns) - column)
                held = (panel - first) * rows[1] * b.size(self.width * self.is_deep * self.itemsize)
                totals = b.offset(frame.room(self.totals), held)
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
                with b.when(is_last):
                    frame.invoke(self.sink, item, *rows, *columns, totals, width, self.pitch)
