"""Convolution kernels against a direct sum over taps in NumPy."""

import itertools
from dataclasses import dataclass, replace

import numpy as np
import pytest

from tests.kernels.test_arm import NEON, SME, assert_emulates_right
from tests.native import assert_runs_right, kinds_of, lowered
from tests.support import assert_close, program_of, random_array
from tilewright.compiler import compile_program
from tilewright.ir.builder import Builder
from tilewright.ir.composites import Conv
from tilewright.ir.dtypes import BF16, F16, F32, F64, FLOATS, I8, I32, U8, working_type
from tilewright.ir.functions import Combiner
from tilewright.ir.ops import Kernel, Windows
from tilewright.ir.sizes import Symbol
from tilewright.passes.context import Context
from tilewright.pipeline import run_passes
from tilewright.plans.winograd import Winograd
from tilewright.runtime.model import Model
from tilewright.targets import find_target

HOST = find_target("host")
TARGETS = ["host", *["x86-64-avx2"] * (HOST.architecture == "x86-64")]


@dataclass(frozen=True)
class Case:
    image: tuple
    filters: tuple
    before: tuple = ()
    after: tuple = ()
    strides: tuple = ()
    dilations: tuple = ()

    def op(self, dtype=F32):
        rank = len(self.image) - 2
        before = self.before or (0,) * rank
        strides, dilations = (given or (1,) * rank for given in (self.strides, self.dilations))
        groups = self.image[-1] // self.filters[-2]
        return Conv(strides, dilations, before, self.after or before, groups, dtype)


def direct(op, x, w, fill=0):
    wide = np.float64 if x.dtype in FLOATS else np.int64
    pads = [(0, 0), *zip(op.before, op.after, strict=True), (0, 0)]
    x, w = np.pad(x.astype(wide), pads, constant_values=fill), w.astype(wide)
    axes = list(zip(x.shape[1:-1], w.shape[:-2], op.strides, op.dilations, strict=True))
    counts = [len(range(0, size - (taps - 1) * d, s)) for size, taps, s, d in axes]
    y = np.zeros((len(x), *counts, op.groups, w.shape[-1] // op.groups), wide)
    for tap in itertools.product(*map(range, w.shape[:-2])):
        part = x
        for axis, (k, count, (*_, s, d)) in enumerate(zip(tap, counts, axes, strict=True), 1):
            part = part.take(k * d + s * np.arange(count), axis)
        part = part.reshape(*y.shape[:-1], w.shape[-2])
        y += np.einsum("...gi,igo->...go", part, w[tap].reshape(-1, *y.shape[-2:]))
    return y.reshape(*y.shape[:-2], w.shape[-1]).astype(F64 if wide is np.float64 else I32)


def operands(case, dtype=F32, weight_dtype=None):
    rng = np.random.default_rng(0)
    x = random_array(rng, dtype, case.image)
    return x, random_array(rng, weight_dtype or dtype, case.filters)


def slow(*names):
    return [pytest.param(name, marks=pytest.mark.slow) for name in names]


def dynamic(shape):
    return (*(Symbol(f"s{axis}") for axis in range(len(shape) - 1)), shape[-1])


def convolution(case, w, shape):
    b = Builder()
    return program_of(b, b.emit(case.op(), b.input(F32, shape), b.constant(w)))


CASES = {
    "pointwise": Case((2, 5, 7, 19), (1, 1, 19, 53)),
    "pointwise, strided and padded": Case((2, 9, 7, 24), (1, 1, 24, 8), (1, 0), (0, 2), (2, 3)),
    "stem": Case((2, 23, 30, 3), (7, 7, 3, 20), (3, 3), strides=(2, 2)),
    "deep": Case((1, 27, 26, 101), (3, 3, 101, 9), (1, 1), (0, 1), strides=(2, 2)),
    "dilated": Case((1, 9, 11, 17), (3, 2, 17, 5), (4, 1), (0, 3), dilations=(2, 3)),
    "grouped": Case((2, 6, 7, 15), (3, 3, 5, 21), (1, 1)),
    "one channel": Case((2, 40, 1), (10, 1, 7), (9,), (1,), strides=(5,)),
    "1-D, unpadded": Case((3, 20, 6), (3, 6, 18)),
    "3-D": Case((2, 4, 5, 6, 7), (2, 3, 3, 7, 10), (1, 0, 1), (0, 1, 2), strides=(1, 2, 1)),
    "depthwise": Case((2, 7, 19, 37), (3, 3, 1, 37), (1, 1)),
    "depthwise, strided": Case((1, 9, 21, 300), (5, 5, 1, 300), (2, 1), (1, 2), (2, 2)),
    "depthwise, long": Case((2, 50, 20), (13, 1, 20), (24,), (0,), dilations=(2,)),
    "depthwise, 3-D": Case((1, 3, 4, 5, 3), (2, 2, 2, 1, 3)),
    "multiplier 3": Case((2, 5, 9, 19), (3, 3, 1, 57), (1, 1)),
    "multiplier 20": Case((1, 5, 9, 3), (3, 3, 1, 60), (1, 1)),
    "multiplier 2": Case((1, 5, 9, 21), (3, 3, 1, 42), (1, 1)),
    "groups of 4": Case((2, 7, 19, 268), (3, 3, 4, 268), (1, 1)),
    "groups of 8 to 4": Case((1, 9, 21, 40), (3, 5, 8, 20), (2, 1), (1, 2), (2, 2)),
    "groups of 3": Case((2, 30, 33), (11, 3, 33), (9,), dilations=(2,)),
    "groups of 5 to 6": Case((1, 6, 7, 45), (1, 1, 5, 54)),
    "winograd": Case((2, 19, 26, 70), (3, 3, 70, 75), (1, 0), (2, 1)),
    "winograd, small": Case((1, 5, 7, 130), (3, 3, 130, 140), (1, 1)),
    "winograd, 1-D": Case((2, 301, 40), (3, 40, 50), (1,), (3,)),
    "winograd, long": Case((1, 333, 48), (11, 48, 35), (25,), (0,), dilations=(5,)),
    "winograd, 1-D strided": Case((2, 412, 130), (5, 130, 120), (2,), (0,), strides=(2,)),
    "winograd, strided": Case((1, 39, 42, 140), (5, 5, 140, 170), (1, 0), strides=(2, 2)),
    "winograd, dilated": Case((1, 23, 30, 70), (3, 3, 70, 64), (2, 3), dilations=(2, 3)),
    "winograd, 5x5": Case((1, 15, 17, 48), (5, 5, 48, 40), (2, 2)),
    "winograd, 7x1": Case((2, 20, 9, 100), (7, 1, 100, 90), (3, 0), strides=(1, 2)),
    "winograd, 3-D": Case((1, 6, 7, 9, 72), (3, 3, 3, 72, 80), (1, 1, 1)),
}
EACH_KERNEL = ["stem", "depthwise", "winograd"]


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("name", CASES)
def test_fixed_sizes(name, target):
    case = CASES[name]
    x, w = operands(case)
    model = compile_program(convolution(case, w, x.shape), target)
    assert_close(model(x), direct(case.op(), x, w))


def method_of(name, target="x86-64-avx2"):
    """The op that the one kernel of a case is built around."""
    x, w = operands(CASES[name])
    program = convolution(CASES[name], w, x.shape)
    run_passes(program, Context(find_target(target)))
    (kernel,) = (node.op for node in program.graph.nodes() if isinstance(node.op, Kernel))
    return kernel.description.anchor.op


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(("name", "tile"), [("winograd", (4, 4)), ("winograd, small", (2, 2))])
def test_the_cases_cover_both_tiles(name, tile, target):
    assert method_of(name, target).tile == tile


@pytest.mark.parametrize("name", [name for name in CASES if name.startswith("winograd")])
def test_the_cases_for_winograd_use_it(name):
    assert isinstance(method_of(name), Winograd)


@pytest.mark.parametrize("name", [name for name in CASES if name.startswith("group")])
def test_only_narrow_groups_share_a_vector(name):
    assert isinstance(method_of(name), Conv) == (name != "grouped")


@pytest.mark.parametrize(
    "name",
    [
        *EACH_KERNEL,
        "groups of 4",
        "winograd, long",
        "winograd, 1-D strided",
        *slow("pointwise", "deep", "grouped", "3-D", "winograd, dilated", "winograd, 3-D"),
    ],
)
def test_dynamic_sizes_with_bias_residual_and_activation(name):
    case, b = CASES[name], Builder()
    rng, (x, w) = np.random.default_rng(1), operands(case)
    bias = random_array(rng, F32, w.shape[-1:])
    y = b.emit(case.op(), b.input(F32, dynamic(x.shape)), b.constant(w))
    residual = b.conform(
        b.input(F32, (Symbol("r"), *y.shape[-1:])), (y.type.count // len(bias), len(bias))
    )
    y = b.maximum(b.add(b.add(y, b.constant(bias)), b.reshape(residual, y.shape)), 0)
    model = compile_program(program_of(b, y))
    rank = x.ndim - 2
    for leading in [x.shape[:-1], (3, *[1] * rank), (0, *[8] * rank), (1, *(9, 33, 2)[:rank])]:
        x = random_array(rng, F32, (*leading, x.shape[-1]))
        expected = direct(case.op(), x, w)
        extra = random_array(rng, F32, expected.shape)
        actual = model(x, extra.reshape(-1, len(bias)))
        assert_close(actual, np.maximum(expected + bias + extra, 0))


@pytest.mark.slow
@pytest.mark.parametrize("name", EACH_KERNEL)
def test_padding_that_depends_on_the_size(name):
    case = CASES[name]
    (x, w), shape = operands(case), dynamic(case.image)

    def padded(image):
        return replace(case, before=(image[1] % 3, 1), after=(0, image[2] % 4))

    model = compile_program(convolution(padded(shape), w, shape))
    for image in (x, x[:, 1:, 1:]):
        assert_close(model(image), direct(padded(image.shape).op(), image, w))


@pytest.mark.parametrize("name", ["stem", "depthwise", *slow("winograd", "pointwise", "grouped")])
def test_channels_first_with_weights_that_are_inputs(name):
    case, b = CASES[name], Builder()
    x, w = operands(case)
    inputs = x.transpose(0, 3, 1, 2), w.transpose(3, 2, 0, 1)
    image, filters = (b.input(F32, array.shape) for array in inputs)
    y = b.emit(case.op(), b.move_axis(image, 1, -1), b.transpose(filters, (2, 3, 1, 0)))
    model = compile_program(program_of(b, b.move_axis(y, -1, 1)))
    assert_close(model(*inputs), direct(case.op(), x, w).transpose(0, 3, 1, 2))


@pytest.mark.parametrize("name", ["dilated", "stem", "depthwise"])
@pytest.mark.parametrize("dtype", [F16, BF16, F64], ids=str)
def test_other_floats(name, dtype):
    case, b = CASES[name], Builder()
    x, w = operands(case, dtype)
    op = case.op(working_type(dtype))
    model = compile_program(program_of(b, b.emit(op, b.input(dtype, x.shape), b.constant(w))))
    assert_close(model(x), direct(op, x, w), 1e-13 if dtype == F64 else 1e-5)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    ("name", "dtype"),
    [("pointwise", U8), ("stem", U8), ("deep", I8), ("grouped", U8), ("depthwise", U8)],
    ids=str,
)
def test_integers_padded_with_a_zero_point(name, dtype, target):
    case, b, rng = CASES[name], Builder(), np.random.default_rng(2)
    x, w = (rng.integers(0, 256, shape).astype(U8) for shape in (case.image, case.filters))
    x, w, op = x.view(dtype), w.view(I8), case.op(I32)
    image = b.input(dtype, x.shape)
    padded = b.pad(image, (0, *op.before, 0), (0, *op.after, 0), b.input(dtype, ()))
    y = b.emit(replace(op, before=(0, 0), after=(0, 0)), padded, b.constant(w))
    model = compile_program(program_of(b, y), target)
    assert_close(model(x, np.array(113, dtype)), direct(op, x, w, 113))


@pytest.mark.parametrize("name", EACH_KERNEL)
def test_neither_threads_nor_other_items_change_a_bit(name):
    case = CASES[name]
    x, w = operands(case)
    one, three = (
        compile_program(convolution(case, w, dynamic(x.shape)), threads=n) for n in (1, 3)
    )
    beside_nans = np.concatenate([np.full_like(x, np.nan), x, np.full_like(x, np.inf)])
    np.testing.assert_array_equal(three(beside_nans)[2:4], one(x))


@pytest.mark.slow
@pytest.mark.parametrize("target", [NEON, SME])
@pytest.mark.parametrize("name", [*EACH_KERNEL, "grouped"])
def test_arm_under_emulation(name, target):
    x, w = operands(CASES[name])
    program = convolution(CASES[name], w, dynamic(x.shape))
    assert_emulates_right(program, target, [{"s0": 2, "s1": 7, "s2": 10}])


def test_an_image_that_is_a_slice_of_channels():
    case, b = CASES["stem"], Builder()
    x, w = operands(case)
    wider = np.concatenate([x + 1, x], -1)
    y = b.emit(case.op(), b.slice(b.input(F32, wider.shape), -1, 3, 3), b.constant(w))
    assert_close(compile_program(program_of(b, y))(wider), direct(case.op(), x, w))


def test_convolutions_that_share_their_padding():
    b = Builder()
    cases = [Case((1, 6, 9, 8), w, (1, 1)) for w in [(3, 3, 8, 8), (3, 3, 1, 8), (3, 3, 4, 8)]]
    image, (x, _) = b.input(F32, cases[0].image), operands(cases[0])
    results = [b.emit(case.op(), image, b.constant(operands(case)[1])) for case in cases]
    model = compile_program(program_of(b, b.mul(b.add(results[0], results[1]), results[2])))
    first, second, third = (direct(case.op(), x, operands(case)[1]) for case in cases)
    assert_close(model(x), (first + second) * third)


def test_a_constant_of_the_whole_shape_is_not_a_bias():
    case, b = Case((1, 3, 3, 136), (1, 1, 34, 136)), Builder()
    x, w = operands(case)
    addend = random_array(np.random.default_rng(3), F32, x.shape)
    y = b.add(b.emit(case.op(), b.input(F32, x.shape), b.constant(w)), b.constant(addend))
    model = compile_program(program_of(b, b.mul(y, b.constant(addend))))
    assert_close(model(x), (direct(case.op(), x, w) + addend) * addend)


@pytest.mark.parametrize(
    ("combiner", "dtype", "channels"),
    [(Combiner.MAXIMUM, F32, 21), (Combiner.SUM, F32, Symbol("c")), (Combiner.MINIMUM, I8, 21)],
    ids=str,
)
def test_pooling(combiner, dtype, channels):
    b, pads, fill = Builder(), (0, 1, 2, 0), combiner.identity(dtype)
    height, width = Symbol("h"), Symbol("w")
    padded = b.pad(b.input(dtype, (2, height, width, channels)), pads, pads, fill)
    windows = Windows(1, ((height + 1) // 2, width + 2), (3, 2), (2, 1), (1, 2))
    model = compile_program(program_of(b, b.reduce(combiner, b.emit(windows, padded), [3, 4])))
    x = random_array(np.random.default_rng(4), dtype, (2, 7, 19, 21 if channels == 21 else 300))
    if dtype in FLOATS:
        x[0, 2, 3, 4] = np.nan
    padded = np.pad(x, [(n, n) for n in pads], constant_values=fill)
    view = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (1, 2))[:, ::2, ..., ::2]
    assert_close(model(x), combiner.ufunc.reduce(view, (4, 5)))


@pytest.mark.parametrize("name", ["deep", "grouped"])
def test_filters_that_are_inputs_need_no_kernel_of_their_own(name):
    case, b = CASES[name], Builder()
    x, w = operands(case)
    by_output = w.transpose(3, 2, 0, 1)
    image, filters = b.input(F32, x.shape), b.input(F32, by_output.shape)
    compiled = lowered(program_of(b, b.emit(case.op(), image, b.transpose(filters, [2, 3, 1, 0]))))
    assert kinds_of(compiled) == ["conv"]
    assert_close(Model(compiled.executable)(x, by_output), direct(case.op(), x, w))


IMAGES = {
    "every other channel": lambda b, x: b.slice(b.concat([x, x], -1), -1, 0, x.shape[-1], 2),
    "one channel for all": lambda b, x: b.broadcast(b.sum(x, [3]), x.shape, [0, 1, 2]),
    "generated": lambda b, x: b.cast(b.iota(x.shape, 2), F32),
    "padded and then cut": lambda b, x: b.slice(b.pad(x, (0, 2, 0, 0), (0,) * 4), 1, 1, 7),
    "padded in its channels": lambda b, x: b.pad(
        b.slice(x, -1, 0, 2), (0, 1, 0, 1), (0, 0, 1, x.shape[-1] - 3)
    ),
}


@pytest.mark.parametrize("name", EACH_KERNEL)
@pytest.mark.parametrize("image", IMAGES)
def test_images_whose_pixels_are_not_whole_in_memory(image, name):
    case, b = CASES[name], Builder()
    x = IMAGES[image](b, b.input(F32, case.image))
    assert_runs_right(program_of(b, b.emit(case.op(), x, b.constant(operands(case)[1]))))


@pytest.mark.parametrize(
    ("fill", "kinds"), [(0, ["transpose", "conv"]), (1, ["copy", "transpose", "conv"])]
)
def test_an_input_that_is_padded_with_its_channels_first(fill, kinds):
    case, b = Case((1, 60, 62, 3), (3, 3, 3, 16)), Builder()
    x, w = operands(case)
    padded = b.pad(b.input(F32, (1, 3, 60, 62)), (0, 0, 0, 2), (0, 0, 1, 1), fill)
    y = b.emit(case.op(), b.transpose(padded, (0, 2, 3, 1)), b.constant(w))
    stages = lowered(program_of(b, y))
    assert kinds_of(stages) == kinds
    image = np.pad(x, [(0, 0), (0, 1), (2, 1), (0, 0)], constant_values=fill)
    assert_close(Model(stages.executable)(x.transpose(0, 3, 1, 2)), direct(case.op(), image, w))
