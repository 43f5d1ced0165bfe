"""Guards and variants: models that no one piece of code serves."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest

import tilewright as tw
from tests.frontends.onnx.support import parse, run_peer, weights
from tests.support import assert_close
from tilewright import pipeline
from tilewright.runtime import variants

SUM = "(float[n, 3] x, int64[1] axes) => (float[?] y) { y = ReduceSum<keepdims = 0>(x, axes) }"


@pytest.fixture
def compiles(monkeypatch, tmp_path):
    """The programs that have been compiled, from an empty cache."""
    programs, real = [], pipeline.lower

    def recording(program, *options):
        programs.append(program)
        return real(program, *options)

    monkeypatch.setenv("TILEWRIGHT_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(pipeline, "lower", recording)
    return programs


def test_each_value_is_compiled_once_for_all_threads_and_sizes(compiles):
    model = tw.compile(parse(SUM))
    assert isinstance(model, tw.Model) and "'axes'" in repr(model)
    assert [spec.shape for spec in (*model.inputs, *model.outputs)] == [("n", 3), (1,), ("?",)]

    def call(n):
        x = weights(n, 3)
        assert_close(model(x, [n % 2]), x.sum(n % 2))
        assert_close(model.run({"axes": np.int32([n % 2]), "x": x})["y"], x.sum(n % 2))

    with ThreadPoolExecutor(4) as callers:
        list(callers.map(call, range(1, 17)))
    assert len(compiles) == 2


def test_the_variant_unused_the_longest_is_dropped(compiles, monkeypatch):
    monkeypatch.setattr(variants, "MOST_VARIANTS", 2)
    model, counts = tw.compile(parse(SUM), cache=False), []
    for axis in (-2, 0, 1, 0, -1, 0, 1, -2):
        model(weights(2, 3), [axis])
        counts.append(len(compiles))
    assert counts == [1, 2, 3, 3, 4, 4, 5, 5]


def test_further_inputs_are_found_and_the_file_is_not_needed_again(tmp_path):
    source = parse("""(bool c, float[2, 3] x, int64[1] axes) => (y) {
        wide = If(c) <
            then_branch = t () => (p) { k = Constant<value_ints = [0]>()  p = Unsqueeze(x, k) },
            else_branch = e () => (p) { p = Identity(x) }>
        y = Unsqueeze(wide, axes)
    }""")
    onnx.save(source, tmp_path / "m.onnx")
    model = tw.compile(tmp_path / "m.onnx")
    (tmp_path / "m.onnx").unlink()
    shapes = [model(c, weights(2, 3), [i]).shape for c, i in ((True, 2), (False, 2), (False, 1))]
    assert shapes == [(1, 2, 1, 3), (2, 3, 1), (2, 1, 3)]


@pytest.mark.parametrize(
    ("axes", "message"),
    [([5], "axis 5 is out of range"), ([0, 1], "input 'axes'"), ([0.5], "must be int64")],
)
def test_a_bad_value_is_a_bad_call(axes, message):
    with pytest.raises(tw.InputError, match=message):
        tw.compile(parse(SUM))(weights(2, 3), axes)


def test_a_saved_model_holds_the_variants_so_far_and_names_the_guard(tmp_path):
    model, x = tw.compile(parse(SUM)), weights(2, 3)
    with pytest.raises(tw.UnsupportedError, match=r"cannot be saved.*'axes'"):
        model.save(tmp_path / "m.tw")
    assert not list(tmp_path.iterdir())
    model(x, [0]), model(x, [1])
    model.save(tmp_path / "m.tw")
    for copy in tw.load(tmp_path / "m.tw"), pickle.loads(pickle.dumps(model)):
        for axis in (1, 0):
            assert_close(copy(x, [axis]), x.sum(axis))
        with pytest.raises(tw.InputError, match=r"input 'axes' is \[0\]"):
            copy(x, [-1])


SQUEEZE_IF_ONE = """{
    one = Constant<value_ints = [1]>()
    size = Shape<start = 1, end = 2>(x)
    is_one = Equal(size, one)
    y = If(is_one) <then_branch = t () => (p) { p = Squeeze(x, one) },
                    else_branch = e () => (p) { p = Identity(x) }>
}"""
OPTIONAL_BIAS = """(float[n] x, optional(float[n]) bias) => (y) {
    is_there = OptionalHasElement(bias)
    y = If(is_there) <then_branch = t () => (p) { b = OptionalGetElement(bias)  p = Add(x, b) },
                      else_branch = e () => (p) { p = Identity(x) }>
}"""
APART = "(float[{0}, {0}] x) => (y) {{ y = Transpose(x) }}"

CASES = {
    "a frame and a smaller state": (
        "(float[height, width] x, float[height, width] h) => (y) { y = Add(x, h) }",
        [{"x": (8, 8), "h": (8, 8)}, {"x": (8, 8), "h": (1, 1)}],
    ),
    **{
        f"axes named {name}": (APART.format(name), [{"x": (5, 7)}, {"x": (3, 3)}])
        for name in ("None", "unk", "N", "dynamic")
    },
    "a squeeze in an If": (
        f"(float[a, b, 2, c, 2] x) => (y) {SQUEEZE_IF_ONE}",
        [{"x": (2, 1, 2, 3, 2)}, {"x": (2, 3, 2, 3, 2)}],
    ),
    "a squeeze of input sizes": (
        "(float[a, 1, b] x) => (y) { y = Squeeze(x) }",
        [{"x": (2, 1, 3)}, {"x": (1, 1, 3)}, {"x": (2, 1, 1)}, {"x": (1, 1, 1)}],
    ),
    "a squeeze of what data decides": (
        "(float[n] x) => (y) { found = NonZero(x)  y = Squeeze(found) }",
        [{"x": np.float32(x)} for x in ([0, 1, 2], [0, 1, 0], [0, 0, 0], [5])],
    ),
    "only a size of 1 makes sense": (
        "(float[n, 2, 3] x) => (y) { m = Squeeze(x)  y = Transpose<perm = [1, 0]>(m) }",
        [{"x": (1, 2, 3)}],
    ),
    "no rank": (
        "(float[] x, float[3, 2] w) => (y) { y = MatMul(x, w) }",
        [{"x": (4, 3), "w": (3, 2)}, {"x": (2, 4, 3), "w": (3, 2)}],
    ),
    "an initialiser that is fed": (
        "(float[n] x, float[1] gain = {2}) => (y) { y = Mul(x, gain) }",
        [{"x": (3,)}, {"x": (3,), "gain": (1,)}],
    ),
    "an optional bias": (OPTIONAL_BIAS, [{"x": (3,)}, {"x": (3,), "bias": (3,)}]),
    "a vector of one for a scalar": (
        "(float x) => (y) { y = Neg(x) }",
        [{"x": ()}, {"x": (1,)}],
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_a_session_gives_the_peers_answers(name, compiles):
    source, counts = parse(CASES[name][0]), []
    session = tw.InferenceSession(source.SerializeToString())
    for _ in range(2):
        for given in CASES[name][1]:
            feed = {k: weights(*x) if isinstance(x, tuple) else x for k, x in given.items()}
            assert_close(*session.run(None, feed), *run_peer(source, feed))
        counts.append(len(compiles))
    assert counts[0] == counts[1] <= len(CASES[name][1])


MERGED = """(float[b, n, 4] states, float[b, n, 4] cache, float[b, n, 1] mask, bool later) => (y) {
    keys = If(later) <then_branch = t () => (p) { p = Identity(cache) },
                      else_branch = e () => (p) { p = Tanh(states) }>
    y = Mul(keys, mask)
}"""
ORDINARY = {
    "a merged decoder": (
        MERGED,
        [
            {"states": (2, 5, 4), "cache": (2, n, 4), "mask": (2, 5, 1), "later": np.array(n == 5)}
            for n in (0, 1, 5)
        ],
    ),
    "one name for all that varies": (
        "(float[None, None] x, float[None, None] z) => (y) { y = Add(x, z) }",
        [{"x": (2, 5), "z": (2, 5)}],
    ),
}


@pytest.mark.parametrize("name", ORDINARY)
def test_a_session_is_ready_for_its_ordinary_calls(name, compiles):
    source = parse(ORDINARY[name][0])
    session = tw.InferenceSession(source.SerializeToString())
    for given in ORDINARY[name][1]:
        feed = {k: weights(*x) if isinstance(x, tuple) else x for k, x in given.items()}
        assert_close(*session.run(None, feed), *run_peer(source, feed))
    assert len(compiles) == 1
    declared = [
        [x.dim_param or x.dim_value for x in y.type.tensor_type.shape.dim]
        for y in source.graph.input
    ]
    assert [x.shape for x in session.get_inputs()] == declared


def test_a_branch_is_compiled_as_if_its_namesakes_were_equal():
    source = parse("""(float[b, 1, 8] q, float[b, n, 8] states, float[b, n, 8] cache,
                       float[b, 1, n] mask, bool later) => (y) {
        y = If(later) <then_branch = t () => (p) {
            k = Transpose<perm = [0, 2, 1]>(cache)  s = MatMul(q, k)  m = Add(s, mask)
            w = Softmax(m)  p = MatMul(w, cache)
        }, else_branch = e () => (p) { p = MatMul(mask, states) }>
    }""")
    assert tw.explain(source, strict=False).raised == {"attention": 1}
    model = tw.compile(source, strict=False)
    for later, cached, masked in (False, 0, 5), (True, 5, 5), (True, 5, 1), (False, 0, 5):
        feed = {"q": weights(2, 1, 8), "states": weights(2, 5, 8), "later": np.array(later)}
        feed |= {"cache": weights(2, cached, 8), "mask": weights(2, 1, masked)}
        assert_close(model.run(feed)["y"], *run_peer(source, feed))


def test_compile_is_strict_by_default_and_never_lists_an_initialiser():
    with pytest.raises(tw.InputError, match="strict=False"):
        tw.compile(parse(APART.format("n")))(weights(5, 7))
    with pytest.raises(tw.InputError, match="strict=False"):
        tw.compile(parse("(float x) => (y) { y = Neg(x) }"))(weights(1))
    model = tw.compile(parse(CASES["an initialiser that is fed"][0]))
    assert [spec.name for spec in model.inputs] == ["x"]
    assert model.run({"x": [1.0], "gain": [5.0]})["y"] == 5 and model([1.0]) == 2


def test_a_call_that_no_variant_accepts_compiles_once(compiles):
    model = tw.compile(parse(CASES["a frame and a smaller state"][0]), strict=False)
    for _ in range(2):
        with pytest.raises(tw.InputError, match="do not broadcast"):
            model(weights(8, 8), weights(3, 3))
    assert len(compiles) == 2


def test_no_name_can_pass_a_bad_call_off_as_a_broken_guard(compiles):
    source = parse("(float[a, 1, b] x, float[3] z) => (y, w) { y = Squeeze(x)  w = Neg(z) }")
    guard, *_ = tw.compile(source)._executable.guards
    name = source.graph.input[1].name = source.graph.node[1].input[0] = guard.refusal
    with pytest.raises(tw.InputError, match="has size 4 on axis 0"):
        tw.compile(source).run({"x": weights(2, 1, 3), name: weights(4)})
    assert len(compiles) == 2


def test_partial_pins():
    source = parse("(float[a, b, c] x, float[a, d] z) => (y, w) { y = Neg(x)  w = Neg(z) }")
    model = tw.compile(source, shapes={"x": (1, "n", None), "z": (None, "n")})
    assert [spec.shape for spec in model.inputs] == [(1, "n", "c"), (1, "n")]


def with_weights(text, path):
    source, w = parse(text), weights(600, 600)
    source.graph.initializer.append(onnx.numpy_helper.from_array(w, "w"))
    onnx.save(source, path, save_as_external_data=True, location="w.bin")
    return w


@pytest.mark.parametrize("cache", [True, False])
@pytest.mark.parametrize("fate", ["rewritten", "cut", "gone"])
def test_what_happens_to_the_files_changes_no_answer(tmp_path, fate, cache):
    always = "(float[600] x, int64[1] a) => (y) { p = Mul(x, w)  y = ReduceMax(p, a) }"
    w = with_weights(always, tmp_path / "always.onnx")
    (tmp_path / "w.bin").unlink()
    with_weights("(float[n, n, 600] x) => (y) { y = MatMul(x, w) }", tmp_path / "seldom.onnx")
    always, seldom = (
        tw.compile(tmp_path / f"{x}.onnx", strict=False, cache=cache) for x in ("always", "seldom")
    )
    if fate == "gone":
        (tmp_path / "w.bin").unlink()
    else:
        (tmp_path / "w.bin").write_bytes(bytes(w.nbytes if fate == "rewritten" else 0))
    assert_close(always(w[0], [0]), (w[0] * w).max(0, keepdims=True))
    assert_close(seldom(weights(2, 2, 600)), weights(2, 2, 600) @ w)
    with pytest.raises(tw.Error, match=r"has changed or is gone|'w.bin' is missing"):
        seldom(weights(2, 3, 600))


def test_variants_share_their_weights_and_the_cache(tmp_path, compiles):
    w = with_weights("(float[n, n, 600] x) => (y) { y = MatMul(x, w) }", tmp_path / "m.onnx")
    for _ in range(2):
        model = tw.compile(tmp_path / "m.onnx", strict=False)
        assert_close(model(weights(2, 3, 600)), weights(2, 3, 600) @ w)
    model.save(tmp_path / "m.tw")
    assert len(compiles) == 2 and (tmp_path / "m.tw").stat().st_size < 1.2 * w.nbytes
    assert_close(tw.load(tmp_path / "m.tw")(weights(3, 2, 600)), weights(3, 2, 600) @ w)
