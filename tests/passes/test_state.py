"""What the graph settles of a stream's state: its first sizes, its batch and its history."""

import numpy as np
import pytest

import tilewright as tw
from tests.decoders import SPELLINGS, STATE, decoder
from tests.frontends.onnx.support import parse, run_peer, weights
from tests.support import assert_close
from tilewright.frontends import read
from tilewright.options import Options
from tilewright.passes.context import Context
from tilewright.pipeline import run_passes

NEXT = {"next": "h"}


def stream_of(text, state=NEXT, **options):
    return tw.compile(parse(text), state=state, **options).stream()


def lstm(x, h):
    """Both states of an LSTM in one tensor, and within a branch, as in a voice detector."""
    w = ", ".join(map(str, weights(36)))
    return f"""(float[{x}] x, float[{h}] h, bool wide) => (y, next)
        <float[1, 12, 3] w = {{{w}}}, int64[1] first = {{0}}> {{
        y, next = If(wide) <then_branch = t () => (out, both) {{
            h0, c0 = Split<num_outputs = 2>(h)
            step = Unsqueeze(x, first)
            out, h1, c1 = LSTM<hidden_size = 3>(step, w, w, , , h0, c0)
            both = Concat<axis = 0>(h1, c1)
        }}, else_branch = e () => (out, both) {{
            both = Add(h, x)
            one = Unsqueeze(x, first)
            out = Unsqueeze(one, first)
        }}>
    }}"""


@pytest.mark.parametrize(
    ("x", "h", "batches"),
    [
        ("?, 3", "2, ?, 3", (1, 2, 5)),
        ("1, 3", "2, ?, 3", (1,)),
        ("2, 3", "2, ?, 3", (2,)),
        ("2, 3", "2, 2, 3", (2,)),
        ("3, 3", "2, 3, 3", (3,)),
    ],
)
def test_the_batch_is_the_axis_that_an_operator_ties_to_an_input(x, h, batches):
    source = parse(lstm(x, h))
    model = tw.compile(source, state=NEXT)
    for batch in batches:
        stream, state = model.stream(), np.zeros((2, batch, 3), np.float32)
        order = [batch - 1, *range(1, batch)]
        for chunk in weights(3, batch, 3):
            feed = {"x": chunk, "wide": np.array(True)}
            y, state = run_peer(source, {**feed, "h": state})
            assert_close(stream.run(feed)["y"], y)
            stream.select(order)
            state = state[:, order]
            assert_close(stream.state()["h"], state)


SUM = "(float[n, 3] x, float[2, n, 3] h) => (y, next) { next = Add(h, x)  y = Neg(next) }"


def test_select_finds_a_batch_that_shapes_has_pinned():
    stream, x = stream_of(SUM, shapes={"x": (2, 3)}), weights(2, 3)
    stream.run({"x": x})
    stream.select([1, 1])
    assert_close(stream.state()["h"], np.stack([x[[1, 1]]] * 2))


@pytest.mark.parametrize("spelling", SPELLINGS)
@pytest.mark.parametrize("batch", [1, 2, 16])
def test_a_decoder_s_pinned_batch_is_found(spelling, batch):
    options = Options(state=STATE, shapes={"x": (batch, 2, 32)})
    run_passes(program := read(decoder(spelling), options), Context.of(options), ["state"])
    assert [state.batch_axis for state in program.interface.state] == [0, 0]


def test_a_fixed_batch_is_followed_through_reshapes_and_products():
    stream = stream_of("""(float[2, 2, 2] x, float[2, 2, 2] h) => (y, next)
        <int64[2] rows = {4, 2}, int64[3] cube = {2, 2, 2}, float[2, 2] w = {1, 0, 0, 1}> {
        flat = Reshape(x, rows)
        product = MatMul(flat, w)
        back = Reshape(product, cube)
        next = Transpose<perm = [2, 1, 0]>(back)
        y = Neg(h)
    }""")
    stream.run({"x": (x := weights(2, 2, 2))})
    stream.select([1, 1])
    assert_close(stream.state()["h"], x[[1, 1]].T)


def test_select_leaves_a_counter_and_refuses_state_that_mixes_the_items():
    text = """(float[n, 3] x, float[n, 3] h, float[3] other) => (y, next, later)
        <int64[1] items = {0}> {
        next = Add(h, x)  y = Neg(x)  step = %s  later = Add(other, step)
    }"""
    state, x = {**NEXT, "later": "other"}, weights(3, 3)
    stream = stream_of(text % "Constant<value = float[3] {1, 2, 3}>()", state)
    stream.run({"x": x})
    stream.select([2, 2])
    assert_close(stream.state()["h"], x[[2, 2]])
    assert stream.state()["other"].tolist() == [1, 2, 3]
    stream = stream_of(text % "ReduceSum<keepdims = 0>(x, items)", state)
    stream.run({"x": x})
    with pytest.raises(tw.Error, match="nothing in the model shows a batch axis in state 'other'"):
        stream.select([2, 2, 0])
    assert_close(stream.state()["h"], x)


@pytest.mark.parametrize(
    ("body", "first"),
    [
        ("flat = Reshape(x, rows)  both = Concat<axis = 1>(h, flat)  next = Neg(h)", (10, 2)),
        ("both = ReduceSum<keepdims = 0>(h)  next = Reshape(x, rows)", (10, 2)),
    ],
    ids=["an operator", "the output"],
)
def test_a_first_size_may_be_a_multiple_of_an_input_s(body, first):
    stream = stream_of(f"""(float[n, 4] x, float[m, 2] h) => (y, next, both)
        <int64[2] rows = {{-1, 2}}> {{ y = Identity(h)  {body} }}""")
    assert_close(stream.run({"x": weights(5, 4)})["y"], np.zeros(first, np.float32))


def test_a_first_size_that_nothing_settles_is_an_error():
    text = "(float[n, 3] x, float[m, 3] h) => (y, next) { next = Cos(h)  y = Neg(x) }"
    with pytest.raises(tw.Error, match=r"'h': nothing in the model settles .* axis 0: .*`shapes`"):
        stream_of(text)
    stream = stream_of(text, shapes={"h": ("n", 3)})
    stream.run({"x": weights(4, 3)})
    assert_close(stream.state()["h"], np.ones((4, 3), np.float32))


FRAMES = """(float[n] x, float[r] h) => (y, next) <int64[1] four = {4}, int64[1] zero = {0}> {
    joined = Concat<axis = 0>(h, x)
    count = Shape(joined)
    frames = Div(count, four)
    used = Mul(frames, four)
    taken = Slice(joined, zero, used)
    y = ReduceSum<keepdims = 0>(taken)
    %s
}"""
REMAINDERS = {
    "a slice": "next = Slice(joined, used, count)",
    "a branch": """is_full = Equal(used, count)
        next = If(is_full) <
            then_branch = t () => (a) { a = Constant<value = float[0] {}>() },
            else_branch = e () => (a) { a = Slice(joined, used, count) }>""",
}


@pytest.mark.parametrize("spelling", REMAINDERS)
def test_a_remainder_may_become_empty(spelling):
    stream = stream_of(FRAMES % REMAINDERS[spelling])
    assert [stream.run({"x": [1, 1]})["y"] for _ in range(4)] == [0, 4, 0, 4]
    assert stream.state()["h"].shape == (0,)


def test_only_the_branch_with_the_placeholder_keeps_the_state():
    stream = stream_of("""(float[n, s] x, bool keep, float[n, p] h) => (y, next) {
        y = Concat<axis = 1>(h, x)
        next = If(keep) <
            then_branch = t () => (a) { a = Constant<value = float[0, 1] {}>() },
            else_branch = e () => (a) { a = Neg(x) }>
    }""")
    calls = [([[1]], False), ([[2]], True), ([[]], False), ([[3]], True)]
    results = [stream.run({"x": x, "keep": keep})["y"].tolist() for x, keep in calls]
    assert results == [[[1]], [[-1, 2]], [[-1]], [[3]]]


HISTORY = """(float[2, n] x, float[2, p] h) => (y, next)
    <int64[1] last = {-4}, int64[1] end = {999}, int64[1] axis = {1}> { y = Neg(x)  %s }"""
CHANGES = {
    "a window": "all = Concat<axis = 1>(h, x)  next = Slice(all, last, end, axis)",
    "the newest first": "next = Concat<axis = 1>(x, h)",
    "decay": "old = Tanh(h)  next = Concat<axis = 1>(old, x)",
    "swapped rows": """a, b = Split<num_outputs = 2>(h)  old = Concat<axis = 0>(b, a)
        next = Concat<axis = 1>(old, x)""",
}
APPENDS = {
    "three parts": "none = Slice(x, end, end, axis)  next = Concat<axis = 1>(h, none, x)",
    "transposed": """a = Transpose(h)  b = Transpose(x)
        c = Concat<axis = 0>(a, b)  next = Transpose(c)""",
    "stacked": """a, b = Split<num_outputs = 2>(h)  c, d = Split<num_outputs = 2>(x)
        e = Concat<axis = 1>(a, c)  f = Concat<axis = 1>(b, d)  next = Concat<axis = 0>(e, f)""",
}


def after_six(body):
    stream = stream_of(HISTORY % body)
    for x in np.split(weights(2, 6), 3, axis=1):
        stream.run({"x": x})
    return stream


@pytest.mark.parametrize("name", CHANGES)
def test_state_whose_first_part_is_no_earlier_state_cannot_be_cut(name):
    with pytest.raises(tw.Error, match="'h' changes at each call, so it cannot be cut back"):
        after_six(CHANGES[name]).truncate(2)


@pytest.mark.parametrize("name", APPENDS)
def test_state_that_is_only_added_to_can_be_cut(name):
    stream = after_six(APPENDS[name])
    stream.truncate(3)
    assert_close(stream.state()["h"], weights(2, 6)[:, :3])
