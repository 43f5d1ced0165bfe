"""Which ops share a kernel."""

from dataclasses import replace

import numpy as np
import pytest

from tests.native import assert_runs_right, kernels_of, kinds_of
from tests.support import program_of
from tilewright.ir import functions as fn
from tilewright.ir import ops
from tilewright.ir.builder import Builder
from tilewright.ir.composites import LayerNorm, Softmax
from tilewright.ir.dtypes import F32
from tilewright.ir.functions import Combiner
from tilewright.ir.sizes import Symbol
from tilewright.targets import Position, find_target
from tilewright.targets.target import absorbs_nothing

N = Symbol("n")
SIZES = [{"n": 1}, {"n": 37}]


def weights(b, *shape):
    return b.constant(np.random.default_rng(len(b.graph.fresh)).standard_normal(shape), F32)


def kinds(b, *outputs, **options):
    return kinds_of(assert_runs_right(program_of(b, *outputs), SIZES, **options))


@pytest.mark.parametrize(
    ("policy", "before", "after"),
    [
        (lambda order, position: True, 0, 0),
        (lambda order, position: position in (Position.OPERAND_A, Position.OPERAND_B), 0, 1),
        (lambda order, position: position is Position.ELSEWHERE, 3, 1),
        (absorbs_nothing, 3, 1),
    ],
    ids=["everywhere", "inputs", "elementwise", "nowhere"],
)
def test_the_target_decides_which_transposes_attention_absorbs(policy, before, after):
    b = Builder()
    q, k, v = (b.transpose(b.input(F32, [2, N, 3, 8]), [0, 2, 1, 3]) for _ in range(3))
    scores = b.mul(b.matmul(q, b.move_axis(k, 2, 3)), 0.3)
    result = b.transpose(b.matmul(b.emit(Softmax((3,)), scores), v), [0, 2, 1, 3])
    target = replace(find_target("host"), absorbs_transpose=policy)
    assert (
        kinds(b, result, target=target)
        == ["transpose"] * before + ["attention"] + ["transpose"] * after
    )


@pytest.mark.parametrize(("absorbs", "expected"), [(True, []), (False, ["transpose"])])
def test_the_target_decides_about_permuted_elementwise_loads(absorbs, expected):
    b = Builder()
    result = b.add(b.transpose(b.input(F32, [N, 5]), [1, 0]), b.input(F32, [5, N]))
    target = replace(find_target("host"), absorbs_transpose=lambda order, position: absorbs)
    assert kinds(b, result, target=target) == [*expected, "elementwise"]


def test_an_elementwise_kernel_has_several_outputs():
    b = Builder()
    shared = b.apply(fn.EXP, b.input(F32, [N, 9]))
    compiled = assert_runs_right(program_of(b, b.emit(LayerNorm((1,), 0.1), shared), shared), SIZES)
    assert [len(kernel.results) for kernel in kernels_of(compiled)] == [2]


def test_a_detour_through_another_kernel_forms_no_cycle():
    b = Builder()
    first = b.apply(fn.TANH, b.matmul(b.input(F32, [N, 9]), weights(b, 9, 9)))
    assert kinds(b, b.add(first, b.matmul(first, weights(b, 9, 9)))) == ["matmul", "matmul"]


def test_an_epilogue_does_not_read_its_own_product_elsewhere():
    b = Builder()
    product = b.matmul(b.input(F32, [N, 9]), b.input(F32, [9, N]))
    outputs = [b.add(product, b.transpose(product, [1, 0])), b.sub(product, b.flip(product, 0))]
    assert kinds(b, *outputs).count("matmul") == 1


def test_costly_work_is_not_repeated_by_a_broadcast():
    b = Builder()
    result = b.add(b.input(F32, [N, 64]), b.apply(fn.EXP, b.input(F32, [64])))
    assert kinds(b, result) == ["elementwise", "elementwise"]


def test_a_spelling_that_is_not_raised_still_shares_its_rows():
    b = Builder()
    x = b.input(F32, [N, 50])
    low, high = (b.reduce(c, x, [1], keep=True) for c in (Combiner.MINIMUM, Combiner.MAXIMUM))
    assert kinds(b, b.div(b.sub(x, low), b.sub(high, low))) == ["reduce"]


def test_reductions_along_different_axes_do_not():
    b = Builder()
    x = b.input(F32, [N, N])
    assert kinds(b, b.add(b.sub(x, b.sum(x, [0], True)), b.sum(x, [1], True))) == ["reduce"] * 2


def test_a_long_chain_is_cut_into_kernels_of_bounded_size():
    b = Builder()
    x = b.input(F32, [N])
    for i in range(300):
        x = b.sub(0.001 * i, x)
    assert 2 <= len(kinds(b, x)) <= 6


def test_the_minimal_pipeline_fuses_nothing():
    b = Builder()
    y = b.apply(fn.TANH, b.add(b.matmul(b.input(F32, [N, 9]), weights(b, 9, 9)), 1))
    expected = ["matmul", "elementwise", "elementwise", "transpose"]
    assert kinds(b, b.transpose(y, [1, 0]), optimize=False) == expected


def test_identical_kernels_are_compiled_once():
    b = Builder()
    x = b.input(F32, [N, 8])
    for _ in range(5):
        x = b.apply(fn.TANH, b.matmul(x, weights(b, 8, 8)))
    compiled = assert_runs_right(program_of(b, x), SIZES)
    assert len(compiled.launched) == 5
    assert len({launch.name for _, launch in compiled.launched}) == 1


def test_a_kernel_waits_for_the_sizes_that_it_uses():
    b = Builder()
    product = b.matmul(b.input(F32, [N, 4]), weights(b, 4, 4))
    positive = b.cast(b.apply(fn.LT, 0, product), np.dtype(np.int64))
    (count,) = b.read_sizes(b.sum(positive, [0, 1]), signed=False)
    filled = b.emit(ops.Iota(count))
    assert "matmul" in kinds(b, b.add(product, count), filled)


def test_an_exposed_transpose_runs_before_the_siblings_that_read_it():
    b = Builder()
    x = b.input(F32, [N, 4])
    first, second = (b.matmul(x, b.transpose(b.input(F32, [5, 4]), [1, 0])) for _ in range(2))
    target = replace(find_target("host"), absorbs_transpose=absorbs_nothing)
    assert kinds(b, b.sum(first, [1]), second, target=target).count("transpose") == 2


def attention_layers(count):
    """They share a mask and a divisor, and each node is named for its layer."""
    b = Builder()
    x, mask = b.input(F32, [2, 3, N, 8]), b.input(F32, [2, 1, N, N])
    mask = Builder(b.graph, ("mask",)).apply(fn.TANH, mask)
    for layer in range(count):

        def named(name, layer=layer):
            return Builder(b.graph, (f"{layer}/{name}",))

        packed = named("project").matmul(x, weights(b, 8, 24))
        q, k, v = (named("split").slice(packed, 3, start, 8) for start in (0, 8, 16))
        scores = named("div").div(named("product").matmul(q, b.move_axis(k, 2, 3)), 3)
        scores = named("add").add(mask, scores)
        x = named("weigh").matmul(named("softmax").emit(Softmax((3,)), scores), v)
    launched = assert_runs_right(program_of(b, x), SIZES, tolerance=1e-3).launched
    return [(node, launch) for node, launch in launched if node.op.kind == "attention"]


def test_a_kernel_names_only_the_nodes_whose_work_it_does():
    steps = ["split", "product", "div", "add", "softmax", "weigh"]
    assert [set(node.sources) for node, _ in attention_layers(3)] == [
        {f"{layer}/{step}" for step in steps} for layer in range(3)
    ]


def test_equal_bodies_agree_wherever_their_operands_were_made():
    first, second, third = (launch.name for _, launch in attention_layers(3))
    assert first == second == third
