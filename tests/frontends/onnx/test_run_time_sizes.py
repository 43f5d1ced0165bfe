"""Operators all of whose sizes are bound during the run."""

import numpy as np
import pytest

from tests.frontends.onnx.support import Fed, assert_compiles_right, data, single
from tilewright.frontends.onnx import read
from tilewright.ir.sizes import terms


@pytest.mark.parametrize("mode", ["edge", "reflect"])
def test_padding_every_axis_by_fed_amounts_keeps_sizes_short(mode):
    amounts = Fed(np.array([0, 1, 2, -1, 1, 0, 1, 2]))
    model, feed = single("Pad", data(2, 3, 4, 5), amounts, mode=mode)
    assert len(terms(read(model).graph.outputs[0].type.count)) == 1
    assert_compiles_right(model, feed)
