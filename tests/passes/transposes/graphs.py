"""Measures of a graph, and random graphs that are full of transposes."""

import math
import random

import numpy as np

from tests.support import program_of
from tilewright.ir import composites, ops
from tilewright.ir import functions as fn
from tilewright.ir.builder import Builder
from tilewright.ir.dtypes import F64
from tilewright.ir.functions import Combiner
from tilewright.ir.sizes import Symbol, estimate, product


def nodes_of(graph, kind):
    return [node for node in graph.nodes() if isinstance(node.op, kind)]


def elements_moved(graph):
    return sum(estimate(node.type.count) for node in nodes_of(graph, ops.Transpose))


def attention(b, q, k, v):
    score = Builder()
    scaled = score.finish(score.mul(score.input(q.dtype, ()), 0.5))
    return b.emit(composites.Attention(scaled, q.dtype), q, k, v)


class RandomGraph:
    """Each step applies one op to a recent value, and often transposes the result."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.b = Builder()
        self.sizes = [1, 2, 2, 3, 4, *([Symbol("n")] if seed % 2 else [])]
        self.values = [self.b.input(F64, self.random.choices(self.sizes, k=2 + seed % 3))]

    def program(self):
        steps = [getattr(self, name) for name in dir(self) if name.startswith("step_")]
        for _ in range(self.random.randint(2, 12)):
            x = self.random.choice(self.values[-3:])
            y = self.random.choice(steps)(x, self.random.randrange(x.rank))
            if 2 <= y.rank <= 5:
                self.values.append(self.shuffled(y) if self.random.random() < 0.5 else y)
        return program_of(self.b, *self.values[-2:], self.random.choice(self.values))

    def shuffled(self, x):
        if self.random.random() < 0.4:
            return self.b.move_axis(x, -1, -2)
        return self.b.transpose(x, self.random.sample(range(x.rank), x.rank))

    def operand(self, shape):
        """An earlier value, an input or a constant, transposed to `shape` if need be."""
        order = self.random.sample(range(len(shape)), len(shape))
        stored = tuple(shape[axis] for axis in order)
        known = [x for x in self.values if x.shape == stored]
        if known and self.random.random() < 0.7:
            x = self.random.choice(known)
        elif not all(isinstance(size, int) for size in stored):
            x = self.b.add(self.b.cast(self.b.iota(stored, 0), F64), self.fresh(stored))
        elif self.random.random() < 0.3:
            x = self.b.constant(np.sin(np.arange(math.prod(stored))).reshape(stored))
        else:
            x = self.b.input(F64, stored)
        return self.b.transpose(x, np.argsort(order).tolist())

    def fresh(self, shape):
        return self.b.input(F64, [n if isinstance(n, int | Symbol) else 1 for n in shape])

    def step_unary(self, x, axis):
        return self.b.emit(self.random.choice([ops.Elementwise(fn.TANH), composites.Silu()]), x)

    def step_binary(self, x, axis):
        return self.b.apply(self.random.choice([fn.SUB, fn.MUL]), x, self.operand(x.shape))

    def step_broadcast(self, x, axis):
        small = self.operand((*x.shape[:axis], 1, *x.shape[axis + 1 :]))
        return self.b.mul(self.b.add(x, small), 0.5)

    def step_matmul(self, x, axis):
        batch = x.shape[self.random.randint(0, x.rank - 2) : -2]
        return self.b.matmul(x, self.operand((*batch, x.shape[-1], self.random.randint(2, 4))))

    def step_attention(self, x, axis):
        return attention(self.b, x, self.operand(x.shape), self.operand(x.shape))

    def step_reduce(self, x, axis):
        return self.b.reduce(Combiner.MAXIMUM, x, [axis], keep=self.random.random() < 0.5)

    def step_along(self, x, axis):
        choices = [ops.Scan(Combiner.SUM, axis), composites.RmsNorm(tuple({0, axis}), 0.1)]
        return self.b.emit(self.random.choice([*choices, composites.Softmax((axis,))]), x)

    def step_rotary(self, x, axis):
        if x.shape[axis] % 2 != 0:
            return x
        op = composites.Rotary(axis, self.random.random() < 0.5)
        return self.b.emit(op, x, self.operand(x.shape), self.operand(x.shape))

    def step_concat(self, x, axis):
        return self.b.concat([x, self.operand(x.shape)], axis)

    def step_slice(self, x, axis):
        size = x.shape[axis]
        return self.b.slice(x, axis, size - 1, (size + 1) // 2, -2)

    def step_pad(self, x, axis):
        return self.b.pad(x, [int(i == axis) for i in range(x.rank)], [0] * x.rank, 0.25)

    def step_take(self, x, axis):
        indices = self.random.choice([-1, [0, -1, 0], [[0, -1], [-1, -1]]])
        return self.b.take(x, self.b.constant(indices), axis)

    def step_merge(self, x, axis):
        merged = product(x.shape[axis : axis + 2])
        return self.b.reshape(x, (*x.shape[:axis], merged, *x.shape[axis + 2 :]))

    def step_split(self, x, axis):
        first = 2 if x.shape[axis] % 2 == 0 else 1
        parts = (first, x.shape[axis] // first)
        return self.b.reshape(x, (*x.shape[:axis], *parts, *x.shape[axis + 1 :]))
