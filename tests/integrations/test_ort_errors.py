"""Whatever catches an error of ONNX Runtime's catches ours."""

import pickle

import numpy as np
import onnxruntime as ort
import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import Fail, InvalidProtobuf, NoSuchFile

import tilewright as tw
from tests.frontends.onnx.support import parse

MODEL = parse("""(float[n] x, float[m] z, int64[1] i) => (float[1] y) {
    s = Add(x, z)  y = Gather(s, i)
}""").SerializeToString()
FEED = {"x": np.float32([1, 2]), "z": np.float32([1, 2]), "i": np.array([0])}


def model(body):
    return parse(f"(float[2] x) => (float[2] y) {{ {body} }}").SerializeToString()


def terminated(session):
    options = ort.RunOptions()
    options.terminate = True
    session.run(None, FEED, options)


def assert_caught_alike(action):
    with pytest.raises(Exception) as theirs:
        action(ort)
    with pytest.raises(theirs.type) as ours:
        action(tw)
    for error in ours.value, pickle.loads(pickle.dumps(ours.value)):
        assert isinstance(error, tw.Error) and str(error) == str(ours.value)
        assert isinstance(error, theirs.type)
        for telling in NoSuchFile, InvalidProtobuf:
            assert isinstance(error, telling) == (theirs.type is telling)
    return ours.value


SOURCES = {
    "no file": "absent.onnx",
    "a folder": ".",
    "no model": None,
    "text": b"hello world",
    "cut short": MODEL[:-9],
    "no graph": b"\x08\x07",
    "an unknown operator": model("y = Nonsense(x)"),
    "a custom operator": model("y = local.Custom(x)"),
    "an unknown name": model("y = Neg(q)"),
    "wrong types": model("i = Shape(x)  y = Add(x, i)"),
}
CALLS = {
    "missing": lambda s: s.run(None, {"x": FEED["x"]}),
    "unknown": lambda s: s.run(None, {**FEED, "q": FEED["x"]}),
    "dtype": lambda s: s.run(None, {**FEED, "i": FEED["x"][:1]}),
    "size": lambda s: s.run(None, {**FEED, "i": np.array([0, 0])}),
    "broadcast": lambda s: s.run(None, {**FEED, "z": np.float32([1, 2, 3])}),
    "index": lambda s: s.run(None, {**FEED, "i": np.array([2])}),
    "output": lambda s: s.run(["q"], FEED),
    "one name": lambda s: s.run("y", FEED),
    "terminate": terminated,
    "binding": lambda s: s.io_binding().bind_cpu_input("q", FEED["x"]),
    "nothing bound": lambda s: s.run_with_iobinding(s.io_binding()),
}


@pytest.mark.parametrize("name", SOURCES)
def test_loading(name, tmp_path):
    sources = [SOURCES[name]]
    if isinstance(SOURCES[name], bytes):
        sources.append(tmp_path / "m.onnx")
        sources[1].write_bytes(SOURCES[name])
    for source in sources:
        assert_caught_alike(lambda home, source=source: home.InferenceSession(source))


@pytest.mark.parametrize("name", CALLS)
def test_running(name):
    error = assert_caught_alike(lambda home: CALLS[name](home.InferenceSession(MODEL)))
    assert isinstance(error, tw.InputError) == (name != "terminate")
    assert isinstance(error, Fail) == (name in ("broadcast", "index", "terminate"))
