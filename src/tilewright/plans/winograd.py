"""Winograd's method: a convolution by tiles, with fewer products than each tile has taps."""

from functools import cache, reduce
from math import prod
from typing import NamedTuple

import numpy as np

from tilewright.ir.builder import Builder
from tilewright.ir.composites import Composite, Conv
from tilewright.ir.dtypes import F32, Array
from tilewright.ir.graph import Node, TensorType
from tilewright.ir.ops import Windows
from tilewright.ir.sizes import Shape, Size, ceil_div, minimum
from tilewright.plans.products import Plan
from tilewright.records import record
from tilewright.runtime.derived import Matrix

FEWEST_TILES, MOST_TILES = 16, 64
"""In a block of A."""

DEEP_TILE, SMALL_IMAGE = 4096, 128
"""Threads can share out narrow panels only if the kernel judges each by itself. That pays in an
image of fewer tiles than this, if each channel of a tile takes so many products."""

POINTS = {
    3: (0.625, -0.625),
    4: (0, 1, -1),
    5: (0.375, -0.375, 1.25, -1.25),
    6: (0, 0.625, -0.625, 1.5, -1.5),
    7: (0.25, -0.25, 0.875, -0.875, 1.75, -1.75),
    8: (0, 0.5, -0.5, 1, -1, 2, -2),
}
"""For each number of inputs, where their polynomial is evaluated, besides infinity.

Points near 1 in size lose the least accuracy, and opposite ones share their arithmetic.
"""


class Transforms(NamedTuple):
    """Along one axis, the correlation of `d` with `g` is `output @ (filter @ g * input @ d)`."""

    input: Array
    filter: Array
    output: Array


def _toom_cook(tile: int, taps: int) -> Transforms:
    if 1 in (tile, taps):
        return Transforms(np.eye(tile), np.ones((tile, 1)), np.eye(tile))
    points = np.array(POINTS[tile + taps - 1], float)
    others = [np.delete(points, i) for i in range(len(points))]
    basis = [np.append(np.poly(roots)[::-1], 0) for roots in others]
    scales = [*(np.prod(p - roots) for p, roots in zip(points, others, strict=True)), 1]

    def powers(count: int) -> Array:
        return np.vstack([np.vander(points, count, increasing=True), np.eye(count)[-1]])

    return Transforms(
        np.array([*basis, np.poly(points)[::-1]]),
        powers(taps) / np.array(scales)[:, None],
        powers(tile).T,
    )


@record
class Tiling:
    """One axis of a convolution, in tiles of `tile` outputs that are `dilation` apart.

    It has a stride or a dilation, but not both. A tile of 1 is for a single tap.
    """

    tile: int
    taps: int
    stride: int = 1
    dilation: int = 1

    @property
    def span(self) -> int:
        """How many inputs a tile reads."""
        return (self.tile - 1) * self.stride + self.taps

    @property
    def positions(self) -> int:
        """How many products a tile takes."""
        return len(transforms(self).input)

    def count(self, outputs: Size) -> Size:
        """Of the tiles."""
        if self.dilation == 1:
            return ceil_div(outputs, self.tile)
        run = self.tile * self.dilation
        return outputs // run * self.dilation + minimum(outputs % run, self.dilation)

    def first_output(self, number: Size) -> Size:
        return number // self.dilation * self.dilation * self.tile + number % self.dilation

    def __repr__(self) -> str:
        extras = [f", {x} {n}" for x in ("stride", "dilation") if (n := getattr(self, x)) != 1]
        return f"F({self.tile}, {self.taps}{''.join(extras)})"


@cache
def transforms(axis: Tiling) -> Transforms:
    """Taps a stride apart are a correlation of their own. A long one is cut into several."""
    inputs, filters, outputs = [], [], []
    for phase in range(min(axis.stride, axis.taps)):
        own = np.arange(phase, axis.taps, axis.stride)
        for taps in np.array_split(own, -(-len(own) // (max(POINTS) + 1 - axis.tile))):
            part = _toom_cook(axis.tile, len(taps))
            inputs.append(part.input @ np.eye(axis.span)[taps[0] :: axis.stride][: len(part.input)])
            filters.append(part.filter @ np.eye(axis.taps)[taps])
            outputs.append(part.output)
    return Transforms(np.vstack(inputs), np.vstack(filters), np.hstack(outputs))


def rounding_gain(axis: Tiling) -> float:
    """How many times a direct sum's rounding error its worst output has, for random operands."""
    inputs, filters, outputs = (x**2 for x in transforms(axis))
    return float(np.sqrt((outputs @ (inputs.sum(1) * filters.sum(1))).max() / axis.taps))


def filter_transform(axes: tuple[Tiling, ...]) -> Matrix:
    """For all axes at once: a row for each position in a tile, and a column for each tap."""
    matrix = reduce(np.kron, (transforms(axis).filter for axis in axes))
    return tuple(map(tuple, matrix.tolist()))


@record
class Winograd(Composite):
    """`winograd(x, w, u, weights)` convolves `[n, *space, inputs]` with `[taps*inputs, outputs]`.

    `u` holds the transformed filters, `[positions, inputs, outputs]`. The kernel compares the sizes
    of outputs by `weights`, which has one for each packed column.
    """

    axes: tuple[Tiling, ...]
    plan: Plan
    reported = False

    @property
    def tile(self) -> tuple[int, ...]:
        return tuple(axis.tile for axis in self.axes)

    @property
    def positions(self) -> int:
        return prod(axis.positions for axis in self.axes)

    def windows(self, x: Shape) -> Windows:
        return self._direct.windows(x, (*(axis.taps for axis in self.axes), 1, 1))

    @property
    def _direct(self) -> Conv:
        strides, dilations = zip(*((x.stride, x.dilation) for x in self.axes), strict=True)
        no_padding = (0,) * len(self.axes)
        return Conv(strides, dilations, no_padding, no_padding, 1, F32)

    def _filters(self, x: Shape, w: Shape) -> Shape:
        return (*(axis.taps for axis in self.axes), x[-1], w[-1])

    def infer(self, *operands: TensorType) -> TensorType:
        x, w = operands[:2]
        return self._direct.infer(x, TensorType(w.dtype, self._filters(x.shape, w.shape)))

    def decompose(self, b: Builder, *operands: Node) -> Node:
        x, w = operands[:2]
        return self._direct.decompose(b, x, b.reshape(w, self._filters(x.shape, w.shape)))
