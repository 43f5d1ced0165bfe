"""Arithmetic on sizes folds into symbolic sizes, and must still mean what it does on tensors."""

import itertools

import numpy as np
import pytest

import tilewright as tw
from tests.frontends.onnx.support import parse, run_peer
from tilewright.frontends.onnx import read


def reshape_to(sizes, attributes=""):
    """`sizes` names axes of x, `m` for the length of another input, and `open` for -1."""
    return parse(f"""(float[a, b, c] x, float[m] z) => (y) <int64[1] open = {{-1}}> {{
        a = Shape<start=0, end=1>(x)  b = Shape<start=1, end=2>(x)  c = Shape<start=2>(x)
        m = Shape(z)  ab = Mul(a, b)
        shape = Concat<axis=0>({sizes})
        y = Reshape{attributes}(x, shape)
    }}""")


@pytest.mark.parametrize("sizes", ["a, c, b", "b, open", "m, b, c", "m, open", "c, ab"])
def test_a_computed_size_of_0_copies_the_inputs(sizes):
    model = reshape_to(sizes)
    compiled, accepted = tw.compile(model, cache=False), 0
    for *shape, m in itertools.product([0, 2], [0, 3], [0, 2], [0, 2]):
        x = np.arange(np.prod(shape), dtype=np.float32).reshape(shape)
        feed = {"x": x, "z": np.zeros(m, np.float32)}
        codes = eval(
            sizes, dict(zip("abc", shape, strict=True), m=m, open=-1, ab=shape[0] * shape[1])
        )
        meant = [size or shape[axis] for axis, size in enumerate(codes)]
        try:
            expected = x.reshape(meant)
        except ValueError:
            continue
        accepted += 1
        assert run_peer(model, feed)[0].shape == expected.shape
        np.testing.assert_array_equal(compiled.run(feed)["y"], expected, strict=True)
    assert accepted >= 4


def test_a_computed_size_may_be_0_in_only_some_trips():
    model = parse("""(float[a, b] x, int64 trips) => (y)
        <bool go = {1}, int64[1] open = {-1}, int64[1] zero = {0}> {
        y = Loop<body = body(int64 i, bool going) => (bool again, float[] total) {
            again = Identity(going)  end = Unsqueeze(i, zero)  rows = Slice(x, zero, end)
            count = Shape<end=1>(rows)  shape = Concat<axis=0>(count, open)  cut = Reshape(x, shape)
            peaks = ReduceMax<keepdims=0>(cut, open)  total = ReduceSum<keepdims=0>(peaks)
        }>(trips, go)
    }""")
    x = np.arange(6, dtype=np.float32).reshape(2, 3)
    assert tw.compile(model, cache=False)(x, 3).tolist() == [7, 5, 7]


@pytest.mark.parametrize(
    ("sizes", "attributes"), [("a, b, c", ""), ("a, open", ""), ("c, ab", "<allowzero=1>")]
)
def test_a_size_that_cannot_be_a_code_assumes_nothing(sizes, attributes):
    assert not read(reshape_to(sizes, attributes)).guards


@pytest.mark.parametrize(
    "body",
    [
        "m = Mul(n, large) i = Cast<to=6>(m) y = Cast<to=7>(i)",
        "i = Cast<to=6>(n) f = Cast<to=6>(large) m = Mul(i, f) s = Cast<to=6>(ten) y = Mod(m, s)",
        "a = Mul(n, n) b = Mul(a, a) c = Mul(b, b) d = Mul(c, c) y = Mod(d, large)",
    ],
)
def test_a_hash_of_a_size_wraps(body):
    constants = "<int64[1] large = {1000000007}, int64[1] ten = {10}>"
    model = parse(f"(float[k] x) => (y) {constants} {{ n = Shape(x) {body} }}")
    feed = {"x": np.zeros(199, np.float32)}
    assert tw.compile(model, cache=False).run(feed)["y"] == run_peer(model, feed)[0]


def test_a_size_that_overflows_i32_is_refused():
    model = parse("""(float[k] x) => (y) <int32[1] ten = {10}> {
        n = Shape(x) i = Cast<to=6>(n) m = Mul(i, i) y = Mod(m, ten)
    }""")
    compiled = tw.compile(model, cache=False)
    assert compiled(np.zeros(46_339, np.float32)) == 1
    with pytest.raises(tw.InputError, match="2147488281 does not fit in int32"):
        compiled(np.zeros(46_341, np.float32))
