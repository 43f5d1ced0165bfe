"""Compile time grows in step with a model, measured in Python calls."""

import cProfile
import itertools

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

import tilewright as tw
from tests.frontends.onnx.support import assert_compiles_right, floats, parse, run
from tilewright.codegen.entry import ENTRY
from tilewright.codegen.launcher import START
from tilewright.frontends.onnx import read
from tilewright.ir.printer import format_graph
from tilewright.ir.sizes import Symbol, bounds, estimate, minimum, product, substitute, terms
from tilewright.passes.context import Context
from tilewright.pipeline import lower
from tilewright.targets import find_target
from tilewright.vector.printer import format_function

CONSTANTS = """<int64[1] zero = {0}, int64[1] one = {1}, int64[1] two = {2}, int64[1] last = {-1},
    int64[1] end = {9223372036854775807}, int64[1] four = {4}>"""

ROUNDS = {
    "rotate": "a{i} = Slice(x{i}, one, end) b{i} = Slice(x{i}, zero, one)",
    "extend": "a{i} = Identity(x{i}) c{i} = Slice(x{i}, last, end) b{i} = Tanh(c{i})",
    "thin out": "a{i} = Slice(x{i}, one, end, zero, two) b{i} = Slice(x{i}, zero, end, zero, four)",
}

_names = (f"n{number}" for number in itertools.count())
"""A new name for each model, so that none gains from what another has worked out."""


def chain(kind, count):
    step = ROUNDS[kind] + " x{j} = Concat<axis = 0>(a{i}, b{i}) "
    nodes = "".join(step.format(i=i, j=i + 1) for i in range(count))
    return parse(f"(float[{next(_names)}] x0) => (float[?] x{count}) {CONSTANTS} {{ {nodes} }}")


def decoder(layers):
    """Cross-attention as T5 spells it, on a cache whose batch has a name of its own."""
    layer = """
        batch{i} = Shape<end = 1>(x{i})
        split{i} = Concat<axis = 0>(batch{i}, last, two, two)
        heads{i} = Reshape(x{i}, split{i})
        q{i} = Transpose<perm = [0, 2, 1, 3]>(heads{i})
        scores{i} = MatMul(q{i}, keys)
        weights{i} = Softmax(scores{i})
        mixed{i} = MatMul(weights{i}, cache)
        rows{i} = Transpose<perm = [0, 2, 1, 3]>(mixed{i})
        merge{i} = Concat<axis = 0>(batch{i}, last, four)
        merged{i} = Reshape(rows{i}, merge{i})
        x{j} = Add(x{i}, merged{i})
    """
    nodes = "".join(layer.format(i=i, j=i + 1) for i in range(layers))
    inputs = f"float[{next(_names)}, length, 4] x0, float[other_batch, 2, past, 2] cache"
    keys = "keys = Transpose<perm = [0, 1, 3, 2]>(cache)"
    return parse(f"({inputs}) => (float[?, ?, 4] x{layers}) {CONSTANTS} {{ {keys} {nodes} }}")


def _graph(nodes, inputs, outputs):
    named = ([onnx.ValueInfoProto(name=name) for name in names] for names in (inputs, outputs))
    return helper.make_graph(nodes, "region", *named)


def nest(kind, depth):
    x, y = f"x{0 if kind == 'if' else depth}", f"y{depth}"
    node = helper.make_node("Concat", [x, "x0"], [y], axis=0)
    if kind == "loop":
        node = helper.make_node("Tanh", [x], [y])
    for i in range(depth, 0, -1):
        if kind == "if":
            other = _graph([helper.make_node("Neg", ["x0"], [f"z{i}"])], [], [f"z{i}"])
            then = _graph([node], [], [f"y{i}"])
            node = helper.make_node("If", ["c"], [f"y{i - 1}"], then_branch=then, else_branch=other)
        else:
            body = _graph([node], [f"i{i}", f"c{i}", f"x{i}"], [f"c{i}", f"y{i}"])
            body.input[0].CopyFrom(helper.make_tensor_value_info(f"i{i}", TensorProto.INT64, []))
            body.input[1].CopyFrom(helper.make_tensor_value_info(f"c{i}", TensorProto.BOOL, []))
            node = helper.make_node("Loop", ["k", "", f"x{i - 1}"], [f"y{i - 1}"], body=body)
    model = parse(f"(float[{next(_names)}] x0, int64 k, bool c) => (float[?] y0) {{}}")
    model.graph.node.append(node)
    return model


def calls(work):
    profile = cProfile.Profile()
    profile.runcall(work)
    return sum(entry.callcount for entry in profile.getstats())


def compile_calls(model):
    return calls(lambda: lower(read(model), Context(find_target("x86-64-avx2"))))


@pytest.mark.parametrize("kind", ROUNDS)
def test_reading_a_chain_of_slices_is_linear(kind):
    short, long = (calls(lambda n=n: format_graph(read(chain(kind, n)).graph)) for n in (8, 80))
    assert long < 20 * short


@pytest.mark.slow
@pytest.mark.parametrize("kind", ROUNDS)
def test_later_rounds_compile_as_quickly_as_earlier_ones(kind):
    first, second, third = (compile_calls(chain(kind, count)) for count in (1, 14, 27))
    assert third - second < 1.3 * (second - first)


@pytest.mark.parametrize(("kind", "count"), [("rotate", 7), ("extend", 14), ("thin out", 5)])
def test_named_sizes_keep_their_values(kind, count):
    feeds = ({"x0": floats(np.arange(length) / 50)} for length in (0, 1, 2, 77))
    model = assert_compiles_right(chain(kind, count), *feeds)
    assert "?s" in model.outputs[0].shape[0]


@pytest.mark.slow
def test_a_chain_deeper_than_the_stack_is_read_and_run():
    x = floats(np.arange(7))
    (rotated,) = run(chain("rotate", 520), {"x0": x})
    np.testing.assert_array_equal(rotated, np.roll(x, -520))


def test_a_decoder_whose_cache_has_another_batch_name():
    rng = np.random.default_rng(0)
    feeds = [
        {"x0": floats(rng.random((batch, 3, 4))), "cache": floats(rng.random((other, 2, 5, 2)))}
        for batch, other in [(2, 2), (3, 1)]
    ]
    assert_compiles_right(decoder(3), *feeds)
    short, long = (calls(lambda n=n: read(decoder(n))) for n in (6, 60))
    assert long < 16 * short


@pytest.mark.parametrize("kind", ["loop", "growing loop", "if"])
def test_nesting_is_linear(kind):
    assert compile_calls(nest(kind, 20)) < 12 * compile_calls(nest(kind, 2))
    feed = {"x0": floats([1, 2]), "k": np.array(2), "c": np.array(True)}
    assert_compiles_right(nest(kind, 3), feed)


def wide(kind, count):
    """A model with `count` inputs or outputs, with a feed for it."""
    names, own = [f"x{i}" for i in range(count)], next(_names)
    shapes = {
        "concat": lambda i: (f"{own}_{i}", [i % 5]),
        "concat of rows": lambda i: (f"{own}, {own}_{i}", [3, i % 5]),
        "columns": lambda i: ("?, 1", [3, 1]),
        "sum": lambda i: ("?, 4", [1 if i % 3 else 3, 4]),
    }.get(kind, lambda i: (f"{own}_{i}, 4", [i % 5, 4]))
    inputs = ", ".join(f"float[{shapes(i)[0]}] {name}" for i, name in enumerate(names))
    rank = "?" if kind == "concat" else "?, ?"
    outputs, nodes = f"float[{rank}] y", f"z = Concat<axis = -1>({', '.join(names)}) y = Neg(z)"
    if kind == "sum":
        nodes = f"y = Sum({', '.join(names)})"
    elif kind == "outputs":
        outputs = ", ".join(f"float[?, 4] y{name}" for name in names)
        nodes = " ".join(f"y{name} = Relu({name})" for name in names)
    rng = np.random.default_rng(0)
    feed = {name: floats(rng.integers(-9, 9, shapes(i)[1])) for i, name in enumerate(names)}
    return parse(f"({inputs}) => ({outputs}) {{ {nodes} }}"), feed


WIDE = ["concat", "concat of rows", "columns", "sum", "outputs"]


@pytest.mark.slow
@pytest.mark.parametrize("kind", WIDE)
def test_many_inputs_or_outputs_take_linear_work_and_no_larger_kernels(kind):
    def cost(count):
        model, units = wide(kind, count)[0], {}
        context = Context(find_target("x86-64-avx2"), verify=False)
        work = calls(lambda: units.update(lower(read(model), context).module))
        del units[ENTRY]
        return work, max(len(format_function(x)) for x in units.values())

    cost(2)  # Imports what the others need.
    (short, small), (long, large) = cost(80), cost(320)
    assert long < 4.4 * short
    assert large < 2.5 * small


@pytest.mark.parametrize(
    ("kind", "count", "optimize"),
    [*((x, 35, True) for x in WIDE), ("concat of rows", 35, False), ("columns", 260, True)],
)
def test_many_inputs_or_outputs_keep_their_values(kind, count, optimize):
    model, feed = wide(kind, count)
    arrays = list(feed.values())
    if kind == "outputs":
        expected = [np.maximum(x, 0) for x in arrays]
    else:
        expected = [sum(arrays) if kind == "sum" else -np.concatenate(arrays, -1)]
    results = tw.compile(model, optimize=optimize, cache=False).run(feed)
    for result, wanted in zip(results.values(), expected, strict=True):
        np.testing.assert_array_equal(result, wanted, strict=True)


@pytest.mark.parametrize("kind", ["split", "scales", "columns"])
def test_outputs_that_differ_only_in_a_number_share_their_code(kind):
    count = 40
    names = [f"y{i}" for i in range(count)]
    x = floats(np.arange(3 * count).reshape(3, count))
    if kind == "split":
        nodes = f"{', '.join(names)} = Split<axis = 1, num_outputs = {count}>(x)"
        expected = np.split(x, count, 1)
    elif kind == "scales":
        step = "c{i} = Constant<value_float = {i}.5>() y{i} = Mul(x, c{i})"
        nodes = " ".join(step.format(i=i) for i in range(count))
        expected = [x * (i + 0.5) for i in range(count)]
    else:
        step = "c{i} = Constant<value_ints = [-{j}]>() y{i} = Gather<axis = 1>(x, c{i})"
        nodes = " ".join(step.format(i=i, j=i + 1) for i in range(count))
        expected = np.split(x, count, 1)[::-1]
    outputs = ", ".join(f"float[?, ?] {name}" for name in names)
    model = parse(f"(float[n, {count}] x) => ({outputs}) {{ {nodes} }}")
    module = lower(read(model), Context(find_target("x86-64-avx2"))).module
    assert len(module.keys() - {ENTRY, START.name}) == 1
    for result, wanted in zip(run(model, {"x": x}), expected, strict=True):
        np.testing.assert_array_equal(result, wanted, strict=True)


def test_numbers_stop_growing():
    size = Symbol("n")
    for _ in range(12):
        size = minimum(size * size + 2, size * size * size)
    assert bounds(size) == (0, np.inf)
    assert estimate(size).bit_length() < 200
    assert substitute(size, {Symbol("n"): 1}) == 1


def test_a_product_of_many_sums_stays_short():
    symbols = [Symbol(f"axis{i}") for i in range(16)]
    count = product(symbol + 2 for symbol in symbols)
    assert len(terms(count)) <= 256
    assert substitute(count, dict.fromkeys(symbols, 1)) == 3**16


def test_a_size_that_doubles_past_any_integer():
    nodes = "".join(f"x{i + 1} = Concat<axis = 0>(x{i}, x{i}) " for i in range(70))
    model = parse(f"(float[n] x0) => (int64[1] y) {{ {nodes} y = Shape(x70) }}")
    assert_compiles_right(model, {"x0": floats([])})
