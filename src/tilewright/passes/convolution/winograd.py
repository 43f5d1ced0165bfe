"""Chooses Winograd's method where it pays, and transforms the weights for it.

It trades multiplications for additions and for larger weights, which every run reads from memory.
So it wants enough channels to hide the first, and enough pixels to hide the second.
"""

import itertools
from dataclasses import replace
from math import prod

from tilewright.ir import ops
from tilewright.ir.builder import Builder
from tilewright.ir.composites import Conv
from tilewright.ir.dtypes import F32
from tilewright.ir.formats import GRANULE
from tilewright.ir.graph import Node
from tilewright.ir.layouts import MixAndPack, Pack, Unpack
from tilewright.ir.sizes import Size, ints, is_static, known_le, product, round_up
from tilewright.options import FULL_PRECISION
from tilewright.passes.context import Context
from tilewright.passes.convolution.filters import channel_weights, with_probes
from tilewright.passes.narrow.formats import BLOCK_COST, speed_of
from tilewright.plans.products import NARROW_PANEL, Plan
from tilewright.plans.winograd import (
    DEEP_TILE,
    FEWEST_TILES,
    MOST_TILES,
    SMALL_IMAGE,
    Tiling,
    Winograd,
    filter_transform,
    rounding_gain,
)
from tilewright.targets import Target

# Costs, in multiply-adds of the microkernel.
TRANSFORM_COST = 7
"""To transform one element of a tile along one axis, in or out."""
FETCH_COST = 12
"""To fetch one weight from memory, which overlaps with the arithmetic."""

TYPICAL_PIXELS = 256
"""Assumed for an image whose sides are not fixed. Tiles cover so many without waste."""

LEAST_GAIN = 1.25
LEAST_STRIDED_GAIN = 1.6
"""With strides in an image, a tile has so many positions that few tiles fit the cache."""

TILES = {1: (2, 3, 4, 5, 6), 2: (2, 4), 3: (2, 4)}
"""By the number of axes."""
MOST_TAPS, MOST_POSITIONS = 16, 81
MOST_ROUNDING_GAIN = 8.5
"""Just over that of a 3x3 window in tiles of 4x4."""
MOST_GAIN_OF_AN_AXIS = 3.6
"""Longer tiles gain a speech synthesiser 4% in speed, and triple the error of its sound."""

BLOCK_BYTES = 400 << 10
"""What the transformed tiles of a task may take of the second-level cache."""


def choose_tiles(node: Node, target: Target, precision: int) -> tuple[Tiling, ...] | None:
    """The tiles that make a convolution fastest, if any beat a direct one."""
    conv, (x, w) = node.op, node.operands
    assert isinstance(conv, Conv)
    is_plain = conv.groups == 1 and x.dtype == w.dtype == node.dtype == F32
    if not (is_plain and isinstance(w.op, ops.Constant) and is_static(w.shape)):
        return None
    if not target.product(F32, F32, F32).unit.computes:
        return None  # A matrix unit multiplies faster than vectors can transform.
    *window, inputs, outputs = ints(w.shape)
    batch, side = _fixed_or(node.shape[0], 1), round(TYPICAL_PIXELS ** (1 / max(len(window), 1)))
    sides = [_fixed_or(size, side) for size in node.shape[1:-1]]
    in_lanes, out_lanes = ints(round_up(n, target.lanes(F32)) for n in (inputs, outputs))

    def cost(axes: tuple[Tiling, ...]) -> int:
        tiles = batch * prod(ints(map(Tiling.count, axes, sides)))
        products = max(tiles, FETCH_COST) * inputs * out_lanes
        moves = TRANSFORM_COST * len(axes) * tiles * (in_lanes + out_lanes)
        return prod(axis.positions for axis in axes) * (products + moves)

    speed, share = speed_of(target, precision), precision / FULL_PRECISION
    if inputs < GRANULE:
        speed = share = 1
    speed = max(speed * inputs / (inputs + BLOCK_COST / 2), 1)  # Each pixel has a scale.
    direct = prod(window) * max(batch * prod(sides) / speed, FETCH_COST * share)
    best = min(_candidates(conv, window), key=cost, default=None)
    gain = LEAST_STRIDED_GAIN if sum(x > 1 for x in conv.strides) > 1 else LEAST_GAIN
    if best is None or cost(best) * gain >= direct * inputs * out_lanes:
        return None
    return best


def _candidates(conv: Conv, window: list[int]) -> list[tuple[Tiling, ...]]:
    def tilings(taps: int, stride: int, dilation: int) -> list[Tiling]:
        if taps == 1:
            return [Tiling(1, 1, stride)]
        fits = stride <= taps <= MOST_TAPS and 1 in (stride, dilation)
        found = [Tiling(n, taps, stride, dilation) for n in TILES.get(len(window), ()) if fits]
        return [axis for axis in found if rounding_gain(axis) <= MOST_GAIN_OF_AN_AXIS]

    return [
        axes
        for axes in itertools.product(*map(tilings, window, conv.strides, conv.dilations))
        if 1 < prod(axis.positions for axis in axes) <= MOST_POSITIONS
        if prod(map(rounding_gain, axes)) <= MOST_ROUNDING_GAIN
    ]


def _fixed_or(size: Size, typical: int) -> int:
    return size if isinstance(size, int) else typical


def _plan(context: Context, image: Node, axes: tuple[Tiling, ...], outputs: int) -> Plan:
    """Narrow panels are a little slower, but suit any threads, any targets and any outputs."""
    instruction = context.target.multiply_add(F32)
    sides = zip(axes, image.shape[1:-1], strict=True)
    is_large = known_le(SMALL_IMAGE, product(side // (x.tile * x.stride) for x, side in sides))
    is_deep = known_le(DEEP_TILE, prod(axis.positions for axis in axes) * image.shape[-1])
    is_awkward = instruction.panel_width(outputs) <= NARROW_PANEL or len(context.fleet) > 1
    if is_awkward or (is_deep and not is_large):
        return Plan.in_narrow_panels(instruction, outputs, F32)
    return Plan.of(instruction, outputs, F32)


def emit_winograd(
    b: Builder, image: Node, w: Node, axes: tuple[Tiling, ...], context: Context
) -> Node | None:
    """None if the filters were designed rather than trained."""
    assert isinstance(w.op, ops.Constant)
    if (weights := channel_weights(w.op.value)) is None:
        return None
    (inputs, outputs), positions = ints(w.shape[-2:]), prod(axis.positions for axis in axes)
    plan = _plan(context, image, axes, outputs)
    width, panels = plan.width, -(-outputs // plan.width)
    filters, weights = with_probes(w.op.value.reshape(-1, outputs), weights, panels * width)
    matrix = b.emit(ops.Constant(filters))
    packings = Pack(width), MixAndPack(width, matrix=filter_transform(axes))
    taps, transformed = (b.emit(Unpack(outputs), b.emit(x, matrix)) for x in packings)
    fitting = BLOCK_BYTES // (positions * inputs * F32.itemsize)
    (rows,) = ints([round_up(min(max(fitting, FEWEST_TILES), MOST_TILES), plan.instruction.height)])
    plan = replace(plan, rows=rows, depth=inputs, panels=panels)
    return b.emit(Winograd(axes, plan), image, taps, transformed, b.constant(weights))
