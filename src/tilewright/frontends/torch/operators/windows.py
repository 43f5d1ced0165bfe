"""Convolution and pooling. Both run channels-last, between transposes that a later pass removes."""

from typing import Any

from tilewright.errors import UnsupportedError
from tilewright.frontends.common.convolution import (
    as_filters,
    convolve,
    convolve_transposed,
    with_bias,
)
from tilewright.frontends.common.pooling import Pool
from tilewright.frontends.common.sliding import Geometry, channels_first, channels_last
from tilewright.frontends.torch.registry import Call, lowers
from tilewright.ir.builder import Builder
from tilewright.ir.dtypes import I64, extremes
from tilewright.ir.graph import Node
from tilewright.ir.sizes import Size, is_static, product


def _per_axis(values: "Size | list[Size]", rank: int) -> tuple[Any, ...]:
    """One number stands for every axis."""
    listed = values if isinstance(values, list) else [values]
    return tuple(listed * rank if len(listed) == 1 else listed)


@lowers("convolution")
def convolution(b: Builder, call: Call, x: Node, w: Node, bias: Node | None, *rest: Any) -> Node:
    *steps, transposed, extra, groups = rest
    strides, padding, dilations, extra = (_per_axis(y, x.rank - 2) for y in (*steps, extra))
    if not is_static([*strides, *dilations, groups]):
        raise UnsupportedError("the strides, dilations and groups must not vary")
    x, geometry = channels_last(b, x), Geometry(strides, dilations, padding * 2)
    if transposed:
        # Taking a traced size as a number has PyTorch trace again for another window.
        w = b.conform(w, (*w.shape[:2], *map(int, call.traced(1).shape[2:])))
        y = convolve_transposed(b, x, w, geometry, groups, extra)
    else:
        axes = geometry.slides(x.shape[1:-1], w.shape[2:])
        y = convolve(b, x, _filters(b, w), axes, groups, call.working_type)
    return channels_first(b, with_bias(b, y, bias, y.dtype))


def _filters(b: Builder, w: Node) -> Node:
    """Weights in the IR's layout. Those of one tap are a matrix, whose swap a product absorbs."""
    window = range(2, w.rank)
    if product(w.shape[2:]) != 1:
        return as_filters(b, w)
    return b.unsqueeze(b.transpose(b.squeeze(w, window), (1, 0)), range(len(window)))


def _pool(b: Builder, call: Call, x: Node, steps: list[Any], round_up: bool) -> tuple[Pool, int]:
    """The windows, and the axis of the channels, which is the first if there is no batch."""
    rank = 3 if "3d" in call.name else 2
    window, strides, padding, dilations = (_per_axis(y, rank) for y in steps)
    axes = Geometry(strides or window, dilations, padding * 2).slides(x.shape[-rank:], window)
    return Pool(b, axes, round_up, call.shape[-rank:]), x.rank - rank - 1


@lowers("max_pool2d_with_indices", "max_pool3d_with_indices")
def max_pool(b: Builder, call: Call, x: Node, *rest: Any) -> list[Node]:
    *steps, round_up = rest
    pool, channels = _pool(b, call, x, steps, round_up)
    x = b.move_axis(x, channels, -1)
    peaks, plane = pool.maximum(x), (*x.shape[channels:-1], 1)
    offsets = b.reshape(b.iota([product(plane)], 0), plane)
    first = pool.label_of(peaks, x, offsets, extremes(I64)[1])
    return [b.move_axis(y, -1, channels) for y in (peaks, first)]


@lowers("avg_pool2d", "avg_pool3d")
def average_pool(b: Builder, call: Call, x: Node, *rest: Any) -> Node:
    *steps, round_up, with_padding, divisor = rest
    pool, channels = _pool(b, call, x, [*steps, 1], round_up)
    x = b.move_axis(x, channels, -1)
    y = pool.average(x, with_padding) if divisor is None else b.div(pool.total(x), divisor)
    return b.move_axis(y, -1, channels)
