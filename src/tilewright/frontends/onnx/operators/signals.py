"""Fourier transforms and mel filters."""

from tilewright.frontends.common.fourier import transform
from tilewright.frontends.common.shapes import natural_sizes
from tilewright.frontends.onnx.node import OnnxNode
from tilewright.frontends.onnx.registry import operator
from tilewright.ir import functions as fn
from tilewright.ir import ops
from tilewright.ir.builder import Builder, normal_axis
from tilewright.ir.dtypes import F32, F64, working_type
from tilewright.ir.graph import Node, expect
from tilewright.ir.sizes import Size, maximum, minimum


def _size(b: Builder, node: OnnxNode, position: int) -> Size:
    (size,) = natural_sizes(b, node.sizes(position))
    return size


@operator("DFT")
def dft(b: Builder, node: OnnxNode) -> Node:
    inverse, onesided = node.flag("inverse"), node.flag("onesided")
    (axis,) = node.known_ints(2) or [node.integer("axis", 1 if node.opset < 20 else -2)]
    axis = normal_axis(axis, node[0].rank)
    expect(axis < node[0].rank - 1, "the last axis holds the real and imaginary parts")
    x = b.move_axis(b.cast(node[0], working_type(node[0].dtype)), axis, -2)
    to_real, size = inverse and onesided, x.shape[-2]
    length = (
        _size(b, node, 1) if node.optional(1) else maximum(2 * size - 2, 0) if to_real else size
    )
    half = length // 2 + 1
    x = b.slice(x, -2, 0, minimum(size, half if to_real else length))
    if to_real:  # A bin stands for its mirror image too, unless it is its own.
        mirrored = b.apply(fn.REM, b.mul(b.iota((x.shape[-2], 1), 0), 2), length)
        x = b.select(b.apply(fn.EQ, mirrored, 0), x, b.mul(x, 2))
    if inverse:
        y = b.div(transform(b, x, length, length, 1 if to_real else 2, 1), length)
    else:
        y = transform(b, x, length, half if onesided else length, 2, -1)
    return b.cast(b.move_axis(y, -2, axis), node[0].dtype)


@operator("STFT")
def stft(b: Builder, node: OnnxNode) -> Node:
    x, window = b.cast(node[0], working_type(node[0].dtype)), node.optional(2)
    x = b.unsqueeze(x, [2]) if x.rank == 2 else x
    step, size = _size(b, node, 1), x.shape[1]
    length = _size(b, node, 3) if node.optional(3) else window.shape[0] if window else size
    b.require_at_most(1, step, "the frame step is <1>")
    b.require_at_most(length, size, "a frame has <0> samples, and the signal only <1>")
    shape = (maximum(size - length, 0) // step + 1, length)
    if isinstance(step, int):
        frames = b.emit(ops.Windows(1, shape[:1], shape[1:], (step,), (1,)), x)
    else:
        frames = b.take(x, b.add(b.mul(b.iota(shape, 0), step), b.iota(shape, 1)), 1)
    if window:
        frames = b.mul(frames, b.unsqueeze(b.cast(b.conform(window, [length]), x.dtype), [1]))
    bins = length // 2 + 1 if node.flag("onesided", True) else length
    return b.cast(transform(b, frames, length, bins, 2, -1), node[0].dtype)


@operator("MelWeightMatrix")
def mel_weight_matrix(b: Builder, node: OnnxNode) -> Node:
    """Triangles whose corners are evenly spaced in `log(1 + hertz/700)`, and snapped to bins."""
    bands, length = _size(b, node, 0), _size(b, node, 1)
    rate, low, high = (b.cast(b.reshape(node[i], ()), F64) for i in (2, 3, 4))
    low, high = (b.apply(fn.LOG1P, b.div(edge, 700)) for edge in (low, high))
    mels = b.add(
        low, b.mul(b.cast(b.iota([bands + 2], 0), F64), b.div(b.sub(high, low), bands + 2))
    )
    hertz = b.mul(b.apply(fn.EXPM1, mels), 700)
    dtype = node.dtype("output_datatype", F32)
    corners = b.apply(fn.FLOOR, b.div(b.mul(hertz, length + 1), rate))
    corners = b.cast(corners, F64 if dtype == F64 else F32)
    left, peak, right = (b.slice(corners, 0, i, bands) for i in range(3))
    bin_ = b.cast(b.iota((length // 2 + 1, 1), 0), corners.dtype)
    foot = b.select(b.apply(fn.LT, bin_, peak), left, right)
    slope = b.maximum(b.div(b.sub(bin_, foot), b.sub(peak, foot)), 0)
    within = b.apply(fn.EQ, bin_, b.clamp(bin_, left, right))
    weights = b.select(b.apply(fn.EQ, bin_, peak), 1, b.select(within, slope, 0))
    return b.cast(weights, dtype)
