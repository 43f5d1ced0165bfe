"""What an ONNX graph may give, by its operators' definitions and the manual's liberties.

It shares no code with the compiler, and unlike another engine it is sure of extreme values.
"""

import math
from functools import partial

import numpy as np
from onnx import helper, numpy_helper

from tests.random_graphs import balls
from tests.random_graphs.balls import Ball, add, monotone, moved, multiply, narrowed, negated

erf = np.vectorize(math.erf, otypes=[float])

ORDINARY = 1e6
"""Larger pixels are wild, and must not show in the results of windows that do not hold one."""


def ints(x):
    return x.centre.astype(int).tolist()


def mean(x, axes):
    count = math.prod(x.shape[axis] for axis in axes)
    total = balls.total(partial(np.sum, axis=tuple(axes), keepdims=True), x, count)
    return multiply(total, Ball.exactly(1 / count))


def taps(x, window, strides, dilations, pads, fill=0, ceil=False):
    """Each position of the window, with the pixels that it meets."""
    before, after = pads[: len(window)], pads[len(window) :]
    after = [n + ceil * (stride - 1) for n, stride in zip(after, strides, strict=True)]
    x = np.pad(x, [(0, 0), (0, 0), *zip(before, after, strict=True)], constant_values=fill)
    for tap in np.ndindex(*window):
        axes = zip(tap, x.shape[2:], window, strides, dilations, strict=True)
        yield tap, x[..., *(slice(i * d, n - (k - 1 - i) * d, s) for i, n, k, s, d in axes)]


def by_groups(w, x):
    """`[groups, outputs, inputs]` times the channels of each pixel."""
    pixels = x.reshape(len(x), len(w), w.shape[2], -1)
    return (w @ pixels).reshape(len(x), -1, *x.shape[2:])


def held_in_f16(cache, growing_axis):
    """Each row has a scale, so only what is far below the row's largest can underflow."""
    sizes, others = cache.size + cache.radius, set(range(len(cache.shape))) - {growing_axis}
    largest = sizes.max(tuple(sorted(others)[-1:]), keepdims=True)
    return cache.widened(2.0**-11 * sizes + 2.0**-36 * largest)


class Reference:
    """Has a method for each operator."""

    def __init__(self, graph, precision=32, state=()):
        self.graph, self.precision, self.state = graph, precision, state
        self.weights = {x.name: Ball.exactly(numpy_helper.to_array(x)) for x in graph.initializer}

    def run(self, inputs):
        """Every value of the main graph."""
        return self.values_of(self.graph, self.weights | inputs)

    def values_of(self, graph, values):
        for node in graph.node:
            attributes = {x.name: helper.get_attribute_value(x) for x in node.attribute}
            for attribute in node.attribute:
                if attribute.HasField("g"):
                    attributes[attribute.name] = partial(self.call, attribute.g, values)
            results = getattr(self, node.op_type)(*map(values.get, node.input), **attributes)
            if node.name in self.state and node.op_type == "Concat" and self.precision <= 16:
                results = held_in_f16(results, attributes["axis"])
            results = results if isinstance(results, list) else [results]
            values.update(zip(node.output, results, strict=True))
        return values

    def call(self, graph, outer, *arguments):
        inputs = dict(zip((x.name for x in graph.input), arguments, strict=True))
        values = self.values_of(graph, outer | inputs)
        return [values[x.name] for x in graph.output]

    def is_weight(self, x):
        return any(x is weight for weight in self.weights.values())

    def Identity(self, x):
        return x

    def Neg(self, x):
        return negated(x)

    def Abs(self, x):
        return Ball(abs(x.centre), x.radius)

    def Relu(self, x):
        return monotone(partial(np.maximum, 0), x)

    def Tanh(self, x):
        return balls.approximated(monotone(np.tanh, x))

    def Erf(self, x):
        return balls.approximated(monotone(erf, x))

    def Sigmoid(self, x):
        return balls.approximated(monotone(lambda x: 1 / (1 + np.exp(-x)), x))

    def Gelu(self, x):
        # It is 0 times -∞ at -∞, where a raised op may stay finite.
        y = Ball(x.centre / 2 * (1 + erf(x.centre / 2**0.5)), 1.13 * x.radius)
        return balls.approximated(y, x.size / 4).unknown_where(x.centre == -np.inf)

    def Add(self, a, b):
        """An attention may ignore a key that is not finite, if it is masked."""
        return add(a, b).unknown_where(~np.isfinite(a.centre) & (b.centre < -1e38))

    def Sub(self, a, b):
        return add(a, negated(b))

    def Mul(self, a, b):
        return multiply(a, b)

    def Max(self, a, b):
        return monotone(np.maximum, a, b)

    def Or(self, a, b):
        return self.Max(a, b)

    def Greater(self, a, b):
        return Ball.exactly(a.centre > b.centre)

    def Where(self, condition, a, b):
        return moved(partial(np.where, condition.centre > 0), a, b)

    def MatMul(self, a, b):
        activations = max(self.precision, 8)
        if self.is_weight(b):
            a, b = narrowed(a, -1, activations), narrowed(b, -2, self.precision)
        elif self.is_weight(a):
            a, b = narrowed(a, -1, self.precision), narrowed(b, -2, activations)
        else:  # An attention's keys have a scale for each column, and its values for each row.
            bits = activations if not (a.centre < 0).any() else max(self.precision, 16)  # Weights.
            a, b = narrowed(a, -1, bits), narrowed(b, (-2, -1), bits)
        return balls.product(np.matmul, a, b, a.shape[-1])

    def Transpose(self, x, perm):
        return moved(lambda x: x.transpose(perm), x)

    def Reshape(self, x, shape):
        sizes = [size or x.shape[axis] for axis, size in enumerate(ints(shape))]
        return moved(lambda x: x.reshape(sizes), x)

    def Slice(self, x, *operands):
        (start,), (stop,), (axis,), (step,) = map(ints, operands)
        return x[*[slice(None)] * axis, start:stop:step]

    def Concat(self, *parts, axis):
        return moved(lambda *parts: np.concatenate(parts, axis), *parts)

    def Pad(self, x, pads, fill):
        amounts = np.reshape(ints(pads), (2, -1)).T
        return moved(lambda x, fill: np.pad(x, amounts, constant_values=fill), x, fill)

    def Gather(self, x, indices, axis):
        return moved(lambda x: x.take(ints(indices), axis), x)

    def ReduceMax(self, x, axes, keepdims):
        return monotone(partial(np.max, axis=tuple(ints(axes)), keepdims=bool(keepdims)), x)

    def ReduceMin(self, x, axes, keepdims):
        return negated(self.ReduceMax(negated(x), axes, keepdims))

    def ReduceSum(self, x, axes, keepdims):
        function = partial(np.sum, axis=tuple(ints(axes)), keepdims=bool(keepdims))
        return balls.total(function, x, math.prod(x.shape[axis] for axis in ints(axes)))

    def ReduceMean(self, x, axes, keepdims):
        y = mean(x, ints(axes))
        return y if keepdims else moved(lambda y: y.squeeze(tuple(ints(axes))), y)

    def Softmax(self, x, axis):
        return balls.softmax(x, axis)

    def LayerNormalization(self, x, scale, epsilon):
        centred = self.Sub(x, mean(x, [-1]))
        variance = mean(multiply(centred, centred), [-1])
        inverse = monotone(lambda v: (np.maximum(v, 0) + epsilon) ** -0.5, variance)
        return multiply(multiply(centred, balls.approximated(inverse)), scale)

    def Attention(self, q, k, v, mask, is_causal=0, softcap=0):
        k, v = (moved(lambda x: x.repeat(q.shape[1] // x.shape[1], 1), x) for x in (k, v))
        scores = self.MatMul(q, self.Transpose(k, (0, 1, 3, 2)))
        scores = multiply(scores, Ball.exactly(q.shape[-1] ** -0.5))
        if softcap:
            scores = balls.approximated(monotone(lambda x: softcap * np.tanh(x / softcap), scores))
        seen = np.tri(*scores.shape[2:], dtype=bool) | (not is_causal)
        seen = seen & (mask.centre > 0) if mask else seen
        scores = self.Add(scores, Ball.exactly(np.where(seen, 0, -np.inf)))
        weights = balls.softmax(scores, -1)
        is_hidden = (scores.centre == -np.inf).all(-1, keepdims=True)
        return self.MatMul(Ball(np.where(is_hidden, 0, weights.centre), weights.radius), v)

    def Conv(self, x, w, bias=None, *, group, kernel_shape, strides, dilations, pads):
        def convolve(x, w):
            w = w.reshape(group, -1, *w.shape[1:])
            pixels = taps(x, kernel_shape, strides, dilations, pads)
            return sum(by_groups(w[..., *tap], x) for tap, x in pixels)

        # Padding may or may not be multiplied.
        filters = w.unknown_where(~np.isfinite(w.centre))
        y = self.convolved(convolve, x, filters, w)
        if bias:
            y = add(y, moved(lambda x: x.reshape(-1, *[1] * len(kernel_shape)), bias))
        return y

    def ConvTranspose(self, x, w, group, strides, pads):
        window = w.shape[2:]

        def convolve(x, w):
            reach = [(n - 1) * stride + 1 for n, stride in zip(x.shape[2:], strides, strict=True)]
            y = np.zeros((len(x), group * w.shape[1], *np.add(reach, window) - 1))
            w = w.reshape(group, -1, *w.shape[1:]).swapaxes(1, 2)
            for tap in np.ndindex(*window):
                y[..., *map(slice, tap, np.add(tap, reach), strides)] += by_groups(w[..., *tap], x)
            return y[..., *(slice(n, -n or None) for n in pads[: len(window)])]

        return self.convolved(convolve, x, w, w)

    def convolved(self, convolve, x, filters, w):
        if self.is_weight(w):
            x = narrowed(x, 1, max(self.precision, 8))
            filters = narrowed(filters, None, self.precision)
        y = balls.product(convolve, x, filters, math.prod(w.shape[1:]))
        if w.is_whole.all() or w.centre.min() >= 0:
            return y
        # A trained filter's rounding errors may be relative to the ordinary pixels nearby.
        ordinary = np.full(x.shape, x.size[x.size < ORDINARY].max(initial=0))
        wild = convolve((x.size >= ORDINARY) * x.size.max(), np.ones(w.shape) * w.size.max())
        return y.widened(8 * balls.ULP * (convolve(ordinary, w.size) + wild))

    def MaxPool(self, x, kernel_shape, strides, dilations, pads, ceil_mode):
        def largest(x):
            pixels = taps(x, kernel_shape, strides, dilations, pads, -np.inf, ceil_mode)
            return np.max([x for _, x in pixels], 0)

        return monotone(largest, x)

    def AveragePool(
        self, x, kernel_shape, strides, dilations, pads, ceil_mode, count_include_pad=0
    ):
        def total(x, fill=0):
            return sum(
                x for _, x in taps(x, kernel_shape, strides, dilations, pads, fill, ceil_mode)
            )

        counts = total(np.ones(x.shape), count_include_pad)
        return multiply(balls.total(total, x, math.prod(kernel_shape)), Ball.exactly(1 / counts))

    def GlobalMaxPool(self, x):
        return self.ReduceMax(x, Ball.exactly(range(2, len(x.shape))), True)

    def GlobalAveragePool(self, x):
        return mean(x, range(2, len(x.shape)))

    def If(self, condition, then_branch, else_branch):
        return then_branch() if condition.centre else else_branch()

    def Loop(self, trips, going, x, body):
        rows = []
        for trip in range(ints(trips)):
            _, x, *row = body(Ball.exactly(trip), going, x)
            rows += row
        return [x, moved(lambda *rows: np.stack(rows), *rows)] if rows else x

    def Scan(self, carried, x, body, num_scan_inputs):
        rows = []
        for i in range(x.shape[0]):
            carried, row = body(carried, x[i])
            rows.append(row)
        return [carried, moved(lambda *rows: np.stack(rows), *rows)]
