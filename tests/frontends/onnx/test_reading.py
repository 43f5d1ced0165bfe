"""The reader: sizes, functions, scopes and errors."""

import runpy
from pathlib import Path

import numpy as np
import pytest

from benchmarks.fetch_models import fetch
from tests.frontends.onnx.support import assert_matches_peer, data, floats, parse, run, single
from tilewright.errors import Error, InputError, UnsupportedError
from tilewright.frontends.onnx import read
from tilewright.frontends.onnx.registry import FAMILIES
from tilewright.frontends.values import ValuesNeededError
from tilewright.ir.interpreter import interpret
from tilewright.runtime.guards import Request

ROOT = Path(__file__).parents[3]


def shapes_of(model):
    graph = read(model).graph
    return [str(list(output.shape)) for output in graph.outputs], len(graph.binders)


def test_shape_arithmetic_folds():
    model = parse("""(float[b, s, 12] x) => (y) <int64[1] one = {1}, int64[2] tail = {-1, 4}> {
        batch = Shape<end = 1>(x)
        length = Shape<start = 1, end = 2>(x)
        rows = Mul(batch, length)
        target = Concat<axis = 0>(rows, one, tail)
        y = Reshape(x, target)
    }""")
    assert shapes_of(model) == (["[b*s, 1, 3, 4]"], 0)


@pytest.mark.parametrize(
    ("start", "end", "step", "size"),
    [
        (0, 2**63 - 1, 1, "n0"),
        (-(2**63), 2**31 - 1, 1, "n0"),
        (-1, -(2**63), -1, "n0"),
        (0, 2**63 - 1, 2, "(n0+1)//2"),
        (-1, 2**63 - 1, 1, "min(1, n0)"),
        (1, 2**63 - 1, 1, "max(0, n0-1)"),
    ],
)
def test_slices_to_the_end_have_clean_sizes(start, end, step, size):
    model, _ = single("Slice", data(5), [start], [end], [0], [step], sizes="dynamic")
    assert shapes_of(model) == ([f"[{size}]"], 0)


def test_sizes_build_on_what_is_already_checked():
    model = parse("""(float[n] x) => (y) <int64[1] one = {1}, int64[1] two = {2}> {
        n = Shape(x)
        twice = Mul(n, two)
        odd = Sub(twice, one)
        row = ConstantOfShape(odd)
        last = Sub(n, one)
        y = Slice(row, last, odd)
    }""")
    assert shapes_of(model) == (["[n]"], 0)
    assert_matches_peer(model, {"x": floats([1])})
    with pytest.raises(InputError, match="negative size -1"):
        run(model, {"x": floats([])})


def test_a_computed_size_leaves_its_neighbours_known():
    model = parse("""(float[b, 1, 1] x, int64[1] n) => (y) <int64[1] k = {8}, int64 open = {-1}> {
        batch = Shape<end = 1>(x)
        given = Concat<axis = 0>(batch, n, k)
        is_open = Equal(given, open)
        one = Neg(open)
        target = Where(is_open, one, given)
        y = Expand(x, target)
    }""")
    (shape,), binders = shapes_of(model)
    assert (shape[:3], shape[-3:], binders) == ("[b,", " 8]", 1)
    assert_matches_peer(model, {"x": data(2, 1, 1).value, "n": np.array([3])})


@pytest.mark.parametrize("shape", [[5, 5], [-1, -1], [-2, -12], [7, -1]])
def test_a_bad_computed_shape_is_an_input_error(shape):
    with pytest.raises(InputError, match="the_node"):
        run(*single("Reshape", data(4, 6), shape, sizes="fed"))


def test_an_input_that_decides_axes_is_asked_for():
    model = parse("(float[2, 3] x, int64[1] a) => (y) { n = Neg(a) y = ReduceSum(x, n) }")
    with pytest.raises(ValuesNeededError, match=r"node 'y' \(ReduceSum\)") as raised:
        read(model)
    assert raised.value.inputs == ("a",)
    program = read(model, call=Request({"a": np.array([1])}))
    assert list(program.inputs) == ["x", "a"]
    assert program.graph.outputs[0].shape == (2, 1)


def test_initialisers_listed_as_inputs_need_no_feed_and_metadata_is_kept():
    model = parse("(float[2] x, float[2] w = {1, 2}) => (y) { y = Add(x, w) }")
    model.metadata_props.add(key="voice", value="alto")
    program = read(model)
    assert program.metadata == {"voice": "alto"}
    assert interpret(program, {"x": floats([1, 1])})["y"].tolist() == [2, 3]


def test_nodes_may_be_out_of_order_but_not_circular():
    model = parse("(float[1] x) => (y) { y = Neg(t) t = Abs(x) }")
    assert run(model, {"x": floats([2])})[0] == -2
    with pytest.raises(Error, match="'y' is used, but nothing before defines it"):
        read(parse("(float[1] x) => (y) { y = Neg(t) t = Abs(y) }"))


FUNCTION = '<domain: "local", opset_import: ["" : 18, "local" : 1]>'


def test_functions_take_attributes_defaults_and_optional_inputs():
    functions = f"""{FUNCTION} leak <slope: float = 0.5> (x, top) => (y) {{
        t = LeakyRelu<alpha: float = @slope>(x)
        y = Clip(t, , top)
    }}"""
    text = """(float[2] x) => (p, q) <float top = {1}> {
        [first] p = local.leak(x)
        q = local.leak<slope = 0.25>(x, top)
    }"""
    model = parse(text, functions=functions)
    assert [y.tolist() for y in run(model, {"x": floats([-4, 4])})] == [[-2, 4], [-1, 1]]
    assert read(model).graph.outputs[0].sources == ("first/t",)


def test_endless_functions_are_refused():
    functions = f"{FUNCTION} f (x) => (y) {{ y = local.f(x) }}"
    with pytest.raises(Error, match="without end"):
        read(parse("(float[2] x) => (y) { y = local.f(x) }", functions=functions))


def test_one_error_lists_every_missing_operator():
    text = """(float[2] x) => (y) {
        [a] p = StringSplit(x)
        [b] q = StringSplit(x)
        r = local.f(x)
        [c] y = local.Odd<body = inner () => (t) { [deep] t = ImageDecoder(x) }>(x)
    }"""
    model = parse(text, functions=f"{FUNCTION} f (x) => (y) {{ [draw] y = StringConcat(x, x) }}")
    with pytest.raises(UnsupportedError) as raised:
        read(model)
    assert str(raised.value).endswith(
        "unsupported operators: ImageDecoder (node 'deep'), StringConcat (node 'draw'), "
        "StringSplit (node 'a' and 1 more), local.Odd (node 'c')"
    )


@pytest.mark.parametrize(
    ("text", "opset", "message"),
    [
        ("(string[2] x) => (y) { y = Neg(x) }", 18, "input 0 is a tensor of strings"),
        ("(seq(float) x) => (y) { y = Neg(x) }", 18, "input 0 is a sequence"),
        ("(seq(seq(float)) x) => (y) { y = Identity(x) }", 18, "input 'x': this kind of sequence"),
        (
            "(float[n] x) => (y) <int64[1] s = {9223372036854775807}> { y = Reshape(x, s) }",
            18,
            "beyond the limit",
        ),
        ("(float[2] x) => (y) { y = Add(x, x) }", 999, "opset 999"),
        ("(float[2] x) => (y) { [n] y = Add(x) }", 18, r"node 'n' \(Add\): input 1 is missing"),
        ("(float[2] x, float[3] z) => (y) { y = Add(x, z) }", 18, "do not broadcast"),
        ("(float[2] x) => (y) { y = Cast(x) }", 18, "attribute 'to' is missing"),
        ("(float[2] x) => (y) { y = Softmax<axis = 1.5>(x) }", 18, "'axis' is not of type INT"),
        ("(float[2] x) => (y, z) { y, z = Relu(x) }", 18, "no output 1"),
        ("(float[2] x) => (y) { y = DepthToSpace<blocksize = 2>(x) }", 18, "malformed"),
        ("(uint8[8] x) => (y) { y = Pack<bits = 9>(x) }", 29, "bits must be between"),
        (
            "() => (y) <int64[2] n = {4294967296, 4294967296}> { y = ConstantOfShape(n) }",
            18,
            "large",
        ),
    ],
)
def test_bad_models_name_their_cause(text, opset, message):
    with pytest.raises(Error, match=message):
        read(parse(text, opset))


def test_the_table_of_operators_is_current():
    script = runpy.run_path(str(ROOT / "scripts" / "generate_operators.py"))
    assert script["PAGE"].read_text() == script["render"](), "run scripts/generate_operators.py"
    assert script["FAMILIES"].read_text() == script["render_families"](), "run that script"


def test_each_operator_is_listed_under_the_file_that_registers_it():
    for line in FAMILIES.read_text().splitlines():
        family, *operators = line.split()
        source = FAMILIES.with_name(f"{family}.py").read_text()
        assert not [x for x in operators if f'"{x.rpartition(":")[2]}"' not in source]


@pytest.mark.slow
def test_minilm_needs_no_size_from_data():
    assert shapes_of(fetch("minilm")) == (["[batch_size, sequence_length, 384]"], 0)
