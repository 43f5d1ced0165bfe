"""Convolutions, plain and transposed, of images that have their channels last."""

from collections.abc import Sequence
from itertools import groupby
from math import gcd

import numpy as np

from tilewright.errors import UnsupportedError
from tilewright.frontends.common.shapes import pad_or_crop
from tilewright.frontends.common.sliding import Geometry, Slide
from tilewright.ir import composites
from tilewright.ir.builder import Builder
from tilewright.ir.dtypes import I64, Array, DType, working_type
from tilewright.ir.graph import Node, expect
from tilewright.ir.sizes import Size, maximum, product
from tilewright.records import record


def as_filters(b: Builder, w: Node) -> Node:
    """`[outputs, inputs, *window]` → `[*window, inputs, outputs]`"""
    return b.transpose(w, [*range(2, w.rank), 1, 0])


def convolve(
    b: Builder, x: Node, w: Node, axes: Sequence[Slide], groups: int, dtype: DType
) -> Node:
    """`w` is laid out as `as_filters` leaves it."""
    expect(groups > 0, f"it has {groups} groups")
    channels = w.shape[-2] * groups
    b.require_equal(x.shape[-1], channels, "the input has <0> channels, and the weights take <1>")
    fields = zip(*((s.stride, s.dilation, s.before, s.after) for s in axes), strict=True)
    strides, dilations, before, after = fields
    op = composites.Conv(strides, dilations, before, after, groups, dtype)
    return b.emit(op, b.conform(x, (*x.shape[:-1], channels)), w)


def with_bias(b: Builder, y: Node, bias: Node | None, dtype: DType) -> Node:
    """Adds the bias before it rounds to `dtype`."""
    if bias:
        y = b.add(y, b.cast(b.conform(bias, y.shape[-1:]), y.dtype))
    return b.cast(y, dtype)


@record
class _Phases:
    """Neighbouring positions within a stride of the output that read the same inputs.

    Together they are one ordinary convolution with stride 1, so no zero is ever inserted.
    """

    taps: Array
    """`[window, phase]`: the position in the transposed convolution's own window."""
    slide: Slide
    length: Size
    """How many strides the whole output has."""


def _phases(axis: Slide) -> list[_Phases]:
    """Input `i` and tap `k` meet at output `i*stride + k*dilation`."""
    if not isinstance(axis.window, int):
        raise UnsupportedError("the size of its window must be fixed")
    stride, dilation = axis.stride, axis.dilation
    reach = [k * dilation for k in reversed(range(axis.window))]
    by_phase = [[n for n in reach if n % stride == phase] for phase in range(stride)]
    result = []
    for lags, run in groupby(by_phase, lambda offsets: [n // stride for n in offsets]):
        taps = np.array(list(run), I64).T // dilation
        before, after = max(lags, default=0), reach[0] // stride - min(lags, default=0)
        step = dilation // gcd(stride, dilation)
        slide = Slide(axis.size, len(lags), 1, step, before, after)
        result.append(_Phases(taps, slide, axis.size + reach[0] // stride))
    return result


def _convolve_phases(b: Builder, x: Node, w: Node, chosen: Sequence[_Phases]) -> Node:
    """Gives `[n, strides, phases, …, channels]`. `w` is `[groups, inputs, outputs, *window]`."""
    rank, (groups, inputs, outputs), dtype = len(chosen), w.shape[:3], working_type(x.dtype)
    assert isinstance(groups, int)
    widths = [phases.taps.shape[1] for phases in chosen]
    axes = [phases.slide for phases in chosen]
    if any(axis.window == 0 for axis in axes):
        spans = [n for phases in chosen for n in (phases.length, phases.taps.shape[1])]
        return b.full((x.shape[0], *spans, groups * outputs), 0, dtype)
    for i, phases in enumerate(chosen):
        w = b.take(w, b.constant(phases.taps), 3 + 2 * i)
    w = b.transpose(w, [*range(3, w.rank, 2), 1, 0, *range(4, w.rank, 2), 2])
    w = b.reshape(w, (*w.shape[:rank], inputs, groups * product(widths) * outputs))
    y = convolve(b, x, w, axes, groups, dtype)
    y = b.reshape(y, (*y.shape[:-1], groups, *widths, outputs))
    paired = [axis for i in range(rank) for axis in (1 + i, 2 + rank + i)]
    y = b.transpose(y, [0, *paired, 1 + rank, -1])
    return b.reshape(y, (*y.shape[:-2], groups * outputs))


def _convolve_all_phases(b: Builder, x: Node, w: Node, axes: Sequence[Slide]) -> Node:
    """All that the inputs reach, up to a whole number of strides."""

    def interleaved(*chosen: _Phases) -> Node:
        if len(chosen) == len(axes):
            return _convolve_phases(b, x, w, chosen)
        parts = [interleaved(*chosen, phases) for phases in _phases(axes[len(chosen)])]
        return b.concat(parts, 2 + 2 * len(chosen))

    y = interleaved()
    space = [y.shape[i] * y.shape[i + 1] for i in range(1, y.rank - 1, 2)]
    return b.reshape(y, (y.shape[0], *space, y.shape[-1]))


def convolve_transposed(
    b: Builder,
    x: Node,
    w: Node,
    geometry: Geometry,
    groups: int,
    extras: Sequence[Size],
    lengths: Sequence[int] = (),
) -> Node:
    """`w` is `[groups*inputs, outputs, *window]`, and the result has the working type.

    Padding crops the result, and `extras` lengthen its ends. `lengths` overrule the padding.
    """
    axes = geometry.slides(x.shape[1:-1], w.shape[2:])
    y = _convolve_all_phases(b, x, b.reshape(w, (groups, w.shape[0] // groups, *w.shape[1:])), axes)
    before, after = [], []
    for i, axis in enumerate(axes):
        whole = (axis.size - 1) * axis.stride + axis.extent + extras[i]
        start, length = axis.before, whole - axis.before - axis.after
        if lengths or geometry.pads_to_same:
            length = lengths[i] if lengths else axis.size * axis.stride
            start = geometry.padding_before(maximum(whole - length, 0))
        before.append(-start)
        after.append(start + length - y.shape[1 + i])
    return pad_or_crop(b, y, (0, *before, 0), (0, *after, 0))
