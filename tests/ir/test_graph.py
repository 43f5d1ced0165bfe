"""What a graph keeps true while passes edit it."""

from tilewright.ir.builder import Builder
from tilewright.ir.dtypes import F32


def test_a_node_that_replaces_itself_keeps_its_users():
    b = Builder()
    inner = b.add(b.input(F32, [3]), 1)
    graph = b.finish(outer := b.mul(inner, 2))
    assert graph.replace(inner, graph.add(inner.op, inner.operands)) == []
    assert inner in graph and list(inner.users) == [outer]
