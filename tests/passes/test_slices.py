"""Slices move towards the inputs, never add work, and never change a result."""

import math
import random

import numpy as np
import pytest

from tests.support import assert_close, program_of, random_inputs
from tilewright.compiler import compile_program
from tilewright.frontends.common.heads import Scores, merge_heads, rotate, split_heads
from tilewright.frontends.outputs import with_outputs
from tilewright.ir import composites, ops
from tilewright.ir import functions as fn
from tilewright.ir.builder import Builder
from tilewright.ir.dtypes import F32, I8, U8
from tilewright.ir.functions import Combiner
from tilewright.ir.interpreter import interpret
from tilewright.ir.quantization import Dequantize, Quantize
from tilewright.ir.scaled import BlockMatMul
from tilewright.ir.sizes import Symbol, substitute
from tilewright.ir.verifier import verify
from tilewright.options import Options
from tilewright.passes.context import Context
from tilewright.passes.simplify import simplify
from tilewright.pipeline import run_passes
from tilewright.targets import find_target

BATCH, N = Symbol("batch"), Symbol("n")
SIZES = {"batch": 2, "n": 7}
CONTEXT = Context(find_target("x86-64-avx2"))


def work(program):
    """The name and the shape of each node that computes, and does not merely view."""
    values = {Symbol(name): size for name, size in SIZES.items()}
    return [
        (node.op.name, tuple(substitute(size, values) for size in node.shape))
        for node in program.graph.nodes()
        if node.operands and not isinstance(node.op, ops.View)
    ]


def lifted(program):
    """Checks the meaning and the amount of work, and gives the work."""
    inputs = random_inputs(program, **SIZES)
    expected = interpret(program, inputs, wide=True)
    simplify(program.graph, CONTEXT)
    before = work(program)
    run_passes(program, CONTEXT, ["slices"])
    verify(program.graph)
    for name, actual in interpret(program, inputs, wide=True).items():
        assert_close(actual, expected[name], 1e-6)
    after = work(program)
    assert len(after) <= len(before)
    assert sum(math.prod(x) for _, x in after) <= sum(math.prod(x) for _, x in before)
    return after


def weights(b, *shape):
    rng = np.random.default_rng([len(b.graph.fresh), *shape])
    return b.constant(rng.standard_normal(shape) / shape[0] ** 0.5, F32)


def tanh(b, x):
    return b.apply(fn.TANH, x)


def on_rows(b, x, width):
    """A product as `Gemm` needs it, with batch and tokens merged."""
    rows = b.reshape(x, (x.shape[0] * x.shape[1], x.shape[2]))
    return b.reshape(b.matmul(rows, weights(b, x.shape[2], width)), (*x.shape[:2], width))


def fake_quantized(b, x):
    scale, zero = b.constant(np.arange(1, 9).reshape(1, 1, 8) / 50, F32), b.full((1, 1, 1), 3, I8)
    return b.emit(Dequantize(), b.emit(Quantize(), x, scale, zero), scale, zero)


def in_blocks(b, x):
    rng = np.random.default_rng(0)
    codes, zeros = (b.constant(rng.integers(0, 16, shape), U8) for shape in [(8, 1, 8), (8, 1)])
    return b.emit(BlockMatMul(4), x, codes, b.mul(weights(b, 8, 1), 0.1), zeros)


def convolved(b, x):
    return b.emit(composites.Conv((1,), (1,), (1,), (1,), 1, F32), x, weights(b, 3, 8, 8))


def attended(b, x):
    """Causal, with rotary positions, a cache of 3 keys, and one head of keys for both heads."""
    q, k, v = (split_heads(b, on_rows(b, x, 4 * heads), heads) for heads in (2, 1, 1))
    angles = b.cast(b.add(b.iota((1, x.shape[1], 2), 1), 3), F32)
    q, k = (rotate(b, y, b.apply(fn.COS, angles), b.apply(fn.SIN, angles), False) for y in (q, k))
    k, v = (b.concat([b.broadcast(weights(b, 3, 4), (x.shape[0], 1, 3, 4)), y], 2) for y in (k, v))
    scores = Scores(b, q, k, None)
    scores.keep_window(3, after=0)
    return merge_heads(b, scores.weigh(v))


STEPS = {
    "tanh": tanh,
    "bias": lambda b, x: b.add(x, weights(b, 8)),
    "matmul": lambda b, x: b.matmul(x, weights(b, 8, 8)),
    "rows": lambda b, x: on_rows(b, x, 8),
    "norm": lambda b, x: b.emit(composites.LayerNorm((2,), 1e-5), x),
    "softmax of tokens": lambda b, x: b.emit(composites.Softmax((1,)), x),
    "centre": lambda b, x: b.sub(x, b.sum(x, [2], keep=True)),
    "scan": lambda b, x: b.emit(ops.Scan(Combiner.SUM, 2), x),
    "transposed": lambda b, x: b.transpose(tanh(b, b.transpose(x, (1, 2, 0))), (2, 0, 1)),
    "shuffled": lambda b, x: b.reshape(tanh(b, b.transpose(x, (1, 0, 2))), x.shape),
    "halves": lambda b, x: b.concat([b.slice(x, 2, 4, 4), tanh(b, b.slice(x, 2, 0, 4))], 2),
    "shifted": lambda b, x: b.slice(b.pad(x, (0, 0, 2), (0, 0, 0)), 2, 0, 8),
    "flipped": lambda b, x: b.flip(x, 1),
    "quantized": fake_quantized,
    "in blocks": in_blocks,
    "convolved": convolved,
    "attended": attended,
}
"""Each keeps the shape `[batch, n, 8]`."""


def sliced(build, *requests):
    b = Builder()
    results = build(b, b.input(F32, (BATCH, N, 8)))
    return with_outputs(program_of(b, *np.atleast_1d(results)), Options(outputs=requests))


@pytest.mark.parametrize(
    ("step", "index", "expected"),
    [
        ("bias", ":, -1:", [("add", (2, 1, 8))]),
        ("matmul", ":, 0", [("mat_mul", (2, 1, 8))]),
        ("matmul", "1", [("mat_mul", (1, 7, 8))]),
        ("rows", ":, -2:", [("mat_mul", (4, 8))]),
        ("rows", "-1:, ::-3", [("mat_mul", (3, 8))]),
        ("norm", ":, 2:4", [("layer_norm", (2, 2, 8))]),
        ("softmax of tokens", "..., 1", [("softmax", (2, 7, 1))]),
        ("centre", ":, 0", [("reduce", (2, 1)), ("sub", (2, 1, 8))]),
        ("scan", ":, 0", [("scan", (2, 1, 8))]),
        ("transposed", ":, 0", [("tanh", (1, 8, 2))]),
        ("halves", ":, 0", [("tanh", (2, 1, 4)), ("concat", (2, 1, 8))]),
        ("shifted", ":, 0", [("pad", (2, 1, 10))]),
        ("quantized", ":, 0", [("quantize", (2, 1, 8)), ("dequantize", (2, 1, 8))]),
        ("in blocks", ":, 0, 2:5", [("block_mat_mul", (2, 1, 3))]),
        ("convolved", "0", [("conv", (1, 7, 8))]),
    ],
)
def test_a_slice_passes_an_op_and_its_producer(step, index, expected):
    program = sliced(lambda b, x: STEPS[step](b, b.apply(fn.EXP, x)), f"y0[{index}]")
    (name, shape), *rest = lifted(program)
    assert rest == expected
    assert name == "exp"
    assert math.prod(shape) <= 7 * 8


@pytest.mark.parametrize(
    ("step", "index"),
    [
        ("norm", "..., :2"),
        ("softmax of tokens", ":, 0"),
        ("scan", "..., 3"),
        ("convolved", ":, 0"),
        ("shuffled", ":, 0"),
        ("tanh", ":, 1:"),
    ],
)
def test_a_slice_stays_where_it_cannot_save_work(step, index):
    program = sliced(STEPS[step], f"y0[{index}]")
    assert [math.prod(shape) for _, shape in lifted(program)] == [2 * 7 * 8]


def test_columns_are_cut_from_the_weights():
    program = sliced(STEPS["matmul"], "y0[..., 2:5]")
    assert lifted(program) == [("mat_mul", (2, 7, 3))]
    assert [x.shape for x in program.graph.nodes() if isinstance(x.op, ops.Constant)] == [(8, 3)]


def fork(b, x):
    shared = b.apply(fn.EXP, x)
    return tanh(b, shared), b.apply(fn.NEG, shared), shared


@pytest.mark.parametrize(
    ("requests", "shape"),
    [
        (["y0[:, -1:]", "y1[:, -1]"], (2, 1, 8)),
        (["y0[:, 0, :2]", "y1[:, 0, 4:]"], (2, 1, 8)),
        (["y0[:, 1]", "y1[:, 3]"], (2, 3, 8)),
        (["y0[:, 0]", "y1[:, -1]"], (2, 7, 8)),
        (["y0[:, 0]", "y1[0]"], (2, 7, 8)),
        (["y0[:, 0]", "y1"], (2, 7, 8)),
        (["y0[:, 0]", "y2"], (2, 7, 8)),
    ],
)
def test_a_shared_value_is_computed_once_for_all_that_its_users_keep(requests, shape):
    assert [x for name, x in lifted(sliced(fork, *requests)) if name == "exp"] == [shape]


def layer(b, x):
    x = b.add(x, on_rows(b, attended(b, STEPS["norm"](b, x)), 8))
    both = on_rows(b, STEPS["norm"](b, x), 24)
    gated = b.mul(tanh(b, b.slice(both, 2, 0, 12)), b.slice(both, 2, 12, 12))
    return b.add(x, on_rows(b, gated, 8))


def test_the_last_layer_keeps_only_its_keys_and_values_for_other_tokens():
    done = lifted(sliced(lambda b, x: layer(b, layer(b, x)), "y0[:, -1:]"))
    rows = sorted(shape for name, shape in done if name == "mat_mul" and shape[0] != 14)
    assert rows == [(2, 8), (2, 8), (2, 8), (2, 24)]
    assert [shape for name, shape in done if name == "attention"] == [(2, 2, 7, 4), (2, 2, 1, 4)]
    assert [shape for name, shape in done if name == "rotary"].count((2, 2, 1, 4)) == 1


def test_a_long_residual_chain_is_narrowed_whole():
    def chain(b, x):
        for _ in range(40):
            x = b.add(x, tanh(b, x))
        return x

    assert {shape for _, shape in lifted(sliced(chain, "y0[:, 0]"))} == {(2, 1, 8)}


def test_generated_code_gives_the_rows_that_the_whole_would():
    whole = sliced(layer, "y0")
    model = compile_program(sliced(layer, "y0[:, -2:]"), threads=2)
    for batch, n in [(2, 19), (3, 1), (1, 0)]:
        inputs = random_inputs(whole, batch=batch, n=n)
        expected = interpret(whole, inputs, wide=True)["y0"][:, -2:]
        assert_close(model.run(inputs)["y0"], expected, 1e-4)


@pytest.mark.parametrize("seed", range(40))
def test_random_graphs(seed):
    rng = random.Random(seed)

    def build(b, x):
        values = [x]
        for _ in range(5):
            made = rng.choice(list(STEPS.values()))(b, rng.choice(values[-2:]))
            values.append(b.add(made, rng.choice(values)) if rng.random() < 0.3 else made)
        return values[:-3:-1]

    def index():
        return ", ".join(rng.choice([":", ":", "0", "-1:", "1:3", "::-2", "9:"]) for _ in range(3))

    first = index()
    second = rng.choice([[], [f"y1[{first}]"], [f"y1[{index()}]"]])
    lifted(sliced(build, f"y0[{first}]", *second))


def split_convolution(spans, window=1, groups=1):
    """Channels first, as ONNX has them, with a bias and an activation."""
    b = Builder()
    x = b.transpose(b.input(F32, [BATCH, 8, N]), [0, 2, 1])
    conv = composites.Conv((1,), (1,), (0,), (0,), groups, F32)
    y = b.transpose(b.emit(conv, x, weights(b, window, 8 // groups, 256)), [0, 2, 1])
    y = b.apply(fn.TANH, b.add(y, weights(b, 256, 1)))
    return program_of(b, *(b.slice(y, 1, start, length) for start, length in spans))


@pytest.mark.parametrize(
    ("spans", "options", "expected"),
    [
        ([(0, 128), (128, 128)], {}, [128, 128]),
        ([(192, 64), (0, 80), (80, 112)], {}, [64, 80, 112]),
        ([(0, 136), (128, 128)], {}, [256]),  # They overlap.
        ([(0, 208), (208, 48)], {}, [256]),
        ([(0, 128), (128, 128)], {"window": 3}, [256]),
        ([(0, 128), (128, 128)], {"groups": 2}, [256]),
    ],
)
def test_a_1x1_convolution_is_split_like_its_channels(spans, options, expected):
    program = split_convolution(spans, **options)
    inputs = random_inputs(program, **SIZES)
    before = interpret(program, inputs, wide=True)
    run_passes(program, CONTEXT, ["simplify", "slices"])
    verify(program.graph)
    for name, actual in interpret(program, inputs, wide=True).items():
        assert_close(actual, before[name], 1e-6)
    assert sorted(shape[-1] for name, shape in work(program) if name == "conv") == expected
