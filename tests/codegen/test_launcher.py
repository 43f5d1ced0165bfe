import numpy as np

from tests.native import assert_runs_right
from tests.support import program_of, random_array
from tilewright.codegen import launcher
from tilewright.ir.builder import Builder
from tilewright.ir.dtypes import F32


def test_numbers_too_large_for_a_table_get_cells(monkeypatch):
    """The limit is lowered, so that sizes and the offsets of a concat's parts all exceed it."""
    monkeypatch.setattr(launcher, "SHORT_LIMIT", 1)
    b, rng = Builder(), np.random.default_rng(0)
    x = b.input(F32, [5, 40])
    parts = [b.matmul(x, b.constant(random_array(rng, F32, (40, 24)))), b.mul(x, x)]
    assert_runs_right(program_of(b, b.concat(parts, 1)))
