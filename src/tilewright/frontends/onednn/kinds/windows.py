"""Convolution, pooling and resizing. Each is an ONNX operator with its attributes respelled."""

from collections.abc import Sequence
from typing import Any

import onnx
from onnx import helper

from tilewright.frontends.onednn.call import Call, kind
from tilewright.frontends.onnx.coverage import Definitions
from tilewright.frontends.onnx.files import ModelFile
from tilewright.frontends.onnx.operators.shapes import size_from
from tilewright.frontends.onnx.scope import Model, Scope
from tilewright.ir.builder import Builder
from tilewright.ir.dtypes import F32
from tilewright.ir.graph import Node, expect
from tilewright.ir.sizes import Size, known_le

OPSET = 22
MAX_STEP = 4096
"""The largest stride, dilation, or window of a transposed convolution."""


def _as_onnx(
    b: Builder, call: Call, operator: str, x: Node, *rest: Node | None, **attributes: Any
) -> Node:
    """Applies `operator` to the image `x`, whose channels ONNX wants first."""
    operands = [b.move_axis(x, call.channel_axis(), 1), *rest]
    names = [str(i) if operand else "" for i, operand in enumerate(operands)]
    node = helper.make_node(operator, names, ["y"], **attributes)
    graph = helper.make_graph([node], operator, [], [onnx.ValueInfoProto(name="y")])
    model = Model(ModelFile(b""), Definitions(onnx.ModelProto()), {})
    scope = Scope(model, b.graph, {"": OPSET}, credited=b.sources[0])
    (y,) = scope.run(graph, {name: y for name, y in zip(names, operands, strict=True) if y})
    return b.move_axis(y, 1, call.channel_axis())


def _spatial_rank(call: Call) -> int:
    x = call.operands[0]
    expect(x.rank > 2, f"{x.type} has no spatial axis")
    return x.rank - 2


def _geometry(call: Call) -> dict[str, Any]:
    rank = _spatial_rank(call)
    before, after = (call.integers(name, []) or [0] * rank for name in ("pads_begin", "pads_end"))
    # oneDNN's pools may hold more dilations than axes.
    strides, dilations = call.integers("strides"), call.integers("dilations", [1] * rank)[:rank]
    fits = len(before) == len(after) == len(strides) == len(dilations) == rank
    expect(fits, f"its strides, dilations and pads do not fit {rank} spatial axes")
    expect(max(0, *strides, *dilations) <= MAX_STEP, f"a stride or dilation exceeds {MAX_STEP}")
    padding = call.choice("auto_pad", ["None", "VALID", "SAME_UPPER", "SAME_LOWER"])
    pads = {"pads": before + after} if padding == "None" else {"auto_pad": padding}
    return {"strides": strides, "dilations": dilations, **pads}


def _convolve(b: Builder, call: Call, operator: str, formats: Sequence[str], **more: Any) -> Node:
    """`formats` are the two layouts of the weights: the window first, and as ONNX has them."""
    x, w, *bias = call.floats()
    expect(w.rank == x.rank, f"{x.type} cannot be convolved with {w.type}")
    if call.choice("weights_format", formats) == formats[0]:
        w = b.transpose(w, [-1, -2, *range(_spatial_rank(call))])
    if operator == "ConvTranspose":
        small = all(known_le(size, MAX_STEP) for size in w.shape[2:])
        expect(small, f"its window must be fixed, and at most {MAX_STEP} along each axis")
    groups = call.integer("groups", 1)
    x, w = call.alike(b, x, w)
    return _as_onnx(b, call, operator, x, w, *bias, group=groups, **_geometry(call), **more)


@kind("Convolution", inputs=2, optional=1)
def convolution(b: Builder, call: Call) -> Node:
    return _convolve(b, call, "Conv", ["XIO", "OIX"])


@kind("ConvTranspose", inputs=2, optional=1)
def transposed_convolution(b: Builder, call: Call) -> Node:
    """oneDNN fills `output_padding` up with zeros, far beyond the rank."""
    rank = _spatial_rank(call)
    extra = [*call.integers("output_padding", []), *[0] * rank][:rank]
    expect(min(extra) >= 0, f"its output_padding {extra} holds a negative amount")
    return _convolve(b, call, "ConvTranspose", ["XOI", "IOX"], output_padding=extra)


@kind("MaxPool", "AvgPool")
def pool(b: Builder, call: Call) -> Node:
    """oneDNN rounds a count up by padding further, and then leaves all padding out of averages."""
    (x,), geometry, rank = call.floats(), _geometry(call), _spatial_rank(call)
    window = call.integers("kernel")
    expect(len(window) == rank, f"its kernel {window} does not fit {rank} spatial axes")
    rounds_up = call.choice("rounding_type", ["floor", "ceil"]) == "ceil"
    if rounds_up and not geometry.get("auto_pad", "").startswith("SAME"):
        pads = geometry.get("pads", [0] * 2 * rank)
        after = [n + stride - 1 for n, stride in zip(pads[rank:], geometry["strides"], strict=True)]
        geometry |= {"auto_pad": "NOTSET", "pads": pads[:rank] + after}
    if call.op.kind == "MaxPool":
        return _as_onnx(b, call, "MaxPool", x, kernel_shape=window, **geometry)
    geometry["count_include_pad"] = not (call.flag("exclude_pad") or rounds_up)
    return _as_onnx(b, call, "AveragePool", b.cast(x, F32), kernel_shape=window, **geometry)


def _resized_space(b: Builder, call: Call) -> Sequence[Size]:
    """A declared size overrules a scale, which the file holds to six digits only."""
    x, first = call.operands[0], 2 if call.channel_axis() == 1 else 1
    rank = _spatial_rank(call)
    if len(call.operands) > 1:
        return b.read_sizes(b.conform(call.operands[1], [rank]))
    if sizes := call.integers("sizes", []):
        return sizes
    scales, declared = call.reals("scales"), call.op.outputs[0].shape or ()
    expect(len(scales) == rank and min(scales) > 0, f"it needs {rank} positive scales")
    space = []
    for axis, scale in enumerate(scales, first):
        size, known = x.shape[axis], declared[axis] if axis < len(declared) else None
        if known is not None and (not isinstance(size, int) or abs(known - size * scale) < 1):
            space.append(b.sizes(known))
        else:
            space.append(b.mul(b.sizes(size, F32), scale))
    return [size_from(b, length) for length in space]


@kind("Interpolate", optional=1)
def interpolate(b: Builder, call: Call) -> Node:
    (x,) = call.alike(b, call.operands[0])
    expect(0 not in x.shape, f"{x.type} holds nothing to interpolate")
    expect("mode" in call.op.attributes, "attribute 'mode' is missing")
    is_nearest = call.choice("mode", ["nearest", "linear", "bilinear", "trilinear"]) == "nearest"
    mapping = call.choice("coordinate_transformation_mode", ["half_pixel", "align_corners"])
    return _as_onnx(
        b,
        call,
        "Resize",
        x,
        *(None, None, b.sizes(list(_resized_space(b, call)))),
        axes=list(range(2, x.rank)),
        mode="nearest" if is_nearest else "linear",
        coordinate_transformation_mode=mapping,
        nearest_mode="round_prefer_ceil",
    )
