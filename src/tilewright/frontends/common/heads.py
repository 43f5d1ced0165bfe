"""What attention is made of: heads, caches, rotations and the making of scores.

A tensor *in heads* is `[batch, heads, length, size]`.
"""

import math
from collections.abc import Callable
from itertools import accumulate

from tilewright.ir import composites
from tilewright.ir import functions as fn
from tilewright.ir.builder import Builder, Operand
from tilewright.ir.composites import Zeroing
from tilewright.ir.dtypes import I32, I64, DType, working_type
from tilewright.ir.functions import Combiner
from tilewright.ir.graph import Node, expect
from tilewright.ir.sizes import Size
from tilewright.records import record


def cut(b: Builder, x: Node | None, sizes: list[Size]) -> list[Node | None]:
    """Consecutive pieces of the last axis. Weights and biases may hold several side by side."""
    if x is None or x.type.count == 1:
        return [x] * len(sizes)
    b.require_equal(x.shape[-1], sum(sizes), "<0> features cannot be cut into <1>")
    return [b.slice(x, -1, end - n, n) for n, end in zip(sizes, accumulate(sizes), strict=True)]


def split_heads(b: Builder, x: Node, heads: int) -> Node:
    """`[batch, length, heads*size]` in heads."""
    expect(x.rank == 3 and heads > 0, f"{x.type} cannot be split into {heads} heads")
    return b.move_axis(b.reshape(x, (*x.shape[:2], heads, x.shape[2] // heads)), 2, 1)


def merge_heads(b: Builder, x: Node) -> Node:
    batch, heads, length, size = x.shape
    return b.reshape(b.move_axis(x, 1, 2), (batch, length, heads * size))


def after_past(b: Builder, past: Node | None, x: Node) -> Node:
    return b.concat([past, x], 2) if past else x


def rotate(b: Builder, x: Node, cos: Node, sin: Node, interleaved: bool, along: int = 2) -> Node:
    """Turns the first pairs of each head, by angles that are `[batch, length, pairs]`.

    `along` is the axis of `x` that has the length.
    """
    expect(cos.rank == 3, f"the angles are {cos.type}, not [batch, length, pairs]")
    pairs = cos.shape[-1]
    b.require_at_most(2 * pairs, x.shape[-1], "<0> elements of a head of <1> are to be rotated")
    turned = b.slice(x, -1, 0, 2 * pairs)

    def for_each_element(table: Node) -> Node:
        table = b.cast(b.conform(table, cos.shape), x.dtype)
        if interleaved:
            doubled = b.broadcast(table, (*cos.shape, 2), [0, 1, 2])
        else:
            doubled = b.broadcast(table, (*cos.shape[:2], 2, pairs), [0, 1, 3])
        return b.broadcast(
            b.reshape(doubled, (*cos.shape[:2], 2 * pairs)), turned.shape, [0, along, 3]
        )

    op = composites.Rotary(3, interleaved)
    turned = b.emit(op, turned, for_each_element(cos), for_each_element(sin))
    rest = x.shape[-1] - 2 * pairs
    return turned if rest == 0 else b.concat([turned, b.slice(x, -1, 2 * pairs, rest)], -1)


@record
class _Step:
    change: Callable[..., Node]
    """Takes a builder, the scores and the extras, as scalars or as whole tensors."""
    extras: tuple[Node, ...]


class Scores:
    """`scale * q @ kᵀ` for operands in heads, and the changes that an operator then makes to it.

    A mask that follows from positions is compared within the score function, and never stored.
    """

    def __init__(self, b: Builder, q: Node, k: Node, scale: float | None) -> None:
        expect(q.rank == k.rank == 4, f"{q.type} and {k.type} are not both split into heads")
        self.b, self.q = b, q
        self.shape = (*q.shape[:3], k.shape[2])
        self.k = self._for_each_head(k, q.shape[3])
        self.dtype = working_type(q.dtype)
        self.guard = Zeroing.NONE
        self._steps: list[_Step] = []
        if scale is not None:
            self._then(lambda b, x: b.mul(x, scale))
        elif isinstance(size := q.shape[3], int):
            self._then(lambda b, x: b.mul(x, max(size, 1) ** -0.5))
        else:
            self._then(Builder.div, b.apply(fn.SQRT, b.sizes(size, self.dtype)))

    def _for_each_head(self, x: Node, size: Size) -> Node:
        """Keys or values, repeated for the queries' heads that share them."""
        b, (batch, heads, _, keys), own = self.b, self.shape, x.shape[1]
        x = b.conform(x, (batch, own, keys, size))
        if own == heads:
            return x
        b.require_equal(heads % own, 0, "the keys' heads do not divide the queries' evenly")
        shared = b.broadcast(x, (batch, own, heads // own, keys, size), [0, 1, 3, 4])
        return b.reshape(shared, (batch, heads, keys, size))

    def _then(self, change: Callable[..., Node], *extras: Node) -> None:
        self._steps.append(_Step(change, tuple(self.b.broadcast(x, self.shape) for x in extras)))

    def cap(self, limit: float) -> None:
        if limit > 0:
            self._then(lambda b, x: b.mul(b.apply(fn.TANH, b.div(x, limit)), limit))

    def add(self, bias: Node | None) -> None:
        if bias:
            self._then(lambda b, x, bias: b.add(x, b.cast(bias, x.dtype)), bias)

    def keep(self, allowed: Node) -> None:
        self._then(lambda b, x, allowed: b.select(allowed, x, -math.inf), allowed)

    def overrule(self, where: Node, scores: Node) -> None:
        self._then(lambda b, x, where, new: b.select(where, b.cast(new, x.dtype), x), where, scores)

    def keep_keys(self, first: Node | None = None, last: Node | None = None) -> None:
        """Masks the keys whose positions are outside these limits, which broadcast."""
        b, count = self.b, self.shape[3]

        def ordered(b: Builder, x: Node, low: Node, high: Node) -> Node:
            return b.select(b.apply(fn.LE, low, high), x, -math.inf)

        def narrow(limit: Node) -> Node:
            return b.cast(b.clamp(b.cast(limit, I64), -1, count), I32)

        keys = b.cast(b.iota((count,), 0), I32)
        if first:
            self._then(ordered, narrow(first), keys)
        if last:
            self._then(ordered, keys, narrow(last))

    def keep_window(self, offset: Operand, before: int = -1, after: int = -1) -> None:
        """Query `i` stands at key `offset + i`. A negative reach has no limit."""
        b = self.b
        places = b.add(b.iota((self.shape[2], 1), 0), offset)
        self.keep_keys(
            b.sub(places, before) if before >= 0 else None,
            b.add(places, after) if after >= 0 else None,
        )

    def widen(self, dtype: DType) -> None:
        """Softmax is to have at least this precision."""
        self.dtype = max(self.dtype, working_type(dtype), key=lambda x: x.itemsize)

    def tensor(self) -> Node:
        """The scores so far, for an operator that also returns them."""
        x = self.b.matmul(self.q, self.b.move_axis(self.k, -1, -2), self.dtype)
        for step in self._steps:
            x = step.change(self.b, x, *step.extras)
        return x

    def probabilities(self) -> Node:
        b, scores = self.b, self.tensor()
        weights = b.emit(composites.Softmax((3,)), scores)
        if self.guard == Zeroing.NONE:
            return weights
        largest = b.reduce(Combiner.MAXIMUM, scores, [3], keep=True)
        return b.select(b.apply(fn.EQ, largest, -math.inf), 0, weights)

    def weigh(self, v: Node) -> Node:
        """The attention's result, in heads."""
        b, scalar = self.b, Builder(sources=self.b.sources)
        x = scalar.input(self.dtype, ())
        for step in self._steps:
            x = step.change(scalar, x, *(scalar.input(extra.dtype, ()) for extra in step.extras))
        op = composites.Attention(scalar.finish(x), self.dtype, self.guard)
        extras = [extra for step in self._steps for extra in step.extras]
        result = b.emit(op, self.q, self.k, self._for_each_head(v, v.shape[-1]), *extras)
        return b.cast(result, self.q.dtype)
