"""Gaussian elimination. A task reduces one matrix at a time, in its scratch memory."""

from tilewright.ir.algorithms.elimination import Eliminate
from tilewright.ir.indexing import Index, unflatten
from tilewright.ir.sizes import Size, ceil_div, product
from tilewright.kernels.blocks import short_tasks
from tilewright.kernels.launches import Launch
from tilewright.kernels.task import Task
from tilewright.plans.kernels import EliminationKernel
from tilewright.vector.builder import Values
from tilewright.vector.ir import Type, Value

_PIVOTS_PER_POLL = 16


class _Rows:
    """A matrix, with the identity to its right for an inverse, and zeros up to whole vectors."""

    def __init__(self, task: Task, kernel: EliminationKernel) -> None:
        assert isinstance(kernel.anchor.op, Eliminate)
        self.task, self.b, self.inverts = task, task.b, kernel.anchor.op.inverts
        (self.source,), self.dtype = kernel.anchor.operands, kernel.anchor.dtype
        self.size, self.lanes = self.source.shape[-1], task.target.lanes(self.dtype)
        self.vectors = ceil_div(self.size * (1 + self.inverts), self.lanes)
        self.pitch, self.vector = self.vectors * self.lanes, Type(self.dtype, (self.lanes,))
        self.room = task.scratch(self.dtype, self.size * self.pitch)

    def at(self, row: Size, column: Size) -> Value:
        return self.b.at(self.room, row * self.pitch + column, self.dtype)

    def element(self, row: Size, column: Size) -> Value:
        return self.b.load(Type(self.dtype), self.at(row, column))

    def fill(self, item: Index) -> None:
        b, elements = self.b, self.task.elements
        with b.each(self.size) as i:
            with b.each(self.vectors) as j:
                b.store(b.constant(0, self.vector), self.at(i, j * self.lanes))

            def copy(j: Size) -> None:
                value = elements.value(self.source, (*item, i, j))
                elements.store(value, self.at(i, 0), j, self.dtype)

            elements.across(self.size, copy)
            if self.inverts:
                b.store(b.constant(1, Type(self.dtype)), self.at(i, self.size + i))

    def pivot_row(self, k: Size) -> Size:
        """From row `k` down, the one whose element in that column is largest, or is NaN."""
        b = self.b

        def compare(i: Value, best: Values) -> Values:
            size = abs(self.element(b.name(i), k))
            wins = (size > best[1]) | b.is_nan(size)
            return b.select(wins, i, best[0]), b.select(wins, size, best[1])

        start = b.size(k), b.constant(0, Type(self.dtype))
        return b.name(b.fold(b.size(k), b.size(self.size), 1, start, compare)[0])

    def clear_column(self, k: Size, determinant: Values) -> Values:
        b, best, first = self.b, self.pivot_row(k), self.b.let(k // self.lanes)
        pivot = self.element(best, k)
        with b.each(self.vectors, first) as j:
            places = self.at(k, j * self.lanes), self.at(best, j * self.lanes)
            upper, lower = (b.load(self.vector, place) for place in places)
            b.store(upper, places[1])
            b.store(lower / pivot, places[0])
        for start, stop in [(0, k)] * self.inverts + [(k + 1, self.size)]:
            with b.each(stop, start) as i:
                factor = -self.element(i, k)
                with b.each(self.vectors, first) as j:
                    own, top = (b.load(self.vector, self.at(row, j * self.lanes)) for row in (i, k))
                    b.store(b.fma(factor, top, own), self.at(i, j * self.lanes))
        self.task.poll_at(b.size(k), _PIVOTS_PER_POLL)
        signed = b.select(b.size(best) > b.size(k), -pivot, pivot)
        # After a pivot of 0, the rest of the matrix is not finite.
        return [b.select(b.compare("eq", determinant[0], 0), 0, determinant[0] * signed)]


def emit_elimination(task: Task, kernel: EliminationKernel) -> Launch:
    b, elements, node, rows = task.b, task.elements, kernel.anchor, _Rows(task, kernel)
    batch, size = rows.source.shape[:-2], rows.size
    tasks = short_tasks(product(batch), cycles := product(batch) * size * size * (rows.vectors + 4))
    first, count = tasks.span(b, task.index)
    with b.each(first + count, first) as number:
        item = unflatten(number, batch)
        rows.fill(item)
        (determinant,) = b.fold_each(size, [b.constant(1, Type(node.dtype))], rows.clear_column)
        if rows.inverts:
            with b.each(size) as i:
                right = rows.at(i, size)
                elements.across(
                    size,
                    lambda j: task.write(node, (*item, i, j), elements.load(right, j, node.dtype)),
                )
        else:
            task.write(node, item, determinant)
    return task.finish(tasks.count, cycles)
