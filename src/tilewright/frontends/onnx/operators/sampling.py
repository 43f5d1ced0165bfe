"""Operators that read an image at computed coordinates."""

import itertools
from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

from tilewright.frontends.common.convolution import with_bias
from tilewright.frontends.common.interpolation import RADIUS, filter_weight, narrowed, weighted
from tilewright.frontends.common.shapes import natural_sizes, size_from
from tilewright.frontends.common.sliding import channels_first, channels_last
from tilewright.frontends.onnx.node import OnnxNode
from tilewright.frontends.onnx.operators.slicing import reflected
from tilewright.frontends.onnx.operators.sliding import slides
from tilewright.frontends.onnx.registry import operator
from tilewright.ir import functions as fn
from tilewright.ir.algorithms.boxes import PoolBoxes
from tilewright.ir.builder import Builder
from tilewright.ir.dtypes import I32, I64, DType, extremes, working_type
from tilewright.ir.functions import Combiner
from tilewright.ir.graph import Node, expect
from tilewright.ir.sizes import MAX_SIZE, Size, product


class _Tap(NamedTuple):
    """One of the positions along an axis that a sample blends."""

    position: Node
    weight: Node


def _taps(b: Builder, mode: str, at: Node) -> list[_Tap]:
    """The indices may lie outside the image."""

    def index(position: Node) -> Node:
        return b.clamp(b.cast(position, I64), -MAX_SIZE, MAX_SIZE)

    if mode == "nearest":
        return [_Tap(index(b.apply(fn.ROUND, at)), b.full(at.shape, 1, at.dtype))]
    base = b.apply(fn.FLOOR, at)
    return [
        _Tap(b.add(index(base), i), filter_weight(b, mode, b.sub(b.sub(at, base), i)))
        for i in range(1 - RADIUS[mode], 1 + RADIUS[mode])
    ]


def _clamped(b: Builder, tap: _Tap, size: Size) -> _Tap:
    return _Tap(b.clamp(tap.position, 0, size - 1), tap.weight)


def _zero_outside(b: Builder, tap: _Tap, size: Size) -> _Tap:
    index = b.clamp(tap.position, 0, size - 1)
    return _Tap(index, b.select(b.apply(fn.EQ, index, tap.position), tap.weight, 0))


def _terms(
    b: Builder,
    x: Node,
    leading: Sequence[Node],
    axes: Sequence[list[_Tap]],
    trailing: Sequence[Node] = (),
) -> list[Node]:
    """The weighted elements that add up to each sample. Two lists index the other axes."""
    terms = []
    for corner in itertools.product(*axes):
        values = b.gather(x, [*leading, *(tap.position for tap in corner), *trailing])
        terms.append(weighted(b, values, reduce(b.mul, (tap.weight for tap in corner))))
    return terms


def _positions(b: Builder, rank: int, axis: int, size: Size, dtype: DType = I64) -> Node:
    """0, 1, … along `axis`, with the size 1 along all others."""
    return b.cast(b.iota([size if i == axis else 1 for i in range(rank)], axis), dtype)


@operator("GridSample")
def grid_sample(b: Builder, node: OnnxNode) -> Node:
    x, grid = node[0], b.cast(node[1], working_type(node[1].dtype))
    expect(grid.rank == x.rank > 2, f"{x.type} cannot be sampled at {grid.type}")
    grid = b.conform(grid, (x.shape[0], *grid.shape[1:-1], x.rank - 2))
    modes = ["linear", "nearest", "cubic", "bilinear", "bicubic"]
    mode, corners = node.choice("mode", modes).removeprefix("bi"), node.flag("align_corners")
    padding = node.choice("padding_mode", ["zeros", "border", "reflection"])
    axes = []
    for i, size in enumerate(x.shape[2:]):
        unit = b.add(b.unsqueeze(b.index(grid, -1, x.rank - 3 - i), [1]), 1)
        doubled = b.mul(unit, size - 1) if corners else b.sub(b.mul(unit, size), 1)
        taps = _taps(b, mode, b.mul(doubled, 0.5))
        if padding == "reflection":
            taps = [_Tap(reflected(b, tap.position, size, not corners), tap.weight) for tap in taps]
        confine = _zero_outside if padding == "zeros" else _clamped
        axes.append([confine(b, tap, size) for tap in taps])
    shape = (*x.shape[:2], *grid.shape[1:-1])
    leading = [b.iota(shape, 0), b.iota(shape, 1)]
    if mode == "nearest" and x.dtype != grid.dtype:
        inside = b.apply(fn.LT, 0, reduce(b.mul, (taps[0].weight for taps in axes)))
        return b.select(inside, b.gather(x, [*leading, *(taps[0].position for taps in axes)]), 0)
    return narrowed(b, reduce(b.add, _terms(b, x, leading, axes)), x.dtype)


@operator("AffineGrid")
def affine_grid(b: Builder, node: OnnxNode) -> Node:
    batch, _, *space = natural_sizes(b, node.sizes(1))
    rank, dtype = len(space), working_type(node[0].dtype)
    theta = b.cast(b.conform(node[0], (batch, rank, rank + 1)), dtype)
    shape = (batch, *space, rank)

    def column(i: int) -> Node:
        return b.broadcast(b.index(theta, 2, i), shape, [0, rank + 1])

    grid = column(rank)
    for i, size in enumerate(space):
        doubled = b.mul(_positions(b, rank + 2, 1 + i, size, dtype), 2)
        if node.flag("align_corners"):
            unit = b.div(doubled, b.maximum(b.sizes(size - 1, dtype), 1))
        else:
            unit = b.div(b.add(doubled, 1), size)
        grid = b.add(grid, b.mul(column(rank - 1 - i), b.sub(unit, 1)))
    return b.cast(grid, node[0].dtype)


def _pool_boxes(
    b: Builder, combiner: Combiner, x: Node, images: Node, axes: Sequence[tuple[_Tap, Node]]
) -> Node:
    """Each axis has its taps, as `[box, bin, tap]`, and how many of them each bin uses."""
    ((down, down_counts), (across, across_counts)), (n, channels, height, width) = axes, x.shape
    first_lines = b.mul(b.take(b.iota([n], 0), images, 0), height)
    down = _Tap(b.add(down.position, b.unsqueeze(first_lines, [1, 2])), down.weight)
    image = b.reshape(channels_last(b, b.cast(x, down.weight.dtype)), (n * height, width, channels))
    pooled = b.emit(PoolBoxes(combiner), image, *down, down_counts, *across, across_counts)
    return channels_first(b, pooled)


@operator("RoiAlign")
def roi_align(b: Builder, node: OnnxNode) -> Node:
    """Along each axis, every sample of a bin is a pair of taps."""
    x, dtype = node[0], working_type(node[0].dtype)
    regions = node[1].shape[0]
    mappings = ["half_pixel", "output_half_pixel"][:: 1 if node.opset >= 16 else -1]
    centred = node.choice("coordinate_transformation_mode", mappings) == "half_pixel"
    boxes = b.mul(b.cast(b.conform(node[1], (regions, 4)), dtype), node.real("spatial_scale", 1))
    boxes = b.unsqueeze(b.sub(boxes, 0.5) if centred else boxes, range(2, 5))
    ratio = node.integer("sampling_ratio", 0)
    axes, counts = [], []
    for i, name in enumerate(["output_height", "output_width"]):
        bins, size = node.integer(name, 1), x.shape[2 + i]
        start = b.index(boxes, 1, 1 - i)
        span = b.sub(b.index(boxes, 1, 3 - i), start)
        width = b.div(span if centred else b.maximum(span, 1), bins)
        count = b.constant(ratio, dtype) if ratio > 0 else b.maximum(b.apply(fn.CEIL, width), 0)
        most = size_from(b, b.reduce(Combiner.MAXIMUM, b.cast(count, I64), range(count.rank)))
        at = b.add(start, b.mul(_positions(b, 4, 1, bins, dtype), width))
        at = b.add(at, b.div(b.mul(b.add(_positions(b, 4, 2, most, dtype), 0.5), width), count))
        near = b.apply(fn.EQ, at, b.clamp(at, -1, size))
        low, high = (_clamped(b, x, size) for x in _taps(b, "linear", b.clamp(at, 0, size - 1)))
        is_low = b.apply(fn.EQ, _positions(b, 4, 3, 2), 0)
        position, weight = (b.select(is_low, *pair) for pair in zip(low, high, strict=True))
        pairs = position, b.select(near, weight, 0)
        taps = _Tap(*(b.reshape(x, (regions, bins, 2 * most)) for x in pairs))
        used = b.add(b.mul(b.cast(count, I64), 2), b.full((regions, bins, 1, 1), 0, I64))
        axes.append((taps, b.squeeze(used, [2, 3])))
        counts.append(count)
    images, count = b.conform(node[2], [regions]), b.mul(*counts)
    if node.choice("mode", ["avg", "max"]) == "avg":
        result = b.div(_pool_boxes(b, Combiner.SUM, x, images, axes), b.maximum(count, 1))
    else:
        peaks = _pool_boxes(b, Combiner.MAXIMUM, x, images, axes)
        result = b.select(b.apply(fn.LT, 0, count), peaks, 0)
    return b.cast(result, x.dtype)


@operator("CropAndResize", domain="com.microsoft")
def crop_and_resize(b: Builder, node: OnnxNode) -> Node:
    """Works on `[region, channel, row, column]`. A box's corners are fractions of the image."""
    x, dtype, regions = node[0], working_type(node[0].dtype), node[1].shape[0]
    boxes = b.unsqueeze(b.cast(b.conform(node[1], (regions, 4)), dtype), range(2, 5))
    is_nearest = node.choice("mode", ["bilinear", "nearest"]) == "nearest"
    axes, inside = [], []
    for i, length in enumerate(natural_sizes(b, node.sizes(3))):
        size, start, end = x.shape[2 + i], b.index(boxes, 1, i), b.index(boxes, 1, 2 + i)
        step = b.div(b.mul(b.sub(end, start), size - 1), length - 1)
        position = _positions(b, 4, 2 + i, length, dtype)
        at = b.add(b.mul(start, size - 1), b.mul(position, step))
        at = b.select(b.apply(fn.EQ, position, length - 1), b.mul(end, size - 1), at)
        middle = b.mul(b.mul(b.add(start, end), 0.5), size - 1)
        at = b.select(b.apply(fn.EQ, b.sizes(length), 1), middle, at)
        inside.append(b.apply(fn.EQ, at, b.clamp(at, 0, size - 1)))
        at = b.apply(fn.FLOOR, b.add(at, 0.5)) if is_nearest else at
        taps = _taps(b, "nearest" if is_nearest else "linear", at)
        axes.append([_clamped(b, tap, size) for tap in taps])
    images = b.unsqueeze(b.conform(node[2], [regions]), range(1, 4))
    blend = reduce(b.add, _terms(b, x, [images, _positions(b, 4, 1, x.shape[1])], axes))
    fill = node.real("extrapolation_value", 0)
    return b.cast(b.select(b.apply(fn.AND, *inside), blend, fill), x.dtype)


@operator("MaxRoiPool")
def max_roi_pool(b: Builder, node: OnnxNode) -> Node:
    """A bin has every pixel that it overlaps. An empty one gives 0."""
    x, dtype = node[0], working_type(node[0].dtype)
    regions = b.cast(b.conform(node[1], (node[1].shape[0], 5)), working_type(node[1].dtype))
    scaled = b.mul(regions, node.real("spatial_scale", 1))
    half = b.select(b.apply(fn.LT, scaled, 0), b.scalar(-0.5, scaled.dtype), 0.5)
    corners = b.cast(b.cast(b.add(scaled, half), I32), I64)
    axes = []
    for axis, bins in zip((2, 3), node.integers("pooled_shape"), strict=True):
        start, end = (b.unsqueeze(b.index(corners, 1, i - axis), [1]) for i in (4, 6))
        span, size = b.maximum(b.add(b.sub(end, start), 1), 1), x.shape[axis]
        before = b.mul(_positions(b, 2, 1, bins), span)
        low, high = (
            b.clamp(b.add(start, b.div(edge, bins)), 0, size)
            for edge in (before, b.add(before, b.add(span, bins - 1)))
        )
        positions = b.add(b.unsqueeze(low, [2]), _positions(b, 3, 2, size))
        axes.append((_Tap(positions, b.full(positions.shape, 1, dtype)), b.sub(high, low)))
    peaks = _pool_boxes(b, Combiner.MAXIMUM, x, b.cast(b.index(regions, 1, 0), I64), axes)
    return b.cast(b.select(b.apply(fn.EQ, peaks, extremes(dtype)[0]), 0, peaks), x.dtype)


@operator("DeformConv")
def deform_conv(b: Builder, node: OnnxNode) -> Node:
    """Samples `[n, *counts, tap, offset group, channel]`, and multiplies that by the weights.

    With the channels last, each sample is a run of neighbours in memory.
    """
    x, w, dtype = node[0], node[1], working_type(node[0].dtype)
    groups, parts = node.integer("group", 1), node.integer("offset_group", 1)
    along = slides(node, x.shape[2:], w.shape[2:])
    (n, channels), taps, counts = x.shape[:2], product(w.shape[2:]), [s.count() for s in along]
    shape = (n, *counts, taps, parts, channels // parts)

    def for_each_sample(given: Node, values: int) -> Node:
        given = b.conform(b.cast(given, dtype), (n, parts * taps * values, *counts))
        split = b.reshape(channels_last(b, given), (n, *counts, parts, taps, values))
        return b.move_axis(split, -2, -3)

    offsets, axes = for_each_sample(node[2], len(along)), []
    for i, s in enumerate(along):
        tap = b.div(_positions(b, len(shape), len(shape) - 3, taps), product(w.shape[3 + i :]))
        regular = b.add(
            b.mul(b.apply(fn.REM, tap, s.window), s.dilation),
            b.sub(b.mul(_positions(b, len(shape), 1 + i, counts[i]), s.stride), s.before),
        )
        at = b.add(b.cast(regular, dtype), b.slice(offsets, -1, i, 1))
        axes.append([_zero_outside(b, tap, s.size) for tap in _taps(b, "linear", at)])
    image = b.reshape(channels_last(b, x), (n, *x.shape[2:], *shape[-2:]))
    trailing = [b.iota(shape, i) for i in (-2, -1)]
    samples = reduce(b.add, _terms(b, image, [b.iota(shape, 0)], axes, trailing))
    if mask := node.optional(4):
        samples = b.mul(samples, for_each_sample(mask, 1))
    pixels, depth, outputs = n * product(counts), taps * w.shape[1], w.shape[0] // groups
    patches = b.move_axis(b.reshape(samples, (pixels, taps, groups, w.shape[1])), 2, 0)
    filters = b.transpose(b.reshape(w, (groups, outputs, w.shape[1], taps)), (0, 3, 2, 1))
    y = b.matmul(
        b.reshape(patches, (groups, pixels, depth)),
        b.reshape(filters, (groups, depth, outputs)),
        dtype,
    )
    y = b.reshape(b.move_axis(y, 0, 1), (n, *counts, w.shape[0]))
    return channels_first(b, with_bias(b, y, node.optional(3), x.dtype))
