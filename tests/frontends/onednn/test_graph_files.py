"""Edges, names, unknown shapes and bad files."""

import codecs
import json
import random
import re
from contextlib import suppress

import numpy as np
import pytest

import tilewright as tw
from benchmarks.onednn_graphs import judge
from tests.frontends.onednn.graphs import Dump, causal_attention, normal, quantized_image_network
from tests.support import assert_close
from tilewright.frontends.onednn import read
from tilewright.frontends.onednn.call import ATTRIBUTES, KINDS
from tilewright.frontends.onednn.document import DTYPES, UNKNOWN
from tilewright.ir.printer import format_graph
from tilewright.ir.verifier import verify


def layer():
    """Tensor 2 is `0 @ 1`, and tensor 3 is its ReLU."""
    g = Dump()
    g.op("ReLU", g.op("MatMul", g.input(normal(2, 3)), g.input(normal(3, 4))))
    return g


def test_edges_decide_the_interface_and_ports_only_its_order(tmp_path):
    g = layer()
    g.op("End", g.ops[0]["outputs"][0], to=[])
    g.ops.reverse()
    program = read(g.save(tmp_path, input_ports=[1, 1, 77, 2], output_ports=[2, 0]))
    assert (list(program.inputs), program.output_names) == (["1", "0"], ["2", "3"])


def test_arrays_have_the_logical_shape_whatever_the_strides(tmp_path):
    g = layer()
    g.ops[0]["inputs"][1]["stride"] = [1, 3]
    model, (x, w) = tw.compile(g.save(tmp_path)), g.feed.values()
    for weights in (w, np.asfortranarray(w)):
        assert_close(model(x, weights), np.maximum(x @ w, 0))


def test_unknown_sizes_are_given_at_the_call_and_unknown_ranks_by_shapes(tmp_path):
    g = layer()
    g.ops[0]["inputs"][0]["shape"], g.ops[0]["inputs"][1]["shape"] = [UNKNOWN, 3], [UNKNOWN]
    model = tw.compile(g.save(tmp_path), shapes={"1": (3, 4)})
    for x in (normal(1, 3), normal(9, 3)):
        assert_close(model(x, g.feed["1"]), np.maximum(x @ g.feed["1"], 0))


def test_ops_that_share_a_name_are_told_apart_by_id(tmp_path):
    g = layer()
    g.ops[0]["name"] = g.ops[1]["name"] = "aten::linear"
    (kernel,) = (x for x in tw.explain(g.save(tmp_path)).kernels if x.kind == "matmul")
    assert kernel.sources == ("aten::linear#0", "aten::linear#1")


def test_an_optional_field_may_be_null(tmp_path):
    g = layer()
    g.ops[1] |= {"name": None, "attrs": None}
    assert read(g.save(tmp_path, input_ports=None)).graph.outputs[0].sources == ("ReLU",)


def test_crlf_a_byte_order_mark_and_comments_change_nothing(tmp_path):
    g = layer()
    g.ops[0]["name"] = 'a//b/*c*/\\"'
    text = "// A layer\n" + g.text().replace('"graph"', '/* "two\nlines */ "graph"')
    (tmp_path / "dirty.json").write_bytes(codecs.BOM_UTF8 + text.replace("\n", "\r\n").encode())
    dirty, clean = (read(x).graph for x in (tmp_path / "dirty.json", g.save(tmp_path)))
    assert format_graph(dirty, sources=True) == format_graph(clean, sources=True)


def test_what_is_unsupported_is_listed_together(tmp_path):
    g = layer()
    x = g.ops[0]["outputs"][0]
    for kind in ("ReLUBackward", "Dropout", "Wildcard", "Wildcard"):
        g.op(kind, x)
    g.op("Exp", x, base=2.0)
    with pytest.raises(tw.UnsupportedError) as refusal:
        read(g.save(tmp_path))
    assert str(refusal.value).endswith(
        "ReLUBackward, which only training needs (op 2 'relubackward_2'); "
        "Dropout, which only training needs (op 3 'dropout_3'); Wildcard (op 4 'wildcard_4'); "
        "the attribute 'base' of Exp (op 6 'exp_6')"
    )


@pytest.mark.parametrize(
    ("place", "value", "message"),
    [
        (
            (0, "inputs", 0, "id"),
            3,
            "cycle: op 0 'matmul_0' (MatMul) → op 1 'relu_1' (ReLU) → op 0",
        ),
        ((1, "inputs", 0, "id"), 9, "op 1 'relu_1' (ReLU): no op gives tensor 9"),
        ((1, "outputs", 0, "id"), 2, "(ReLU): tensor 2 is also a result of op 0"),
        ((1, "id"), 0, "2 ops have the id 0"),
        ((1, "inputs", 0, "shape"), [2, 5], "tensor 2 is f32[2, 4], but is described as f32[2, 5]"),
        ((0, "outputs", 0, "shape"), [8], "(MatMul): tensor 2 is f32[2, 4], but is described as"),
        ((1, "outputs", 0, "dtype"), "s8", "tensor 3 is f32[2, 4], but is described as i8[2, 4]"),
        ((0, "inputs", 1, "shape"), [5, 4], "(MatMul): the inner sizes 3 and 5 differ"),
        ((0, "inputs", 1, "shape"), [3, 2**40], "tensor 1: 1099511627776 is not a size"),
        ((0, "inputs", 1, "shape"), [1] * 17, "rank 17, and the limit is 16"),
        ((0, "inputs", 1, "dtype"), "undef", "tensor 1: its dtype 'undef' is not one of"),
        ((0, "inputs"), [], "(MatMul): it cannot take 0 inputs"),
        ((0, "attrs"), {"transpose_a": {"value": "0"}}, "'transpose_a' holds '0', not 0 or 1"),
        ((0, "kind"), None, "entry 0 of the graph: 'kind' is missing"),
    ],
)
def test_a_fault_names_its_op(tmp_path, place, value, message):
    g = layer()
    holder = g.ops
    for key in place[:-1]:
        holder = holder[key]
    holder[place[-1]] = value
    with pytest.raises(tw.Error, match=f"graph.json: .*{re.escape(message)}"):
        read(g.save(tmp_path))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'/* a\nb */ {"graph": [,]}', r"bad.json:2:17: not JSON"),
        (b"", "bad.json:1:1: not JSON"),
        (b"\xff\xfe{\0}\0", "not JSON in UTF-8"),
        (b"[" * 100_000, "nested too deeply"),
        (b'{"architectures": []}', "not a oneDNN graph"),
        (b'{"graph": []}', "the graph is empty"),
        (None, "No such file"),
    ],
    ids=range(7),
)
def test_a_file_that_holds_no_graph(tmp_path, content, message):
    if content is not None:
        (tmp_path / "bad.json").write_bytes(content)
    with pytest.raises(tw.Error, match=message):
        tw.compile(tmp_path / "bad.json")


def test_the_benchmark_judges_a_graph(tmp_path):
    assert judge(causal_attention().save(tmp_path), np.inf, 1) == ("matched", "attention=1")


NUMBERS = [0, 1, -1, 2, 3, 7, -5, 4096, 2**31 - 1, 2**64, UNKNOWN, 0.5, 1e39, float("nan"), True]
WORDS = [*KINDS, *DTYPES, "NXC", "XIO", "SAME_UPPER", "per_group", "per_channel", "none", ""]


def mutate(rng, document):
    """Changes one value anywhere, mostly to one of the same type, or adds an attribute."""

    def places(holder):
        for key in holder if isinstance(holder, dict) else range(len(holder)):
            if key not in ("stride", "layout_type", "property_type", "type", "name"):
                yield holder, key
                if isinstance(holder[key], dict | list):
                    yield from places(holder[key])

    holder, key = rng.choice(list(places(document)))
    old, chance = holder[key], rng.random()
    anything = rng.choice([None, [], {}, [[1]], rng.choice(WORDS), rng.choices(NUMBERS, k=2)])
    if chance < 0.1:
        del holder[key]
    elif chance < 0.25 or (isinstance(old, dict) and key != "attrs"):
        holder[key] = anything
    elif isinstance(old, dict):
        old[rng.choice(sorted(ATTRIBUTES))] = {"value": rng.choice([anything, *NUMBERS[:4]])}
    elif isinstance(old, list):
        old[:] = rng.choices(old or NUMBERS, k=rng.randrange(len(old) + 3))
    else:
        holder[key] = rng.choice(WORDS if isinstance(old, str) else NUMBERS)


@pytest.mark.parametrize("graph", [causal_attention, quantized_image_network])
def test_mutated_files_are_read_or_refused(tmp_path, graph):
    rng, path, text, accepted = random.Random(0), tmp_path / "graph.json", graph().text(), 0
    for _ in range(400):
        document = json.loads(text)
        mutate(rng, document)
        content = bytearray(json.dumps(document).encode())
        if rng.random() < 0.1:
            content[rng.randrange(len(content))] = rng.randrange(256)
        path.write_bytes(content)
        program = None
        with suppress(tw.Error):
            program = read(path)
        if program:
            verify(program.graph)
            accepted += 1
    assert 0 < accepted < 400
