"""Compares each scaled product's kernel with the interpreter, on the words that it was given.

From end to end they differ by more: a value at a tie may be narrowed either way.
"""

from dataclasses import replace

import numpy as np

from tilewright.ir import ops
from tilewright.ir.dtypes import F32
from tilewright.ir.formats.narrowing import decode_left
from tilewright.ir.interpreter import Interpreter
from tilewright.ir.scaled import Narrow
from tilewright.pipeline import Compiled
from tilewright.plans.products import ScaledProduct
from tilewright.runtime.model import Model


def is_scaled(node):
    body = node.op.body.nodes() if isinstance(node.op, ops.Kernel) else []
    return any(isinstance(x.op, ScaledProduct) for x in body)


class Replay(Interpreter):
    """Goes on from the generated code's results, and keeps its own beside them."""

    def __init__(self, actual):
        super().__init__(wide=True)
        self.actual, self.expected = actual, {}

    def _evaluate(self, node, operands):
        self.expected[node] = super()._evaluate(node, operands)
        return self.actual.get(node, self.expected[node])


def scaled_results(compiled, inputs):
    """Each result of a scaled kernel outside loops and branches, as computed and as meant."""
    program = compiled.program.copy()
    results = [x for x in program.graph.nodes() if isinstance(x.op, ops.Result)]
    results = [x for x in results if isinstance(x.operands[0].op, ops.Kernel)]
    scaled = [x for x in results if is_scaled(x.operands[0])]
    if not scaled:
        return []
    program.graph.outputs = results
    program = replace(program, output_names=list(map(str, range(len(results)))), declared=None)
    actual = Model(Compiled(program, compiled.context).executable, 2).run(inputs)
    replay = Replay(dict(zip(results, actual.values(), strict=True)))
    for name, declared in program.inputs.items():
        replay.bind(declared, inputs[name])
    replay.run(program.graph, [inputs[name] for name in program.inputs])
    return [comparable(x, replay.actual[x], np.asarray(replay.expected[x])) for x in scaled]


def comparable(result, computed, meant):
    """A result that its kernel narrows is decoded, and a few values may be one step apart."""
    op = result.operands[0].op.body.outputs[result.op.position].op
    if not isinstance(op, Narrow):
        return computed, meant
    scales = meant[..., :: op.format.left_words].view(F32).repeat(op.format.block, -1)
    computed, meant = (decode_left(op.format, x) for x in (computed, meant))
    is_tie = np.isclose(abs(computed - meant), scales, 0.05, 0) & (scales > 0)
    assert is_tie.sum() <= 2 + is_tie.size / 50
    return np.where(is_tie, meant, computed), meant
