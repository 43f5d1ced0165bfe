"""Lets a product, a convolution or a pool narrow its result for the next, as its epilogue ends."""

from math import lcm

from tilewright.ir.access import follow, variables
from tilewright.ir.graph import Node
from tilewright.ir.indexing import Index, coordinate, coordinates
from tilewright.ir.scaled import Narrow
from tilewright.ir.sizes import ceil_div, minimum
from tilewright.passes.context import Context
from tilewright.passes.tokenize.partition import Group, Partition
from tilewright.plans.products import Product

MOST_COLUMNS = 512
"""A task must take whole panels and whole blocks. More would leave too few tasks."""


def absorb_narrowing(partition: Partition, group: Group, context: Context) -> None:
    """Not for a stream, whose few rows leave only the columns to be shared among threads."""
    if context.optimize and group.description.narrows and not context.has_state:
        for node in [y for x in group.members for y in x.users if isinstance(y.op, Narrow)]:
            if _fits(group, node):
                partition.add(group, node)


def _fits(group: Group, narrow: Node) -> bool:
    assert isinstance(narrow.op, Narrow)
    (x,), format = narrow.operands, narrow.op.format
    if any(isinstance(y.op, Narrow) for y in _same_epilogue(group, x)):
        return False
    path = [x]
    while path[-1] not in group.description.anchors:
        path.append(next(y for y in path[-1].operands if y in group.members))
    anchor, block = path.pop(), format.block
    plan = anchor.op.plan if isinstance(anchor.op, Product) else None
    columns = anchor.shape[-1]
    if not isinstance(columns, int) or (format.coding.group > 1 and columns % format.coding.span):
        return False
    if plan and min(lcm(plan.width, block), columns) > MOST_COLUMNS:
        return False
    # Each block of the anchor's columns must become one block of one row.
    within = coordinate("within", minimum(columns, block))
    column = block * coordinate("block", ceil_div(columns, block)) + within
    place: Index | None = (*coordinates("i", anchor.shape[:-1]), column)
    for node in reversed(path):
        anchor, place = node, place and follow(node, {anchor: place})
    if not place or (columns % block and x.shape[-1] != columns):
        return False
    start = place[-1] - within
    return within not in variables((*place[:-1], start)) and start % block == 0


def _same_epilogue(group: Group, node: Node) -> set[Node]:
    found, pending = {node}, [node]
    while pending:
        x = pending.pop()
        fresh = {*x.operands, *x.users}.intersection(group.members) - found
        found |= fresh
        pending += fresh
    return found
