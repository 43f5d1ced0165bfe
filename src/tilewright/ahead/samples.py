"""The layers that most networks are made of, at sizes that stand for many."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from tilewright.frontends.common.blocks import FORMATS
from tilewright.frontends.common.pooling import Pool
from tilewright.frontends.common.sliding import Slide
from tilewright.ir import functions as fn
from tilewright.ir.builder import Builder
from tilewright.ir.composites import Attention, Conv, Gelu, Silu
from tilewright.ir.dtypes import F32, U32
from tilewright.ir.graph import Node
from tilewright.ir.program import Program
from tilewright.ir.scaled import CodedMatMul
from tilewright.ir.sizes import Symbol
from tilewright.options import FULL_PRECISION

ITEMS, TOKENS = Symbol("items"), Symbol("tokens")

COLUMNS = (16, 32, 64, 192)
"""Between them they get each width of panel."""

COMMON_TYPES = ("Q4_0", "Q5_0", "Q8_0", "Q4_K", "Q6_K")
"""What the files Q4_0, Q4_K_M and Q8_0 hold."""


def samples() -> Iterator[tuple[Program, int]]:
    """Each with a precision."""
    for layers in (_epilogues, _convolutions, _pools):
        yield _program(layers), FULL_PRECISION
    for precision in (FULL_PRECISION, 16, 8, 4):
        yield _program(_products), precision
    yield _program(_gguf_products), 8
    yield replace(_program(_with_state), pairs={"y0": "x0"}), FULL_PRECISION
    for precision in (FULL_PRECISION, 16, 8):
        yield _program(_attention), precision


def _program(layers: Callable[[Builder], Iterator[Node]]) -> Program:
    b = Builder()
    graph = b.finish(*list(layers(b)))
    inputs = {f"x{i}": node.type for i, node in enumerate(graph.inputs)}
    return Program(graph, inputs, [f"y{i}" for i in range(len(graph.outputs))])


def _weights(b: Builder, *shape: int) -> Node:
    """They look trained, as Winograd's method asks."""
    return b.constant(np.random.default_rng(len(b.graph.inputs)).standard_normal(shape, F32))


def _linear(b: Builder, columns: int = 192, depth: int = 384) -> Node:
    return b.matmul(b.input(F32, [ITEMS, TOKENS, depth]), _weights(b, depth, columns))


def _products(b: Builder) -> Iterator[Node]:
    return map(partial(_linear, b), COLUMNS)


def _gguf_products(b: Builder) -> Iterator[Node]:
    for coding in (x.coding for x in FORMATS.values() if x.name in COMMON_TYPES):
        words = np.arange(192 * 4 * coding.words, dtype=U32).reshape(192, -1)
        a = b.input(F32, [ITEMS, TOKENS, 4 * coding.span])
        yield b.emit(CodedMatMul(coding), a, b.constant(words))


def _with_state(b: Builder) -> Iterator[Node]:
    yield b.matmul(b.input(F32, [1, 192]), _weights(b, 192, 192))


def _epilogues(b: Builder) -> Iterator[Node]:
    def biased(columns: int = 192) -> Node:
        return b.add(_linear(b, columns), _weights(b, columns))

    def other() -> Node:
        return b.input(F32, [ITEMS, TOKENS, 192])

    yield from (biased(), biased(100), b.maximum(biased(), 0), b.clamp(biased(), 0, 6))
    yield from (b.emit(op, biased()) for op in (Gelu(), Gelu(approximate=True), Silu()))
    yield from (b.apply(function, biased()) for function in (fn.TANH, fn.SIGMOID))
    yield from (b.add(biased(), other()), b.add(other(), biased()), b.add(other(), _linear(b)))
    yield b.maximum(b.add(biased(), other()), 0)
    for follow in (lambda x: x, partial(b.emit, Gelu()), lambda x: b.add(x, other())):
        yield follow(b.add(_weights(b, 192), _linear(b)))  # As some exporters write a bias.
    yield b.add(other(), b.emit(Silu(), biased()))
    x = other()
    gate, up = (b.matmul(x, b.mul(_weights(b, 192, 192), n)) for n in (1, 2))
    yield b.mul(b.emit(Silu(), gate), up)


def _attention(b: Builder) -> Iterator[Node]:
    score = Builder()
    op = Attention(score.finish(score.input(F32, [])), F32)
    yield b.emit(op, *(b.input(F32, [ITEMS, 4, TOKENS, 64]) for _ in range(3)))
    yield b.matmul(b.input(F32, [ITEMS, TOKENS, 64]), b.input(F32, [ITEMS, 64, 192]))


def _convolutions(b: Builder) -> Iterator[Node]:
    def convolved(side: int, inputs: int, window: int, stride: int, groups: int = 1) -> Node:
        padding = (window // 2,) * 2
        op = Conv((stride,) * 2, (1, 1), padding, padding, groups, F32)
        w = _weights(b, window, window, inputs // groups, max(inputs, 64))
        return b.emit(op, b.input(F32, [ITEMS, side, side, inputs]), w)

    yield from (convolved(224, 3, *x) for x in ((3, 1), (3, 2), (7, 2)))
    for stride in (1, 2):
        for side, inputs in (2, 128), (7, 512), (28, 128), (56, 32), (56, 16):
            yield convolved(side * stride, inputs, 3, stride)
        op = Conv((stride,), (1,), (1,), (1,), 1, F32)
        yield b.emit(op, b.input(F32, [ITEMS, 1024, 256]), _weights(b, 3, 256, 256))
        yield convolved(56, 96, 3, stride, groups=96)
    yield convolved(56, 64, 1, 2)


def _pools(b: Builder) -> Iterator[Node]:
    for window, padding in ((2, 0), (3, 1)):
        pool = Pool(b, [Slide(56, window, 2, 1, padding, padding)] * 2)
        yield pool.maximum(b.input(F32, [ITEMS, 56, 56, 64]))
