"""Below 8 bits a language model keeps its head wider, and its large channels get finer steps."""

import numpy as np
import pytest
from onnx import numpy_helper

import tilewright as tw
from tests.frontends.onnx.support import parse
from tests.kernels.test_precision import formats_of, l2_error
from tilewright.frontends import read
from tilewright.options import Options
from tilewright.passes.context import Context
from tilewright.pipeline import lower, run_passes

RNG = np.random.default_rng(0)
SIZES = np.where(np.arange(128) % 41 == 3, 30, 1)
"""A few channels are large, and one block has none of them."""
TABLE = (RNG.standard_normal((300, 128)) * SIZES).astype(np.float32)
UP, GATE = RNG.standard_normal((2, 128, 128), np.float32)
IDS = RNG.integers(0, 300, (2, 50))


def model(inputs="int64[batch, length] ids", first="x = Gather(table, ids)"):
    source = parse(f"""({inputs}) => (float[] up, scores) {{
        {first}  up = MatMul(x, w)  gate = MatMul(x, v)  y = Mul(up, gate)
        scores = MatMul(y, head) }}""")
    for name, value in {"table": TABLE, "w": UP, "v": GATE, "head": TABLE.T / 9}.items():
        source.graph.initializer.append(numpy_helper.from_array(value, name))
    for node in source.graph.node:
        node.name = node.output[0]
    return source


def weighed(source, **options):
    options = Options.checked(**{"precision": 4, **options})
    run_passes(read(source, options), context := Context.of(options), ["weigh"])
    return context


@pytest.mark.parametrize(("precision", "head"), [(5, 8), ({"*": 5, "scores": 4}, 4)])
def test_the_head_keeps_8_bits_unless_it_is_named(precision, head):
    options = Options.checked(precision=precision, target="x86-64-avx2-linux")
    compiled = lower(read(model(), options), Context.of(options))
    assert formats_of(compiled) == ["i8*i5/32", "i8*i5/32", f"i8*i{head}/32"]


def test_random_tokens_find_the_large_channels():
    masked = "int64[batch, length] ids, int64[batch, length] mask, float[batch, past, 128] cache"
    first = """rows = Gather(table, ids)  kept = Cast<to = 1>(mask)
        last = Constant<value_ints = [2]>()  each = Unsqueeze(kept, last)
        new = Mul(rows, each)  x = Concat<axis = 1>(cache, new)"""
    channels = weighed(model(masked, first)).channels
    assert channels.keys() == {"up", "gate"}
    assert channels["up"] is channels["gate"]
    expected = SIZES**2 / np.mean(SIZES**2)
    assert np.abs(np.log2(channels["up"].importance / expected)).max() < 1


def test_nothing_is_measured_on_floats_or_on_a_few_tokens():
    assert not weighed(model("float[n, 128] a", "x = Identity(a)")).channels
    assert not weighed(model(), shapes={"ids": (1, 1)}).channels
    assert not weighed(model(), precision=8).channels


def test_importance_more_than_halves_the_error_and_costs_no_kernel():
    x, blind = TABLE[IDS], model("float[batch, length, 128] a", "x = Identity(a)")
    aware, _ = tw.compile(model(), precision=4)(IDS)
    plain, _ = tw.compile(blind, precision=4)(x)
    assert l2_error(aware, x @ UP) < 0.5 * l2_error(plain, x @ UP)
    assert [x.kind for x in tw.explain(model(), precision=4).kernels].count("narrow") <= 2
