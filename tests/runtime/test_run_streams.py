"""Streams that share steps and pages, against the same streams run alone and never copied."""

import ctypes
import logging
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from onnx import helper, numpy_helper

import tilewright as tw
from tests.checkpoints import llama_logits, llama_weights, write_folder
from tests.decoders import STATE, decoder
from tests.frontends.onnx.support import parse, weights
from tests.support import assert_close
from tilewright.runtime.abi import PAGE

X = weights(3, 700, 32)
IDS = np.random.default_rng(0).integers(0, 50, (1, 700))
slow = pytest.mark.slow


@cache
def streaming(spelling, precision=None, window=None):
    source = decoder(spelling)
    if window:
        for name, value in ("local_window_size", window), ("sliding_window_cache", 1):
            source.graph.node[-1].attribute.append(helper.make_attribute(name, value))
    return tw.compile(source, state=STATE, precision=precision, threads=2)


def assert_same_bits(ours, theirs):
    assert list(ours) == list(theirs)
    for name, array in ours.items():
        np.testing.assert_array_equal(array, theirs[name], strict=True)


def assert_company_changes_nothing(model, feed_of, steps=14):
    """Streams come, go, fork and are cut back. Each has a twin that does all of it alone."""
    rng, streams, twins, feeds = np.random.default_rng(0), [], [], []
    for step in range(steps):
        if len(streams) < 4 or step % 3 == 0:
            streams, twins, feeds = (
                [*streams, model.stream()],
                [*twins, model.stream()],
                [*feeds, []],
            )
        if step > 3 and feeds[i := rng.integers(len(streams))]:
            past = feeds[i][: rng.integers(len(feeds[i])) + 1]
            streams, twins, feeds = (
                [*streams, streams[i].copy()],
                [*twins, model.stream()],
                [*feeds, past],
            )
            for feed in past:
                twins[-1].run(feed)
            streams[-1].truncate(twins[-1].length)
        chosen = [i for i in rng.permutation(len(streams)) if streams[i].length < 400][:9]
        for i in chosen:
            count = rng.choice([1, 1, 1, 1, 2, 5, 20, 47, 127])
            feeds[i].append(feed_of(rng.integers(500), count))
        results = model.run_streams([streams[i] for i in chosen], [feeds[i][-1] for i in chosen])
        for i, result in zip(chosen, results, strict=True):
            assert_same_bits(result, twins[i].run(feeds[i][-1]))
    for stream, twin in zip(streams, twins, strict=True):
        assert_same_bits(stream.state(), twin.state())


def features(start, count):
    return {"x": X[:1, start : start + count]}


def tokens(start, count):
    return {"input_ids": IDS[:, start : start + count]}


@pytest.mark.parametrize(
    ("spelling", "precision", "window"),
    [
        ("standard", None, None),
        ("grouped", None, None),
        pytest.param("grouped", 16, None, marks=slow),
        pytest.param("grouped", None, 150, marks=slow),
        pytest.param("spelled out", 8, None, marks=slow),
    ],
)
def test_onnx_decoders(spelling, precision, window):
    assert_company_changes_nothing(streaming(spelling, precision, window), features)


@pytest.mark.parametrize(
    ("precision", "more"),
    [
        (4, {}),
        pytest.param(None, {"model_type": "mistral", "sliding_window": 140}, marks=slow),
        pytest.param(8, {}, marks=slow),
    ],
)
def test_checkpoints_from_a_saved_file(tmp_path, precision, more):
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "max_position_embeddings": 999}
    folder = write_folder(tmp_path / "model", llama_weights(), **heads, **more)
    tw.compile(folder, precision=precision, outputs=["logits[:, -1]"]).save(tmp_path / "m.tw")
    assert_company_changes_nothing(tw.load(tmp_path / "m.tw", threads=2), tokens)


@slow
def test_streams_in_step_give_the_logits_of_a_numpy_decoder(tmp_path):
    model = tw.compile(write_folder(tmp_path, llama_weights()))
    streams = [model.stream() for _ in range(60)]
    model.run_streams(streams, [tokens(i, 1 + i % 7) for i in range(60)])
    results = model.run_streams(streams, [tokens(i + 1 + i % 7, 1) for i in range(60)])
    for i, result in enumerate(results):
        expected = llama_logits(llama_weights(), IDS[0, i : i + 2 + i % 7])[-1:]
        assert_close(result["logits"][0], expected.astype(np.float32), 1e-4)


@pytest.mark.parametrize("precision", [None, pytest.param(8, marks=slow)])
def test_joint_products_of_several_parts_panels_and_blocks_of_k(precision):
    source = parse("""(float[1, s, 1800] x, float[1, 300] h) => (y, z, next) {
        gate = MatMul(x, a)  up = MatMul(x, b)  z = MatMul(x, c)
        both = Mul(gate, up)  y = Add(both, h)  next = Cos(h)
    }""")
    a, b, c = np.split(weights(1800, 620) / 32, [300, 600], 1)
    source.graph.initializer.extend(map(numpy_helper.from_array, [a, b, c], "abc"))
    model, x = tw.compile(source, state={"next": "h"}, precision=precision), weights(1, 90, 1800)
    feeds = [{"x": x[:, i : i + n]} for i, n in enumerate([1, 0, 3, 60, 1, 30, 17, 1, 47, 1])]
    results = model.run_streams([model.stream() for _ in feeds], feeds)
    for result, feed in zip(results, feeds, strict=True):
        assert_same_bits(result, model.run(feed))
    assert_close(results[2]["y"], (x[:, 2:5] @ a) * (x[:, 2:5] @ b), 0.05 if precision else 1e-5)


def test_each_stream_picks_its_own_weights_from_a_stack():
    source = parse("""(float[1, s, 32] x, float[1, 32] h) => (y, next) {
        first = Shape<start = 1, end = 2>(x)  one = Constant<value_ints = [1]>()
        three = Constant<value_ints = [3]>()  start = Mod(first, three)  end = Add(start, one)
        w = Slice(stack, start, end)  y = MatMul(x, w)  next = Cos(h)
    }""")
    source.graph.initializer.append(numpy_helper.from_array(stack := weights(3, 32, 40), "stack"))
    model, lengths = tw.compile(source, state={"next": "h"}), [1, 2, 3]
    results = model.run_streams(
        [model.stream() for _ in lengths], [features(0, n) for n in lengths]
    )
    for n, result in zip(lengths, results, strict=True):
        assert_close(result["y"], X[:1, :n] @ stack[n % 3])


def test_wrong_use_leaves_every_stream_as_it_was():
    model, other = streaming("standard"), streaming("grouped").stream()
    a, b, twin, good = model.stream(), model.stream(), model.stream(), features(0, 3)
    for stream in a, twin:
        stream.run(good)
    wrong = {
        "stream 0 is given twice, again as stream 2": ([a, b, a], [good] * 3),
        "stream 1 belongs to another model": ([a, other], [good] * 2),
        "2 streams, but 1 feeds": ([a, b], [good]),
        "stream 1 is a NoneType": ([a, None], [good] * 2),
        "a list of feeds, not list and dict": ([a], good),
        "stream 1: .*'x' is missing": ([a, b], [good, {}]),
        "stream 2: .*size 7 on axis 2": ([a, b, twin], [good, good, {"x": weights(1, 2, 7)}]),
    }
    for message, arguments in wrong.items():
        with pytest.raises(tw.InputError, match=message):
            model.run_streams(*arguments)
    with b._alone(), pytest.raises(tw.Error, match="stream 1: the stream is in use"):
        model.run_streams([a, b], [good] * 2)
    with pytest.raises(tw.Error, match="timeout of 1e-09"):
        model.run_streams([a, b], [features(0, 600)] * 2, timeout=1e-9)
    assert (a.length, b.state(), model.run_streams([], [])) == (3, {}, [])
    assert_same_bits(model.run_streams([b, a], [good] * 2)[1], twin.run(good))


def test_a_stream_may_be_fed_its_state_and_have_a_batch():
    model = streaming("standard")
    first, second, twin = (model.stream() for _ in range(3))
    twin.run({"x": X[:, :9]})
    feed = {"x": X[:, 9:10]}
    _, result = model.run_streams([first, second], [features(0, 2), feed | twin.state()])
    assert_same_bits(result, twin.run(feed))
    assert_same_bits(second.state(), twin.state())


@cache
def rewinding():
    """Its last step looks up `word`, which fails if that is out of range."""
    source = parse("""(float[n, s, 32] q, float[n, s, 16] k, float[n, 1, p, 16] keys,
        float[n, 1, p, 16] values, int32[n] lasts, int32 total, int64 word)
        => (y, all_keys, all_values) {
        o, all_keys, all_values = com.microsoft.GroupQueryAttention<
            num_heads = 2, kv_num_heads = 1>(q, k, k, keys, values, lasts, total)
        y = Gather<axis = 2>(o, word)
    }""")
    source.opset_import.add(domain="com.microsoft", version=1)
    return tw.compile(source, state=STATE)


@pytest.mark.parametrize("is_copied", [False, True])
def test_a_call_that_fails_after_it_has_rewound_leaves_the_cache_alone(is_copied):
    def feed(x, end, word=0, total=None):
        sizes = {"lasts": np.int32([end - 1]), "total": np.int32(total or end)[...]}
        return {"q": x, "k": x[..., :16], "word": word, **sizes}

    model, spoiled = rewinding(), np.full((1, 20, 32), np.nan, np.float32)
    stream, twin, other = (model.stream() for _ in range(3))
    for each in stream, twin:
        each.run(feed(X[:1, :140], 140))
    copies = [stream.copy()] if is_copied else []
    with pytest.raises(tw.InputError, match="out of range"):
        stream.run(feed(spoiled, 130, 99))
    with pytest.raises(tw.InputError, match=r"stream 1: .*out of range"):
        model.run_streams([stream, other], [feed(spoiled, 150), feed(spoiled, 20, 99)])
    for each in stream, *copies:
        assert_same_bits(each.state(), twin.state())
    last = feed(X[1:2, :2], 100, total=160)  # It reaches what the failures wrote beyond the end.
    assert_same_bits(stream.run(last), twin.run(last))
    assert_same_bits(stream.state(), twin.state())
    assert not stream.state()["keys"][:, :, 140:].any()
    for each in copies:
        np.testing.assert_array_equal(each.state()["keys"][0, 0], X[0, :140, :16])


def pages_of(stream):
    held = stream._store.record.held[stream._plan.slots["keys"]]
    table = (ctypes.c_uint64 * held.pages).from_address(held.tensor.data)
    return set(table) - {0}


def test_copies_and_beams_hold_their_common_past_once():
    model = streaming("standard")
    stream, twin = model.stream(), model.stream()
    stream.run(features(0, 4 * PAGE + 5))
    copies = [stream.copy() for _ in range(5)]
    model.run_streams(copies, [features(i, 1) for i in range(5)])
    assert len(pages_of(stream).union(*map(pages_of, copies))) == 5 + 5
    stream.select([0, 0, 0])
    twin.run({"x": X[[0, 0, 0], : 4 * PAGE + 5]})
    for order in [2, 0, 0], [1, 1, 2]:
        assert_same_bits(stream.run({"x": X[:, -1:]}), twin.run({"x": X[:, -1:]}))
        assert len(pages_of(stream)) == 4 + 3
        stream.select(order)
        twin, past = model.stream(), {name: x[order] for name, x in twin.state().items()}
        twin.run({"x": X[:, :0], **past})
    assert_same_bits(stream.state(), twin.state())
    stream.truncate(PAGE)
    assert len(pages_of(stream)) == 1


MERGED = """(float[n, s, 32] x, bool again, float[n, 2, p, 16] past_own, float[n, e, 32] past_cross)
    => (y, present_own, present_cross) <int64[4] form = {0, 0, 2, 16}> {
    y, present_own, present_cross = If(again) <
        then_branch = t () => (a, b, c) {
            q = MatMul(x, w)  r = Reshape(q, form)  k = Transpose<perm = [0, 2, 1, 3]>(r)
            b = Concat<axis = 2>(past_own, k)
            own = Attention(k, b, b)
            heard = ReduceSum(past_cross)  first = Squeeze(heard)
            a = Add(own, first)
            c = Constant<value = float[0, 1, 32] {}>() },
        else_branch = e () => (a, b, c) {
            q = MatMul(x, w)  r = Reshape(q, form)  b = Transpose<perm = [0, 2, 1, 3]>(r)
            a = Attention(b, b, b)
            c = Mul(q, q) }>
}"""


@pytest.mark.parametrize("precision", [None, pytest.param(16, marks=slow)])
def test_a_merged_decoder_keeps_its_cache_in_place(precision):
    source = parse(MERGED, opset=23)
    source.graph.initializer.append(numpy_helper.from_array(weights(32, 32) / 8, "w"))
    model, plain = tw.compile(source, state="auto", precision=precision), tw.compile(source)
    assert [bool(x.room) for x in model._interface.state] == [True, False]
    empty = {"past_own": np.zeros((1, 2, 0, 16), "f"), "past_cross": np.zeros((1, 0, 32), "f")}
    streams, states = [model.stream(), model.stream()], [empty, empty]
    turns = [(False, 3), (False, 130), (True, 1), (True, 1), (False, 2), (True, 9), (True, 1)]
    for step in range(6):
        feeds = [{"again": again, **features(step, n)} for again, n in turns[step : step + 2]]
        kept, before = streams[0].copy(), streams[0].state()
        for i, result in enumerate(model.run_streams(streams, feeds)):
            y, own, cross = plain.run(feeds[i] | states[i]).values()
            cross = states[i]["past_cross"] if feeds[i]["again"] else cross
            states[i] = {"past_own": own, "past_cross": cross}
            for ours, theirs in zip(
                [result["y"], *streams[i].state().values()], [y, own, cross], strict=True
            ):
                assert_close(ours, theirs, 2e-3 if precision else 1e-5)
        assert_same_bits(kept.state(), before)


def test_a_loop_and_a_size_from_data_are_right_and_explained():
    source = parse("""(float[s, 1, 8] x, float[1, 1, 8] h) => (y, next) {
        z = MatMul(x, w)  r = Relu(z)  found = NonZero(r)  kept = Cast<to = 1>(found)
        all, next = RNN<hidden_size = 8>(z, u, u, , , h)
        count = ReduceSum<keepdims = 0>(kept)
        y = Add(all, count)
    }""")
    source.graph.initializer.extend(
        map(numpy_helper.from_array, [weights(8, 8), weights(1, 8, 8)], "wu")
    )
    model = tw.compile(source, state={"next": "h"})
    streams, twins = ([model.stream() for _ in range(3)] for _ in range(2))
    for step in range(2):
        feeds = [{"x": X[i, step : 2 + 3 * i, None, :8]} for i in range(3)]
        for result, twin, feed in zip(model.run_streams(streams, feeds), twins, feeds, strict=True):
            assert_same_bits(result, twin.run(feed))
    remarks = [
        x for x in tw.explain(source, state={"next": "h"}).remarks if x.pass_name == "streams"
    ]
    assert any(x.status == "missed" and "read from a tensor" in x.message for x in remarks)
    (shared,) = [
        x for x in tw.explain(decoder("grouped"), state=STATE).remarks if x.pass_name == "streams"
    ]
    assert shared.status == "applied"


def test_streams_that_need_different_variants_take_turns(caplog):
    source = parse("""(float[n, 3] x, float[n, 3] bias, float[n, 3] h) => (y, next) {
        y = Add(x, bias)
        next = Cos(h)
    }""")
    model, x = tw.compile(source, state={"next": "h"}, strict=False), weights(2, 3)
    streams = [model.stream(), model.stream()]
    with caplog.at_level(logging.INFO, "tilewright"):
        results = model.run_streams(streams, [{"x": x, "bias": x}, {"x": x, "bias": x[:1]}])
    assert "one after another" in caplog.text
    assert_close(np.stack([result["y"] for result in results]), np.stack([x + x, x + x[:1]]))
    for stream in streams:
        assert_close(stream.state()["h"], np.ones_like(x))


def test_code_that_cannot_share_steps_takes_turns_and_fails_as_one(caplog):
    executable = streaming("standard")._executable
    model = tw.Model(
        replace(executable, declared=replace(executable.interface, shares_steps=False))
    )
    a, b = model.stream(), model.stream()
    with caplog.at_level(logging.INFO, "tilewright"), pytest.raises(tw.Error, match="stream 1"):
        model.run_streams([a, b], [features(0, 2), {}])
    assert a.length == 0 and "an earlier release" in caplog.text
    assert_same_bits(model.run_streams([a, b], [features(0, 2)] * 2)[1], model.run(features(0, 2)))
