"""Memory holds a model's weights about once, while it is compiled and while it is loaded."""

import gc
import math
import sys
import weakref

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import tilewright as tw
from tests.frontends.onnx.support import parse
from tests.frontends.onnx.test_optimised_files import CONVNET
from tests.runtime.probe import in_new_process
from tilewright.bufferize import weights
from tilewright.frontends.onnx.files import ModelFile

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

WIDTH, LAYERS = 1024, 24
LARGE = {
    "table": ("y = Gather(w, ids)", (LAYERS * WIDTH, WIDTH)),
    "head": ("y = MatMul(x, w)", (WIDTH, LAYERS * WIDTH)),
    "tied": ("e = Gather(w, ids)  y = Gemm<transB = 1>(e, w)", (LAYERS * WIDTH, WIDTH)),
}


def write_layers(path, count):
    layers = [f"x{i + 1} = Gemm<transB = {i % 2}>(x{i}, w{i})" for i in range(count)]
    source = parse(f"(float[n, {WIDTH}] x0) => (x{count}) {{ {' '.join(layers)} }}")
    for i in range(count):
        shift = np.roll(np.eye(WIDTH, dtype=np.float32), 1, axis=1 - i % 2)
        source.graph.initializer.append(numpy_helper.from_array(shift, f"w{i}"))
    onnx.save(source, path, save_as_external_data=True, location=f"{path.name}.data")


def write_large_matrix(path, nodes, shape):
    source = parse(f"(int64[n] ids, float[n, {WIDTH}] x) => (y) {{ {nodes} }}")
    matrix = np.arange(math.prod(shape), dtype=np.float32).reshape(shape)
    source.graph.initializer.append(numpy_helper.from_array(matrix, "w"))
    onnx.save(source, path, save_as_external_data=True, location=f"{path.name}.data")
    return matrix


def test_a_compile_and_a_load_each_peak_at_about_one_copy(tmp_path):
    write_layers(tmp_path / "small.onnx", 2)
    write_layers(tmp_path / "layers.onnx", LAYERS)
    for name, (nodes, shape) in LARGE.items():
        write_large_matrix(tmp_path / f"{name}.onnx", nodes, shape)
    script = f"""
        import os, re, numpy as np, tilewright as tw

        def status(name):
            return int(re.search(name + r":\\s*(\\d+)", open("/proc/self/status").read())[1]) * 1024

        os.chdir({str(tmp_path)!r})
        tw.compile("small.onnx", cache=False)
        before = status("VmHWM")
        for name in {[*LARGE]}:
            tw.compile(name + ".onnx", cache=False)
        tw.compile("layers.onnx").save("saved.tw")
        y = tw.load("saved.tw")(np.eye(1, {WIDTH}, dtype=np.float32))
        print(y.argmax(), status("VmHWM") - before)
    """
    place, growth = map(int, in_new_process(script, with_probe=False).split())
    assert place == LAYERS
    assert growth <= 1.25 * LAYERS * WIDTH * WIDTH * 4 + (16 << 20)


@pytest.mark.parametrize(
    ("nodes", "expected"),
    [
        ("y = Gather(w, ids)", lambda w, ids, x: w[ids]),
        ("y = MatMul(x, w)", lambda w, ids, x: x @ w),
        ("y = Gemm<transB = 1>(x, w)", lambda w, ids, x: x @ w.T),
        (
            "a = MatMul(x, w)  b = Gemm<transB = 1>(x, w)  y = Add(a, b)",
            lambda w, ids, x: x @ w + x @ w.T,
        ),
        (
            "i = Constant<value_int = 9>()  row = Gather(w, i)  one = Gather(row, i)"
            "  a = MatMul(x, w)  y = Add(a, one)",
            lambda w, ids, x: x @ w + w[9, 9],
        ),
    ],
)
def test_a_matrix_that_is_packed_in_parts_loses_nothing_to_any_reader(
    tmp_path, monkeypatch, nodes, expected
):
    monkeypatch.setattr(weights, "LARGE_MATRIX", 0)
    w = write_large_matrix(tmp_path / "m.onnx", nodes, (WIDTH, WIDTH))
    ids, x = np.arange(WIDTH), np.eye(WIDTH, dtype=np.float32)
    y = tw.compile(tmp_path / "m.onnx", cache=False)(ids, x)
    np.testing.assert_array_equal(y, expected(w, ids, x))


def test_weights_within_branches_are_given_up_too():
    inner = """t () => (z) { z = If(c) <then_branch = u () => (a) { a = MatMul(x, w) },
                                       else_branch = v () => (b) { b = Gather(w, ids) }> }"""
    source = parse(f"""(bool c, int64[n] ids, float[n, 32] x) => (y) {{
        y = If(c) <then_branch = {inner}, else_branch = e () => (f) {{ f = Gather(w, ids) }}> }}""")
    w = np.arange(32 * 32, dtype=np.float32).reshape(32, 32)
    source.graph.initializer.append(numpy_helper.from_array(w, "w"))
    model = tw.compile(source, cache=False)
    for condition, row in (True, 0), (False, 5):
        np.testing.assert_array_equal(model(condition, [5], np.eye(1, 32)), w[[row]])


@pytest.mark.parametrize("precision", [None, 8])
def test_no_weight_waits_for_the_garbage_collector(monkeypatch, precision):
    arrays, read = [], ModelFile.array

    def recording(file, tensor):
        array = read(file, tensor).copy()
        arrays.extend([weakref.ref(array)] * (array.size > 256))
        return array

    monkeypatch.setattr(ModelFile, "array", recording)
    gc.disable()
    try:
        tw.compile(CONVNET, cache=False, precision=precision)
        assert arrays and [x().shape for x in arrays if x() is not None] == []
    finally:
        gc.enable()
