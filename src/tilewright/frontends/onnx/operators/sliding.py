"""The attributes that convolution and pooling share."""

from tilewright.frontends.common.sliding import Geometry, Slide
from tilewright.frontends.onnx.node import OnnxNode
from tilewright.ir.sizes import Shape


def geometry_of(node: OnnxNode, rank: int) -> Geometry:
    strides, dilations = (node.integers(name, [1] * rank) for name in ("strides", "dilations"))
    given = node.text("auto_pad", "")  # Some exporters write the default as an empty string.
    auto_pad = given and node.choice("auto_pad", ["NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"])
    return Geometry(strides, dilations, node.integers("pads", [0] * 2 * rank), auto_pad)


def slides(node: OnnxNode, space: Shape, window: Shape) -> list[Slide]:
    return geometry_of(node, len(space)).slides(space, window)
