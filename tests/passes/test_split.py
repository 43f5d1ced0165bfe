"""Reductions of few, long rows."""

import numpy as np
import pytest

from tests.support import assert_close, program_of, random_inputs
from tilewright.compiler import compile_program
from tilewright.ir import ops
from tilewright.ir.builder import Builder
from tilewright.ir.dtypes import F16, F32, I32
from tilewright.ir.functions import Combiner
from tilewright.ir.sizes import Symbol
from tilewright.passes.context import Context
from tilewright.passes.split import split_reductions
from tilewright.targets import find_target

N = Symbol("n")


def reductions(shape, axes, *combiners, dtype=F32):
    b = Builder()
    x = b.input(dtype, shape)
    return program_of(b, *(b.reduce(combiner, x, axes) for combiner in combiners))


@pytest.mark.parametrize(
    ("shape", "axes", "stages"),
    [
        ((N,), [0], 2),
        ((3, 50_000), [1], 2),
        ((N, 384), [0, 1], 2),
        ((64, 1 << 20), [1], 2),
        ((3, 1000), [1], 1),
        ((N, 50_000), [1], 1),
        ((N, 384), [0], 1),
    ],
)
def test_only_few_or_very_long_rows_are_split(shape, axes, stages):
    graph = reductions(shape, axes, Combiner.SUM).graph
    split_reductions(graph, Context(find_target("host")))
    assert sum(isinstance(node.op, ops.Reduce) for node in graph.nodes()) == stages


@pytest.mark.parametrize(
    ("shape", "axes", "dtype"),
    [((N,), [0], F32), ((N, 3), [0], I32), ((2, N, 3, 5), [0, 1, 3], F32), ((N, 300), [0, 1], F32)],
)
def test_any_length_gives_what_numpy_does(shape, axes, dtype):
    program = reductions(shape, axes, Combiner.SUM, Combiner.MINIMUM, dtype=dtype)
    feeds = [random_inputs(program, n=n) for n in (0, 1, 2048, 5001)]
    model = compile_program(program, threads=2)
    for feed in feeds:
        x = abs(feed["x0"]) + 1  # Padding with 0 would show.
        total, least = model(x)
        assert_close(total, np.asarray(x.sum(tuple(axes), "f8").astype(dtype)))
        start = Combiner.MINIMUM.identity(dtype)
        np.testing.assert_array_equal(least, x.min(tuple(axes), initial=start))


def test_a_minimum_and_a_maximum_share_one_pass():
    b = Builder()
    x = b.input(F32, (N, 384))
    low, high = (b.reduce(end, x, [0, 1]) for end in (Combiner.MINIMUM, Combiner.MAXIMUM))
    program = program_of(b, b.sub(high, low))
    model, x = compile_program(program), random_inputs(program, n=70)["x0"] + 9
    assert len(program.graph.inputs[0].users) == 1
    assert model(x) == np.ptp(x)
    x[69, 383] = np.nan
    assert np.isnan(model(x))


def test_a_long_sum_is_accurate_and_the_same_at_any_thread_count():
    x = np.full(1 << 23, 0.1, F32)
    one, two = (compile_program(reductions((N,), [0], Combiner.SUM), threads=n)(x) for n in (1, 2))
    assert one == two
    assert abs(one / x.sum(dtype="f8") - 1) < 1e-5


def test_partial_sums_of_a_narrow_float_do_not_overflow():
    x = np.repeat(np.array([1000, -1000], F16), 20_000)
    assert compile_program(reductions(x.shape, [0], Combiner.SUM, dtype=F16))(x) == 0
