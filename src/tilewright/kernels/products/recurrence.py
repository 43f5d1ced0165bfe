"""A recurrent layer. Each round of the launch is one step, after a first that copies the states.

A *piece* is a panel of hidden units, with all of their gates, so its sums go from the microkernel
straight into the cell. A task has the same pieces in every step, and the pool gives it to the same
thread. It walks them forwards and backwards in turn: weights that do not all fit its cache then
start each step with the part that is still there.
"""

from tilewright.ir.access import through_views
from tilewright.ir.algorithms.recurrence import Recurrence
from tilewright.ir.graph import Node
from tilewright.ir.indexing import flatten
from tilewright.ir.sizes import Size, ceil_div, ints, maximum, minimum
from tilewright.kernels.blocks import THREADS, Blocks, Span
from tilewright.kernels.launches import Launch
from tilewright.kernels.products.one_row import FEWEST_PANELS, MultiplyRow
from tilewright.kernels.products.panels import Left, Panel, multiply
from tilewright.kernels.scalars import pointwise
from tilewright.kernels.task import Task
from tilewright.plans.kernels import RecurrenceKernel
from tilewright.plans.products import MOST_PANELS
from tilewright.targets.tiles import tiled_for
from tilewright.vector.ir import Value

FEW_ROWS, MOST_ROWS = 12, 72
SUMS_IN_FLIGHT = 8
"""The registers of sums that keep the FMAs busy."""

PIECES_PER_POLL = 16


def emit_recurrence(task: Task, kernel: RecurrenceKernel) -> Launch:
    b, layer = task.b, _Layer(task, kernel.anchor)
    _, rounds, batch, hidden = kernel.anchor.shape
    groups, height = Blocks(layer.panels, layer.abreast), layer.instruction.height
    for_threads = minimum(ceil_div(THREADS, groups.count), batch // height)
    blocks = Blocks.even(batch, maximum(ceil_div(batch, MOST_ROWS), for_threads), height)
    pieces, time = groups.count * blocks.count, b.name(task.round(), rounds)
    # With many rows the cache matters less than having tasks that a faster thread can take.
    tasks = minimum(THREADS * ceil_div(batch, FEW_ROWS), pieces)
    first, end = (b.let((task.index + i) * b.let(pieces) // b.let(tasks)) for i in (0, 1))
    with b.each(end, first) as turn:
        task.poll_at(b.size(turn - first), PIECES_PER_POLL)
        is_back = (b.size(time) & 1) > 0
        piece = b.name(b.select(is_back, b.size(first + end - 1 - turn), b.size(turn)))
        group, block = b.let(piece // b.let(blocks.count)), b.let(piece % b.let(blocks.count))
        rows, panels = blocks.span(b, block), groups.span(b, group)
        with b.when(b.size(time) > 0):
            layer.advance(b.name(b.size(time - 1), rounds - 1), rows, panels, is_back)
        with b.when(b.size(time) < 1):
            layer.start(rows, panels)
    cycles = (batch + 3) * hidden * hidden * layer.gates // (2 * layer.instruction.shape.n)
    return task.finish(tasks, cycles, rounds=rounds)


class _Layer:
    def __init__(self, task: Task, node: Node) -> None:
        assert isinstance(node.op, Recurrence)
        self.task, self.b, self.node, self.cell = task, task.b, node, node.op.cell
        self.weights, self.dtype, states = node.operands[0], node.dtype, len(self.cell.outputs)
        self.initial, self.inputs = node.operands[1 : 1 + states], node.operands[1 + states :]
        self.gates, self.panels, self.hidden, self.width = ints(self.weights.shape)
        enough = -(-SUMS_IN_FLIGHT * task.target.lanes(self.dtype) // self.width)
        self.abreast = min(enough, MOST_PANELS) if self.gates == 1 else 1
        """The panels of a gate in one piece. One row of a single gate needs several."""
        self.instruction = tiled_for(task.target.multiply_add(node.dtype), self.width)
        self.history = task.outputs[node][0]
        most_rows = minimum(node.shape[2], MOST_ROWS + self.instruction.height)
        self.sums = task.scratch(self.dtype, MOST_PANELS * most_rows * self.width)

    def _place(self, state: int, time: Size, row: Size, unit: Size) -> Size:
        return flatten((state, time, row, unit), self.node.shape)

    def _units(self, panels: Span) -> Span:
        first = panels[0] * self.width
        if self.hidden % self.width == 0:
            return first, panels[1] * self.width
        return first, self.b.let(minimum(panels[1] * self.width, self.hidden - first))

    def start(self, rows: Span, panels: Span) -> None:
        task, (first, count) = self.task, self._units(panels)
        with self.b.each(rows[0] + rows[1], rows[0]) as row:

            def copy(j: Size) -> None:
                for state, x in enumerate(self.initial):
                    value = task.elements.value(x, (row, first + j))
                    task.write(self.node, (state, 0, row, first + j), value)

            task.elements.across(count, copy)

    def advance(self, step: Size, rows: Span, panels: Span, is_back: Value) -> None:
        task, b, elements = self.task, self.b, self.task.elements
        self._multiply(step, rows, panels, is_back)
        with b.each(panels[1]) as panel, b.each(rows[1]) as i:
            row, (first, count) = rows[0] + i, self._units((panels[0] + panel, 1))

            def update(j: Size) -> None:
                places = (((x + panel) * rows[1] + i) * self.width + j for x in range(self.gates))
                sums = [elements.load(self.sums, place, self.dtype) for place in places]
                states = [
                    elements.load(self.history, self._place(x, step, row, first + j), self.dtype)
                    for x in range(len(self.initial))
                ]
                inputs = [elements.value(x, (step, row, first + j)) for x in self.inputs]
                for state, x in enumerate(pointwise.call(b, self.cell, *sums, *states, *inputs)):
                    task.write(self.node, (state, step + 1, row, first + j), x)

            elements.across(count, update)

    def _panel(self, panel: Size) -> Value:
        stored, index = through_views(self.weights, (0, panel, 0, 0))
        start = self.task.elements.inputs[stored]
        return self.b.at(start, flatten(index, stored.shape), stored.dtype)

    def _multiply(self, step: Size, rows: Span, panels: Span, is_back: Value) -> None:
        """Leaves a block of sums for each gate, or for each panel of the only one."""
        b, dtype, stored, hidden = self.b, self.dtype, self.weights.dtype, self.hidden
        a = b.at(self.history, self._place(0, step, rows[0], 0), dtype)
        first, count = self._panel(panels[0]), self.gates * panels[1]
        pitch = (self.panels if self.gates > 1 else 1) * hidden * self.width * stored.itemsize
        beside = (self._panel(panels[0] + side * self.abreast) for side in (-1, 1))
        next_piece = b.select(is_back, *beside)

        def at_once() -> tuple[()]:
            sizes = 1, pitch, count, hidden, 0
            self.task.call(MultiplyRow(dtype, stored, self.width), a, first, self.sums, *sizes)
            return ()

        def in_turn() -> tuple[()]:
            with b.each(count) as i:
                address, following = (b.at(first, n * pitch) for n in (i, i + 1))
                following = b.select(b.size(i + 1) < b.size(count), following, next_piece)
                left = Left(a, hidden, False, self.instruction)
                panel = Panel(address, stored, self.width, following)
                sums = b.at(self.sums, i * rows[1] * self.width, dtype)
                multiply(self.task, left, panel, sums, rows[1], hidden, 0)
            return ()

        b.branch((b.size(rows[1]) < 2) & (b.size(count) >= FEWEST_PANELS), at_once, in_turn)
