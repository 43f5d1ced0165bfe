"""The source of a convolution whose pixels are narrow: their addresses, and no copy of them.

It gives an indirection table with a line for each step of K, and an entry for each row. The
microkernel reads the pixels in place, so each is written once and not once for each tap.
"""

from tilewright.ir import ops
from tilewright.ir.access import through_views, variables
from tilewright.ir.convolution import Patches
from tilewright.ir.dtypes import I64, U32
from tilewright.ir.graph import Node
from tilewright.ir.indexing import coordinates, flatten, split_linear, unflatten
from tilewright.ir.sizes import Size, ceil_div
from tilewright.kernels.blocks import Span, pieces
from tilewright.kernels.formulas import ANY_LENGTH, at_index
from tilewright.kernels.products.sources import Block, Source, Staging
from tilewright.kernels.routines import Captures, Frame
from tilewright.kernels.windows.images import (
    LOCATED_AT_ONCE,
    Image,
    Pixels,
    sliding,
    table_line,
    without_padding,
)
from tilewright.plans.products import Plan
from tilewright.records import record
from tilewright.vector.builder import Values
from tilewright.vector.ir import INDEX, Value


def can_list(plan: Plan, padded: Node) -> bool:
    """Whether the pixels are narrow, and evenly spaced along each axis."""
    if not (plan.format and plan.format.narrows_left and plan.instruction.reads_listed_rows):
        return False
    data = without_padding(padded)
    pixel = coordinates("i", data.shape[:-1])
    stored, index = through_views(data, (*pixel, 0))
    steps = [split_linear(flatten(index, stored.shape), x) for x in pixel if x != 0]
    return all(step and not variables(step[1:]) for step in steps)


def listed_source(staging: Staging, patches: Patches, padded: Node) -> Block:
    """An item is a group."""
    keep, site, step = Captures(), staging.site, staging.plan.left_step
    pitch = table_line(staging.most_rows) + LOCATED_AT_ONCE
    routine = ListedPatches(
        Image.of(site, keep, padded),
        sliding(keep, patches),
        words=keep.size(padded.shape[-1]),
        per_tap=keep.size(padded.shape[-1] // patches.groups // step),
        step=keep.size(step),
        corners=keep.size(site.reserve(I64, (1 + len(patches.window)) * pitch)),
        table=keep.size(site.reserve(I64, staging.most_steps * pitch)),
        pitch=keep.size(pitch),
    )
    return Block(keep.close(routine), pitch, is_listed=True)


@record
class ListedPatches(Source):
    image: Image
    windows: ops.Windows
    words: Size
    """Of a pixel."""
    per_tap: Size
    step: Size
    """The steps of K in a group's part of a pixel, and the words in each."""
    corners: Size
    """Room for the offset of each row's first tap, and then for its position along each axis."""
    table: Size
    pitch: Size

    def define(self, frame: Frame, arguments: Values) -> Value:
        b, op, image = frame.b, self.windows, Pixels(frame, self.image)
        group, first_row, rows, first, count = map(b.name, arguments[1:])
        corners, table, rank = frame.room(self.corners), frame.room(self.table), len(op.window)
        image.fill_blank((0, self.words))
        self._find_corners(frame, image, (first_row, rows))
        with pieces(b, (first, count), self.per_tap) as (number, low, high):
            tap = map(b.let, unflatten(number, op.window))
            moves = [x * dilation for x, dilation in zip(tap, op.dilations, strict=True)]
            move = at_index(self.image.offset, (0, *moves, 0))
            start = b.at(image.start, move - at_index(self.image.offset, (0,) * (rank + 2)), U32)
            with b.each(b.let(ceil_div(rows, LOCATED_AT_ONCE))) as i:
                row, vector = i * LOCATED_AT_ONCE, b.step(LOCATED_AT_ONCE).type
                offset, *positions = (
                    b.load(vector, b.at(corners, n * self.pitch + row, INDEX.dtype))
                    for n in range(1 + rank)
                )
                inside = image.holds(b.name(x) + y for x, y in zip(positions, moves, strict=True))
                pixels = b.select(inside, b.offset(start, offset), image.blank)
                with b.each(high, low) as part:
                    line = (number * self.per_tap + part - first) * self.pitch
                    skipped = b.size((group * self.per_tap + part) * self.step * U32.itemsize)
                    words = b.offset(pixels, b.splat(skipped, vector))
                    b.store(words, b.at(table, line + row, I64))
        return table

    def _find_corners(self, frame: Frame, image: Pixels, rows: Span) -> None:
        b, op, corners = frame.b, self.windows, frame.room(self.corners)
        lane, width = b.name(b.step(LOCATED_AT_ONCE), LOCATED_AT_ONCE), op.counts[-1]
        with pieces(b, rows, width) as (line, first, stop):
            outer = tuple(map(b.let, unflatten(line, (ANY_LENGTH, *op.counts[:-1]))))
            with b.loop(b.size(first), b.size(stop), LOCATED_AT_ONCE) as counter:
                x, taps = b.name(counter), (0,) * len(op.window)
                corner = image.unpadded(op.source_index((*outer, x + lane, *taps), ()))
                offset = at_index(self.image.offset, (*corner, 0)) * U32.itemsize
                for n, value in enumerate((offset, *corner[1:])):
                    to = b.at(corners, n * self.pitch + line * width + x - rows[0], I64)
                    b.store(b.splat(b.size(value), b.size(lane).type), to)
