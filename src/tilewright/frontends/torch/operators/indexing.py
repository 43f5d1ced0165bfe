"""Gathers and scatters."""

from typing import Any

from tilewright.errors import UnsupportedError
from tilewright.frontends.common.selection import true_positions
from tilewright.frontends.torch.registry import Call, lowers, typed
from tilewright.ir import functions as fn
from tilewright.ir import ops
from tilewright.ir.builder import Builder, Operand
from tilewright.ir.dtypes import BOOL, I64, U8
from tilewright.ir.functions import Combiner
from tilewright.ir.graph import Node
from tilewright.ir.sizes import Size, product

_COMBINERS = {
    "add": Combiner.SUM,
    "amax": Combiner.MAXIMUM,
    "amin": Combiner.MINIMUM,
    "mean": Combiner.SUM,
    "multiply": Combiner.PRODUCT,
    "prod": Combiner.PRODUCT,
    "sum": Combiner.SUM,
}


def as_vector(b: Builder, x: Node) -> Node:
    """PyTorch lets a scalar stand for a tensor with one axis."""
    return x if x.rank else b.reshape(x, [1])


def _never_negative(b: Builder, indices: Node, size: Size) -> Node:
    """Only subscripts count from the end. Elsewhere a negative index is out of range."""
    indices = b.cast(indices, I64)
    return b.select(b.apply(fn.LT, indices, 0), size, indices)


@lowers("embedding")
def embedding(b: Builder, call: Call, table: Node, indices: Node, *_: Any) -> Node:
    return b.take(table, _never_negative(b, indices, table.shape[0]), 0)


@lowers("index_select")
def index_select(b: Builder, call: Call, x: Node, axis: int, indices: Node) -> Node:
    x = as_vector(b, x)
    return b.reshape(b.take(x, _never_negative(b, indices, x.shape[axis]), axis), call.shape)


def _along(b: Builder, x: Node, axis: int, indices: Node) -> list[Node]:
    return b.indices_along(_never_negative(b, as_vector(b, indices), x.shape[axis]), axis)


@lowers("gather")
def gather(b: Builder, call: Call, x: Node, axis: int, indices: Node, *_: Any) -> Node:
    if 0 in indices.shape:  # Then PyTorch takes indices of any rank.
        return b.full(call.shape, 0, call.dtype)
    x = as_vector(b, x)
    return b.reshape(b.gather(x, _along(b, x, axis, indices)), call.shape)


@lowers("scatter", "scatter_reduce")
def scatter(
    b: Builder,
    call: Call,
    x: Node,
    axis: int,
    indices: Node,
    source: Operand,
    reduction: str | None = None,
    include_self: bool = True,
) -> Node:
    x, updates = as_vector(b, x), typed(b, source, x.dtype)
    where = _along(b, x, axis, indices)
    shape, combiner = where[0].shape, _COMBINERS[reduction] if reduction else None
    for along in range(updates.rank):  # The source may be larger than the indices.
        updates = b.slice(updates, along, 0, shape[along])

    def scattered(start: Node, values: Operand, combiner: Combiner | None) -> Node:
        return b.scatter(start, where, b.full(shape, values, x.dtype), combiner)

    def reduced(start: Node, values: Operand) -> Node:
        if combiner and not include_self:
            start = scattered(start, combiner.identity(x.dtype), None)
        return scattered(start, values, combiner)

    result = reduced(x, updates)
    if reduction == "mean":
        if not call.result.is_floating_point():
            raise UnsupportedError("the mean of scattered integers is not supported")
        result = b.div(result, reduced(b.full(x.shape, 1, x.dtype), 1))
    return b.reshape(result, call.shape)


@lowers("scatter_add")
def scatter_add(b: Builder, call: Call, x: Node, axis: int, indices: Node, source: Node) -> Node:
    return scatter(b, call, x, axis, indices, source, "sum")


def _true_coordinates(b: Builder, mask: Node) -> list[Node]:
    """For each axis, the coordinates of the true elements."""
    offsets = true_positions(b, b.reshape(b.cast(mask, BOOL), [mask.type.count]))
    return [
        b.apply(fn.REM, b.div(offsets, product(mask.shape[axis + 1 :])), size)
        for axis, size in enumerate(mask.shape)
    ]


@lowers("nonzero")
def nonzero(b: Builder, call: Call, x: Node) -> Node:
    columns = [b.unsqueeze(column, [1]) for column in _true_coordinates(b, as_vector(b, x))]
    return b.slice(b.concat(columns, 1), 1, 0, x.rank)


def _subscripts(b: Builder, x: Node, indices: list[Node | None]) -> list[Node]:
    """An index for each axis of `x`, all with the shape of `x[indices]`."""
    given: list[Node | None] = []
    for index in indices:
        given += _true_coordinates(b, index) if index and index.dtype in (BOOL, U8) else [index]
    chosen = {axis: index for axis, index in enumerate(given) if index}
    whole = [axis for axis in range(x.rank) if axis not in chosen]
    joint = b.joint_shape(*(index.shape for index in chosen.values()))
    # The indexed axes keep their place if they are neighbours, and otherwise come first.
    start = min(chosen) if max(chosen) - min(chosen) < len(chosen) else 0
    end, sizes = start + len(joint), [x.shape[axis] for axis in whole]
    shape = (*sizes[:start], *joint, *sizes[start:])
    places = iter([*range(start), *range(end, len(shape))])
    return [
        b.broadcast(chosen[axis], shape, range(end - chosen[axis].rank, end))
        if axis in chosen
        else b.iota(shape, next(places))
        for axis in range(x.rank)
    ]


@lowers("index.Tensor")
def index(b: Builder, call: Call, x: Node, indices: list[Node | None]) -> Node:
    return b.gather(x, _subscripts(b, x, indices))


@lowers("index_put")
def index_put(
    b: Builder, call: Call, x: Node, indices: list[Node | None], values: Node, accumulate: bool
) -> Node:
    values, mask = typed(b, values, x.dtype), indices[0]
    if len(indices) == 1 and mask and mask.dtype == BOOL and not (values.rank or accumulate):
        return b.select(b.broadcast(mask, x.shape, range(mask.rank)), values, x)
    where = _subscripts(b, x, indices)
    values = b.squeeze(values, range(values.rank - where[0].rank))
    combiner = Combiner.SUM if accumulate else None
    return b.scatter(x, where, b.broadcast(values, where[0].shape), combiner)


@lowers("masked_scatter")
def masked_scatter(b: Builder, call: Call, x: Node, mask: Node, source: Node) -> Node:
    x, mask = (b.reshape(y, [y.type.count]) for y in b.broadcast_together(x, mask))
    taken = b.mul(b.emit(ops.Scan(Combiner.SUM, 0), b.cast(mask, I64)), b.cast(mask, I64))
    supply = b.pad(b.reshape(source, [source.type.count]), [1], [0])
    return b.reshape(b.select(mask, b.gather(supply, [taken]), x), call.shape)
