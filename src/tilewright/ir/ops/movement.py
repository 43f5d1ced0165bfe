"""Ops that move elements without computing on them."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Self

import numpy as np

from tilewright.errors import InputError
from tilewright.ir.axes import AxisMap, Order, alike, permute
from tilewright.ir.dtypes import I64, Array
from tilewright.ir.functions import Combiner
from tilewright.ir.graph import Op, TensorType, expect
from tilewright.ir.sizes import Size, ints
from tilewright.records import record


class AlongAxis(Op):
    """Works along one axis, which a subclass has as an attribute, and leaves the others apart."""

    axis: int

    def axis_map(self, *operands: TensorType) -> AxisMap:
        return alike([x.rank for x in operands], mixed=[self.axis])

    def permuted(self, order: Order) -> Self:
        return replace(self, axis=order.index(self.axis))  # type: ignore[call-arg]


@record
class Concat(AlongAxis):
    """Joins the operands along `axis`."""

    axis: int

    def infer(self, *operands: TensorType) -> TensorType:
        first, axis = operands[0], self.axis
        others = {(x.dtype, x.rank, x.shape[:axis], x.shape[axis + 1 :]) for x in operands}
        if len(others) != 1:
            expect(False, f"{list(operands)} cannot be joined along axis {axis}")
        total = sum(x.shape[axis] for x in operands)
        return TensorType(first.dtype, (*first.shape[:axis], total, *first.shape[axis + 1 :]))

    def evaluate(self, *operands: Array) -> Array:
        return np.concatenate(operands, self.axis)


@record
class Pad(Op):
    """`pad(x, fill)` surrounds `x` with a scalar. No amount is negative."""

    before: tuple[Size, ...]
    after: tuple[Size, ...]

    def infer(self, *operands: TensorType) -> TensorType:
        x, fill = operands
        expect(fill == TensorType(x.dtype, ()), f"{x} cannot be padded with {fill}")
        expect(len(self.before) == len(self.after) == x.rank, "each axis needs two pad amounts")
        parts = zip(self.before, x.shape, self.after, strict=True)
        return TensorType(x.dtype, tuple(a + size + b for a, size, b in parts))

    def evaluate(self, *operands: Array) -> Array:
        x, fill = operands
        parts = list(zip(ints(self.before), x.shape, ints(self.after), strict=True))
        result = np.full([sum(part) for part in parts], fill, x.dtype)
        result[tuple(slice(start, start + size) for start, size, _ in parts)] = x
        return result

    def axis_map(self, *operands: TensorType) -> AxisMap:
        amounts = enumerate(zip(self.before, self.after, strict=True))
        return alike([operands[0].rank, 0], mixed=[axis for axis, x in amounts if x != (0, 0)])

    def permuted(self, order: Order) -> Self:
        return type(self)(permute(self.before, order), permute(self.after, order))


def _expect_indices(data: TensorType, indices: Sequence[TensorType]) -> None:
    valid = len(indices) == data.rank > 0 and set(indices) == {TensorType(I64, indices[0].shape)}
    expect(valid, f"{data} cannot be indexed by {list(indices)}")


def _check_range(data: Array, indices: Sequence[Array]) -> None:
    for size, index in zip(data.shape, indices, strict=True):
        if index.size and not -size <= index.min() <= index.max() < size:
            raise InputError("an index is out of range")


@record
class Gather(Op):
    """`gather(data, *indices)` is NumPy's `data[indices]`, with an i64 tensor for every axis.

    An axis that is taken whole has a broadcast iota, which costs nothing in a kernel. Negative
    indices count from the end, and one out of range is an error.
    """

    def infer(self, *operands: TensorType) -> TensorType:
        data, *indices = operands
        _expect_indices(data, indices)
        return TensorType(data.dtype, indices[0].shape)

    def evaluate(self, *operands: Array) -> Array:
        data, *indices = operands
        _check_range(data, indices)
        return np.asarray(data[tuple(indices)], data.dtype)

    def axis_map(self, *operands: TensorType) -> AxisMap:
        data, *indices = operands
        return AxisMap(((None,) * data.rank, *(tuple(range(x.rank)) for x in indices)))


@record
class Scatter(Op):
    """`scatter(data, updates, *indices)` is a copy of `data` after `data[indices] = updates`.

    Updates apply in row-major order, and merge with the old element if there is a combiner.
    Indices are as for `Gather`.
    """

    combiner: Combiner | None = None
    arithmetic = True

    def infer(self, *operands: TensorType) -> TensorType:
        data, updates, *indices = operands
        _expect_indices(data, indices)
        wanted = TensorType(data.dtype, indices[0].shape)
        expect(updates == wanted, f"the updates are {updates}, where {wanted} is needed")
        return data

    def evaluate(self, *operands: Array) -> Array:
        data, updates, *indices = operands
        _check_range(data, indices)
        result, flat = data.copy(), tuple(index.ravel() for index in indices)
        if self.combiner:
            self.combiner.ufunc.at(result, flat, updates.ravel())
        else:
            result[flat] = updates.ravel()
        return result
