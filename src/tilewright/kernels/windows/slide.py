"""Pooling, and convolution that is depthwise or in groups too narrow for a matrix product."""

import math

from tilewright.ir import ops
from tilewright.ir.composites import Conv
from tilewright.ir.convolution import outputs_abreast
from tilewright.ir.dtypes import F32, I64, working_type
from tilewright.ir.functions import Combiner
from tilewright.ir.graph import Node
from tilewright.ir.indexing import Index, coordinates, unflatten
from tilewright.ir.scaled import Widen
from tilewright.ir.sizes import (
    Size,
    bounds,
    ceil_div,
    known_le,
    maximum,
    minimum,
    product,
)
from tilewright.kernels.blocks import Blocks, pieces, short_tasks, team_for
from tilewright.kernels.formulas import formula_of
from tilewright.kernels.launches import CallSite, Launch, Work, Worker
from tilewright.kernels.matrices import Alignment, Matrix
from tilewright.kernels.products.sources import Source, Staging
from tilewright.kernels.routines import Captures, Closure, Frame, Slot
from tilewright.kernels.sinks import Epilogue
from tilewright.kernels.windows.images import Image, Pixels, sliding, table_line, without_padding
from tilewright.kernels.windows.strips import Strips
from tilewright.plans.kernels import DepthwiseKernel, PoolKernel
from tilewright.records import record
from tilewright.runtime.abi import Status
from tilewright.vector.builder import Values
from tilewright.vector.ir import POINTER, STATUS, Value

STRIP = 8
MOST_CHANNELS = 256

RUN_ELEMENTS, MOST_STRIPS = 2048, 8
"""About so many results go to the sink at once, while they are in the first cache."""


@record
class Layer:
    """A convolution or a pool in a kernel's body."""

    node: Node
    image: Node
    windows: ops.Windows
    weights: Node | None = None
    combiner: Combiner = Combiner.SUM
    inputs: Size = 1
    outputs: Size = 1
    """The channels of one group."""

    @staticmethod
    def of(node: Node) -> "Layer":
        x, *weights = node.operands
        if isinstance(node.op, Conv):
            (w,), outputs = weights, node.shape[-1] // node.op.groups
            windows = node.op.windows(x.shape, w.shape)
            return Layer(node, x, windows, w, inputs=w.shape[-2], outputs=outputs)
        assert isinstance(node.op, ops.Reduce) and isinstance(x.op, ops.Windows)
        return Layer(node, x.operands[0], x.op, combiner=node.op.combiner)

    @property
    def strip(self) -> int:
        widest = int(max(min(bounds(self.node.shape[-2])[1], STRIP * STRIP), 1))
        return math.ceil(widest / math.ceil(widest / STRIP))

    def run(self, channels: Size) -> Size:
        """The pixels that go to the sink at once."""
        strips = RUN_ELEMENTS // maximum(channels * self.strip, 1)
        return minimum(maximum(strips, 1), MOST_STRIPS) * self.strip

    def cycles(self, site: CallSite) -> Size:
        taps = product(self.windows.window) * self.inputs
        return self.node.type.count * (taps + 8) // site.target.lanes(F32)

    def into(self, site: CallSite, epilogue: Epilogue, groups: Blocks) -> Closure:
        """The `Slide` that takes one block of `groups` at a time through the epilogue."""
        stride = minimum(groups.total, groups.size) * self.outputs
        area = self.run(stride) * stride
        sink = epilogue.sink(site, Matrix.any_of(self.node, 1), groups.size * self.outputs, area)
        room = site.reserve(working_type(self.node.dtype), area)
        return self.slide(site, groups, room, stride, sink)

    def slide(
        self,
        site: CallSite,
        groups: Blocks,
        room: Size,
        stride: Size,
        sink: Closure,
        item_pixels: Size = 0,
    ) -> Closure:
        """With `item_pixels`, a block stays whole in `room`, and is a source for a product."""
        keep, windows, run = Captures(), self.windows, self.run(stride)
        # A line of the table serves a line of taps, if most pixels between them are needed too.
        step, across, lanes = windows.strides[-1], windows.window[-1], site.target.lanes(F32)
        shares = windows.dilations[-1] == 1 and (step == 1 or known_le(step, across))
        line_rank = len(windows.window) - shares
        pitch = table_line((run - 1) * step + across if shares else run)
        routine = Slide(
            image=Image.of(site, keep, self.image),
            windows=sliding(keep, windows),
            line_rank=line_rank,
            table=keep.size(site.reserve(I64, product(windows.window[:line_rank]) * pitch)),
            pitch=keep.size(pitch),
            inputs=keep.size(self.inputs),
            outputs=keep.size(self.outputs),
            strip=keep.size(self.strip),
            run=keep.size(run),
            room=keep.size(room),
            stride=keep.size(stride),
            channels=Alignment.of(self.image.shape[-1], groups.size * self.inputs, lanes),
            item_pixels=keep.size(item_pixels),
            advance=keep.size(stride * minimum(item_pixels, 1) * F32.itemsize),
            strips=keep.closure(self._strips(site, groups, line_rank, step if shares else 1)),
            sink=keep.closure(sink),
        )
        return keep.close(routine)

    def _strips(self, site: CallSite, groups: Blocks, line_rank: int, step: int) -> Closure:
        keep, lanes, w = Captures(), site.target.lanes(F32), self.weights
        abreast, image = outputs_abreast(self.outputs, lanes), without_padding(self.image)
        routine = Strips(
            window=tuple(map(keep.unless_fixed, self.windows.window)),
            line_rank=line_rank,
            step=step,
            strip=self.strip,
            weights=formula_of(site, keep, w, coordinates("w", w.shape)) if w else None,
            combiner=self.combiner,
            stored=image.op.format if isinstance(image.op, Widen) else image.dtype,
            dtype=working_type(self.node.dtype),
            inputs=keep.unless_fixed(self.inputs),
            outputs=keep.unless_fixed(self.outputs),
            groups=Alignment.of(groups.total, groups.size, lanes // abreast),
        )
        return keep.close(routine)


def launch_slide(site: CallSite, kernel: DepthwiseKernel | PoolKernel) -> Launch:
    node, layer, lanes = kernel.anchor, Layer.of(kernel.anchor), site.target.lanes(F32)
    epilogue, most_groups = Epilogue.of(site.body, node), MOST_CHANNELS
    most_groups //= outputs_abreast(layer.outputs, lanes)
    most_groups = max(most_groups // epilogue.columns_at_once, 1) * epilogue.columns_at_once
    groups = Blocks(layer.image.shape[-1] // layer.inputs, most_groups)
    slide, cycles = layer.into(site, epilogue, groups), layer.cycles(site)

    *lines, length, _ = node.shape
    in_line = ceil_div(length, layer.strip)
    keep, strips = Captures(), short_tasks(product(lines) * in_line, cycles)
    # A small image has too few strips for many threads, so they share its channels too.
    wanted = team_for(cycles) // maximum(strips.count, 1)
    bundles = Blocks.even(groups.total, wanted, most_groups)
    sizes = strips.total, strips.size, in_line, layer.strip, length, groups.total, groups.size
    worker = SlideStrips(
        keep.closure(slide), *map(keep.size, (*sizes, bundles.size, bundles.count))
    )
    return site.launch(Work(keep.close(worker), strips.count * bundles.count, cycles))


def convolved_rows(staging: Staging, depth: Blocks, conv: Node, a: Matrix) -> Closure:
    """The source of an `a` that follows from a depthwise convolution, with a row for each pixel."""
    site, layer = staging.site, Layer.of(conv)
    epilogue = Epilogue.between(site.body, conv, a.node)
    sink = epilogue.sink(site, Matrix.any_of(conv, 1), depth.size, 0, in_place=True)
    room = site.reserve(F32, (staging.most_rows + STRIP) * staging.row)
    return layer.slide(site, depth, room, staging.row, sink, a.rows)


@record
class SlideStrips(Worker):
    """A task takes one bundle of groups, and some strips, which may go on to the next line."""

    slide: Slot
    strips: Size
    in_task: Size
    in_line: Size
    strip: Size
    length: Size
    """Of a line."""
    groups: Size
    at_once: Size
    bundle: Size
    bundles: Size

    def define(self, frame: Frame, arguments: Values) -> Value:
        b, number = frame.b, frame.b.name(arguments[0])
        task = b.let(number // self.bundles)
        low = b.let((number - task * self.bundles) * self.bundle)
        high = b.size(minimum(low + self.bundle, self.groups))

        def pixel(strip: Size) -> Size:
            line = b.let(strip // self.in_line)
            return line * self.length + (strip - line * self.in_line) * self.strip

        start = pixel(task * self.in_task)
        end = pixel(b.let(minimum((task + 1) * self.in_task, self.strips)))
        with b.loop(b.size(low), high, b.size(self.at_once)) as first:
            groups = first, b.min(high - first, b.size(self.at_once))
            frame.invoke(self.slide, 0, 0, start, end - start, *groups, gives=POINTER)
        return b.constant(Status.OK, STATUS)


@record
class Slide(Source):
    """Its rows are pixels, and its steps are groups of channels. It hands each run to a sink."""

    image: Image
    windows: ops.Windows
    line_rank: int
    table: Size
    pitch: Size
    inputs: Size
    outputs: Size
    strip: Size
    run: Size
    room: Size
    stride: Size
    channels: Alignment
    item_pixels: Size
    advance: Size
    """By how many bytes each pixel moves the place of its run in `room`."""
    strips: Slot
    sink: Slot

    def define(self, frame: Frame, arguments: Values) -> Value:
        b, counts, image = frame.b, self.windows.counts, Pixels(frame, self.image)
        item, first_row, rows, first, count = map(b.name, arguments[1:])
        start, room = b.let(item * self.item_pixels + first_row), frame.room(self.room)
        columns = first * self.outputs, count * self.outputs
        channels = b.size(first * self.inputs), b.size(count * self.inputs)
        image.fill_blank(self.channels.span(b, *channels))
        with pieces(b, (start, rows), counts[-1]) as (number, low, high):
            whose = b.let(number // product(counts[:-1]))
            within = b.let(number - whose * product(counts[:-1]))
            line = whose, *map(b.let, unflatten(within, counts[:-1]))
            with b.loop(b.size(low), b.size(high), b.size(self.run)) as counter:
                x = b.name(counter)
                pixels = b.let(minimum(high - x, self.run))
                block = b.at(room, (number * counts[-1] + x - start) * self.advance), self.stride
                table = self._locate(frame, image, (*line, x), pixels)
                frame.invoke(self.strips, table, self.pitch, pixels, first, count, *block)
                frame.invoke(self.sink, whose, within * counts[-1] + x, pixels, *columns, *block, 0)
        return room

    def _locate(self, frame: Frame, image: Pixels, first: Index, pixels: Size) -> Value:
        """Lists what the strips of some pixels read, those that overhang them included."""
        b, op, table = frame.b, self.windows, frame.room(self.table)
        lines, count = (
            op.window[: self.line_rank],
            b.let(minimum(pixels + self.strip - 1, self.run)),
        )
        step, rest = op.strides[-1], (0,) * (len(op.window) - self.line_rank)
        if rest:
            step, count = 1, (count - 1) * step + op.window[-1]
        with b.each(product(lines)) as i:
            corner = op.source_index((*first, *unflatten(i, lines), *rest), ())
            image.locate(b.at(table, i * self.pitch, I64), corner, step, count)
        return table
