"""A pool or a depthwise convolution that stands alone keeps its channels first."""

import numpy as np
import pytest

from tests.frontends.onnx.compiled import fed
from tests.frontends.onnx.support import data, parse, run_peer, single
from tests.native import RUNNABLE, beside_guard_page, kinds_of, lowered
from tests.support import assert_close
from tilewright.frontends.onnx import read
from tilewright.runtime.model import Model

FILTERS = np.random.default_rng(0).standard_normal((5, 1, 3, 3), np.float32)
HALVING = {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [1, 0, 1, 2]}
LAYERS = {
    "max": ("MaxPool", [], HALVING),
    "average": ("AveragePool", [], {**HALVING, "ceil_mode": 1}),
    "wide": ("MaxPool", [], {"kernel_shape": [7, 2], "dilations": [1, 3], "pads": [3, 1, 3, 1]}),
    "depthwise": ("Conv", [FILTERS, FILTERS[:, 0, 0, 0]], {"group": 5, "pads": [1, 2, 0, 1]}),
    "strided": ("Conv", [FILTERS], {"group": 5, "strides": [2, 3], "dilations": [2, 1]}),
}


@pytest.mark.parametrize("name", LAYERS)
def test_nothing_is_transposed(name):
    operator, constants, attributes = LAYERS[name]
    model, _ = single(operator, data(2, 5, 9, 70), *constants, **attributes)
    for axis in (2, 3):
        model.graph.input[0].type.tensor_type.shape.dim[axis].dim_param = f"n{axis}"
    compiled = lowered(read(model), RUNNABLE[0])
    assert "transpose" not in kinds_of(compiled)
    for sides in [(9, 70), (5, 3), (6, 33)]:
        feed = {"x0": beside_guard_page(data(2, 5, *sides).value - 2)}
        (actual,) = Model(compiled.executable, threads=2).run(feed).values()
        assert_close(actual, run_peer(model, feed)[0])


def test_one_channel_fills_a_vector_and_keeps_nan():
    image = data(1, 1, 12, 40).value
    image[0, 0, 6, 20] = np.nan
    model, feed = single("MaxPool", fed(image), kernel_shape=[9, 9], pads=[4] * 4)
    compiled = lowered(read(model))
    assert "reduce" not in kinds_of(compiled)
    padded = np.pad(image[0, 0], 4, constant_values=-np.inf)
    expected = np.lib.stride_tricks.sliding_window_view(padded, (9, 9)).max((2, 3))
    assert_close(Model(compiled.executable).run(feed)["y0"][0, 0], expected, 0)


def test_a_border_that_is_not_neutral_counts_in_every_line():
    model = parse("""(float[1, 1, 6, 40] x) => (float[1, 1, 6, 40] y)
        <int64[8] amounts = {0, 0, 1, 1, 0, 0, 1, 1}, float fill = {5.0}>
        { p = Pad(x, amounts, fill)  y = AveragePool <kernel_shape = [3, 3]> (p) }""")
    feed = {"x": data(1, 1, 6, 40).value}
    assert_close(Model(lowered(read(model)).executable).run(feed)["y"], run_peer(model, feed)[0])


def test_a_pool_between_convolutions_has_its_channels_last():
    model = parse("""(float[1, 8, 40, 40] x, float[8, 8, 1, 1] w) => (float[1, 8, 38, 38] y)
        { c = Conv(x, w)  p = MaxPool <kernel_shape = [3, 3]> (c)  y = Conv(p, w) }""")
    assert "elementwise" not in kinds_of(lowered(read(model)))
