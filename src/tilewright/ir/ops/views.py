"""Ops that only change how elements are addressed. Kernels fold them into their indexing."""

from functools import lru_cache
from typing import Self

import numpy as np

from tilewright.ir.axes import AxisMap, Order, alike, permute
from tilewright.ir.dtypes import Array
from tilewright.ir.graph import Op, TensorType, expect
from tilewright.ir.indexing import Index, regroup
from tilewright.ir.sizes import Shape, Size, ints, is_static, minimum, product
from tilewright.records import record


@record
class View(Op):
    def source_index(self, index: Index, source: Shape) -> Index:
        """Which element of the operand, whose shape is `source`, appears at `index`."""
        raise NotImplementedError


@record
class Transpose(View):
    """Axis `i` of the result is axis `permutation[i]` of the operand."""

    permutation: tuple[int, ...]

    @property
    def inverse(self) -> tuple[int, ...]:
        return tuple(map(self.permutation.index, range(len(self.permutation))))

    def infer(self, *operands: TensorType) -> TensorType:
        (x,) = operands
        valid = sorted(self.permutation) == list(range(x.rank))
        expect(valid, f"{list(self.permutation)} does not permute {x.rank} axes")
        return TensorType(x.dtype, tuple(x.shape[axis] for axis in self.permutation))

    def evaluate(self, *operands: Array) -> Array:
        return operands[0].transpose(self.permutation)

    def source_index(self, index: Index, source: Shape) -> Index:
        return permute(index, self.inverse)

    def axis_map(self, *operands: TensorType) -> AxisMap:
        return AxisMap((self.inverse,), pinned=len(self.permutation))


@record
class Reshape(View):
    """The same elements in row-major order. A check guards volumes that are not provably equal."""

    shape: Shape

    def infer(self, *operands: TensorType) -> TensorType:
        (x,) = operands
        if is_static(self.shape + x.shape):
            expect(product(self.shape) == x.count, f"{x} cannot be reshaped to {list(self.shape)}")
        return TensorType(x.dtype, self.shape)

    def evaluate(self, *operands: Array) -> Array:
        return operands[0].reshape(ints(self.shape))

    def source_index(self, index: Index, source: Shape) -> Index:
        return regroup(index, self.shape, source)


@lru_cache(maxsize=1 << 10)
def _broadcasts(source: Shape, shape: Shape, axes: tuple[int, ...]) -> bool:
    if len(axes) != len(source) or list(axes) != sorted(set(axes) & set(range(len(shape)))):
        return False
    pairs = zip(source, (shape[axis] for axis in axes), strict=True)
    return all(old in (1, new) or not is_static([old, new]) for old, new in pairs)


@record
class Broadcast(View):
    """Repeats the operand to fill `shape`. Its axis `i` becomes axis `axes[i]`, which ascend.

    An axis of size 1 stretches. So does a symbolic one that turns out to be 1.
    """

    shape: Shape
    axes: tuple[int, ...]

    def infer(self, *operands: TensorType) -> TensorType:
        (x,) = operands
        if not _broadcasts(x.shape, self.shape, self.axes):
            expect(False, f"{x} cannot be broadcast to {list(self.shape)}")
        return TensorType(x.dtype, self.shape)

    def evaluate(self, *operands: Array) -> Array:
        (x,), shape = operands, ints(self.shape)
        lengths = dict(zip(self.axes, x.shape, strict=True))
        x = x.reshape([lengths.get(axis, 1) for axis in range(len(shape))])
        return x if x.shape == shape else np.broadcast_to(x, shape)

    def source_index(self, index: Index, source: Shape) -> Index:
        return tuple(
            index[axis] * (1 if size == self.shape[axis] else minimum(size - 1, 1))
            for axis, size in zip(self.axes, source, strict=True)
        )

    def axis_map(self, *operands: TensorType) -> AxisMap:
        pairs = zip(self.axes, operands[0].shape, strict=True)
        partners = tuple(axis if size == self.shape[axis] else None for axis, size in pairs)
        return AxisMap((partners,), pinned=len(self.shape))


@record
class Slice(View):
    """Along each axis, `shape[i]` elements from `starts[i]` on, `steps[i]` apart.

    Whoever builds it makes sure that they lie within the operand.
    """

    starts: tuple[Size, ...]
    steps: tuple[Size, ...]
    shape: Shape

    def infer(self, *operands: TensorType) -> TensorType:
        (x,) = operands
        ranks = {x.rank, len(self.starts), len(self.steps), len(self.shape)}
        expect(len(ranks) == 1, "a slice needs a start, a step and a size for each axis")
        return TensorType(x.dtype, self.shape)

    def evaluate(self, *operands: Array) -> Array:
        ranges = zip(ints(self.starts), ints(self.steps), ints(self.shape), strict=True)
        x = operands[0]
        for axis, (start, step, count) in enumerate(ranges):
            x = np.moveaxis(np.moveaxis(x, axis, 0)[start::step][:count], 0, axis)
        return x

    def source_index(self, index: Index, source: Shape) -> Index:
        parts = zip(self.starts, self.steps, index, strict=True)
        return tuple(start + step * position for start, step, position in parts)

    def axis_map(self, *operands: TensorType) -> AxisMap:
        (x,), cuts = operands, zip(self.starts, self.steps, self.shape, strict=True)
        return alike([x.rank], [i for i, cut in enumerate(cuts) if cut != (0, 1, x.shape[i])])

    def permuted(self, order: Order) -> Self:
        return type(self)(*(permute(x, order) for x in (self.starts, self.steps, self.shape)))


@record
class Windows(View):
    """Sliding windows over consecutive axes from `axis` on, which pooling and convolution reduce.

    With two such axes, `[n, h, w, c]` becomes `[n, *counts, *window, c]`. Whoever builds it makes
    sure that the windows lie within the operand.
    """

    axis: int
    counts: Shape
    window: Shape
    strides: tuple[int, ...]
    dilations: tuple[int, ...]

    def infer(self, *operands: TensorType) -> TensorType:
        (x,) = operands
        end = self.axis + len(self.window)
        expect(end <= x.rank, f"{x} has too few axes for the window {list(self.window)}")
        shape = (*x.shape[: self.axis], *self.counts, *self.window, *x.shape[end:])
        return TensorType(x.dtype, shape)

    def evaluate(self, *operands: Array) -> Array:
        (x,) = operands
        shape = self.infer(TensorType(x.dtype, x.shape)).shape
        grid = np.indices(ints(shape), sparse=True)
        return np.asarray(x[self.source_index(tuple(grid), x.shape)])  # type: ignore[arg-type,index]

    def source_index(self, index: Index, source: Shape) -> Index:
        first, rank = self.axis, len(self.window)
        middle = (
            index[first + i] * self.strides[i] + index[first + rank + i] * self.dilations[i]
            for i in range(rank)
        )
        return (*index[:first], *middle, *index[first + 2 * rank :])
