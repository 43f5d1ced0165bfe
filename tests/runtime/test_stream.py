"""Streams, against plain calls of the same model and against ONNX Runtime."""

import pickle
from dataclasses import replace
from functools import cache
from itertools import pairwise

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper

import tilewright as tw
from tests.decoders import EMPTY, SPELLINGS, STATE, decoder
from tests.frontends.onnx.support import parse, run_peer, weights
from tests.support import assert_close
from tilewright.frontends import read
from tilewright.ir import ops
from tilewright.ir.interpreter import interpret
from tilewright.options import Options
from tilewright.passes.context import Context
from tilewright.pipeline import run_passes
from tilewright.reports.accuracy import l2_error
from tilewright.runtime import cpu

X = weights(2, 600, 32)
each_spelling = pytest.mark.parametrize("spelling", SPELLINGS)


@cache
def streaming(spelling, precision=None):
    return tw.compile(decoder(spelling), state=STATE, precision=precision)


def whole(spelling, x):
    """The result, the keys and the values of one pass."""
    empty = np.zeros((len(x), 1, 0, 16), np.float32)
    return run_peer(decoder(spelling), {"x": x, "keys": empty, "values": empty})


def after(spelling, length):
    stream = streaming(spelling).stream()
    stream.run({"x": X[:, :length]})
    return stream


def assert_goes_on(stream, spelling, x):
    """The stream has seen all of `x` but its last position."""
    y, keys, values = whole(spelling, x)
    assert_close(stream.run({"x": x[:, -1:]})["y"], y[:, -1:])
    assert stream.length == x.shape[1]
    assert_close(stream.state()["keys"], keys)
    assert_close(stream.state()["values"], values)


@each_spelling
def test_steps_match_one_pass_as_the_cache_outgrows_its_room(spelling):
    model, x = streaming(spelling), X[:1]
    assert [spec.name for spec in (*model.inputs, *model.outputs)] == ["x", "y"]
    stream = model.stream()
    steps = [stream.run({"x": piece})["y"] for piece in np.split(x, [19, 20, 21, 280, 281], 1)]
    assert_close(np.concatenate(steps, 1), whole(spelling, x)[0])
    assert_close(model(x[:, :19]), steps[0])


@each_spelling
def test_a_step_appends_and_copies_nothing_old(spelling):
    program = read(decoder(spelling), Options(state=STATE))
    run_passes(program, Context.of(Options()), ["state"])
    kinds = [type(node.op) for node in program.graph.nodes()]
    assert kinds.count(ops.Append) == 2 and not {ops.Concat, ops.Gather} & set(kinds)
    buffer = np.ones((2, 1, 9, 16), np.float32)
    feed = {"x": X[:, :5], "keys": buffer, "values": buffer, "lengths of keys": np.int64([0, 0])}
    results = interpret(program, feed)
    assert_close(results["y"], whole(spelling, X[:, :5])[0])
    assert results["lengths of all_keys"].tolist() == [5, 5]
    report = tw.explain(decoder(spelling), state=STATE, precision=16)
    assert [x.kind for x in report.kernels if "room" in str(x.bytes)] in ([], ["attention"])
    assert [x.kind for x in report.kernels].count("attention") == 1


@each_spelling
def test_copy_select_truncate_and_reset(spelling):
    stream = after(spelling, 12)
    other = stream.copy()
    stream.truncate(7)
    assert_goes_on(stream, spelling, np.concatenate([X[:, :7], X[:, 50:51]], 1))
    other.select([1, 1, 0])
    assert_goes_on(other, spelling, X[[1, 1, 0], :13])
    other.reset()
    assert other.length == 0 and other.state() == {}
    assert_goes_on(other, spelling, X[:1, :1])


@each_spelling
def test_wrong_use_leaves_the_state_alone(spelling):
    stream = after(spelling, 5)
    wrong = {
        "batch": lambda: stream.run({"x": X[:1, :1]}),
        "'x' is missing: the model takes \\['x'\\]": lambda: stream.run({}),
        "cannot be cut to 6": lambda: stream.truncate(6),
        "not all in a batch of 2": lambda: stream.select([0, 2]),
        "lengths \\[0, 5\\]": lambda: stream.run({"x": X[:, :1], "keys": EMPTY}),
    }
    for message, use in wrong.items():
        with pytest.raises(tw.InputError, match=message):
            use()
    with stream._alone(), pytest.raises(tw.Error, match="each thread"):
        stream.run({"x": X[:, :1]})
    assert_goes_on(stream, spelling, X[:, :6])


def test_a_first_call_that_fails_fixes_no_size():
    stream = streaming("standard").stream()
    with pytest.raises(tw.InputError, match="size 7 on axis 2"):
        stream.run({"x": weights(5, 3, 7)})
    assert stream.state() == {}
    assert_goes_on(stream, "standard", X[:, :1])


def test_an_interrupt_after_the_run_leaves_the_state_alone(monkeypatch):
    stream = after("standard", 5)
    step = stream._step

    def interrupted(*arguments):
        step(*arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(stream, "_step", interrupted)
        stream.run({"x": X[:, 100:500]})
    assert_goes_on(stream, "standard", X[:, :6])


@each_spelling
def test_feeding_the_state_replaces_it_in_a_saved_model(spelling, tmp_path):
    streaming(spelling).save(tmp_path / "m.tw")
    for model in tw.load(tmp_path / "m.tw"), pickle.loads(pickle.dumps(streaming(spelling))):
        stream = model.stream()
        stream.run({"x": X[:, 100:103]})
        stream.run({"x": X[:, 9:10], **after(spelling, 9).state()})
        assert_goes_on(stream, spelling, X[:, :11])


@each_spelling
def test_a_cache_has_16_bits_at_that_precision(spelling):
    stream = streaming(spelling, 16).stream()
    steps = [stream.run({"x": piece})["y"] for piece in np.split(X[:1, :99], [70, 71, 72], 1)]
    assert l2_error(np.concatenate(steps, 1), whole(spelling, X[:1, :99])[0]) < 1.5e-3
    assert stream._plan.dtypes["keys"] == np.float16 and stream.state()["keys"].dtype == np.float32


def test_so_does_one_whose_heads_have_a_named_size():
    options = Options(state=STATE, precision=16)
    source = decoder("grouped")
    for cache_input in source.graph.input[1:]:
        cache_input.type.tensor_type.shape.dim[3].dim_param = "size"
    run_passes(program := read(source, options), Context.of(options), ["state"])
    assert program.inputs["keys"].dtype == program.inputs["values"].dtype == np.float16


@pytest.mark.parametrize(
    ("spelling", "size", "target"),
    [
        ("standard", 1e-9, "host"),
        ("grouped", 1e7, "host"),
        ("spelled out", 1e7, "host"),
        ("grouped", 1e-9, "x86-64-avx2"),
    ],
)
def test_a_cache_of_16_bits_keeps_the_range_of_f32(spelling, size, target):
    """With AVX2, the prompt's attention multiplies in 16-bit integers."""
    if target != "host" and cpu.host_architecture() != "x86-64":
        pytest.skip("it needs x86-64")
    source, x = decoder(spelling), X[:1, :12]
    for tensor, factor in zip(source.graph.initializer, (1 / size, size, size), strict=True):
        value = numpy_helper.to_array(tensor) * factor
        tensor.CopyFrom(numpy_helper.from_array(value, tensor.name))
    y, keys, values = run_peer(source, {"x": x, "keys": EMPTY[:1], "values": EMPTY[:1]})
    model = tw.compile(source, state=STATE, precision=16, target=target)
    first, second = model.stream(), model.stream()
    steps = [first.run({"x": piece})["y"] for piece in np.split(x[:, :11], [9, 10], 1)]
    steps.append(second.run({"x": x[:, 11:], **first.state()})["y"])
    assert l2_error(np.concatenate(steps, 1), y) < 1.5e-3
    assert l2_error(second.state()["keys"], keys) < 1.5e-3
    assert l2_error(second.state()["values"], values) < 1.5e-3


@pytest.mark.parametrize("reader", ["Neg(next)", "MatMul(next, w)"])
def test_precision_loses_no_large_small_or_infinite_state(reader):
    source = parse(f"""(float[n, 16] x, float[16, 1] w, float[p, 16] h) => (y, next) {{
        next = Concat<axis = 0>(h, x)
        y = {reader}
    }}""")
    x = np.float32([[1e6], [1e-8], [-3e38], [0], [1e-30]]) * np.linspace(0.5, 1, 16, dtype="f")
    x[0, :3] = np.inf, -np.inf, np.nan
    stream = tw.compile(source, state={"next": "h"}, precision=16).stream()
    stream.run({"x": x, "w": weights(16, 1), "h": x})
    only_products = reader.startswith("MatMul")
    np.testing.assert_allclose(stream.state()["h"], np.vstack([x, x]), 2**-11 * only_products)


@pytest.mark.parametrize("capacity", [None, 5], ids=["any capacity", "a capacity of 5"])
def test_a_cache_with_a_sliding_window(capacity):
    source, x = decoder("grouped"), X[:1, :20]
    source.graph.node[-1].attribute.append(helper.make_attribute("local_window_size", 4))
    expected = run_peer(source, {"x": x, "keys": EMPTY[:1], "values": EMPTY[:1]})[0]
    source.graph.node[-1].attribute.append(helper.make_attribute("sliding_window_cache", 1))
    source.graph.node.remove(next(x for x in source.graph.node if x.output == ["total"]))
    source.graph.input.append(helper.make_tensor_value_info("total", TensorProto.INT64, [1]))
    shapes = {"keys": (None, 1, capacity, 16)}
    stream, ends = tw.compile(source, state=STATE, shapes=shapes).stream(), [2, 3, 4, 5, 6, 17, 18]
    for start, end in pairwise([0, *ends]):
        y = stream.run({"x": x[:, start:end], "total": [end]})["y"]
        assert_close(y, expected[:, start:end])
    if capacity:
        assert stream.state()["keys"].shape[2] == capacity
        with pytest.raises(tw.Error, match="cannot be cut back"):
            stream.truncate(7)
    else:
        assert stream.length == 18
        stream.truncate(7)
        assert_close(stream.run({"x": x[:, 7:8], "total": [8]})["y"], expected[:, 7:8])


def test_a_mask_may_be_padded_far_beyond_the_tokens():
    x = X[:1, :4]
    expected, _, _ = whole("grouped", x)
    source = parse("""(float[n, s, 32] x, int32[n, t] mask, float[n, 1, p, 16] keys,
        float[n, 1, p, 16] values) => (y, all_keys, all_values) <int32 one = {1}> {
        q = MatMul(x, wq)  k = MatMul(x, wk)  v = MatMul(x, wv)
        count = ReduceSum<keepdims = 0>(mask)  last = Sub(count, one)
        items = Shape<end = 1>(x)  lasts = Expand(last, items)
        width = Shape<start = 1>(mask)  total = Cast<to = 6>(width)
        y, all_keys, all_values = com.microsoft.GroupQueryAttention<
            num_heads = 2, kv_num_heads = 1>(q, k, v, keys, values, lasts, total)
    }""")
    source.opset_import.add(domain="com.microsoft", version=1)
    source.graph.initializer.extend(decoder("grouped").graph.initializer)
    stream = tw.compile(source, state=STATE).stream()
    for start, end in pairwise([0, 3, 4]):
        y = stream.run({"x": x[:, start:end], "mask": np.int32([np.arange(1000) < end])})["y"]
        assert_close(y, expected[:, start:end])


def test_items_with_lengths_of_their_own_in_a_cache_that_is_preallocated():
    source = parse("""(float[n, s, 32] q, float[n, s, 16] k, float[n, 1, p, 16] keys,
        float[n, 1, p, 16] values, int32[n] lasts, int32 total) => (y, all_keys, all_values) {
        y, all_keys, all_values = com.microsoft.GroupQueryAttention<
            num_heads = 2, kv_num_heads = 1>(q, k, k, keys, values, lasts, total)
    }""")
    source.opset_import.add(domain="com.microsoft", version=1)
    past = {"keys": weights(2, 1, 40, 16), "values": weights(2, 1, 40, 16) + 1}
    feed = {
        "q": X[:, :1],
        "k": X[:, 1:2, :16],
        "lasts": np.int32([3, 8]),
        "total": np.int32(9)[...],
    }
    stream = tw.compile(source, state=STATE).stream()
    assert_close(stream.run(feed | past)["y"], tw.compile(source).run(feed | past)["y"])
    assert stream.length == 40
    np.testing.assert_array_equal(stream.state()["keys"][[0, 1], 0, [3, 8]], X[:, 1, :16])
    with pytest.raises(tw.InputError, match="beyond what the state holds"):
        stream.run(feed | {"lasts": np.int32([3, 41])})

    # What is cut is gone, though a shorter item's masked keys lie there.
    stream.run(feed | {name: x * np.nan for name, x in past.items()})
    stream.truncate(0)
    feed |= {"lasts": np.int32([0, 0]), "total": np.int32(1)[...]}
    stream.run(feed)
    y = stream.run(feed | {"lasts": np.int32([0, 1]), "total": np.int32(2)[...]})["y"]
    assert_close(y, np.tile(X[:, 1:2, :16], 2))


RECURRENT = """(float[n, 3] x, float[2, n, 3] h) => (y, next) {
    next = Add(h, x)
    y = ReduceMax<keepdims = 0>(next)
}"""


def test_state_of_a_fixed_size_starts_as_zeros_and_cannot_be_cut():
    stream, x = tw.compile(parse(RECURRENT), state={"next": "h"}).stream(), weights(4, 3)
    for count in (1, 2, 3):
        assert_close(stream.run({"x": x})["y"], np.asarray(count * x.max()))
    stream.select([3])
    assert_close(stream.state()["h"], np.stack([3 * x[3:]] * 2))
    with pytest.raises(tw.Error, match="'h' changes at each call"):
        stream.truncate(0)


def test_an_empty_output_keeps_its_state_as_in_a_merged_decoder():
    source = parse("""(float[n, s] x, bool again, float[m, p] past_own, float[m, e] past_cross)
        => (y, present_own, present_cross) {
        y, present_own, present_cross = If(again) <
            then_branch = t () => (a, b, c) {
                b = Concat<axis = 1>(past_own, x)
                a = Concat<axis = 1>(past_cross, b)
                c = Constant<value = float[0, 1] {}>() },
            else_branch = e () => (a, b, c) { a = Identity(x)  b = Identity(x)  c = Neg(x) }>
    }""")
    stream = tw.compile(source, state="auto").stream()
    stream.run({"x": [[1, 2], [3, 4]], "again": False})
    stream.select([1, 1, 0])
    stream.truncate(1)
    y = stream.run({"x": [[5], [6], [7]], "again": True})["y"]
    assert y.tolist() == [[-3, -4, 3, 5], [-3, -4, 3, 6], [-1, -2, 1, 7]] and stream.length == 2


def test_any_series_of_calls_matches_lists_of_arrays():
    """One cache grows in place, and the other, which is transposed on its way, is replaced."""
    source = parse("""(int16[n, s, 3] x, int16[n, p, 3] past_a, int16[3, q, n] past_b)
        => (y, present_a, present_b) {
        present_a = Concat<axis = 1>(past_a, x)
        old = Transpose(past_b)
        y = Concat<axis = 1>(old, x)
        present_b = Transpose(y)
    }""")
    model, rng = tw.compile(source, state="auto"), np.random.default_rng(0)
    streams, arrays = [model.stream()], [np.zeros((2, 0, 3), np.int16)]
    for action in ["run", *rng.choice(["run", "run", "select", "truncate", "copy", "feed"], 300)]:
        i, other = rng.integers(len(streams), size=2)
        stream, (batch, length, _) = streams[i], arrays[i].shape
        if action == "select":
            stream.select(chosen := rng.integers(-batch, batch, rng.integers(1, 5)))
            arrays[i] = arrays[i][chosen]
        elif action == "truncate":
            stream.truncate(kept := rng.integers(length + 1))
            arrays[i] = arrays[i][:, :kept]
        elif action == "copy":
            streams, arrays = [*streams[-3:], stream.copy()], [*arrays[-3:], arrays[i]]
        else:
            fed, past = (streams[other].state(), other) if action == "feed" else ({}, i)
            shape = len(arrays[past]), rng.choice([0, 1, 7, 300]), 3
            x = rng.integers(1, 9999, shape, np.int16)
            arrays[i] = np.concatenate([arrays[past], x], 1)
            np.testing.assert_array_equal(stream.run({"x": x, **fed})["y"], arrays[i])
        for stream, array in zip(streams, arrays, strict=True):
            assert stream.length == array.shape[1]
            np.testing.assert_array_equal(stream.state()["past_a"], array)


def test_state_that_grows_at_two_rates_cannot_be_cut():
    source = parse("""(float[n] x, float[p] past_a, float[q] past_b) => (y, present_a, present_b) {
        y = Neg(x)
        present_a = Concat<axis = 0>(past_a, x)
        twice = Concat<axis = 0>(x, x)
        present_b = Concat<axis = 0>(past_b, twice)
    }""")
    stream = tw.compile(source, state="auto").stream()
    for _ in range(2):
        stream.run({"x": np.arange(200, dtype=np.float32)})
    assert stream.state()["past_b"].tolist() == [*range(200)] * 4
    with pytest.raises(tw.Error, match="'past_a' has length 400, and other state 800"):
        stream.truncate(500)


def test_a_stream_is_not_cut_back_past_a_call_that_remade_its_state():
    source = parse("""(float[n] x, bool keep, float[p] past_all, float[q] past_mark)
        => (y, present_all, present_mark) {
        y = Identity(past_mark)
        present_all = Concat<axis = 0>(past_all, x)
        present_mark = If(keep) <
            then_branch = t () => (a) { a = Constant<value = float[0] {}>() },
            else_branch = e () => (a) { a = Neg(x) }>
    }""")
    stream = tw.compile(source, state="auto").stream()
    for number, keep in enumerate([False, True, False, True]):
        stream.run({"x": [number], "keep": keep})
    stream.truncate(3)
    assert stream.state()["past_mark"].tolist() == [-2]
    with pytest.raises(tw.Error, match="remade state at length 3"):
        stream.copy().truncate(2)


def test_a_variant_goes_on_with_the_same_state():
    source = parse("""(float[n, 3] x, float[n, 3] bias, float[n, 3] h) => (y, next) {
        y = Add(x, bias)
        next = Cos(h)
    }""")
    stream = tw.compile(source, state={"next": "h"}, strict=False).stream()
    for bias in weights(2, 3), weights(1, 3):
        assert_close(stream.run({"x": X[:, 0, :3], "bias": bias})["y"], X[:, 0, :3] + bias)
    assert_close(stream.state()["h"], np.full((2, 3), np.cos(1), np.float32))


def test_the_code_refuses_lengths_that_it_cannot_serve():
    executable = streaming("standard")._executable
    model, buffer = tw.Model(replace(executable, declared=None)), weights(2, 1, 9, 16)
    refusals = {"holds 2, but past is 3": [2, 3], "holds -1": [-1, -1], "room of 9": [9, 9]}
    for message, lengths in refusals.items():
        with pytest.raises(tw.InputError, match=message):
            model(X[:, :1], buffer, buffer, lengths)


@pytest.mark.parametrize(
    ("state", "message"),
    [
        ({"y": "h"}, r"'y' cannot feed 'h': one is f32\[\]"),
        ({"nest": "h"}, "no output 'nest'"),
        ({"next": "h", "y": "h"}, "two outputs feed one input"),
        ("auto", "list the pairs"),
        (["next"], "state must be"),
    ],
)
def test_bad_pairs(state, message):
    with pytest.raises(tw.Error, match=message):
        tw.compile(parse(RECURRENT), state=state)


def test_a_model_without_state_has_no_stream():
    with pytest.raises(tw.Error, match="has no state"):
        tw.compile(parse(RECURRENT)).stream()
