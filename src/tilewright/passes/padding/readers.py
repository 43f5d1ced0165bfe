"""Which tokens a node reads of an operand, where those are not all."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

from tilewright.ir import functions as fn
from tilewright.ir import ops
from tilewright.ir.access import through_views
from tilewright.ir.builder import Builder
from tilewright.ir.dtypes import BOOL
from tilewright.ir.graph import Node
from tilewright.ir.indexing import coordinates, regroup
from tilewright.ir.ragged import Digit, Tokens
from tilewright.passes.padding.masks import Masks, without_repeats
from tilewright.passes.padding.tokens import varying_axes
from tilewright.passes.slices.cuts import cuts_of

Reading: TypeAlias = Callable[[Builder], Node]
"""Builds a boolean that broadcasts to `[items, length]`, from nodes that precede all attentions."""


def reading(masks: Masks, user: Node, slot: int, tokens: Tokens) -> Reading | None:
    match user.op:
        case ops.Slice():
            return _of_slice(user, tokens.positions)
        case ops.Gather() if slot == 0 and masks.late.isdisjoint(user.operands[1:]):
            return _of_gather(user.operands[0], user.operands[1:], tokens)
        case ops.Elementwise(fn.MUL):
            return _where_set(masks, user.operands[1 - slot], tokens)
        case ops.Elementwise(fn.SELECT) if slot:
            return _where_set(masks, user.operands[0], tokens, inverted=slot == 2)
        case ops.MatMul() if _is_summed(user, slot, tokens):
            summed = tokens.positions._replace(axis=user.rank - 2 + slot)
            return _where_set(masks, user.operands[1 - slot], tokens._replace(positions=summed))
    return None


def _is_summed(product: Node, slot: int, tokens: Tokens) -> bool:
    within_items = tokens.items is None or tokens.items.axis < product.rank - 2
    return within_items and tokens.positions.axis == product.rank - 1 - slot


def _of_slice(user: Node, positions: Digit) -> Reading | None:
    """`x[:, 0]`"""
    cut = cuts_of(user).get(positions.axis)
    if not (cut and cut.size == positions.size and cut.step == 1 and cut.saves_work):
        return None

    def build(b: Builder) -> Node:
        position = b.iota((1, cut.size), 1)
        return b.apply(
            fn.AND,
            b.apply(fn.LE, cut.start, position),
            b.apply(fn.LT, position, cut.start + cut.length),
        )

    return build


def _of_gather(data: Node, indices: Sequence[Node], tokens: Tokens) -> Reading | None:
    """`x[arange(items), lengths - 1]`"""
    along = indices[tokens.positions.axis]
    if isinstance(through_views(along, coordinates("i", along.shape))[0].op, ops.Iota):
        return None

    def number(b: Builder, digit: Digit) -> Node:
        index, size = without_repeats(b, indices[digit.axis]), data.shape[digit.axis]
        index = b.select(b.apply(fn.LT, index, 0), b.add(index, size), index)
        return b.apply(fn.REM, b.div(index, digit.inner), digit.size)

    def build(b: Builder) -> Node:
        chosen = b.broadcast_together(*(number(b, x) for x in tokens.digits))
        nothing = b.full([x.size for x in tokens.digits], False, BOOL)
        return b.scatter(nothing, chosen, b.full(chosen[0].shape, True, BOOL))

    return build


def _where_set(masks: Masks, gate: Node, tokens: Tokens, inverted: bool = False) -> Reading | None:
    """`x * mask`, `where(mask, x, 0)` and `mask @ x`, for a mask with one value a token."""
    if gate in masks.late or not masks.inputs_of(gate):
        return None
    split, order = tokens.apart(gate.shape)
    own, count = coordinates("i", split), len(tokens.digits)
    varying = varying_axes(gate, regroup(own, split, gate.shape), own)
    if order[count - 1] not in varying or not varying <= {*order[:count]}:
        return None

    def build(b: Builder) -> Node:
        x = b.transpose(b.emit(ops.Reshape(split), gate), order)
        for axis in reversed(range(count, len(split))):
            x = b.index(x, axis, 0)
        return b.apply(fn.NOT, x) if inverted else b.cast(x, BOOL)

    return build
