"""Particular graphs: those that optimisers get wrong, and the form of what is raised."""

import math

import numpy as np
import pytest

from benchmarks.fetch_models import fetch
from tests.passes.raising.support import missed, raised, raised_and_right
from tests.support import program_of, random_inputs
from tilewright.compiler import compile_program
from tilewright.frontends import onnx
from tilewright.ir import functions as fn
from tilewright.ir import ops
from tilewright.ir.builder import Builder
from tilewright.ir.composites import Attention, Composite, Softmax, Zeroing
from tilewright.ir.dtypes import F16, F32, F64, I8, I32
from tilewright.ir.functions import Combiner
from tilewright.ir.interpreter import interpret
from tilewright.ir.sizes import Symbol
from tilewright.passes.unify import unify_sizes

LOWEST = float(np.finfo(np.float32).min)


def run(build, *arrays, counts):
    """The result of the raised graph, which holds `counts`."""
    b = Builder()
    arrays = [np.asarray(array, F32) for array in arrays]
    program = program_of(b, build(b, *(b.input(F32, array.shape) for array in arrays)))
    assert raised(program)[0] == counts
    return interpret(program, dict(zip(program.inputs, arrays, strict=True)))["y0"]


def only_composite(program):
    (node,) = (node for node in program.graph.nodes() if isinstance(node.op, Composite))
    return node


def softmax(b, x, axis=-1):
    powers = b.apply(fn.EXP, b.sub(x, b.reduce(Combiner.MAXIMUM, x, [axis], keep=True)))
    return b.div(powers, b.sum(powers, [axis], keep=True))


def layer_norm(b, x, keep=True):
    centred = b.sub(x, b.mean(x, [-1], keep))
    variance = b.mean(b.mul(centred, centred), [-1], keep)
    return b.div(centred, b.apply(fn.SQRT, b.add(variance, 1e-5)))


def scores_of(b, q, k):
    return b.matmul(q, b.move_axis(k, -1, -2))


def operands(b, dtype=F32):
    return [b.input(dtype, (2, 4, 16)) for _ in range(3)]


def checked(b, *outputs, tolerance=1e-6):
    program = program_of(b, *outputs)
    return program, *raised_and_right(program, random_inputs(program, n=3, m=3), tolerance)


@pytest.mark.parametrize(
    ("row", "scale", "expected"),
    [
        ([1.1, 2.3, 3.7], -1.7197e14, [1, 0, 0]),
        ([-200] * 1178, 1, [1 / 1178] * 1178),
        ([-60000, -60000], 1, [0.5, 0.5]),
    ],
)
def test_softmax_of_extreme_rows(row, scale, expected):
    result = run(lambda b, x: softmax(b, b.mul(x, scale)), row, counts={"softmax": 1})
    np.testing.assert_allclose(result, expected, rtol=1e-6)


def test_a_softmax_whose_result_is_transposed_keeps_the_transpose():
    b = Builder()
    powers = b.apply(fn.EXP, b.input(F32, (4, 4)))
    _, counts, _ = checked(b, b.div(b.transpose(powers, (1, 0)), b.sum(powers, [1])))
    assert counts == {"softmax": 1}


def test_a_sum_that_is_broadcast_along_the_wrong_axis_is_no_softmax():
    b = Builder()
    powers = b.apply(fn.EXP, b.input(F32, (4, 4)))
    _, counts, remarks = checked(b, b.div(powers, b.sum(powers, [1])))
    assert not counts
    assert missed(remarks) == ["not a softmax: the sum is not over the values that it divides"]


@pytest.mark.parametrize("temperature", [0.5, 2])
def test_a_temperature_after_the_shift(temperature):
    def build(b, x):
        shifted = b.sub(x, b.reduce(Combiner.MAXIMUM, x, [0], keep=True))
        powers = b.apply(fn.EXP, b.div(shifted, temperature))
        return b.div(powers, b.sum(powers, [0], keep=True))

    assert run(build, [LOWEST, LOWEST], counts={"softmax": 1}).tolist() == [0.5, 0.5]
    expected = 1 / (1 + math.exp(1 / temperature))
    assert run(build, [1, 2], counts={"softmax": 1})[0] == pytest.approx(expected)


def test_means_without_kept_axes_are_no_layer_norm():
    result = run(lambda b, x: layer_norm(b, x, keep=False), [[1, 2], [3, 5]], counts={})
    np.testing.assert_allclose(result, [[-0.34300, -1.56892], [1.02899, 0.78446]], atol=1e-5)


def test_a_scale_may_be_longer_than_the_normalised_axis():
    result = run(lambda b, x, w: b.mul(layer_norm(b, x), w), [[3]], [1, 2], counts={})
    assert result.tolist() == [[0, 0]]


def test_a_scale_of_another_symbolic_size_still_broadcasts():
    b = Builder()
    x, scale = b.input(F32, (2, Symbol("n"))), b.input(F32, (Symbol("m"),))
    program = program_of(b, b.mul(layer_norm(b, x), scale))
    counts, _ = raised_and_right(program, random_inputs(program, n=1, m=2))
    assert counts == {"layer_norm": 1}


def test_a_variance_from_two_moments_becomes_stable():
    def build(b, x):
        mean = b.mean(x, [0], keep=True)
        variance = b.sub(b.mean(b.mul(x, x), [0], keep=True), b.mul(mean, mean))
        return b.div(b.sub(x, mean), b.apply(fn.SQRT, b.add(variance, 1e-5)))

    result = run(build, [40000, 40001, 40002, 40003], counts={"layer_norm": 1})
    np.testing.assert_allclose(result, [-1.34164, -0.44721, 0.44721, 1.34164], atol=1e-5)


def test_an_rms_norm_keeps_its_epsilon():
    def build(b, x):
        return b.div(x, b.apply(fn.SQRT, b.add(b.mean(b.mul(x, x), [0]), 1e-5)))

    result = run(build, [1, 2, 3, 4], counts={"rms_norm": 1})
    np.testing.assert_allclose(result, [0.36515, 0.73030, 1.09544, 1.46059], atol=1e-5)
    assert run(build, [1e-3] * 4, counts={"rms_norm": 1})[0] == pytest.approx(11**-0.5)


def test_a_norm_through_f64_stays_there():
    b = Builder()
    program, _, _ = checked(b, b.cast(layer_norm(b, b.cast(b.input(F32, (2, 8)), F64)), F32))
    assert only_composite(program).dtype == F64


def test_a_cast_before_a_norm_still_rounds():
    b = Builder()
    _, counts, _ = checked(b, layer_norm(b, b.cast(b.cast(b.input(F32, (2, 8)), F16), F32)))
    assert counts == {"layer_norm": 1}


def test_the_two_gelus_stay_apart():
    def exact(b, x):
        return b.mul(b.mul(x, 0.5), b.add(b.apply(fn.ERF, b.div(x, math.sqrt(2))), 1))

    def approximate(b, x):
        u = b.mul(b.add(x, b.mul(b.apply(fn.POW, x, 3), 0.044715)), 0.7978845608)
        return b.mul(b.mul(x, 0.5), b.add(b.apply(fn.TANH, u), 1))

    assert run(exact, [-2.7], counts={"gelu": 1}) == pytest.approx([-0.0093608], abs=2e-7)
    assert run(approximate, [-2.7], counts={"gelu": 1}) == pytest.approx([-0.0088876], abs=2e-7)


def test_factors_that_cancel_keep_their_nan():
    def build(b, x, y):
        return b.mul(b.div(b.mul(x, y), y), b.apply(fn.SIGMOID, x))

    assert np.isnan(run(build, [1, 2], [0, 1], counts={})).tolist() == [True, False]


def test_a_softmax_over_the_batch_is_no_attention():
    b = Builder()
    q, k, v = operands(b)
    _, counts, remarks = checked(b, b.matmul(softmax(b, scores_of(b, q, k), 0), v))
    assert counts == {"softmax": 1}
    assert missed(remarks) == ["not an attention: the softmax does not run along the keys"]


@pytest.mark.parametrize("on_q", [False, True])
def test_the_score_multiplies_by_the_models_own_scale(on_q):
    b = Builder()
    q, k, v = operands(b)
    scores = scores_of(b, b.div(q, 3), k) if on_q else b.div(scores_of(b, q, k), 3)
    program, _, _ = checked(b, b.matmul(softmax(b, scores), v))
    node = only_composite(program)
    assert node.operands == (q, k, v)
    _, scale, result = node.op.score.nodes()
    assert (result.op.name, scale.op.value) == ("mul", np.float32(1 / 3))


def test_a_divisor_known_only_during_the_run_moves_into_the_score():
    b = Builder()
    q, k, v = operands(b)
    scores = scores_of(b, q, b.div(k, b.input(F32, ())))
    program, _, _ = checked(b, b.matmul(softmax(b, scores), v))
    assert only_composite(program).operands[:3] == (q, k, v)


def test_a_scale_moved_off_narrow_operands_does_not_overflow():
    b = Builder()
    q, k, v = operands(b, F16)
    program = program_of(b, b.matmul(softmax(b, scores_of(b, b.mul(q, 2**-6), k)), v))
    assert raised(program)[0] == {"attention": 1}
    result = interpret(program, dict.fromkeys(program.inputs, np.full((2, 4, 16), 100, F16)))
    assert (result["y0"] == 100).all()


def test_work_on_the_mask_stays_outside_and_shared_heads_stay_views():
    b = Builder()
    q, mask = b.input(F32, (6, 3, 8)), b.input(I32, (3, 3))
    shared = b.broadcast(b.input(F32, (2, 3, 8)), (2, 3, 3, 8), (0, 2, 3))
    k = b.reshape(shared, (6, 3, 8))
    bias = b.mul(b.sub(1, b.cast(mask, F32)), -0.01)
    program, _, _ = checked(b, b.matmul(softmax(b, b.add(scores_of(b, q, k), bias)), k))
    node = only_composite(program)
    assert [x.op.name for x in node.op.score.nodes()] == ["input", "input", "add"]
    assert node.operands[1] is node.operands[2] is k
    assert isinstance(node.operands[3].op, ops.Broadcast)


def test_groups_of_heads_folded_into_the_queries():
    b = Builder()
    n = Symbol("n")
    q, k, v = b.input(F32, (2, 3 * n, 8)), b.input(F32, (2, n, 8)), b.input(F32, (2, n, 8))
    scores = b.add(b.reshape(scores_of(b, q, k), (6, n, n)), b.input(F32, (n, n)))
    program = program_of(b, b.matmul(b.reshape(softmax(b, scores), (2, 3 * n, n)), v))
    assert raised(program)[0] == {"attention": 1}


def attention_with(guard):
    def build(b, q, k, v, mask):
        scores = b.add(scores_of(b, q, k), mask)
        weights = softmax(b, scores)
        hidden = b.reduce(Combiner.MINIMUM, b.apply(fn.EQ, scores, -math.inf), [-1], keep=True)
        condition = {Zeroing.NAN: b.apply(fn.IS_NAN, weights), Zeroing.MASKED_ROW: hidden}.get(
            guard
        )
        return b.matmul(b.select(condition, 0, weights) if guard else weights, v)

    return build


@pytest.mark.parametrize(
    ("guard", "query", "fill", "expected"),
    [
        (Zeroing.NONE, 1, -math.inf, math.nan),
        (Zeroing.NONE, 1, LOWEST, 3),
        (Zeroing.NONE, 0, -200, 3),
        (Zeroing.NONE, math.nan, 0, math.nan),
        (Zeroing.NAN, 1, -math.inf, 0),
        (Zeroing.NAN, 1, LOWEST, 3),
        (Zeroing.NAN, math.nan, 0, 0),
        (Zeroing.MASKED_ROW, 1, -math.inf, 0),
        (Zeroing.MASKED_ROW, 1, LOWEST, 3),
        (Zeroing.MASKED_ROW, math.nan, 0, math.nan),
    ],
)
def test_special_rows_give_what_the_spelling_gives(guard, query, fill, expected):
    arrays = [[query, query]] * 2, [[1, 2], [3, 4]], [[2, 2], [4, 4]], [fill, fill]
    result = run(attention_with(guard), *arrays, counts={"attention": 1})
    np.testing.assert_array_equal(result, np.full((2, 2), expected))


def test_probabilities_that_are_returned_stay_a_softmax():
    b = Builder()
    q, k, v = operands(b)
    weights = softmax(b, scores_of(b, q, k))
    _, counts, remarks = checked(b, b.matmul(weights, v), weights)
    assert counts == {"softmax": 1}
    assert "another user" in missed(remarks)[0]


@pytest.mark.parametrize(("of_scores", "expected"), [(True, "attention"), (False, "softmax")])
def test_only_the_scores_may_also_give_a_number_for_each_row(of_scores, expected):
    b = Builder()
    q, k, v = operands(b)
    scores = scores_of(b, q, k)
    weights = b.emit(Softmax((scores.rank - 1,)), scores)
    statistic = b.apply(fn.LOG, b.sum(b.apply(fn.EXP, scores if of_scores else weights), [-1]))
    assert checked(b, b.matmul(weights, v), statistic)[1] == {expected: 1}


@pytest.mark.parametrize(("fill", "expected"), [(-math.inf, 0), (math.nan, math.nan), (-9, 5)])
def test_the_guard_of_a_row_with_one_key(fill, expected):
    def build(b, q, k, v, mask):
        scores = b.add(scores_of(b, q, k), mask)
        hidden = b.apply(fn.EQ, b.reduce(Combiner.MAXIMUM, scores, [-1], keep=True), -math.inf)
        return b.matmul(b.select(hidden, 0, b.emit(Softmax((1,)), scores)), v)

    result = run(build, [[1, 2], [3, 4]], [[1, 2]], [[5, 5]], [fill], counts={"attention": 1})
    np.testing.assert_array_equal(result, np.full((2, 2), expected))


def test_scores_that_mix_their_elements_are_no_attention():
    b = Builder()
    q, k, v = operands(b)
    scores = scores_of(b, q, k)
    symmetric = b.add(scores, b.move_axis(scores, -1, -2))
    assert checked(b, b.matmul(softmax(b, symmetric), v))[1] == {"softmax": 1}


def test_an_integer_product_is_no_attention():
    b = Builder()
    q, k, _ = operands(b, I8)
    scores = b.mul(b.cast(b.matmul(q, b.move_axis(k, -1, -2), I32), F32), 1e-4)
    assert checked(b, b.matmul(softmax(b, scores), b.input(F32, (4, 3))))[1] == {"softmax": 1}


def test_a_raised_node_names_all_that_it_replaced():
    b = Builder()

    def named(name):
        return Builder(b.graph, (name,))

    q, k, v = operands(b)
    scores = scores_of(named("product"), named("scale").mul(q, 0.5), k)
    weights = named("softmax").emit(Softmax((2,)), named("mask").add(scores, b.input(F32, (4,))))
    program, _, (remark,) = checked(b, named("weigh").matmul(weights, v))
    node = only_composite(program)
    assert isinstance(node.op, Attention)
    assert set(node.sources) == {"scale", "product", "mask", "softmax", "weigh"}
    assert (remark.status, remark.sources) == ("applied", node.sources)


def test_ordinary_graphs_draw_no_remark():
    b = Builder()
    x, y, w = b.input(F32, (4, 8)), b.input(F32, (4, 8)), b.input(F32, (8, 8))
    length = b.apply(fn.SQRT, b.add(b.sum(b.mul(x, x), [1], keep=True), 1e-12))
    outputs = [
        b.div(x, length),
        b.mul(x, b.apply(fn.SIGMOID, y)),
        b.mul(b.apply(fn.TANH, x), b.apply(fn.SIGMOID, b.matmul(x, w))),
        b.mul(x, b.apply(fn.TANH, b.apply(fn.LOG1P, b.apply(fn.EXP, x)))),
        b.div(b.sum(b.mul(x, y), [1]), b.sum(y, [1])),
        b.apply(fn.LOG, b.sum(b.apply(fn.EXP, x), [1])),
        b.add(b.mul(b.concat([x, y], 1), 2), b.concat([y, x], 1)),
        b.emit(Softmax((1,)), b.matmul(y, w)),
    ]
    assert checked(b, *outputs)[2] == []


def test_long_chains_are_read_only_so_far():
    b = Builder()
    x = b.input(F32, (2, 8))
    for _ in range(1500):
        x = b.add(b.mul(x, 0.5), x)
    assert raised(program_of(b, layer_norm(b, x)))[0] == {"layer_norm": 1}


@pytest.mark.slow
def test_minilm(pytestconfig):
    program = onnx.read(fetch("minilm"))
    unify_sizes(program.graph, None)
    counts, remarks = raised(program)
    assert (counts, missed(remarks)) == ({"attention": 6, "layer_norm": 13, "gelu": 6}, [])


@pytest.mark.parametrize("name", ["rms_norm", "layer_norm"])
@pytest.mark.parametrize("epsilon", [0, 0.5])
def test_epsilon_may_be_an_input(name, epsilon):
    b, x = Builder(), np.float32([[1, 2, 3, 6], [0, -4, 1, 9]])
    rows, given = b.input(F32, x.shape), b.input(F32, [1])
    centred = b.sub(rows, b.mean(rows, [1], True)) if name == "layer_norm" else rows
    power = b.add(b.mean(b.mul(centred, centred), [1], True), given)
    program = program_of(b, b.div(centred, b.apply(fn.SQRT, power)))
    assert raised(program)[0] == {name: 1}
    c = x - x.mean(1, keepdims=True) * (name == "layer_norm")
    feed = dict(zip(program.inputs, [x, np.float32([epsilon])], strict=True))
    for result in (interpret(program, feed), compile_program(program, threads=1).run(feed)):
        expected = c / np.sqrt((c * c).mean(1, keepdims=True) + epsilon)
        np.testing.assert_allclose(result["y0"], expected, rtol=1e-5)


@pytest.mark.parametrize("sizes", [(2, 3, 5), (Symbol("batch"), 3, Symbol("length"))], ids=str)
@pytest.mark.parametrize("groups", [1, 2])
def test_attention_whose_heads_are_folded_into_the_rows(sizes, groups):
    """As JAX spells multi-query attention: keys come first, and the heads join the queries."""
    (batch, heads, n), b = sizes, Builder()
    q = b.input(F32, [batch, n, groups * heads, 8])
    k, v = (b.transpose(b.input(F32, [batch, n, groups, 8]), [0, 2, 1, 3]) for _ in range(2))
    q = b.transpose(b.reshape(q, [batch, n, groups, heads, 8]), [0, 2, 4, 1, 3])
    scores = b.matmul(k, b.reshape(q, [batch, groups, 8, n * heads]))
    scores = b.transpose(b.reshape(scores, [batch, groups, n, n, heads]), [0, 1, 4, 3, 2])
    visible = b.apply(fn.LE, b.iota(scores.shape, 4), b.iota(scores.shape, 3))
    weights = softmax(b, b.select(visible, b.mul(scores, 0.35), 0.7 * LOWEST))
    weights = b.reshape(b.transpose(weights, [0, 1, 4, 2, 3]), [batch, groups, n, heads * n])
    mixed = b.reshape(b.matmul(b.move_axis(v, 2, 3), weights), [batch, groups, 8, heads, n])
    program = program_of(b, b.transpose(mixed, [0, 4, 1, 3, 2]))
    feed = random_inputs(program, batch=2, length=5)
    expected = interpret(program, feed)["y0"]
    assert raised(program)[0] == {"attention": 1}
    np.testing.assert_allclose(compile_program(program).run(feed)["y0"], expected, atol=1e-5)
