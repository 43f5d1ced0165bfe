"""How each op carries a permutation. An op that is not declared here stops it.

A declaration is given the order of one operand, or of the result, and answers with the same
computation on permuted tensors, or with None if there is no such thing.
"""

from collections.abc import Callable, Collection
from dataclasses import replace
from itertools import product
from typing import Any, TypeAlias

from tilewright.ir import composites, ops
from tilewright.ir.graph import Node, Op
from tilewright.ir.indexing import matching_runs
from tilewright.passes.transposes.orders import Order, identity, long_order, permute, places
from tilewright.records import record

RESULT = -1
"""The port of the result. Those of the operands count from 0."""


@record
class Form:
    """A way to compute a node: `op`, on its operands in these orders, gives it in `result`."""

    op: Op
    operands: tuple[tuple[int, Order], ...]
    """For each operand of `op`, the position of the node's operand and the order to put it in."""
    result: Order


def written_form(node: Node) -> Form:
    return Form(node.op, tuple(enumerate(map(identity, node.operands))), identity(node))


Carrier: TypeAlias = Callable[[Any, Node, int, Order], Form | None]
_CARRIERS: dict[type, Carrier] = {}


def carry(node: Node, port: int, order: Order) -> Form | None:
    """The form of `node` that has `order` at `port`."""
    for kind in type(node.op).__mro__:
        if kind in _CARRIERS:
            return _CARRIERS[kind](node.op, node, port, order)
    return None


def _carries(*kinds: type[Op]) -> Callable[[Carrier], Carrier]:
    def register(carrier: Carrier) -> Carrier:
        _CARRIERS.update(dict.fromkeys(kinds, carrier))
        return carrier

    return register


def _alike(op: Op, node: Node, order: Order) -> Form:
    """The result and every operand but the scalars take the same order."""
    return Form(op, tuple(enumerate(order if x.rank else () for x in node.operands)), order)


Links: TypeAlias = Collection[tuple[int, int]]
"""Pairs of an axis of the first operand and an axis of the result that move together."""


def _follow(order: Order, links: Links, rank: int) -> Order:
    """The linked axes take their partners' order, and the others stay where they are."""
    linked = dict.fromkeys(b for axis in order for a, b in links if a == axis)
    ranked = iter(linked)
    return tuple(next(ranked) if axis in linked else axis for axis in range(rank))


def _both_orders(node: Node, links: Links, port: int, order: Order) -> tuple[Order, Order]:
    """The orders of the first operand and of the result, given one of them."""
    if port == 0:
        return order, _follow(order, links, node.rank)
    return _follow(order, [(b, a) for a, b in links], node.operands[0].rank), order


@_carries(ops.Pointwise)
def _pointwise(op: ops.Pointwise, node: Node, port: int, order: Order) -> Form:
    return _alike(op, node, order)


@_carries(ops.Concat, ops.Scan, ops.ArgSort, composites.Rotary)
def _along_axis(op: Any, node: Node, port: int, order: Order) -> Form:
    return _alike(replace(op, axis=order.index(op.axis)), node, order)


@_carries(composites.Normalizer)
def _normalizer(op: composites.Normalizer, node: Node, port: int, order: Order) -> Form:
    return _alike(replace(op, axes=tuple(sorted(places(op.axes, order)))), node, order)


@_carries(ops.Slice, ops.Pad)
def _per_axis(op: Op, node: Node, port: int, order: Order) -> Form:
    """Every attribute has an entry for each axis."""
    attributes = {name: permute(value, order) for name, value in op.attributes().items()}
    return _alike(replace(op, **attributes), node, order)


@_carries(ops.MatMul)
def _matmul(op: ops.MatMul, node: Node, port: int, order: Order) -> Form | None:
    """Batch axes move freely, and `(a @ b)ᵀ` is `bᵀ @ aᵀ`."""
    rows, columns = identity(node)[-2:]
    if order[-2:] == (columns, rows):
        return Form(op, ((1, order), (0, order)), order)
    return _alike(op, node, order) if order[-2:] == (rows, columns) else None


@_carries(composites.Attention)
def _attention(op: composites.Attention, node: Node, port: int, order: Order) -> Form | None:
    return _alike(op, node, order) if order[-2:] == identity(node)[-2:] else None


@_carries(ops.Reduce)
def _reduce(op: ops.Reduce, node: Node, port: int, order: Order) -> Form:
    kept = [axis for axis in identity(node.operands[0]) if axis not in op.axes]
    inner, outer = _both_orders(node, [(axis, i) for i, axis in enumerate(kept)], port, order)
    return Form(replace(op, axes=tuple(sorted(places(op.axes, inner)))), ((0, inner),), outer)


@_carries(ops.Reshape)
def _reshape(op: ops.Reshape, node: Node, port: int, order: Order) -> Form | None:
    """The axes that are merged or split must stay together, and in sequence."""
    (x,) = node.operands
    links = [
        link
        for old, new in matching_runs(x.shape, node.shape)
        for link in product(long_order(x, identity(x)[old]), long_order(node, identity(node)[new]))
    ]
    inner, outer = _both_orders(node, links, port, order)
    runs_stay_whole = all(
        long_order(value, given) == long_order(value, implied)
        for value, given, implied in [
            (x, inner, _both_orders(node, links, RESULT, outer)[0]),
            (node, outer, _both_orders(node, links, 0, inner)[1]),
        ]
    )
    reshape = ops.Reshape(permute(node.shape, outer))
    return Form(reshape, ((0, inner),), outer) if runs_stay_whole else None


@_carries(ops.Gather)
def _gather(op: ops.Gather, node: Node, port: int, order: Order) -> Form:
    """Any two orders would be right. Linking them keeps the gather itself from transposing."""
    data, *indices = node.operands
    links = [(axis, axis) for axis in identity(node)]
    if data.rank != node.rank:
        links = [
            (axis, along)
            for axis, index in enumerate(indices)
            for along in (index.op.axes if isinstance(index.op, ops.Broadcast) else identity(node))
        ]
    inner, outer = _both_orders(node, links, port, order)
    return Form(op, ((0, inner), *((1 + axis, outer) for axis in inner)), outer)
