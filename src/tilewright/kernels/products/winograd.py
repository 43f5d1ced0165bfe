"""Winograd's convolution as a product, so that the transformed tiles never leave the cache.

A row of A is a tile, and each position in a tile is a part of the product. The source transforms
the tiles of the image. The sink transforms the results back, and passes them to the epilogue's.

The transforms mix all of a tile's pixels, so a huge one would drown the outputs beside its
windows. The sink sees that in the sizes of the outputs, and has the small ones summed directly.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from math import prod

from tilewright.ir.convolution import Patches
from tilewright.ir.dtypes import F32, I32, I64
from tilewright.ir.graph import Node
from tilewright.ir.indexing import Index, coordinates, flatten, unflatten
from tilewright.ir.sizes import Shape, Size, ceil_div, ints, maximum, minimum, product
from tilewright.kernels.blocks import THREADS, Blocks, Span, odd_lines
from tilewright.kernels.formulas import ANY_LENGTH, Formula, formula_of
from tilewright.kernels.launches import CallSite, Launch
from tilewright.kernels.matrices import Alignment, Matrix, Strided
from tilewright.kernels.products import transforms
from tilewright.kernels.products.cuts import Cuts
from tilewright.kernels.products.driver import Walk
from tilewright.kernels.products.multiply import multiplier
from tilewright.kernels.products.patches import patches_source
from tilewright.kernels.products.sources import Block, Source, Staging, in_place
from tilewright.kernels.routines import Captures, Closure, ClosureRoutine, Frame, Slot
from tilewright.kernels.sinks import Epilogue, Sink
from tilewright.kernels.windows.images import Image, Pixels, listed, table_line
from tilewright.plans.kernels import WinogradKernel
from tilewright.plans.winograd import DEEP_TILE, FEWEST_TILES, SMALL_IMAGE, Tiling, Winograd
from tilewright.records import record
from tilewright.vector.builder import Values
from tilewright.vector.ir import INDEX, POINTER, Value

WIDEST_RANGE = 8
"""An output keeps Winograd's result if it is no more than so many times smaller than the largest
in its tile, summed over some channels. Its error is then within that many roundings."""


def launch_winograd(site: CallSite, kernel: WinogradKernel) -> Launch:
    node, lanes = kernel.anchor, site.target.lanes(F32)
    assert isinstance(node.op, Winograd)
    layer, plan = _Layer(site, node, node.op), node.op.plan
    tiles, most = node.shape[0] * product(layer.grid), plan.rows
    # Each block reads all of the weights, and each group of panels repeats the transform.
    panels = ceil_div(node.shape[-1], plan.width)
    wanted = ceil_div(THREADS, maximum(tiles // FEWEST_TILES, 1))
    # Panels are taken one by one only if whole tiles of them would leave threads too few rows.
    has_rows = minimum(tiles * (panels // plan.abreast) // (FEWEST_TILES // 2 * THREADS), 1)
    together = maximum(layer.judged_together, has_rows * plan.abreast)
    groups = Blocks.even(panels, minimum(wanted, panels // together), together)
    rows, depth = Blocks.even(tiles, ceil_div(tiles, most)), Blocks(layer.inputs, layer.inputs)
    cuts = Cuts(1, rows, minimum(tiles, most), node.shape[-1], groups, depth)
    streamed = (tiles + site.target.product_tile[0]) * layer.inputs * panels * plan.width
    parts = node.op.positions
    closures = layer.tiles(cuts), layer.filters(), layer.sink()
    return site.launch(Walk(plan, cuts, parts, *closures, parts * streamed // lanes).work(site))


@record
class _Grid:
    """The tiles of an image, in a routine's terms."""

    axes: tuple[Tiling, ...]
    counts: Shape

    def corner(self, frame: Frame, number: Size) -> Index:
        """The item of a tile, and its first output."""
        item, *numbers = map(frame.b.let, unflatten(number, (ANY_LENGTH, *self.counts)))
        return item, *map(Tiling.first_output, self.axes, numbers)


@record
class _Tile:
    """The outputs of one tile that lie within the image."""

    axes: tuple[Tiling, ...]
    sides: Shape
    item: Size
    firsts: Index
    counts: Shape

    @staticmethod
    def at(frame: Frame, grid: _Grid, sides: Shape, number: Size) -> _Tile:
        item, *firsts = grid.corner(frame, number)
        counts = (
            frame.b.let(minimum(ceil_div(side - first, axis.dilation), axis.tile))
            for axis, side, first in zip(grid.axes, sides, firsts, strict=True)
        )
        return _Tile(grid.axes, sides, item, (*firsts,), (*counts,))

    @property
    def length(self) -> Size:
        """Of a line."""
        return self.counts[-1]

    @contextmanager
    def lines(self, frame: Frame) -> Iterator[tuple[Size, Size]]:
        """A loop that gives where each starts: in the image, and among the tile's outputs."""
        with ExitStack() as loops:
            line = *(loops.enter_context(frame.b.each(count)) for count in self.counts[:-1]), 0
            steps = zip(self.axes, self.firsts, line, strict=True)
            pixel = flatten(tuple(at + n * x.dilation for x, at, n in steps), self.sides)
            yield frame.b.let(pixel), flatten(line, tuple(axis.tile for axis in self.axes))


class _Layer:
    def __init__(self, site: CallSite, node: Node, op: Winograd) -> None:
        self.site, self.node, self.op, self.plan = site, node, op, op.plan
        self.image, taps, transformed, self.weights = node.operands
        (self.taps,), (self.transformed,) = taps.operands, transformed.operands
        (self.inputs,) = ints(self.image.shape[-1:])
        self.grid = tuple(map(Tiling.count, op.axes, node.shape[1:-1]))
        is_deep = op.positions * self.inputs >= DEEP_TILE
        is_large = minimum(product(self.grid) // SMALL_IMAGE, 1) if is_deep else 1
        self.judged_together = 1 + is_large * (op.plan.abreast - 1)
        """In panels. No cut may part them, or the bits would depend on it."""

    def _grid(self, keep: Captures) -> _Grid:
        """Dilations stay fixed, as each tile divides by them several times."""
        return _Grid(self.op.axes, tuple(map(keep.size, self.grid)))

    def tiles(self, cuts: Cuts) -> Block:
        keep, row = Captures(), minimum(self.inputs, cuts.depth.size)
        pitch = odd_lines(cuts.most_rows * row, F32)
        routine = TransformTiles(
            grid=self._grid(keep),
            image=Image.of(self.site, keep, self.image),
            channels=Alignment.of(self.inputs, cuts.depth.size, self.site.target.lanes(F32)),
            room=keep.size(self.site.reserve(F32, self.op.positions * pitch)),
            pitch=keep.size(pitch),
            row=keep.size(row),
        )
        return Block(keep.close(routine), row, pitch=pitch * F32.itemsize)

    def filters(self) -> Block:
        layout = Strided(self.transformed, 0, self.inputs, self.plan.width)
        source = in_place(self.site, 0, layout, 1, product(self.transformed.shape[1:]))
        return Block(source, pitch=self.inputs * self.plan.width * F32.itemsize)

    def sink(self) -> Closure:
        site, node, width, keep = self.site, self.node, self.plan.product_width, Captures()
        last, area = self.op.axes[-1], product(self.op.tile) * width
        epilogue, result = Epilogue.of(site.body, node), Matrix.any_of(node, 1)
        routine = TransformResults(
            self._grid(keep),
            tuple(map(keep.size, node.shape[1:-1])),
            formula_of(site, keep, self.weights, coordinates("i", self.weights.shape)),
            keep.size(site.reserve(F32, area)),
            keep.size(self.plan.width, site.target.lanes(F32)),
            keep.size(self.judged_together),
            keep.closure(self._direct()),
            keep.closure(epilogue.sink(site, result, self.plan.width, area, last.dilation)),
        )
        return keep.close(routine)

    def _direct(self) -> Closure:
        site, keep, length = self.site, Captures(), self.taps.shape[-2]
        plan, rows = replace(self.plan, depth=ints([length])[0]), self.op.axes[-1].tile
        patches = Patches(**self.op.windows(self.image.shape).attributes(), groups=1)
        staging = Staging(site, plan, rows, length, Alignment(1, 1))
        a = patches_source(staging, patches, self.image, is_rare=True)
        taps = Block((), pitch=length * plan.width * F32.itemsize)
        closures = a.source, multiplier(site, plan, a, taps, rows)
        address = keep.word(site.inputs[self.taps])
        routine = SumDirectly(address, keep.size(length), *map(keep.closure, closures))
        return keep.close(routine)


@record
class TransformTiles(Source):
    grid: _Grid
    image: Image
    channels: Alignment
    room: Size
    pitch: Size
    row: Size

    def define(self, frame: Frame, arguments: Values) -> Value:
        b, image, room, axes = (
            frame.b,
            Pixels(frame, self.image),
            frame.room(self.room),
            self.grid.axes,
        )
        first, count = map(b.name, arguments[2:4])
        _, channels = self.channels.span(b, *arguments[4:])
        *lines, span = spans = [axis.span for axis in axes]
        (apart,) = ints([table_line(span)])
        table = b.reserve(prod(lines) * apart * I64.itemsize)
        image.fill_blank((0, channels))
        with b.each(count) as i:
            item, *outputs = self.grid.corner(frame, first + i)
            with b.each(prod(lines)) as line:
                steps = zip(axes, outputs, (*unflatten(line, (*lines,)), 0), strict=True)
                pixel = item, *(at * x.stride + n * x.dilation for x, at, n in steps)
                image.locate(b.at(table, line * apart, I64), pixel, axes[-1].dilation, span)

            def visit(c: Size) -> None:
                def read(number: int) -> Value:
                    return listed(frame, table, number // span * apart + number % span, c, F32)

                for at, value in transforms.of_tile(b, transforms.of_inputs, axes, spans, read):
                    frame.elements.store(value, room, at * self.pitch + i * self.row + c, F32)

            frame.elements.across(channels, visit)
        return room


@record
class TransformResults(Sink):
    grid: _Grid
    sides: Shape
    weights: Formula
    """For each channel, what makes its outputs count as much as any other's."""
    room: Size
    panel: Size
    together: Size
    direct: Slot
    sink: Slot

    def define(self, frame: Frame, arguments: Values) -> None:
        b, elements, axes, room = frame.b, frame.elements, self.grid.axes, frame.room(self.room)
        first, count, columns, pitch = map(b.name, (*arguments[1:3], arguments[4], arguments[7]))
        column, width = (elements.width * b.name(arguments[i] / elements.width) for i in (3, 6))
        weights, sides = self.weights.nodes(frame)[-1], [axis.positions for axis in axes]
        panels = b.let(ceil_div(columns, maximum(self.panel, 1)))
        with b.each(count) as i:

            def transform(c: Size) -> None:
                def read(position: int) -> Value:
                    place = position * pitch + i * width + start + c
                    return elements.load(arguments[5], place, F32)

                for at, value in transforms.of_tile(b, transforms.of_products, axes, sides, read):
                    elements.store(value, block, at * width + c, F32)

            def measure(c: Size, sums: Values) -> Values:
                weight = elements.value(weights, (column + start + c,))
                outputs = (elements.load(block, at * width + c, F32) for at in range(len(sums)))
                return [b.fma(abs(x), weight, y) for x, y in zip(outputs, sums, strict=True)]

            tile = _Tile.at(frame, self.grid, self.sides, first + i)
            with b.loop(0, b.size(panels), b.size(self.together)) as number:
                start, taken = (
                    self.panel * b.name(number),
                    b.min(b.size(panels) - number, b.size(self.together)),
                )
                block, length = b.at(room, start, F32), self.panel * b.name(taken)
                elements.across(length, transform)
                zeros = [elements.filled(0, F32, elements.width)] * prod(x.tile for x in axes)
                sums = elements.fold_across(length, elements.width, zeros, measure)
                sizes = transforms.sum_each(b, sums)
                # A difference, so that infinities fail too.
                margins = b.fma(sizes, WIDEST_RANGE, -b.combine_lanes(sizes, b.max))
                self._mend(
                    frame, tile, ~(margins >= 0), (column + start, b.name(taken)), block, width
                )
            with tile.lines(frame) as (pixel, output):
                line = b.at(room, output * width, F32), width, 0
                frame.invoke(self.sink, tile.item, pixel, tile.length, column, columns, *line)

    def _mend(
        self, frame: Frame, tile: _Tile, is_spoilt: Value, panels: Span, block: Value, width: Size
    ) -> None:
        """Sums each line directly that has a spoilt output. `panels` is a column and a count."""
        b, apart = frame.b, tile.axes[-1].dilation
        with b.when(b.any(is_spoilt)), tile.lines(frame) as (pixel, output):
            places = b.convert(b.step(is_spoilt.type.shape[0]), I32)
            low, high = (b.convert(b.size(x), I32) for x in (output, output + tile.length))
            with (
                b.when(b.any(is_spoilt & (places >= low) & (places < high))),
                b.each(1 if apart == 1 else tile.length) as j,
            ):
                row = tile.item * product(self.sides) + pixel + j * apart
                rows, to = tile.length if apart == 1 else 1, b.at(block, (output + j) * width, F32)
                frame.invoke(self.direct, row, rows, *panels, to)


@record
class SumDirectly(ClosureRoutine):
    """Takes a span of pixels, a first column, a count of panels, and where their results go."""

    taps: Slot
    length: Size
    patches: Slot
    multiply: Slot
    parameters = (*(INDEX,) * 4, POINTER)

    def define(self, frame: Frame, arguments: Values) -> None:
        b, (first, rows, column, panels, to) = frame.b, arguments
        a = frame.invoke(self.patches, 0, 0, first, rows, 0, self.length, gives=POINTER)
        panel = b.offset(frame.word(self.taps, POINTER), column * b.size(self.length), F32)
        frame.invoke(self.multiply, a, panel, to, panel, rows, panels, self.length, 0)
