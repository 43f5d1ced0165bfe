"""Which tokens are computed, and what stops the others from being skipped."""

import math

import numpy as np
import pytest

from tests.native import RUNNABLE, beside_guard_page, lowered
from tests.support import assert_close, program_of
from tilewright.bufferize.schedule import Allocate, InOutput
from tilewright.compiler import compile_program
from tilewright.frontends.common.heads import Scores, merge_heads, rotate, split_heads
from tilewright.ir import composites, ops
from tilewright.ir import functions as fn
from tilewright.ir.builder import Builder
from tilewright.ir.dtypes import F32, I64
from tilewright.ir.functions import Combiner
from tilewright.ir.interpreter import Interpreter, interpret
from tilewright.ir.sizes import Symbol
from tilewright.passes.context import Context
from tilewright.passes.padding.bounds import Bounds
from tilewright.pipeline import run_passes
from tilewright.targets import find_target

BATCH, N, M = Symbol("batch"), Symbol("n"), Symbol("m")
WIDTH, HEADS = 32, 2
LOWEST = float(np.finfo(F32).min)
RIGHT, LEFT, HOLES = [1, 1, 0, 0, 0], [0, 0, 0, 1, 1], [1, 0, 1, 0, 1]


class Encoder:
    """It takes embedded tokens and a mask, which lowers a score by `(1 - mask) * fill`."""

    def __init__(self, fill=LOWEST, gain=1.0, causal=False):
        self.b, self.rng = Builder(), np.random.default_rng(0)
        self.fill, self.gain, self.causal = fill, gain, causal
        self.x, self.mask = self.tokens(N)

    def tokens(self, length):
        return self.b.input(F32, [BATCH, length, WIDTH]), self.b.input(I64, [BATCH, length])

    def dense(self, x, gain=1.0):
        weights = self.rng.standard_normal((WIDTH, WIDTH)) * gain / math.sqrt(WIDTH)
        return self.b.matmul(x, self.b.constant(weights, F32))

    def layer(self, x, memory, mask):
        b = self.b
        x, memory = (b.emit(composites.LayerNorm((2,), 1e-5), y) for y in (x, memory))
        q, k = (split_heads(b, self.dense(y, self.gain), HEADS) for y in (x, memory))
        scores = Scores(b, q, k, None)
        if mask and self.fill == -math.inf:
            scores.keep(b.unsqueeze(b.apply(fn.LT, 0, mask), [1, 2]))
        elif mask:
            scores.add(b.unsqueeze(b.mul(b.sub(1, b.cast(mask, F32)), self.fill), [1, 2]))
        if self.causal:
            scores.keep_window(0, after=0)
        mixed = merge_heads(b, scores.weigh(split_heads(b, self.dense(memory), HEADS)))
        return b.add(x, b.apply(fn.TANH, self.dense(mixed)))

    def hidden(self):
        x = self.layer(self.x, self.x, self.mask)
        return self.layer(x, x, self.mask)

    def mean(self, x, mask=None):
        weights = self.b.unsqueeze(self.b.cast(mask or self.mask, F32), [2])
        return self.b.sum(self.b.mul(x, weights), [1])

    def program(self, read):
        return program_of(self.b, read(self, self.hidden()))


def first(e, x):
    return e.b.index(x, 1, 0)


def hidden(e, x):
    return x


def feed_of(*masks):
    rng, arrays = np.random.default_rng(1), []
    for mask in map(np.array, masks):
        arrays += rng.standard_normal((*mask.shape, WIDTH), F32), mask.astype(I64)
    return {f"x{i}": x for i, x in enumerate(arrays)}


def packed(program, skip_padding=False):
    """A copy after the pass, and its remarks."""
    context = Context(find_target("host"), skip_padding=skip_padding, verify=True)
    run_passes(copy := program.copy(), context, ["simplify", "slices", "padding"])
    return copy, context.remarks


def rows_computed(program, *masks, skip_padding=False):
    """For each batch of tokens that is packed. The results are checked too."""
    (ragged, _), feed, interpreter = packed(program, skip_padding), feed_of(*masks), Interpreter()
    for name, declared in ragged.inputs.items():
        assert interpreter.bind(declared, feed[name])
    (result,) = interpreter.run(ragged.graph, list(feed.values()))
    expected = interpret(program, feed)["y0"]
    assert_close(result, expected * feed["x1"][..., None] if skip_padding else expected, 1e-4)
    lists = (x for x in ragged.graph.nodes() if isinstance(x.op, ops.TruePositions))
    return [interpreter.size(x.shape[0]) for x in lists]


@pytest.mark.parametrize("fill", [LOWEST, -math.inf, -1e9, -1e4])
def test_only_real_tokens_are_computed(fill):
    assert rows_computed(Encoder(fill).program(Encoder.mean), [RIGHT, LEFT, HOLES]) == [7]


@pytest.mark.parametrize(
    ("read", "mask", "rows"),
    [
        (first, [RIGHT, LEFT], 2 + 3),
        (lambda e, x: e.b.index(x, 1, N - 1), [RIGHT, LEFT], 3 + 2),
        (lambda e, x: e.b.take(x, e.b.constant([2, -2], I64), 1), [RIGHT, LEFT], 4 + 3),
        (Encoder.mean, [RIGHT, [0] * 5], 2 + 5),
        (first, [RIGHT, [0] * 5], 2 + 5),
        # This lifts a score to the largest float, and the next one lowers it to -inf.
        (Encoder.mean, [[1, 2, 0, 1, 0]], 3),
        (Encoder.mean, [[1, -1, 0, 0, 0]], 2),
    ],
)
def test_a_masked_token_is_computed_if_an_output_depends_on_it(read, mask, rows):
    assert rows_computed(Encoder().program(read), mask) == [rows]


def test_a_query_that_sees_no_real_key_keeps_its_whole_item():
    assert rows_computed(Encoder(causal=True).program(first), [RIGHT, LEFT]) == [2 + 5]
    assert rows_computed(Encoder(causal=True).program(Encoder.mean), [RIGHT, LEFT]) == [2 + 2]


def test_an_item_without_tokens_gives_nan_where_the_graph_does():
    program = Encoder(-math.inf).program(Encoder.mean)
    assert rows_computed(program, [RIGHT, [0] * 5]) == [7]
    assert np.isnan(interpret(program, feed_of([[0] * 5]))["y0"]).all()


def test_the_last_layer_computes_only_the_rows_that_are_read():
    nodes = packed(Encoder().program(first))[0].graph.nodes()
    rows = [x.shape[:2] for x in nodes if isinstance(x.op, ops.MatMul)]
    assert sorted(x == (BATCH, 1) for x in rows) == [False] * 6 + [True] * 2
    assert (BATCH, N) not in rows


def test_packed_rows_lie_in_the_workspace():
    steps = lowered(Encoder().program(first)).schedule.steps
    assert [x.buffer.home for x in steps if isinstance(x, Allocate)] == [InOutput(0)]


def test_hidden_states_are_zeros_even_where_another_output_needs_them():
    e = Encoder()
    x = e.hidden()
    program, feed = program_of(e.b, x, first(e, x)), feed_of([LEFT, [0] * 5])
    expected, actual = (interpret(x, feed) for x in (program, packed(program, True)[0]))
    assert_close(actual["y0"], expected["y0"] * feed["x1"][..., None])
    assert_close(actual["y1"], expected["y1"])


def test_a_decoder_and_its_encoder_each_have_their_own_rows():
    e = Encoder()
    (y, mask), memory = e.tokens(M), e.hidden()
    y = e.layer(e.layer(y, y, mask), memory, e.mask)
    program, masks = program_of(e.b, e.mean(y, mask)), ([RIGHT, HOLES], [[1, 0, 0], [0, 1, 1]])
    assert sorted(rows_computed(program, *masks)) == [3, 5]
    feed = feed_of(*masks)
    assert_close(compile_program(program.copy()).run(feed)["y0"], interpret(program, feed)["y0"])


@pytest.mark.parametrize("attends_to_text", [False, True])
def test_other_tokens_of_the_same_number_get_no_zeros(attends_to_text):
    e = Encoder()
    (y, _), text = e.tokens(N), e.hidden()
    y = e.layer(y, text, e.mask) if attends_to_text else e.layer(y, y, None)
    program, feed = program_of(e.b, y, text), feed_of([RIGHT], [LEFT])
    expected, actual = (interpret(x, feed) for x in (program, packed(program, True)[0]))
    assert_close(actual["y0"], expected["y0"])
    assert_close(actual["y1"], expected["y1"] * feed["x1"][..., None])


def reasons(program, skip_padding=False):
    ragged, remarks = packed(program, skip_padding)
    assert not any(isinstance(x.op, ops.TruePositions) for x in ragged.graph.nodes())
    return [(x.status, x.message.partition(", as ")[2], x.sources) for x in remarks]


def test_an_output_of_hidden_states_asks_for_the_option():
    program = Encoder().program(hidden)
    hint = "output 'y0' holds every position: skip_padding=True would skip it, and give zeros there"
    assert reasons(program) == [("missed", hint, ())]
    assert rows_computed(program, [RIGHT, LEFT], skip_padding=True) == [4]


@pytest.mark.parametrize("skip_padding", [False, True])
@pytest.mark.parametrize(
    ("name", "read"),
    [
        ("reduce", lambda e, x: e.b.sum(x, [1])),
        ("scan", lambda e, x: e.b.emit(ops.Scan(Combiner.SUM, 1), x)),
        ("slice", lambda e, x: e.b.flip(x, 1)),
        ("attention", lambda e, x: e.mean(e.layer(x, x, None))),
    ],
)
def test_the_node_that_may_read_padding_is_named(name, read, skip_padding):
    e = Encoder()
    x, e.b.sources = e.hidden(), ("culprit",)
    program = program_of(e.b, read(e, x))
    assert reasons(program, skip_padding) == [("missed", f"this {name} may read it", ("culprit",))]


def test_a_bias_is_no_mask():
    assert reasons(Encoder(-30.0).program(Encoder.mean)) == []


def test_a_mild_mask_counts_only_if_the_weights_cannot_outweigh_it():
    program, feed = Encoder(-1e4, gain=200).program(Encoder.mean), feed_of([RIGHT])
    ((_, reason, _),) = reasons(program)
    assert reason.startswith("a score might outweigh the mask")
    other = {**feed, "x0": feed["x0"] * np.where(feed["x1"], 1, -1)[..., None].astype(F32)}
    assert not np.allclose(interpret(program, feed)["y0"], interpret(program, other)["y0"])
    assert packed(program, skip_padding=True)[1][0].status == "applied"


def test_the_bound_on_products_holds_and_is_nearly_reached():
    b, rng = Builder(), np.random.default_rng(0)
    x = b.input(F32, [1, N, WIDTH])
    scale, weights = rng.uniform(0.5, 2, WIDTH), rng.standard_normal((WIDTH, WIDTH))
    normed = b.mul(b.emit(composites.RmsNorm((2,), 0), x), b.constant(scale, F32))
    shifted = b.add(normed, b.constant(rng.uniform(-0.01, 0.01, WIDTH), F32))
    q = split_heads(b, b.matmul(shifted, b.constant(weights, F32)), HEADS)
    angles = b.input(F32, [1, N, 8])
    turned = rotate(b, q, b.apply(fn.COS, angles), b.apply(fn.SIN, angles), False)
    bound, other = Bounds().of_products(q, q), Bounds().of_products(q, turned)
    heads = np.split(scale[:, None] * weights, HEADS, 1)
    worst = np.array([[np.linalg.svd(head)[0][:, 0] for head in heads]], F32)
    result = interpret(program_of(b, q), {"x0": worst, "x1": np.zeros((1, 2, 8), F32)})["y0"]
    assert bound / 1.15 < (result**2).sum(-1).max() < bound < other < math.inf
    assert Bounds().of_products(x, x) == math.inf


def test_a_mask_of_floats_may_have_any_values():
    e = Encoder()
    b, bias = e.b, e.b.input(F32, [BATCH, 1, 1, N])
    x = b.emit(composites.LayerNorm((2,), 1e-5), e.x)
    scores = Scores(b, *(split_heads(b, e.dense(x), HEADS) for _ in "qk"), None)
    scores.add(bias)
    y = e.dense(merge_heads(b, scores.weigh(split_heads(b, e.dense(x), HEADS))))
    program = program_of(b, e.mean(y))
    ragged, (remark,) = packed(program)
    assert remark.status == "applied"
    values = [0, -2, -60, -4999, -5200, -1e4, LOWEST, -math.inf, math.inf, math.nan]
    rng = np.random.default_rng(0)
    feed = feed_of(rng.integers(2, size=(300, 3))) | {
        "x2": rng.choice(F32.type(values), (300, 1, 1, 3))
    }
    assert_close(interpret(ragged, feed)["y0"], interpret(program, feed)["y0"], 1e-3)


@pytest.mark.parametrize(("target", "precision"), [(RUNNABLE[0], 16), ("host", 8), ("host", 4)])
def test_a_text_has_the_same_bits_in_any_batch(target, precision):
    program = Encoder(causal=precision == 16).program(hidden)
    model = compile_program(program.copy(), target, 2, precision=precision, skip_padding=True)
    mask = np.random.default_rng(0).random((4, 140)) < [[0.05], [0.5], [0.97], [2]]
    feed = feed_of(mask)
    together = model.run({name: beside_guard_page(x) for name, x in feed.items()})["y0"]
    assert not together[~mask].any()
    expected = interpret(program, feed)["y0"][mask]
    error = np.linalg.norm(together[mask] - expected) / np.linalg.norm(expected)
    assert error < {16: 1e-3, 8: 0.02, 4: 0.2}[precision]
    for x, real, result in zip(feed["x0"], mask, together, strict=True):
        alone = model.run({"x0": x[None, real], "x1": np.ones((1, real.sum()), I64)})["y0"]
        np.testing.assert_array_equal(result[real], alone[0])
    for shape in (0, 3), (2, 0):
        assert model.run(feed_of(np.zeros(shape)))["y0"].shape == (*shape, WIDTH)
