"""The input of a convolution or a pool, whose padding exists only in the indices."""

from __future__ import annotations

from collections.abc import Iterable
from functools import reduce

from tilewright.ir import ops
from tilewright.ir.access import before_reshapes, through_views
from tilewright.ir.dtypes import F32, I64, U64, DType, working_type
from tilewright.ir.formats import NumberFormat
from tilewright.ir.graph import Node
from tilewright.ir.indexing import Index, coordinates, flatten
from tilewright.ir.scaled import Widen
from tilewright.ir.sizes import Shape, Size, ceil_div, ints, round_up
from tilewright.kernels.blocks import Span
from tilewright.kernels.formulas import ANY_LENGTH, Formula, Tracer, at_index, formula_of
from tilewright.kernels.launches import CallSite
from tilewright.kernels.routines import Captures, Frame, InScratch, Slot
from tilewright.records import record
from tilewright.vector.ir import POINTER, Type, Value

LOCATED_AT_ONCE = 8


def without_padding(node: Node) -> Node:
    return node.operands[0] if isinstance(node.op, ops.Pad) else node


def dense_input(node: Node) -> Node | None:
    """The input that holds its elements in row-major order. Indices may then overrun an axis."""
    return stored if isinstance((stored := before_reshapes(node)).op, ops.Input) else None


def table_line(pixels: Size) -> Size:
    """How many addresses `Pixels.locate` writes for so many pixels."""
    return round_up(pixels, LOCATED_AT_ONCE)


@record
class Image:
    """`[n, *space, channels]`, surrounded by `fill` as far as anyone looks.

    Tokenization has seen to it that the channels of each pixel lie side by side in memory.
    """

    address: Slot | InScratch
    dtype: DType
    offset: Size
    """Of a pixel."""
    sides: Shape
    before: Shape
    """The padding at the start of each axis of space."""
    fill: Formula | None
    """None stands for 0."""
    blank: Size
    """Room for one pixel of `fill`."""
    format: NumberFormat | None = None
    """That of its pixels, if they are narrow."""

    @staticmethod
    def of(site: CallSite, keep: Captures, node: Node) -> Image:
        data, fill = without_padding(node), None
        before: Shape = (0,) * node.rank
        if isinstance(node.op, ops.Pad):
            before, value = node.op.before, node.operands[1]
            is_zero = isinstance(value.op, ops.Constant) and not any(value.op.value.tobytes())
            fill = None if is_zero else formula_of(site, keep, value, ())
        format = None
        if isinstance(data.op, Widen):
            format, (data,) = data.op.format, data.operands
        pixel = (*coordinates("i", (ANY_LENGTH,) * (data.rank - 1)), 0)
        address: Slot | InScratch
        if site.band and before_reshapes(data) is site.band.node:
            address = InScratch(keep.size(site.band.origin))
            offset = site.band.offset(data.shape, pixel)
        elif stored := dense_input(data):
            address, offset = keep.word(site.inputs[stored]), flatten(pixel, data.shape)
        else:
            pixel = (*coordinates("i", data.shape[:-1]), 0)
            stored, index = through_views(data, pixel)
            address, offset = keep.word(site.inputs[stored]), flatten(index, stored.shape)
        return Image(
            address=address,
            dtype=data.dtype,
            offset=Tracer(site, keep, pixel).offset(offset),
            sides=tuple(map(keep.size, data.shape[1:-1])),
            before=tuple(map(keep.signed, before[1:-1])),
            fill=fill,
            blank=keep.size(site.reserve(data.dtype, data.shape[-1])),
            format=format,
        )


class Pixels:
    """Finds an image's pixels within a routine."""

    def __init__(self, frame: Frame, image: Image) -> None:
        self.b, self.elements, self.image = frame.b, frame.elements, image
        self.start, self.blank = frame.address(image.address), frame.room(image.blank)
        self.fill = self.b.constant(0, Type(F32 if image.format else working_type(image.dtype)))
        if image.fill:
            self.fill = self.elements.value(image.fill.nodes(frame)[-1], ())

    def unpadded(self, pixel: Index) -> Index:
        """Where a pixel of the padded image is in the data, or would be."""
        return pixel[0], *(x - y for x, y in zip(pixel[1:], self.image.before, strict=True))

    def holds(self, positions: Iterable[Size]) -> Value:
        """Whether the data reaches each position along its side. Unsigned, negatives are huge."""
        b = self.b
        tests = [
            b.bitcast(b.size(at), U64) < b.bitcast(b.size(side), U64)
            for at, side in zip(positions, self.image.sides, strict=False)
        ]
        return reduce(Value.__and__, tests) if tests else b.compare("eq", 0, 0)

    def address(self, pixel: Index) -> Value:
        return self.b.at(self.start, at_index(self.image.offset, pixel), self.image.dtype)

    def fill_blank(self, channels: Span) -> None:
        """If it is narrow, its values are 1 and its scales `fill`."""
        store, format = self.elements.store, self.image.format

        def fill(c: Size) -> None:
            if not format:
                return store(self.fill, self.blank, channels[0] + c, self.image.dtype)
            value, scale = format.left_places(0, channels[0] + c)
            store(
                self.b.constant(1, Type(working_type(format.left))), self.blank, value, format.left
            )
            store(self.fill, self.blank, scale, F32)

        self.elements.across(channels[1], fill)

    def locate(self, table: Value, first: Index, step: Size, count: Size) -> None:
        """Lists the addresses of pixels along a line of the padded image, from `first` on.

        Padding is the blank pixel. With such an *indirection table*, no read needs a test.
        """
        b, (*line, start) = self.b, self.unpadded(first)
        lane = b.name(b.step(LOCATED_AT_ONCE), LOCATED_AT_ONCE)
        with b.each(b.let(ceil_div(count, LOCATED_AT_ONCE))) as i:
            pixel = *line, start + step * (i * LOCATED_AT_ONCE + lane)
            addresses = b.select(self.holds(pixel[1:]), self.address(pixel), self.blank)
            b.store(addresses, b.at(table, i * LOCATED_AT_ONCE, I64))


def listed(
    frame: Frame, table: Value, place: Size, channel: Size, stored: DType | NumberFormat
) -> Value:
    """A channel of the pixel at a place in an indirection table."""
    pixel = frame.b.load(POINTER, frame.b.at(table, place, I64))
    if isinstance(stored, NumberFormat):
        return frame.elements.load_narrow(pixel, *stored.left_places(0, channel), stored.left)
    return frame.elements.load(pixel, channel, stored)


def sliding(keep: Captures, windows: ops.Windows) -> ops.Windows:
    """The same windows in a routine's terms, in which even the strides are symbols."""
    sizes = windows.counts, windows.window, windows.strides, windows.dilations
    counts, window, strides, dilations = (tuple(map(keep.size, x)) for x in sizes)
    return ops.Windows(1, counts, window, ints(strides), ints(dilations))
