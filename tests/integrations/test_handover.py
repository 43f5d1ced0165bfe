"""A session gives ONNX Runtime's answers for a valid model that it cannot compile, and no other."""

import pickle
import queue
import shutil
import subprocess
import sys
import threading
import warnings
from pathlib import Path
from unittest import mock

import ml_dtypes
import numpy as np
import onnx
import onnxruntime as ort
import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument

import tilewright as tw
from tests.frontends.onnx.support import parse
from tests.integrations.test_session import described
from tilewright.integrations import handover

X = {"x": np.float32([1, 2])}
TEXT = """(float[n] x) => (float[n] y, string[n] words) {
    y = Add(x, w)  words = Cast<to = 8>(y)
}"""
LATE = """(float[n] x, int64 k) => (float[?] y) <int64[1] flat = {-1}> {
    s = Loop(k, "", x) <body = b (int64 i, bool go, old) => (on, new) <int64 two = {2}> {
        on = Identity(go)  third = Equal(i, two)
        new = If(third) <then_branch = t () => (p) { p = Flatten(old) },
                         else_branch = e () => (q) { r = Reshape(old, flat)  q = Neg(r) }>
    }>
    t = Reshape(s, flat)  y = Add(t, w)
}"""
"""Only a call with a third trip shows that a rank changes within the run."""


def model_of(text):
    model = parse(text)
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.float32([10]), "w"))
    return model


@pytest.fixture
def path(tmp_path):
    split = {"save_as_external_data": True, "location": "w.bin", "size_threshold": 0}
    (tmp_path / "model").mkdir()
    onnx.save(model_of(TEXT), tmp_path / "model" / "m.onnx", **split)
    return tmp_path / "model" / "m.onnx"


def handed_over(*arguments, cause="string tensors", **keywords):
    with pytest.warns(tw.FallbackWarning, match=cause) as caught:
        session = tw.InferenceSession(*arguments, **keywords)
    assert [x.filename for x in caught] == [__file__]
    return session


def listed(results):
    return [np.asarray(x).tolist() for x in results]


@pytest.mark.parametrize("home", [tw, ort])
def test_every_kind_of_call_has_its_answers(path, home):
    options, expected = home.SessionOptions(), [[11, 12], ["11", "12"]]
    options.intra_op_num_threads = 1
    session = handed_over(path, options, ["CPUExecutionProvider"], precision=8)
    assert described(session) == described(ort.InferenceSession(path))
    assert session._sess.session_options.intra_op_num_threads == 1
    session.set_providers(["CPUExecutionProvider"])
    assert listed(session.run(None, X, ort.RunOptions())) == expected
    assert listed(session.run(("words",), X)) == expected[1:]
    value = ort.OrtValue.ortvalue_from_numpy(X["x"])
    assert listed(session.run_with_ort_values(["y"], {"x": value})) == expected[:1]
    for binding in session.io_binding(), ort.IOBinding(session):
        binding.bind_ortvalue_input("x", value)
        binding.bind_output("y")
        session.run_with_iobinding(binding)
        assert listed(binding.copy_outputs_to_cpu()) == expected[:1]
    calls = queue.Queue()
    session.run_async(None, X, lambda results, *_: calls.put(results), None)
    assert listed(calls.get(timeout=100)) == expected
    for feed, kind in ({}, ValueError), ({"x": np.int8([1])}, InvalidArgument), ([], TypeError):
        with pytest.raises(kind) as caught:
            session.run(None, feed)
        assert isinstance(caught.value, tw.InputError)


def test_types_that_numpy_lacks_pass_both_ways():
    source = parse("""(bfloat16[2] x) => (bfloat16[2] y) {
        wide = Cast<to = 1>(x)  words = Cast<to = 8>(wide)  back = Cast<to = 1>(words)
        y = Cast<to = 16>(back)
    }""")
    x = np.array([1.5, -3], ml_dtypes.bfloat16)
    (y,) = handed_over(source.SerializeToString()).run(None, {"x": x})
    assert y.dtype == x.dtype and y.tolist() == [1.5, -3]


def test_one_profile_is_written(path, tmp_path):
    options = ort.SessionOptions()
    options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "p")
    session = handed_over(path, options)
    session.run(None, X)
    assert [Path(session.end_profiling())] == list(tmp_path.glob("p*"))


def test_it_pickles_with_our_options(path, tmp_path):
    onnx.save(model_of(TEXT), whole := tmp_path / "whole.onnx")
    pickles = [pickle.dumps(handed_over(x)) for x in (path, whole, whole.read_bytes())]
    whole.unlink()
    for data in pickles:
        assert pickle.loads(data).run(["y"], X)[0].tolist() == [11, 12]
    with pytest.raises(tw.Error, match="do not pickle"):
        pickle.dumps(handed_over(path, ort.SessionOptions()))
    session = handed_over(path)
    (path.parent / "w.bin").write_bytes(bytes(8))
    with pytest.raises(tw.Error, match="has changed"):
        pickle.dumps(session)


FUNCTION = onnx.parser.parse_function(
    '<domain: "local", opset_import: ["": 18]> F (x) => (y) { y = Neg(x) }'
)


@pytest.mark.parametrize(
    "keywords",
    [
        {"fallback": False},
        {"outputs": ["words"]},
        {"operators": [FUNCTION]},
        {"skip_padding": True},
    ],
)
def test_some_options_keep_the_refusal(path, keywords):
    with pytest.raises(tw.UnsupportedError, match="string tensors"):
        tw.InferenceSession(path, **keywords)


def test_without_onnx_runtime_it_is_refused(path):
    absent = mock.patch.object(handover, "their_session_class", side_effect=ImportError)
    with absent, pytest.raises(tw.UnsupportedError, match="string tensors"):
        tw.InferenceSession(path)


def link_out(path):
    (path.parent / "w.bin").rename(outside := path.parent.parent / "outside")
    (path.parent / "w.bin").symlink_to(outside)


def edited(change):
    def spoil(path):
        change(model := onnx.load(path, load_external_data=False))
        path.write_bytes(model.SerializeToString())

    return spoil


def list_an_outside_tensor(model):
    tensor = onnx.TensorProto(name="t", data_type=1, dims=[1], data_location="EXTERNAL")
    tensor.external_data.add(key="location", value="../outside")
    model.graph.node[1].attribute.append(onnx.helper.make_attribute("held", [tensor]))


FAULTS = {
    "a link out": link_out,
    "climbs out": edited(list_an_outside_tensor),
    "is cut short": lambda path: (path.parent / "w.bin").write_bytes(b"1"),
    "is missing": lambda path: (path.parent / "w.bin").unlink(),
    "cut short or damaged": lambda path: path.write_bytes(path.read_bytes()[:-9]),
    "bytes of data": edited(
        lambda x: x.graph.initializer.add(name="v", data_type=1, raw_data=b"1")
    ),
    "NCHWc": edited(lambda x: x.graph.node.add(op_type="Conv", domain="com.microsoft.nchwc")),
}


@pytest.mark.parametrize("cause", FAULTS)
def test_what_is_unsafe_never_reaches_onnx_runtime(path, cause):
    """Each model also has a node that cannot be compiled."""
    FAULTS[cause](path)
    with mock.patch.object(handover, "HandedOver") as opened, pytest.raises(tw.Error, match=cause):
        tw.InferenceSession(path)
    assert not opened.called


def test_bytes_may_not_read_the_working_folder(path, monkeypatch):
    monkeypatch.chdir(path.parent)
    with pytest.raises(tw.Error, match="only if the model is given by its path"):
        tw.InferenceSession(path.read_bytes())


def test_a_plain_error_is_handed_over_only_if_the_model_passes_the_checker():
    valid = parse("(float[2] x) => (float[2] y) { y = Neg(x) }").SerializeToString()
    invalid = parse("(float[2] x) => (float[3] y) { y = Neg(x) }").SerializeToString()
    for error in tw.Error("a gap"), AssertionError("a gap"):
        with mock.patch("tilewright.compiler.compile_source", side_effect=error):
            assert handed_over(valid, cause="a gap").run(None, X)[0].tolist() == [-1, -2]
            with pytest.raises(type(error), match="a gap"):
                tw.InferenceSession(invalid)


def test_onnx_runtimes_own_format_is_handed_over(tmp_path):
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = str(tmp_path / "m.ort")
    ort.InferenceSession(model_of(TEXT).SerializeToString(), options)
    session = handed_over(tmp_path / "m.ort", cause="own format")
    assert session.run(["y"], X)[0].tolist() == [11, 12]


@pytest.mark.parametrize("home", [tw, ort])
def test_a_later_call_hands_over_once_whatever_happened_to_the_options(home):
    options, results = home.SessionOptions(), []
    session = tw.InferenceSession(model_of(LATE).SerializeToString(), options)
    binding = session.io_binding()
    if home is ort:
        options.add_initializer("w", _other := ort.OrtValue.ortvalue_from_numpy(np.float32([0])))
    assert session.run(None, {**X, "k": np.array(1)})[0].tolist() == [9, 8]
    feed = {**X, "k": np.array(4)}
    threads = [
        threading.Thread(target=lambda: results.extend(session.run(None, feed))) for _ in range(3)
    ]
    with pytest.warns(tw.FallbackWarning, match="rank must be fixed") as caught:
        for action in threading.Thread.start, threading.Thread.join:
            for thread in threads:
                action(thread)
    assert len(caught) == 1 and listed(results) == [[9, 8]] * 3
    for name, value in feed.items():
        binding.bind_cpu_input(name, value)
    binding.bind_output("y")
    session.run_with_iobinding(binding)
    assert listed(binding.copy_outputs_to_cpu()) == [[9, 8]]


def test_a_later_call_is_refused_without_fallback_or_the_same_file(tmp_path):
    model, feed = model_of(LATE), {**X, "k": np.array(4)}
    model.graph.input[0].type.tensor_type.ClearField("shape")  # Now a session keeps a copy of it.
    onnx.save(model, path := tmp_path / "m.onnx")
    strict, lenient = (tw.InferenceSession(path, fallback=x) for x in (False, True))
    with pytest.raises(tw.UnsupportedError, match="rank must be fixed"):
        strict.run(None, feed)
    onnx.save(model_of(TEXT), path)
    with pytest.raises(tw.Error, match="has changed"):
        lenient.run(None, feed)
    assert lenient.run(None, {**X, "k": np.array(1)})[0].tolist() == [9, 8]


def test_a_method_that_only_onnx_runtime_has_hands_over_when_it_is_called():
    source = parse("(float[2] x) => (float[2] y) { y = Neg(x) }").SerializeToString()
    assert not hasattr(tw.InferenceSession(source, fallback=False), "get_input_memory_infos")
    session = tw.InferenceSession(source)
    assert hasattr(session, "get_input_memory_infos") and not hasattr(session, "get_nothing")
    binding = session.io_binding()
    binding.bind_cpu_input("x", X["x"])
    binding.bind_ortvalue_output("y", session.create_ortvalue_from_shape_and_type([2], 1, "cpu"))
    session.run_with_iobinding(binding)
    assert listed(binding.get_outputs_as_ortvaluevector()) == [[-1, -2]]
    assert not session._handed_over
    with pytest.warns(tw.FallbackWarning, match="get_input_memory_infos") as caught:
        assert [x.name for x in session.get_input_memory_infos()] == ["Cpu"]
    assert [x.filename for x in caught] == [__file__]
    assert listed(session.run(None, X)) == [[-1, -2]]


@pytest.mark.slow
def test_a_pipeline_that_reads_text():
    from skl2onnx import to_onnx
    from skl2onnx.common.data_types import StringTensorType
    from sklearn.feature_extraction.text import TfidfVectorizer
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline

    texts = np.array(["a fine film", "fine acting", "a dull plot", "dull and long"], object)
    pipeline = make_pipeline(TfidfVectorizer(), LogisticRegression()).fit(texts, [1, 1, 0, 0])
    with warnings.catch_warnings(action="ignore"):
        source = to_onnx(
            pipeline,
            initial_types=[("text", StringTensorType([None, 1]))],
            options={TfidfVectorizer: {"locale": "C"}},
        )
    session = handed_over(source.SerializeToString(), cause="TfIdfVectorizer")
    labels, chances = session.run(None, {"text": texts[:, None]})
    assert labels.tolist() == [1, 1, 0, 0]
    expected = pipeline.predict_proba(texts)
    np.testing.assert_allclose([[x[0], x[1]] for x in chances], expected, atol=1e-5)


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("cc") or sys.platform != "linux", reason="needs cc on Linux")
@pytest.mark.parametrize("home", [tw, ort])
def test_an_operator_from_a_custom_library(tmp_path, home):
    library, code = tmp_path / "custom.so", Path(__file__).with_name("custom_operator.c")
    subprocess.run(["cc", "-shared", "-fPIC", "-o", library, code], check=True)
    source = parse("(float[2] x) => (float[2] y) { t = local.Triple(x)  y = Neg(t) }")
    with pytest.raises(tw.UnsupportedError, match=r"local\.Triple"):
        tw.InferenceSession(source.SerializeToString())
    options = home.SessionOptions()
    options.register_custom_ops_library(str(library))
    session = handed_over(source.SerializeToString(), options, cause=r"local\.Triple")
    assert session.run(None, X)[0].tolist() == [-3, -6]
