"""Ops that work along whole axes."""

from dataclasses import replace
from typing import Self

import numpy as np

from tilewright.ir.axes import AxisMap, Order, places
from tilewright.ir.dtypes import BOOL, FLOATS, I64, NUMBERS, Array, DType, working_type
from tilewright.ir.functions import Combiner
from tilewright.ir.graph import Op, TensorType, expect
from tilewright.ir.ops.movement import AlongAxis
from tilewright.ir.sizes import Size
from tilewright.records import record


@record
class Reduce(Op):
    """Combines the elements along `axes`, which ascend, and drops those axes."""

    combiner: Combiner
    axes: tuple[int, ...]
    arithmetic = True

    def infer(self, *operands: TensorType) -> TensorType:
        (x,) = operands
        valid = list(self.axes) == sorted(set(self.axes) & set(range(x.rank)))
        valid &= x.dtype in self.combiner.value.domain
        expect(valid, f"{x} has no {self.combiner!r} along axes {list(self.axes)}")
        return TensorType(x.dtype, tuple(n for i, n in enumerate(x.shape) if i not in self.axes))

    def evaluate(self, *operands: Array) -> Array:
        (x,) = operands
        start = self.combiner.identity(x.dtype)
        return np.asarray(self.combiner.ufunc.reduce(x, self.axes, x.dtype, initial=start))

    def axis_map(self, *operands: TensorType) -> AxisMap:
        axes, kept = range(operands[0].rank), iter(range(operands[0].rank))
        return AxisMap((tuple(None if axis in self.axes else next(kept) for axis in axes),))

    def permuted(self, order: Order) -> Self:
        return replace(self, axes=tuple(sorted(places(self.axes, order))))


@record
class MatMul(Op):
    """`[*batch, m, k] @ [*batch, k, n]`, accumulated in the working type of `dtype`.

    The operands may be narrower than the result. Weights that a batch shares are a `Broadcast`.
    """

    dtype: DType
    arithmetic = True

    def infer(self, *operands: TensorType) -> TensorType:
        a, b = operands
        fits = a.rank == b.rank >= 2 and (*a.shape[:-2], a.shape[-1]) == b.shape[:-1]
        dtypes = {a.dtype, b.dtype, self.dtype}
        if not (fits and (dtypes <= FLOATS or dtypes <= NUMBERS - FLOATS)):
            expect(False, f"{a} cannot be multiplied by {b}")
        return TensorType(self.dtype, (*a.shape[:-1], b.shape[-1]))

    def evaluate(self, *operands: Array) -> Array:
        dtype = working_type(self.dtype)
        if dtype in FLOATS:
            dtype = np.result_type(dtype, *operands)
        a, b = (x.astype(dtype, copy=False) for x in operands)
        return np.asarray(a @ b)

    def axis_map(self, *operands: TensorType) -> AxisMap:
        *batch, rows, columns = range(operands[0].rank)
        return AxisMap(((*batch, rows, None), (*batch, None, columns)), pinned=2)


@record
class Scan(AlongAxis):
    """Each element combined with all before it along `axis`."""

    combiner: Combiner
    axis: int
    arithmetic = True

    def infer(self, *operands: TensorType) -> TensorType:
        (x,) = operands
        valid = self.axis in range(x.rank) and x.dtype in self.combiner.value.domain
        expect(valid, f"{x} has no running {self.combiner!r} along axis {self.axis}")
        return x

    def evaluate(self, *operands: Array) -> Array:
        (x,) = operands
        return np.asarray(self.combiner.ufunc.accumulate(x, self.axis, x.dtype))


@record
class ArgSort(AlongAxis):
    """The i64 indices that sort `axis`. Ties keep their order, and NaN counts as the highest."""

    axis: int
    descending: bool
    count: Size | None = None
    """If set, only this many, which is at most the length of the axis."""
    arithmetic = True

    def infer(self, *operands: TensorType) -> TensorType:
        (x,) = operands
        expect(self.axis in range(x.rank), f"{x} has no axis {self.axis}")
        count = x.shape[self.axis] if self.count is None else self.count
        return TensorType(I64, (*x.shape[: self.axis], count, *x.shape[self.axis + 1 :]))

    def evaluate(self, *operands: Array) -> Array:
        x = np.moveaxis(operands[0], self.axis, 0)
        if self.descending:
            order = len(x) - 1 - np.argsort(x[::-1], 0, kind="stable")[::-1]
        else:
            order = np.argsort(x, 0, kind="stable")
        return np.moveaxis(order[: self.count], 0, self.axis)


@record
class TruePositions(Op):
    """Where a boolean vector is true, in order. The caller vouches that `count` elements are."""

    count: Size

    def infer(self, *operands: TensorType) -> TensorType:
        (mask,) = operands
        expect((mask.dtype, mask.rank) == (BOOL, 1), f"{mask} is not a vector of booleans")
        return TensorType(I64, (self.count,))

    def evaluate(self, *operands: Array) -> Array:
        return np.flatnonzero(operands[0])
