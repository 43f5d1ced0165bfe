import sys

import onnx
import pytest

import tilewright as tw
from tests.frontends.onnx.support import data, single, weights
from tilewright.cli import running

MODEL, _ = single("MatMul", data(2, 32), weights(32, 32))


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_CACHE_DIR", str(tmp_path / "cache"))
    copy = onnx.load_from_string(MODEL.SerializeToString())
    onnx.save(copy, tmp_path / "m.onnx", save_as_external_data=True, location="m.weights")
    return tmp_path / "m.onnx"


def test_a_model_exports_what_the_command_does(path, tmp_path):
    running.compile(path, export=tmp_path / "command", name="m")
    expected = {x.name: x.read_bytes() for x in (tmp_path / "command").iterdir()}
    for source in path, MODEL:
        written = tw.compile(source).export(tmp_path / "method", "m")
        assert {x.name: x.read_bytes() for x in written} == expected


@pytest.mark.parametrize("cache", [True, False])
def test_the_source_is_neither_overwritten_nor_taken_once_changed(path, tmp_path, cache):
    models = [tw.compile(path, cache=cache) for _ in range(2)]
    for model in models:
        for file in path, tmp_path / "m.weights":
            with pytest.raises(tw.Error, match="holds the model's source"):
                model.save(file)
        with pytest.raises(tw.Error, match="holds the model's source"):
            model.export(tmp_path, "m")
    (tmp_path / "m.weights").write_bytes(bytes(4096))
    with pytest.raises(tw.Error, match="has changed or is gone"):
        models[1].export(tmp_path / "c")


def test_a_pt2_file_without_pytorch(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(tw.Error, match="pip install torch"):
        tw.compile(tmp_path / "m.pt2")
