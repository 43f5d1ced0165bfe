"""The text form of a schedule, and that its verifier notices what is planted."""

from dataclasses import replace

import numpy as np
import pytest

from tests.native import lowered
from tests.support import assert_close, program_of
from tilewright.bufferize import schedule as s
from tilewright.bufferize.printer import format_schedule
from tilewright.bufferize.verifier import MalformedScheduleError, verify
from tilewright.ir import ops
from tilewright.ir.builder import Builder
from tilewright.ir.dtypes import F32, I64
from tilewright.ir.sizes import Symbol
from tilewright.runtime.model import Model


@pytest.fixture
def schedule():
    b = Builder()
    x, w = b.input(F32, [Symbol("n"), 8]), b.input(F32, [8, 8])
    return lowered(program_of(b, b.matmul(b.matmul(b.matmul(x, w), w), w))).schedule


def test_text(schedule):
    assert format_schedule(schedule).splitlines() == [
        "schedule(input0: f32[n, 8], input1: f32[8, 8]):",
        "  reserve slot0: 32*n bytes",
        "  reserve slot1: 32*n bytes",
        "  allocate output0: 32*n bytes",
        "  launch matmul(input0: f32[n, 8], input1: f32[8, 8]) -> slot0: f32[n, 8]",
        "  launch matmul(slot0: f32[n, 8], input1: f32[8, 8]) -> slot1: f32[n, 8]",
        "  launch matmul(slot1: f32[n, 8], input1: f32[8, 8]) -> output0: f32[n, 8]",
        "  return output0",
    ]


@pytest.mark.parametrize(
    ("home", "problem"),
    [
        (s.InWorkspace(0), "whose slot another has taken"),
        (s.InWorkspace(2), "may be too small"),
        (s.InInput(0), "only borrows"),
        (s.InBlock(), "not allocated"),
    ],
)
def test_a_wrong_home_is_noticed(schedule, home, problem):
    list(schedule.launches())[1].results[0].buffer.home = home
    with pytest.raises(MalformedScheduleError, match=problem):
        verify(schedule)


def test_each_step_is_missed(schedule):
    for gone in schedule.steps[:-1]:
        with pytest.raises(MalformedScheduleError):
            verify(replace(schedule, steps=tuple(x for x in schedule.steps if x is not gone)))


@pytest.mark.parametrize(("layers", "workspaces"), [(3, 1), (12, 2)])
def test_many_buffers_whose_size_depends_on_data_share_a_second_workspace(layers, workspaces):
    b, kept = Builder(), Symbol("?kept", stage=1)
    x, w = b.input(F32, [90, 40]), b.input(F32, [40, 40])
    b.emit(ops.BindSize(kept), b.input(I64, []))
    early = b.matmul(x, w)
    y = b.slice(early, 0, 0, kept)
    for _ in range(layers):
        y = b.matmul(y, w)
    compiled = lowered(program_of(b, b.add(y, b.slice(early, 0, 0, kept))))
    verify(compiled.schedule)
    kinds = [type(step) for step in compiled.schedule.steps]
    assert (kinds.count(s.Reserve), s.Release in kinds) == (workspaces, workspaces == 1)

    rng, model = np.random.default_rng(0), Model(compiled.executable, 3)
    x, w = rng.standard_normal((90, 40), np.float32), rng.standard_normal((40, 40), np.float32) / 6
    for count in (90, 0, 7):
        first = (x @ w.astype(float))[:count]
        expected = first @ np.linalg.matrix_power(w.astype(float), layers) + first
        assert_close(model(x, w, np.array(count)), expected.astype(np.float32), 1e-4)
