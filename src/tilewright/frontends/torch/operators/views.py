"""Views, copies, joins and pads. Where tracing knows the shape of the result, it is taken."""

from typing import Any

import numpy as np

from tilewright.errors import UnsupportedError
from tilewright.frontends.common.shapes import pad_or_crop
from tilewright.frontends.torch.registry import Call, lowers, typed
from tilewright.ir import functions as fn
from tilewright.ir import ops
from tilewright.ir.builder import Builder, Operand, normal_axis
from tilewright.ir.dtypes import BOOL
from tilewright.ir.graph import Node
from tilewright.ir.sizes import Size, known_le, maximum, minimum


@lowers("alias", "clone", "lift_fresh_copy", "_to_copy", "prims.convert_element_type")
def identity(b: Builder, call: Call, x: Node, *_: Any) -> Node:
    if call.result.device.type != "cpu":
        raise UnsupportedError(f"it moves a tensor to {call.result.device}")
    return x


@lowers("view", "view_copy", "squeeze.dims", "unsqueeze")
def reshape(b: Builder, call: Call, x: Node, *_: Any) -> Node:
    return b.reshape(x, call.shape)


@lowers("view.dtype", "view_copy.dtype")
def reinterpret(b: Builder, call: Call, x: Node, dtype: Any) -> Node:
    """Along the last axis, the first of several narrow elements is the low part of a wide one."""
    old, new = (np.dtype(f"u{type.itemsize}") for type in (x.dtype, call.dtype))
    bits = b.cast(x, old) if x.dtype == BOOL else b.emit(ops.Bitcast(old), x)
    if old != new:
        narrow, wide = sorted([old, new], key=lambda type: type.itemsize)
        count = wide.itemsize // narrow.itemsize
        shifts = b.constant(8 * narrow.itemsize * np.arange(count), wide)
        if new == narrow:
            bits = b.cast(b.apply(fn.SHIFT_RIGHT, b.unsqueeze(bits, [-1]), shifts), new)
        else:
            parts = b.cast(b.reshape(bits, (*call.shape, count)), new)
            bits = b.sum(b.apply(fn.SHIFT_LEFT, parts, shifts), [-1])
    bits = b.reshape(bits, call.shape)
    return bits if call.dtype == BOOL else b.emit(ops.Bitcast(call.dtype), bits)


@lowers("permute", "permute_copy")
def permute(b: Builder, call: Call, x: Node, order: list[int]) -> Node:
    return b.transpose(x, order)


@lowers("transpose.int")
def swap(b: Builder, call: Call, x: Node, first: int, second: int) -> Node:
    order = list(range(max(x.rank, 1)))
    order[first], order[second] = order[second], order[first]
    return b.transpose(x, order[: x.rank])


@lowers("expand")
def expand(b: Builder, call: Call, x: Node, *_: Any) -> Node:
    return b.broadcast(x, call.shape)


@lowers("copy")
def copy(b: Builder, call: Call, destination: Node, x: Operand, *_: Any) -> Node:
    return b.broadcast(typed(b, x, call.dtype), call.shape)


@lowers("repeat")
def repeat(b: Builder, call: Call, x: Node, repeats: list[Size]) -> Node:
    x = b.unsqueeze(x, range(len(repeats) - x.rank))
    pairs = [size for pair in zip(repeats, x.shape, strict=True) for size in pair]
    return b.reshape(b.broadcast(x, pairs, range(1, len(pairs), 2)), call.shape)


@lowers("flip")
def flip(b: Builder, call: Call, x: Node, axes: list[int]) -> Node:
    for axis in axes if x.rank else ():
        x = b.flip(x, axis)
    return x


def _from_front(position: Size, size: Size) -> Size:
    if known_le(0, position):
        return position
    # The factor is -1 for a negative position, and otherwise 0.
    return position - size * maximum(minimum(position, 0), -1)


def _slice_start(start: "Size | None", size: Size) -> Size:
    return minimum(maximum(_from_front(start or 0, size), 0), size)


def _checked_slice(b: Builder, x: Node, axis: int, start: Size, count: Size, step: Size) -> Node:
    """What PyTorch assumed of the sizes is checked again, as generated code relies on it."""
    b.require_at_most(0, minimum(start, count), "a slice has the negative start or length <1>")
    end = start + (count - 1) * step + 1
    if not known_le(end, x.shape[axis]):  # An empty slice may start anywhere.
        problem = "a slice reaches <0>, beyond the size <1>"
        b.require_at_most(end * minimum(count, 1), x.shape[axis], problem)
    return b.slice(x, axis, start, count, step)


@lowers("slice.Tensor", "slice_copy.Tensor")
def slice_(
    b: Builder, call: Call, x: Node, axis: int, start: "Size | None", end: Any, step: Size
) -> Node:
    size, count = x.shape[axis], call.shape[axis]
    # Tracing has often decided whether the start is clamped, and the length shows it.
    if step == 1 and start is not None and count == -start and known_le(start, -1):
        first = size + start
    elif start is not None and known_le(0, start) and not known_le(count, 0):
        first = start
    else:
        first = _slice_start(start, size)
    return _checked_slice(b, x, axis, first, count, step)


@lowers("select.int", "select_copy.int")
def select(b: Builder, call: Call, x: Node, axis: int, position: Size) -> Node:
    return b.squeeze(_checked_slice(b, x, axis, _from_front(position, x.shape[axis]), 1, 1), [axis])


@lowers("split_with_sizes")
def split(b: Builder, call: Call, x: Node, lengths: list[Size], axis: int) -> list[Node]:
    return [_checked_slice(b, x, axis, sum(lengths[:i]), n, 1) for i, n in enumerate(lengths)]


@lowers("slice_scatter")
def slice_scatter(
    b: Builder, call: Call, x: Node, part: Node, axis: int, start: Any, end: Any, step: Size
) -> Node:
    size, count, part = x.shape[axis], part.shape[axis], typed(b, part, x.dtype)
    first = _slice_start(start, size)
    if step == 1:
        after = _checked_slice(b, x, axis, first + count, size - first - count, 1)
        return b.concat([b.slice(x, axis, 0, first), part, after], axis)
    positions = b.add(b.mul(b.iota(part.shape, axis), step), first)
    return b.scatter(x, b.indices_along(positions, axis), part)


@lowers("select_scatter")
def select_scatter(b: Builder, call: Call, x: Node, part: Node, axis: int, position: Size) -> Node:
    chosen = b.apply(fn.EQ, b.iota(x.shape, axis), _from_front(position, x.shape[axis]))
    return b.select(chosen, b.unsqueeze(typed(b, part, x.dtype), [axis]), x)


@lowers("cat")
def concat(b: Builder, call: Call, parts: list[Node], axis: int) -> Node:
    """An empty vector may stand among parts of any rank."""
    kept = [b.cast(x, call.dtype) for x in parts if x.shape != (0,)]
    return b.concat(kept, normal_axis(axis, call.result.ndim)) if kept else parts[0]


@lowers("constant_pad_nd")
def pad(b: Builder, call: Call, x: Node, amounts: list[Size], fill: Operand) -> Node:
    """The amounts come in pairs, from the last axis backwards."""
    amounts = amounts + [0] * (2 * x.rank - len(amounts))
    return pad_or_crop(b, x, amounts[-2::-2], amounts[::-2], typed(b, fill, x.dtype))
