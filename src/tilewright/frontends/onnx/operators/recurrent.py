"""LSTM, GRU and RNN: one matmul projects the inputs of all steps, and a loop does the rest."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import TypeAlias

from onnx import helper

from tilewright.frontends.onnx.node import OnnxNode
from tilewright.frontends.onnx.operators.quantization import multiply, quantize_dynamically
from tilewright.frontends.onnx.registry import OPERATORS, operator
from tilewright.ir import functions as fn
from tilewright.ir.builder import Builder
from tilewright.ir.dtypes import I64, working_type
from tilewright.ir.functions import Combiner
from tilewright.ir.graph import Node, expect
from tilewright.ir.regions import Region, Trip, loop
from tilewright.ir.sizes import Size, Symbol
from tilewright.records import record

Activation: TypeAlias = Callable[[Builder, Node], Node]

_PARAMETER_COUNTS = {
    "Relu": 0,
    "Tanh": 0,
    "Sigmoid": 0,
    "Softsign": 0,
    "Softplus": 0,
    "LeakyRelu": 1,
    "ThresholdedRelu": 1,
    "Elu": 1,
    "HardSigmoid": 2,
    "Affine": 2,
    "ScaledTanh": 2,
}
"""How many of alpha and beta each activation takes."""

_BACKWARDS = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}


def _activations(node: OnnxNode, default: Sequence[str]) -> Iterator[Activation]:
    """Each takes the next alpha and the next beta, if it has a use for them."""
    spellings = {name.lower(): name for name in _PARAMETER_COUNTS}
    supply = [(key, iter(node.reals(f"activation_{key}", []))) for key in ("alpha", "beta")]
    for written in node.texts("activations", default):
        expect(written.lower() in spellings, f"'{written}' is not an activation")
        name = spellings[written.lower()]
        taken = {key: next(values, None) for key, values in supply[: _PARAMETER_COUNTS[name]]}
        attributes = {k: helper.make_attribute(k, x) for k, x in taken.items() if x is not None}
        yield partial(_activate, replace(node, op_type=name, attributes=attributes))


def _activate(node: OnnxNode, b: Builder, x: Node) -> Node:
    result = OPERATORS["", node.op_type](b, replace(node, inputs=[x]))
    assert isinstance(result, Node)
    return result


@record
class Step:
    """What a cell works with, within the loop of one direction."""

    b: Region
    node: OnnxNode
    direction: int
    hidden: Size
    activations: Sequence[Activation]
    projected: Node
    """This step's input times W, with the biases that can be added this early."""
    scales: Sequence[Node]
    """The scale and the zero point of R, if it is quantised."""

    def parameter(self, position: int, first: int, count: int = 1) -> Node:
        """The rows of `count` gates, from this direction's part of an operand."""
        b = self.b
        whole = b.index(b.capture(self.node[position]), 0, self.direction)
        return b.slice(whole, 0, first * self.hidden, count * self.hidden)

    def vector(self, position: int, gate: int) -> Node:
        return self.b.cast(self.parameter(position, gate), self.projected.dtype)

    def recur(self, h: Node, first: int, count: int = 1) -> Node:
        if not self.scales:
            return _project(self.b, h, self.parameter(2, first, count))
        scale, zero = (self.b.index(self.b.capture(x), 0, self.direction) for x in self.scales)
        return _project_bytes(self.b, h, self.parameter(2, first, count), scale, zero)

    def gates(self, x: Node, first: int, count: int = 1) -> Node:
        return self.b.slice(x, 1, first * self.hidden, count * self.hidden)

    def activate(self, which: int, x: Node) -> Node:
        if "clip" in self.node.attributes:
            x = self.b.clamp(x, -self.node.real("clip"), self.node.real("clip"))
        return self.activations[which](self.b, x)


def _project(b: Builder, x: Node, weights: Node) -> Node:
    return b.matmul(x, b.cast(b.transpose(weights, [1, 0]), x.dtype))


def _project_bytes(b: Builder, x: Node, weights: Node, scale: Node, zero: Node) -> Node:
    """`x` is quantised as a whole, each time."""
    values, own_scale, own_zero = quantize_dynamically(b, x)
    return multiply(b, values, own_zero, b.transpose(weights, [1, 0]), zero, own_scale, scale)


@record
class Cell:
    advance: Callable[[Step, Sequence[Node]], list[Node]]
    """From one step's states to the next. The first is the hidden state."""
    gates: int
    states: int
    activations: Sequence[str]
    late_biases: int = 0
    """How many of the last gates add their recurrent bias themselves."""


def _rnn_step(step: Step, states: Sequence[Node]) -> list[Node]:
    return [step.activate(0, step.b.add(step.projected, step.recur(states[0], 0)))]


def _gru_step(step: Step, states: Sequence[Node]) -> list[Node]:
    b, (h,) = step.b, states
    resets_late = step.node.flag("linear_before_reset")
    recurrent = step.recur(h, 0, 3 if resets_late else 2)
    update, reset = (
        step.activate(0, b.add(step.gates(step.projected, i), step.gates(recurrent, i)))
        for i in (0, 1)
    )
    if resets_late:
        memory = step.gates(recurrent, 2)
        memory = b.mul(reset, b.add(memory, step.vector(3, 5)) if step.node.optional(3) else memory)
    else:
        memory = step.recur(b.mul(reset, h), 2)
    candidate = step.activate(1, b.add(step.gates(step.projected, 2), memory))
    return [b.add(b.mul(b.sub(1, update), candidate), b.mul(update, h))]


def _lstm_step(step: Step, states: Sequence[Node]) -> list[Node]:
    b, (h, c) = step.b, states
    sums = b.add(step.projected, step.recur(h, 0, 4))

    def gate(position: int, cell: Node) -> Node:
        x = step.gates(sums, position)
        if step.node.optional(7):
            x = b.add(x, b.mul(step.vector(7, position), cell))
        return step.activate(0, x)

    admit = gate(0, c)
    keep = b.sub(1, admit) if step.node.flag("input_forget") else gate(2, c)
    c = b.add(b.mul(keep, c), b.mul(admit, step.activate(1, step.gates(sums, 3))))
    return [b.mul(gate(1, c), step.activations[2](b, c)), c]


_LSTM = Cell(_lstm_step, 4, 2, ["Sigmoid", "Tanh", "Tanh"])


@operator("RNN")
def rnn(b: Builder, node: OnnxNode) -> list[Node | None]:
    return _Layer(b, node, Cell(_rnn_step, 1, 1, ["Tanh"])).results()


@operator("GRU")
def gru(b: Builder, node: OnnxNode) -> list[Node | None]:
    cell = Cell(_gru_step, 3, 1, ["Sigmoid", "Tanh"], node.flag("linear_before_reset"))
    return _Layer(b, node, cell).results()


@operator("LSTM")
def lstm(b: Builder, node: OnnxNode) -> list[Node | None]:
    return _Layer(b, node, _LSTM).results()


@operator("DynamicQuantizeLSTM", domain="com.microsoft")
def quantized_lstm(b: Builder, node: OnnxNode) -> list[Node | None]:
    """W and R are transposed, and a scale and a zero point for each follow the other inputs."""
    inputs = [node[0], *(b.transpose(node[i], (0, 2, 1)) for i in (1, 2)), *node.inputs[3:8]]
    return _Layer(b, replace(node, inputs=inputs), _LSTM, [node[i] for i in range(8, 12)]).results()


class _Layer:
    """Works with steps first, and in f32 or f64."""

    def __init__(self, b: Builder, node: OnnxNode, cell: Cell, scales: Sequence[Node] = ()) -> None:
        expect(node[0].rank == node[2].rank == 3, "the input and the weights must have rank 3")
        self.b, self.cell, self.dtype = b, cell, working_type(node[0].dtype)
        self.scales = scales
        self.backwards = _BACKWARDS[node.choice("direction", _BACKWARDS)]
        self.order = [1, 0, 2] if node.flag("layout") else [0, 1, 2]
        self.x = b.cast(b.transpose(node[0], self.order), self.dtype)
        self.length, self.batch, width = self.x.shape
        self.hidden: Size = node.integer("hidden_size", 0) or node[2].shape[2]
        count, rows = len(self.backwards), cell.gates * self.hidden
        self.activations = list(_activations(node, [*cell.activations] * count))
        needed = len(cell.activations) * count
        expect(len(self.activations) >= needed, f"it needs {needed} activations")
        state = [(count, self.batch, self.hidden)[axis] for axis in self.order]
        weights = [(count, rows, width), (count, rows, self.hidden), (count, 2 * rows)]
        shapes = [node[0].shape, *weights, [self.batch], state, state, (count, 3 * self.hidden)]
        inputs = [x and b.conform(x, shape) for x, shape in zip(node.inputs, shapes, strict=False)]
        self.node = replace(node, inputs=inputs)
        self.lengths = self._checked_lengths(self.node[4]) if node.optional(4) else None

    def _checked_lengths(self, given: Node) -> Node:
        b, lengths = self.b, self.b.cast(given, I64)
        (shortest,) = b.read_sizes(b.minimum(b.reduce(Combiner.MINIMUM, lengths, [0]), 0))
        (longest,) = b.read_sizes(b.maximum(b.reduce(Combiner.MAXIMUM, lengths, [0]), 0))
        b.require_at_most(0, shortest, "a sequence has the negative length <1>")
        b.require_at_most(longest, self.length, "a sequence has length <0>, of only <1> steps")
        return b.unsqueeze(lengths, [1])

    def results(self) -> list[Node | None]:
        b, node = self.b, self.node
        by_result = list(zip(*map(self._run, range(len(self.backwards))), strict=True))

        def joined(parts: Sequence[Node], axis: int, order: Sequence[int]) -> Node:
            whole = b.concat([b.unsqueeze(x, [axis]) for x in parts], axis)
            return b.cast(b.transpose(whole, order), node[0].dtype)

        order = [2, 0, 1, 3] if node.flag("layout") else [0, 1, 2, 3]
        history = joined(by_result.pop(), 1, order) if node.wants(0) else None
        return [history, *(joined(parts, 0, self.order) for parts in by_result)]

    def _projected(self, direction: int) -> Node:
        b, node, rows = self.b, self.node, self.cell.gates * self.hidden
        w, *scales = (b.index(x, 0, direction) for x in (node[1], *self.scales[:2]))
        projected = _project_bytes(b, self.x, w, *scales) if scales else _project(b, self.x, w)
        if not node.optional(3):
            return projected
        biases = b.cast(b.index(node[3], 0, direction), self.dtype)
        late = self.cell.late_biases * self.hidden
        early = b.pad(b.slice(biases, 0, rows, rows - late), [0], [late])
        return b.add(projected, b.add(b.slice(biases, 0, 0, rows), early))

    def _initial(self, position: int, direction: int) -> Node:
        b, given = self.b, self.node.optional(position)
        if given is None:
            return b.full([self.batch, self.hidden], 0, self.dtype)
        return b.cast(b.index(b.transpose(given, self.order), 0, direction), self.dtype)

    def _run(self, direction: int) -> list[Node]:
        """The last states, and then the hidden state of each step if the node asks for that."""
        b, node, cell, lengths = self.b, self.node, self.cell, self.lengths
        projected, backwards = self._projected(direction), self.backwards[direction]
        activations = self.activations[direction * len(cell.activations) :]

        def body(b: Region, counter: Symbol, states: list[Node]) -> Trip:
            time = self.length - 1 - counter if backwards else counter
            inputs = b.index(b.capture(projected), 0, time)
            step = Step(b, node, direction, self.hidden, activations, inputs, self.scales[2:])
            new = cell.advance(step, states)
            shown = new[0]
            if lengths:
                is_within = b.apply(fn.LT, time, b.capture(lengths))
                shown = b.select(is_within, shown, 0)
                new = [b.select(is_within, *pair) for pair in zip(new, states, strict=True)]
            return Trip(new, [shown] if node.wants(0) else [])

        initial = [self._initial(5 + i, direction) for i in range(cell.states)]
        results = loop(b, self.length, initial, body)
        final, history = results[: cell.states], results[cell.states :]
        if lengths:  # An empty sequence ends in zeros, as in ONNX Runtime.
            final = [b.select(b.apply(fn.LT, 0, lengths), x, 0) for x in final]
        return final + [b.flip(x, 0) if backwards else x for x in history]
