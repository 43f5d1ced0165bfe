"""`check` names what was planted."""

from dataclasses import replace
from functools import wraps
from itertools import product

import numpy as np
import pytest

from tests.frontends.onnx.support import parse
from tests.passes.raising import spellings
from tests.passes.raising.speller import Speller
from tests.passes.raising.support import raised
from tests.support import program_of, random_inputs
from tilewright import pipeline
from tilewright.codegen.shelf import Shelf
from tilewright.frontends.onnx import read
from tilewright.ir import functions as fn
from tilewright.ir import ops
from tilewright.ir.builder import Builder
from tilewright.ir.dtypes import F32
from tilewright.kernels.scalars import pointwise, vector_math
from tilewright.passes import raising, simplify
from tilewright.passes.context import Context
from tilewright.reports.check import check, relative_error
from tilewright.rewrite.driver import Rule, watcher
from tilewright.rewrite.patterns import applies
from tilewright.targets import find_target


def steps():
    b = Builder(sources=("first",))
    x = b.input(F32, [5, 5])
    y = b.matmul(b.apply(fn.ERF, x), x)
    b.sources = ("squash",)
    y = b.apply(fn.TANH, b.matmul(y, x))
    b.sources = ("last",)
    program = program_of(b, b.matmul(y, x))
    return list(check(program, Context(find_target("host")), random_inputs(program)))


def test_a_right_compile_passes_every_step():
    found = steps()
    assert not any(step.diverges for step in found)
    assert found[-1].subject == "generated code"


def test_a_wrong_rule_is_named(monkeypatch):
    def erf_is_tanh(b, node, op: ops.Elementwise):
        return b.apply(fn.TANH, *node.operands) if applies(node, fn.ERF) else None

    monkeypatch.setattr(simplify, "RULES", [*simplify.RULES, Rule(erf_is_tanh)])
    last = steps()[-1]
    assert last.diverges
    assert last.subject == "pass simplify, rule erf_is_tanh"


def spelled_for(name):
    """The first spelling on which the raising rule of this name fires."""
    fired = []
    token = watcher.set(lambda rule, moment: fired.append(rule.name))
    try:
        for seed, family in product(range(40), FAMILIES_OF[name]):
            s = Speller(seed)
            program, inputs = s.program(family(s))
            raised(program.copy())
            if name in fired:
                return program, inputs
    finally:
        watcher.reset(token)


FAMILIES_OF = {
    "normalize_before_product": [spellings.late_division_attention],
    "softmax": [spellings.softmax],
    "log_softmax": [spellings.log_softmax],
    "log_or_exp_of_softmax": [spellings.softmax, spellings.log_softmax],
    "norm": [spellings.layer_norm],
    "activation": [spellings.gelu],
    "rotate_half": [spellings.rotary],
    "rotate_pairs": [spellings.rotary],
    "attention": [spellings.attention],
}


@pytest.mark.parametrize("rule", raising.RULES, ids=lambda rule: rule.name)
def test_a_wrong_raising_rule_is_named(monkeypatch, rule):
    @wraps(rule.rewrite)
    def doubling(b, *arguments):
        new = rule.rewrite(b, *arguments)
        return new and b.add(new, new)

    program, inputs = spelled_for(rule.name)
    planted = [replace(x, rewrite=doubling) if x is rule else x for x in raising.RULES]
    monkeypatch.setattr(raising, "RULES", planted)
    *_, last = check(program, Context(find_target("host")), inputs)
    assert last.diverges
    assert last.subject == f"pass raise, rule {rule.name}"


def test_no_rule_is_blamed_for_a_fault_before_it(monkeypatch):
    def spoil_then_simplify(graph, context):
        b = Builder(graph)
        graph.outputs = [b.mul(b.mul(graph.outputs[0], 2), 1)]
        simplify.simplify(graph, context)

    monkeypatch.setitem(pipeline.PASSES, "raise", pipeline.on_each_graph(spoil_then_simplify))
    assert steps()[-1].subject == "pass raise"


def test_a_wrong_kernel_is_named(monkeypatch):
    monkeypatch.setitem(pointwise._SINGLE_PRECISION, fn.TANH, vector_math.erf)
    # The right routine may be on the shelf, and the wrong one must not get there.
    monkeypatch.setattr(Shelf, "find", lambda *_: None)
    monkeypatch.setattr(Shelf, "keep", lambda *_: None)
    last = steps()[-1]
    assert last.diverges
    assert last.subject.startswith("kernel matmul_")
    assert last.subject.endswith("(from squash)")


@pytest.mark.parametrize("actual", [[1, np.nan], [1, np.inf], [1]])
def test_specials_and_shapes_must_agree(actual):
    assert relative_error(np.float32(actual), np.float32([1, 2])) == np.inf


def test_random_numbers_are_no_divergence():
    program = read(parse("(float[9] x) => (y) { r = RandomNormalLike(x) y = Add(x, r) }"))
    found = list(check(program, Context(find_target("host")), random_inputs(program)))
    assert (found[-1].subject, found[-1].diverges) == ("generated code", False)
