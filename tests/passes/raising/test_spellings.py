"""Every spelling is raised and right, and every near miss is left alone and right."""

import pytest

from tests.passes.raising.speller import Speller
from tests.passes.raising.spellings import FAMILIES
from tests.passes.raising.support import missed, raised_and_right, tolerance_for
from tests.support import assert_close
from tilewright.compiler import compile_program
from tilewright.ir import ops
from tilewright.ir.composites import Composite
from tilewright.ir.interpreter import interpret
from tilewright.passes.simplify import RULES
from tilewright.rewrite.driver import apply_rules

SPELLINGS = 40
NEAR_MISSES = 4
"""How many are tried of each family, and of each flaw."""

FLAWS = [(family, flaw) for family, (_, flaws) in FAMILIES.items() for flaw in flaws]
UNREMARKED = {
    ("log_softmax", "sum start"),
    ("layer_norm", "mean axis"),
    ("tanh_gelu", "half"),
    ("tanh_gelu", "one"),
    ("tanh_gelu", "tensor"),
    ("gelu", "half"),
    ("gelu", "one"),
    ("gelu", "tensor"),
    ("silu", "tensor"),
    ("late_division_attention", "sum tensor"),
    ("late_division_attention", "sum start"),
}
"""Flaws that can make an ordinary graph, such as a gated unit, which deserves no remark."""


def name_of(value):
    return getattr(value, "__name__", value)


@pytest.mark.parametrize("seed", range(SPELLINGS))
@pytest.mark.parametrize("family", FAMILIES, ids=name_of)
def test_spelling_is_raised(family, seed):
    s = Speller(seed)
    program, inputs = s.program(family(s))
    counts, remarks = raised_and_right(program, inputs, tolerance_for(s.dtype))
    assert (counts, missed(remarks)) == ({FAMILIES[family][0]: 1}, []), s.choices
    assert not any(isinstance(node.op, ops.Reduce | ops.MatMul) for node in program.graph.nodes())
    (node,) = (node for node in program.graph.nodes() if isinstance(node.op, Composite))
    assert set(remarks[-1].sources) <= set(node.sources)
    assert apply_rules(program.graph, RULES) == 0


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, SPELLINGS))]
)
@pytest.mark.parametrize("family", FAMILIES, ids=name_of)
def test_spelling_runs_as_one_kernel(family, seed):
    s = Speller(seed)
    program, inputs = s.program(family(s))
    expected = interpret(program, inputs, wide=True)["y0"]
    assert_close(compile_program(program).run(inputs)["y0"], expected, tolerance_for(s.dtype))
    kernels = sum(isinstance(node.op, ops.Kernel) for node in program.graph.nodes())
    assert kernels == 1, s.choices


@pytest.mark.parametrize("seed", range(NEAR_MISSES))
@pytest.mark.parametrize(("family", "flaw"), FLAWS, ids=name_of)
def test_near_miss_is_not_raised(family, flaw, seed):
    s = Speller(seed, flaw)
    program, inputs = s.program(family(s))
    counts, remarks = raised_and_right(program, inputs, tolerance_for(s.dtype))
    assert FAMILIES[family][0] not in counts, s.choices
    assert len(missed(remarks)) in ((0, 1) if (family.__name__, flaw) in UNREMARKED else (1,))


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("family", FAMILIES, ids=name_of)
def test_intermediates_with_other_users_stay_right(family, seed):
    s = Speller(seed)
    output = family(s)
    s.graph.outputs = [output]
    inner = [node for node in s.graph.nodes() if node.operands and node.dtype == output.dtype]
    program, inputs = s.program(output, *s.random.sample(inner, min(2, len(inner))))
    raised_and_right(program, inputs, tolerance_for(s.dtype))
