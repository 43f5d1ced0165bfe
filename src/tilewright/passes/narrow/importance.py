"""Finds, with no data, what matters most among the weights that get fewer than 8 bits.

The head of a language model does, as nothing after it evens its errors out.

So do the weights of a few channels that are large whatever the text. One run on random tokens finds
those. An error in a weight counts by the mean square of its channel: its *importance*, as in
llama.cpp's importance matrix. Only models that take nothing but tokens can be run this way.
"""

from contextlib import suppress
from typing import Any

import numpy as np

from tilewright.errors import InputError
from tilewright.ir import ops
from tilewright.ir.composites import Unary
from tilewright.ir.dtypes import F32, F64, FLOATS, INTEGERS, Array
from tilewright.ir.graph import Graph, Node
from tilewright.ir.interpreter import Interpreter
from tilewright.ir.program import Program
from tilewright.ir.scaled import Channels, CodedMatMul
from tilewright.ir.sizes import Symbol, ints
from tilewright.passes.budgets import bits_for
from tilewright.passes.context import Context

TOKENS, FEWEST_TOKENS = 128, 32

WIDEST_RANGE = 2.0**12
"""An importance is kept within this factor of the mean, so that no channel is given up."""

STEPS_PER_OCTAVE = 2
"""Importances are rounded so, and the last bits of NumPy's products then hardly ever matter."""

_MOVES_OR_MAPS = ops.View | ops.Elementwise | ops.Cast | Unary


def weigh_products(program: Program, context: Context) -> None:
    """Fills in `context.heads` and `context.channels`. It takes the graph as that was read."""
    graph = program.graph
    products = [x for x in graph.nodes() if _gets_few_bits(x, context)]
    vocabularies = {x.shape[0] for y in graph.inputs for x in _tables(y)} if products else ()
    heads = [x for x in products if x.shape[-1] in vocabularies and _is_result(x, graph)]
    context.heads = frozenset(name for x in heads for name in x.sources)
    products = [x for x in products if x not in heads]
    # Variants must round their weights alike, and each would measure its own graph.
    if not products or not all(guard.strict for guard in program.guards):
        return
    probe = _Probe({x.operands[0] for x in products})
    with suppress(InputError):  # The model may ask more of its inputs than to be tokens.
        if (inputs := _random_tokens(program, probe)) is not None:
            probe.run(graph, inputs)
            measured = [x for x in products if x.operands[0] in probe.channels]
            context.channels = {
                y: probe.channels[x.operands[0]] for x in measured for y in x.sources
            }


def _gets_few_bits(node: Node, context: Context) -> bool:
    if isinstance(node.op, CodedMatMul):
        return bits_for(node, context) < node.op.coding.bits
    is_product = type(node.op) is ops.MatMul and node.dtype in FLOATS
    return is_product and bits_for(node, context) < 8 and _is_known(node.operands[1])


def _is_known(x: Node) -> bool:
    while isinstance(x.op, ops.View | ops.Cast):
        x = x.operands[0]
    return isinstance(x.op, ops.Constant)


def _derived(x: Node) -> set[Node]:
    """It, and what is made of it element by element."""
    pending, seen = [x], {x}
    while pending:
        users = {y for y in pending.pop().users if isinstance(y.op, _MOVES_OR_MAPS)} - seen
        pending += users
        seen |= users
    return seen


def _is_result(product: Node, graph: Graph) -> bool:
    return any(map(graph.is_output, _derived(product)))


def _tables(indices: Node) -> list[Node]:
    """The constant matrices whose rows it picks."""
    users = (x for y in _derived(indices) for x in y.users) if indices.dtype in INTEGERS else ()
    tables = (x.operands[0] for x in users if isinstance(x.op, ops.Gather))
    return [x for x in tables if x.rank == 2 and _is_known(x)]


def _random_tokens(program: Program, sizes: Interpreter) -> list[Array] | None:
    """One text with an empty past. Integers that pick no rows, such as a mask, are ones."""
    integers = [x for x in program.inputs.values() if x.dtype in INTEGERS and x.rank]
    every = [(n, 0) for x in program.inputs.values() for n in x.shape]
    leading = [(n, 1) for x in integers for n in x.shape]
    for size, length in (*every, *leading, *((x.shape[-1], TOKENS) for x in integers)):
        if isinstance(size, Symbol):
            sizes.bindings[size] = length
    sizes.bindings |= dict.fromkeys(program.lengths.values(), 1)
    rng, inputs, tokens = np.random.default_rng(0), [], 0
    for node, type in zip(program.graph.inputs, program.inputs.values(), strict=True):
        value = np.ones([sizes.size(n) for n in type.shape], type.dtype)
        if type.dtype in FLOATS and value.size:
            return None
        if tables := _tables(node):
            value[...] = rng.integers(min(ints([x.shape[0] for x in tables])), size=value.shape)
            tokens = max(tokens, value.size)
        inputs.append(value)
    return inputs if FEWEST_TOKENS <= tokens <= 4 * TOKENS else None


class _Probe(Interpreter):
    """Measures the channels of `watched`."""

    def __init__(self, watched: set[Node]) -> None:
        super().__init__()
        self._watched = watched
        self.channels: dict[Node, Channels] = {}

    def _measure_channels(self, node: Node, value: Array) -> None:
        with np.errstate(all="ignore"):
            squares = np.square(value, dtype=F64).sum(tuple(range(value.ndim - 1)))
        if np.isfinite(squares).all() and squares.any():
            octaves = np.log2((squares / squares.mean()).clip(1 / WIDEST_RANGE, WIDEST_RANGE))
            rounded = np.exp2(np.rint(octaves * STEPS_PER_OCTAVE) / STEPS_PER_OCTAVE)
            self.channels[node] = Channels(rounded.astype(F32))

    def _evaluate(self, node: Node, operands: list[Any]) -> Any:
        if isinstance(node.op, ops.MatMul | CodedMatMul) and node.operands[0] in self._watched:
            self._measure_channels(node.operands[0], operands[0])
        if isinstance(node.op, CodedMatMul):  # Its decomposition takes many times as long.
            a, words = operands
            return a @ node.op.coding.decode(words.T)[: a.shape[-1]]
        return super()._evaluate(node, operands)
