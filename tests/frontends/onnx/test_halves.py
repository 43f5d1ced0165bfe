"""An f16 model stays in f32 between its nodes, as it does in ONNX Runtime."""

import numpy as np
import onnx
import pytest

import tilewright as tw
from tests.frontends.onnx.compiled import lowered, run_compiled
from tests.frontends.onnx.support import parse, run, run_peer, weights
from tests.support import assert_close
from tilewright.ir import ops
from tilewright.ir.composites import Attention

X = np.float16(abs(weights(1, 16, 4, 16)) * 100 + 100)
CONSTANTS = {
    "up": np.float16(abs(weights(16, 16)) * 100 + 100),
    "down": np.float16(abs(weights(16, 16)) / 4000),
    "filters": np.float16(abs(weights(16, 16, 3, 3)) * 10 + 10),
    "small": np.float16(abs(weights(16, 16, 1, 1)) / 4000),
    "ones": np.ones(16, np.float16),
    "root": np.array(2**0.5, np.float16),
    "half": np.array(0.5, np.float16),
    "rows": np.int64([-1, 16]),
    "two": np.int64([2, 0]),
    "pads": np.int64([0, 0, 1, 0, 0, 0, 1, 0]),
}
UP, DOWN = "h = MatMul(x, up)", "y = MatMul(m, down)"
OVERFLOWING = {
    "relu": f"{UP}  m = Relu(h)  {DOWN}",
    "views": f"{UP}  t = Transpose<perm = [0, 2, 1, 3]>(h)  m = Reshape(t, rows)  {DOWN}",
    "gather and pad": f"{UP}  g = Gather<axis = 1>(h, two)  m = Pad(g, pads)  {DOWN}",
    "concat": f"{UP}  n = Neg(h)  m = Concat<axis = 2>(h, n, x)  {DOWN}",
    "gemm": f"r = Reshape(x, rows)  m = Gemm(r, up, ones)  {DOWN}",
    "norm": f"{UP}  y = LayerNormalization(h, ones)",
    "squares": "s = Mul(x, x)  t = ReduceSum(s, two)  y = Sqrt(t)",
    "function": f"{UP}  m = Gelu(h)  {DOWN}",
    "convolutions": "h = Conv(x, filters) m = MaxPool<kernel_shape = [2, 2]>(h) y = Conv(m, small)",
    "cast to f32": f"{UP}  y = Cast<to = 1>(h)",
    "arg max": f"{UP}  y = ArgMax<axis = 3>(h)",
}


def half_model(body, element="float16"):
    model = parse(f"({element}[1, 16, 4, 16] x) => (y) {{ {body} }}", opset=20)
    for name, x in CONSTANTS.items():
        value = np.float32(x) if (element, x.dtype) == ("float", np.float16) else x
        model.graph.initializer.append(onnx.numpy_helper.from_array(value, name))
    return model


@pytest.mark.parametrize("name", OVERFLOWING)
def test_what_f16_cannot_hold_passes_between_nodes(name):
    model, feed = half_model(OVERFLOWING[name]), {"x": X}
    (exact,) = run_peer(half_model(OVERFLOWING[name], "float"), {"x": np.float32(X)})
    expected = exact.astype(run_peer(model, feed)[0].dtype)
    assert np.isfinite(expected).all()
    for (actual,) in run(model, feed), run_compiled(model, feed):
        assert actual.dtype == expected.dtype
        assert_close(actual, expected, 1e-3)


def test_a_cast_rounds():
    body = f"{UP}  w = Cast<to = 1>(h)  m = Cast<to = 10>(w)  {DOWN}"
    assert np.isinf(run_compiled(half_model(body), {"x": X})[0]).all()


@pytest.mark.parametrize(("element", "raised"), [("float16", {"gelu": 1}), ("float", {})])
def test_constants_match_within_the_rounding_of_the_models_own_type(element, raised):
    body = "d = Div(x, root)  e = Erf(d)  g = Add(e, ones)  p = Mul(x, g)  y = Mul(p, half)"
    assert tw.explain(half_model(body, element)).raised == raised


def test_weights_stay_narrow():
    nodes, _ = lowered(half_model(OVERFLOWING["relu"]), "pack")
    constants = [x for x in nodes if isinstance(x.op, ops.Constant) and x.type.count >= 256]
    assert [x.dtype for x in constants] == [np.float16] * 2


def test_a_cache_is_read_where_it_is_stored():
    source = parse("""(float16[2, n, 8] x, float16[2, p, 8] past) => (y, present) {
        k = Tanh(x)  present = Concat<axis = 1>(past, k)
        t = Transpose<perm = [0, 2, 1]>(present)  s = MatMul(k, t)  w = Softmax(s)
        y = MatMul(w, present)
    }""")
    (attention,) = [x for x in lowered(source, "decompose")[0] if isinstance(x.op, Attention)]
    assert [x.dtype for x in attention.operands] == [np.float32, np.float16, np.float16]
