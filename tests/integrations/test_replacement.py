"""`replace_onnxruntime` changes a process for good, so the test runs this file as a program."""

import pickle
import subprocess
import sys
import warnings
from pathlib import Path
from unittest import mock

import numpy as np
import onnx.parser
import onnxruntime
import pytest
from onnxruntime import InferenceSession, IOBinding
from onnxruntime import OrtValue as Value

import tilewright as tw
from tilewright.runtime.cpu import host_architecture

MODEL = onnx.parser.parse_model("""
<ir_version: 7, opset_import: ["": 13]> g (float[2] x) => (float[2] y) { y = Add(x, x) }
""").SerializeToString()
WEIGHTED = onnx.parser.parse_model("""
<ir_version: 7, opset_import: ["": 13]>
g (float[2] x) => (float[2] y) <float[2] w = {0, 0}> { y = Add(x, w) }
""").SerializeToString()
UNSUPPORTED = onnx.parser.parse_model("""
<ir_version: 7, opset_import: ["": 13]> g (float[2] x) => (string[2] y) { y = Cast<to = 8>(x) }
""").SerializeToString()
X = np.float32([1, 2])


class Subclass(InferenceSession):
    def __init__(self):
        super().__init__(MODEL, providers=["CPUExecutionProvider"])

    def doubled(self):
        return super().run(None, {"x": X})[0]


def main(folder):
    warnings.simplefilter("error", tw.FallbackWarning)
    earlier, earlier_subclass = InferenceSession(MODEL), Subclass()
    with pytest.raises(tw.Error, match="precision"):
        tw.replace_onnxruntime(precision=7)
    assert not issubclass(onnxruntime.InferenceSession, tw.InferenceSession)
    tw.replace_onnxruntime()

    for session in onnxruntime.InferenceSession(MODEL), InferenceSession(MODEL), Subclass():
        assert isinstance(session, tw.InferenceSession)
        assert isinstance(session, onnxruntime.InferenceSession)
        binding = IOBinding(session)
        binding.bind_ortvalue_input("x", Value.ortvalue_from_numpy(X))
        binding.bind_output("y")
        session.run_with_iobinding(binding)
        (y,) = binding.get_outputs()
        assert isinstance(y, onnxruntime.OrtValue)
        assert y.numpy().tolist() == [2, 4]
    assert pickle.loads(pickle.dumps(Subclass())).doubled().tolist() == [2, 4]

    assert earlier_subclass.doubled().tolist() == [2, 4]
    binding = earlier.io_binding()
    binding.bind_cpu_input("x", X)
    binding.bind_output("y")
    earlier.run_with_iobinding(binding)
    assert binding.copy_outputs_to_cpu()[0].tolist() == [2, 4]

    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(Path(folder, "optimized.onnx"))
    session = InferenceSession(MODEL, options)
    with mock.patch("tilewright.compiler.compile_source", None):
        assert session.run(None, {"x": X})[0].tolist() == [2, 4]
    assert onnx.load(options.optimized_model_filepath).graph.output[0].name == "y"

    with pytest.raises(onnxruntime.capi.onnxruntime_pybind11_state.NoSuchFile):
        InferenceSession(Path(folder, "absent.onnx"))

    with pytest.warns(tw.FallbackWarning):
        session = InferenceSession(UNSUPPORTED)
    binding = IOBinding(session)
    binding.bind_ortvalue_input("x", Value.ortvalue_from_numpy(X))
    binding.bind_output("y")
    session.run_with_iobinding(binding)
    assert binding.copy_outputs_to_cpu()[0].tolist() == ["1", "2"]

    header = '<domain: "", opset_import: ["": 13]>'
    times = onnx.parser.parse_function(f"{header} Add (p, q) => (r) {{ r = Mul(p, q) }}")
    tw.replace_onnxruntime(operators=[times])
    assert Subclass().doubled().tolist() == [1, 4]

    tw.replace_onnxruntime(fallback=False)
    with pytest.raises(tw.UnsupportedError):
        InferenceSession(UNSUPPORTED)

    options, weight = onnxruntime.SessionOptions(), Value.ortvalue_from_numpy(X * 10)
    options.add_initializer("w", weight)
    assert InferenceSession(WEIGHTED, options).run(None, {"x": X})[0].tolist() == [11, 22]

    ours, foreign = ("x86-64-avx2", "aarch64-neon")[:: 1 if "x86" in host_architecture() else -1]
    with pytest.raises(tw.Error, match=foreign):
        tw.replace_onnxruntime(target=foreign)
    tw.replace_onnxruntime(precision=16, target=ours, mapped=True)
    with mock.patch("tilewright.compiler.compile_source") as compile:
        Subclass(), InferenceSession(MODEL, precision=8), tw.InferenceSession(MODEL)
    calls = [(x.args[1].precision, x.args[1].target, x.kwargs) for x in compile.call_args_list]
    shared, owned = {"mapped": True}, {"mapped": False}
    assert calls == [(16, ours, shared), (8, ours, shared), (32, "host", owned)]

    tw.replace_onnxruntime(precision={"in another model": 8})
    assert Subclass().doubled().tolist() == [2, 4]
    with pytest.raises(tw.Error, match="no node or module matches"):
        InferenceSession(MODEL, precision={"in another model": 8})


def test_every_way_of_opening_a_session_is_replaced(tmp_path):
    subprocess.run([sys.executable, __file__, tmp_path], check=True)


def test_onnx_runtime_must_be_installed(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime.capi", None)
    with pytest.raises(tw.Error, match="no ONNX Runtime"):
        tw.replace_onnxruntime()


if __name__ == "__main__":
    main(sys.argv[1])
