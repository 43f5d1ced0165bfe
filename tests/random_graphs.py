"""Seeded random ONNX models whose shapes are valid by construction."""

import random

import numpy as np
from onnx import TensorProto, helper, numpy_helper

SIZES = (1, 2, 3, 5, 8, 16, 17, 33, 48, 67, "n", "m")


class RandomModel:
    """Every value stays of order 1, so that one tolerance suits every graph."""

    def __init__(self, seed):
        self.random, self.rng = random.Random(seed), np.random.default_rng(seed)
        self.nodes, self.inputs, self.weights, self.shapes = [], {}, [], {}
        self.values = [
            self.input(self.small([self.size() for _ in range(self.random.randint(1, 4))]))
        ]
        steps = [getattr(self, name) for name in dir(self) if name.startswith("step_")]
        for _ in range(self.random.randint(2, 14)):
            x = self.random.choice(self.values[-3:])
            result = self.random.choice(steps)(x, list(self.shapes[x]))
            if result and self.volume(self.shapes[result]) < 200_000:
                self.values.append(result)
        others = self.random.sample(self.values, min(len(self.values), self.random.randint(0, 2)))
        self.outputs = [
            self.node("Identity", [x], self.shapes[x])
            for x in {self.values[-1]: 0, **dict.fromkeys(others)}
        ]

    def proto(self):
        def declare(name, shape):
            return helper.make_tensor_value_info(name, TensorProto.FLOAT, shape)

        inputs = [declare(*item) for item in self.inputs.items()]
        outputs = [declare(name, None) for name in self.outputs]
        graph = helper.make_graph(self.nodes, "random", inputs, outputs, self.weights)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 20)], ir_version=10)

    def feed(self, **sizes):
        shapes = {name: [sizes.get(n, n) for n in shape] for name, shape in self.inputs.items()}
        return {name: self.data(shape) for name, shape in shapes.items()}

    def data(self, shape):
        return np.asarray(self.rng.standard_normal(shape) + 0.3, np.float32)

    def size(self):
        return self.random.choice(SIZES)

    def volume(self, shape):
        return np.prod([20 if isinstance(size, str) else size for size in shape])

    def small(self, shape):
        return shape if self.volume(shape) < 30_000 else self.small(shape[1:])

    def input(self, shape):
        name = f"x{len(self.inputs)}"
        self.inputs[name] = self.shapes[name] = tuple(shape)
        return name

    def constant(self, value):
        self.weights.append(numpy_helper.from_array(np.asarray(value), f"c{len(self.weights)}"))
        return self.weights[-1].name

    def operand(self, shape):
        """An earlier value, a weight or a new input."""
        earlier = [x for x in self.values if self.shapes[x] == tuple(shape)]
        if earlier and self.random.random() < 0.7:
            return self.random.choice(earlier)
        if all(isinstance(size, int) for size in shape) and self.random.random() < 0.6:
            return self.constant(self.data(shape))
        return self.input(shape)

    def node(self, kind, inputs, shape, **attributes):
        name = f"{kind}{len(self.nodes)}"
        self.nodes.append(helper.make_node(kind, inputs, [name], name, **attributes))
        self.shapes[name] = tuple(shape)
        return name

    def static_axis(self, shape):
        axes = [axis for axis, size in enumerate(shape) if isinstance(size, int)]
        return self.random.choice(axes) if axes else None

    def broadcastable(self, shape):
        if self.random.random() < 0.5:
            return shape
        kept = shape[self.random.randint(0, len(shape)) :]
        return [1 if self.random.random() < 0.3 else size for size in kept]

    def step_unary(self, x, shape):
        return self.node(
            self.random.choice(["Tanh", "Erf", "Sigmoid", "Relu", "Neg", "Abs", "Gelu"]), [x], shape
        )

    def step_binary(self, x, shape):
        operands = [x, self.operand(self.broadcastable(shape))]
        self.random.shuffle(operands)
        return self.node(self.random.choice(["Add", "Sub", "Mul", "Max"]), operands, shape)

    step_another_binary = step_binary

    def step_where(self, x, shape):
        mask = self.broadcastable(shape)
        positive = self.node("Greater", [self.input(mask), self.constant(np.float32(0))], mask)
        return self.node("Where", [positive, x, self.operand(self.broadcastable(shape))], shape)

    def step_matmul(self, x, shape):
        if len(shape) < 2:
            return None
        batch, size = self.broadcastable(shape[:-2]), self.size()
        if self.random.random() < 0.7:
            operands, result = [x, self.operand([*batch, shape[-1], size])], [*shape[:-1], size]
        else:
            operands, result = (
                [self.operand([*batch, size, shape[-2]]), x],
                [*shape[:-2], size, shape[-1]],
            )
        product = self.node("MatMul", operands, result)
        return self.node("Mul", [product, self.constant(np.float32(0.125))], result)

    step_another_matmul = step_matmul

    def step_transpose(self, x, shape):
        order = self.random.sample(range(len(shape)), len(shape))
        return self.node("Transpose", [x], [shape[i] for i in order], perm=order) if shape else None

    def step_reshape(self, x, shape):
        """Recuts the static axes at the end."""
        keep = max(
            (axis + 1 for axis, size in enumerate(shape) if isinstance(size, str)), default=0
        )
        keep = self.random.randint(keep, len(shape))
        total = int(np.prod(shape[keep:]))
        factor = self.random.choice([n for n in range(1, total + 1) if total % n == 0])
        tail = [factor, total // factor] if keep < 3 and self.random.random() < 0.7 else [total]
        return self.node("Reshape", [x, self.constant([0] * keep + tail)], shape[:keep] + tail)

    def step_reduce(self, x, shape):
        if not shape:
            return None
        axes = self.random.sample(range(len(shape)), self.random.randint(1, min(2, len(shape))))
        keep = self.random.random() < 0.6
        result = [1 if i in axes else n for i, n in enumerate(shape) if keep or i not in axes]
        kind = self.random.choice(["ReduceMean", "ReduceMax", "ReduceMin"])
        reduced = self.node(kind, [x, self.constant(axes)], result, keepdims=int(keep))
        return (
            self.node("Add", [x, reduced], shape)
            if keep and self.random.random() < 0.6
            else reduced
        )

    def step_softmax(self, x, shape):
        return (
            self.node("Softmax", [x], shape, axis=self.random.randrange(len(shape)))
            if shape
            else None
        )

    def step_layer_norm(self, x, shape):
        if not shape:
            return None
        return self.node("LayerNormalization", [x, self.operand(shape[-1:])], shape, epsilon=0.1)

    def step_slice(self, x, shape):
        if (axis := self.static_axis(shape)) is None:
            return None
        start, step = self.random.randrange(shape[axis]), self.random.choice([1, 1, 2, -1])
        stop = self.random.randint(start + 1, shape[axis]) if step > 0 else -1000
        shape[axis] = len(range(shape[axis])[start:stop:step])
        return self.node(
            "Slice", [x, *(self.constant([n]) for n in (start, stop, axis, step))], shape
        )

    def step_concat(self, x, shape):
        if (axis := self.static_axis(shape)) is None:
            return None
        other = list(shape)
        other[axis] = self.random.choice([shape[axis], 1, 7, 16])
        operands = [x, self.operand(other)]
        self.random.shuffle(operands)
        shape[axis] += other[axis]
        return self.node("Concat", operands, shape, axis=axis)

    def step_pad(self, x, shape):
        pads = [self.random.randint(0, 2) * isinstance(size, int) for size in shape * 2]
        result = [
            n + pads[i] + pads[i + len(shape)] if isinstance(n, int) else n
            for i, n in enumerate(shape)
        ]
        return (
            self.node("Pad", [x, self.constant(pads), self.constant(np.float32(0.5))], result)
            if shape
            else None
        )

    def step_gather(self, x, shape):
        if (axis := self.static_axis(shape)) is None:
            return None
        indices = self.rng.integers(-shape[axis], shape[axis], self.random.choice([1, 4, 19]))
        shape[axis] = len(indices)
        return self.node("Gather", [x, self.constant(indices)], shape, axis=axis)
