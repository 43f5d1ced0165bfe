"""Kernels whose elements depend on one another: scans, scatters and the search for true ones."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext

from tilewright.ir import ops
from tilewright.ir.access import through_views, variables
from tilewright.ir.dtypes import BOOL, I64, working_type
from tilewright.ir.graph import Node
from tilewright.ir.indexing import Index, coordinates, flatten, split_linear, unflatten
from tilewright.ir.sizes import Shape, Size, maximum, minimum, product
from tilewright.kernels.blocks import Blocks, Span, short_tasks, team_for
from tilewright.kernels.launches import Launch
from tilewright.kernels.scalars import pointwise
from tilewright.kernels.task import TRIPS_PER_POLL, Task
from tilewright.plans.kernels import ScanKernel, ScatterKernel, TruePositionsKernel
from tilewright.records import record
from tilewright.vector.builder import Values
from tilewright.vector.ir import Value

BLOCK = 32
"""How many elements are tested at once, in the hope that none needs a closer look."""

SEARCH_CYCLES = 16
"""About what it costs a scatter's task to find that an update is another's."""


@record
class Line:
    """The elements along one axis of a node, and of its operand."""

    task: Task
    node: Node
    before: Index
    after: Index

    def read(self, position: Size) -> Value:
        index = (*self.before, position, *self.after)
        return self.task.elements.value(self.node.operands[0], index)

    def write(self, position: Size, value: Value) -> None:
        self.task.write(self.node, (*self.before, position, *self.after), value)


def for_each_line(
    task: Task, node: Node, axis: int, visit: Callable[[Line], None], in_lanes: bool = False
) -> Size:
    """Gives the number of tasks. With `in_lanes`, lines run side by side in a vector."""
    b, (x,) = task.b, node.operands
    others = x.shape[:axis] + x.shape[axis + 1 :]
    outer, columns = (others[:-1], others[-1]) if in_lanes else (others, 1)
    blocks = Blocks(columns, task.elements.accumulator_width(columns))
    chunks = short_tasks(product(outer) * blocks.count, x.type.count)
    first, count = chunks.span(b, task.index)
    with b.each(first + count, first, chunks.total) as unit:
        start, width = blocks.span(b, unit % blocks.count)

        def visit_column(column: Size) -> None:
            index = unflatten(unit // blocks.count, outer) + (start + column,) * in_lanes
            visit(Line(task, node, index[:axis], index[axis:]))

        task.elements.down(width, visit_column, columns)
    return chunks.count


def any_among(task: Task, count: Size, test: Callable[[Size], Value]) -> Value:
    """Whether `test` holds at any of `count` positions, which it sees a vector at a time."""
    elements = task.elements
    none = elements.filled(False, BOOL, elements.width)
    (found,) = elements.fold_across(count, elements.width, [none], lambda i, x: [x[0] | test(i)])
    return task.b.any(found)


def emit_scan(task: Task, kernel: ScanKernel) -> Launch:
    node = kernel.anchor
    assert isinstance(node.op, ops.Scan)
    b, axis, combiner, dtype = task.b, node.op.axis, node.op.combiner, working_type(node.dtype)

    def scan(line: Line) -> None:
        def advance(position: Size, carried: Values) -> Values:
            task.poll_at(b.size(position))
            total = pointwise.apply(b, combiner.value, carried[0], line.read(position))
            line.write(position, total)
            return [total]

        start = task.elements.filled(combiner.identity(dtype), dtype)
        b.fold_each(node.shape[axis], [start], advance)

    tasks = for_each_line(task, node, axis, scan, in_lanes=axis < node.rank - 1)
    return task.finish(tasks, node.type.count * 2)


def emit_true_positions(task: Task, kernel: TruePositionsKernel) -> Launch:
    """Every position goes to the next free slot, which only a true one keeps."""
    node, b = kernel.anchor, task.b
    line, blocks = Line(task, node, (), ()), Blocks(node.operands[0].shape[0], BLOCK)
    (slots,) = node.shape

    def search(number: Size, held: Values) -> Values:
        task.poll_at(b.size(number))
        start, count = blocks.span(b, number, BLOCK)

        def note(i: Size, held: Values) -> Values:
            with b.when(held[0] < b.size(slots)):
                line.write(b.name(held[0], slots), b.size(start + i))
            return [held[0] + b.convert(line.read(start + i), I64)]

        found = any_among(task, count, lambda i: line.read(start + i))
        return b.branch(found, lambda: b.fold_each(count, held, note), lambda: held)

    b.fold_each(blocks.count, [b.constant(0)], search)
    return task.finish(1, 1)


def emit_scatter(task: Task, kernel: ScatterKernel) -> Launch:
    """A task copies some rows, and then goes through all updates for those that land in them.

    So the updates of one element keep their order.
    """
    node, (address,) = kernel.anchor, task.outputs[kernel.anchor]
    assert isinstance(node.op, ops.Scatter)
    b, elements, dtype = task.b, task.elements, node.dtype
    (data, updates, *indices), combiner = node.operands, node.op.combiner
    is_level, update_rows = _is_level(indices[:-1]), product(updates.shape[:-1])
    cycles = data.type.count // 2 + 2 * updates.type.count
    repeated = SEARCH_CYCLES * (update_rows if is_level else updates.type.count)
    wanted = minimum(team_for(cycles), cycles // maximum(repeated, 1))
    bands = Blocks.even(maximum(product(node.shape[:-1]), 1), wanted)
    first, count = bands.span(b, task.index)

    def copy(index: Index) -> None:
        elements.store(elements.value(data, index), address, flatten(index, node.shape), dtype)

    def is_own(index: Index) -> Value:
        row = b.size(flatten(elements.checked_index(data, indices, index)[:-1], node.shape[:-1]))
        return (row >= b.size(first)) & (row < b.size(first + count))

    def update(index: Index) -> None:
        with nullcontext() if is_level else b.when(is_own(index)):
            offset = flatten(elements.checked_index(data, indices, index), node.shape)
            value = elements.value(updates, index)
            if combiner:
                old = elements.load(address, offset, dtype)
                value = pointwise.apply(b, combiner.value, old, value)
            elements.store(value, address, offset, dtype)

    own_rows = first, b.let(minimum(count, product(node.shape[:-1])))
    _in_order(task, node.shape, own_rows, copy, in_lanes=True)
    in_lanes, wanted_row = is_level and _lands_side_by_side(indices), is_own if is_level else None
    _in_order(task, updates.shape, (0, update_rows), update, in_lanes, wanted_row)
    return task.finish(bands.count, cycles)


def _in_order(
    task: Task,
    shape: Shape,
    rows: Span,
    visit: Callable[[Index], None],
    in_lanes: bool,
    is_wanted: Callable[[Index], Value] | None = None,
) -> None:
    """`is_wanted` is asked about the first element of a row."""
    b, pieces = task.b, Blocks(product(shape[-1:]), TRIPS_PER_POLL)
    with b.each(sum(rows), rows[0], product(shape[:-1])) as row, b.each(pieces.count) as piece:
        task.poll_at(b.size(row), 64)
        with b.when(b.size(piece) > 0):
            task.poll()
        start, length = pieces.span(b, piece)

        def at(column: Size) -> Index:
            return (*unflatten(row, shape[:-1]), column)[: len(shape)]

        with b.when(is_wanted(at(0))) if is_wanted else nullcontext():
            if in_lanes:
                task.elements.across(length, lambda j: visit(at(start + j)), pieces.total)
            else:
                task.elements.each(length, lambda j: visit(at(start + j)))


def _is_level(indices: Sequence[Node]) -> bool:
    """Whether each stays the same along a row of the updates."""

    def varies(source: Node) -> bool:
        index = coordinates("i", source.shape)
        return bool(index) and index[-1] in variables(through_views(source, index)[1])

    return not any(map(varies, indices))


def _lands_side_by_side(indices: Sequence[Node]) -> bool:
    """Whether the last index rises in ones along a row of the updates, so that none collide."""
    if not indices or not (index := coordinates("i", indices[-1].shape)):
        return False
    last, place = through_views(indices[-1], index)
    linear = isinstance(last.op, ops.Iota) and split_linear(place[0], index[-1])
    return bool(linear and linear[1] == 1)
