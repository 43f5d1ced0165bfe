"""The attributes that convolution and pooling share, and the moves to and from channels last."""

from dataclasses import dataclass

from tilewright.frontends.onnx.node import OnnxNode
from tilewright.ir.builder import Builder
from tilewright.ir.graph import Node, expect
from tilewright.ir.sizes import Shape, Size, ceil_div, maximum, minimum


def channels_last(b: Builder, x: Node) -> Node:
    return b.move_axis(x, 1, -1)


def channels_first(b: Builder, x: Node) -> Node:
    return b.move_axis(x, -1, 1)


def auto_pad(node: OnnxNode) -> str:
    given = node.text("auto_pad", "")  # Some exporters write the default as an empty string.
    return given and node.choice("auto_pad", ["NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"])


def padding_before(node: OnnxNode, total: Size) -> Size:
    """The share of automatic padding that goes in front."""
    return total // 2 if auto_pad(node) == "SAME_UPPER" else total - total // 2


@dataclass(frozen=True)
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

    def count(self, ceil: bool = False) -> Size:
        """With `ceil`, the last window may overhang, if it starts before the end padding."""
        room = self.before + self.size + self.after - self.extent
        if not ceil:
            return maximum(room // self.stride + 1, 0)
        starts = minimum(room + self.stride, self.before + self.size)
        return maximum(ceil_div(starts, self.stride), 0)


def slides(node: OnnxNode, space: Shape, window: Shape) -> list[Slide]:
    rank = len(space)
    strides, dilations = (node.integers(name, [1] * rank) for name in ("strides", "dilations"))
    pads = node.integers("pads", [0] * 2 * rank)
    fits = len(window) == len(strides) == len(dilations) == len(pads) / 2 == rank > 0
    expect(fits, f"its window, strides, dilations and pads do not fit {rank} spatial axes")
    positive = all(n > 0 for n in (*window, *strides, *dilations) if isinstance(n, int))
    expect(positive, "its window, strides and dilations are not all positive")
    expect(min(pads) >= 0, f"its pads {pads} hold a negative amount")
    result = []
    for i, (size, stride) in enumerate(zip(space, strides, strict=True)):
        ends: tuple[Size, Size] = (0, 0) if auto_pad(node) == "VALID" else (pads[i], pads[rank + i])
        if auto_pad(node).startswith("SAME"):
            total = maximum((window[i] - 1) * dilations[i] - (size - 1) % stride, 0)
            ends = (padding_before(node, total), total - padding_before(node, total))
        result.append(Slide(size, window[i], stride, dilations[i], *ends))
    return result
