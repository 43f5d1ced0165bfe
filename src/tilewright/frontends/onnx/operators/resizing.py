"""Resize and Upsample, one axis at a time.

Coordinates are in f64 and divide last, so that one that should be whole is whole. They fold to
tables when the sizes are static.
"""

from dataclasses import dataclass
from functools import reduce

from tilewright.frontends.onnx.node import OnnxNode
from tilewright.frontends.onnx.operators.interpolation import (
    DEFAULT_SHARPNESS,
    RADIUS,
    filter_weight,
    narrowed,
    weighted,
)
from tilewright.frontends.onnx.operators.shapes import natural_sizes, repeat, size_from
from tilewright.frontends.onnx.registry import operator
from tilewright.ir import functions as fn
from tilewright.ir.builder import Builder, normal_axis
from tilewright.ir.dtypes import F32, F64, FLOATS, I64, working_type
from tilewright.ir.folding import scalar_of
from tilewright.ir.graph import Node, expect
from tilewright.ir.sizes import Expr, Size

_MAPPINGS = (
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
    "tf_half_pixel_for_nn",
    "tf_crop_and_resize",
)
_ROUNDINGS = ("round_prefer_floor", "round_prefer_ceil", "floor", "ceil")


@dataclass(frozen=True)
class _Stretch:
    """An axis goes from `size` to `length` elements, at the scale `over / under`."""

    size: Size
    length: Size
    over: Node
    under: Node
    factor: int | None = None
    """The scale, if it is known to be a whole number."""


def _scaled_length(b: Builder, size: Size, scale: Node) -> Size:
    value = scalar_of(scale)
    expect(value is None or value > 0, f"the scale {value} is not positive")
    if value is not None and isinstance(size, Expr):
        over, under = float(value).as_integer_ratio()
        if under <= 1024:
            return size * over // under
    return size_from(b, b.mul(b.cast(scale, F32), size))


def _by_scale(b: Builder, size: Size, scale: Node) -> _Stretch:
    value = scalar_of(scale)
    factor = int(value) if value is not None and float(value).is_integer() else None
    length = _scaled_length(b, size, scale)
    return _Stretch(size, length, b.cast(scale, F64), b.constant(1, F64), factor)


def _by_length(b: Builder, size: Size, length: Size) -> _Stretch:
    quotient = length // size
    factor = quotient if isinstance(quotient, int) and quotient * size == length else None
    return _Stretch(size, length, b.sizes(length, F64), b.sizes(size, F64), factor)


def _stretches(b: Builder, node: OnnxNode, sizes: list[Size]) -> list[_Stretch]:
    lengths = node.optional(3)
    if lengths is None or lengths.type.count == 0:
        old = "scales" in node.attributes
        scales = b.constant(node.reals("scales"), F32) if old else node[1 if node.opset < 11 else 2]
        scales = b.conform(scales, [len(sizes)])
        return [_by_scale(b, size, b.element(scales, i)) for i, size in enumerate(sizes)]
    expect(lengths.shape == (len(sizes),), f"{len(sizes)} axes cannot take {lengths.type} as sizes")
    pairs = zip(sizes, natural_sizes(b, node.sizes(3)), strict=True)
    stretches = [_by_length(b, size, length) for size, length in pairs]
    policy = node.choice("keep_aspect_ratio_policy", ["stretch", "not_larger", "not_smaller"])
    if policy == "stretch":
        return stretches
    choose = b.minimum if policy == "not_larger" else b.maximum
    scale, one = reduce(choose, (b.div(s.over, s.under) for s in stretches)), b.constant(1, F64)
    return [_Stretch(n, size_from(b, b.add(b.mul(scale, n), 0.5)), scale, one) for n in sizes]


def _coordinates(b: Builder, mapping: str, s: _Stretch, region: list[Node]) -> Node:
    """Where in the input each element of the output lies."""
    position = b.cast(b.iota([s.length], 0), F64)
    steps = b.sizes(s.length - 1, F64)
    alone = b.apply(fn.EQ, steps, 0)
    match mapping:
        case "asymmetric":
            return b.div(b.mul(position, s.under), s.over)
        case "align_corners":
            return b.div(b.mul(position, s.size - 1), b.maximum(steps, 1))
        case "tf_crop_and_resize":
            start, span = b.mul(region[0], s.size - 1), b.mul(b.sub(*region[::-1]), s.size - 1)
            return b.add(
                start, b.select(alone, b.mul(span, 0.5), b.div(b.mul(position, span), steps))
            )
    centre = b.div(b.mul(b.add(position, 0.5), s.under), s.over)
    match mapping:
        case "tf_half_pixel_for_nn":
            return centre
        case "pytorch_half_pixel":
            return b.select(alone, 0, b.sub(centre, 0.5))
        case "half_pixel_symmetric":
            uncovered = b.sub(s.size, b.div(b.mul(s.under, s.length), s.over))
            centre = b.add(centre, b.mul(uncovered, 0.5))
    return b.sub(centre, 0.5)


def _nearest(b: Builder, node: OnnxNode, at: Node, s: _Stretch) -> Node:
    down, up = b.apply(fn.FLOOR, at), b.apply(fn.CEIL, at)
    if node.opset < 11:
        return b.select(b.apply(fn.LT, s.over, s.under), up, down)
    return {
        "round_prefer_floor": b.apply(fn.CEIL, b.sub(at, 0.5)),
        "round_prefer_ceil": b.apply(fn.FLOOR, b.add(at, 0.5)),
        "floor": down,
        "ceil": up,
    }[node.choice("nearest_mode", _ROUNDINGS)]


def _only_repeats(node: OnnxNode, mapping: str) -> bool:
    """Whether the nearest element at a whole scale is the one that a plain repeat gives."""
    rounding = "floor" if node.opset < 11 else node.choice("nearest_mode", _ROUNDINGS)
    if rounding.startswith("round"):
        return mapping in ("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel")
    return rounding == "floor" and mapping in ("asymmetric", "tf_half_pixel_for_nn")


def _take_clamped(b: Builder, x: Node, positions: Node, axis: int) -> Node:
    return b.take(x, b.clamp(b.cast(positions, I64), 0, x.shape[axis] - 1), axis)


def _filtered(
    b: Builder, node: OnnxNode, mode: str, x: Node, axis: int, at: Node, s: _Stretch
) -> Node:
    squeeze = b.constant(1, F64)
    if node.flag("antialias"):  # Shrinking widens the filter.
        squeeze = b.minimum(b.div(s.over, s.under), 1)
    radius = size_from(b, b.apply(fn.CEIL, b.div(RADIUS[mode], squeeze)))
    at = b.unsqueeze(at, [1])
    offsets = b.cast(b.sub(b.iota([2 * radius], 0), radius - 1), F64)
    taps = b.add(b.apply(fn.FLOOR, at), offsets)
    sharpness = node.real("cubic_coeff_a", DEFAULT_SHARPNESS)
    weights = filter_weight(b, mode, b.mul(b.sub(taps, at), squeeze), sharpness)
    if node.flag("exclude_outside"):
        weights = b.select(b.apply(fn.EQ, taps, b.clamp(taps, 0, s.size - 1)), weights, 0)
    if node.flag("exclude_outside") or node.flag("antialias"):
        total = b.sum(weights, [1], keep=True)
        weights = b.div(weights, b.select(b.apply(fn.EQ, total, 0), 1, total))
    weights = b.cast(weights, working_type(x.dtype) if x.dtype in FLOATS else F64)

    def terms(taps: Node, weights: Node) -> Node:
        values = _take_clamped(b, x, taps, axis)
        return weighted(
            b, values, b.broadcast(weights, values.shape, range(axis, axis + taps.rank))
        )

    if radius == 1:  # Two terms fuse into their users, where a reduction would not.
        return b.add(*(terms(b.index(taps, 1, i), b.index(weights, 1, i)) for i in range(2)))
    return b.sum(terms(taps, weights), [axis + 1])


@operator("Resize", "Upsample")
def resize(b: Builder, node: OnnxNode) -> Node:
    x = node[0]
    mode = node.choice("mode", ["nearest", "linear", "bilinear", "cubic"]).removeprefix("bi")
    mapping = node.choice("coordinate_transformation_mode", _MAPPINGS)
    mapping = "asymmetric" if node.opset < 11 else mapping
    crops = mapping == "tf_crop_and_resize"
    axes = [normal_axis(axis, x.rank) for axis in node.integers("axes", range(x.rank))]
    stretches = _stretches(b, node, [x.shape[axis] for axis in axes])
    for i, (axis, s) in enumerate(zip(axes, stretches, strict=True)):
        if s.factor == 1 and not crops:
            continue
        if s.factor and mode == "nearest" and _only_repeats(node, mapping):
            x = repeat(b, x, axis, s.factor)
            continue
        roi = b.cast(b.conform(node[1], [2 * len(axes)]), F64) if crops else None
        region = [b.element(roi, j) for j in (i, len(axes) + i)] if roi else []
        at = _coordinates(b, mapping, s, region)
        if mode == "nearest":
            x = _take_clamped(b, x, _nearest(b, node, at, s), axis)
        else:
            x = _filtered(b, node, mode, x, axis, at, s)
        if crops:
            inside = b.broadcast(b.apply(fn.EQ, at, b.clamp(at, 0, s.size - 1)), x.shape, [axis])
            x = b.select(
                inside, x, b.cast(b.constant(node.real("extrapolation_value", 0)), x.dtype)
            )
    return narrowed(b, x, node[0].dtype)
