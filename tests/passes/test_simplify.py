"""Each rule gives the expected form, and simplifying never changes what a graph computes."""

import random

import numpy as np
import pytest

from tests.support import assert_close, program_of, random_inputs
from tilewright.ir import functions as fn
from tilewright.ir import ops
from tilewright.ir.builder import Builder
from tilewright.ir.dtypes import BOOL, F16, F32, F64, I8, I32
from tilewright.ir.functions import Combiner
from tilewright.ir.interpreter import interpret
from tilewright.ir.sizes import Symbol, product
from tilewright.ir.verifier import verify
from tilewright.passes.simplify import RULES
from tilewright.rewrite.driver import apply_rules

N = Symbol("n")


def simplified(program, n):
    """Simplifies, checks the meaning and the fixed point, and returns the names of the ops."""
    inputs = random_inputs(program, n=n)
    expected = interpret(program, inputs, wide=True)
    apply_rules(program.graph, RULES)
    verify(program.graph)
    for name, actual in interpret(program, inputs, wide=True).items():
        assert_close(actual, expected[name], 1e-6)
    assert apply_rules(program.graph, RULES) == 0
    return " ".join(node.op.name for node in program.graph.nodes() if node.operands)


def spread(b, x):
    return b.broadcast(x, (5, *x.shape))


def folded_transpose(b, x):
    rows = b.reshape(b.input(F32, (2, 5, 3, 4)), (10, 3, 4))
    return b.reshape(b.transpose(rows, (0, 2, 1)), (2, 5, 4, 3))


FORMS = {
    "times one": (lambda b, x: b.div(b.mul(1, x), 1), ""),
    "minus zero": (lambda b, x: b.add(b.sub(x, 0), -0.0), ""),
    "plus zero stays": (lambda b, x: b.add(x, 0), "broadcast add"),
    "double negation": (lambda b, x: b.apply(fn.NEG, b.apply(fn.NEG, x)), ""),
    "decided select": (lambda b, x: b.select(b.constant(True), x, 1), ""),
    "negated condition": (
        lambda b, x: b.select(b.apply(fn.NOT, b.input(BOOL, x.shape)), x, b.input(F32, x.shape)),
        "select",
    ),
    "positions are natural": (
        lambda b, x: b.select(b.apply(fn.LE, 0, b.iota(x.shape, 0)), x, 1),
        "",
    ),
    "cube": (lambda b, x: b.apply(fn.POW, x, 3), "mul mul"),
    "reciprocal": (lambda b, x: b.apply(fn.POW, x, -1), "broadcast div"),
    "squared magnitude": (lambda b, x: b.apply(fn.POW, b.apply(fn.ABS, x), 2), "mul"),
    "exact cast": (lambda b, x: b.cast(b.cast(x, F64), F32), ""),
    "rounding cast stays": (lambda b, x: b.cast(b.cast(x, F16), F32), "cast cast"),
    "saturating cast stays": (
        lambda b, x: b.cast(b.cast(b.mul(b.input(I32, (9,)), 9), F64), I8),
        "broadcast mul cast cast",
    ),
    "empty result": (lambda b, x: b.apply(fn.EXP, b.slice(x, 1, 0, 0)), "broadcast"),
    "empty product": (
        lambda b, x: b.matmul(b.input(F32, (2, 0)), b.input(F32, (0, 3))),
        "broadcast",
    ),
    "sum of one": (lambda b, x: b.sum(b.unsqueeze(x, [1]), [1]), ""),
    "maximum of none": (
        lambda b, x: b.reduce(Combiner.MAXIMUM, b.slice(x, 1, 0, 0), [1]),
        "broadcast",
    ),
    "sum of sums": (lambda b, x: b.sum(b.sum(x, [1], keep=True), [2]), "reduce broadcast"),
    "mean of means": (
        lambda b, x: b.mean(b.mean(x, [2]), [1]),
        "reduce broadcast div broadcast div",
    ),
    "maximum of sums stays": (
        lambda b, x: b.reduce(Combiner.MAXIMUM, b.sum(x, [2]), [1]),
        "reduce reduce",
    ),
    "maximum of negated maxima stays": (
        lambda b, x: b.reduce(Combiner.MAXIMUM, b.mul(b.reduce(Combiner.MAXIMUM, x, [2]), -1), [1]),
        "reduce broadcast mul reduce",
    ),
    "reshape and back": (lambda b, x: b.reshape(b.reshape(x, (N * 12,)), x.shape), ""),
    "unsqueeze": (lambda b, x: b.reshape(x, (N, 1, 3, 4)), "broadcast"),
    "reshaped broadcast": (
        lambda b, x: b.reshape(b.broadcast(x, (2, 5, *x.shape)), (10, *x.shape)),
        "broadcast",
    ),
    "folded transpose": (folded_transpose, "transpose"),
    "two transposes": (lambda b, x: b.transpose(b.transpose(x, (1, 2, 0)), (1, 2, 0)), "transpose"),
    "transposed units": (lambda b, x: b.transpose(b.input(F32, (1, 3)), (1, 0)), "reshape"),
    "transposed broadcast": (
        lambda b, x: b.transpose(spread(b, x), (3, 0, 1, 2)),
        "transpose broadcast",
    ),
    "two slices": (lambda b, x: b.slice(b.flip(x, 2), 2, 1, 2, 2), "slice"),
    "sliced broadcast": (lambda b, x: b.slice(spread(b, x), 3, 1, 2), "slice broadcast"),
    "sliced concat": (lambda b, x: b.slice(b.concat([b.mul(x, x), x], 1), 1, 3, 3), ""),
    "empty part": (lambda b, x: b.concat([x, b.slice(x, 1, 0, 0)], 1), ""),
    "late broadcast": (lambda b, x: b.apply(fn.EXP, spread(b, x)), "exp broadcast"),
}


@pytest.mark.parametrize("name", FORMS)
def test_form(name):
    build, expected = FORMS[name]
    b = Builder()
    assert simplified(program_of(b, build(b, b.input(F32, (N, 3, 4)))), n=2) == expected


def test_constants_fold_once_their_operands_are_known():
    b = Builder()
    picked = b.select(b.constant(False), b.input(F32, (2,)), b.constant([1, 2], F32))
    program = program_of(b, b.mul(picked, picked))
    assert simplified(program, n=0) == ""
    assert isinstance(program.graph.outputs[0].op, ops.Constant)
    np.testing.assert_array_equal(program.graph.outputs[0].op.value, [1, 4])


def regrouped(rng, shape):
    """Another shape of the same volume."""
    factors = [f for size in shape for f in {4: (2, 2), 6: (2, 3)}.get(size, (size,))] + [1]
    if rng.random() < 0.3:
        rng.shuffle(factors)
    cuts = sorted(rng.choices(range(len(factors) + 1), k=rng.randint(0, 3)))
    return [product(factors[i:j]) for i, j in zip([0, *cuts], [*cuts, None], strict=True)]


def random_step(rng, b, x, pool):
    if not x.rank:
        return b.broadcast(x, (rng.choice([1, 2, N]),))
    axis = rng.randrange(x.rank)
    size, peer = x.shape[axis], rng.choice([y for y in pool if y.shape == x.shape])

    def sliced():
        if not isinstance(size, int) or not size:
            return b.flip(x, axis)
        start, step = rng.randrange(size), rng.choice([1, 1, 2, -1])
        room = len(range(size)[start::step])
        return b.slice(x, axis, start, rng.choice([room, rng.randint(0, room)]), step)

    def stretched():
        wider = b.unsqueeze(x, [axis]) if x.rank < 4 else x
        return b.broadcast(wider, [rng.choice([1, 2, N]) if n == 1 else n for n in wider.shape])

    steps = [
        lambda: b.reshape(x, regrouped(rng, x.shape)),
        lambda: b.transpose(x, rng.sample(range(x.rank), x.rank)),
        sliced,
        stretched,
        lambda: b.concat([x, peer], axis),
        lambda: b.apply(rng.choice([fn.ADD, fn.SUB, fn.MUL, fn.MAX]), x, peer),
        lambda: b.apply(rng.choice([fn.ADD, fn.MUL]), x, rng.choice([0, 1, 2])),
        lambda: b.apply(rng.choice([fn.NEG, fn.ABS]), x),
        lambda: b.cast(b.cast(x, F64), F32),
        lambda: b.reduce(
            rng.choice([Combiner.SUM, Combiner.MAXIMUM]), x, [axis], rng.random() < 0.5
        ),
    ]
    return rng.choices(steps, [3, 3, 3, 3, 1, 2, 1, 1, 0.3, 1.5])[0]()


@pytest.mark.parametrize("seed", range(200))
def test_random_graphs_keep_their_meaning(seed):
    rng, b = random.Random(seed), Builder()
    shape = rng.choices([1, 2, 3, 4, 6], k=rng.randint(1, 3))
    pool = [b.input(F32, [N, *shape] if seed % 2 else shape)]
    b.input(F32, [N])  # Binds the size for broadcasts.
    for _ in range(8):
        pool.append(random_step(rng, b, rng.choice(pool[-1:] * 3 + pool[-2:]), pool))
    simplified(program_of(b, pool[-1], rng.choice(pool)), n=rng.choice([1, 2, 3]))


def test_arithmetic_on_sizes_that_wraps_around_is_not_folded():
    b = Builder()
    x = b.input(np.dtype(np.float32), [Symbol("n")])
    n, factor = b.sizes(x.shape[0]), 6364136223846793005
    program = program_of(b, b.div(b.mul(n, factor), n))
    assert interpret(program, random_inputs(program, n=4))["y0"] == (4 * factor - 2**64) // 4
