"""An instruction is one record and its emitter: nothing else needs to know of a new one."""

from dataclasses import replace

import numpy as np
import pytest

from tests.kernels.modelled import Modelled
from tests.kernels.test_widening import exact, full_range, run, with_weights
from tests.native import RUNNABLE, lowered
from tilewright.ir.dtypes import I8, I16, I32, U8
from tilewright.records import record
from tilewright.targets import BASELINES, find_target
from tilewright.vector.instructions import Shape
from tilewright.vector.tiles import piece_offsets

RUNS = []


@record
class Paired(Modelled):
    """No outer product: it takes three steps at once, the first two by Winograd's identity."""

    def contract(self, b, unit, x):
        RUNS.append(len(x.rows))
        if len(x.rows) % 3:
            return super().contract(b, unit, x)
        lanes, sums = self.shape.n, []
        for (i, j), total in zip(piece_offsets(x.tile, unit.piece(x.tile)), x.pieces, strict=True):
            lefts = [b.bitcast(unit.repeated(b, column, i, lanes, 1), I16) for column in x.columns]
            rights = [b.bitcast(unit.part(b, row, j, lanes, 1), I16) for row in x.rows]
            for k in range(0, len(lefts), 3):
                (a0, a1, a2), (b0, b1, b2) = lefts[k : k + 3], rights[k : k + 3]
                for factors in (a0 + b1, a1 + b0), (-a0, a1), (-b0, b1), (a2, b2):
                    total = self.emit(b, total, *factors)
            sums.append(total)
        return sums


def with_instruction(instruction):
    target = find_target(RUNNABLE[-1])
    feature = min(target.features)
    return replace(target, products=(replace(instruction, feature=feature),))


def test_an_instruction_gets_whole_runs_of_its_depth():
    lanes = find_target(RUNNABLE[-1]).lanes(I32)
    plain = Paired.of(I16, I16, lanes, (2, 1), "paired", "", "")
    target = with_instruction(replace(plain, shape=Shape(1, lanes, 6)))
    rng = np.random.default_rng(0)
    a, weights = (full_range(rng, I8, shape).astype(I16) for shape in ((5, 61), (61, 11)))
    result = run(lowered(with_weights(I16, weights), target), a)
    np.testing.assert_array_equal(result, exact(a, weights))
    assert set(RUNS) == {1, 12}


def test_a_layout_is_a_field_of_the_record():
    lanes = find_target(RUNNABLE[-1]).lanes(I32)
    instruction = Modelled.of(U8, I8, lanes, (3, 2), "dot", "", "", left_by_columns=True)
    rng = np.random.default_rng(1)
    a, weights = full_range(rng, U8, (7, 45)), full_range(rng, I8, (45, 19))
    compiled = lowered(with_weights(U8, weights), with_instruction(instruction))
    assert any(name.startswith("transposed") for name in compiled.module)
    np.testing.assert_array_equal(run(compiled, a), exact(a, weights))


@pytest.mark.parametrize("baseline", BASELINES)
def test_names_tell_a_targets_instructions_apart(baseline):
    names = [x.name for x in BASELINES[baseline].products]
    assert len(set(names)) == len(names)
