"""A random encoder of padded batches: its layouts, the spelling of its mask, and what it reads."""

import numpy as np
import onnx.printer
from hypothesis import strategies
from onnx import TensorProto

from tests.native import RUNNABLE
from tests.random_graphs.sketch import Sketch

WORDS = 50
FILLS = (np.finfo(np.float32).min, -np.inf, -1e9, -1e4, -3.0)
"""The last one hides nothing."""


class Encoder:
    def __init__(self, draw):
        s = self.sketch = Sketch(draw)
        s.is_whole = False
        self.items, self.length = s.choose(["n", "n", "n", 1, 4]), s.choose(["m", "m", 4, 64])
        self.heads, self.size = s.choose([2, 1, 4]), s.choose([4, 16])
        self.width = self.heads * self.size
        self.fill, self.spelling = s.choose(FILLS), s.choose(["added", "chosen", "operator"])
        self.is_causal, self.reach = s.chance(3), s.choose([None, None, 3])
        self.target, self.skip_padding = s.choose(RUNNABLE), s.chance(3)
        self.ids, self.mask = (s.input([self.items, self.length], TensorProto.INT64) for _ in "im")
        self.real = self.op("Cast", self.mask, to=TensorProto.BOOL)
        self.n, self.m = (self.op("Shape", self.ids, start=i, end=i + 1) for i in (0, 1))
        self.positions = self.op("Range", 0, self.op("Squeeze", self.m), 1)
        x = self.op("Gather", s.weight([WORDS, self.width]), self.ids)
        x = self.op("Add", x, self.op("Gather", s.weight([200, self.width]), self.positions))
        for _ in range(s.choose([2, 2, 3])):
            x = self.op("LayerNormalization", x, s.weight([self.width]))
            x = self.op("Add", x, self.dense(self.attention(x)))
            x = self.op("Add", x, self.op("Tanh", self.dense(x)))
        kinds = ["mean", "first", "product", "largest", "last", "chosen", "zeroed", "hidden", "sum"]
        self.readers = {
            self.op("Identity", self.read(x, kind)): kind
            for kind in s.shuffled(kinds)[: s.choose([1, 1, 2])]
        }
        self.proto = s.model(list(self.readers))

    def __repr__(self):
        nodes = "\n".join(map(onnx.printer.to_text, self.proto.graph.node))
        return f"{self.target}, skip_padding={self.skip_padding}, fill={self.fill}\n{nodes}"

    @property
    def skips(self):
        reads_all = {"sum"} if self.skip_padding else {"sum", "hidden"}
        return self.fill != FILLS[-1] and reads_all.isdisjoint(self.readers.values())

    def op(self, kind, *inputs, **attributes):
        def named(x):
            is_float = np.asarray(x).dtype.kind == "f"
            return self.sketch.constant(np.asarray(x, np.float32 if is_float else np.int64))

        names = [x if isinstance(x, str) else named(x) for x in inputs]
        return self.sketch.node(kind, names, (), **attributes)

    def reshaped(self, x, *sizes):
        parts = (size if isinstance(size, str) else [size] for size in sizes)
        return self.op("Reshape", x, self.op("Concat", *parts, axis=0))

    def dense(self, x):
        """On `[n, m, width]`, on rows, or with the positions first."""
        weights = self.sketch.weight([self.width] * 2, self.width)
        layout = self.sketch.choose(["items", "items", "rows", "positions"])
        if layout == "items":
            return self.op("MatMul", x, weights)
        sizes = (self.n, self.m) if layout == "rows" else (self.m, self.n)
        order = [0, 1, 2] if layout == "rows" else [1, 0, 2]
        rows = self.reshaped(self.op("Transpose", x, perm=order), -1, self.width)
        y = self.reshaped(self.op("Gemm", rows, weights), *sizes, self.width)
        return self.op("Transpose", y, perm=order)

    def attention(self, x):
        s, op = self.sketch, self.op
        q, k, v = (
            op("Transpose", op("Reshape", self.dense(x), [0, 0, self.heads, -1]), perm=[0, 2, 1, 3])
            for _ in range(3)
        )
        distance = op("Sub", op("Unsqueeze", self.positions, [1]), self.positions)
        allowed = op("Unsqueeze", self.real, [1, 2])
        if self.is_causal:
            allowed = op("And", allowed, op("GreaterOrEqual", distance, 0))
        if self.reach and s.chance(5):
            allowed = op("And", allowed, op("Less", op("Abs", distance), self.reach))
        bias = op("Where", allowed, 0.0, self.fill)
        if s.chance(3):
            table = s.weight([self.heads, 7])
            bias = op("Add", bias, op("Gather", table, op("Mod", distance, 7), axis=1))
        if self.spelling == "operator":
            whole = op("Concat", self.n, [1], self.m, self.m, axis=0)
            y = op("Attention", q, k, v, op("Expand", bias, whole))
        else:
            y = self.spelled_out(q, k, v, allowed, bias)
        return op("Reshape", op("Transpose", y, perm=[0, 2, 1, 3]), [0, 0, self.width])

    def spelled_out(self, q, k, v, allowed, bias):
        """The heads may be merged with the items, as `bmm` has them."""
        op, is_merged = self.op, self.sketch.chance(3)

        def product(a, b, rows, depth, columns):
            if not is_merged:
                return op("MatMul", a, b)
            a, b = self.reshaped(a, -1, rows, depth), self.reshaped(b, -1, depth, columns)
            return self.reshaped(op("MatMul", a, b), self.n, self.heads, rows, columns)

        scores = product(q, op("Transpose", k, perm=[0, 1, 3, 2]), self.m, self.size, self.m)
        scores = op("Mul", scores, self.size**-0.5)
        if self.spelling == "added":
            scores = op("Add", scores, bias)
        else:
            scores = op("Where", allowed, scores, self.fill)
        weights = op("Softmax", scores, axis=-1)
        if self.fill == -np.inf:
            weights = op("Where", op("IsNaN", weights), 0.0, weights)
        return product(weights, v, self.m, self.m, self.size)

    def read(self, x, kind):
        op, weights = self.op, self.op("Cast", self.mask, to=TensorProto.FLOAT)
        match kind:
            case "mean" | "zeroed":
                zeroed = op("Mul", x, op("Unsqueeze", weights, [2]))
                return op("ReduceMean", zeroed, [1]) if kind == "mean" else zeroed
            case "product":
                return op("MatMul", op("Unsqueeze", op("Mul", weights, 0.1), [1]), x)
            case "largest":
                return op("ReduceMax", op("Where", op("Unsqueeze", self.real, [2]), x, -9.0), [1])
            case "first" | "last":
                return op("Gather", x, 0 if kind == "first" else -1, axis=1)
            case "chosen":
                last = op("Sub", op("ReduceSum", op("Sign", self.mask), [1]), 1)
                return op("GatherND", x, last, batch_dims=1)
        return op("ReduceMean", x, [1]) if kind == "sum" else x

    def feed(self, rng, n, m):
        """Items with padding on the right, on the left and in between, all of it, and none."""
        n, m = (
            given if isinstance(x, str) else x for x, given in [(self.items, n), (self.length, m)]
        )
        lengths, positions = rng.integers(1, m + 1, (n, 1)), np.arange(m)
        kinds = [positions < lengths, positions >= m - lengths, rng.random((n, m)) < 0.5]
        chosen = rng.permutation(max(n, 5))[:n, None] % 5
        mask = np.choose(chosen, [*kinds, False, True]) * rng.choice([1, 1, 1, 2], (n, m))
        return {self.ids: rng.integers(WORDS, size=(n, m)), self.mask: mask}


encoders = strategies.composite(lambda draw: Encoder(draw))()
