"""Loops whose values change rank, as Paddle exports them, against ONNX Runtime."""

from unittest import mock

import numpy as np
import pytest

import tilewright as tw
from tests.frontends.onnx.support import parse, run_peer, weights
from tests.support import assert_close
from tilewright.frontends.onnx import read
from tilewright.ir import ops
from tilewright.specialization import VariantBuilder


def assert_serves(source, *feeds):
    model = tw.compile(source, threads=1)
    for feed in feeds:
        for ours, theirs in zip(model.run(feed).values(), run_peer(source, feed), strict=True):
            assert ours.shape == theirs.shape
            assert_close(ours, theirs)


def feeds(*trips):
    return [{"k": np.array(k), "x": weights(n, 3)} for k in trips for n in (1, 2)]


def test_a_scalar_becomes_a_matrix_unless_there_is_no_trip():
    model = parse("""(int64 k, float[n, 3] x) => (y) <float start = {2}> {
        y = Loop(k, "", start) <body = b (int64 i, bool go, old) => (on, new) {
            on = Identity(go)  count = Cast<to = 1>(i)  product = Mul(old, x)
            new = Add(product, count)
        }>
    }""")
    assert_serves(model, *feeds(3, 1, 0, 2))


def test_a_rank_may_take_two_trips_to_settle_while_items_are_stacked():
    model = parse("""(int64 k, float[n, 3] x) => (y, z, all) <float start = {2}> {
        y, z, all = Loop(k, "", start, start)
        <body = b (int64 i, bool go, p, q) => (on, next_p, next_q, item) {
            on = Identity(go)  next_p = Add(p, x)  next_q = Add(q, p)  item = Mul(next_p, next_q)
        }>
    }""")
    assert_serves(model, *feeds(4, 2, 1))


FLAG = """raised = If(over) <
    then_branch = t () => (yes) { yes = Constant<value = bool {1}>() },
    else_branch = e () => (same) <bool[1] no = {0}> { same = Or(done, no) }>"""


@pytest.mark.parametrize("branch", [FLAG, "raised = local.Raise(over, done)"])
def test_branches_of_unlike_ranks_may_alternate_within_a_run(branch):
    """A `break` sets a flag, which is a scalar in one branch and a vector in the other."""
    header = '<domain: "local", opset_import: ["": 18]>'
    model = parse(
        f"""(int64 k, float[n, 3] x) => (y, ended) <bool begun = {{1}}, bool flag = {{0}}> {{
            y, ended = Loop("", begun, x, flag)
            <body = b (int64 i, bool go, old, done) => (on, new, next) <bool[1] none = {{0}}> {{
                over = GreaterOrEqual(i, k)
                {branch}
                next = Or(raised, none)  on = Not(next)  new = Add(old, x)
            }}>
        }}""",
        functions=f"{header} Raise (over, done) => (raised) {{ {FLAG} }}",
    )
    with mock.patch.object(VariantBuilder, "__call__", None):
        assert_serves(model, *feeds(0, 1, 4))


def test_a_rank_that_shows_after_the_branch_is_still_assumed():
    model = parse("""(bool c, float[2] x) => (y) <int64 k = {2}> {
        y = Loop(k, "") <body = b (int64 i, bool go) => (on, item) {
            on = Identity(go)
            item = If(c) <then_branch = t () => (p) { p = Flatten(x) },
                          else_branch = e () => (q) { q = Neg(x) }>
        }>
    }""")
    assert_serves(model, *({"c": np.array(c), "x": weights(2)} for c in (True, False)))


def test_a_weight_that_is_passed_through_stays_a_constant():
    model = parse("""(int64 k, float[n, 3] x) => (y, v, u) <float[3] w = {1, 2, 3}> {
        v, y, u = Loop(k, "", w, x, x)
        <body = b (int64 i, bool go, same, old, given) => (on, same, new, copy) {
            on = Identity(go)  copy = Identity(given)  p = Mul(old, same)  new = Add(p, given)
        }>
    }""")
    (loop,) = (x for x in read(model).graph.nodes() if isinstance(x.op, ops.Loop))
    assert len(loop.op.results) == 1
    x = weights(2, 3)
    y, v, u = tw.compile(model)(np.array(1), x)
    np.testing.assert_allclose(y, x * [2, 3, 4], rtol=1e-6)
    assert v.tolist() == [1, 2, 3] and (u == x).all()
