"""Winograd's method changes no answer: each output depends on its own window alone."""

import pickle
from dataclasses import replace
from functools import cache

import numpy as np
import pytest

import tilewright as tw
from tests.kernels.test_convolution import (
    CASES,
    TARGETS,
    Case,
    convolution,
    direct,
    dynamic,
    operands,
)
from tests.native import kernels_of, lowered
from tilewright.ir.dtypes import F32
from tilewright.plans.winograd import Winograd
from tilewright.runtime.model import Model
from tilewright.targets import find_target

TILED = {name: case for name, case in CASES.items() if name.startswith("winograd")}
TILED["a ragged panel"] = Case((1, 14, 13, 200), (3, 3, 200, 290), (1, 1))
TILED["few channels"] = Case((1, 18, 18, 32), (3, 3, 32, 32))


def compiled(case, w, target="host"):
    stages = lowered(convolution(case, w, case.image), target)
    (kernel,) = kernels_of(stages)
    return Model(stages.executable), kernel.description.anchor


@cache
def trained(name, target):
    model, anchor = compiled(TILED[name], operands(TILED[name])[1], target)
    return model, anchor


def assert_each_is_within_rounding(case, model, x, w):
    """Of its own window's size, with NaN and infinity just where a direct sum has them."""
    with np.errstate(all="ignore"):
        expected, actual = direct(case.op(), x, w), model(x)
        terms = direct(case.op(), np.abs(x), np.full(w.shape, np.abs(w).mean()))
    finite = np.isfinite(expected)
    np.testing.assert_array_equal(actual[~finite], expected[~finite])
    # A direct sum in f32 reaches half of this, when a huge term comes early among a thousand.
    assert (np.abs(actual[finite] - expected[finite]) <= 3e-5 * terms[finite]).all()


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("name", TILED)
def test_a_wild_pixel_moves_nothing_outside_its_windows(name, target):
    case, rng = TILED[name], np.random.default_rng(1)
    (ordinary, w), model = operands(case), trained(name, target)[0]
    for wild in (3e2, 3e3, 1e6, -1e20, np.inf, np.nan):
        x = ordinary.copy()
        x.flat[rng.integers(0, x.size, 3)] = wild
        x[(-1,) * x.ndim] = x[(0,) * x.ndim] = wild
        assert_each_is_within_rounding(case, model, x, w)


@pytest.mark.parametrize("name", ["winograd", "winograd, long", "a ragged panel"])
def test_a_window_of_zeros_gives_zero(name):
    case, (x, w) = TILED[name], operands(TILED[name])
    x[:, x.shape[1] // 2 :] = 0
    assert_each_is_within_rounding(case, trained(name, "host")[0], x, w)


def test_inputs_that_would_overflow_only_in_the_transform():
    case, (x, w) = TILED["few channels"], operands(TILED["few channels"])
    model, anchor = compiled(case, w * 1e-5)
    assert isinstance(anchor.op, Winograd)
    assert_each_is_within_rounding(case, model, np.sign(x) * np.float32(3e38), w * 1e-5)


@pytest.mark.parametrize("mapped", [False, True])
def test_a_file_holds_the_filters_once_and_gives_the_same_bits(tmp_path, mapped):
    (x, w), model = operands(TILED["a ragged panel"]), trained("a ragged panel", "host")[0]
    model.save(tmp_path / "m.tw")
    assert (tmp_path / "m.tw").stat().st_size < 1.2 * w.nbytes
    loaded = tw.load(tmp_path / "m.tw", mapped=mapped)
    np.testing.assert_array_equal(loaded(x), model(x))
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(loaded))(x), model(x))


@pytest.mark.skipif(len(TARGETS) == 1, reason="it needs the vectors of x86")
def test_one_output_channel():
    """That pays only with vectors of 16, which LLVM splits in two where it must."""
    wide = replace(
        find_target("x86-64-avx512"), features=find_target("x86-64-avx2").features, fence=""
    )
    case = Case((1, 400, 32), (7, 32, 1), (3,))
    (x, w), rng = operands(case), np.random.default_rng(1)
    model, anchor = compiled(case, w, wide)
    assert isinstance(anchor.op, Winograd)
    x.flat[rng.integers(0, x.size, 20)] = 1e4
    assert_each_is_within_rounding(case, model, x, w)


def designed_filters():
    rng, shape = np.random.default_rng(2), (3, 3, 32, 32)
    noise, own = rng.standard_normal(shape), np.eye(32)
    one_count = noise.copy()
    one_count[..., 7] = 1
    masked = noise.copy()
    masked[2] = 0
    sobel = np.outer([1, 2, 1], [1, 0, -1])[..., None, None]
    return {
        "ones on the diagonal": np.ones(shape) * own,
        "zeros and ones": rng.integers(0, 2, shape),
        "integers": rng.integers(-100, 100, shape),
        "an average": np.full(shape, 1 / 288),
        "one sign": np.abs(noise),
        "a derivative": sobel * np.full(shape, 0.1),
        "a channel each": noise * own,
        "a causal mask": masked,
        "one count among trained ones": one_count,
    }


@pytest.mark.parametrize("name", designed_filters())
def test_designed_filters_are_summed_directly(name):
    case, w = TILED["few channels"], designed_filters()[name].astype(F32)
    model, anchor = compiled(case, w)
    assert not isinstance(anchor.op, Winograd)
    x = np.random.default_rng(3).integers(0, 2, case.image).astype(F32)
    is_whole = (w == np.rint(w)).all((0, 1, 2))
    np.testing.assert_array_equal(model(x)[..., is_whole], direct(case.op(), x, w)[..., is_whole])


@pytest.mark.parametrize(
    "change",
    [
        lambda w: w.astype(np.float16),
        lambda w: np.rint(w * 40) * 0.013,
        lambda w: w * (np.abs(w) > 0.6),
        lambda w: w * (np.arange(32) % 5 > 0),
    ],
    ids=["halves", "bytes", "pruned", "dead channels"],
)
def test_trained_filters_keep_the_method(change):
    case, w = TILED["few channels"], np.random.default_rng(4).standard_normal((3, 3, 32, 32))
    assert isinstance(compiled(case, change(w).astype(F32))[1].op, Winograd)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(("inputs", "outputs"), [(128, 150), (32, 150), (64, 80), (128, 48)])
def test_no_cut_changes_which_outputs_are_summed_directly(inputs, outputs, target):
    """From one tile, whose panels many threads share, to an image that is judged by wide tiles."""
    case, rng = Case((1, 16, 16, inputs), (3, 3, inputs, outputs), (1, 1)), np.random.default_rng(1)
    w = operands(case)[1]
    stages = lowered(convolution(case, w, dynamic(case.image)), target)
    assert isinstance(kernels_of(stages)[0].description.anchor.op, Winograd)
    one, *others = (Model(stages.executable, threads) for threads in (1, 2, 7, 64))
    for side in (3, 14, 46):
        x = rng.standard_normal((1, side, side, inputs), F32)
        x[0, rng.integers(0, side, side), rng.integers(0, side, side)] *= (
            25  # Just enough to spoil.
        )
        assert_each_is_within_rounding(case, one, x, w)
        for model in others:
            np.testing.assert_array_equal(model(x), one(x))
