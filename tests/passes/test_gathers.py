"""Sampling reads whole pixels, and fusion leaves gathers out of nests that would slow them."""

import numpy as np
import onnx.parser
import pytest

import tilewright as tw
from tests.native import assert_runs_right, kernels_of, lowered
from tests.support import assert_close, program_of, random_inputs
from tilewright.frontends.onnx import read
from tilewright.ir import ops
from tilewright.ir.builder import Builder
from tilewright.ir.dtypes import F32, I64
from tilewright.ir.indexing import common_factors
from tilewright.ir.interpreter import interpret
from tilewright.ir.sizes import Symbol
from tilewright.passes.transposes.gathers import channel_axes
from tilewright.runtime.model import Model

N = Symbol("n")


def deformable_attention(channels):
    """Two heads sample two levels at four points, as Transformers exports it."""
    levels = "".join(
        f"""
        flat{i} = Reshape(level{i}, by_pixel)
        turned{i} = Transpose <perm = [0, 2, 1]> (flat{i})
        size{i} = Constant <value = int64[4] {{-1, {channels}, {height}, 3}}> ()
        image{i} = Reshape(turned{i}, size{i})
        sampled{i} = GridSample(image{i}, grid{i})
        stacked{i} = Unsqueeze(sampled{i}, third)"""
        for i, height in enumerate((2, 4))
    )
    text = f"""<ir_version: 10, opset_import: ["": 20]>
    attend (float[1, 6, 2, {channels}] level0, float[1, 12, 2, {channels}] level1,
            float[2, 18, 4, 2] grid0, float[2, 18, 4, 2] grid1, float[2, 1, 18, 8] weights)
        => (float[1, 18, {2 * channels}] y)
        <int64[3] by_pixel = {{0, 0, -1}}, int64[1] third = {{3}},
         int64[4] by_point = {{0, 0, 0, 8}}, int64[3] by_query = {{1, -1, 18}}>
    {{ {levels}
        stack = Concat <axis = 3> (stacked0, stacked1)
        points = Reshape(stack, by_point)
        terms = Mul(points, weights)
        sums = ReduceSum <keepdims = 0> (terms, third)
        heads = Reshape(sums, by_query)
        y = Transpose <perm = [0, 2, 1]> (heads)
    }}"""
    return read(onnx.parser.parse_model(text))


def within(kernel, kind):
    return [x for x in kernel.body.nodes() if isinstance(x.op, kind)]


def test_deformable_attention_sums_whole_pixels_in_one_kernel():
    kernels = kernels_of(assert_runs_right(deformable_attention(16)))
    (kernel,) = [x for x in kernels if within(x, ops.Gather)]
    assert kernel.kind == "reduce"
    assert [channel_axes(x) for x in within(kernel, ops.Gather)] == [(3, 3)] * 8
    assert not any(16 in x.results[0].shape for x in kernels if x.kind == "transpose")


def test_gathers_that_would_fill_few_lanes_of_a_sum_stay_out_of_it():
    kernels = kernels_of(assert_runs_right(deformable_attention(3)))
    assert [len(within(x, ops.Gather)) for x in kernels if x.kind == "reduce"] == [0]
    assert [n for x in kernels if (n := len(within(x, ops.Gather)))] == [4, 4]


@pytest.mark.parametrize("axis", [1, 2])
def test_a_lookup_of_rows_still_joins_its_sum(axis):
    b = Builder()
    rows = b.take(b.input(F32, [200, 64]), b.input(I64, [N, 32]), 0)
    assert len(kernels_of(assert_runs_right(program_of(b, b.sum(rows, [axis])), [{"n": 3}]))) == 1


def picked(points, side=101):
    b = Builder()
    x, shape = b.input(F32, [9, side, side]), (9, points)
    return program_of(b, b.gather(x, [b.iota(shape, 0), *(b.input(I64, [points]) for _ in "ij")]))


@pytest.mark.parametrize(("points", "axes"), [(3000, (2, 1)), (20, (0, 0))])
def test_only_an_image_that_is_sampled_densely_is_transposed(points, axes):
    kernels = kernels_of(assert_runs_right(picked(points)))
    assert [channel_axes(x) for kernel in kernels for x in within(kernel, ops.Gather)] == [axes]


def test_a_pixel_out_of_range_is_still_refused():
    program = picked(30, side=5)
    inputs = random_inputs(program) | {"x1": np.zeros(30, I64), "x2": np.arange(30) % 6}
    with pytest.raises(tw.InputError, match="out of range"):
        Model(lowered(program).executable).run(inputs)


@pytest.mark.parametrize(
    ("before", "after", "sizes"),
    [
        ((16, 32), (2, 256), [2, 8, 32]),
        ((8 * N, 1, 4), (N, 32), [N, 8, 4]),
        ((2, 3), (3, 2), None),
        ((N, 3), (3, N), None),
        ((0, 3), (3, 0), None),
    ],
)
def test_common_factors(before, after, sizes):
    found = common_factors(before, after)
    assert (found and found[0]) == sizes


@pytest.mark.parametrize("seed", range(40))
def test_transposes_around_a_reshape(seed):
    rng, b = np.random.default_rng(seed), Builder()
    x = b.transpose(b.input(F32, rng.permutation([2, 4, 6]).tolist()), rng.permutation(3).tolist())
    shape = [(2, 24), (8, 6), (12, 4), (2, 2, 12), (4, 1, 12), (2, 4, 3, 2)][seed % 6]
    program = program_of(b, b.transpose(b.reshape(x, shape), rng.permutation(len(shape)).tolist()))
    inputs = random_inputs(program)
    simpler = lowered(program).program
    assert_close(interpret(simpler, inputs)["y0"], interpret(program, inputs)["y0"], 0)


def test_weights_stay_on_the_right_of_a_product():
    b = Builder()
    weights = b.constant(np.random.default_rng(0).standard_normal((8, 8)), F32)
    x = b.transpose(b.input(F32, [8, N]), (1, 0))
    compiled = lowered(program_of(b, b.transpose(b.add(b.matmul(x, weights), x), (1, 0))))
    products = [x for kernel in kernels_of(compiled) for x in within(kernel, ops.MatMul)]
    assert [x.op.plan.packed for x in products] == [F32]


@pytest.mark.parametrize(("axis", "rank"), [(1, 2), (2, 3)])
def test_a_flattened_stack_is_a_concat_unless_it_interleaves(axis, rank):
    b = Builder()
    stack = b.concat([b.unsqueeze(b.input(F32, [N, 4]), [axis]) for _ in range(3)], axis)
    program = program_of(b, b.sum(b.mul(b.reshape(stack, (N, 12)), b.input(F32, [12])), [1]))
    kernels = kernels_of(assert_runs_right(program, [{"n": 5}]))
    assert [x.rank for kernel in kernels for x in within(kernel, ops.Concat)] == [rank]
