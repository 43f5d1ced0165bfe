"""The source of a convolution's patches: the one block of im2col that a task needs.

A patch is copied in runs of elements that are neighbours in the image: the channels of a tap, or
a whole line of taps. Only the runs that touch the padding pay for it.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from tilewright.ir import ops
from tilewright.ir.convolution import Patches
from tilewright.ir.dtypes import DType
from tilewright.ir.graph import Node
from tilewright.ir.indexing import unflatten
from tilewright.ir.sizes import Size, bounds, ceil_div, ints, known_le, maximum, minimum, product
from tilewright.kernels.blocks import pieces
from tilewright.kernels.formulas import ANY_LENGTH
from tilewright.kernels.matrices import Alignment
from tilewright.kernels.products.sources import Block, Depth, Source, Staging
from tilewright.kernels.routines import Captures, Frame
from tilewright.kernels.scalars import conversions
from tilewright.kernels.windows.images import Image, Pixels, dense_input, sliding, without_padding
from tilewright.records import record
from tilewright.vector.builder import Values
from tilewright.vector.ir import Value

MOST_UNROLLED = 6

FEW_CHANNELS = 32
"""Copying so few takes a third longer unless their number is fixed, so that it can be unrolled."""


def patches_source(
    staging: Staging, patches: Patches, padded: Node, is_rare: bool = False
) -> Block:
    """An item is a group. For one that `is_rare`, no code is specialised."""
    keep, inputs = Captures(), padded.shape[-1] // patches.groups
    length = product(patches.window) * inputs
    is_plain = not is_rare and patches.groups == patches.dilations[-1] == 1
    is_dense = is_plain and dense_input(without_padding(padded)) is not None
    is_few = not is_rare and is_dense and known_le(inputs, FEW_CHANNELS)
    if is_few and isinstance(length, int) and length <= ints([staging.row])[0]:
        staging = replace(staging, alignment=Alignment(1, 1, length))
    windows = sliding(keep, patches)
    if is_few:
        windows = replace(windows, window=tuple(map(keep.unless_fixed, patches.window)))
    routine = StagedPatches(
        Image.of(staging.site, keep, padded),
        windows,
        keep.unless_fixed(inputs) if is_few else keep.size(inputs),
        is_dense,
        staging.depth(keep, length),
        staging.element,
        staging.room(keep),
        keep.size(staging.row),
    )
    return staging.staged_rows(keep.close(routine), length)


@record
class StagedPatches(Source):
    image: Image
    windows: ops.Windows
    inputs: Size
    """The channels of a group."""
    is_dense: bool
    """Whether the taps in a line of a window follow one another in memory."""
    depth: Depth
    dtype: DType
    room: Size
    stride: Size

    def define(self, frame: Frame, arguments: Values) -> Value:
        b, op, inputs, dtype, stride = frame.b, self.windows, self.inputs, self.dtype, self.stride
        group, first_row, rows = map(b.name, arguments[1:4])
        columns, to = self.depth.span(frame, *arguments[4:]), frame.room(self.room)
        image, step, width = Pixels(frame, self.image), op.strides[-1], op.counts[-1]
        taps = op.window[-1] if self.is_dense else 1
        run, size = taps * inputs, self.image.sides[-1]

        def converted(value: Value) -> Value:
            return value if self.image.dtype == dtype else conversions.cast(b, value, dtype)

        with (
            pieces(b, (first_row, rows), width) as (line, first, stop),
            pieces(b, columns, run) as (number, low, high),
        ):
            pixel = tuple(map(b.let, unflatten(line, (ANY_LENGTH, *op.counts[:-1]))))
            tap = tuple(map(b.let, unflatten(number * taps, op.window)))
            *outer, origin = image.unpadded(op.source_index((*pixel, 0, *tap), ()))
            base = b.at(to, (line * width - first_row) * stride + number * run - columns[0], dtype)

            def write(x: Size, low: Size, high: Size, element: Callable[[Size], Value]) -> None:
                row, store = b.at(base, x * stride, dtype), frame.elements.store
                _cover(frame, low, high, run, lambda j: store(element(j), row, j, dtype))

            def read(x: Size, j: Size) -> Value:
                start = image.address((*outer, origin + x * step))
                return converted(frame.elements.load(start, group * inputs + j, self.image.dtype))

            # The pixels whose run is all inside the image.
            in_line = image.holds(outer[1:])
            begin = b.let(minimum(maximum(ceil_div(-origin, step), first), stop))
            beyond = maximum(minimum((size - taps - origin) // step + 1, stop), begin)
            end = b.name(b.select(in_line, b.size(beyond), b.size(begin)))
            with b.each(stop - (end - begin), first) as i:
                x = b.name(b.select(b.size(i) < b.size(begin), b.size(i), b.size(i + end - begin)))
                write(x, low, high, lambda _: converted(image.fill))
                if taps != 1:
                    with b.when(in_line):
                        start = origin + x * step
                        left = b.let(maximum(low, -start * inputs))
                        right = b.let(maximum(minimum(high, (size - start) * inputs), left))
                        write(x, left, right, partial(read, x))
            with b.each(end, begin, width) as inner:
                write(inner, low, high, partial(read, inner))
        return to


def _cover(frame: Frame, low: Size, high: Size, most: Size, visit: Callable[[Size], None]) -> None:
    """Visits `low <= j < high`, within `most`. A last vector that overlaps beats a masked one."""
    b, elements, count = frame.b, frame.elements, high - low
    width = 1 << int(max(min(bounds(most)[1], elements.width), 1)).bit_length() - 1

    def vector(start: Size) -> None:
        elements.across(width, lambda j: visit(start + j))

    def by_vectors() -> tuple[()]:
        others = b.let(maximum(count - 1, 0) // width)
        if isinstance(others, int) and others < MOST_UNROLLED:
            for i in range(others):
                vector(low + i * width)
        else:
            with b.each(others) as number:
                vector(low + number * width)
        vector(b.let(high - width))
        return ()

    def by_elements() -> tuple[()]:
        with b.each(high, low) as j:
            visit(j)
        return ()

    if known_le(width, count):
        by_vectors()
    else:
        b.branch(b.size(count) >= width, by_vectors, by_elements)
