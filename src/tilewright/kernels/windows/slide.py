"""Pooling, and convolution that is depthwise or in groups too narrow for a matrix product.

Lanes hold channels. A strip of neighbouring pixels accumulates in registers, so that they share
the loads of the weights, and of the inputs where their windows overlap.
"""

import math
from collections.abc import Callable
from functools import partial

from tilewright.ir import ops
from tilewright.ir.composites import Conv
from tilewright.ir.convolution import outputs_abreast
from tilewright.ir.dtypes import F32, DType, working_type
from tilewright.ir.functions import Combiner
from tilewright.ir.graph import Node
from tilewright.ir.indexing import Index, coordinates, unflatten
from tilewright.ir.kernels import DepthwiseKernel, PoolKernel
from tilewright.ir.sizes import Size, bounds, ceil_div, known_le, maximum, minimum, product
from tilewright.kernels import conversions, pointwise
from tilewright.kernels.blocks import Blocks, pieces, short_tasks
from tilewright.kernels.formulas import Formula, formula_of
from tilewright.kernels.launches import CallSite, Launch, Work, Worker
from tilewright.kernels.matrices import Alignment, Matrix
from tilewright.kernels.products.sources import Source, Staging
from tilewright.kernels.routines import Captures, Closure, Frame, Slot
from tilewright.kernels.sinks import Epilogue
from tilewright.kernels.windows.images import Image, Pixels, Reader, sliding
from tilewright.records import record
from tilewright.runtime.abi import Status
from tilewright.vector.builder import Values
from tilewright.vector.ir import POINTER, STATUS, Value

STRIP = 8
MOST_CHANNELS = 256
MOST_UNROLLED_TAPS = 9

RUN_ELEMENTS = 2048
"""About so many results go to the sink at once, while they are in the first cache."""

Accumulate = Callable[[Value, Value], Value]
"""Takes an input into a total."""


@record
class _Layer:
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
    def of(node: Node) -> "_Layer":
        x, *weights = node.operands
        if isinstance(node.op, Conv):
            (w,), outputs = weights, node.shape[-1] // node.op.groups
            windows = node.op.windows(x.shape, w.shape)
            return _Layer(node, x, windows, w, inputs=w.shape[-2], outputs=outputs)
        assert isinstance(node.op, ops.Reduce) and isinstance(x.op, ops.Windows)
        return _Layer(node, x.operands[0], x.op, combiner=node.op.combiner)

    @property
    def strip(self) -> int:
        widest = int(max(min(bounds(self.node.shape[-2])[1], STRIP * STRIP), 1))
        return math.ceil(widest / math.ceil(widest / STRIP))

    def run(self, channels: Size) -> Size:
        """The pixels that go to the sink at once."""
        return maximum(RUN_ELEMENTS // maximum(channels * self.strip, 1), 1) * self.strip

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
        keep, lanes, pad = Captures(), site.target.lanes(F32), self.image.op
        abreast, w = outputs_abreast(self.outputs, lanes), self.weights
        ends = (pad.before[-2], pad.after[-2]) if isinstance(pad, ops.Pad) else (0, 0)
        routine = Slide(
            image=Image.of(site, keep, self.image),
            windows=sliding(keep, self.windows),
            weights=formula_of(site, keep, w, coordinates("w", w.shape)) if w else None,
            combiner=self.combiner,
            dtype=working_type(self.node.dtype),
            inputs=keep.unless_fixed(self.inputs),
            outputs=keep.unless_fixed(self.outputs),
            groups=Alignment.of(groups.total, groups.size, lanes // abreast),
            strip=self.strip,
            ends=tuple(x if isinstance(x, int) else 0 for x in ends),
            run=keep.size(self.run(stride)),
            room=keep.size(room),
            stride=keep.size(stride),
            item_pixels=keep.size(item_pixels),
            advance=keep.size(stride * minimum(item_pixels, 1)),
            sink=keep.closure(sink),
        )
        return keep.close(routine)


def launch_slide(site: CallSite, kernel: DepthwiseKernel | PoolKernel) -> Launch:
    node, layer, lanes = kernel.anchor, _Layer.of(kernel.anchor), site.target.lanes(F32)
    most_groups = MOST_CHANNELS // outputs_abreast(layer.outputs, lanes)
    groups = Blocks(layer.image.shape[-1] // layer.inputs, most_groups)
    stride = minimum(groups.total, groups.size) * layer.outputs
    area = layer.run(stride) * stride
    epilogue, width = Epilogue.of(site.body, node), groups.size * layer.outputs
    sink = epilogue.sink(site, Matrix.any_of(node, 1), width, area)
    slide = layer.slide(site, groups, site.reserve(working_type(node.dtype), area), stride, sink)

    *lines, length, _ = node.shape
    cycles = node.type.count * (product(layer.windows.window) * layer.inputs + 8) // lanes
    in_line = ceil_div(length, layer.strip)
    keep, strips = Captures(), short_tasks(product(lines) * in_line, cycles)
    sizes = strips.total, strips.size, in_line, layer.strip, length, groups.total, groups.size
    worker = SlideStrips(keep.closure(slide), *map(keep.size, sizes))
    return site.launch(Work(keep.close(worker), strips.count, cycles))


def convolved_rows(staging: Staging, depth: Blocks, conv: Node, a: Matrix) -> Closure:
    """The source of an `a` that follows from a depthwise convolution, with a row for each pixel."""
    site, layer = staging.site, _Layer.of(conv)
    epilogue = Epilogue.between(site.body, conv, a.node)
    sink = epilogue.sink(site, Matrix.any_of(conv, 1), depth.size, 0, in_place=True)
    room = site.reserve(F32, (staging.most_rows + STRIP) * staging.row)
    return layer.slide(site, depth, room, staging.row, sink, a.rows)


@record
class SlideStrips(Worker):
    """A task takes some strips, which may go on from one line to the next."""

    slide: Slot
    strips: Size
    in_task: Size
    in_line: Size
    strip: Size
    length: Size
    """Of a line."""
    groups: Size
    at_once: Size

    def define(self, frame: Frame, arguments: Values) -> Value:
        b, task = frame.b, frame.b.name(arguments[0])

        def pixel(strip: Size) -> Size:
            line = b.let(strip // self.in_line)
            return line * self.length + (strip - line * self.in_line) * self.strip

        start = pixel(task * self.in_task)
        end = pixel(b.let(minimum((task + 1) * self.in_task, self.strips)))
        with b.loop(0, b.size(self.groups), b.size(self.at_once)) as first:
            groups = first, b.min(b.size(self.groups) - first, b.size(self.at_once))
            frame.invoke(self.slide, 0, 0, start, end - start, *groups, gives=POINTER)
        return b.constant(Status.OK, STATUS)


@record
class Slide(Source):
    """Its rows are pixels, and its steps are groups of channels. It hands each run to a sink."""

    image: Image
    windows: ops.Windows
    weights: Formula | None
    combiner: Combiner
    dtype: DType
    inputs: Size
    outputs: Size
    groups: Alignment
    strip: int
    ends: tuple[int, ...]
    """The padding at the two ends of a line, where it is fixed."""
    run: Size
    room: Size
    stride: Size
    item_pixels: Size
    advance: Size
    """How far each pixel moves the place of its run in `room`."""
    sink: Slot

    def define(self, frame: Frame, arguments: Values) -> Value:
        b, elements, counts = frame.b, frame.elements, self.windows.counts
        item, first_row, rows = map(b.name, arguments[1:4])
        first, count = self.groups.span(b, *arguments[4:])
        abreast, start = outputs_abreast(self.outputs, elements.width), item * self.item_pixels
        strips, room = _Strips(frame, self), frame.room(self.room)
        with pieces(b, (b.let(start + first_row), rows), counts[-1]) as (number, low, high):
            image = b.let(number // product(counts[:-1]))
            within = b.let(number - image * product(counts[:-1]))
            line = image, *map(b.let, unflatten(within, counts[:-1]))
            with b.loop(b.size(low), b.size(high), b.size(self.run)) as counter:
                x = b.name(counter)
                pixels = b.let(minimum(high - x, self.run))
                row = number * counts[-1] + x - start - first_row
                block = b.at(room, row * self.advance, self.dtype)
                with b.loop(0, b.size(pixels), self.strip) as offset:
                    i = b.name(offset)

                    def compute(turn: Size, lane: Size) -> None:
                        group = lane // abreast
                        column = group * self.outputs + turn * abreast + lane % abreast
                        output = first * self.outputs + column
                        totals = strips.totals((*line, x + i), first + group, output)
                        for j, total in enumerate(totals):
                            elements.store(total, block, (i + j) * self.stride + column, self.dtype)

                    with b.each(self.outputs // abreast) as turn:
                        elements.across(count * abreast, partial(compute, turn))
                place = image, within * counts[-1] + x, pixels, first * self.outputs
                frame.invoke(self.sink, *place, count * self.outputs, block, self.stride, 0)
        return room


class _Strips:
    def __init__(self, frame: Frame, slide: Slide) -> None:
        self.b, self.elements, self.slide = frame.b, frame.elements, slide
        self.image = Pixels(frame, slide.image, slide.dtype)
        self.weights = slide.weights and slide.weights.nodes(frame)[-1]

    def _at_tap(self, place: Index) -> Accumulate:
        """What to do with the inputs at `(*tap, input within the group, output)`."""
        b = self.b
        if not self.weights:
            return partial(pointwise.apply, b, self.slide.combiner.value)
        weight = conversions.cast(b, self.elements.value(self.weights, place), self.slide.dtype)
        return lambda value, total: b.fma(value, weight, total)

    def totals(self, pixel: Index, group: Size, output: Size) -> Values:
        """The results for a whole strip from `pixel` on, even if the line ends sooner."""
        slide, (*others, across) = self.slide, self.slide.windows.window
        unrolled = across if isinstance(across, int) and 0 < across <= MOST_UNROLLED_TAPS else 1
        order = (*others, slide.inputs, across // unrolled)

        def advance(step: Size, carried: Values) -> Values:
            *outer, member, start = unflatten(step, order)
            uses: dict[Index, list[tuple[int, Accumulate]]] = {}
            taps = [(*outer, start + k) for k in range(unrolled)]
            steps = [self._at_tap((*tap, member, output)) for tap in taps]
            channel = group * slide.inputs + member
            for i in range(slide.strip):
                for tap, accumulate in zip(taps, steps, strict=True):
                    index = (*pixel[:-1], pixel[-1] + i, *tap, channel)
                    uses.setdefault(slide.windows.source_index(index, ()), []).append(
                        (i, accumulate)
                    )

            inner = self._without_ends(list(uses))

            def take(read: Reader) -> Values:
                totals = list(carried)
                for place, users in uses.items():  # Input by input, so that few are live.
                    value = read(place) if place in inner else self.image.read_or_fill(place)
                    for i, accumulate in users:
                        totals[i] = accumulate(value, totals[i])
                return totals

            return self.image.between(inner[0], inner[-1], take)

        start = self.elements.filled(slide.combiner.identity(slide.dtype), slide.dtype)
        return self.b.fold_each(product(order), [start] * slide.strip, advance)

    def _without_ends(self, places: list[Index]) -> list[Index]:
        """Less those that are padding at the ends of a line, where most small strips lie."""
        before, after = self.slide.ends
        low, high = places[0][-2] + before, places[-1][-2] - after
        inner = [x for x in places if known_le(low, x[-2]) and known_le(x[-2], high)]
        return sorted(inner, key=lambda x: bounds(x[-2] - places[0][-2])) or places
