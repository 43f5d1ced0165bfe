"""Runs the raising pass, and compares its result with the graph that it was given."""

from collections import Counter

from tests.support import assert_close
from tilewright.ir.composites import Composite
from tilewright.ir.dtypes import BF16, F16
from tilewright.ir.interpreter import interpret
from tilewright.ir.verifier import verify
from tilewright.passes.context import Context
from tilewright.passes.simplify import simplify
from tilewright.pipeline import run_passes
from tilewright.targets.x86 import AVX2


def raised(program):
    """Raises in place, and returns the count of each raised op and the remarks."""
    context = Context(AVX2)
    simplify(program.graph, context)
    run_passes(program, context, ["raise"])
    verify(program.graph)
    ops = [node.op for node in program.graph.nodes()]
    return Counter(op.name for op in ops if isinstance(op, Composite)), context.remarks


def raised_and_right(program, inputs, tolerance=1e-6):
    expected = interpret(program, inputs, wide=True)
    result = raised(program)
    for name, actual in interpret(program, inputs, wide=True).items():
        assert_close(actual, expected[name], tolerance)
    return result


def missed(remarks):
    return [remark.message for remark in remarks if remark.status == "missed"]


def tolerance_for(dtype):
    """Constants and casts round to the dtype."""
    return {F16: 3e-3, BF16: 2e-2}.get(dtype, 1e-5)
