"""The depthwise convolution, in which each output channel reads one input channel.

Lanes hold channels. A strip of neighbouring pixels accumulates in registers, so that they share
the loads of the weights, and of the inputs where their windows overlap.
"""

from functools import partial

from tilewright.ir.composites import Conv
from tilewright.ir.dtypes import working_type
from tilewright.ir.graph import Node
from tilewright.ir.indexing import Index, unflatten
from tilewright.ir.sizes import Size, bounds, ceil_div, product
from tilewright.kernels import formats
from tilewright.kernels.blocks import Blocks
from tilewright.kernels.epilogue import Epilogue
from tilewright.kernels.images import Image
from tilewright.kernels.matrices import Matrix
from tilewright.kernels.task import Launch, Task
from tilewright.vector.builder import Values
from tilewright.vector.ir import Type, Value

STRIP = 8
MOST_GROUPS = 256
MOST_UNROLLED_TAPS = 9
TASK_CYCLES = 8192


def emit_depthwise(task: Task, node: Node) -> Launch:
    b, elements, conv, (x, w) = task.b, task.elements, node.op, node.operands
    assert isinstance(conv, Conv)
    dtype, (*lines, width, channels) = working_type(node.dtype), node.shape
    multiplier, width = channels // conv.groups, b.let(width)
    image, (epilogue,) = Image.of(task, x, dtype), Epilogue.all_of(task.body, [node])
    strips = Blocks(node.shape[-2], int(max(min(bounds(width)[1], STRIP), 1)))
    groups = Blocks(conv.groups, min(conv.groups, MOST_GROUPS))
    most = (strips.size, groups.size * multiplier)
    block = task.scratch(dtype, product(most))

    cycles = node.type.count * (product(w.shape[:-2]) + 8) // elements.width
    grid = (*lines, strips.count, groups.count)
    chunks = Blocks.even(product(grid), ceil_div(cycles, TASK_CYCLES), 1)
    first, length = chunks.span(b, task.index)
    with b.each(first + length, first) as unit:
        *line, strip, part = map(b.let, unflatten(unit, tuple(map(b.let, grid))))
        pixels, (first_group, count) = strips.span(b, strip), groups.span(b, part)

        def accumulate(copy: Size, group: Size) -> None:
            pixel, channel = (*line, pixels[0]), first_group + group
            totals = _strip(image, node, pixel, strips.size, channel, channel * multiplier + copy)
            for i, total in enumerate(totals):
                elements.store(total, block, i * most[1] + group * multiplier + copy, dtype)

        with b.each(multiplier) as copy:
            elements.across(count, partial(accumulate, copy), conv.groups)
        result = Matrix(node, lambda i, j: (*line, i, j), node.shape[-2], channels)
        columns = (first_group * multiplier, count * multiplier)
        epilogue.emit(task, result, pixels, columns, most, {node: block}, dtype)
    return task.finish(chunks.count, cycles)


def _strip(
    image: Image, node: Node, first: Index, length: Size, channel: Size, output: Size
) -> Values:
    """The results for `length` pixels from `first` on, even if the line ends sooner."""
    b, elements, conv, (x, w) = image.task.b, image.task.elements, node.op, node.operands
    assert isinstance(conv, Conv)
    assert isinstance(length, int)
    windows, across = conv.windows(x.shape, w.shape), w.shape[-3]
    unrolled = across if isinstance(across, int) and 0 < across <= MOST_UNROLLED_TAPS else 1

    def advance(step: Size, carried: Values) -> Values:
        *outer, start = unflatten(step * unrolled, windows.window)
        totals, inputs = list(carried), dict[Index, Value]()
        for tap in ((*outer, start + k) for k in range(unrolled)):
            weight = formats.cast(b, elements.value(w, (*tap, 0, output)), image.dtype)
            for i in range(length):
                index = windows.source_index((*first[:-1], first[-1] + i, *tap, channel), x.shape)
                if index not in inputs:
                    inputs[index] = image.element(index)
                totals[i] = b.fma(inputs[index], weight, totals[i])
        return totals

    zero = b.constant(0, Type(image.dtype, (elements.lanes.width,) if elements.lanes else ()))
    return b.fold_each(product(windows.window) // unrolled, [zero] * length, advance)
