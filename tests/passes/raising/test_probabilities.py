"""Attentions that change their probabilities before these weigh V."""

import math

import numpy as np
import pytest

from tests.native import RUNNABLE, kinds_of, lowered
from tests.passes.raising.support import missed, raised
from tests.support import assert_close, program_of, random_inputs
from tilewright.errors import InputError
from tilewright.ir import functions as fn
from tilewright.ir.builder import Builder
from tilewright.ir.composites import Softmax
from tilewright.ir.dtypes import BF16, F16, F32, I8, MINIFLOATS, U8
from tilewright.ir.functions import Combiner
from tilewright.ir.interpreter import interpret
from tilewright.ir.quantization import Dequantize, Quantize
from tilewright.ir.sizes import Symbol
from tilewright.runtime.model import Model

Q, K = Symbol("q"), Symbol("k")


def round_trip(b, x, scale=1 / 255, zero=0, dtype=U8):
    ones = [1] * x.rank
    scale = b.full(ones, scale, F32) if isinstance(scale, float) else b.reshape(scale, ones)
    parameters = scale, b.full(ones, zero, dtype)
    return b.emit(Dequantize(), b.emit(Quantize(), x, *parameters), *parameters)


def by_head(b, x, scales):
    parameters = b.reshape(scales, (2, 1, 1)), b.constant([[[0]], [[3]]], U8)
    return b.emit(Dequantize(), b.emit(Quantize(), x, *parameters), *parameters)


def gain_for_each_head(b):
    return b.apply(fn.ABS, b.input(F32, [2, 1, 1]))


def attention(change, prepare=lambda b, x: x, on_scores=lambda b, x: x, guarded=False):
    """Its inputs are Q, K, V, a mask by key, and any that `change` adds."""
    b = Builder()
    q, k, v = (prepare(b, b.input(F32, [2, n, 8])) for n in (Q, K, K))
    scores = on_scores(b, b.add(b.matmul(q, b.move_axis(k, 1, 2)), b.input(F32, [K])))
    weights = b.emit(Softmax((2,)), scores)
    if guarded:
        largest = b.reduce(Combiner.MAXIMUM, scores, [2], keep=True)
        weights = b.select(b.apply(fn.EQ, largest, -math.inf), 0, weights)
    return program_of(b, b.matmul(change(b, weights), v))


def compiled(program, target="host"):
    result = lowered(program, target)
    assert kinds_of(result) == ["attention"]
    return Model(result.executable)


def with_exact_scores(program, queries, keys, masked):
    """Scores are whole numbers, so that few probabilities can lie near a rounding boundary."""
    inputs = random_inputs(program, q=queries, k=keys)
    inputs["x0"], inputs["x1"] = np.sign(inputs["x0"]), (inputs["x1"] > 0).astype(F32)
    inputs["x3"] = np.where(np.arange(keys) < keys - masked, 0, -np.inf).astype(F32)
    return inputs


CHANGES = {
    "u8": round_trip,
    "i8": lambda b, x: round_trip(b, x, 1 / 64, -128, I8),
    "f8": lambda b, x: b.mul(b.cast(b.cast(b.div(x, 0.25), next(iter(MINIFLOATS))), F32), 0.25),
    "scale from an input": lambda b, x: round_trip(b, x, b.mul(b.input(F32, []), 0.03)),
    "through bf16": lambda b, x: b.cast(b.cast(round_trip(b, x, 0.03), BF16), F32),
    "root of a gain": lambda b, x: b.apply(fn.SQRT, b.mul(x, gain_for_each_head(b))),
    "scale for each head": lambda b, x: by_head(b, x, b.constant([0.01, 0.03], F32)),
    "zero becomes more": lambda b, x: b.add(x, 0.125),
    "silu": lambda b, x: b.mul(x, b.apply(fn.SIGMOID, x)),
}


@pytest.mark.parametrize(
    ("change", "target"), [*((name, "host") for name in CHANGES), *(("u8", x) for x in RUNNABLE)]
)
def test_one_kernel_computes_what_the_graph_says(change, target):
    program = attention(CHANGES[change])
    model = compiled(program, target)
    for sizes in [(3, 0, 0), (5, 0, 0), (1, 1, 0), (2, 37, 5), (7, 16, 0), (67, 300, 170)]:
        inputs = with_exact_scores(program, *sizes)
        assert_close(model.run(inputs)["y0"], interpret(program, inputs)["y0"])


SCORE_CHANGES = {
    "ties": lambda b, x: round_trip(b, b.div(x, 3), 2 / 3, 128),
    "saturating": lambda b, x: round_trip(b, x, 1 / 32, 0, I8),
    "scale for each head": lambda b, x: by_head(b, x, b.constant([2, 0.7], F32)),
}


@pytest.mark.parametrize("change", [lambda b, x: x, round_trip], ids=["plain", "quantised"])
@pytest.mark.parametrize("on_scores", SCORE_CHANGES)
def test_quantised_scores(on_scores, change):
    """A masked score saturates, so its key keeps some weight."""
    program = attention(change, on_scores=SCORE_CHANGES[on_scores])
    model = compiled(program)
    for sizes in [(1, 1, 0), (2, 37, 5), (7, 16, 0), (67, 300, 170)]:
        inputs = with_exact_scores(program, *sizes)
        assert_close(model.run(inputs)["y0"], interpret(program, inputs)["y0"])


@pytest.mark.parametrize("masked", [False, True])
def test_operands_with_their_own_names_for_every_size(masked):
    """Any of them may turn out to be 1, and stretch."""
    b = Builder()
    q, k, v = (b.input(F32, [*(Symbol(x + name) for x in "bhl"), 8]) for name in "qkv")
    scores = b.matmul(q, b.move_axis(k, 2, 3))
    if masked:
        scores = b.add(scores, b.input(F32, [Symbol("bm"), 1, 1, Symbol("lm")]))
    program = program_of(b, b.matmul(b.emit(Softmax((3,)), scores), v))
    model = compiled(program)
    whole = {"bq": 2, "bk": 2, "bv": 2, "bm": 2, "hq": 3, "hk": 3, "hv": 3, "lm": 5}
    for ones in ["", "bq hk", "bk bv hq", "bq bk hq hk", "bq bk bm lm", "bq bk bv hv"]:
        for queries in (1, 9):
            sizes = whole | dict.fromkeys(ones.split(), 1)
            inputs = random_inputs(program, **sizes, lq=queries, lk=5, lv=5)
            assert_close(model.run(inputs)["y0"], interpret(program, inputs)["y0"])
    with pytest.raises(InputError, match="do not broadcast"):
        model.run(random_inputs(program, **whole | {"bv": 3}, lq=9, lk=5, lv=5))


@pytest.mark.parametrize("queries", [1, 9])
def test_a_narrow_softmax_is_rounded_before_it_is_quantised(queries):
    """A third is 0.33398 in bf16, which makes 1002 steps where it would otherwise make 1000."""
    b = Builder()
    q, k, v = b.input(BF16, [Q, 1]), b.input(BF16, [3, 1]), b.input(F32, [3, 1])
    weights = b.cast(b.emit(Softmax((1,)), b.matmul(q, b.move_axis(k, 0, 1))), F32)
    model = compiled(program_of(b, b.matmul(b.apply(fn.ROUND, b.mul(weights, 3000)), v)))
    result = model(np.ones((queries, 1), BF16), np.ones((3, 1), BF16), np.ones((3, 1), F32))
    assert (result == 3 * 1002).all()


@pytest.mark.parametrize("guarded", [False, True])
def test_masked_and_spoilt_rows(guarded):
    """This quantisation gives NaN a weight, so even the masked keys of a spoilt row count."""
    program = attention(CHANGES["i8"], guarded=guarded)
    model = compiled(program)
    for queries, masked in [(2, 10), (2, 40), (9, 10), (9, 40)]:
        inputs = with_exact_scores(program, queries, 40, masked)
        inputs["x0"][0, 0] = np.nan
        assert_close(model.run(inputs)["y0"], interpret(program, inputs)["y0"])


def test_masked_keys_are_still_skipped_if_they_weigh_nothing():
    program = attention(round_trip)
    inputs = with_exact_scores(program, 9, 40, 10)
    expected = interpret(program, inputs)["y0"]
    inputs["x2"][:, -10:] = np.nan
    assert_close(compiled(program).run(inputs)["y0"], expected)


def test_a_cast_that_rounds_on_purpose_is_kept():
    program = attention(lambda b, x: b.cast(b.cast(x, F16), F32))
    inputs = with_exact_scores(program, 5, 7, 0)
    expected = interpret(program, inputs)["y0"]
    assert raised(program)[0] == {"attention": 1}
    assert_close(interpret(program, inputs)["y0"], expected, 1e-6)


def by_own_maximum(b, x):
    return round_trip(b, x, b.reduce(Combiner.MAXIMUM, x, range(x.rank)))


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"change": lambda b, x: b.mul(x, b.input(F32, [K]))}, "more than scalars"),
        ({"change": by_own_maximum}, "more than scalars"),
        ({"change": round_trip, "prepare": round_trip}, "int8"),
        ({"change": lambda b, x: x, "on_scores": round_trip, "prepare": round_trip}, "int8"),
        ({"change": lambda b, x: x, "on_scores": by_own_maximum}, "other scores"),
    ],
)
def test_near_misses(options, reason):
    counts, remarks = raised(attention(**options))
    assert "attention" not in counts
    assert reason in missed(remarks)[0]
