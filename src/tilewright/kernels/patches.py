"""Stages a block of a convolution's patches: the one part of im2col that a task needs.

A patch is copied in runs of elements that are neighbours in the image: the channels of a tap, or
a whole line of taps. Only the runs that touch the padding pay for it.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tilewright.ir import ops
from tilewright.ir.convolution import Patches
from tilewright.ir.dtypes import DType
from tilewright.ir.graph import Node
from tilewright.ir.indexing import Index, unflatten
from tilewright.ir.sizes import Size, ceil_div, known_le, maximum, minimum
from tilewright.kernels.images import Image
from tilewright.kernels.task import Task
from tilewright.vector.ir import Value
from tilewright.vector.symbolic import SizeBuilder


def stage_patches(
    task: Task,
    node: Node,
    group: Size,
    rows: tuple[Size, Size],
    columns: tuple[Size, Size],
    to: Value,
    stride: Size,
    dtype: DType,
) -> None:
    """As `matrices.stage`, for the matrix of one group."""
    b, op, (padded,) = task.b, node.op, node.operands
    assert isinstance(op, Patches)
    image, last = Image.of(task, padded, dtype), padded.rank - 2
    inputs, width = padded.shape[-1] // op.groups, b.let(op.counts[-1])
    joined = op.groups == op.dilations[-1] == 1 and _is_dense(image.data)
    taps = op.window[-1] if joined else 1
    run = taps * inputs
    with (
        _pieces(b, rows, width) as (line, first, stop),
        _pieces(b, columns, run) as (number, low, high),
    ):
        pixel = tuple(map(b.let, unflatten(line, (padded.shape[0], *op.counts[:-1]))))
        tap = tuple(map(b.let, unflatten(number * taps, op.window)))
        with b.each(stop, first, width) as x:
            corner = (*pixel, x, *tap, group * inputs)
            *outer, start, channel = image.unpadded(ops.Windows.source_index(op, corner, ()))
            destination = b.at(
                to, (line * width + x - rows[0]) * stride + number * run - columns[0], dtype
            )

            def write(low: Size, high: Size, element: Callable[[Size], Value]) -> tuple[()]:
                _cover(
                    task,
                    low,
                    high,
                    lambda j: task.elements.store(element(j), destination, j, dtype),
                )
                return ()

            def read(j: Size) -> Value:
                step, offset = unflatten(j, (taps, inputs))
                index: Index = (*outer, start + step, channel + offset)
                return image.read(index)

            def at_border() -> tuple[()]:
                write(low, high, lambda _: image.fill)
                if taps != 1:
                    with b.when(image.holds(line_of_taps)):
                        begin = b.let(maximum(low, -start * inputs))
                        end = minimum(high, (image.data.shape[last] - start) * inputs)
                        write(begin, b.let(maximum(end, begin)), read)
                return ()

            line_of_taps = list(enumerate(outer[1:], 1))
            if image.data is padded:
                write(low, high, read)
            else:
                inside = image.holds([*line_of_taps, (last, start), (last, start + taps - 1)])
                b.branch(inside, lambda: write(low, high, read), at_border)


def _is_dense(node: Node) -> bool:
    """Whether its elements lie in memory in row-major order."""
    return _is_dense(node.operands[0]) if isinstance(node.op, ops.Reshape) else not node.operands


@contextmanager
def _pieces(
    b: SizeBuilder, span: tuple[Size, Size], size: Size
) -> Iterator[tuple[Size, Size, Size]]:
    """Loops over the pieces of `size` that a span touches, with the span's bounds within each."""
    start, end = span[0], span[0] + span[1]
    with b.each(b.let(ceil_div(end, size)), b.let(start // size)) as number:
        low = 0 if start % size == 0 else b.let(maximum(start - number * size, 0))
        high = size if end % size == 0 else b.let(minimum(end - number * size, size))
        yield number, low, high


def _cover(task: Task, low: Size, high: Size, visit: Callable[[Size], None]) -> None:
    """Visits `low <= j < high`. The last vector overlaps the one before, which beats a mask."""
    b, elements, count = task.b, task.elements, high - low
    width = elements.width
    if isinstance(count, int):
        width = min(width, 1 << max(count, 1).bit_length() - 1)

    def by_vectors() -> tuple[()]:
        with b.each(b.let(ceil_div(count, width))) as i:
            start = b.let(minimum(low + i * width, high - width))
            elements.across(width, lambda j: visit(start + j))
        return ()

    def by_elements() -> tuple[()]:
        with b.each(high, low) as j:
            visit(j)
        return ()

    if known_le(width, count):
        by_vectors()
    else:
        b.branch(b.size(count) >= width, by_vectors, by_elements)
