"""Files of every format version keep loading. Add to `saved/`, and never regenerate it."""

import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import tilewright as tw
from tests.support import assert_close
from tilewright.runtime import cpu

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the files hold code for Linux")


def each_file(suffix, version=1):
    pattern = f"version-{version}-{cpu.host_architecture()}-*{suffix}"
    paths = (Path(__file__).parent / "saved").glob(pattern)
    return pytest.mark.parametrize("path", sorted(paths), ids=lambda path: path.stem)


@each_file(".tw")
def test_an_old_file_runs(path):
    assert_works(tw.load(path))


@each_file(".tw")
def test_an_old_file_refuses_a_sessions_options_only_if_they_may_hold_weights(path):
    """In a process of its own, where no other test's `OrtValue` lives."""
    pytest.importorskip("onnxruntime")
    program = f"""if True:
        import numpy, onnxruntime, tilewright
        options = onnxruntime.SessionOptions()
        print(len(tilewright.InferenceSession({str(path)!r}, options).get_outputs()))
        value = onnxruntime.OrtValue.ortvalue_from_numpy(numpy.float32([1]))
        options.add_initializer("w", value)
        tilewright.InferenceSession({str(path)!r}, options)"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert int(done.stdout) == len(tw.load(path).outputs)
    assert "Error: " in done.stderr and "add_initializer in sess_options could" in done.stderr


@each_file(".model.pickle")
def test_an_old_pickled_model_runs(path):
    assert_works(pickle.loads(path.read_bytes()))


@each_file(".session.pickle", version="[13]")
def test_an_old_pickled_session_runs(path):
    session = pickle.loads(path.read_bytes())
    assert session.run(["y"], {"ids": np.array([2, 0])})[0].tolist() == [[11, 12], [3, 4]]
    assert session.get_modelmeta().custom_metadata_map == {"made": f"version {path.name[8]}"}
    assert session.get_providers() == ["CPUExecutionProvider"]
    assert session.get_session_options().intra_op_num_threads == 2
    assert session.get_session_options().get_session_config_entry("key") == "value"


@each_file(".tw", version="[23]-guard")
def test_a_file_whose_code_tests_a_guard(path):
    """It squeezes the positions of what is not zero. It has code for one of them, and for more."""
    model = tw.load(path)
    for x, y in [([0, 5, 6], [1, 2]), ([0, 5, 0], 1), ([4, 5, 0], [0, 1])]:
        assert model(x).tolist() == y
    with pytest.raises(tw.InputError, match="has rank 2"):
        model([[1]])


@each_file(".[tm]*", version="[23]")
def test_a_file_with_state_strings_and_a_variant(path):
    """It sums all that it has seen, times a gain. For x86-64 it has the variant that takes one."""
    model = tw.load(path) if path.suffix == ".tw" else pickle.loads(path.read_bytes())
    stream = model.stream()
    assert stream.run({"x": [[1.0, 2.0]]})["label"].tolist() == ["seen"]
    assert (stream.run({"x": [[4.0]]})["y"], stream.length) == (14, 3)
    if "x86" in path.name:
        assert stream.run({"x": [[1.0]], "gain": np.float32(10)})["y"] == 80


@each_file(".tw", version="*-caches")
def test_a_file_with_a_cache_in_16_bits_and_one_that_a_branch_keeps(path):
    """It gives the largest element of each token of the first call, then the sum of each token."""

    def step(stream, tokens, again=True, **state):
        x = np.float32(tokens)[..., None] * np.ones(16, np.float32)
        return stream.run({"x": x, "again": again, **state})["y"].tolist()

    model = tw.load(path)
    stream = model.stream()
    assert step(stream, [[1, 2], [3, 4]], again=False) == [[1, 2, 16, 32], [3, 4, 48, 64]]
    other = stream.copy()
    stream.select([1, 1, 0])
    stream.truncate(1)
    assert step(stream, [[5], [6], [7]]) == [[3, 4, 48, 80], [3, 4, 48, 96], [1, 2, 16, 112]]
    assert step(other, np.ones((2, 300)))[1] == [3, 4, 48, 64, *[16] * 300]
    assert (stream.length, other.length) == (2, 302)
    assert step(model.stream(), [[0], [0], [1]], **stream.state())[2] == [1, 2, 16, 112, 16]
    feeds = [{"x": np.ones((n, 1, 16), np.float32), "again": True} for n in (3, 2)]
    with pytest.raises(tw.InputError, match="stream 1"):
        model.run_streams([stream, other], [feeds[0]] * 2)
    first, second = model.run_streams([stream, other], feeds)
    assert first["y"][2].tolist() == [1, 2, 16, 112, 16] and second["y"].shape == (2, 305)


@each_file(".tw", version="3-winograd")
def test_a_file_whose_transformed_filters_are_worked_out_on_load(path):
    w = np.sin(np.arange(32 * 32 * 9) ** 2).reshape(32, 32, 3, 3)
    x = np.random.default_rng(0).standard_normal((1, 32, 18, 18), np.float32)
    windows = np.lib.stride_tricks.sliding_window_view(x, (3, 3), axis=(2, 3))
    expected = np.einsum("nchwij,ocij->nohw", windows, w)
    assert_close(tw.load(path)(x), expected.astype(np.float32), 1e-4)


def assert_works(model):
    assert model.metadata == {"made": "version 1"}
    assert model.inputs == (tw.TensorSpec("ids", np.dtype(np.int64), ("n",)),)
    assert model([2, 0]).tolist() == [[11, 12], [3, 4]]
    with pytest.raises(tw.InputError, match="out of range at node 'lookup'"):
        model([3])
