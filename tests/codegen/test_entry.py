"""The entry function: its checks, its memory and its outputs."""

import numpy as np
import pytest

import tilewright as tw
from tests.native import assert_runs_right, lowered
from tests.support import program_of
from tilewright.ir.builder import Builder
from tilewright.ir.dtypes import F32, I64
from tilewright.ir.sizes import Symbol, minimum
from tilewright.runtime.model import Model

N = Symbol("n")


def model_of(b, *outputs):
    return Model(lowered(program_of(b, *outputs)).executable)


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ([(2,), (2, 3)], r"input 'x0' has rank 1, but must be f32\[n, 3\]"),
        ([(2, 4), (2, 3)], r"input 'x0' has size 4 on axis 1, but must be f32\[n, 3\]"),
        ([(2, 3), (5, 3)], "input 'x1' has size 5 on axis 0, but n is 2 in 'x0'"),
    ],
)
def test_a_call_that_does_not_fit_names_the_input(shapes, message):
    b = Builder()
    model = model_of(b, b.add(b.input(F32, [N, 3]), b.input(F32, [N, 3])))
    with pytest.raises(tw.InputError, match=message):
        model(*(np.ones(shape, F32) for shape in shapes))


def test_what_an_operator_requires_is_checked_at_the_call():
    b = Builder(sources=("positions",))
    table = b.slice(b.constant(np.arange(8), F32), 0, 0, minimum(N, 8))
    model = model_of(b, b.add(b.input(F32, [N]), table))
    assert model(np.zeros(8, F32)).tolist() == list(range(8))
    with pytest.raises(tw.InputError, match="node 'positions': sizes 8 and 9 do not broadcast"):
        model(np.zeros(9, F32))


def test_outputs_that_no_kernel_makes_are_copies():
    b = Builder()
    x = b.input(F32, [N, 2])
    doubled = b.add(x, x)
    outputs = [
        x,
        doubled,
        doubled,
        b.reshape(doubled, [2 * N]),
        b.constant([1, 2]),
        b.constant(3.0),
    ]
    program = program_of(b, *outputs, b.sizes([N, 2]), b.full([N], 1, F32))
    model = Model(assert_runs_right(program, [{"n": 0}, {"n": 3}]).executable)
    given = np.ones((3, 2), F32)
    arrays = [given, *model(given)]
    assert not any(np.shares_memory(a, b) for i, a in enumerate(arrays) for b in arrays[:i])


@pytest.mark.parametrize("size", [2**22, 2**62])
def test_sizes_that_overflow_are_an_error(size):
    b = Builder()
    (n,) = b.read_sizes(b.input(I64, []), signed=False)
    model = model_of(b, b.full([n, n, n], 1, F32))
    with pytest.raises(tw.Error, match="not enough memory"):
        model(np.int64(size))
    assert model(np.int64(2)).shape == (2, 2, 2)


def test_a_volume_that_wraps_around_does_not_pass_its_check():
    b = Builder()
    x = b.input(F32, [4])
    model = model_of(b, b.sum(b.reshape(x, b.read_sizes(b.input(I64, [2]))), [0]))
    with pytest.raises(tw.Error):
        model(np.ones(4, F32), np.int64([2**62 + 1, 4]))


def test_a_size_that_is_bound_and_never_used_runs_nothing():
    b = Builder()
    x = b.input(F32, [N, N])
    shared = b.matmul(x, x)
    b.read_sizes(b.cast(b.sum(shared, [0, 1]), I64))
    compiled = assert_runs_right(program_of(b, b.add(shared, 1)), [{"n": 3}])
    assert len(compiled.launched) == 1


def test_a_result_that_is_always_empty():
    b = Builder()
    x = b.input(F32, [N, 2, 0])
    assert_runs_right(program_of(b, b.add(x, 1), b.transpose(x, [1, 0, 2])), [{"n": 3}])
