from dataclasses import replace

import numpy as np
import pytest

from tests.passes.transposes.graphs import RandomGraph, attention, elements_moved, nodes_of
from tests.support import assert_close, program_of, random_inputs
from tilewright.ir import composites, ops
from tilewright.ir import functions as fn
from tilewright.ir.builder import Builder
from tilewright.ir.dtypes import F32, I32, I64
from tilewright.ir.functions import Combiner
from tilewright.ir.interpreter import interpret
from tilewright.ir.printer import format_graph
from tilewright.ir.sizes import Symbol
from tilewright.ir.verifier import verify
from tilewright.passes.context import Context
from tilewright.passes.simplify import RULES, simplify
from tilewright.passes.transposes import move_transposes
from tilewright.pipeline import run_passes
from tilewright.rewrite.driver import apply_rules
from tilewright.targets.arm import NEON
from tilewright.targets.target import absorbs_nothing
from tilewright.targets.x86 import AVX2

N = Symbol("n")
BARE = replace(AVX2, absorbs_transpose=absorbs_nothing)
TO_LAST, TO_FIRST, HEADS = (0, 2, 3, 1), (0, 3, 1, 2), (0, 2, 1, 3)


def optimized(program, target=AVX2):
    """Runs the pass, checks that the meaning holds, and returns the transposes left."""
    inputs = random_inputs(program, n=3)
    expected = interpret(program, inputs)
    run_passes(program, Context(target), ["simplify", "transposes"])
    verify(program.graph)
    assert apply_rules(program.graph, RULES) == 0
    for name, actual in interpret(program, inputs).items():
        assert_close(actual, expected[name])
    return nodes_of(program.graph, ops.Transpose)


def swap(b, x):
    return b.move_axis(x, -1, -2)


def weights(b, *shape):
    return b.constant(np.random.default_rng(0).standard_normal(shape) / 4, F32)


@pytest.mark.parametrize("target", [AVX2, NEON, BARE])
@pytest.mark.parametrize("dtype", [F32, I32])
def test_sum_of_transposed_products_leaves_none(target, dtype):
    b = Builder()
    w, x, y, z = (swap(b, b.input(dtype, shape)) for shape in [(4, N), (5, 4), (6, N), (5, 6)])
    program = program_of(b, swap(b, b.add(b.matmul(w, x), b.matmul(y, z))))
    assert optimized(program, target) == []


CARRIERS = {
    "scalar factor": lambda b, x: b.mul(x, 3),
    "bias": lambda b, x: b.add(x, b.input(F32, [4, 1, 1])),
    "constant": lambda b, x: b.sub(weights(b, 4, 5, 6), x),
    "select": lambda b, x: b.select(b.apply(fn.LT, x, 0), b.apply(fn.NEG, x), 1),
    "cast": lambda b, x: b.cast(x, I32),
    "gelu": lambda b, x: b.emit(composites.Gelu(), x),
    "softmax": lambda b, x: b.emit(composites.Softmax((1,)), x),
    "layer norm": lambda b, x: b.emit(composites.LayerNorm((1, 3), 1e-5), x),
    "rotary": lambda b, x: b.emit(composites.Rotary(1), x, b.mul(x, 2), b.add(x, 1)),
    "reduce": lambda b, x: b.reduce(Combiner.MAXIMUM, x, [2], keep=True),
    "scan": lambda b, x: b.emit(ops.Scan(Combiner.SUM, 1), x),
    "sort": lambda b, x: b.emit(ops.ArgSort(3, True), x),
    "concat": lambda b, x: b.concat([x, b.mul(x, x)], 1),
    "slice": lambda b, x: b.slice(x, 2, 4, 2, -2),
    "pad": lambda b, x: b.pad(x, [0, 1, 2, 0], [0, 0, 1, 3], 7),
    "take": lambda b, x: b.take(x, b.constant([0, 0, 3, 4]), 2),
    "take a matrix": lambda b, x: b.sum(b.take(x, b.constant([[0, 1], [3, 4]]), 2), [3]),
    "reshape": lambda b, x: b.reshape(b.mul(b.reshape(x, [N, 2, 2, 30]), 2), [N, 4, 3, 10]),
}


@pytest.mark.parametrize("name", CARRIERS)
def test_inverse_transposes_cancel_through(name):
    b = Builder()
    x = b.transpose(b.input(F32, [N, 5, 6, 4]), TO_FIRST)
    assert optimized(program_of(b, b.transpose(CARRIERS[name](b, x), TO_LAST))) == []


@pytest.mark.parametrize("product", [attention, lambda b, q, k, v: b.matmul(b.add(q, k), v)])
def test_batch_axes_cancel_through_products(product):
    b = Builder()
    operands = [b.transpose(b.input(F32, [N, 2, 4, 4]), (1, 0, 2, 3)) for _ in range(3)]
    assert optimized(program_of(b, b.transpose(product(b, *operands), (1, 0, 2, 3)))) == []


def test_a_reshape_that_mixes_the_axes_stops_it():
    b = Builder()
    x = b.reshape(swap(b, b.input(F32, [4, 6])), [4, 6])
    assert len(optimized(program_of(b, swap(b, x)))) == 2


def test_a_transpose_stops_at_the_narrowest_place():
    b = Builder()
    x, y = (swap(b, b.input(F32, [4, 6])) for _ in range(2))
    total = b.add(b.add(b.add(x, y), b.input(F32, [6, 4])), b.input(F32, [6, 4]))
    (left,) = optimized(program_of(b, total))
    assert {x.op.position for x in left.operands[0].operands} == {0, 1}


def test_a_broadcast_costs_only_its_source():
    b = Builder()
    x = b.add(swap(b, b.input(F32, [N, 4, 5])), b.input(F32, [5, 4]))
    assert [x.shape for x in optimized(program_of(b, swap(b, x)))] == [(4, 5)]


def test_a_shared_product_is_computed_once():
    b = Builder()
    x = b.matmul(swap(b, b.input(F32, [4, 5])), swap(b, b.input(F32, [6, 4])))
    program = program_of(b, x, swap(b, x))
    assert len(optimized(program, BARE)) == 1
    assert len(nodes_of(program.graph, ops.MatMul)) == 1


def test_an_integer_product_plus_a_matrix_keeps_one_transpose():
    b = Builder()
    x, y, z = (b.input(I32, [4, 4]) for _ in range(3))
    assert len(optimized(program_of(b, swap(b, b.add(b.matmul(x, y), z))))) == 1


@pytest.mark.parametrize(("depth", "left"), [(8, 1), (2, 2)])
def test_lifting_out_of_a_product_depends_on_the_sizes(depth, left):
    b = Builder()
    x, y = (swap(b, b.input(F32, shape)) for shape in [(depth, 6), (6, depth)])
    assert len(optimized(program_of(b, b.matmul(x, y)), BARE)) == left


def test_what_is_left_goes_where_the_target_absorbs_it():
    def transposed(target):
        b = Builder()
        x = b.apply(fn.TANH, swap(b, b.input(F32, [4, N])))
        (left,) = optimized(program_of(b, b.matmul(x, b.input(F32, [4, 9]))), target)
        return left.operands[0].op.name

    assert (transposed(AVX2), transposed(NEON)) == ("tanh", "input")


def test_head_transposes_pass_a_rotary_to_reach_the_attention():
    b = Builder()
    q, k, v = (b.transpose(b.input(F32, [2, N, 3, 4]), HEADS) for _ in range(3))
    cos, sin = (b.broadcast(b.input(F32, [N, 4]), q.shape) for _ in range(2))
    q, k = (b.emit(composites.Rotary(3), x, cos, sin) for x in (q, k))
    program = program_of(b, attention(b, q, k, v))
    assert optimized(program) == list(program.graph.outputs[0].operands)


def test_cancelling_comes_before_sinking_into_shared_heads():
    b = Builder()
    q, k = b.input(F32, [2, 6, N, 4]), b.input(F32, [2, 2, N, 4])
    k = b.mul(b.apply(fn.TANH, k), b.input(F32, [N, 4]))
    k = b.reshape(b.broadcast(k, [2, 2, 3, N, 4], [0, 1, 3, 4]), [12, N, 4])
    k = swap(b, b.reshape(swap(b, k), [2, 6, 4, N]))
    assert optimized(program_of(b, attention(b, q, k, q))) == []


def test_a_small_gain_leaves_large_products_alone():
    b = Builder()
    x = b.matmul(b.input(F32, [20, 4, 4]), b.input(F32, [20, 4, 4]))
    x = b.add(x, swap(b, b.input(F32, [4, 4])))
    program = program_of(b, b.matmul(swap(b, b.input(F32, [20, 4, 4])), x))
    before = format_graph(program.graph)
    optimized(program)
    assert format_graph(program.graph) == before


def test_absorbed_transposes_stay_where_they_are():
    b = Builder()
    x = b.input(F32, [N, 8])
    for _ in range(4):
        x = b.apply(fn.TANH, b.matmul(x, swap(b, b.input(F32, [8, 8]))))
    program = program_of(b, x)
    before = format_graph(program.graph)
    optimized(program)
    assert format_graph(program.graph) == before


def conv(b, x, channels, window=3):
    pads = (window // 2,) * 2
    op = composites.Conv((1, 1), (1, 1), pads, pads, 1, F32)
    y = b.emit(op, b.transpose(x, TO_LAST), weights(b, window, window, x.shape[1], channels))
    return b.add(b.transpose(y, TO_FIRST), weights(b, channels, 1, 1))


def pool(b, x):
    padded = b.pad(b.transpose(x, TO_LAST), [0, 1, 1, 0], [0, 1, 1, 0], -np.inf)
    counts = tuple(size // 2 for size in x.shape[2:])
    windows = b.emit(ops.Windows(1, counts, (3, 3), (2, 2), (1, 1)), padded)
    return b.transpose(b.reduce(Combiner.MAXIMUM, windows, [3, 4]), TO_FIRST)


def block(b, x):
    """A residual block with squeeze-excite, then a pooled branch that is resized and joined."""
    y = conv(b, b.maximum(conv(b, x, 5), 0), 4)
    gate = b.apply(fn.SIGMOID, conv(b, b.mean(y, [2, 3], keep=True), 4, 1))
    x = b.apply(fn.TANH, b.add(x, b.mul(y, gate)))
    coarse = conv(b, pool(b, x), 2)
    for axis in (2, 3):
        coarse = b.take(coarse, b.constant(np.arange(x.shape[axis]) // 2), axis)
    return b.add(x, conv(b, b.concat([x, coarse], 1), 4, 1))


@pytest.mark.parametrize("batch", [1, N])
def test_a_cnn_converts_only_its_input(batch):
    b = Builder()
    x = conv(b, b.input(F32, [batch, 3, 6, 8]), 4)
    for _ in range(3):
        x = block(b, x)
    (left,) = optimized(program_of(b, b.matmul(b.mean(x, [2, 3]), weights(b, 4, 7))))
    assert isinstance(left.operands[0].op, ops.Input)


def test_a_channel_shuffle_stays_channels_last():
    b = Builder()
    x = b.reshape(conv(b, b.input(F32, [N, 3, 4, 5]), 6), [N, 2, 3, 4, 5])
    x = b.reshape(b.transpose(x, (0, 2, 1, 3, 4)), [N, 6, 4, 5])
    left = optimized(program_of(b, b.mean(conv(b, x, 2), [2, 3])))
    assert [x.op.permutation for x in left] == [TO_LAST, (0, 1, 2, 4, 3)]


def test_a_remark_names_the_transposes_removed():
    b = Builder(sources=("in",))
    x = swap(b, b.input(F32, [N, 4]))
    x = Builder(b.graph, ("exp",)).apply(fn.EXP, x)
    context = Context(AVX2)
    move_transposes(b.finish(swap(Builder(b.graph, ("out",)), x)), context)
    (remark,) = context.remarks
    assert (remark.status, remark.sources) == ("applied", ("in", "out"))
    assert remark.message == "removed 2 of 2 transposes: 0 elements move instead of 8*n"


def test_an_identity_permutation_is_no_transpose():
    b = Builder()
    x = b.emit(ops.Transpose((0, 1)), b.input(F32, [2, 2]))
    program = program_of(b, b.add(b.matmul(x, b.constant([[5, 6], [7, 8]], F32)), 1))
    assert optimized(program) == []
    result = interpret(program, {"x0": np.array([[1, 2], [3, 4]], F32)})
    assert result["y0"].tolist() == [[20, 23], [44, 51]]


@pytest.mark.parametrize("order", [(0, 1, 2), (1, 0, 2)])
def test_operands_swap_only_for_the_last_two_axes(order):
    b = Builder()
    x, y, z = (b.input(F32, [3, 3, 3]) for _ in range(3))
    inner = b.emit(ops.Transpose(order), b.matmul(x, y))
    program = program_of(b, b.matmul(inner, b.emit(ops.Transpose(order), z)))
    optimized(program, BARE)
    assert nodes_of(program.graph, ops.MatMul)[0].operands == tuple(program.graph.inputs[:2])


def test_a_transpose_after_a_reduction_that_drops_its_axis():
    b = Builder()
    x = b.reduce(Combiner.MAXIMUM, b.input(I64, [1, 1, 2, 2]), [2])
    program = program_of(b, b.transpose(x, (0, 2, 1)))
    assert optimized(program) == []
    result = interpret(program, {"x0": np.arange(1, 5).reshape(1, 1, 2, 2)})
    assert result["y0"].tolist() == [[[3], [4]]]


@pytest.mark.parametrize("target", [AVX2, NEON, BARE], ids=["x86", "neon", "bare"])
def test_random_graphs_keep_their_meaning_and_never_do_more(target):
    gains = 0
    for seed in range(150):
        program = RandomGraph(seed).program()
        graph = program.graph
        simplify(graph, Context(target))
        moved, products = elements_moved(graph), nodes_of(graph, ops.MatMul | composites.Attention)
        optimized(program, target)
        assert elements_moved(graph) <= moved, seed
        assert len(nodes_of(graph, ops.MatMul | composites.Attention)) <= len(products), seed
        gains += elements_moved(graph) < moved
    assert gains > 48
