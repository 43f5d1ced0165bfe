"""Convolution, pooling and resizing, of images that have their channels first or last."""

from collections.abc import Sequence
from dataclasses import replace

from tilewright.frontends.common.convolution import (
    as_filters,
    convolve,
    convolve_transposed,
    with_bias,
)
from tilewright.frontends.common.interpolation import narrowed
from tilewright.frontends.common.pooling import Pool
from tilewright.frontends.common.resizing import Resampling, resize_axis, stretch_to
from tilewright.frontends.common.shapes import natural_sizes, size_from
from tilewright.frontends.common.sliding import Geometry
from tilewright.frontends.onednn.call import Call, kind
from tilewright.ir.builder import Builder
from tilewright.ir.dtypes import F32, working_type
from tilewright.ir.graph import Node, expect
from tilewright.ir.sizes import Size, known_le

MAX_STEP = 4096
"""The largest stride, dilation, or window of a transposed convolution."""


def _spatial_rank(call: Call) -> int:
    x = call.operands[0]
    expect(x.rank > 2, f"{x.type} has no spatial axis")
    return x.rank - 2


def _geometry(call: Call) -> Geometry:
    rank = _spatial_rank(call)
    before, after = (call.integers(name, []) or [0] * rank for name in ("pads_begin", "pads_end"))
    # oneDNN's pools may hold more dilations than axes.
    strides, dilations = call.integers("strides"), call.integers("dilations", [1] * rank)[:rank]
    fits = len(before) == len(after) == len(strides) == len(dilations) == rank
    expect(fits, f"its strides, dilations and pads do not fit {rank} spatial axes")
    expect(max(0, *strides, *dilations) <= MAX_STEP, f"a stride or dilation exceeds {MAX_STEP}")
    padding = call.choice("auto_pad", ["None", "VALID", "SAME_UPPER", "SAME_LOWER"])
    pads = before + after if padding == "None" else [0] * 2 * rank
    return Geometry(strides, dilations, pads, padding)


def _operands(b: Builder, call: Call, formats: Sequence[str]) -> tuple[Node, Node, Node | None]:
    """The image with its channels last, the weights with their window last, and the bias.

    `formats` are the two layouts of the weights: with the window first, and with it last.
    """
    x, w, *bias = call.floats()
    expect(w.rank == x.rank, f"{x.type} cannot be convolved with {w.type}")
    if call.choice("weights_format", formats) == formats[0]:
        w = b.transpose(w, [-1, -2, *range(_spatial_rank(call))])
    x, w = call.alike(b, x, w)
    return b.move_axis(x, call.channel_axis(), -1), w, bias[0] if bias else None


@kind("Convolution", inputs=2, optional=1)
def convolution(b: Builder, call: Call) -> Node:
    (x, w, bias), groups = _operands(b, call, ["XIO", "OIX"]), call.integer("groups", 1)
    axes = _geometry(call).slides(x.shape[1:-1], w.shape[2:])
    y = convolve(b, x, as_filters(b, w), axes, groups, working_type(x.dtype))
    return b.move_axis(with_bias(b, y, bias, x.dtype), -1, call.channel_axis())


@kind("ConvTranspose", inputs=2, optional=1)
def transposed_convolution(b: Builder, call: Call) -> Node:
    """oneDNN fills `output_padding` up with zeros, far beyond the rank."""
    rank = _spatial_rank(call)
    extra = [*call.integers("output_padding", []), *[0] * rank][:rank]
    expect(min(extra) >= 0, f"its output_padding {extra} holds a negative amount")
    x, w, bias = _operands(b, call, ["XOI", "IOX"])
    small = all(known_le(size, MAX_STEP) for size in w.shape[2:])
    expect(small, f"its window must be fixed, and at most {MAX_STEP} along each axis")
    y = convolve_transposed(b, x, w, _geometry(call), call.integer("groups", 1), extra)
    return b.move_axis(with_bias(b, y, bias, x.dtype), -1, call.channel_axis())


@kind("MaxPool", "AvgPool")
def pooling(b: Builder, call: Call) -> Node:
    """oneDNN rounds a count up by padding further, and then leaves all padding out of averages."""
    (x,), geometry, rank = call.floats(), _geometry(call), _spatial_rank(call)
    window = call.integers("kernel")
    expect(len(window) == rank, f"its kernel {window} does not fit {rank} spatial axes")
    x = b.move_axis(x, call.channel_axis(), -1)
    axes = geometry.slides(x.shape[1:-1], window)
    rounds_up = call.choice("rounding_type", ["floor", "ceil"]) == "ceil"
    if rounds_up and not geometry.pads_to_same:
        axes = [replace(axis, after=axis.after + axis.stride - 1) for axis in axes]
    if call.op.kind == "MaxPool":
        y = Pool(b, axes).maximum(x)
    else:
        y = Pool(b, axes).average(b.cast(x, F32), not (call.flag("exclude_pad") or rounds_up))
    return b.move_axis(y, -1, call.channel_axis())


def _spatial_axes(call: Call) -> range:
    first = 2 if call.channel_axis() == 1 else 1
    return range(first, first + _spatial_rank(call))


def _resized_space(b: Builder, call: Call) -> Sequence[Size]:
    """A declared size overrules a scale, which the file holds to six digits only."""
    x, rank = call.operands[0], _spatial_rank(call)
    if len(call.operands) > 1:
        return b.read_sizes(b.conform(call.operands[1], [rank]))
    if sizes := call.integers("sizes", []):
        expect(len(sizes) == rank, f"its sizes {sizes} do not fit {rank} spatial axes")
        return sizes
    scales, declared = call.reals("scales"), call.op.outputs[0].shape or ()
    expect(len(scales) == rank and min(scales) > 0, f"it needs {rank} positive scales")
    space = []
    for axis, scale in zip(_spatial_axes(call), scales, strict=True):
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
    how = Resampling("nearest" if is_nearest else "linear", mapping, "round_prefer_ceil")
    y, lengths = x, natural_sizes(b, _resized_space(b, call))
    for axis, length in zip(_spatial_axes(call), lengths, strict=True):
        y = resize_axis(b, y, axis, stretch_to(b, x.shape[axis], length), how)
    return narrowed(b, y, x.dtype)
