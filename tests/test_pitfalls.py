"""Small graphs that other optimisers have got wrong, from ONNX text to generated code.

A row is the body of a graph, its inputs, and the right value of `y`. Inputs in capitals are
constants of the model.
"""

import math

import numpy as np
import onnx.parser
import pytest
from onnx import helper, numpy_helper

import tilewright as tw

f32, f64, i64, nan, inf = np.float32, np.float64, np.int64, np.nan, np.inf
ROWS = {}


def row(name, body, expected, opset=20, tolerance=2e-5, **values):
    ROWS[name] = (body, np.asarray(expected), opset, tolerance, values)


def ramp(*shape):
    return (np.arange(np.prod(shape)).reshape(shape) % 7 / 4).astype(f32)


def softmax(x, axis):
    powers = np.exp(f64(x))
    return powers / powers.sum(axis, keepdims=True)


# Transposes and matmul

row(
    "identity permutation",
    "t = Transpose<perm=[0,1]>(x) p = MatMul(t, W) y = Add(p, B)",
    [[20, 23], [44, 51]],
    x=f32([[1, 2], [3, 4]]),
    W=f32([[5, 6], [7, 8]]),
    B=f32([1, 1]),
)
row(
    "identity on a weight",
    "t = Transpose<perm=[0,1]>(W) y = Gemm(x, t)",
    ramp(3, 4) @ ramp(4, 5),
    x=ramp(3, 4),
    W=ramp(4, 5),
)
row(
    "identity on a product",
    "p = MatMul(x, x) t = Transpose<perm=[0,1]>(p) y = MatMul(t, x)",
    ramp(4, 4) @ ramp(4, 4) @ ramp(4, 4),
    x=ramp(4, 4),
)
row(
    "batch permutation",
    "t = Transpose<perm=[1,0,2]>(x) y = MatMul(t, x)",
    ramp(3, 3, 3).transpose(1, 0, 2) @ ramp(3, 3, 3),
    x=ramp(3, 3, 3),
)
row(
    "reduce then transpose",
    "r = ReduceMax<keepdims=0>(x, A) y = Transpose<perm=[0,2,1]>(r)",
    [[[3], [4]]],
    x=i64([[[[1, 2], [3, 4]]]]),
    A=i64([2]),
)
row(
    "a scale carries rank",
    "s = Mul(x, S) y = MatMul(s, W)",
    np.full(64, 3),
    x=f32(3),
    S=f32([1]),
    W=np.ones((1, 64), f32),
)
SIBLINGS = "p = MatMul(x, A) q = MatMul(x, B) y = Add(p, q)"
row(
    "siblings of a vector",
    SIBLINGS,
    ramp(16) @ (2 * ramp(16, 32) + 1),
    x=ramp(16),
    A=ramp(16, 32),
    B=ramp(16, 32) + 1,
)
row(
    "sibling vectors",
    SIBLINGS,
    ramp(8, 16) @ (2 * ramp(16) + 1),
    x=ramp(8, 16),
    A=ramp(16),
    B=ramp(16) + 1,
)
row(
    "a bias carries rank",
    "p = MatMul(x, W) y = Add(p, B)",
    ramp(2, 3) @ ramp(3, 4) + ramp(1, 1, 1, 1, 4),
    x=ramp(2, 3),
    W=ramp(3, 4),
    B=ramp(1, 1, 1, 1, 4),
)

# Softmax and attention

Q = ramp(2, 5, 16)
SCORES = "t = Transpose<perm=[0,2,1]>(k) s = MatMul(q, t) "
MASKED = SCORES + "m = Add(s, mask) p = Softmax(m) "
PRODUCT, MEAN = Q @ Q.transpose(0, 2, 1), np.broadcast_to(Q.mean(1, keepdims=True), Q.shape)
row(
    "softmax over the batch",
    SCORES + "p = Softmax<axis=0>(s) y = MatMul(p, v)",
    softmax(PRODUCT, 0) @ Q,
    q=Q,
    k=Q,
    v=Q,
)
row(
    "an unusual scale",
    SCORES + "d = Div(s, S) p = Softmax(d) y = MatMul(p, v)",
    softmax(PRODUCT / 3, 2) @ Q,
    q=Q,
    k=Q,
    v=Q,
    S=f32(3),
)
row("masked by -inf", MASKED + "y = MatMul(p, v)", Q * nan, q=Q, k=Q, v=Q, mask=f32([-inf] * 5))
row(
    "masked by the lowest",
    MASKED + "y = MatMul(p, v)",
    MEAN,
    q=Q,
    k=Q,
    v=Q,
    mask=np.full(5, np.finfo(f32).min),
)
row(
    "masked behind a guard",
    MASKED + "n = IsNaN(p) g = Where(n, Z, p) y = MatMul(g, v)",
    Q * 0,
    q=Q,
    k=Q,
    v=Q,
    mask=f32([-inf] * 5),
    Z=f32(0),
)
row("a NaN query", SCORES + "p = Softmax(s) y = MatMul(p, v)", Q * nan, q=Q * f32(nan), k=Q, v=Q)
row("all scores low", MASKED + "y = MatMul(p, v)", MEAN, q=Q * 0, k=Q, v=Q, mask=f32([-200] * 5))
row(
    "a huge scale",
    "s = Mul(x, S) y = Softmax(s)",
    [1, 0, 0],
    x=f32([1.1, 2.3, 3.7]),
    S=f32(-1.7197e14),
)
for opset, size in [(11, 12), (13, 3)]:
    zeros = np.zeros((2, 3, 4), f32)
    first = np.broadcast_to((np.arange(12) < 12 // size).reshape(3, 4), zeros.shape)
    for kind, value in [("Softmax", 1 / size), ("LogSoftmax", -np.log(size)), ("Hardmax", first)]:
        row(f"{kind} of opset {opset}", f"y = {kind}<axis=1>(x)", zeros + value, opset, x=zeros)
row("spare lanes", "y = Softmax(x)", [1 / 1178] * 1178, x=f32([-200] * 1178))
row("no stand-in for -inf", "y = Softmax(x)", [0.5, 0.5], x=f32([-60000] * 2))

# Norms and GELU

NORM = """m = ReduceMean<keepdims={0}>(x, A) c = Sub(x, m) s = Mul(c, c)
    v = ReduceMean<keepdims={0}>(s, A) e = Add(v, E) r = Sqrt(e) n = Div(c, r) """
LAST = {"A": i64([-1]), "E": f32(1e-5)}
SPREAD = [-1.34164, -0.44721, 0.44721, 1.34164]
row(
    "means without kept dims",
    NORM.format(0) + "y = Identity(n)",
    [[-0.34300, -1.56892], [1.02899, 0.78446]],
    x=f32([[1, 2], [3, 5]]),
    **LAST,
)
row(
    "a scale that broadcasts",
    NORM.format(1) + "y = Mul(n, G)",
    [[0, 0]],
    x=f32([[5]]),
    G=f32([2, 3]),
    **LAST,
)
row(
    "a scale of rank 3",
    "y = LayerNormalization(x, G)",
    [[np.multiply(SPREAD, [1, 2, 3, 4])]],
    x=f32([[[1, 2, 3, 4]]]),
    G=f32([[[1, 2, 3, 4]]]),
)
row(
    "far from zero",
    "y = LayerNormalization(x, G)",
    SPREAD,
    x=f32([40000, 40001, 40002, 40003]),
    G=f32([1] * 4),
)
row(
    "rms norm",
    "s = Mul(x, x) v = ReduceMean(s, A) e = Add(v, E) r = Sqrt(e) y = Div(x, r)",
    [0.36515, 0.73030, 1.09544, 1.46059],
    x=f32([1, 2, 3, 4]),
    **LAST,
)
row("gelu by tanh", 'y = Gelu<approximate="tanh">(x)', -0.0088876, x=f32(-2.7))
row("gelu by erf", "y = Gelu(x)", -0.0093608, x=f32(-2.7))
row("nearly one", "y = Mul(x, S)", 0.999995, tolerance=0, x=f64(1), S=f64(0.999995))
row(
    "a tiny epsilon",
    "s = Mul(x, x) e = Add(s, E) r = Sqrt(e) y = Div(x, r)",
    0,
    x=np.float16(0),
    E=np.float16(1e-5),
)

# Shapes, padding and convolution

row(
    "empty reshapes",
    "r = Reshape(x, A) y = Reshape<allowzero=1>(r, B)",
    np.zeros((0, 0, 3)),
    x=ramp(0, 6, 2),
    A=i64([3, 2, -1]),
    B=i64([0, 0, 3]),
)
SLICE, TEN = "y = Slice(x, S, E, A, T)", np.arange(10, dtype=f32)
row("a backward slice", SLICE, [9, 6, 3], x=TEN, S=i64([9]), E=i64([0]), A=i64([0]), T=i64([-3]))
row(
    "a reversing slice", SLICE, TEN[::-1], x=TEN, S=i64([-1]), E=i64([-99]), A=i64([0]), T=i64([-1])
)
row(
    "a slice of a broadcast",
    "s = Add(x, z) y = Slice(s, S, E, S)",
    (ramp(1, 4, 2) + ramp(1, 1, 2))[:, 1:],
    x=ramp(1, 4, 2),
    z=ramp(1, 1, 2),
    S=i64([1]),
    E=i64([4]),
)
row(
    "a pad is counted",
    "p = Pad(x, P) y = AveragePool<kernel_shape=[2], count_include_pad=0>(p)",
    [[[0.5, 1.5, 2.5, 1.5]]],
    x=f32([[[1, 2, 3]]]),
    P=i64([0, 0, 1, 0, 0, 1]),
)
IMAGE, FILTERS = ramp(1, 136, 2, 3), ramp(136, 34, 1, 1)
GROUPED = (FILTERS.reshape(4, 34, 34) @ IMAGE.reshape(4, 34, 6)).reshape(IMAGE.shape)
row(
    "not a bias",
    "c = Conv<group=4>(x, W) y = Add(c, B)",
    GROUPED + IMAGE,
    x=IMAGE,
    W=FILTERS,
    B=IMAGE,
)

# Integers, casts and clamps

row(
    "division truncates",
    "y = Div(x, z)",
    [-2, -2, -3, -3, 0, -(2**63)],
    x=i64([8, -8, 7, -7, 1, -(2**63)]),
    z=i64([-3, 3, -2, 2, 0, -1]),
)
row("a wide sum", "y = Add(x, z)", 8 * 10**9, x=i64(5e9), z=i64(3e9))
row("a wide remainder", "y = Mod(x, z)", 4, x=i64(1999999993), z=i64(13))
row("a wide power", "y = Pow(x, z)", 815730721, x=i64(13), z=i64(8))
row("a wide product", "y = MatMul(x, x)", [[16785409]], x=np.int32([[4097]]))
row("through an integer", "i = Cast<to=6>(x) y = Cast<to=9>(i)", [False, False], x=f32([-0.2, 0.1]))
row("through a boolean", "i = Cast<to=9>(x) y = Cast<to=1>(i)", 1, x=f32(100))
row("max then min", "m = Max(x, H) y = Min(m, L)", [2, 2, 2], x=f32([0, 3, 9]), L=f32(2), H=f32(5))
row("min then max", "m = Min(x, L) y = Max(m, H)", [5, 5, 5], x=f32([0, 3, 9]), L=f32(2), H=f32(5))
row(
    "relu then clip",
    "r = Relu(x) y = Clip(r, L, H)",
    [0, 0.5, 1],
    x=f64([-3, 0.5, 3]),
    L=f64(-1),
    H=f64(1),
)
row("an empty sum", "y = ReduceSum(x)", [0], x=f32([]))
row(
    "bytes do not saturate",
    "y = MatMulInteger(x, W)",
    [[-3132]],
    x=np.uint8([[210, 198, 234]]),
    W=np.int8([[-81], [-80], [127]]),
)
row("a folded infinity", "r = Sqrt(Z) i = Reciprocal(r) y = Max(x, i)", inf, x=f32(1), Z=f32(0))

# What raising must keep

WITH_INFINITY = f32([1, inf, 2])
row(
    "an unshifted softmax of infinity",
    "e = Exp(x) s = ReduceSum(e) y = Div(e, s)",
    [0, nan, 0],
    x=WITH_INFINITY,
)
row(
    "the log of an unshifted softmax",
    "e = Exp(x) s = ReduceSum(e) p = Div(e, s) y = Log(p)",
    [-inf, nan, -inf],
    x=WITH_INFINITY,
)
row(
    "less its log-sum-exp",
    "s = ReduceLogSumExp(x) y = Sub(x, s)",
    [-inf, nan, -inf],
    x=WITH_INFINITY,
)
POINTS = f64([-3, -2, 0.3, 1])
row(
    "a GELU with short constants",
    "c = Pow(x, N) t = Mul(c, C) s = Add(x, t) u = Mul(s, K) g = Tanh(u) p = Add(g, O)"
    " h = Mul(x, H) y = Mul(h, p)",
    POINTS / 2 * (1 + np.tanh(0.7979 * (POINTS + 0.044715 * POINTS**3))),
    tolerance=1e-12,
    x=POINTS,
    **{name: f64(x) for name, x in zip("NCKOH", [3, 0.044715, 0.7979, 1, 0.5], strict=True)},
)
row(
    "a GELU with a short root",
    "u = Div(x, K) g = Erf(u) p = Add(g, O) h = Mul(x, H) y = Mul(h, p)",
    [x / 2 * (1 + math.erf(x / 1.4142)) for x in POINTS],
    tolerance=1e-12,
    x=POINTS,
    **{name: f64(x) for name, x in zip("KOH", [1.4142, 1, 0.5], strict=True)},
)
WIDTHS = -np.arange(20, dtype=f32) / 100
row(
    "a score that falls both ways is no mask",
    "s = MatMul(q, k) t = Mul(s, s) u = Mul(t, g) p = Softmax(u) y = MatMul(p, v)",
    softmax((ramp(9, 4) @ ramp(4, 20)) ** 2 * WIDTHS, -1) @ ramp(20, 3),
    q=ramp(9, 4),
    k=ramp(4, 20),
    v=ramp(20, 3),
    g=WIDTHS,
)

# Vector maths

row("tanh saturates", "y = Tanh(x)", 1, tolerance=0, x=f32(100))
row("softplus", "y = Softplus(x)", 2.6786e-33, x=f32(-75))
row("hard sigmoid", "y = HardSigmoid(x)", nan, x=f32(nan))
row("asinh", "y = Asinh(x)", 52.4486, x=f32(3e22))
row("sinh", "y = Sinh(x)", 2.7418e38, x=f32(89.2))


@pytest.mark.parametrize("optimize", [True, False])
@pytest.mark.parametrize("name", ROWS)
def test_row(name, optimize):
    body, expected, opset, tolerance, values = ROWS[name]
    header = f'<ir_version: 10, opset_import: ["": {opset}]>'
    model = onnx.parser.parse_model(f"{header} pitfall () => (y) {{ {body} }}")
    feed = {key: np.asarray(x) for key, x in values.items() if key.islower()}
    for key, x in values.items():
        if key in feed:
            dtype = helper.np_dtype_to_tensor_dtype(x.dtype)
            model.graph.input.append(helper.make_tensor_value_info(key, dtype, x.shape))
        else:
            model.graph.initializer.append(numpy_helper.from_array(np.asarray(x), key))
    actual = tw.compile(model, optimize=optimize, cache=False).run(feed)["y"]
    assert actual.shape == expected.shape
    if actual.dtype.kind == "f":
        np.testing.assert_allclose(actual, expected, tolerance)
    else:
        np.testing.assert_array_equal(actual, expected)
