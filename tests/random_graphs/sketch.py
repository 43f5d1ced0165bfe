"""An ONNX model under construction, whose shapes are valid at every step.

Every choice is Hypothesis's, with the simplest option first, so that it can shrink a failure.
A size is an integer, or Python text over the symbols `n` and `m` and the lengths of caches.
"""

import math
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
from hypothesis import strategies
from onnx import TensorProto, helper, numpy_helper

SIZES = (1, 2, 3, 5, 8, 16, 17, 33, 48, 67, "n", "m")
MOST_ELEMENTS = 100_000

HUGE = (1e20, -1e20, 1e10)
NOT_FINITE = (np.nan, np.inf, -np.inf)


class Unsuitable(Exception):
    """The step does not apply to its operand."""


def require(condition):
    if not condition:
        raise Unsuitable


def computed(formula, *sizes):
    """`computed("{} + {}", "n", 2)` is `"(n + 2)"`."""
    text = f"({formula.format(*sizes)})"
    return eval(text) if all(isinstance(size, int) for size in sizes) else text


def actual(shape, symbols):
    return [eval(str(size), {}, symbols) for size in shape]


def floats(rng, shape, kind):
    """`normal` values are off-centre, which shows up faults that a zero mean hides."""
    if kind == "integers":
        return np.asarray(rng.integers(-2, 4, shape), np.float32)
    x = np.asarray(rng.standard_normal(shape) + 0.3, np.float32)
    if kind != "normal" and x.size and rng.random() < 0.7:
        # A few, so that most results have to be unaffected.
        places = rng.integers(x.size, size=rng.integers(1, 3))
        x.flat[places] = rng.choice({"huge": HUGE, "not finite": NOT_FINITE}[kind], len(places))
    return x


@dataclass(frozen=True)
class Input:
    shape: tuple
    type: int
    make: object
    """Takes a generator, a shape and a kind of values."""
    seed: int


class Sketch:
    def __init__(self, draw):
        self.draw = draw
        self.is_whole = self.chance(3)
        """Whether the weights are small integers, so that integer inputs have exact results."""
        self.nodes, self.inputs, self.weights, self.shapes = [], {}, [], {}
        self.values, self.state, self.lengths = [], {}, {}
        self.depth = 0

    def choose(self, options):
        return options[self.draw(strategies.integers(0, len(options) - 1))]

    def chance(self, tenths):
        return self.choose(range(10)) >= 10 - tenths

    def shuffled(self, items):
        rest = list(items)
        return [rest.pop(self.choose(range(len(rest)))) for _ in items]

    def rng(self):
        return np.random.default_rng(self.choose(range(256)))

    def volume(self, shape):
        return math.prod(actual(shape, dict.fromkeys(["n", "m", *self.lengths], 20)))

    def named(self, stem, shape):
        require(self.volume(shape) <= MOST_ELEMENTS)
        name = f"{stem}{len(self.shapes)}"
        self.shapes[name] = tuple(shape)
        return name

    def input(self, shape, type=TensorProto.FLOAT, make=floats):
        name = self.named("x", shape)
        self.inputs[name] = Input(tuple(shape), type, make, self.choose(range(256)))
        return name

    def constant(self, value):
        name = self.named("c", np.shape(value))
        self.weights.append(numpy_helper.from_array(np.asarray(value), name))
        return name

    def weight(self, shape, terms=1):
        """Sums of so many `terms` stay of order 1. Some have one sign, as masks and averages do."""
        require(self.volume(shape) <= MOST_ELEMENTS)
        value = floats(self.rng(), shape, "integers" if self.is_whole else "normal")
        if self.chance(2):
            value, terms = np.float32(value > 0), terms * terms
        return self.constant(value if self.is_whole else value / np.float32(math.sqrt(terms)))

    def operand(self, shape):
        """An earlier value, a weight or a new input."""
        earlier = [x for x in self.values if self.shapes[x] == tuple(shape)]
        if earlier and not self.chance(3):
            return self.choose(earlier)
        if all(isinstance(size, int) for size in shape) and self.chance(6):
            return self.weight(shape)
        return self.input(shape)

    def node(self, kind, inputs, *shapes, **attributes):
        names = [self.named(kind, shape) for shape in shapes]
        self.nodes.append(helper.make_node(kind, inputs, names, names[0], **attributes))
        return names if len(names) > 1 else names[0]

    def scaled(self, x, factor):
        """Keeps values of order 1, so that one tolerance suits every graph."""
        if self.is_whole:
            return x
        return self.node("Mul", [x, self.constant(np.float32(factor))], self.shapes[x])

    @contextmanager
    def region(self):
        """Yields the list of its nodes. They read earlier values, and no later one reads them."""
        outer = self.nodes, self.values, self.depth
        self.nodes, self.values, self.depth = [], list(self.values), self.depth + 1
        try:
            yield self.nodes
        finally:
            self.nodes, self.values, self.depth = outer

    def declare(self, name, type=TensorProto.FLOAT):
        return helper.make_tensor_value_info(name, type, self.shapes[name])

    def graph(self, nodes, inputs, outputs):
        """With only the nodes that `outputs` need, which map names to types."""
        needed, kept = set(outputs), []
        for node in reversed(nodes):
            if needed & set(node.output):
                needed |= names_read([node])
                kept.insert(0, node)
        declared = [helper.make_tensor_value_info(*item, None) for item in outputs.items()]
        return helper.make_graph(kept, "random", inputs, declared)

    def model(self, outputs):
        graph = self.graph(self.nodes, [], dict.fromkeys(outputs, TensorProto.FLOAT))
        read = names_read(graph.node)
        graph.input.extend(self.declare(x, y.type) for x, y in self.inputs.items() if x in read)
        graph.initializer.extend(x for x in self.weights if x.name in read)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 23)], ir_version=11)


def names_read(nodes):
    inner = [x.g.node for node in nodes for x in node.attribute if x.HasField("g")]
    return {name for node in nodes for name in node.input}.union(*map(names_read, inner))
