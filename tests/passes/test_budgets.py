"""`precision` by node, and the products that stay wider by default."""

import pickle
import re

import numpy as np
import onnx
import pytest

import tilewright as tw
from tests.frontends.onnx.support import data, parse, weights
from tilewright.frontends import read
from tilewright.ir.composites import Attention
from tilewright.ir.ops import MatMul
from tilewright.options import Options
from tilewright.passes.context import Context
from tilewright.passes.narrow.defaults import chosen_bits
from tilewright.pipeline import pass_names, run_passes


def model_of(text, functions="", **shapes):
    """Each node is named for its result."""
    model = parse(text, functions=functions)
    arrays = {name: weights(*shape) for name, shape in shapes.items()}
    model.graph.initializer.extend(onnx.numpy_helper.from_array(x, k) for k, x in arrays.items())
    return model


def bits_of(model, precision, **options):
    """For each product in order, as the pass `narrow` will find it."""
    options = Options.checked(target="x86-64-avx2", precision=precision, **options)
    program, context, names = read(model, options), Context.of(options), pass_names(True)
    run_passes(program, context, names[: names.index("narrow")])
    products = [x for x in program.graph.all_nodes() if isinstance(x.op, MatMul | Attention)]
    return [chosen_bits(x, context) for x in products]


@pytest.fixture(scope="module")
def mlp():
    text = """(float[n, 64] x) => (y) {
        a = MatMul(x, u)  r = Relu(a)  b = MatMul(r, v)  same = Identity(b)
        y = MatMul(same, w) }"""
    model = model_of(text, u=(64, 48), v=(48, 32), w=(32, 16))
    names = {"a": "/stem/fc[0]", "b": "/body/fc1", "y": "/head/fc"}
    modules = {"a": "'stem'", "b": "'layers', 'layers.1', 'layers.1.up'", "y": "'layers.10'"}
    for node in (x for x in model.graph.node if x.output[0] in names):
        node.name, scopes = names[node.output[0]], f"['', {modules[node.output[0]]}, 'linear']"
        node.metadata_props.add(key="pkg.torch.onnx.name_scopes", value=scopes)
    return model


@pytest.mark.parametrize(
    ("precision", "bits"),
    [
        ({"*": 8, "/stem/*": 16}, [16, 8, 8]),
        ({"/stem/*": 16, "*": 8}, [8, 8, 8]),
        ({"*/fc": 8}, [32, 32, 8]),
        ({"*": 4, "/stem/fc[0]": None}, [32, 4, 4]),
        ({"*fc[0]": 8}, [8, 32, 32]),
        ({"layers.1": 8}, [32, 8, 32]),
        ({"*.up": 16, "stem": 8}, [8, 16, 32]),
        ({"same": 8, "r": 8}, [32, 32, 32]),
        ({}, [32, 32, 32]),
    ],
)
def test_the_last_match_wins(mlp, precision, bits):
    assert bits_of(mlp, precision) == bits


@pytest.mark.parametrize(
    ("precision", "cause"),
    [
        ({"*": 8, "/stm/*": 16}, "matches '/stm/*'"),
        ({"/body/fc?*": 8}, "did you mean '/body/fc1'"),
        ({"/body": 8}, "matches '/body'"),
        ({"*": 7}, "precision['*'] must be"),
        ({8: "*"}, "keys of precision"),
    ],
)
def test_a_bad_pattern_is_named_at_each_door(mlp, precision, cause):
    for door in tw.compile, tw.explain, tw.InferenceSession:
        with pytest.raises(tw.Error, match=re.escape(cause)):
            door(mlp.SerializeToString(), precision=precision)


def test_a_pattern_may_match_what_the_outputs_do_not_need(mlp):
    assert bits_of(mlp, {"/head/*": 8, "stem": 16}, outputs=["r"]) == [16]


def test_each_dict_has_its_own_code_which_a_pickle_and_a_session_keep(mlp):
    source, x = mlp.SerializeToString(), data(5, 64).value
    first, second = {"*": 8, "/stem/*": 32}, {"/stem/*": 32, "*": 8}
    mixed, narrow, star, plain = (
        tw.compile(source, precision=precision) for precision in (first, second, {"*": 8}, 8)
    )
    assert (narrow(x) == plain(x)).all() and (star(x) == plain(x)).all()
    assert (mixed(x) != plain(x)).any() and (mixed(x) != tw.compile(source)(x)).any()
    assert (pickle.loads(pickle.dumps(mixed))(x) == mixed(x)).all()
    assert (tw.InferenceSession(source, precision=first).run(None, {"x": x})[0] == mixed(x)).all()


@pytest.mark.parametrize(
    ("precision", "bits"),
    [({"s": 8, "y": 16}, 16), ({"s": 8}, 32), ({"*": 8, "p": 32}, 8)],
)
def test_a_merged_product_takes_the_widest_setting_of_its_products(precision, bits):
    text = """(float[2, n, 32] q, float[2, n, 32] k, float[2, n, 32] v) => (y) {
        t = Transpose<perm=[0, 2, 1]>(k)  s = MatMul(q, t)  p = Softmax(s)  y = MatMul(p, v) }"""
    assert bits_of(model_of(text), precision) == [bits]


def test_a_convolution_keeps_its_name_when_a_scale_is_folded_into_it():
    text = "(float[1, 64, 6, 6] x) => (y) { c = Conv(x, w)  y = Mul(c, s) }"
    assert bits_of(model_of(text, w=(32, 64, 1, 1), s=(32, 1, 1)), {"c": 8}) == [8]


def test_patterns_reach_into_branches():
    text = """(float[n, 64] x, bool c) => (y) { y = If(c) <
        then_branch = a () => (float[n, 32] p) { p = MatMul(x, u) },
        else_branch = b () => (float[n, 32] q) { q = MatMul(x, v) }> }"""
    assert sorted(bits_of(model_of(text, u=(64, 32), v=(64, 32)), {"q": 8})) == [8, 32]


@pytest.mark.parametrize(
    ("precision", "bits"),
    [
        (8, [16, 16, 8, 8, 8]),
        ({"*": 8, "y": 16}, [16, 16, 8, 8, 16]),
        ({"*": 8, "p": 8}, [16, 8, 8, 8, 8]),
        (32, [32] * 5),
    ],
)
def test_bottlenecks_and_shallow_convolutions_keep_16_bits(precision, bits):
    """Two inverted residual blocks, of which only the second has its residual."""
    depthwise = "Conv<group=96, pads=[1, 1, 1, 1]>"
    text = f"""(float[1, 24, 8, 8] x) => (y) {{
        e = Conv(x, w1)  d = {depthwise}(e, w2)  r = Relu(d)  p = Conv(r, w3, bias)
        e2 = Conv(p, w4)  d2 = {depthwise}(e2, w2)  r2 = Relu(d2)  p2 = Conv(r2, w3, bias)
        s = Add(p, p2)  y = Conv(s, w5) }}"""
    filters = {"w1": (96, 24), "w3": (48, 96), "w4": (96, 48), "w5": (16, 48)}
    shapes = {name: (*x, 1, 1) for name, x in filters.items()}
    assert bits_of(model_of(text, w2=(96, 1, 3, 3), bias=(48,), **shapes), precision) == bits


def test_a_cache_is_narrow_only_if_its_products_are():
    text = """(float[1, n, 64] x, float[1, m, 64] past) => (y, present) {
        present = Concat<axis=1>(past, x)  t = Transpose<perm=[0, 2, 1]>(present)
        y = MatMul(x, t) }"""

    def has_halves(precision):
        options = Options.checked(precision=precision, state={"present": "past"})
        run_passes(program := read(parse(text), options), Context.of(options), ["state"])
        return program.inputs["past"].dtype == np.float16

    assert has_halves({"y": 16}) and not has_halves({"*": 16, "y": 32})
