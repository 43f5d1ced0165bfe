"""A convolution and the depthwise convolution or pool that follows it, one band at a time."""

from functools import partial

from tilewright.ir import ops
from tilewright.ir.dtypes import F32, I64
from tilewright.ir.sizes import Size, ceil_div, maximum, minimum, product, round_up
from tilewright.kernels.blocks import TASKS_PER_THREAD, Blocks, team_for
from tilewright.kernels.launches import Band, CallSite, Launch, Work, Worker
from tilewright.kernels.products.cuts import Axis, Cell
from tilewright.kernels.products.driver import Driver
from tilewright.kernels.products.matmul import a_source, walk_of
from tilewright.kernels.routines import Captures, Frame, Slot
from tilewright.kernels.sinks import Epilogue
from tilewright.kernels.windows.images import without_padding
from tilewright.kernels.windows.slide import Layer
from tilewright.plans.bands import Bands
from tilewright.plans.kernels import BandedKernel
from tilewright.plans.products import Product
from tilewright.records import record
from tilewright.runtime.abi import Status
from tilewright.vector.builder import Values
from tilewright.vector.ir import POINTER, STATUS, Value


def launch_bands(site: CallSite, kernel: BandedKernel) -> Launch:
    convolution, node = kernel.anchors
    layer, last = Layer.of(node), Epilogue.of(site.body, node)
    assert isinstance(convolution.op, Product)
    bands = Bands.of(convolution, convolution.op.plan, node, last.columns_at_once)
    image = without_padding(layer.image)
    assert bands
    first = Epilogue.between(site.body, convolution, image)
    site.band = Band([convolution, *first.followers][-1], site.reserve(I64, 1), bands.channels)
    panels = bands.channels // bands.plan.width
    walk = walk_of(site, first, a_source, lambda total, *_: Blocks(total, panels))
    groups = Blocks(node.shape[-1], bands.channels)
    cycles = walk.cycles + layer.cycles(site)

    items, height = node.shape[0], node.shape[1]
    most = bands.most_lines(bands.line)
    count = _balanced(ceil_div(height, most), items * groups.count, team_for(cycles))
    lines, keep = Blocks.even(height, count), Captures()
    held = minimum(bands.lines_for(minimum(most, height)), image.shape[1]) * bands.line
    before = layer.image.op.before[1] if isinstance(layer.image.op, ops.Pad) else 0
    worker = BandWorker(
        driver=walk.driver(site, keep)[0],
        slide=keep.closure(layer.into(site, last, groups)),
        lines=Axis.of(keep, lines, lines.count),
        groups=Axis.of(keep, groups, groups.count),
        results=keep.size(product(node.shape[2:-1])),
        stride=keep.size(bands.windows.strides[0]),
        reach=keep.size(bands.lines_for(1)),
        before=keep.signed(before),
        height=keep.size(image.shape[1]),
        line=keep.size(bands.line),
        most_rows=keep.size(bands.plan.rows),
        room=keep.size(site.reserve(F32, held * bands.channels)),
        origin=keep.size(site.band.origin),
    )
    return site.launch(Work(keep.close(worker), items * lines.count * groups.count, cycles))


def _balanced(needed: Size, lists: Size, team: Size) -> Size:
    """How many bands each list of them has. More than are needed, if that evens out the threads."""

    def choose(excess: Size, if_positive: Size, otherwise: Size) -> Size:
        chosen = minimum(maximum(excess, 0), 1)
        return chosen * if_positive + (1 - chosen) * otherwise

    lists = maximum(lists, 1)
    even = ceil_div(round_up(lists * needed, team), lists)
    few = choose(team // lists - needed + 1, team // lists, even)
    return choose(TASKS_PER_THREAD * team - lists * needed, few, needed)


@record
class BandWorker(Worker):
    driver: Driver
    slide: Slot
    lines: Axis
    groups: Axis
    """Of the results' lines and channels."""
    results: Size
    """The pixels in one of those lines."""
    stride: Size
    reach: Size
    before: Size
    """From one line's window to the next one's, its extent, and the padding above the first."""
    height: Size
    line: Size
    """The lines of the convolution's result, and the pixels in each."""
    most_rows: Size
    room: Size
    origin: Size

    def define(self, frame: Frame, arguments: Values) -> Value:
        b, (task, thread, context), driver = frame.b, arguments, self.driver
        band = task / b.size(self.groups.count)
        item = band / b.size(self.lines.count)
        first, lines = self.lines.span(b, band - item * b.size(self.lines.count))
        channels = self.groups.span(b, task - band * b.size(self.groups.count))
        top = first * b.size(self.stride) - b.size(self.before)
        bottom = top + (lines - 1) * b.size(self.stride) + b.size(self.reach)
        start, end = (
            (item * b.size(self.height) + b.min(b.max(y, 0), b.size(self.height)))
            * b.size(self.line)
            for y in (top, bottom)
        )
        # Where the whole image would start, if its pixels were as short as the band's.
        origin = b.offset(
            frame.room(self.room), (start * b.size(self.groups.size) + channels[0]) * -1, F32
        )
        b.store(origin, frame.room(self.origin))
        width = b.size(driver.width)
        panels = channels[0] / width, (channels[1] + width - 1) / width
        with b.loop(start, end, b.size(self.most_rows)) as row:
            cell = Cell(b.constant(0), (row, b.min(end - row, b.size(self.most_rows))), panels)
            own = partial(driver.fetch, frame), partial(driver.finish, frame)
            driver.multiply_cell(frame, cell, thread, context, *own)
        pixels = (item * b.size(self.lines.total) + first) * b.size(self.results)
        frame.invoke(
            self.slide, 0, 0, pixels, lines * b.size(self.results), *channels, gives=POINTER
        )
        return b.constant(Status.OK, STATUS)
