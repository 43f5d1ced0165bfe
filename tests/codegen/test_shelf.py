"""Units are found in the package's library and in the cache, and are never stale."""

import numpy as np
import pytest
from onnx.numpy_helper import from_array

from tests.frontends.onnx.support import parse, weights
from tests.support import assert_close
from tilewright import ahead, compile
from tilewright.codegen import shelf
from tilewright.codegen.entry import ENTRY
from tilewright.codegen.shelf import Shelf
from tilewright.frontends import read
from tilewright.kernels.routines import structural_name
from tilewright.stopwatch import recorded_laps
from tilewright.targets import find_target


def model_of(text, **constants):
    model = parse(text, opset=17)
    model.graph.initializer.extend(from_array(x, name) for name, x in constants.items())
    return model


def layer(rows="n", seed=0, power=2):
    """A product, whose code is routines, and a reduction, which has a task function."""
    w = np.random.default_rng(seed).standard_normal((24, 16), np.float32)
    text = f"""(float[{rows}, 24] x) => (float[{rows}, 1] y) {{
        a = MatMul(x, w)
        p = Constant<value_float={power}.0>()
        b = Pow(a, p)
        c = Softmax(b)
        d = Mul(c, a)
        y = ReduceMax<axes=[1]>(d)
    }}"""
    return model_of(text, w=w), w, power


def emitted(case, **options):
    """The names of what Python or LLVM worked on. It checks the answer too."""
    model, w, power = case
    Shelf._remembered.clear()
    with recorded_laps() as laps:
        compiled = compile(model, **options)
    x = np.random.default_rng(9).standard_normal((5, 24), np.float32) / 8
    a = x.astype(float) @ w
    e = np.exp(a**power - (a**power).max(1, keepdims=True))
    expected = (e / e.sum(1, keepdims=True) * a).max(1, keepdims=True)
    assert_close(compiled.run({"x": x})["y"], expected, 1e-4)
    return {lap.subject for lap in laps if lap.stage in ("emit", "llvm")} - {ENTRY}


@pytest.fixture(autouse=True)
def folders(tmp_path, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(shelf, "LIBRARIES", tmp_path / "libraries")
    monkeypatch.setattr(shelf, "_library", shelf.read_library)


def test_another_model_of_the_same_structure_emits_nothing():
    first = emitted(layer())
    assert any(name.startswith("microkernel") for name in first)
    assert emitted(layer("batch", seed=1)) == set()
    other = emitted(layer(power=3))
    assert other and not other & first


def test_without_the_cache_nothing_is_read_or_written(tmp_path):
    first = emitted(layer(), cache=False)
    assert not (tmp_path / "cache").exists()
    assert emitted(layer()) == first == emitted(layer(seed=1), cache=False)


def test_a_unit_that_is_lost_is_made_again_with_those_that_need_it(tmp_path):
    first = emitted(layer())
    (lost,) = (name for name in first if name.startswith("microkernel"))
    (tmp_path / "cache" / Shelf(find_target("host"), True)._entry(lost)).unlink()
    assert lost in emitted(layer(seed=1)) < first


def test_a_damaged_unit_is_made_again(tmp_path):
    first = emitted(layer())
    for file in (tmp_path / "cache").glob("*.unit"):
        content = file.read_bytes()
        file.write_bytes(content[:200] + bytes([content[200] ^ 1]) + content[201:])
    with pytest.warns(RuntimeWarning, match="damaged"):
        assert emitted(layer(seed=1)) == first


def test_the_library_serves_only_the_source_that_made_it(monkeypatch):
    first = emitted(layer(), cache=False)
    monkeypatch.setattr(ahead, "samples", lambda: [(read(layer()[0]), 32)])
    ahead.write_library(shelf.LIBRARIES, find_target("host"))
    own = emitted(layer(), cache=False)
    assert own and {name.partition("_")[0] for name in own} <= {"reduce", "elementwise"}
    monkeypatch.setattr(shelf, "source_digest", lambda: b"another")
    assert emitted(layer(), cache=False) == first


@pytest.mark.slow
def test_the_samples_cover_the_products_of_other_sizes():
    ahead.write_library(shelf.LIBRARIES, find_target("host"))
    text = """(float[n, 32, 40, 40] x) => (float[n, 96, 20, 20] y) {
        a = Conv<pads=[1, 1, 1, 1]>(x, w, bias)
        b = Relu(a)
        c = MaxPool<kernel_shape=[2, 2], strides=[2, 2]>(b)
        y = Conv(c, v)
    }"""
    model = model_of(text, w=weights(48, 32, 3, 3), bias=weights(48), v=weights(96, 48, 1, 1))
    Shelf._remembered.clear()
    with recorded_laps() as laps:
        compile(model, cache=False)
    kinds = {lap.subject.rpartition("_")[0] for lap in laps if lap.stage == "llvm"}
    assert kinds <= {"tilewright", "transpose", "finish"}


def test_a_name_is_made_only_of_what_is_spelled_in_full():
    big = np.zeros(5000)
    assert structural_name("a", (big,)) != structural_name("a", (big + (np.arange(5000) == 99),))
    assert structural_name("a", ((1, 2), 3)) != structural_name("a", (1, (2, 3)))
    with pytest.raises(TypeError, match="a list cannot"):
        structural_name("a", ([big],))
