"""A first compile takes time by the unit, so layers of every size must share theirs."""

import numpy as np
import pytest

from benchmarks.fetch_models import fetch
from tests.kernels.test_convolution import Case
from tests.native import lowered
from tests.support import program_of
from tilewright.frontends import read
from tilewright.ir.builder import Builder
from tilewright.ir.composites import Gelu
from tilewright.ir.dtypes import F32

TARGET = "x86-64-avx2"


def weights(b, *shape):
    return b.constant(np.random.default_rng(len(b.graph.fresh)).standard_normal(shape, F32))


def convolved(b, x, window, outputs, stride=1, inputs=None):
    filters = window, window, inputs or x.shape[-1], outputs
    op = Case(x.shape, filters, (window // 2,) * 2, strides=(stride,) * 2).op()
    return b.maximum(b.add(b.emit(op, x, weights(b, *filters)), weights(b, outputs)), 0)


def bottleneck(b, size):
    x = b.input(F32, (1, 32 + 8 * size, 32 + 8 * size, 64 + 16 * size))
    inner = convolved(b, convolved(b, x, 1, 64 + 16 * size), 3, 64)
    return b.add(x, convolved(b, inner, 1, x.shape[-1]))


def inverted(b, size):
    channels = 96 + 16 * size
    x = convolved(b, b.input(F32, (1, 16 + 16 * size, 16 + 16 * size, 32)), 1, channels)
    return convolved(b, convolved(b, x, 3, channels, 2, inputs=1), 1, 256)


def mlp(b, size):
    width = 64 * (1 + size)
    x = b.input(F32, (7 + size, width))
    hidden = b.emit(Gelu(), b.add(b.matmul(x, weights(b, width, 512)), weights(b, 512)))
    return b.add(x, b.mul(b.matmul(hidden, weights(b, 512, width)), 0.5 + size))


@pytest.mark.parametrize("block", [bottleneck, inverted, mlp])
def test_five_sizes_of_a_block_need_the_units_of_one(block):
    def units(sizes):
        b = Builder()
        return set(lowered(program_of(b, *(block(b, size) for size in sizes)), TARGET).module)

    assert units(range(5)) == units([0])


@pytest.mark.slow
@pytest.mark.parametrize(("name", "most"), [("minilm", 24), ("minilm-int8", 40), ("piper", 150)])
def test_real_models(name, most):
    assert len(lowered(read(fetch(name)), TARGET).module) <= most
