"""Random numbers, as a hash of a key and each element's position.

They do not depend on the thread count or the target, and fuse as any arithmetic does. The key is
new in each run. A node with a seed has a key for each run number, which only sessions count.
"""

import math

import numpy as np

from tilewright.frontends.common.shapes import natural_sizes
from tilewright.frontends.onnx.node import OnnxNode
from tilewright.frontends.onnx.registry import operator
from tilewright.ir import functions as fn
from tilewright.ir import ops
from tilewright.ir.builder import Builder
from tilewright.ir.dtypes import (
    BOOL,
    F32,
    F64,
    FLOATS,
    I32,
    I64,
    U32,
    U64,
    DType,
    limits,
    working_type,
)
from tilewright.ir.folding import scalar_of
from tilewright.ir.functions import Combiner
from tilewright.ir.graph import Node, TensorType, expect
from tilewright.ir.sizes import Shape, product


def _hashed(b: Builder, key: Node, position: Node) -> Node:
    """The number at `position` in the SplitMix64 sequence that starts from `key`."""
    x = b.add(key, b.mul(b.add(b.cast(position, U64), 1), 0x9E3779B97F4A7C15))
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        x = b.mul(b.apply(fn.XOR, x, b.apply(fn.SHIFT_RIGHT, x, shift)), factor)
    return b.apply(fn.XOR, x, b.apply(fn.SHIFT_RIGHT, x, 31))


def _key(b: Builder, node: OnnxNode) -> Node:
    """No two draws share one, be they of two nodes or of two trips of a loop."""
    stream = next(node.scope.model.streams)
    if "seed" in node.attributes:
        seed = node.integer("seed") if node.op_type == "Dropout" else node.real("seed")
        (run,) = b.results(ops.Seed(0, counts_runs=True))
        key = b.add(b.constant(np.array(seed, F32).view(U32), U64), b.mul(run, 1 << 32))
    else:
        (key,) = b.results(ops.Seed(stream))
    for position in [stream, *(x.counter for x in node.scope.regions() if x.counter)]:
        key = _hashed(b, key, b.sizes(position))
    return key


def _unit(b: Builder, node: OnnxNode, shape: Shape, dtype: DType) -> Node:
    """Uniform in [0, 1), with no more bits than `dtype` holds, but in its working type."""
    expect(dtype in FLOATS, f"it draws floats, and not {dtype}")
    precision = limits(dtype).nmant + 1
    bits = _hashed(b, _key(b, node), b.iota([product(shape)], 0))
    whole = b.cast(b.apply(fn.SHIFT_RIGHT, bits, 64 - precision), I64 if dtype == F64 else I32)
    return b.reshape(b.mul(b.cast(whole, working_type(dtype)), 2.0**-precision), shape)


def _result_type(b: Builder, node: OnnxNode) -> TensorType:
    if node.op_type.endswith("Like"):
        return TensorType(node.dtype("dtype", node[0].dtype), node[0].shape)
    return TensorType(node.dtype("dtype", F32), tuple(natural_sizes(b, node.integers("shape"))))


@operator("RandomUniform", "RandomUniformLike")
def random_uniform(b: Builder, node: OnnxNode) -> Node:
    type, low, high = _result_type(b, node), node.real("low", 0), node.real("high", 1)
    unit = _unit(b, node, type.shape, type.dtype)
    return b.cast(b.add(b.mul(unit, high - low), low), type.dtype)


@operator("RandomNormal", "RandomNormalLike")
def random_normal(b: Builder, node: OnnxNode) -> Node:
    """The Box-Muller transform. Its logarithm never meets 0, so every number is finite."""
    type = _result_type(b, node)
    first, second = (_unit(b, node, type.shape, working_type(type.dtype)) for _ in range(2))
    radius = b.apply(fn.SQRT, b.mul(b.apply(fn.LOG, b.sub(1, first)), -2))
    standard = b.mul(radius, b.apply(fn.COS, b.mul(second, math.tau)))
    return b.cast(b.add(b.mul(standard, node.real("scale", 1)), node.real("mean", 0)), type.dtype)


@operator("Bernoulli")
def bernoulli(b: Builder, node: OnnxNode) -> Node:
    """ONNX's function body gives 1 with probability `1 - p`, against the operator's own text."""
    p = b.cast(node[0], working_type(node[0].dtype))
    is_one = b.apply(fn.LT, _unit(b, node, p.shape, p.dtype), p)
    return b.cast(is_one, node.dtype("dtype", node[0].dtype))


@operator("Multinomial")
def multinomial(b: Builder, node: OnnxNode) -> Node:
    """A sample is the number of classes whose running total does not exceed a uniform draw."""
    expect(node[0].rank == 2, f"the log-probabilities are {node[0].type}, not a matrix")
    x, (batch, classes) = b.cast(node[0], F64), node[0].shape
    b.require_at_most(1, classes, "there is no class to draw")
    weights = b.apply(fn.EXP, b.sub(x, b.reduce(Combiner.MAXIMUM, x, [1], keep=True)))
    totals = b.unsqueeze(b.emit(ops.Scan(Combiner.SUM, 1), weights), [1])
    (count,) = natural_sizes(b, [node.integer("sample_size", 1)])
    draws = b.mul(_unit(b, node, (batch, count, 1), F64), b.slice(totals, 2, classes - 1, 1))
    return b.sum(b.cast(b.apply(fn.LE, totals, draws), node.dtype("dtype", I32)), [2])


@operator("Dropout")
def dropout(b: Builder, node: OnnxNode) -> list[Node]:
    """Only a `training_mode` input makes it drop anything."""
    x, training = node[0], node.optional(2) and b.reshape(node[2], ())
    if training is None or scalar_of(training) == 0:
        return [x, b.full(x.shape, 1, BOOL if node.opset >= 10 else x.dtype)]
    wide = b.cast(x, working_type(x.dtype))
    ratio = b.cast(b.reshape(node.optional(1) or b.constant(0.5), ()), wide.dtype)
    ratio = b.select(training, ratio, 0)
    kept = b.apply(fn.LE, ratio, _unit(b, node, x.shape, wide.dtype))
    return [b.cast(b.select(kept, b.div(wide, b.sub(1, ratio)), 0), x.dtype), kept]
