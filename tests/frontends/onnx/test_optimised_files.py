"""Files as ONNX Runtime's optimiser saves them, against the models that they came from."""

import platform

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper, numpy_helper

import tilewright as tw
from tests.frontends.onnx.compiled import integers
from tests.frontends.onnx.support import data, parse, run, run_peer, weights
from tests.support import assert_close
from tilewright.errors import UnsafeError

LEVELS = onnxruntime.GraphOptimizationLevel


def with_constants(text, **constants):
    model = parse(text)
    for name, value in constants.items():
        value = (
            weights(*value) / np.float32(np.prod(value[1:]) ** 0.5)
            if type(value) is tuple
            else value
        )
        model.graph.initializer.append(numpy_helper.from_array(np.asarray(value), name))
    return model


def optimised(model, level, folder):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level, options.log_severity_level = level, 4
    options.intra_op_num_threads = 1
    options.optimized_model_filepath = str(folder / "optimised.onnx")
    onnxruntime.InferenceSession(model.SerializeToString(), options)
    return onnx.load(options.optimized_model_filepath)


def names_in(model):
    return {f"{node.domain.rpartition('.')[2]}.{node.op_type}" for node in model.graph.node}


IMAGE = {"x": data(2, 3, 12, 10).value}
CONVNET = with_constants(
    """(float[n, 3, h, w] x) => (float[n, 20, a, b] y, float[n, 5] z) {
        c1 = Conv<pads = [1, 1, 1, 1]>(x, w1, b1)  r1 = LeakyRelu<alpha = 0.2>(c1)
        p1 = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(r1)
        c2 = Conv<group = 32, pads = [1, 1, 1, 1]>(p1, w2)  r2 = Clip(c2, low, high)
        c3 = Conv<group = 2, pads = [0, 1, 0, 1]>(r2, w3, b1)  s3 = Add(c3, p1)  r3 = Relu(s3)
        g = GlobalAveragePool(r3)  c4 = Conv(g, w4)  e = HardSigmoid(c4)  m = Mul(r3, e)
        k = Add(m, g)
        u = Resize<mode = "linear">(k, , twice)
        v = Resize<coordinate_transformation_mode = "asymmetric", nearest_mode = "floor">
            (p1, , twice)
        j = Concat<axis = 1>(u, v)
        a = AveragePool<kernel_shape = [3, 3], pads = [1, 1, 1, 1]>(j)
        y = Conv(a, w5)
        t = GlobalMaxPool(y)  f = Flatten(t)  d = Gemm<alpha = 2.0>(f, w6)  z = Selu<gamma = 2.0>(d)
    }""",
    w1=(32, 3, 3, 3), b1=(32,), w2=(32, 1, 3, 3), w3=(32, 16, 1, 3), w4=(32, 32, 1, 1),
    w5=(20, 64, 1, 1), w6=(20, 5), low=np.float32(-0.5), high=np.float32(2),
    twice=np.float32([1, 1, 2, 2]),
)  # fmt: skip


def test_a_convnet(tmp_path):
    model = optimised(CONVNET, LEVELS.ORT_ENABLE_EXTENDED, tmp_path)
    assert names_in(model) >= {"microsoft.FusedConv", "microsoft.FusedGemm"}
    for actual, expected in zip(run(model, IMAGE), run_peer(CONVNET, IMAGE), strict=True):
        assert_close(actual, expected)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="only there is the layout written")
def test_the_blocked_layout_is_refused_before_anything_unsupported(tmp_path):
    model = optimised(CONVNET, LEVELS.ORT_ENABLE_ALL, tmp_path)
    assert "nchwc.Conv" in names_in(model)
    model.graph.node.insert(0, helper.make_node("Unheard", ["x"], ["unheard"], domain="custom"))
    with pytest.raises(UnsafeError, match=r"NCHWc.*original model.*ORT_ENABLE_EXTENDED"):
        tw.compile(model)


def test_a_quantised_convnet(tmp_path):
    plain = with_constants(
        """(uint8[1, 4, 8, 8] x) => (uint8[1, 4, 2, 2] y) {
            a = QLinearConv(x, s, z, w, t, n, s, z)
            b = MaxPool<kernel_shape = [2, 2]>(a)
            y = QLinearConv<strides = [2, 2]>(b, s, z, w, t, n, s, z)
        }""",
        s=np.float32(0.1), t=np.float32(0.004), z=np.uint8(120), n=np.int8(0),
        w=integers(np.int8, 4, 4, 3, 3) // 2,
    )  # fmt: skip
    model, feed = (
        optimised(plain, LEVELS.ORT_ENABLE_ALL, tmp_path),
        {"x": integers(np.uint8, 1, 4, 8, 8)},
    )
    assert names_in(model) >= {"microsoft.QLinearConv", "microsoft.NhwcMaxPool"}
    assert_close(run(model, feed)[0], run_peer(plain, feed)[0])
