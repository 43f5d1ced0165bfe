"""`tw.tune`, and the effect of each product on the outputs."""

import json
import re

import numpy as np
import onnx
import pytest

import tilewright as tw
from tests.frontends.onnx.support import parse
from tilewright.frontends import read
from tilewright.options import Options
from tilewright.passes.context import Context
from tilewright.reports import accuracy, tuning
from tilewright.reports.probe import Probe

GAINS = {"quiet": 0.01, "loud": 1, "faint": 0.001, "soft": 0.1}


@pytest.fixture(scope="module")
def model():
    """A sum of products. Each is as exact as the others, but they count differently."""
    terms = [f"{x} = MatMul(x, w_{x})  {x}_part = Mul({x}, gain_{x})" for x in GAINS]
    total = f"y = Sum({', '.join(f'{x}_part' for x in GAINS)})"
    model, rng = parse(f"(float[n, 64] x) => (y) {{ {' '.join(terms)} {total} }}"), np.random
    for seed, (name, gain) in enumerate(GAINS.items()):
        arrays = {f"w_{name}": rng.default_rng(seed).normal(size=(64, 64)), f"gain_{name}": gain}
        for key, x in arrays.items():
            model.graph.initializer.append(onnx.numpy_helper.from_array(np.float32(x), key))
    return model


def feeds(count, seed=9):
    return [{"x": x} for x in np.random.default_rng(seed).random((count, 64, 64), np.float32)]


def error_of(model, precision, feed):
    """Against NumPy in f64."""
    arrays = {x.name: onnx.numpy_helper.to_array(x).astype(float) for x in model.graph.initializer}
    exact = sum(feed["x"] @ arrays[f"w_{x}"] * arrays[f"gain_{x}"] for x in GAINS)
    found = tw.compile(model, precision=precision).run(feed)["y"]
    return np.linalg.norm(found - exact) / np.linalg.norm(exact)


@pytest.fixture(scope="module")
def probe(model):
    return Probe(read(model), Context.of(Options(precision=8)), feeds(1)[0])


def test_a_product_is_blamed_for_what_it_does_to_the_outputs(model, probe):
    found = {site.names[0]: error for site, error in accuracy.effects(probe)}
    assert sorted(found, key=found.get) == sorted(GAINS, key=GAINS.get)
    assert found["soft"] == pytest.approx(error_of(model, {"soft": 8}, feeds(1)[0]), rel=0.01)


def test_neighbours_share_a_run_and_the_blame_where_runs_are_dear(probe, monkeypatch):
    alone = [error for _, error in accuracy.effects(probe)]
    monkeypatch.setattr(accuracy, "MOST_MULTIPLICATIONS", 1)
    monkeypatch.setattr(accuracy, "FEWEST_RUNS", 2)
    shared = [error for _, error in accuracy.effects(probe)]
    assert shared[0] == shared[1] != shared[2] == shared[3]
    assert np.linalg.norm(shared) == pytest.approx(np.linalg.norm(alone), rel=0.05)


def test_it_narrows_all_that_the_budget_allows(model):
    budget = error_of(model, 8, feeds(1)[0]) / 3
    precision = tw.tune(model, feeds(3), error=budget)
    assert all(error_of(model, precision, feed) <= budget for feed in feeds(5, seed=1))
    if tuning.Context.of(Options()).target.architecture == "x86-64":  # Plain NEON gains nothing.
        assert precision == {"*": 16, "faint": 8, "quiet": 8, "soft": 8}


def test_a_loose_budget_gives_one_precision(model):
    assert tw.tune(model, feeds(1), error=0.05, threads=1, outputs=["y"]) == {"*": 8}


def test_a_budget_that_cannot_be_met_gives_the_best_found(model):
    with pytest.raises(tw.Error, match="only full precision") as caught:
        tw.tune(model, feeds(1), error=1e-12)
    best, error = re.search(r"precision=(\{.*\}), which needs (\S+)", str(caught.value)).groups()
    best = json.loads(best.replace("'", '"'))
    assert 1 <= float(error) / error_of(model, best, feeds(1)[0]) < 1.3


def test_there_is_a_margin_which_grows_as_samples_disagree():
    assert 0.011 < tuning.Trial({}, [0.01, 0.01, 0.01]).error < 0.012
    assert tuning.Trial({}, [0.002, 0.011, 0.005]).error > 0.013
    assert tuning.Trial({}, [0.01] * 3, tuning._tail([0.03, 0.06, 0.03])).error > 0.015


def test_a_model_that_has_no_code_until_it_is_called(model):
    shaped = onnx.ModelProto.FromString(model.SerializeToString())
    shaped.graph.input[0].type.tensor_type.ClearField("shape")
    assert tw.tune(shaped, feeds(1), error=0.05) == {"*": 8}


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"samples": []}, "samples must be"),
        ({"samples": feeds(1)[0]}, "samples must be"),
        ({"samples": [*feeds(1), {"z": 1}]}, "sample 1: "),
        ({"error": 0}, "error must be"),
        ({"error": float("nan")}, "error must be"),
        ({"precision": 8}, "no option 'precision'"),
    ],
)
def test_bad_arguments_are_named(model, arguments, cause):
    with pytest.raises(tw.Error, match=cause):
        tw.tune(model, **{"samples": feeds(1), **arguments})


def test_a_stray_nan_is_never_within_a_budget():
    exact = {"a": np.ones(2), "b": [{"k": 1.0}], "c": np.array(["text"], object)}
    assert accuracy.worst_error({**exact, "b": [{"k": 1.5}]}, exact) == 0.5
    assert accuracy.worst_error({**exact, "b": [{"k": np.nan}]}, exact) == np.inf
