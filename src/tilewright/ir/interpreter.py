"""Runs a graph in NumPy: the reference that passes and kernels are compared with."""

import secrets
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, cast

import numpy as np

from tilewright.errors import InputError
from tilewright.ir.composites import Composite, decomposed
from tilewright.ir.dtypes import F64, FLOATS, U64, Array
from tilewright.ir.folding import evaluate, rounded
from tilewright.ir.graph import Check, Graph, Node, Sources, TensorType
from tilewright.ir.ops import Append, BindSize, Bitcast, If, Kernel, Loop, Result, Seed
from tilewright.ir.ops.control import RAGGED_ITEMS, Control
from tilewright.ir.program import Program
from tilewright.ir.sizes import Size, Substitution, Symbol


def interpret(
    program: Program, inputs: Mapping[str, Array], wide: bool = False
) -> dict[str, Array]:
    """The outputs by name. With `wide`, floats stay in f64 except at explicit casts."""
    interpreter = Interpreter(wide)
    for name, declared in program.inputs.items():
        if not interpreter.bind(declared, inputs[name]):
            given = TensorType(inputs[name].dtype, inputs[name].shape)
            raise InputError(f"input '{name}' is {given}, where {declared} is expected")
    for name, symbol in program.lengths.items():
        interpreter.bindings[symbol] = int(inputs[name].max(initial=0))
    outputs = interpreter.run(program.graph, [inputs[name] for name in program.inputs])
    return dict(zip(program.output_names, outputs, strict=True))


class Interpreter:
    def __init__(self, wide: bool = False) -> None:
        self.wide = wide
        self.bindings: dict[Symbol, int] = {}
        self._substituted: dict[Symbol, int] = {}
        self._substitute = Substitution({})
        """Remembers the sizes worked out since the bindings last changed."""

    def size(self, size: Size) -> int:
        if self._substituted != self.bindings:
            self._substituted, self._substitute = dict(self.bindings), Substitution(self.bindings)
        return cast(int, self._substitute(size))

    def bind(self, declared: TensorType, array: Array) -> bool:
        """Takes the values of new symbols from `array`, and says whether it fits `declared`."""
        for size, actual in zip(declared.shape, array.shape, strict=False):
            if isinstance(size, Symbol):
                self.bindings.setdefault(size, actual)
        shape = tuple(map(self.size, declared.shape))
        return TensorType(array.dtype, array.shape) == TensorType(declared.dtype, shape)

    def run(self, graph: Graph, inputs: Sequence[Array]) -> list[Array]:
        pairs = zip(graph.inputs, inputs, strict=True)
        values: dict[Node, Any] = {node: self._stored(x, node.type) for node, x in pairs}
        nodes = graph.nodes()[len(inputs) :]
        uses = Counter([*(x for node in nodes for x in node.operands), *graph.outputs])
        for symbol in graph.binders:
            self.bindings.pop(symbol, None)
        waiting = self._test(list(graph.checks))
        for node in nodes:
            values[node] = self._evaluate(node, [values[x] for x in node.operands])
            if node.op.binds:
                waiting = self._test(waiting)
            for operand in node.operands:
                uses[operand] -= 1
                if not uses[operand]:
                    del values[operand]
        return [values[output] for output in graph.outputs]

    def _test(self, checks: list[Check]) -> list[Check]:
        """Tests the checks whose sizes are known, and returns the rest."""
        waiting = []
        for check in checks:
            if not check.symbols <= self.bindings.keys():
                waiting.append(check)
                continue
            left, right = self.size(check.left), self.size(check.right)
            if left > right or (check.equal and left < right):
                raise InputError(check.message(*map(self.size, check.shown)))
        return waiting

    def _evaluate(self, node: Node, operands: list[Any]) -> Any:
        match node.op:
            case BindSize(symbol):
                self.bindings[symbol] = int(operands[0])
                return None
            case Result(position):
                return operands[0][position]
            case Kernel(body=body):
                return self.run(body, operands)
            case Seed(counts_runs=counts_runs):
                return [np.array(0 if counts_runs else secrets.randbits(64), U64)]
            case Append():
                return [self._append(node.op, *operands)]
            case If():
                results = self.run(*node.op.cases(operands)[0 if operands[0] else 1])
                self._measure(node.op, results)
                return results
            case Loop():
                return self._loop(node.op, operands, node.sources)
            case Bitcast():
                operands = [rounded(operands[0], node.operands[0].type)]
        op = node.op.map_sizes(self.size)
        if isinstance(op, Composite):
            pairs = zip(node.operands, operands, strict=True)
            body = decomposed(op, [TensorType(x.dtype, value.shape) for x, value in pairs])
            return self.run(body, operands)[0]
        try:
            return self._stored(evaluate(op, operands), node.type)
        except InputError as error:
            raise _failure(node.sources, str(error)) from None

    def _append(self, op: Append, buffer: Array, new: Array, starts: Array | None = None) -> Array:
        held, count, result = self.size(op.held), new.shape[op.axis], buffer.copy()
        self.bindings[op.misfits] = 0
        for item, start in [(slice(None), held)] if starts is None else enumerate(starts):
            if 0 <= start <= min(held, self.size(op.length) - count):
                index = [item, *[slice(None)] * op.axis][: op.axis]
                result[(*index, slice(held, self.size(op.length)))] = 0
                result[(*index, slice(start, start + count))] = new[item]
            else:
                self.bindings[op.misfits] += 1
        return result

    def _measure(self, op: Control, values: Sequence[Array]) -> None:
        for symbol, size in op.measure([x.shape for x in values]).items():
            self.bindings[symbol] = self.size(size)

    def _loop(self, op: Loop, operands: list[Array], sources: Sources) -> list[Array]:
        carried, captured = operands[: op.carried], operands[op.carried :]
        self.bindings |= dict.fromkeys([op.counter, *op.varying], 0)
        self._measure(op, carried)
        rows: list[list[Array]] = []
        going = True
        while going and len(rows) < self.size(op.trips):
            yielded = self.run(op.body, [*carried, *captured])
            going = not op.conditional or bool(yielded.pop())
            before = {symbol: self.bindings[symbol] for symbol in op.item_sizes}
            lengths = {symbol: self.bindings[symbol] for symbol in op.joined_sizes}
            self._measure(op, yielded)
            self.bindings |= {symbol: n + self.bindings[symbol] for symbol, n in lengths.items()}
            for symbol, size in before.items():
                if rows and size != self.bindings[symbol]:
                    shown = (size, self.bindings[symbol])
                    raise _failure(
                        sources, Check(*shown, True, RAGGED_ITEMS, shown).message(*shown)
                    )
            carried = yielded[: op.carried]
            rows.append(yielded[op.carried :])
            self.bindings[op.counter] = len(rows)
        stacks = []
        for i, type in enumerate(op.results[op.carried :]):
            elements = np.concatenate([row[i] for row in rows], None) if rows else np.empty(0)
            stacks.append(self._stored(elements.reshape([*map(self.size, type.shape)]), type))
        return [*carried, *stacks]

    def _stored(self, value: Array, type: TensorType) -> Array:
        if self.wide and type.dtype in FLOATS:
            return np.asarray(value, F64)
        return rounded(np.asarray(value), type)


def _failure(sources: Sources, problem: str) -> InputError:
    return InputError(f"node '{', '.join(sources)}': {problem}")
