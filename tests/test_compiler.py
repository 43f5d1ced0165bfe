"""`tw.compile`: its arguments and its cache."""

import subprocess
import sys

import numpy as np
import onnx
import pytest

import tilewright as tw
from tests.frontends.onnx.support import parse
from tests.onnx_models import attention_model


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"target": "sparc"}, "unknown target 'sparc'"),
        ({"target": None}, "a name or a list of names, not None"),
        ({"target": "x86-64-avx2+dotprod"}, r"x86-64-avx2 takes \+avxvnni"),
        ({"target": "aarch64-sme-windows"}, "not supported on windows"),
        ({"threads": 0}, "threads"),
        ({"shapes": (1, 2)}, "shapes must map input names to sizes"),
        ({"shapes": {"q": (1.5,)}}, "shapes must map input names to sizes"),
        ({"shapes": {"x": (1,)}}, "the model's inputs are"),
        ({"shapes": {"q": (1, 3, 5, 8)}}, "input 'q' has shape"),
        ({"function": "main"}, "an ONNX model has one graph"),
    ],
)
def test_a_bad_option_is_named(options, cause):
    with pytest.raises(tw.Error, match=cause):
        tw.compile(attention_model(), **options)


def test_a_source_of_another_type_is_refused():
    with pytest.raises(tw.Error, match="not int"):
        tw.compile(3)


def test_pinning_one_input_pins_the_sizes_that_it_shares():
    model = tw.compile(attention_model().SerializeToString(), shapes={"q": (3, 2, 5, 8)})
    assert {spec.shape for spec in model.inputs} == {(3, 2, 5, 8)}
    assert tw.compile(attention_model()).outputs[0].shape == ("batch", "length", 2, 8)


def test_a_cache_hit_imports_no_compiler(tmp_path):
    onnx.save(attention_model(), tmp_path / "m.onnx")
    tw.compile(tmp_path / "m.onnx")
    script = "import sys, tilewright; tilewright.compile('m.onnx'); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True)
    assert not {"onnx", "ml_dtypes", "tilewright.ir"} & set(modules.split())


@pytest.mark.slow
def test_a_model_in_memory_that_is_too_large_to_serialise():
    model = parse("(int64 i) => (y) { a = Gather(t0, i) b = Gather(t1, i) y = Add(a, b) }")
    for number in range(2):
        table = np.zeros(1100 << 20, np.uint8)
        table[-1] = 3 + number
        model.graph.initializer.add(
            name=f"t{number}", data_type=onnx.TensorProto.UINT8, dims=table.shape
        ).raw_data = table.tobytes()
    assert tw.compile(model, cache=False)(-1) == 7
