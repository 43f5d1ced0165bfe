"""Finds the first pass or kernel whose results differ from the model's meaning.

The meaning is what the interpreter computes in f64 on the graph as the front end gave it.
"""

from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace

import ml_dtypes
import numpy as np

from tilewright.ir import ops
from tilewright.ir.builder import Builder
from tilewright.ir.dtypes import F64, FLOATS, Array
from tilewright.ir.graph import Graph, Node
from tilewright.ir.interpreter import interpret
from tilewright.ir.origins import labels_of
from tilewright.ir.program import Program
from tilewright.passes.context import Context
from tilewright.pipeline import Compiled, pass_names, run_passes
from tilewright.records import record
from tilewright.rewrite.driver import Rule, watcher
from tilewright.runtime.model import Model

TOLERANCE = 1e-4
"""As a share of a tensor's largest element. A narrow float gets four of its own ulp."""


@record
class Step:
    subject: str
    error: float
    diverges: bool


def relative_error(actual: Array, expected: Array) -> float:
    """As a share of the largest element; infinite if shapes, NaNs or infinities differ."""
    if actual.shape != expected.shape:
        return np.inf
    actual, expected = actual.astype(F64), expected.astype(F64)
    finite = np.isfinite(expected) & np.isfinite(actual)
    if not np.array_equal(actual[~finite], expected[~finite], equal_nan=True):
        return np.inf
    error = np.abs(actual[finite] - expected[finite]).max(initial=0)
    return float(error / (np.abs(expected[finite]).max(initial=0) or 1))


def check(program: Program, context: Context, inputs: Mapping[str, Array]) -> Iterator[Step]:
    """Stops after the first step that diverges."""
    program = replace(program, declared=None, pairs={})  # Only its tensors are compared.
    _fix_seeds(program.graph)
    floats = {x.dtype for x in program.graph.nodes()} & FLOATS
    tolerance = max([TOLERANCE, *(4 * float(ml_dtypes.finfo(x).eps) for x in floats)])  # type: ignore[no-untyped-call]

    def compare(subject: str, actual: Iterable[Array], expected: Iterable[Array]) -> Step:
        error = max(map(relative_error, actual, expected), default=0.0)
        return Step(subject, error, error > tolerance)

    def is_wrong(rewritten: Program) -> bool:
        return compare("", interpret(rewritten, inputs, wide=True).values(), meaning).diverges

    meaning = list(interpret(program, inputs, wide=True).values())
    for name in pass_names(context.optimize):
        before = program.copy()
        run_passes(program, context, [name])
        results = interpret(program, inputs, wide=True).values()
        if name == "padding" and context.skip_padding:  # Its zeros are part of the meaning now.
            meaning = [np.where(x == 0, x, y) for x, y in zip(results, meaning, strict=True)]
        step = compare(f"pass {name}", results, meaning)
        if step.diverges:
            rule = _first_wrong_rule(before, context, name, is_wrong)
            yield replace(step, subject=f"pass {name}, rule {rule}") if rule else step
            return
        yield step
    native = Model(Compiled(program, context).executable).run(inputs)
    whole = compare("generated code", native.values(), meaning)
    if whole.diverges:
        for subject, actual, expected in _kernel_results(program, context, inputs):
            if (step := compare(subject, [actual], [expected])).diverges:
                whole = step
                break
    yield whole


def _fix_seeds(graph: Graph) -> None:
    """Then every run draws the same random numbers."""
    for node in graph.nodes():
        for region in node.op.regions():
            _fix_seeds(region)
        if isinstance(node.op, ops.Result) and isinstance(seed := node.operands[0].op, ops.Seed):
            graph.replace(node, Builder(graph, node.sources).constant(seed.stream, node.dtype))
    graph.sweep()


class _Enough(Exception):
    pass


def _first_wrong_rule(
    program: Program, context: Context, name: str, is_wrong: Callable[[Program], bool]
) -> str | None:
    """Bisects the pass's rewrites. Gives None if it goes wrong between them."""

    def run(limit: int | None) -> tuple[Program, list[str | None]]:
        copy, suspects = program.copy(), []

        def count(rule: Rule, moment: str) -> None:
            suspects.append(rule.name if moment == "after" else None)
            if len(suspects) == limit:
                raise _Enough

        token = watcher.set(count)
        try:
            with suppress(_Enough):
                run_passes(copy, replace(context, remarks=[]), [name])
        finally:
            watcher.reset(token)
        return copy, suspects

    suspects = run(None)[1]
    first = bisect_left(range(len(suspects)), True, key=lambda i: is_wrong(run(i + 1)[0]))
    return suspects[first] if first < len(suspects) else None


def _kernel_results(
    program: Program, context: Context, inputs: Mapping[str, Array]
) -> Iterator[tuple[str, Array, Array]]:
    """Runs the program again with every kernel's results as outputs, in the order of launch."""
    graph = program.graph
    order = {node: place for place, node in enumerate(graph.nodes())}
    results = [node for node in order if isinstance(node.op, ops.Result)]
    graph.outputs = sorted(results, key=lambda node: order[node.operands[0]])
    exposed = replace(program, output_names=list(map(str, range(len(results)))))
    compiled = Compiled(exposed, context)
    names: dict[Node, str] = {node: launch.name for node, launch in compiled.launched}
    actual = Model(compiled.executable).run(inputs).values()
    expected = interpret(exposed, inputs, wide=True).values()
    for result, *arrays in zip(graph.outputs, actual, expected, strict=True):
        (producer,) = result.operands
        sources = ", ".join(labels_of(producer.sources))
        yield (
            f"kernel {names.get(producer, producer.op.name)} (from {sources})",
            arrays[0],
            arrays[1],
        )
