"""Memory holds a model's weights about once, while it is compiled and while it is loaded."""

import sys

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from tests.frontends.onnx.support import parse
from tests.runtime.probe import in_new_process

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

WIDTH, LAYERS = 1024, 24


def write_layers(path, count):
    layers = [f"x{i + 1} = Gemm<transB = {i % 2}>(x{i}, w{i})" for i in range(count)]
    source = parse(f"(float[n, {WIDTH}] x0) => (x{count}) {{ {' '.join(layers)} }}")
    for i in range(count):
        shift = np.roll(np.eye(WIDTH, dtype=np.float32), 1, axis=1 - i % 2)
        source.graph.initializer.append(numpy_helper.from_array(shift, f"w{i}"))
    onnx.save(source, path, save_as_external_data=True, location=f"{path.name}.data")


def test_a_compile_and_a_load_each_peak_at_about_one_copy(tmp_path):
    write_layers(tmp_path / "small.onnx", 2)
    write_layers(tmp_path / "large.onnx", LAYERS)
    script = f"""
        import os, re, numpy as np, tilewright as tw

        def peak():
            return int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) * 1024

        os.chdir({str(tmp_path)!r})
        tw.compile("small.onnx", cache=False)
        before = peak()
        tw.compile("large.onnx").save("large.tw")
        compiled = peak()
        y = tw.load("large.tw")(np.eye(1, {WIDTH}, dtype=np.float32))
        print(y.argmax(), compiled - before, peak() - before)
    """
    place, *peaks = map(int, in_new_process(script, with_probe=False).split())
    assert place == LAYERS
    assert max(peaks) <= 1.25 * LAYERS * WIDTH * WIDTH * 4
