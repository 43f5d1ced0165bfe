"""How an op carries a permutation: by its `AxisMap`, but for three that have more ways.

Given the order of one operand, or of the result, it answers with the same computation on permuted
tensors, or with None if there is no such thing.
"""

from functools import lru_cache
from itertools import product
from typing import NamedTuple, TypeAlias

from tilewright.ir import ops
from tilewright.ir.axes import Order, Partners, permute
from tilewright.ir.graph import Node, Op
from tilewright.ir.indexing import matching_runs
from tilewright.passes.pack import constant_weights
from tilewright.passes.transposes.gathers import channel_axes
from tilewright.passes.transposes.orders import identity, is_transparent, long_order

RESULT = -1
"""The port of the result. Those of the operands count from 0."""


class Form(NamedTuple):
    """A way to compute a node: `op`, on its operands in these orders, gives it in `result`."""

    op: Op
    operands: tuple[tuple[int, Order], ...]
    """For each operand of `op`, the position of the node's operand and the order to put it in."""
    result: Order


def written_form(node: Node) -> Form:
    return Form(node.op, tuple(enumerate(map(identity, node.operands))), identity(node))


def carry(node: Node, port: int, order: Order) -> Form | None:
    """The form of `node` that has `order` at `port`."""
    match node.op:
        case ops.Reshape():
            return _reshape(node, port, order)
        case ops.Gather():
            return _gather(node, port, order)
        case ops.MatMul() if order[-2:] == (node.rank - 1, node.rank - 2):
            # (a @ b)ᵀ is bᵀ @ aᵀ. Weights stay on the right, where they are packed and narrowed.
            is_layer = constant_weights(node.operands[1]) is not None
            return None if is_layer else Form(node.op, ((1, order), (0, order)), order)
    axes = None if is_transparent(node) else node.axis_map()
    if axes is None or any(order[i] != i for i in range(len(order))[::-1][: axes.pinned]):
        return None
    outer = order if port == RESULT else _follow(order, _links(axes.operands[port]), node.rank)
    inner = [
        order if i == port else _follow(outer, _back(_links(partners)), len(partners))
        for i, partners in enumerate(axes.operands)
    ]
    return Form(node.op.permuted(inner[0]), tuple(enumerate(inner)), outer)


Links: TypeAlias = tuple[tuple[int, int], ...]
"""Pairs of an axis of an operand and an axis of the result that move together."""


@lru_cache(maxsize=1 << 8)
def _links(partners: Partners) -> Links:
    return tuple((axis, partner) for axis, partner in enumerate(partners) if partner is not None)


@lru_cache(maxsize=1 << 8)
def _back(links: Links) -> Links:
    return tuple((b, a) for a, b in links)


@lru_cache(maxsize=1 << 10)
def _follow(order: Order, links: Links, rank: int) -> Order:
    """The linked axes take their partners' order, and the others stay where they are."""
    linked = dict.fromkeys(b for axis in order for a, b in links if a == axis)
    ranked = iter(linked)
    return tuple(next(ranked) if axis in linked else axis for axis in range(rank))


def _both_orders(node: Node, links: Links, port: int, order: Order) -> tuple[Order, Order]:
    """The orders of the first operand and of the result, given one of them."""
    if port == 0:
        return order, _follow(order, links, node.rank)
    return _follow(order, _back(links), node.operands[0].rank), order


def _reshape(node: Node, port: int, order: Order) -> Form | None:
    """The axes that are merged or split must stay together, and in sequence."""
    (x,) = node.operands
    links = tuple(
        link
        for old, new in matching_runs(x.shape, node.shape)
        for link in product(long_order(x, identity(x)[old]), long_order(node, identity(node)[new]))
    )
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


def _gather(node: Node, port: int, order: Order) -> Form | None:
    """Any two orders would be right. Linking them keeps the gather itself from transposing.

    One that reads whole pixels goes on doing so.
    """
    data, *indices = node.operands
    links = [(axis, axis) for axis in identity(node)]
    if data.rank != node.rank:
        links = [
            (axis, along)
            for axis, index in enumerate(indices)
            for along in (index.op.axes if isinstance(index.op, ops.Broadcast) else identity(node))
        ]
    inner, outer = _both_orders(node, tuple(links), port, order)
    last = data.rank - 1, node.rank - 1
    if (inner[-1:] + outer[-1:]) != last and channel_axes(node) == last:
        return None
    return Form(node.op, ((0, inner), *((1 + axis, outer) for axis in inner)), outer)
