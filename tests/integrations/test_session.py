"""Each answer is compared with ONNX Runtime's."""

import json
import pickle
import queue
import subprocess
import sys
from dataclasses import fields
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
import onnxruntime
import pytest

import tilewright as tw
from tests.support import assert_close
from tilewright.integrations.session import ModelMetadata

TEXT = """
<ir_version: 7, opset_import: ["": 13]>
mix (float[batch, 3] x, int64[?] ids, float[3] w) => (float[batch, 3] y, bool[?] chosen)
    <float[3] w = {1.0, 2.0, 3.0}, int64 one = {1}>
{
    y = Mul(x, w)
    chosen = Greater(ids, one)
}
"""
FEED = {"x": np.arange(6, dtype=np.float32).reshape(2, 3), "ids": np.arange(4)}


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    model = onnx.parser.parse_model(TEXT)
    onnx.helper.set_model_props(model, {"sample_rate": "22050", "voice": "ünï"})
    model.producer_name, model.doc_string, model.model_version = "a test", "It mixes.", 3
    path = tmp_path_factory.mktemp("session") / "m.onnx"
    onnx.save(model, path)
    tw.compile(path).save(path.with_suffix(".tw"))
    return path


def described(session):
    return (
        [(x.name, x.type, x.shape) for x in session.get_inputs()],
        [(x.name, x.type, x.shape) for x in session.get_outputs()],
        [getattr(session.get_modelmeta(), x.name) for x in fields(ModelMetadata)],
        session.get_providers(),
        session.get_provider_options(),
    )


@pytest.mark.parametrize(
    "source", [str, lambda x: x, lambda x: x.read_bytes(), lambda x: x.with_suffix(".tw")]
)
def test_every_source_answers_as_onnx_runtime_does(path, source):
    theirs = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    ours = tw.InferenceSession(source(path), providers=["CPUExecutionProvider"])
    assert described(ours) == described(theirs)
    for names in (None, [], ["chosen"], ["chosen", "y"], ("y",), {"y": 0}.keys()):
        results = ours.run(names, FEED)
        assert isinstance(results, list)
        for actual, expected in zip(results, theirs.run(names, FEED), strict=True):
            assert actual.dtype == expected.dtype
            assert_close(actual, expected)


@pytest.mark.parametrize(
    "element", ["double", "float16", "bfloat16", "uint8", "int32", "float8e4m3fn", "float8e5m2"]
)
def test_types_have_onnx_runtimes_names(element):
    text = f"g ({element}[2] x) => ({element}[2] y) {{ y = Identity(x) }}"
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 21]> {text}')
    ours, theirs = (x.InferenceSession(model.SerializeToString()) for x in (tw, onnxruntime))
    assert described(ours)[:2] == described(theirs)[:2]


@pytest.mark.parametrize("home", [tw, onnxruntime])
@pytest.mark.parametrize(("asked", "threads"), [(0, None), (1, 1), (3, 3)])
def test_the_thread_count_is_honoured(path, home, asked, threads):
    options = home.SessionOptions()
    options.intra_op_num_threads, options.inter_op_num_threads = asked, 7
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    assert options.get_session_config_entry("session.intra_op.allow_spinning") == "0"
    for source in (path, path.with_suffix(".tw")):
        session = tw.InferenceSession(source, options)
        assert session._opened.model._chosen_threads == threads
        assert session.get_session_options() is options


def test_our_options_have_only_onnx_runtimes_fields():
    ours, theirs = tw.SessionOptions(), onnxruntime.SessionOptions()
    assert {name for name in dir(ours) if not name.startswith("_")} <= set(dir(theirs))
    with pytest.raises(AttributeError):
        ours.intra_op_threads = 2


def test_other_providers_and_run_options_are_accepted(path):
    providers = [("CUDAExecutionProvider", {"device_id": 0}), "CPUExecutionProvider"]
    session = tw.InferenceSession(path, providers=providers, disabled_optimizers=["x"])
    assert session.get_providers() == ["CPUExecutionProvider"]
    options = onnxruntime.RunOptions()
    (y,) = session.run(output_names=["y"], input_feed=FEED, run_options=options)
    assert_close(y, FEED["x"] * np.float32([1, 2, 3]))
    options.terminate = True
    with pytest.raises(tw.Error, match="terminate"):
        session.run(None, FEED, options)


def test_no_keyword_is_dropped_in_silence(path):
    with pytest.raises(tw.Error, match="'precison': did you mean 'precision'"):
        tw.InferenceSession(path, precison=8)
    with pytest.warns(UserWarning, match="'threads', so it has no effect"):
        tw.InferenceSession(path, threads=2)


def test_outputs_have_their_declared_shapes():
    text = """g (float[past, 3] p, float[new, 3] x, int64[2] shape)
            => (float[total, 3] y, float[?, 6] z, float[?, wide] n, float[?, 3] m) {
        y = Concat<axis = 0>(p, x)  z = Reshape(x, shape)  n = Neg(x)  m = Concat<axis = 0>(x, p)
    }"""
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 21]> {text}')
    ours, theirs = (x.InferenceSession(model.SerializeToString()) for x in (tw, onnxruntime))
    assert described(ours) == described(theirs)


def test_lists_are_converted_as_onnx_runtime_does(path):
    feed = {"x": [["1.5", None, True]], "ids": ["2", True, 3.0]}
    ours, theirs = (x.InferenceSession(path).run(None, feed) for x in (tw, onnxruntime))
    np.testing.assert_equal(ours, theirs)
    with pytest.raises(tw.InputError, match="'x' must be float32"):
        tw.InferenceSession(path).run(None, {**feed, "x": [["one", 2, 3]]})


def test_bad_calls_name_their_cause(path):
    session = tw.InferenceSession(path)
    for names, feed, cause in [
        (["z"], FEED, r"\['z'\] are not all among the model's \['y', 'chosen'\]"),
        ("y", FEED, "must be a list"),
        (None, {"x": FEED["x"]}, "'ids' is missing"),
        (None, {**FEED, "v": np.ones(3, np.float32)}, "no input 'v'"),
    ]:
        with pytest.raises(tw.InputError, match=cause):
            session.run(names, feed)
    with pytest.raises(tw.Error, match="sess_options"):
        tw.InferenceSession(path, ["CPUExecutionProvider"])
    with pytest.raises(tw.Error, match="a path, bytes"):
        tw.InferenceSession(None)


@pytest.mark.parametrize("source", [lambda x: x, lambda x: x.read_bytes()])
def test_libraries_find_the_private_attributes(path, source):
    def private(home):
        session = home.InferenceSession(source(path), providers=["CPUExecutionProvider"])
        session.disable_fallback()
        session.set_providers(["CPUExecutionProvider"], [{}])
        names = ["_model_path", "_model_bytes", "_providers", "_provider_options"]
        assert session._sess_options.intra_op_num_threads == 0
        return [getattr(session, name) for name in names], session.end_profiling()

    assert private(tw) == private(onnxruntime)


@pytest.mark.parametrize("home", [tw, onnxruntime])
def test_profiling_writes_an_event_for_each_run(path, tmp_path, home):
    options = home.SessionOptions()
    options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "warm")
    session = home.InferenceSession(path, options)
    for _ in range(3):
        session.run(None, FEED)
    assert session.get_profiling_start_time_ns() > 0
    written = Path(session.end_profiling())
    assert list(tmp_path.glob("warm_*.json")) == [written]
    assert [event["name"] for event in json.loads(written.read_text())].count("model_run") == 3


def test_an_asynchronous_run_reports_its_results_or_its_error(path):
    session, calls = tw.InferenceSession(path), queue.Queue()
    session.run_async(["y"], FEED, lambda *call: calls.put(call), "mine")
    (y,), mine, error = calls.get(timeout=100)
    assert (y.tolist(), mine, error) == ([[0, 2, 6], [3, 8, 15]], "mine", "")
    session.run_async(None, {}, lambda *call: calls.put(call), None)
    results, _, error = calls.get(timeout=100)
    assert not results
    assert "'x' is missing" in error


def test_a_session_pickles(path):
    session = tw.InferenceSession(path)
    copy = pickle.loads(pickle.dumps(session))
    assert described(copy) == described(session)
    assert_close(copy.run(["y"], FEED)[0], session.run(["y"], FEED)[0])


def test_opening_a_saved_model_imports_no_compiler(path):
    script = (
        "import sys, tilewright as tw;"
        "session = tw.InferenceSession(sys.argv[1], tw.SessionOptions());"
        "session.run(None, {'x': [[1,2,3]], 'ids': [1]});"
        "print(*sys.modules)"
    )
    command = [sys.executable, "-c", script, path.with_suffix(".tw")]
    modules = set(subprocess.check_output(command, text=True).split())
    assert "tilewright.runtime.model" in modules
    assert not modules & {"onnx", "tilewright.compiler", "tilewright.ir", "tilewright.frontends"}
