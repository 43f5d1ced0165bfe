"""Models that are compiled once for each value of an input."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest

import tilewright as tw
from tests.frontends.onnx.support import parse, weights
from tests.support import assert_close
from tilewright import compiler, specialization

SUM = "(float[n, 3] x, int64[1] axes) => (float[?] y) { y = ReduceSum<keepdims = 0>(x, axes) }"


@pytest.fixture
def compiles(monkeypatch):
    """The programs that have been compiled."""
    programs, real = [], compiler._executable

    def recording(program, *options):
        programs.append(program)
        return real(program, *options)

    monkeypatch.setattr(compiler, "_executable", recording)
    return programs


def test_each_value_is_compiled_once_for_all_threads_and_sizes(compiles):
    model = tw.compile(parse(SUM))
    assert isinstance(model, tw.Model) and "'axes'" in repr(model)
    assert [spec.shape for spec in (*model.inputs, *model.outputs)] == [("n", 3), (1,), ("?",)]

    def call(n):
        x = weights(n, 3)
        assert_close(model(x, [n % 2]), x.sum(n % 2))
        assert_close(model.run({"axes": np.int32([n % 2]), "x": x})["y"], x.sum(n % 2))

    with ThreadPoolExecutor(4) as callers:
        list(callers.map(call, range(1, 17)))
    assert len(compiles) == 2


def test_the_variant_unused_the_longest_is_dropped(compiles, monkeypatch):
    monkeypatch.setattr(specialization, "MOST_VARIANTS", 2)
    model, counts = tw.compile(parse(SUM)), []
    for axis in (0, 1, 0, -1, 0, 1):
        model(weights(2, 3), [axis])
        counts.append(len(compiles))
    assert counts == [1, 2, 2, 3, 3, 4]


def test_further_inputs_are_found_and_the_file_is_not_needed_again(tmp_path):
    source = parse("""(bool c, float[2, 3] x, int64[1] axes) => (y) {
        wide = If(c) <
            then_branch = t () => (p) { k = Constant<value_ints = [0]>()  p = Unsqueeze(x, k) },
            else_branch = e () => (p) { p = Identity(x) }>
        y = Unsqueeze(wide, axes)
    }""")
    onnx.save(source, tmp_path / "m.onnx")
    model = tw.compile(tmp_path / "m.onnx")
    (tmp_path / "m.onnx").unlink()
    shapes = [model(c, weights(2, 3), [i]).shape for c, i in ((True, 2), (False, 2), (False, 1))]
    assert shapes == [(1, 2, 1, 3), (2, 3, 1), (2, 1, 3)]


@pytest.mark.parametrize(
    ("axes", "message"),
    [([5], "axis 5 is out of range"), ([0, 1], "input 'axes'"), ([0.5], "must be int64")],
)
def test_a_bad_value_is_a_bad_call(axes, message):
    with pytest.raises(tw.InputError, match=message):
        tw.compile(parse(SUM))(weights(2, 3), axes)


def test_saving_and_pickling_are_refused_by_the_name_of_the_input(tmp_path):
    model = tw.compile(parse(SUM))
    model(weights(2, 3), [0])
    with pytest.raises(tw.UnsupportedError, match=r"cannot be saved.*input 'axes'"):
        model.save(tmp_path / "m.tw")
    with pytest.raises(tw.UnsupportedError, match=r"cannot be pickled.*input 'axes'"):
        pickle.dumps(model)
    assert not list(tmp_path.iterdir())
