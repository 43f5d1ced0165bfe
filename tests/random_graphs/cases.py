"""A random model, with the options to compile it with and the inputs to call it on."""

import numpy as np
import onnx.printer
from hypothesis import strategies

from tests.native import RUNNABLE
from tests.random_graphs.sketch import Sketch, actual
from tests.random_graphs.steps import THEMES, grow

MOST_STEPS = 16
INDICES = (":", "-1:", "-1", "0", "1:", ":2", "::2", "::-1")


class Case:
    def __init__(self, draw):
        s = self.sketch = Sketch(draw)
        self.target, self.optimize = s.choose(RUNNABLE), not s.chance(1)
        self.precision = s.choose([32, 32, 32, 32, 16, 8, 4])
        shape, s.steps = s.choose(THEMES)(s)
        s.values.append(s.input(shape))
        # A coin before each step, and no count, so that a shrinker can delete any one of them.
        while len(s.values) < 3 or (len(s.values) < MOST_STEPS and s.chance(8)):
            grow(s, s.choose(s.values[:-3:-1]) if s.chance(2) else s.values[-1], s.steps)
        shown = dict.fromkeys(
            [s.values[-1], *(s.choose(s.values) for _ in range(s.choose(range(3))))]
        )
        names = [s.node("Identity", [x], s.shapes[x]) for x in shown]
        self.proto, self.state = s.model([*names, *s.state]), s.state
        self.wanted = dict.fromkeys(names, "...")
        """The index that each result is asked for with."""
        self.outputs = None
        if s.chance(3):
            computed = {name for node in self.proto.graph.node for name in node.output}
            inner = [x for x in s.values if x in computed and x not in s.state]
            chosen = s.shuffled([*names, *inner[-2:]])[: s.choose([1, 2])]
            self.wanted = {
                x: ", ".join([*(s.choose(INDICES) for _ in s.shapes[x] if s.chance(7)), "..."])
                for x in chosen
            }
            self.outputs = [f"{name}[{index}]" for name, index in self.wanted.items()]

    @property
    def options(self):
        names = "target", "optimize", "precision", "outputs", "state"
        return {name: getattr(self, name) for name in names}

    def __repr__(self):
        shown = onnx.ModelProto()
        shown.CopyFrom(self.proto)
        for weight in shown.graph.initializer:
            if np.prod(weight.dims) > 8:
                weight.ClearField("raw_data")
        return f"{self.options}\n{onnx.printer.to_text(shown)}"

    def first_state(self, n):
        symbols = {"n": n, **dict.fromkeys(self.sketch.lengths, 0)}
        shapes = {x: actual(self.sketch.shapes[x], symbols) for x in self.state.values()}
        return {name: np.zeros(shape, np.float32) for name, shape in shapes.items()}

    def feed(self, kind, n, m, state):
        """The other inputs of a call that starts from `state`."""
        lengths = {
            x: place for x, place in self.sketch.lengths.items() if place and place[0] in state
        }
        symbols = {x: state[name].shape[axis] for x, (name, axis) in lengths.items()}
        inputs = {x.name: self.sketch.inputs[x.name] for x in self.proto.graph.input}
        return {
            name: x.make(
                np.random.default_rng([x.seed, n, m]),
                actual(x.shape, {"n": n, "m": m, **symbols}),
                kind,
            )
            for name, x in inputs.items()
            if name not in state
        }

    def parts(self, values):
        """What `outputs` asks for, among all the values of a run."""
        return {name: values[name][eval(f"np.s_[{x}]")] for name, x in self.wanted.items()}


cases = strategies.composite(lambda draw: Case(draw))()
