"""Lets many loop nests that differ only in a few numbers share their code.

The thousand results of a split differ in where a slice starts, and a column's own scale is a
scalar. Such a scalar becomes an operand, and such a start a size that is bound during the run. The
kernels then have one structure, and are compiled once.
"""

from collections import defaultdict
from collections.abc import Collection, Hashable
from dataclasses import replace
from typing import TypeAlias

import numpy as np

from tilewright.ir import functions as fn
from tilewright.ir import ops
from tilewright.ir.builder import Builder, run_time_symbol
from tilewright.ir.dtypes import I64
from tilewright.ir.graph import Graph, Node, Op
from tilewright.ir.sizes import Size, is_static
from tilewright.plans.kernels import LoopKernel

MOST_VARIANTS = 16
"""So many are each compiled with their own numbers, which is a little faster to run."""

_INDIFFERENT = {fn.ADD, fn.SUB, fn.MUL, fn.MIN, fn.MAX, fn.EQ, fn.LT, fn.LE, fn.SELECT}
"""Their code is the same whatever a constant's value is, unlike that of a power."""

Place: TypeAlias = tuple[int, int]
"""A node's position in its body, and for a slice the axis."""


def share_code(graph: Graph) -> None:
    families: dict[Hashable, dict[Node, dict[Place, Hashable]]] = defaultdict(dict)
    for node in graph.nodes():
        if isinstance(node.op, ops.Kernel) and isinstance(node.op.description, LoopKernel):
            structure, numbers = _split(node.op.body)
            families[structure][node] = numbers
    for family in families.values():
        if len({tuple(x.values()) for x in family.values()}) > MOST_VARIANTS:
            first = next(iter(family.values()))
            places = {at for x in family.values() for at in first if x[at] != first[at]}
            for node in family:
                graph.replace(node, _taking_numbers(graph, node, places))
    graph.sweep()


def _split(body: Graph) -> tuple[Hashable, dict[Place, Hashable]]:
    """A key for all else, and the numbers."""
    positions = {node: position for position, node in enumerate(body.nodes())}
    structure: list[Hashable] = [tuple(positions[x] for x in body.outputs)]
    numbers: dict[Place, Hashable] = {}
    for node, position in positions.items():
        key: Hashable = node.op
        if isinstance(node.op, ops.Constant) and _is_indifferent(node):
            numbers[position, 0], key = node.op, node.type
        elif isinstance(node.op, ops.Slice) and is_static(node.op.starts):
            numbers |= {(position, axis): x for axis, x in enumerate(node.op.starts)}
            key = node.op.steps, node.shape
        structure.append((key, *[positions[x] for x in node.operands]))
    return tuple(structure), numbers


def _is_indifferent(value: Node) -> bool:
    return all(
        _is_indifferent(user)
        if isinstance(user.op, ops.Broadcast)
        else isinstance(user.op, ops.Gather)
        or (isinstance(user.op, ops.Elementwise) and user.op.function in _INDIFFERENT)
        for user in value.users
    )


def _taking_numbers(graph: Graph, node: Node, places: Collection[Place]) -> Node:
    """The same kernel, which is given the numbers at `places`."""
    assert isinstance(node.op, ops.Kernel)
    b, body, operands = Builder(), node.op.body, list(node.operands)

    def bound(start: Size) -> Size:
        symbol = run_time_symbol()
        graph.add(ops.BindSize(symbol), [graph.add(ops.Constant(np.array(start, I64)))])
        return symbol

    copies = {x: b.input(x.dtype, x.shape) for x in body.inputs}
    for position, x in list(enumerate(body.nodes()))[len(copies) :]:
        op: Op = x.op
        if isinstance(op, ops.Constant) and (position, 0) in places:
            operands.append(graph.add(op))
            copies[x] = b.input(x.dtype, x.shape)
            continue
        if isinstance(op, ops.Slice):
            starts = (bound(n) if (position, i) in places else n for i, n in enumerate(op.starts))
            op = replace(op, starts=tuple(starts))
        copies[x] = b.graph.add(op, [copies[y] for y in x.operands], x.sources)
    kernel = replace(node.op, body=b.finish(*(copies[x] for x in body.outputs)))
    return graph.add(kernel, operands, node.sources)
