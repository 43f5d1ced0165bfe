"""The plan of a convolution whose result only a depthwise convolution or a pool reads.

That result is the widest tensor of a MobileNet. It need never exist as a whole: a task computes a
*band* of it, which is some lines of some channels, and slides over that while it is in the cache.
The lines that two bands both need, their *halo*, are computed twice.
"""

from __future__ import annotations

from math import lcm

from tilewright.ir import ops
from tilewright.ir.composites import Conv
from tilewright.ir.convolution import Patches
from tilewright.ir.dtypes import F32
from tilewright.ir.graph import Node
from tilewright.ir.sizes import Size, estimate, is_static, maximum, product
from tilewright.plans.products import Plan
from tilewright.records import record

BAND_BYTES = 320 << 10
FEWEST_LINES = 3
"""Of a band's results, however long they are."""

TYPICAL_LINE = 160
"""In pixels, if it is not fixed."""

MOST_CHANNELS = 512

STORED_COST = 20
"""To write an element to shared memory and read it back, in multiply-adds."""


@record
class Bands:
    plan: Plan
    windows: ops.Windows
    line: Size
    """The pixels in a line of the convolution's result."""
    channels: int

    @staticmethod
    def of(convolution: Node, plan: Plan, slide: Node, block: int = 1) -> Bands | None:
        """`slide`'s results are narrowed in blocks of so many channels."""
        x, patches = slide.operands[0], convolution.operands[0].op
        if not isinstance(patches, Patches):
            return None
        is_plain = patches.groups == 1 and convolution.shape[-1] == slide.shape[-1]
        if isinstance(slide.op, Conv):
            windows = slide.op.windows(x.shape, slide.operands[1].shape)
            is_plain &= slide.operands[1].shape[-2] == 1
        else:
            assert isinstance(x.op, ops.Windows)
            windows = x.op
        channels = lcm(plan.width, block)
        fits = len(windows.window) > 1 and is_static(windows.window) and channels <= MOST_CHANNELS
        if not (is_plain and fits and plan.packed and x.dtype == F32):
            return None
        return Bands(plan, windows, product(patches.counts[1:]), channels)

    def lines_for(self, results: Size) -> Size:
        """How many lines so many lines of results read."""
        op = self.windows
        return (results - 1) * op.strides[0] + (op.window[0] - 1) * op.dilations[0] + 1

    def most_lines(self, line: Size) -> Size:
        """Of results, in a band that fits the cache."""
        room = BAND_BYTES // (self.channels * F32.itemsize) // maximum(line, 1)
        spare = maximum(room - self.lines_for(1), 0)
        return maximum(spare // self.windows.strides[0] + 1, FEWEST_LINES)

    def pays(self, depth: Size) -> bool:
        """Whether the halo costs less than storing would, where A has so many columns."""
        plan, height = self.plan, self.windows.counts[0]
        lines = estimate(self.most_lines(self.line if isinstance(self.line, int) else TYPICAL_LINE))
        lines = min(lines, height) if isinstance(height, int) else lines
        halo = estimate(self.lines_for(lines)) / max(lines * self.windows.strides[0], 1) - 1
        return halo * estimate(depth) <= STORED_COST * (1 + (plan.format is not None))
