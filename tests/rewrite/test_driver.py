"""The driver reaches a fixed point, keeps sources, and notices rules that never end."""

import pytest

from tilewright.ir import functions as fn
from tilewright.ir import ops
from tilewright.ir.builder import Builder
from tilewright.ir.dtypes import F32
from tilewright.ir.verifier import verify
from tilewright.rewrite.driver import RewriteLoopError, RuleSet, apply_rules
from tilewright.rewrite.patterns import apply, capture


def chain(*names):
    b = Builder()
    x = b.input(F32, (3,))
    for name in names:
        x = Builder(b.graph, (name,)).apply(fn.ABS, x)
    return b.finish(x)


def one_rule(rewrite):
    rules = RuleSet()
    rules.on(ops.Elementwise)(rewrite)
    return rules


def test_rules_apply_until_none_fits_and_sources_accumulate():
    pattern = apply(fn.ABS, apply(fn.ABS, capture("x")) | apply(fn.NEG, capture("x")))

    def absorb(b, node):
        found = pattern.match(node)
        return b.apply(fn.NEG, found["x"]) if found and len(node.sources) == 1 else None

    graph = chain("a", "b")
    assert apply_rules(graph, one_rule(absorb)) == 1
    verify(graph)
    assert (graph.outputs[0].op.name, graph.outputs[0].sources) == ("neg", ("a", "b"))
    assert apply_rules(graph, one_rule(absorb)) == 0


def test_a_rewrite_is_followed_up_in_its_users():
    pattern = apply(fn.ABS, apply(fn.ABS).named("inner"))
    graph = chain(*"abcdef")
    apply_rules(graph, one_rule(lambda b, node: pattern.match(node).get("inner")))
    assert [node.op.name for node in graph.nodes()] == ["input", "abs"]


def test_a_rule_that_declines_leaves_nothing_behind():
    def decline(b, node):
        b.apply(fn.EXP, node)

    graph = chain("a")
    assert apply_rules(graph, one_rule(decline)) == 0
    assert not graph.outputs[0].users


def test_rules_that_undo_each_other_are_named():
    def flip(b, node):
        return b.apply(fn.NEG if node.op.function is fn.ABS else fn.ABS, *node.operands)

    with pytest.raises(RewriteLoopError, match="flip"):
        apply_rules(chain("a"), one_rule(flip))
