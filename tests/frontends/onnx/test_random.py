"""The random operators: their distributions, and which draws may repeat."""

import math

import numpy as np
import onnxruntime
import pytest

import tilewright as tw
from tests.frontends.onnx.support import Fed, parse, run, single

COUNT = 100_000
ZEROS = np.zeros(COUNT, np.float32)


def distance(samples, cdf):
    """Kolmogorov's statistic, scaled: the right distribution exceeds 2 once in 1,500 seeds."""
    ordered = np.sort(samples.astype(np.float64).ravel())
    steps = np.linspace(0, 1, ordered.size)
    return np.abs(np.vectorize(cdf)(ordered) - steps).max() * math.sqrt(ordered.size)


@pytest.mark.parametrize(("code", "dtype"), [(1, np.float32), (11, np.float64)])
def test_distributions(code, dtype):
    model = parse(f"""(float[n] x) => (u, g) {{
        u = RandomUniform<shape = [100, 300], low = -1.0, high = 3.0, seed = 1.0, dtype = {code}>()
        g = RandomNormalLike<mean = 5.0, scale = 2.0, seed = 1.0, dtype = {code}>(x)
    }}""")
    uniform, normal = tw.compile(model)(ZEROS)
    assert uniform.shape == (100, 300) and uniform.dtype == normal.dtype == dtype
    assert distance(uniform, lambda x: (x + 1) / 4) < 2
    assert distance(normal, lambda x: (1 + math.erf((x - 5) / 2 / math.sqrt(2))) / 2) < 2
    assert abs(np.corrcoef(normal[1:], normal[:-1])[0, 1]) < 0.02
    for native, interpreted in zip((uniform, normal), run(model, {"x": ZEROS}), strict=True):
        np.testing.assert_allclose(native, interpreted, atol=1e-5)


def test_half_precision_stays_below_the_upper_limit():
    model = parse("(float[n] x) => (y) { y = RandomUniformLike<dtype = 10>(x) }")
    drawn = tw.compile(model)(ZEROS)
    assert drawn.dtype == np.float16 and 0 <= drawn.min() < 0.01 < 0.99 < drawn.max() < 1


def test_bernoulli_gives_one_with_the_given_probability():
    model = parse("(float[3, n] p) => (y) { y = Bernoulli<seed = 2.0, dtype = 9>(p) }")
    never, seldom, always = tw.compile(model)(ZEROS + np.float32([[0], [0.2], [1]]))
    assert not never.any() and always.all() and abs(seldom.mean() - 0.2) < 0.01


@pytest.mark.parametrize("seed", ["", "<seed = 3.0>"])
def test_nodes_and_trips_never_share_a_stream_and_only_a_seed_repeats_a_run(seed):
    model = parse(f"""(float[n] x) => (a, b, c) <int64 trips = {{3}}> {{
        a = RandomUniformLike{seed}(x)
        b = RandomUniformLike{seed}(x)
        c = Loop(trips, "") <body = g (i, go) => (go, item) {{ item = RandomUniformLike{seed}(x) }}>
    }}""")
    compiled = tw.compile(model)
    first, second = (np.vstack(compiled(ZEROS)) for _ in range(2))
    assert np.abs(np.corrcoef(first) - np.eye(5)).max() < 0.03
    assert np.array_equal(first, second) == bool(seed)
    assert np.array_equal(first, np.vstack(run(model, {"x": ZEROS}))) == bool(seed)


@pytest.mark.parametrize("home", [tw, onnxruntime])
def test_in_a_session_a_seeds_draws_go_on_and_set_seed_decides_the_others(home):
    source = parse("""(float[n] x) => (a, b, c, d) <int64 trips = {2}, bool yes = {1}> {
        a = RandomUniformLike<seed = 3.0>(x)  b = RandomUniformLike(x)  c = RandomUniformLike(x)
        d = Loop(trips, yes) <body = g (int64 i, bool go) => (on, item) {
            on = Identity(go)  item = RandomUniformLike(x)
        }>
    }""").SerializeToString()

    def two_runs(seed):
        onnxruntime.set_seed(seed)
        session = home.InferenceSession(source)
        return np.stack([np.vstack(session.run(None, {"x": ZEROS})) for _ in range(2)])

    first, same, other = map(two_runs, (1, 1, 1000))
    assert np.array_equal(first, same) and np.array_equal(first[:, 0], other[:, 0])
    assert np.abs(first[0, 0] - first[1, 0]).mean() > 0.3
    if home is tw:  # ONNX Runtime's own generators are too simple for this.
        draws = np.vstack([*first, *other[:, 1:]])
        assert np.abs(np.corrcoef(draws) - np.eye(18)).max() < 0.03


def test_multinomial_draws_each_class_as_often_as_it_should():
    chances = np.float32([[0.1, 0, 0.6, 0.3], [0, 0.5, 0.5, 0]])
    with np.errstate(divide="ignore"):
        case = single("Multinomial", Fed(np.log(chances) + 500), sample_size=20000, seed=1.0)
    (samples,) = run(*case)
    assert samples.dtype == np.int32
    shares = np.stack([np.bincount(row, minlength=4) for row in samples]) / 20000
    np.testing.assert_allclose(shares, chances, atol=0.015)
    assert not shares[chances == 0].any()


def test_dropout_drops_only_in_training():
    x = np.full(20000, 3, np.float32)
    model, feed = single("Dropout", Fed(x), np.float32(0.25), Fed(np.True_), outputs=2, seed=1)
    y, kept = run(model, feed)
    assert abs(kept.mean() - 0.75) < 0.015
    np.testing.assert_array_equal(y, 4 * kept)
    y, kept = run(model, feed | {"x2": np.False_})
    assert kept.all()
    np.testing.assert_array_equal(y, x)
