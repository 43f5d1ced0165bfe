"""The attention kernel."""

import numpy as np
import pytest

from tests.native import RUNNABLE, assert_runs_right, kinds_of, lowered
from tests.support import program_of
from tilewright.ir import dtypes
from tilewright.ir import functions as fn
from tilewright.ir.builder import Builder
from tilewright.ir.composites import Attention, Zeroing
from tilewright.ir.dtypes import BOOL, F32
from tilewright.ir.sizes import Symbol, substitute
from tilewright.runtime.model import Model

Q, K = Symbol("q"), Symbol("k")
SIZES = [
    {"q": q, "k": k}
    for q, k in [(0, 3), (3, 0), (1, 1), (1, 300), (3, 21), (7, 16), (67, 131), (32, 257)]
]
LOWEST = float(np.finfo(F32).min)


def attend(b, q, k, v, mask=None, guard=Zeroing.NONE, fill=LOWEST):
    s = Builder()
    score = s.mul(s.input(q.dtype, []), 0.25)
    extras = []
    if mask is not None:
        given = s.input(mask.dtype, [])
        score = s.select(given, score, fill) if mask.dtype == BOOL else s.add(score, given)
        extras = [b.broadcast(mask, [*q.shape[:-1], k.shape[-2]])]
    return b.emit(Attention(s.finish(score), q.dtype, guard), q, k, v, *extras)


MASKS = {
    "none": lambda b: None,
    "by key": lambda b: b.input(F32, [K]),
    "additive": lambda b: b.input(F32, [2, Q, K]),
    "boolean": lambda b: b.input(BOOL, [Q, K]),
    "causal": lambda b: b.apply(fn.LE, b.iota([Q, K], 1), b.iota([Q, K], 0)),
}


@pytest.mark.parametrize("target", RUNNABLE)
@pytest.mark.parametrize("mask", MASKS)
def test_masks_at_ragged_sizes(mask, target):
    b = Builder()
    q, k, v = b.input(F32, [2, Q, 19]), b.input(F32, [2, K, 19]), b.input(F32, [2, K, 35])
    program = program_of(b, b.add(attend(b, q, k, v, MASKS[mask](b)), 1))
    assert kinds_of(assert_runs_right(program, SIZES, target)) == ["attention"]


@pytest.mark.parametrize(("dtype", "tolerance"), [(dtypes.F16, 3e-3), (dtypes.F64, 1e-12)], ids=str)
def test_other_dtypes(dtype, tolerance):
    b = Builder()
    q, k, v = (b.input(dtype, [n, 8]) for n in (Q, K, K))
    assert_runs_right(program_of(b, attend(b, q, k, v)), SIZES, tolerance=tolerance)


def test_shared_heads_are_not_copied():
    b = Builder()
    q = b.input(F32, [6, Q, 16])
    k, v = (
        b.reshape(b.broadcast(b.input(F32, [2, 1, K, 16]), [2, 3, K, 16]), [6, K, 16]) for _ in "kv"
    )
    assert kinds_of(assert_runs_right(program_of(b, attend(b, q, k, v)), SIZES)) == ["attention"]


def test_memory_grows_linearly():
    b = Builder()
    q, k, v = (b.input(F32, [K, 64]) for _ in range(3))
    ((_, launch),) = lowered(program_of(b, attend(b, q, k, v))).launched
    short, long = (substitute(launch.scratch, {K: n}) for n in (512, 5120))
    assert long <= 10 * short < 5120 * 5120


@pytest.mark.parametrize("queries", [1, 40])
@pytest.mark.parametrize(
    ("guard", "fill", "q", "expected"),
    [
        (Zeroing.NONE, -np.inf, 1, np.nan),
        (Zeroing.NONE, LOWEST, 1, 99.5),
        (Zeroing.NAN, -np.inf, 1, 0),
        (Zeroing.MASKED_ROW, -np.inf, 1, 0),
        (Zeroing.NONE, None, np.nan, np.nan),
        (Zeroing.NAN, None, np.nan, 0),
        (Zeroing.MASKED_ROW, None, np.nan, np.nan),
        (Zeroing.NONE, None, -800, 99.5),
    ],
)
def test_rows_without_a_winner(guard, fill, q, expected, queries):
    """With a fill, the last row is masked whole. V counts from 0 to 199."""
    b = Builder()
    inputs = [b.input(F32, [n, 1]) for n in (Q, K, K)]
    result = attend(b, *inputs, b.input(BOOL, [Q, K]), guard, LOWEST if fill is None else fill)
    mask = np.ones((queries, 200), bool)
    mask[:, 3:] = fill is None
    mask[-1] = fill is None
    values = np.arange(200, dtype=F32)[:, None]
    model = Model(lowered(program_of(b, result)).executable)
    actual = model(np.full((queries, 1), q, F32), np.ones_like(values), values, mask)
    np.testing.assert_allclose(actual[-1], expected, 1e-6)
    np.testing.assert_allclose(actual[:-1], expected if fill is None else 1, 1e-6)


@pytest.mark.parametrize("fill", [LOWEST, -np.inf])
def test_keys_that_no_query_sees_are_skipped(fill):
    """Their NaNs would spoil the result if they were multiplied."""
    b = Builder()
    inputs = [b.input(F32, [n, 4]) for n in (Q, K, K)]
    model = Model(
        lowered(program_of(b, attend(b, *inputs, b.input(BOOL, [K]), fill=fill))).executable
    )
    q, k, v = np.random.default_rng(0).random((3, 200, 4), F32)
    expected = model(q, k[:131], v[:131], np.ones(131, bool))
    v[131:] = np.nan
    np.testing.assert_array_equal(model(q, k, v, np.arange(200) < 131), expected)
