"""The forms in which convolutions reach their kernels. Each reads an image that is padded."""

from dataclasses import dataclass
from functools import cache

import numpy as np
from numpy.polynomial import polynomial

from tilewright.ir.builder import Builder
from tilewright.ir.composites import Composite
from tilewright.ir.dtypes import Array
from tilewright.ir.graph import Node, TensorType, expect
from tilewright.ir.indexing import Index, unflatten
from tilewright.ir.ops import Reduce, Windows
from tilewright.ir.sizes import Shape, ceil_div, maximum, product


@dataclass(frozen=True)
class Patches(Windows):
    """The windows over `[n, *space, groups*inputs]` as the matrices `[groups, pixels, depth]`.

    A row holds one window of one group's channels, so a convolution is a product with this view.
    """

    groups: int

    def infer(self, *operands: TensorType) -> TensorType:
        (x,) = operands
        expect(self.axis == 1 and x.rank == len(self.window) + 2, f"{x} is not an image")
        depth = product(self.window) * (x.shape[-1] // self.groups)
        return TensorType(x.dtype, (self.groups, x.shape[0] * product(self.counts), depth))

    def source_index(self, index: Index, source: Shape) -> Index:
        (group, row, column), inputs = index, source[-1] // self.groups
        pixel = unflatten(row, (source[0], *self.counts))
        *tap, channel = unflatten(column, (*self.window, inputs))
        return super().source_index((*pixel, *tap, group * inputs + channel), source)


def is_pool(node: Node) -> bool:
    """Whether it reduces each window over `[n, *space, channels]`."""
    if not isinstance(node.op, Reduce) or type(windows := node.operands[0].op) is not Windows:
        return False
    rank = len(windows.window)
    is_image = windows.axis == 1 and node.operands[0].rank == 2 * rank + 2
    return is_image and node.op.axes == tuple(range(rank + 1, 2 * rank + 1))


@dataclass(frozen=True, eq=False)
class Transforms:
    """Along one axis, the correlation of `d` with `g` is `output @ (filter @ g * input @ d)`."""

    input: Array
    filter: Array
    output: Array


POINTS = {2: (0, 1, -1), 4: (0, 0.625, -0.625, 1.5, -1.5)}
"""For each size of tile, where its polynomials are evaluated, besides infinity.

Points near 1 in size lose the least accuracy, and opposite ones share their arithmetic.
"""


@cache
def transforms(tile: int) -> Transforms:
    """Toom and Cook's construction, for a window of 3."""
    points = np.array(POINTS[tile], float)
    others = [np.delete(points, i) for i in range(len(points))]
    basis = [np.append(polynomial.polyfromroots(roots), 0) for roots in others]
    scales = [*(np.prod(p - roots) for p, roots in zip(points, others, strict=True)), 1]

    def powers(count: int) -> Array:
        return np.vstack([np.vander(points, count, increasing=True), np.eye(count)[-1]])

    return Transforms(
        np.array([*basis, polynomial.polyfromroots(points)]),
        powers(3) / np.array(scales)[:, None],
        powers(tile).T,
    )


@dataclass(frozen=True)
class Winograd(Composite):
    """A 3x3 convolution with stride 1, in square tiles of `tile` pixels a side.

    `winograd(x, u)` takes `[n, h, w, inputs]` and the transformed filters
    `[(tile+2)**2, inputs, outputs]`. A value that is not finite spreads over its tiles.
    """

    tile: int
    reported = False

    def infer(self, *operands: TensorType) -> TensorType:
        x, u = operands
        valid = x.rank == 4 and u.shape[:-1] == ((self.tile + 2) ** 2, x.shape[-1])
        expect(valid and x.dtype == u.dtype, f"{x} cannot be convolved with {u}")
        counts = (maximum(size - 2, 0) for size in x.shape[1:-1])
        return TensorType(x.dtype, (x.shape[0], *counts, u.shape[-1]))

    def decompose(self, b: Builder, *operands: Node) -> Node:
        (x, u), tile, side = operands, self.tile, self.tile + 2
        n, height, width, outputs = self.infer(x.type, u.type).shape
        down, across = ceil_div(height, tile), ceil_div(width, tile)

        def transformed(matrix: Array, tiles: Node) -> Node:
            return b.matmul(b.constant(np.kron(matrix, matrix), x.dtype), tiles)

        whole = b.pad(x, (0, 0, 0, 0), (0, tile - 1, tile - 1, 0))
        tiles = b.emit(Windows(1, (down, across), (side, side), (tile, tile), (1, 1)), whole)
        tiles = b.reshape(tiles, (n * down * across, side * side, x.shape[-1]))
        products = b.matmul(b.move_axis(transformed(transforms(tile).input, tiles), 1, 0), u)
        y = transformed(transforms(tile).output, b.move_axis(products, 0, 1))
        y = b.move_axis(b.reshape(y, (n, down, across, tile, tile, outputs)), 3, 2)
        y = b.reshape(y, (n, down * tile, across * tile, outputs))
        return b.slice(b.slice(y, 1, 0, height), 2, 0, width)
