"""Resizes a tensor, one axis at a time.

Coordinates are in f64 and divide last, so that one that should be whole is whole. They fold to
tables when the sizes are static.
"""

from collections.abc import Sequence

from tilewright.frontends.common.interpolation import (
    DEFAULT_SHARPNESS,
    RADIUS,
    filter_weight,
    weighted,
)
from tilewright.frontends.common.shapes import repeat, size_from
from tilewright.ir import functions as fn
from tilewright.ir.builder import Builder
from tilewright.ir.dtypes import F64, FLOATS, I64, working_type
from tilewright.ir.graph import Node
from tilewright.ir.sizes import Size
from tilewright.records import record

MAPPINGS = (
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
    "tf_half_pixel_for_nn",
    "tf_crop_and_resize",
)
ROUNDINGS = ("round_prefer_floor", "round_prefer_ceil", "floor", "ceil")


@record
class Stretch:
    """An axis goes from `size` to `length` elements, at the scale `over / under`."""

    size: Size
    length: Size
    over: Node
    under: Node
    factor: int | None = None
    """The scale, if it is known to be a whole number."""


def stretch_to(b: Builder, size: Size, length: Size) -> Stretch:
    quotient = length // size
    factor = quotient if isinstance(quotient, int) and quotient * size == length else None
    return Stretch(size, length, b.sizes(length, F64), b.sizes(size, F64), factor)


@record
class Resampling:
    mode: str
    """`nearest`, `linear` or `cubic`."""
    mapping: str
    """One of `MAPPINGS`."""
    rounding: str
    """One of `ROUNDINGS`, or `by_scale`, which is up when shrinking and otherwise down."""
    antialias: bool = False
    exclude_outside: bool = False
    sharpness: float = DEFAULT_SHARPNESS
    fill: float = 0
    """The value wherever a region leaves the input."""


def _coordinates(b: Builder, mapping: str, s: Stretch, region: Sequence[Node]) -> Node:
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


def _nearest(b: Builder, rounding: str, at: Node, s: Stretch) -> Node:
    down, up = b.apply(fn.FLOOR, at), b.apply(fn.CEIL, at)
    if rounding == "by_scale":
        return b.select(b.apply(fn.LT, s.over, s.under), up, down)
    return {
        "round_prefer_floor": b.apply(fn.CEIL, b.sub(at, 0.5)),
        "round_prefer_ceil": b.apply(fn.FLOOR, b.add(at, 0.5)),
        "floor": down,
        "ceil": up,
    }[rounding]


def _only_repeats(how: Resampling) -> bool:
    """Whether the nearest element at a whole scale is the one that a plain repeat gives."""
    if how.rounding.startswith("round"):
        return how.mapping in ("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel")
    return how.rounding != "ceil" and how.mapping in ("asymmetric", "tf_half_pixel_for_nn")


def _take_clamped(b: Builder, x: Node, positions: Node, axis: int) -> Node:
    return b.take(x, b.clamp(b.cast(positions, I64), 0, x.shape[axis] - 1), axis)


def _filtered(b: Builder, how: Resampling, x: Node, axis: int, at: Node, s: Stretch) -> Node:
    squeeze = b.constant(1, F64)
    if how.antialias:  # Shrinking widens the filter.
        squeeze = b.minimum(b.div(s.over, s.under), 1)
    radius = size_from(b, b.apply(fn.CEIL, b.div(RADIUS[how.mode], squeeze)))
    at = b.unsqueeze(at, [1])
    offsets = b.cast(b.sub(b.iota([2 * radius], 0), radius - 1), F64)
    taps = b.add(b.apply(fn.FLOOR, at), offsets)
    weights = filter_weight(b, how.mode, b.mul(b.sub(taps, at), squeeze), how.sharpness)
    if how.exclude_outside:
        weights = b.select(b.apply(fn.EQ, taps, b.clamp(taps, 0, s.size - 1)), weights, 0)
    if how.exclude_outside or how.antialias:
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


def resize_axis(
    b: Builder, x: Node, axis: int, s: Stretch, how: Resampling, region: Sequence[Node] = ()
) -> Node:
    """A filter widens the type, for the caller to narrow once all axes are done.

    `region` is the start and the end that `tf_crop_and_resize` needs, as fractions of the axis.
    """
    if s.factor == 1 and not region:
        return x
    if s.factor and how.mode == "nearest" and _only_repeats(how):
        return repeat(b, x, axis, s.factor)
    at = _coordinates(b, how.mapping, s, region)
    if how.mode == "nearest":
        x = _take_clamped(b, x, _nearest(b, how.rounding, at, s), axis)
    else:
        x = _filtered(b, how, x, axis, at, s)
    if not region:
        return x
    inside = b.broadcast(b.apply(fn.EQ, at, b.clamp(at, 0, s.size - 1)), x.shape, [axis])
    return b.select(inside, x, b.cast(b.constant(how.fill), x.dtype))
