"""How the windows of convolution and pooling move, and the moves to and from channels last."""

from collections.abc import Sequence

from tilewright.ir.builder import Builder
from tilewright.ir.graph import Node, expect
from tilewright.ir.sizes import Size, ceil_div, maximum, minimum
from tilewright.records import record


def channels_last(b: Builder, x: Node) -> Node:
    return b.move_axis(x, 1, -1)


def channels_first(b: Builder, x: Node) -> Node:
    return b.move_axis(x, -1, 1)


@record
class Slide:
    """How a window moves along one axis of `size` elements."""

    size: Size
    window: Size
    stride: int
    dilation: int
    before: Size
    after: Size

    @property
    def extent(self) -> Size:
        return (self.window - 1) * self.dilation + 1

    @property
    def room(self) -> Size:
        """How far the window can move, which is negative if it does not fit."""
        return self.before + self.size + self.after - self.extent

    def count(self, ceil: bool = False) -> Size:
        """With `ceil`, the last window may overhang, if it starts before the end padding."""
        room = self.room
        if not ceil:
            return maximum(room // self.stride + 1, 0)
        starts = minimum(room + self.stride, self.before + self.size)
        return maximum(ceil_div(starts, self.stride), 0)


@record
class Geometry:
    """How a window moves along every spatial axis, whatever their sizes."""

    strides: Sequence[int]
    dilations: Sequence[int]
    pads: Sequence[Size]
    """The amounts before each axis, and then those after."""
    auto_pad: str = ""
    """`VALID`, `SAME_UPPER` and `SAME_LOWER` overrule `pads`."""

    @property
    def pads_to_same(self) -> bool:
        return self.auto_pad.startswith("SAME")

    def padding_before(self, total: Size) -> Size:
        """The share of automatic padding that goes in front."""
        return total // 2 if self.auto_pad == "SAME_UPPER" else total - total // 2

    def slides(self, space: Sequence[Size], window: Sequence[Size]) -> list[Slide]:
        rank, strides, dilations, pads = len(space), self.strides, self.dilations, self.pads
        fits = len(window) == len(strides) == len(dilations) == len(pads) / 2 == rank > 0
        expect(fits, f"its window, strides, dilations and pads do not fit {rank} spatial axes")
        positive = all(n > 0 for n in (*window, *strides, *dilations) if isinstance(n, int))
        expect(positive, "its window, strides and dilations are not all positive")
        natural = all(n >= 0 for n in pads if isinstance(n, int))
        expect(natural, f"its pads {pads} hold a negative amount")
        result = []
        for i, (size, stride) in enumerate(zip(space, strides, strict=True)):
            ends = (0, 0) if self.auto_pad == "VALID" else (pads[i], pads[rank + i])
            if self.pads_to_same:
                total = maximum((window[i] - 1) * dilations[i] - (size - 1) % stride, 0)
                ends = (self.padding_before(total), total - self.padding_before(total))
            result.append(Slide(size, window[i], stride, dilations[i], *ends))
        return result
