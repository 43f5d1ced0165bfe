"""Linear quantisation, in which `values` stand for `(values - zero) * scale`.

A scale or a zero point has the rank of its tensor, with size 1 along each axis that shares it.

The products here multiply the narrow values as they are, and correct for the zero points
afterwards. All of that is modulo 2³², so a result that fits an i32 is exact.
"""

from collections.abc import Sequence
from dataclasses import replace

from tilewright.ir import functions as fn
from tilewright.ir.axes import AxisMap
from tilewright.ir.builder import Builder
from tilewright.ir.composites import Composite, Conv
from tilewright.ir.dtypes import F32, FLOATS, I32, INTEGERS, working_type
from tilewright.ir.folding import constant_of, scalar_of
from tilewright.ir.graph import Node, TensorType, expect
from tilewright.records import record


def _expect_parameters(x: TensorType, scale: TensorType, zero: TensorType) -> None:
    for parameter in (scale, zero):
        pairs = zip(parameter.shape, x.shape, strict=False)
        fits = parameter.rank == x.rank and all(size in (1, whole) for size, whole in pairs)
        expect(fits, f"{parameter} cannot be a scale or a zero point of {x}")
    expect(scale.dtype in FLOATS, f"a scale is {scale}, not a float")


@record
class _Scaled(Composite):
    """Takes a tensor, a scale and a zero point. The last two may have axes of size 1."""

    reported = False

    def axis_map(self, *operands: TensorType) -> AxisMap:
        shape = operands[0].shape
        partners = (
            tuple(axis if size == shape[axis] else None for axis, size in enumerate(x.shape))
            for x in operands
        )
        return AxisMap(tuple(partners), pinned=len(shape))


@record
class Quantize(_Scaled):
    """`quantize(x, scale, zero)` is `round(x / scale) + zero`, saturated to the type of `zero`."""

    def infer(self, *operands: TensorType) -> TensorType:
        x, scale, zero = operands
        _expect_parameters(x, scale, zero)
        valid = x.dtype == scale.dtype and zero.dtype in INTEGERS
        expect(valid, f"{x} cannot be quantised by {scale} and {zero}")
        return TensorType(zero.dtype, x.shape)

    def decompose(self, b: Builder, *operands: Node) -> Node:
        x, scale, zero = operands
        dtype = working_type(x.dtype)
        steps = b.apply(fn.ROUND, b.cast(b.div(x, scale), dtype))
        return b.cast(steps if _is_zero(zero) else b.add(steps, b.cast(zero, dtype)), zero.dtype)


@record
class Dequantize(_Scaled):
    """`dequantize(values, scale, zero)` is `(values - zero) * scale`, in the type of `scale`."""

    def infer(self, *operands: TensorType) -> TensorType:
        values, scale, zero = operands
        _expect_parameters(values, scale, zero)
        expect(values.dtype == zero.dtype, f"{values} cannot have the zero point {zero}")
        return TensorType(scale.dtype, values.shape)

    def decompose(self, b: Builder, *operands: Node) -> Node:
        values, scale, zero = operands
        dtype = working_type(scale.dtype)
        # Either is exact, and integers leave the units for floats to the rest of the kernel.
        exact = I32 if values.dtype in INTEGERS and values.dtype.itemsize < 4 else dtype
        steps = b.cast(b.sub(b.cast(values, exact), b.cast(zero, exact)), dtype)
        return b.cast(b.mul(steps, b.cast(scale, dtype)), scale.dtype)


def _is_zero(node: Node) -> bool:
    return scalar_of(node) == 0


def _total(b: Builder, x: Node, zero: Node, axes: Sequence[int]) -> Node:
    """The sum of `x - zero`. The builder would not fold it for weights, as it widens them."""
    known = constant_of(x)
    if known is None:
        total = b.sum(b.cast(x, I32), axes, keep=True)
    else:
        total = b.constant(known.sum(tuple(axes), I32, keepdims=True))
    for axis in axes:
        zero = b.mul(b.cast(zero, I32), x.shape[axis])
    return b.sub(total, zero)


def integer_matmul(b: Builder, x: Node, x_zero: Node, w: Node, w_zero: Node) -> Node:
    """`(x - x_zero) @ (w - w_zero)`, with zero points for rows of `x` and for columns of `w`."""
    result = b.matmul(x, w, I32)
    if not _is_zero(x_zero):
        result = b.sub(result, b.mul(b.cast(x_zero, I32), _total(b, w, w_zero, [-2])))
    if not _is_zero(w_zero):
        rows = b.sum(b.cast(x, I32), [-1], keep=True)
        result = b.sub(result, b.mul(rows, b.cast(w_zero, I32)))
    return result


def integer_conv(b: Builder, op: Conv, x: Node, x_zero: Node, w: Node, w_zero: Node) -> Node:
    """`conv(x - x_zero, w - w_zero)`, with one zero point for `x` and one for each filter."""
    op = replace(op, dtype=I32)
    if not _is_zero(x_zero):
        x = b.pad(x, (0, *op.before, 0), (0, *op.after, 0), b.reshape(x_zero, ()))
        op = replace(op, before=(0,) * len(op.before), after=(0,) * len(op.after))
    result = b.emit(op, x, w)
    if not _is_zero(x_zero):
        filters = _total(b, w, w_zero, range(w.rank - 1))
        result = b.sub(result, b.mul(b.cast(x_zero, I32), filters))
    if not _is_zero(w_zero):
        windows = b.emit(op, x, b.full((*w.shape[:-1], op.groups), 1, w.dtype))
        by_group = (*windows.shape, w.shape[-1] // op.groups)
        spread = b.reshape(b.broadcast(windows, by_group, range(windows.rank)), result.shape)
        result = b.sub(result, b.mul(spread, b.cast(w_zero, I32)))
    return result


def scaled(b: Builder, total: Node, x_scale: Node, w_scale: Node) -> Node:
    """An integer product as the f32 that it stands for."""
    return b.mul(b.cast(total, F32), b.mul(b.cast(x_scale, F32), b.cast(w_scale, F32)))
