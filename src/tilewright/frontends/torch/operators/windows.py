"""Convolution and pooling. Both run channels-last, between transposes that a later pass removes."""

from dataclasses import dataclass
from typing import Any, Self

from tilewright.errors import UnsupportedError
from tilewright.frontends.onnx.operators.slicing import pad_or_crop
from tilewright.frontends.torch.operators.layers import affine
from tilewright.frontends.torch.registry import Call, lowers
from tilewright.ir import composites, ops
from tilewright.ir import functions as fn
from tilewright.ir.builder import Builder, Operand
from tilewright.ir.dtypes import FLOATS, I64, extremes
from tilewright.ir.functions import Combiner
from tilewright.ir.graph import Node
from tilewright.ir.sizes import Shape, Size, is_static, product


def _per_axis(values: "Size | list[Size]", rank: int) -> tuple[Any, ...]:
    """One number stands for every axis."""
    listed = values if isinstance(values, list) else [values]
    return tuple(listed * rank if len(listed) == 1 else listed)


@lowers("convolution")
def convolution(b: Builder, call: Call, x: Node, w: Node, bias: Node | None, *rest: Any) -> Node:
    *geometry, transposed, extra, groups = rest
    rank = x.rank - 2
    strides, padding, dilations, extra = (_per_axis(y, rank) for y in (*geometry, extra))
    if not is_static([*strides, *dilations, groups]):
        raise UnsupportedError("the strides, dilations and groups must not vary")
    x, before, after = b.move_axis(x, 1, -1), padding, padding
    if transposed:
        w = _mirrored(b, w, groups)
        reach = [(k - 1) * d - p for k, d, p in zip(w.shape[2:], dilations, padding, strict=True)]
        ends = [r + e - (s - 1) for r, e, s in zip(reach, extra, strides, strict=True)]
        x = pad_or_crop(b, _with_holes(b, x, strides), [0, *reach, 0], [0, *ends, 0])
        strides, before, after = (1,) * rank, (0,) * rank, (0,) * rank
    op = composites.Conv(strides, dilations, before, after, groups, call.working_type)
    result = b.emit(op, x, _filters(b, w))
    return b.move_axis(affine(b, result, None, bias), -1, 1)


def _filters(b: Builder, w: Node) -> Node:
    """Weights in the IR's layout. Those of one tap are a matrix, whose swap a product absorbs."""
    window = range(2, w.rank)
    if product(w.shape[2:]) != 1:
        return b.transpose(w, (*window, 1, 0))
    return b.unsqueeze(b.transpose(b.squeeze(w, window), (1, 0)), range(len(window)))


def _mirrored(b: Builder, w: Node, groups: int) -> Node:
    """The weights of a transposed convolution as those of a plain one."""
    inputs, outputs, *window = w.shape
    w = b.move_axis(b.reshape(w, (groups, inputs // groups, outputs, *window)), 1, 2)
    w = b.reshape(w, (groups * outputs, inputs // groups, *window))
    for axis in range(2, w.rank):
        w = b.flip(w, axis)
    return w


def _with_holes(b: Builder, x: Node, strides: tuple[int, ...]) -> Node:
    """Puts `stride - 1` zeros after each position."""
    for axis, stride in enumerate(strides, 1):
        holes = [stride - 1 if i == axis + 1 else 0 for i in range(x.rank + 1)]
        padded = b.pad(b.unsqueeze(x, [axis + 1]), [0] * len(holes), holes)
        x = b.reshape(padded, (*x.shape[:axis], x.shape[axis] * stride, *x.shape[axis + 1 :]))
    return x


@dataclass(frozen=True)
class _Pooling:
    """Works on `[*batch, *space, channels]`, where there may be no batch axis."""

    b: Builder
    view: ops.Windows
    padding: Shape
    overhang: Shape
    """How far beyond the padding the last window may reach, when its count is rounded up."""

    @classmethod
    def of(cls, b: Builder, call: Call, geometry: list[Any], round_up: bool) -> Self:
        rank = 3 if "3d" in call.name else 2
        window, strides, padding, dilations = (_per_axis(y, rank) for y in geometry)
        first, strides = call.result.ndim - rank - 1, strides or window
        view = ops.Windows(first, call.shape[first + 1 :], window, strides, dilations)
        return cls(b, view, padding, tuple((stride - 1) * round_up for stride in strides))

    @property
    def taps(self) -> range:
        rank = len(self.padding)
        return range(self.view.axis + rank, self.view.axis + 2 * rank)

    def _around(self, amounts: Shape) -> Shape:
        return (*(0,) * self.view.axis, *amounts, 0)

    def windows(self, x: Node, fill: Operand, beyond: "Operand | None" = None) -> Node:
        b, padding, overhang = self.b, self._around(self.padding), self._around(self.overhang)
        x = b.pad(x, padding, padding, fill)
        return b.emit(
            self.view, b.pad(x, (0,) * x.rank, overhang, fill if beyond is None else beyond)
        )

    def one_channel(self, x: Node) -> Shape:
        return (*(1,) * self.view.axis, *x.shape[self.view.axis : -1], 1)


@lowers("max_pool2d_with_indices", "max_pool3d_with_indices")
def max_pool(b: Builder, call: Call, x: Node, *rest: Any) -> list[Node]:
    *geometry, round_up = rest
    pool = _Pooling.of(b, call, geometry, round_up)
    x = b.move_axis(x, pool.view.axis, -1)
    windows = pool.windows(x, extremes(x.dtype)[0])
    peaks = b.reduce(Combiner.MAXIMUM, windows, pool.taps)
    found = b.apply(fn.EQ, windows, b.unsqueeze(peaks, pool.taps))
    if x.dtype in FLOATS:
        found = b.apply(fn.OR, found, b.apply(fn.IS_NAN, windows))
    plane, nowhere = pool.one_channel(x), extremes(I64)[1]
    offsets = pool.windows(b.reshape(b.iota([product(plane)], 0), plane), nowhere)
    first = b.reduce(Combiner.MINIMUM, b.select(found, offsets, nowhere), pool.taps)
    return [b.move_axis(y, -1, pool.view.axis) for y in (peaks, first)]


@lowers("avg_pool2d", "avg_pool3d")
def average_pool(b: Builder, call: Call, x: Node, *rest: Any) -> Node:
    *geometry, round_up, counts_padding, divisor = rest
    pool = _Pooling.of(b, call, [*geometry, 1], round_up)
    x = b.move_axis(b.cast(x, call.working_type), pool.view.axis, -1)
    if divisor is None and counts_padding and not round_up:
        divisor = product(pool.view.window)
    elif divisor is None:
        ones = b.full(pool.one_channel(x), 1, x.dtype)
        divisor = b.sum(pool.windows(ones, int(counts_padding), 0), pool.taps)
    return b.move_axis(b.div(b.sum(pool.windows(x, 0), pool.taps), divisor), -1, pool.view.axis)
