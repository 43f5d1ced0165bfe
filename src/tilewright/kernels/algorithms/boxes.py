"""Pooling over boxes. A task takes one box, and lanes hold channels."""

from collections.abc import Callable, Sequence
from functools import partial

from tilewright.ir.algorithms.boxes import PoolBoxes
from tilewright.ir.dtypes import I64
from tilewright.ir.graph import Node
from tilewright.ir.indexing import Index, unflatten
from tilewright.ir.sizes import Size, minimum
from tilewright.kernels.blocks import Blocks
from tilewright.kernels.launches import Launch
from tilewright.kernels.matrices import Matrix
from tilewright.kernels.scalars import pointwise
from tilewright.kernels.sinks import Epilogue
from tilewright.kernels.task import Task
from tilewright.plans.kernels import BoxKernel
from tilewright.vector.ir import INDEX, Value

MOST_CHANNELS = 256
TYPICAL_TAPS = 16
TAPS_PER_POLL = 1 << 12


def emit_boxes(task: Task, kernel: BoxKernel) -> Launch:
    b, elements, node = task.b, task.elements, kernel.anchor
    assert isinstance(node.op, PoolBoxes)
    (boxes, height, width, depth), dtype, combiner = node.shape, node.dtype, node.op.combiner
    image, down, across = node.operands[0], node.operands[1:4], node.operands[4:]
    combine = partial(pointwise.apply, b, combiner.value)
    channels, most = Blocks(depth, MOST_CHANNELS), (height * width, minimum(depth, MOST_CHANNELS))
    box, part = map(b.let, unflatten(task.index, (boxes, channels.count)))
    first, count = channels.span(b, part)
    block = task.scratch(dtype, most[0] * most[1])
    taken = task.scratch(I64, 1)
    b.store(b.constant(0), taken)

    def pool(number: Size) -> None:
        i, j = map(b.let, unflatten(number, (height, width)))

        def put(c: Size, value: Value) -> None:
            elements.store(value, block, number * most[1] + c, dtype)

        def take(line: Size, column: Size, weight: Value) -> None:
            def add(c: Size) -> None:
                term = weight * elements.value(image, (line, column, first + c))
                term = b.select(b.compare("eq", weight, 0), 0, term)
                put(c, combine(elements.load(block, number * most[1] + c, dtype), term))

            elements.across(count, add, depth)
            taps = b.load(INDEX, taken)
            b.store(taps + 1, taken)
            task.poll_at(taps, TAPS_PER_POLL)

        def take_line(line: Size, weight: Value) -> None:
            _each_tap(
                task, across, (box, j), image.shape[1], lambda x, w: take(line, x, weight * w)
            )

        start = combiner.identity(dtype)
        elements.across(count, lambda c: put(c, elements.filled(start, dtype)), depth)
        _each_tap(task, down, (box, i), image.shape[0], take_line)

    elements.each(most[0], pool)
    result, epilogue = Matrix.any_of(node, 1), Epilogue.of(task.body, node)
    sink = task.keep.closure(epilogue.sink(task.site, result, MOST_CHANNELS, most[0] * most[1]))
    task.invoke(sink, box, 0, most[0], first, count, block, most[1], 0)
    return task.finish(boxes * channels.count, node.type.count * TYPICAL_TAPS // elements.width)


def _each_tap(
    task: Task, axis: Sequence[Node], part: Index, size: Size, visit: Callable[[Size, Value], None]
) -> None:
    """Visits the position and the weight of each tap that a bin uses, along an axis of `size`."""
    b, elements, (positions, weights, counts) = task.b, task.elements, axis

    def visit_tap(tap: Size) -> None:
        position = elements.checked_position(elements.value(positions, (*part, tap)), size)
        visit(position, elements.value(weights, (*part, tap)))

    used = b.min(b.max(elements.value(counts, part), 0), b.size(positions.shape[2]))
    elements.each(b.name(used, positions.shape[2] + 1), visit_tap)
