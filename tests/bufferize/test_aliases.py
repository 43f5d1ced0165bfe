"""Values that share memory: what the schedule says, and that results stay right."""

import random

import numpy as np
import pytest

from tests.native import assert_runs_right
from tests.support import program_of
from tilewright.bufferize import schedule as s
from tilewright.ir import functions as fn
from tilewright.ir.builder import Builder
from tilewright.ir.dtypes import F32
from tilewright.ir.sizes import Symbol

N = Symbol("n")
SIZES = [{"n": 1}, {"n": 19}]


def layer(b, x, columns, seed=0):
    weights = np.random.default_rng(seed).standard_normal((x.shape[-1], columns)) / 4
    return b.matmul(x, b.constant(weights, F32))


def work_of(compiled):
    steps = (x for x in compiled.schedule.steps if isinstance(x, s.Work))
    return [x.kernel.kind if isinstance(x, s.RunKernel) else type(x).__name__ for x in steps]


def is_in_place(launch):
    return launch.results[0].buffer in {x.buffer for x in launch.operands}


@pytest.mark.parametrize("axis", [0, 1])
def test_producers_write_straight_into_a_concat(axis):
    b = Builder()
    parts = [layer(b, b.input(F32, [N, 8]), 24, seed) for seed in range(3)]
    compiled = assert_runs_right(program_of(b, b.concat(parts, axis)), SIZES)
    assert work_of(compiled) == ["matmul"] * 3
    homes = {x.results[0].buffer.home for x in compiled.schedule.launches()}
    assert homes == {s.InOutput(0)}


def test_the_minimal_pipeline_has_no_aliases():
    b = Builder()
    parts = [layer(b, b.input(F32, [N, 8]), 24, seed) for seed in range(2)]
    program = program_of(b, b.apply(fn.TANH, b.concat(parts, 0)))
    launches = list(assert_runs_right(program, SIZES, optimize=False).schedule.launches())
    assert len({x.results[0].buffer for x in launches}) == len(launches) == 4


def test_a_part_that_is_an_input_gets_a_kernel_of_its_own():
    b = Builder()
    x = b.input(F32, [N, 32])
    compiled = assert_runs_right(program_of(b, b.concat([x, layer(b, x, 48)], 1)), SIZES)
    assert sorted(work_of(compiled)) == ["copy", "matmul"]
    assert [x.results[0].rows.pitch for x in compiled.schedule.launches()] == [80, 80]


def squashed_product(use):
    b = Builder()
    y = layer(b, b.input(F32, [N, 16]), 16)
    z = layer(b, y, 16, 1)
    return program_of(b, *use(b, y, b.apply(fn.TANH, b.flip(z, 0))))


@pytest.mark.parametrize(
    ("use", "reused"),
    [
        (lambda b, y, z: [b.add(y, z)], True),
        (lambda b, y, z: [b.add(y, z), b.mul(y, z)], True),
        (lambda b, y, z: [b.add(y, z), y], False),
        (lambda b, y, z: [b.add(b.flip(y, 1), z)], False),
        (lambda b, y, z: [b.add(b.add(y, z), b.flip(y, 0))], False),
    ],
)
def test_an_operand_is_reused_if_it_is_dead_and_read_in_step(use, reused):
    compiled = assert_runs_right(squashed_product(use), SIZES)
    assert any(map(is_in_place, compiled.schedule.launches())) == reused


@pytest.mark.parametrize("seed", range(16))
def test_random_nests_of_concats(seed):
    rng, b = random.Random(seed), Builder()
    values = [b.input(F32, [N, 16])]

    def joined(x):
        axis = rng.randrange(2)
        fitting = [y for y in values[-5:] if y.shape[1 - axis] == x.shape[1 - axis]]
        return b.concat([x, *rng.choices(fitting, k=rng.randint(1, 2))], axis)

    for step in range(9):
        x = rng.choice(values[-3:])
        made = [
            lambda x, step=step: layer(b, x, rng.choice([16, 20]), step),
            lambda x: b.apply(fn.TANH, b.flip(x, 0)),
            lambda x: b.add(x, rng.choice([y for y in values if y.shape == x.shape])),
            joined,
        ]
        values.append(rng.choices(made, [3, 1, 1, 3])[0](x))
    assert_runs_right(program_of(b, values[-1], rng.choice(values)), SIZES, tolerance=1e-4)
