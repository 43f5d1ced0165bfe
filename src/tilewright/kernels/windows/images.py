"""The input of a convolution or a pool, whose padding exists only in the indices."""

from __future__ import annotations

from collections.abc import Iterable
from functools import reduce

from tilewright.ir import ops
from tilewright.ir.access import only_reshapes, through_views
from tilewright.ir.dtypes import I64, U64, DType, working_type
from tilewright.ir.graph import Node
from tilewright.ir.indexing import Index, coordinates, flatten
from tilewright.ir.sizes import Shape, Size, ceil_div, ints, round_up
from tilewright.kernels.blocks import Span
from tilewright.kernels.formulas import ANY_LENGTH, Formula, Tracer, at_index, formula_of
from tilewright.kernels.launches import CallSite
from tilewright.kernels.routines import Captures, Frame, Slot
from tilewright.records import record
from tilewright.vector.ir import POINTER, Type, Value

LOCATED_AT_ONCE = 8


def without_padding(node: Node) -> Node:
    return node.operands[0] if isinstance(node.op, ops.Pad) else node


def dense_input(node: Node) -> Node | None:
    """The input that holds its elements in row-major order. Indices may then overrun an axis."""
    while only_reshapes(node):
        node = node.operands[0]
    return node if isinstance(node.op, ops.Input) else None


def table_line(pixels: Size) -> Size:
    """How many addresses `Pixels.locate` writes for so many pixels."""
    return round_up(pixels, LOCATED_AT_ONCE)


@record
class Image:
    """`[n, *space, channels]`, surrounded by `fill` as far as anyone looks.

    Tokenization has seen to it that the channels of each pixel lie side by side in memory.
    """

    address: Slot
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

    @staticmethod
    def of(site: CallSite, keep: Captures, node: Node) -> Image:
        data, fill = without_padding(node), None
        before: Shape = (0,) * node.rank
        if isinstance(node.op, ops.Pad):
            before, value = node.op.before, node.operands[1]
            is_zero = isinstance(value.op, ops.Constant) and not any(value.op.value.tobytes())
            fill = None if is_zero else formula_of(site, keep, value, ())
        if stored := dense_input(data):
            pixel = (*coordinates("i", (ANY_LENGTH,) * (data.rank - 1)), 0)
            offset = flatten(pixel, data.shape)
        else:
            pixel = (*coordinates("i", data.shape[:-1]), 0)
            stored, index = through_views(data, pixel)
            offset = flatten(index, stored.shape)
        return Image(
            address=keep.word(site.inputs[stored]),
            dtype=data.dtype,
            offset=Tracer(site, keep, pixel).offset(offset),
            sides=tuple(map(keep.size, data.shape[1:-1])),
            before=tuple(map(keep.signed, before[1:-1])),
            fill=fill,
            blank=keep.size(site.reserve(data.dtype, data.shape[-1])),
        )


class Pixels:
    """Finds an image's pixels within a routine."""

    def __init__(self, frame: Frame, image: Image) -> None:
        self.b, self.elements, self.image = frame.b, frame.elements, image
        self.start, self.blank = frame.word(image.address, POINTER), frame.room(image.blank)
        self.fill = self.b.constant(0, Type(working_type(image.dtype)))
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
        store, dtype = self.elements.store, self.image.dtype
        self.elements.across(
            channels[1], lambda c: store(self.fill, self.blank, channels[0] + c, dtype)
        )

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


def listed(frame: Frame, table: Value, place: Size, channel: Size, dtype: DType) -> Value:
    """A channel of the pixel at a place in an indirection table."""
    return frame.elements.load(frame.b.load(POINTER, frame.b.at(table, place, I64)), channel, dtype)


def sliding(keep: Captures, windows: ops.Windows) -> ops.Windows:
    """The same windows in a routine's terms, in which even the strides are symbols."""
    sizes = windows.counts, windows.window, windows.strides, windows.dilations
    counts, window, strides, dilations = (tuple(map(keep.size, x)) for x in sizes)
    return ops.Windows(1, counts, window, ints(strides), ints(dilations))
