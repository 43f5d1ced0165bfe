"""Kernels whose elements depend on one another: scatters, scans and sorts."""

from tilewright.ir import ops
from tilewright.ir.dtypes import FLOATS, I64, working_type
from tilewright.ir.graph import Node
from tilewright.ir.indexing import Index, flatten, unflatten
from tilewright.ir.sizes import Size, ceil_div, product
from tilewright.kernels import pointwise
from tilewright.kernels.blocks import Blocks
from tilewright.kernels.task import Launch, Task
from tilewright.vector.builder import Builder, Values
from tilewright.vector.ir import INDEX, Type, Value

TASK_ELEMENTS = 4096


def emit_sequential(task: Task) -> Launch:
    ((node, (address,)),) = task.outputs.items()
    if isinstance(node.op, ops.Scatter):
        return _scatter(task, node, address)
    assert isinstance(node.op, ops.Scan | ops.ArgSort)
    axis, shape = node.op.axis, node.shape
    others = shape[:axis] + shape[axis + 1 :]
    chunks = Blocks.even(product(others), ceil_div(node.type.count, TASK_ELEMENTS), 1)
    first, count = chunks.span(task.b, task.index)
    with task.b.each(first + count, first, chunks.total) as number:
        line = _Line(task, node, unflatten(number, others), axis)
        line.scan() if isinstance(node.op, ops.Scan) else line.sort()
    return task.finish(chunks.count, node.type.count * (4 if isinstance(node.op, ops.Scan) else 64))


def _scatter(task: Task, node: Node, address: Value) -> Launch:
    """One task, since updates may land on the same element and their order matters."""
    assert isinstance(node.op, ops.Scatter)
    b, elements, dtype = task.b, task.elements, node.dtype
    data, updates, *indices = node.operands
    with b.each(product(node.shape[:-1])) as row:

        def copy(column: Size) -> None:
            index = (*unflatten(row, node.shape[:-1]), column)
            elements.store(elements.value(data, index), address, flatten(index, node.shape), dtype)

        elements.across(node.shape[-1], copy)
    with b.each(product(updates.shape[:-1])) as row, b.each(product(updates.shape[-1:])) as column:
        index = (*unflatten(row, updates.shape[:-1]), column)[: updates.rank]
        offset = flatten(elements.checked_index(data, indices, index), node.shape)
        value = elements.value(updates, index)
        if node.op.combiner:
            old = elements.load(address, offset, dtype)
            value = pointwise.apply(b, node.op.combiner.value, old, value)
        elements.store(value, address, offset, dtype)
    return task.finish(1, 1)


class _Line:
    """The elements along one axis."""

    def __init__(self, task: Task, node: Node, others: Index, axis: int) -> None:
        self.task, self.node = task, node
        self.before, self.after, self.length = others[:axis], others[axis:], node.shape[axis]

    def read(self, position: Size) -> Value:
        return self.task.elements.value(
            self.node.operands[0], (*self.before, position, *self.after)
        )

    def write(self, position: Size, value: Value) -> None:
        self.task.write(self.node, (*self.before, position, *self.after), value)

    def scan(self) -> None:
        assert isinstance(self.node.op, ops.Scan)
        b, combiner, dtype = self.task.b, self.node.op.combiner, working_type(self.node.dtype)

        def advance(position: Size, carried: Values) -> Values:
            total = pointwise.apply(b, combiner.value, carried[0], self.read(position))
            self.write(position, total)
            return [total]

        b.fold_each(self.length, [b.constant(combiner.identity(dtype), Type(dtype))], advance)

    def sort(self) -> None:
        """A bottom-up merge sort of the positions, between two buffers."""
        assert isinstance(self.node.op, ops.ArgSort)
        b, length, descending = self.task.b, self.task.b.size(self.length), self.node.op.descending
        buffers = [self.task.scratch(I64, self.length) for _ in range(2)]
        with b.loop(0, length) as i:
            b.store(i, b.offset(buffers[0], i, I64))

        def merge_runs(run: Value, source: Value, to: Value) -> None:
            with b.loop(0, length, run * 2) as start:
                middle, end = b.min(start + run, length), b.min(start + run * 2, length)

                def take_one(position: Value, heads: Values) -> Values:
                    left, right = (
                        b.load(INDEX, b.offset(source, b.min(i, end - 1), I64)) for i in heads
                    )
                    x, y = (self.read(b.name(i, self.length)) for i in (left, right))
                    overtakes = _is_below(b, x, y) if descending else _is_below(b, y, x)
                    use_right = (heads[1] < end) & ((heads[0] >= middle) | overtakes)
                    b.store(b.select(use_right, right, left), b.offset(to, position, I64))
                    moved = b.convert(use_right, I64)
                    return heads[0] + 1 - moved, heads[1] + moved

                b.fold(start, end, 1, [start, middle], take_one)

        def double(level: Value, carried: Values) -> Values:
            run = b.constant(1) << level

            def merge() -> Values:
                merge_runs(run, *carried)
                return carried[::-1]

            return b.branch(run < length, merge, lambda: carried)

        order = b.fold(0, 48, 1, buffers, double)[0]
        with b.each(self.length) as position:
            self.write(position, b.load(INDEX, b.at(order, position, I64)))


def _is_below(b: Builder, x: Value, y: Value) -> Value:
    return (x < y) | (b.is_nan(y) & ~b.is_nan(x)) if x.dtype in FLOATS else x < y
