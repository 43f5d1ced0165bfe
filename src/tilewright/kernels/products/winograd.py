"""Winograd's convolution as a product, so that the transformed tiles never leave the cache.

A row of A is a tile, and each position in a tile is a part of the product. The source transforms
the tiles of the image. The sink transforms the results back, and passes them to the epilogue's.

The transforms mix all of a tile's pixels, so a huge one would drown the outputs beside its
windows. The sink sees that in the sizes of the outputs, and has the small ones summed directly.
"""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace

from tilewright.ir.convolution import Patches
from tilewright.ir.dtypes import F32
from tilewright.ir.graph import Node
from tilewright.ir.indexing import Index, coordinates, flatten, unflatten
from tilewright.ir.kernels import WinogradKernel
from tilewright.ir.sizes import Shape, Size, ceil_div, ints, maximum, minimum, product, round_up
from tilewright.kernels.blocks import CACHE_LINE, THREADS, Blocks, fewest_tasks
from tilewright.kernels.formulas import ANY_LENGTH, Formula, formula_of
from tilewright.kernels.launches import CallSite, Launch
from tilewright.kernels.matrices import Alignment, Matrix, Strided
from tilewright.kernels.products import transforms
from tilewright.kernels.products.driver import Cuts, walk
from tilewright.kernels.products.multiply import multiplier
from tilewright.kernels.products.patches import patches_source
from tilewright.kernels.products.sources import Block, Source, Staging, in_place
from tilewright.kernels.products.transforms import Planes
from tilewright.kernels.routines import Captures, Closure, ClosureRoutine, Frame, Slot
from tilewright.kernels.sinks import Epilogue, Sink
from tilewright.kernels.windows.images import Image, Pixels, Reader
from tilewright.plans.winograd import FEWEST_TILES, Tiling, Winograd
from tilewright.records import record
from tilewright.vector.builder import Values
from tilewright.vector.ir import INDEX, POINTER, Type, Value

WIDEST_RANGE = 8
"""An output keeps Winograd's result if it is no more than so many times smaller than the largest
in its tile, summed over a panel's channels. Its error is then within that many roundings."""


def launch_winograd(site: CallSite, kernel: WinogradKernel) -> Launch:
    node, lanes = kernel.anchor, site.target.lanes(F32)
    assert isinstance(node.op, Winograd)
    layer, plan = _Layer(site, node, node.op), node.op.plan
    tiles, most = node.shape[0] * product(layer.grid), plan.rows
    # Each block reads all of the weights, and each group of panels repeats the transform.
    rows, panels = fewest_tasks(tiles, most, FEWEST_TILES), ceil_div(node.shape[-1], plan.width)
    wanted = maximum(ceil_div(THREADS, maximum(rows.count, 1)), ceil_div(panels, plan.panels))
    depth = Blocks.even(layer.inputs, ceil_div(layer.inputs, plan.depth), lanes)
    cuts = Cuts(1, rows, minimum(tiles, most), node.shape[-1], Blocks.even(panels, wanted), depth)
    streamed = (tiles + site.target.product_tile[0]) * layer.inputs * panels * plan.width
    parts = node.op.positions
    closures = layer.tiles(cuts), layer.filters(cuts), layer.sink()
    return site.launch(walk(site, plan, cuts, parts, *closures, parts * streamed // lanes))


@record
class _Grid:
    """The tiles of an image, in a routine's terms."""

    axes: tuple[Tiling, ...]
    counts: Shape

    def corner(self, frame: Frame, number: Size) -> Index:
        """The item of a tile, and its first output."""
        item, *numbers = map(frame.b.let, unflatten(number, (ANY_LENGTH, *self.counts)))
        return item, *map(Tiling.first_output, self.axes, numbers)


class _Layer:
    def __init__(self, site: CallSite, node: Node, op: Winograd) -> None:
        self.site, self.node, self.op, self.plan = site, node, op, op.plan
        self.image, filters, self.weights, *transformed = node.operands
        (self.taps,), self.transformed = filters.operands, [x.operands[0] for x in transformed]
        (self.inputs,) = ints(self.image.shape[-1:])
        self.grid = tuple(map(Tiling.count, op.axes, node.shape[1:-1]))

    def _grid(self, keep: Captures) -> _Grid:
        return _Grid(self.op.axes, tuple(map(keep.size, self.grid)))

    def _planes(self, keep: Captures, area: Size) -> tuple[Size, Size, Size]:
        """The bytes from one to the next, and the routine's names for their room and pitch."""
        line = CACHE_LINE // F32.itemsize
        pitch = round_up(area, 2 * line) + line
        room = self.site.reserve(F32, self.op.positions * pitch)
        return pitch * F32.itemsize, keep.size(room), keep.size(pitch)

    def tiles(self, cuts: Cuts) -> Block:
        keep, row = Captures(), minimum(self.inputs, cuts.depth.size)
        channels = Alignment.of(self.inputs, cuts.depth.size, self.site.target.lanes(F32))
        apart, room, pitch = self._planes(keep, cuts.most_rows * row)
        image = Image.of(self.site, keep, self.image)
        routine = TransformTiles(self._grid(keep), image, channels, room, pitch, keep.size(row))
        return Block(keep.close(routine), row, pitch=apart)

    def filters(self, cuts: Cuts) -> Block:
        site, width, keep = self.site, self.plan.width, Captures()
        if self.transformed:
            (panels,) = self.transformed
            layout, part = Strided(panels, 0, self.inputs, width), product(panels.shape[1:])
            return Block(in_place(site, 0, layout, 1, part))
        _, *planes = self._planes(keep, cuts.depth.size * width)
        sizes = map(keep.size, (self.inputs, width))
        return Block(keep.close(TransformFilters(self.op.axes, self._taps(keep), *sizes, *planes)))

    def _taps(self, keep: Captures) -> Slot:
        return keep.word(self.site.inputs[self.taps])

    def sink(self) -> Closure:
        site, node, width, keep = self.site, self.node, self.plan.width, Captures()
        last, area = self.op.axes[-1], product(self.op.tile) * width
        epilogue, result = Epilogue.of(site.body, node), Matrix.any_of(node, 1)
        routine = TransformResults(
            self._grid(keep),
            tuple(map(keep.size, node.shape[1:-1])),
            formula_of(site, keep, self.weights, coordinates("i", self.weights.shape)),
            keep.size(site.reserve(F32, area)),
            keep.closure(self._direct()),
            keep.closure(epilogue.sink(site, result, width, area, last.dilation)),
        )
        return keep.close(routine)

    def _direct(self) -> Closure:
        site, keep, length = self.site, Captures(), self.taps.shape[-2]
        plan, rows = replace(self.plan, depth=ints([length])[0]), self.op.axes[-1].tile
        patches = Patches(**self.op.windows(self.image.shape).attributes(), groups=1)
        staging = Staging(site, plan, rows, length, Alignment(1, 1))
        a = patches_source(staging, patches, self.image)
        closures = a.source, multiplier(site, plan, a, Block(()), rows)
        routine = SumDirectly(self._taps(keep), keep.size(length), *map(keep.closure, closures))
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
        b, image, room = frame.b, Pixels(frame, self.image, F32), frame.room(self.room)
        (first, count), channels = (
            map(b.name, arguments[2:4]),
            self.channels.span(b, *arguments[4:]),
        )
        with b.each(count) as i:
            planes = Planes(frame, b.at(room, i * self.row, F32), self.pitch, self.grid.axes)
            self._tile(frame, image, self.grid.corner(frame, first + i), planes, *channels)
        return room

    def _tile(
        self, frame: Frame, image: Pixels, corner: Index, planes: Planes, first: Size, count: Size
    ) -> None:
        """Each line on its way from the image, and then the other axes in place."""
        b, axes, (item, *outputs) = frame.b, self.grid.axes, corner
        spans = tuple(axis.span for axis in axes)
        with b.each(product(spans[:-1])) as i:
            line = unflatten(i, spans[:-1])

            def pixel(j: Size, channel: Size = 0) -> Index:
                steps = zip(axes, outputs, (*line, j), strict=True)
                return item, *(at * x.stride + n * x.dilation for x, at, n in steps), channel

            def transform_line(read: Reader) -> tuple[()]:
                def visit(c: Size) -> None:
                    values = [read(pixel(j, first + c)) for j in range(spans[-1])]
                    for j, value in enumerate(transforms.of_inputs(b, axes[-1], values)):
                        planes.store((*line, j), c, value)

                frame.elements.across(count, visit)
                return ()

            image.between(pixel(0), pixel(spans[-1] - 1), transform_line)
        for at in reversed(range(len(axes) - 1)):
            planes.transform(transforms.of_inputs, spans[: at + 1], count)


@record
class TransformFilters(Source):
    """For filters so large that transforming them takes less time than fetching the result.

    It does all the positions of a panel when it is asked for the first.
    """

    axes: tuple[Tiling, ...]
    taps: Slot
    inputs: Size
    width: Size
    room: Size
    pitch: Size

    def define(self, frame: Frame, arguments: Values) -> Value:
        b, elements, window = frame.b, frame.elements, tuple(axis.taps for axis in self.axes)
        position, _, column, _, first, steps = map(b.name, arguments)
        taps, tap_pitch = product(window), self.inputs * self.width
        start = column * self.inputs * taps + first * self.width
        panel, room = b.at(frame.word(self.taps, POINTER), start, F32), frame.room(self.room)
        planes = Planes(frame, room, self.pitch, self.axes)

        def visit(i: Size) -> None:
            values = [
                elements.load(panel, tap * tap_pitch + i, F32) for tap in range(ints([taps])[0])
            ]
            for number, value in enumerate(transforms.of_filter(b, self.axes, values)):
                elements.store(value, room, number * self.pitch + i, F32)

        with b.when(b.size(position) < 1):
            lanes = elements.width
            elements.across(lanes * b.let(steps * self.width // lanes), visit)
        # Each position prefetches a tap of the next panel.
        ahead = (taps + position * taps // product(planes.sides)) * tap_pitch
        return b.select(
            b.size(steps) > 0, b.at(room, position * self.pitch, F32), b.at(panel, ahead, F32)
        )


@record
class TransformResults(Sink):
    grid: _Grid
    sides: Shape
    weights: Formula
    """For each channel, what makes its outputs count as much as any other's."""
    room: Size
    direct: Slot
    sink: Slot

    def define(self, frame: Frame, arguments: Values) -> None:
        b, lanes, axes = frame.b, frame.elements.width, self.grid.axes
        (first, count), totals = map(b.name, arguments[1:3]), arguments[5]
        width, pitch = lanes * b.let(b.name(arguments[6]) // lanes), b.name(arguments[7])
        weights, column = self.weights.nodes(frame)[-1], lanes * b.name(arguments[3] / lanes)

        def weight(c: Size) -> Value:
            return frame.elements.value(weights, (column + c,))

        with b.each(count) as i:
            planes = Planes(frame, b.at(totals, i * width, F32), pitch, axes)
            for at in range(len(axes) - 1):
                before = *(axis.tile for axis in axes[:at]), axes[at].positions
                planes.transform(transforms.of_products, before, width)
            sizes, largest = self._last_axis(frame, planes, width, weight)
            corner = self.grid.corner(frame, first + i)
            self._finish(frame, corner, sizes, largest, arguments[3], arguments[4], width)

    @property
    def _lines(self) -> Shape:
        return tuple(axis.tile for axis in self.grid.axes[:-1])

    @property
    def _line_sizes(self) -> Type:
        return Type(F32, (1 << (self.grid.axes[-1].tile - 1).bit_length(),))

    def _last_axis(
        self, frame: Frame, planes: Planes, width: Size, weight: Callable[[Size], Value]
    ) -> tuple[Value, Value]:
        """Leaves the tile in `room`. Gives where the size of each output is, and the largest."""
        b, elements, last = frame.b, frame.elements, self.grid.axes[-1]
        (count,), (held,) = ints([product(self._lines)]), self._line_sizes.shape
        sizes, room = b.reserve(count * held * F32.itemsize), frame.room(self.room)

        def transform_line(number: Size, largest: Values) -> Values:
            line = unflatten(number, self._lines)

            def visit(c: Size, sums: Values) -> Values:
                products = [planes.load((*line, j), c) for j in range(last.positions)]
                outputs = transforms.of_products(b, last, products)
                for j, value in enumerate(outputs):
                    elements.store(value, room, (number * last.tile + j) * width + c, F32)
                return [b.fma(abs(x), weight(c), y) for x, y in zip(outputs, sums, strict=True)]

            zeros = [elements.filled(0, F32, elements.width)] * last.tile
            sums = elements.fold_across(width, elements.width, zeros, visit)
            own = transforms.sum_each(b, [*sums, *[sums[0]] * (held - last.tile)])
            b.store(own, b.at(sizes, number * held, F32))
            return [b.max(own, largest[0])]

        (largest,) = b.fold_each(count, [b.constant(0, self._line_sizes)], transform_line)
        return sizes, b.combine_lanes(largest, b.max)

    def _finish(
        self,
        frame: Frame,
        corner: Index,
        sizes: Value,
        largest: Value,
        column: Value,
        columns: Value,
        width: Size,
    ) -> None:
        b, axes, (item, *firsts), type = frame.b, self.grid.axes, corner, self._line_sizes
        *counts, length = (
            b.let(minimum(ceil_div(side - first, axis.dilation), axis.tile))
            for axis, side, first in zip(axes, self.sides, firsts, strict=True)
        )
        exists = b.convert(b.step(type.shape[0]), F32) < b.convert(b.size(length), F32)
        with ExitStack() as loops:
            line = tuple(loops.enter_context(b.each(count)) for count in counts)
            steps = zip(axes, firsts, (*line, 0), strict=True)
            pixel = b.let(flatten(tuple(at + n * x.dilation for x, at, n in steps), self.sides))
            number = flatten(line, self._lines)
            block = b.at(frame.room(self.room), number * axes[-1].tile * width, F32)
            own = b.load(type, b.at(sizes, number * type.shape[0], F32))
            # As a difference, so that infinities fail too.
            is_sound = b.fma(own, WIDEST_RANGE, -largest) >= 0
            with b.when(b.any(exists & ~is_sound)):
                row, apart = item * product(self.sides) + pixel, axes[-1].dilation
                with b.each(1 if apart == 1 else length) as j:
                    rows = row + j * apart, length if apart == 1 else 1
                    frame.invoke(self.direct, *rows, column, b.at(block, j * width, F32))
            frame.invoke(self.sink, item, pixel, length, column, columns, block, width, 0)


@record
class SumDirectly(ClosureRoutine):
    """Takes a span of pixels, the first column of a panel, and where their results go."""

    taps: Slot
    length: Size
    patches: Slot
    multiply: Slot
    parameters = (INDEX, INDEX, INDEX, POINTER)

    def define(self, frame: Frame, arguments: Values) -> None:
        b, (first, rows, column, to) = frame.b, arguments
        a = frame.invoke(self.patches, 0, 0, first, rows, 0, self.length, gives=POINTER)
        panel = b.offset(frame.word(self.taps, POINTER), column * b.size(self.length), F32)
        frame.invoke(self.multiply, a, panel, to, panel, rows, 1, self.length, 0)
