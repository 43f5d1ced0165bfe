"""Kernels of one structure share their code, and no others do."""

from inspect import signature
from pkgutil import resolve_name

import pytest

from tests.native import assert_runs_right
from tests.support import program_of
from tilewright.ir.builder import Builder
from tilewright.ir.dtypes import F32
from tilewright.ir.kernels import Description
from tilewright.ir.sizes import Symbol
from tilewright.kernels.launches import CallSite
from tilewright.kernels.task import Task

N, M = Symbol("n"), Symbol("m")


def scaled_sums(shape, factor=2):
    return lambda b: b.mul(b.sum(b.input(F32, shape), [1]), factor)


@pytest.mark.parametrize(
    ("first", "second", "units"),
    [
        (scaled_sums([N, 20]), scaled_sums([N, 20]), 1),
        (scaled_sums([N, 20]), scaled_sums([M, 20]), 1),
        (scaled_sums([N, M]), scaled_sums([M, N]), 1),
        (scaled_sums([N, N]), scaled_sums([N, M]), 2),
        (scaled_sums([N, 20]), scaled_sums([N, 20], 3), 2),
    ],
)
def test_sharing(first, second, units):
    b = Builder()
    compiled = assert_runs_right(program_of(b, first(b), second(b)), [{"n": 3, "m": 37}])
    assert len(compiled.launched) == 2
    assert len({launch.name for _, launch in compiled.launched}) == units


@pytest.mark.parametrize("kind", Description.__subclasses__(), ids=lambda kind: kind.__name__)
def test_each_kind_of_kernel_names_an_emitter_that_takes_what_it_is_given(kind):
    first, description, *_ = signature(
        resolve_name(f"tilewright.kernels.{kind.emitter}"), eval_str=True
    ).parameters.values()
    assert first.annotation is (CallSite if kind.is_arranged else Task)
    assert issubclass(kind, description.annotation)
