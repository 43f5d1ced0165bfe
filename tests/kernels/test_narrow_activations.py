"""Activations that stay narrow from one kernel to the next, against the same graphs in f64."""

import numpy as np
import pytest

from tests.kernels.modelled import vnni_target
from tests.kernels.test_precision import ERRORS, IS_X86, assert_near, formats_of
from tests.native import kernels_of, kinds_of, lowered
from tests.support import program_of, random_inputs
from tilewright.frontends.common.convolution import convolve_transposed
from tilewright.frontends.common.pooling import Pool
from tilewright.frontends.common.sliding import Geometry, Slide
from tilewright.ir.builder import Builder
from tilewright.ir.composites import Conv, Gelu, RmsNorm, Silu
from tilewright.ir.dtypes import F32, U32
from tilewright.ir.sizes import Symbol
from tilewright.options import ByNode
from tilewright.plans.kernels import BandedKernel
from tilewright.runtime.model import Model

pytestmark = pytest.mark.skipif(not IS_X86, reason="VNNI is modelled on x86")

N, H, W = Symbol("n"), Symbol("h"), Symbol("w")
SIZES = [{"n": 1, "h": 4, "w": 4}, {"n": 2, "h": 14, "w": 22}]


class Net:
    def __init__(self):
        self.b, self.rng = Builder(), np.random.default_rng(0)

    def weights(self, *shape, terms=1):
        return self.b.constant(self.rng.standard_normal(shape, F32) / F32.type(terms**0.5))

    def image(self, channels):
        return self.b.input(F32, (N, H, W, channels))

    def conv(self, x, outputs, size=1, stride=1, groups=1, dilation=1):
        inputs, padding = x.shape[-1] // groups, (size // 2 * dilation,) * 2
        op = Conv((stride,) * 2, (dilation,) * 2, padding, padding, groups, F32)
        w = self.weights(size, size, inputs, outputs, terms=size * size * inputs)
        return self.b.add(self.b.emit(op, x, w), self.weights(outputs, terms=9))

    def relu(self, x):
        return self.b.maximum(x, 0)

    def pool(self, x, size=3):
        slides = [Slide(side, size, 2, 1, size // 2, size // 2) for side in x.shape[1:3]]
        return Pool(self.b, slides).maximum(x)

    def program(self, *outputs):
        return program_of(self.b, *outputs)


def residual(net):
    x = net.relu(net.conv(net.image(48), 128))
    inner = net.relu(net.conv(net.relu(net.conv(x, 40, 3, 2)), 64, 3, dilation=2))
    y = net.relu(net.b.add(net.conv(inner, 256), net.conv(x, 256, 1, 2)))
    y = net.relu(net.b.add(y, net.conv(net.relu(net.conv(y, 64)), 256)))
    return net.conv(y, 48)


def pooled(net):
    """What the pool reads is negative as often as not, so its padding must be -inf."""
    x = net.conv(net.image(3), 64, 7, 2)
    return net.conv(net.pool(x), 48), net.conv(x, 5)


def depthwise(net):
    x = net.b.emit(Silu(), net.conv(net.image(48), 300))
    return net.conv(net.conv(x, 300, 3, groups=300), 320), net.pool(x)


def split_and_joined(net):
    x = net.b.emit(Silu(), net.conv(net.image(48), 128))
    low, high = (net.b.slice(x, 3, start, 64) for start in (0, 64))
    return net.conv(net.b.concat([low, high, net.conv(high, 64, 3)], 3), 48)


def grouped(net):
    x = net.relu(net.conv(net.image(48), 128, 3, 2))
    return net.conv(net.conv(x, 128, 3, 2, groups=2), 48)


def upsampled(net):
    b, x = net.b, net.relu(net.conv(net.image(48), 64))
    geometry = Geometry((2, 2), (1, 1), (0,) * 4)
    learned = convolve_transposed(b, x, net.weights(64, 32, 2, 2, terms=64), geometry, 1, (0, 0))
    nearest = b.reshape(b.broadcast(x, (N, H, 2, W, 2, 64), (0, 1, 3, 5)), (N, 2 * H, 2 * W, 64))
    return net.conv(learned, 48, 3, 2), net.conv(nearest, 48, 3, 2)


NETWORKS = [residual, pooled, depthwise, split_and_joined, upsampled]


def program_for(network):
    outputs = network(net := Net())
    return net.program(*outputs if isinstance(outputs, tuple) else [outputs])


def stored_floats(compiled):
    """How many images its kernels write in f32."""
    results = (x for kernel in kernels_of(compiled) for x in kernel.body.outputs)
    return sum(x.dtype != U32 for x in results if x.shape[-1] > 3)


@pytest.mark.parametrize("network", NETWORKS)
def test_only_a_network_s_results_are_floats(network):
    program = program_for(network)
    compiled = lowered(program, "x86-64-avx512+avx512vnni-linux", precision=8)
    assert stored_floats(compiled) == len(program.graph.outputs)
    assert kinds_of(compiled).count("narrow") == 1


@pytest.mark.parametrize(
    ("network", "target", "precision"),
    [
        *((x, "host", 8) for x in NETWORKS),
        (grouped, "modelled", 8),
        (split_and_joined, "x86-64-avx2", 8),
        (depthwise, "x86-64-avx2", 16),
        (pooled, "host", 4),
    ],
)
def test_they_are_near_the_true_ones(network, target, precision):
    target = vnni_target() if target == "modelled" else target
    assert_near(program_for(network), target, precision, SIZES, 2 * ERRORS[precision])


def test_pixels_that_cannot_be_negative_need_no_sign():
    compiled = lowered(program_for(residual), vnni_target(), precision=8)
    assert sorted(x[:2] for x in formats_of(compiled)) == ["i8", *["u8"] * 7]


def test_a_pixel_affects_only_the_windows_that_hold_it():
    net = Net()
    program = net.program(net.conv(net.pool(net.relu(net.conv(net.image(48), 64))), 48, 3, 2))
    executable = lowered(program, precision=8).executable
    (x,) = random_inputs(program, n=2, h=24, w=24).values()
    usual = Model(executable, 1)(x)
    for value in 1e20, np.nan, np.inf:
        x[0, 0, 0] = value
        result = Model(executable, 3)(x)
        assert not (abs(result[0, 0, 0]) < 1e10).any()
        result[0, 0, 0] = usual[0, 0, 0]
        np.testing.assert_array_equal(result, usual)


def inverted_residual(net, outputs, size, stride):
    x = net.relu(net.conv(net.image(16), outputs))
    return net.relu(net.conv(x, outputs, size, stride, groups=outputs, dilation=3 - stride))


@pytest.mark.parametrize(
    ("outputs", "size", "stride", "precision"), [(144, 3, 2, 32), (100, 3, 1, 32), (192, 5, 2, 16)]
)
def test_what_a_depthwise_convolution_alone_reads_is_made_in_bands(
    outputs, size, stride, precision
):
    net = Net()
    program = net.program(net.conv(inverted_residual(net, outputs, size, stride), 32))
    sizes = [{"n": 2, "h": 1, "w": 3}, {"n": 1, "h": 23, "w": 400}]
    compiled = assert_near(program, "host", precision, sizes)
    assert sum(isinstance(x.description, BandedKernel) for x in kernels_of(compiled)) == 1
    (x,) = random_inputs(program, n=3, h=9, w=10).values()
    results = [Model(compiled.executable, threads)(x) for threads in (1, 7)]
    np.testing.assert_array_equal(*results)


def test_a_node_that_asks_for_more_bits_reads_floats():
    net = Net()
    x = net.conv(net.image(48), 64)
    net.b.sources = ("pool",)
    pool = net.pool(x)
    net.b.sources = ()
    program = net.program(pool, net.conv(x, 48))
    for precision, floats in (8, 2), (ByNode((("*", 8), ("pool", 32))), 3):
        assert stored_floats(lowered(program, vnni_target(), precision=precision)) == floats


@pytest.mark.parametrize(("target", "width"), [("host", 96), ("x86-64-avx2", 200)])
def test_a_norm_and_an_activation_narrow_their_own_results(target, width):
    net = Net()
    b = net.b
    x = b.emit(RmsNorm((1,), 1e-5), b.input(F32, (N, width)))
    hidden = b.emit(Gelu(), b.matmul(x, net.weights(width, 4 * width, terms=width)))
    y = b.add(x, b.matmul(hidden, net.weights(4 * width, width, terms=4 * width)))
    sizes = [{"n": 1}, {"n": 150}]
    compiled = assert_near(net.program(y), target, 8, sizes)
    assert kinds_of(compiled) == ["reduce", "matmul", "matmul"]
