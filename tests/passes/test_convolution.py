"""The forms that convolutions take on their way to kernels, and what those forms mean."""

import numpy as np
import pytest

from tests.kernels.test_convolution import CASES, Case, convolution, direct, dynamic, operands
from tests.support import assert_close, program_of, random_array
from tilewright.ir import ops
from tilewright.ir.builder import Builder
from tilewright.ir.dtypes import F16, F32
from tilewright.ir.functions import Combiner
from tilewright.ir.interpreter import interpret
from tilewright.kernels.matrices import Matrix
from tilewright.passes.context import Context
from tilewright.pipeline import run_passes
from tilewright.plans.winograd import Winograd
from tilewright.targets import find_target

TARGET = find_target("x86-64-avx2")


def kernels_of(program):
    run_passes(program, Context(TARGET))
    return [node.op for node in program.graph.nodes() if isinstance(node.op, ops.Kernel)]


def arithmetic(kernel):
    return [x.op.name for x in kernel.body.nodes() if isinstance(x.op, ops.Elementwise)]


@pytest.mark.parametrize("name", CASES)
def test_a_convolution_is_one_kernel_with_the_same_meaning(name):
    case = CASES[name]
    x, w = operands(case)
    program = convolution(case, w, dynamic(x.shape))
    assert [kernel.kind for kernel in kernels_of(program)] == ["conv"]
    assert_close(interpret(program, {"x0": x})["y0"], direct(case.op(), x, w))


def test_a_pointwise_convolution_reads_its_input_in_place():
    x, w = operands(CASES["pointwise"])
    (kernel,) = kernels_of(convolution(CASES["pointwise"], w, dynamic(x.shape)))
    (a,) = (x.operands[0] for x in kernel.body.nodes() if isinstance(x.op, ops.MatMul))
    layout = Matrix(a, lambda i, j: (0, i, j), *a.shape[1:]).in_memory
    assert (layout.row_stride, layout.column_stride) == (x.shape[-1], 1)


def test_a_pool_is_one_kernel_with_its_padding_and_its_division():
    b = Builder()
    padded = b.pad(b.input(F32, (1, 8, 8, 16)), (0, 1, 1, 0), (0, 1, 1, 0))
    windows = b.emit(ops.Windows(1, (8, 8), (3, 3), (1, 1), (1, 1)), padded)
    program = program_of(b, b.div(b.reduce(Combiner.SUM, windows, [3, 4]), 9))
    assert [kernel.kind for kernel in kernels_of(program)] == ["reduce"]


def scaled(name, scale, dtype=F32, also_unscaled=False):
    """The arithmetic that is left of `(conv + bias) * scale + shift`, which must keep its value."""
    case, b, rng = CASES[name], Builder(), np.random.default_rng(1)
    x, w = operands(case, dtype)
    bias, shift = (random_array(rng, F32, w.shape[-1:]) for _ in range(2))
    conv = b.emit(case.op(), b.input(dtype, x.shape), b.constant(w))
    scale = scale(rng, conv.shape)
    y = b.add(b.mul(b.add(conv, b.constant(bias)), b.constant(scale)), b.constant(shift))
    program = program_of(b, y, *[conv] * also_unscaled)
    left = [name for kernel in kernels_of(program) for name in arithmetic(kernel)]
    sums = direct(case.op(), x, w)
    terms = np.median(np.abs(sums)) * np.abs(scale) + np.abs(shift)
    assert_close(interpret(program, {"x0": x})["y0"], (sums + bias) * scale + shift, terms=terms)
    return left


def by_channel(rng, shape):
    return random_array(rng, F32, shape[-1:])


@pytest.mark.parametrize("name", ["grouped", "multiplier 3", "winograd"])
@pytest.mark.parametrize("scale", [by_channel, lambda *_: np.float32(0.3)], ids=["each", "all"])
def test_a_batch_norm_folds_into_the_weights_and_the_bias(name, scale):
    assert scaled(name, scale) == ["add"]


@pytest.mark.parametrize(
    "options",
    [
        {"scale": lambda rng, shape: random_array(rng, F32, (shape[-2], 1))},
        {"scale": lambda *_: np.float32(np.inf)},
        {"scale": by_channel, "dtype": F16},
        {"scale": by_channel, "also_unscaled": True},
    ],
    ids=["by column", "infinite", "narrow weights", "another user"],
)
def test_a_scale_that_must_stay(options):
    assert scaled("grouped", **options) == ["add", "mul", "add"]


def tile_for(case, first_weight=1):
    x, w = operands(case)
    w[0, 0, 0, 0] = first_weight
    (kernel,) = kernels_of(convolution(case, w, x.shape))
    return next((x.op.tile for x in kernel.body.nodes() if isinstance(x.op, Winograd)), None)


@pytest.mark.parametrize(
    ("side", "inputs", "outputs", "tile"),
    [(56, 64, 64, (4, 4)), (7, 256, 256, (2, 2)), (2, 256, 256, None), (56, 3, 64, None)],
)
def test_winograd_needs_channels_and_pixels(side, inputs, outputs, tile):
    assert tile_for(Case((1, side, side, inputs), (3, 3, inputs, outputs), (1, 1))) == tile


@pytest.mark.parametrize(("precision", "is_tiled"), [(16, True), (8, False)])
def test_winograd_beats_16_bits_on_an_image_of_any_size(precision, is_tiled):
    case = Case((1, 56, 56, 32), (3, 3, 32, 32), (1, 1))
    program = convolution(case, operands(case)[1], dynamic(case.image))
    run_passes(program, Context(find_target("x86-64-avx512+avx512vnni"), precision=precision))
    bodies = (x.op.body for x in program.graph.nodes() if isinstance(x.op, ops.Kernel))
    assert any(isinstance(x.op, Winograd) for body in bodies for x in body.nodes()) == is_tiled


def test_winograd_is_not_for_an_infinite_weight():
    assert tile_for(CASES["winograd"], np.inf) is None
