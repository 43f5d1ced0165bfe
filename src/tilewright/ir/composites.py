"""Raised ops: those that sit above the primitives, and are defined by one stable decomposition.

The interpreter, the minimal pipeline and most kernels see only that decomposition.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from enum import IntEnum
from typing import ClassVar, Self, TypeVar

from tilewright.ir import functions as fn
from tilewright.ir.axes import AxisMap, Order, alike, places
from tilewright.ir.builder import Builder
from tilewright.ir.dtypes import FLOATS, I64, DType, working_type
from tilewright.ir.functions import Combiner
from tilewright.ir.graph import Graph, Node, Op, TensorType, expect
from tilewright.ir.ops import AlongAxis, Cast, Constant, Elementwise, Pointwise, Windows
from tilewright.ir.ragged import Rows, Side, Tokens
from tilewright.ir.sizes import Shape, Size, maximum, product
from tilewright.records import record

T = TypeVar("T")


@record
class Composite(Op):
    foldable = False
    reported: ClassVar[bool] = True
    """Whether reports count it among the raised ops."""

    def decompose(self, b: Builder, *operands: Node) -> Node:
        raise NotImplementedError


@record
class Unary(Composite):
    """A function of one float tensor, computed in its working type."""

    def infer(self, *operands: TensorType) -> TensorType:
        (x,) = operands
        expect(x.dtype in FLOATS, f"{self.name} cannot take {x}")
        return x

    def decompose(self, b: Builder, *operands: Node) -> Node:
        return b.in_working_type(operands[0], lambda x: self.formula(b, x))

    def formula(self, b: Builder, x: Node) -> Node:
        raise NotImplementedError


@record
class Gelu(Unary, Pointwise):
    """`x` times the normal distribution function of `x`, or its approximation by tanh."""

    approximate: bool = False
    written: tuple[float, ...] | None = None
    """The model's own `coefficients`, where it has rounded them, as in 0.7071."""

    @property
    def coefficients(self) -> tuple[float, ...]:
        """Of the polynomial in `x` that erf or the sigmoid takes, from degree 0 up."""
        slope = 2 * math.sqrt(2 / math.pi)
        usual = (0, slope, 0, 0.044715 * slope) if self.approximate else (0, math.sqrt(0.5))
        return self.written or usual

    def formula(self, b: Builder, x: Node) -> Node:
        slope, cubic = self.coefficients[1], self.coefficients[-1]
        if self.approximate:
            inner = b.mul(x, b.add(b.mul(b.mul(x, x), cubic), slope))
            return b.mul(x, b.apply(fn.SIGMOID, inner))
        return b.mul(b.mul(x, 0.5), b.add(b.apply(fn.ERF, b.mul(x, slope)), 1))


@record
class Silu(Unary, Pointwise):
    """`x * sigmoid(x)`."""

    def formula(self, b: Builder, x: Node) -> Node:
        return b.mul(x, b.apply(fn.SIGMOID, x))


@record
class Normalizer(Unary):
    """Rescales each group of elements along `axes`, which ascend, by that group's statistics."""

    axes: tuple[int, ...]

    def infer(self, *operands: TensorType) -> TensorType:
        x = super().infer(*operands)
        valid = list(self.axes) == sorted(set(self.axes) & set(range(x.rank)))
        expect(valid, f"{x} has no axes {list(self.axes)}")
        return x

    def axis_map(self, *operands: TensorType) -> AxisMap:
        return alike([x.rank for x in operands], mixed=self.axes)

    def permuted(self, order: Order) -> Self:
        return replace(self, axes=tuple(sorted(places(self.axes, order))))


@record
class Exponential(Normalizer):
    largest_shift: float | None = None
    """Set where the model never subtracts +∞, so that one such input leaves the others defined."""

    def shifted(self, b: Builder, x: Node) -> Node:
        peak = b.reduce(Combiner.MAXIMUM, x, self.axes, keep=True)
        return b.sub(x, b.minimum(peak, self.largest_shift) if self.largest_shift else peak)


@record
class Softmax(Exponential):
    def formula(self, b: Builder, x: Node) -> Node:
        powers = b.apply(fn.EXP, self.shifted(b, x))
        return b.mul(powers, b.div(1, b.sum(powers, self.axes, keep=True)))


@record
class LogSoftmax(Exponential):
    def formula(self, b: Builder, x: Node) -> Node:
        shifted = self.shifted(b, x)
        # The peak's 1 stays out of the sum, where it would swamp a log-probability near 0.
        peak = b.apply(fn.EQ, shifted, 0)
        rest = b.sum(b.select(peak, 0, b.apply(fn.EXP, shifted)), self.axes, keep=True)
        ties = b.sub(b.sum(b.cast(peak, x.dtype), self.axes, keep=True), 1)
        return b.sub(shifted, b.apply(fn.LOG1P, b.add(rest, ties)))


@record
class Norm(Normalizer):
    """A scale or a bias is an ordinary op after it. A second, scalar operand adds to `epsilon`."""

    epsilon: float

    def infer(self, *operands: TensorType) -> TensorType:
        x, *added = operands
        expect(added in ([], [TensorType(x.dtype, ())]), f"{x} cannot take the epsilon {added}")
        return super().infer(x)

    def decompose(self, b: Builder, *operands: Node) -> Node:
        x, *added = (b.cast(x, working_type(x.dtype)) for x in operands)
        epsilon = b.add(added[0], self.epsilon) if added else self.epsilon
        return b.cast(self.normalized(b, x, epsilon), operands[0].dtype)

    def normalized(self, b: Builder, x: Node, epsilon: Node | float) -> Node:
        raise NotImplementedError


@record
class RmsNorm(Norm):
    """`x / sqrt(mean(x²) + epsilon)`"""

    def normalized(self, b: Builder, x: Node, epsilon: Node | float) -> Node:
        power = b.add(b.mean(b.mul(x, x), self.axes, keep=True), epsilon)
        return b.mul(x, b.div(1, b.apply(fn.SQRT, power)))


@record
class LayerNorm(Norm):
    """The RMS norm of `x - mean(x)`."""

    def normalized(self, b: Builder, x: Node, epsilon: Node | float) -> Node:
        centred = b.sub(x, b.mean(x, self.axes, keep=True))
        return RmsNorm(self.axes, self.epsilon).normalized(b, centred, epsilon)


@record
class Rotary(Composite, AlongAxis):
    """`rotary(x, cos, sin)` is `x*cos + turn(x)*sin`, all of one shape.

    `turn` maps each pair `(p, q)` along `axis` to `(-q, p)`. The pairs are neighbours if
    `interleaved`, and otherwise one half of the axis apart.
    """

    axis: int
    interleaved: bool = False

    def infer(self, *operands: TensorType) -> TensorType:
        x, cos, sin = operands
        valid = x == cos == sin and x.dtype in FLOATS and self.axis in range(x.rank)
        expect(valid and x.shape[self.axis] % 2 == 0, f"{x} cannot be rotated by {cos} and {sin}")
        return x

    def decompose(self, b: Builder, *operands: Node) -> Node:
        x, cos, sin = (b.cast(x, working_type(x.dtype)) for x in operands)
        axis, half = self.axis, x.shape[self.axis] // 2
        pairs, length = x, half
        if self.interleaved:
            pairs = b.reshape(x, (*x.shape[:axis], half, 2, *x.shape[axis + 1 :]))
            axis, length = axis + 1, 1
        p, q = (b.slice(pairs, axis, start, length) for start in (0, length))
        turned = b.reshape(b.concat([b.apply(fn.NEG, q), p], axis), x.shape)
        return b.cast(b.add(b.mul(x, cos), b.mul(turned, sin)), operands[0].dtype)


class Zeroing(IntEnum):
    """Which of an attention's probabilities count as 0."""

    NONE = 0
    NAN = 1
    """Those that are NaN."""
    MASKED_ROW = 2
    """Those of a row whose scores are all -inf. A score of NaN or +inf still gives NaN."""

    def __repr__(self) -> str:
        return self.name.lower()


def mapped(b: Builder, function: Graph, x: Node, *extras: Node) -> list[Node]:
    """Applies a function of scalars to whole tensors."""
    values = dict(zip(function.inputs, [x, *extras], strict=True))
    for node in function.nodes()[len(values) :]:
        if isinstance(node.op, Constant):
            values[node] = b.broadcast(b.emit(node.op), x.shape)
        else:
            values[node] = b.emit(node.op, *(values[operand] for operand in node.operands))
    return [values[output] for output in function.outputs]


_MONOTONE_IN: dict[fn.Function, list[set[int]]] = {
    **{function: [{0}, {1}] for function in (fn.ADD, fn.SUB, fn.MUL, fn.MAX, fn.MIN)},
    **{function: [{0}] for function in (fn.DIV, fn.NEG, fn.TANH, fn.SIGMOID)},
    fn.SELECT: [{1}, {2}, {1, 2}],
}
"""The sets of operands in which a function is monotone, while the others stay as they are."""

ANY_PRODUCT = 1e30
"""A mask is taken to hide a key if it does so for any product of this size."""


@record
class Attention(Composite):
    """`attention(q, k, v, *extras)` is `softmax(score(q @ kᵀ, *extras)) @ v`.

    `q` is `[*batch, queries, depth]`, `k` is `[*batch, keys, depth]` and `v` is
    `[*batch, keys, width]`. Heads are batch axes, and shared heads are a broadcast.

    `score` is a pointwise function of scalars that holds the scale, masks and soft cap just as
    the model wrote them. The product has the dtype of its first input. Each extra has the shape
    of the scores, usually by broadcast.

    `reweigh`, if there is one, is such a function of each probability, as a quantisation is. It
    follows the guard, and takes the probability rounded to the dtype of its first input. Its
    other inputs are the last operands, which are `[*batch, 1, 1]`.

    It is *ragged* if its queries or its keys are `packed`, as `ir.ragged` describes. The first
    batch axis is then the items, each of which attends among its own rows. The extras keep their
    padded shape. They are followed by the tables of each side that is packed.
    """

    score: Graph
    dtype: DType
    guarded: Zeroing = Zeroing.NONE
    reweigh: Graph | None = None
    packed: tuple[Side, ...] | None = None

    def infer(self, *operands: TensorType) -> TensorType:
        if self.packed:
            return self._infer_ragged(operands)
        q, k, v, *extras = operands
        valid = q.rank == k.rank == v.rank >= 2 and {q.dtype, k.dtype, v.dtype} <= FLOATS
        valid = valid and q.shape[:-2] == k.shape[:-2] and q.shape[-1] == k.shape[-1]
        expect(valid and k.shape[:-1] == v.shape[:-1], f"no attention of {q}, {k} and {v}")
        scores = (*q.shape[:-1], k.shape[-2])
        wanted = [TensorType(x.dtype, scores) for x in self.score.inputs[1:]]
        if self.reweigh:
            wanted += [TensorType(x.dtype, (*q.shape[:-2], 1, 1)) for x in self.reweigh.inputs[1:]]
        expect(extras == wanted, f"the extras must be {wanted}, not {extras}")
        return TensorType(self.dtype, (*q.shape[:-1], v.shape[-1]))

    def _infer_ragged(self, operands: Sequence[TensorType]) -> TensorType:
        padded = list(operands[: 2 + len(self.score.inputs)])
        for side, (offsets, rows) in self.tables(operands).items():
            valid = (offsets.dtype, offsets.rank, rows.dtype, rows.rank) == (I64, 2, I64, 1)
            for slot in side.operands:
                x = operands[slot]
                fits = valid and x.rank > 2 and (x.shape[0], x.shape[-2]) == (1, *rows.shape)
                expect(fits and not self.reweigh, f"{x} is not packed by {offsets} and {rows}")
                shape = (offsets.shape[0], *x.shape[1:-2], offsets.shape[1] - 1, x.shape[-1])
                padded[slot] = replace(x, shape=shape)
        result = replace(self, packed=None).infer(*padded)
        return replace(result, shape=(*operands[0].shape[:-1], result.shape[-1]))

    def tables(self, operands: Sequence[T]) -> dict[Side, tuple[T, T]]:
        """The operands that make the `Rows` of each side that is packed."""
        last = operands[2 + len(self.score.inputs) :]
        return {side: (last[2 * i], last[2 * i + 1]) for i, side in enumerate(self.packed or ())}

    def padded_shape(self, operands: Sequence[Node], slot: int) -> Shape:
        """That of `q`, `k` or `v` before any packing."""
        shape, tables = operands[slot].shape, self.tables(operands).get(Side.of(slot))
        if not tables:
            return shape
        return (Rows(*tables).items, *shape[1:-2], Rows(*tables).length, shape[-1])

    def axis_map(self, *operands: TensorType) -> AxisMap | None:
        """A query's position is one of the extras, so a causal mask goes with its queries."""
        if self.packed:
            return None
        *batch, queries, width = range(operands[0].rank)
        rows, whole = (*batch, queries, None), (*batch, None, None)
        extras = [rows] * (len(self.score.inputs) - 1)
        parameters = [whole] * (len(operands) - 3 - len(extras))
        return AxisMap((rows, whole, (*batch, None, width), *extras, *parameters), pinned=2)

    @property
    def is_monotone(self) -> bool:
        """Whether, for any extras, the score only rises or only falls as the product rises."""
        moving = {self.score.inputs[0]}
        for node in self.score.nodes():
            places = {i for i, x in enumerate(node.operands) if x in moving}
            if not places:
                continue
            if isinstance(node.op, Elementwise):
                allowed = _MONOTONE_IN.get(node.op.function, [])
            else:
                allowed = [{0}] if isinstance(node.op, Cast) and node.dtype in FLOATS else []
            if places not in allowed:
                return False
            moving.add(node)
        return True

    def adjusted(self, b: Builder, product: Node, *extras: Node) -> Node:
        """Applies `score` to whole tensors."""
        return mapped(b, self.score, product, *extras)[0]

    def split_extras(self, extras: Sequence[Node]) -> tuple[Sequence[Node], Sequence[Node]]:
        """Those of `score`, and those of `reweigh`."""
        count = len(self.score.inputs) - 1
        return extras[:count], () if self.packed else extras[count:]

    def decompose(self, b: Builder, *operands: Node) -> Node:
        if not self.packed:
            return self._attend(b, operands)
        rows, padded = {side: Rows(*x) for side, x in self.tables(operands).items()}, [*operands]
        if any(own.total == 0 for own in rows.values()):
            return b.full(self.infer(*(x.type for x in operands)).shape, 0, self.dtype)
        for side, own in rows.items():
            for slot in side.operands:
                shape = self.padded_shape(operands, slot)
                tokens = Tokens.in_heads(shape, own.items)
                padded[slot] = own.unpack(b, operands[slot], tokens, shape, own.kept(b))
        result = self._attend(b, padded, rows[Side.KEYS].kept(b) if Side.KEYS in rows else None)
        if queries := rows.get(Side.QUERIES):
            return queries.pack(b, result, Tokens.in_heads(result.shape, queries.items))
        return result

    def _attend(self, b: Builder, operands: Sequence[Node], keys: Node | None = None) -> Node:
        """`keys` says for each item which of them there are."""
        q, k, v = operands[:3]
        extras, parameters = self.split_extras(operands[3:])
        product = b.matmul(q, b.move_axis(k, -1, -2), self.score.inputs[0].dtype)
        scores = self.adjusted(b, product, *extras)
        if keys:
            scores = b.select(b.broadcast(keys, scores.shape, [0, q.rank - 1]), scores, -math.inf)
        weights = Softmax((q.rank - 1,)).formula(b, b.cast(scores, working_type(scores.dtype)))
        if self.guarded == Zeroing.NAN:
            weights = b.select(b.apply(fn.IS_NAN, weights), 0, weights)
        elif self.guarded == Zeroing.MASKED_ROW:
            largest = b.reduce(Combiner.MAXIMUM, scores, [-1], keep=True)
            weights = b.select(b.apply(fn.EQ, largest, -math.inf), 0, weights)
        if self.reweigh:
            weights = b.cast(weights, self.reweigh.inputs[0].dtype)
            spread = (b.broadcast(x, weights.shape) for x in parameters)
            (weights,) = mapped(b, self.reweigh, weights, *spread)
        return b.matmul(weights, v, self.dtype)


@record
class Conv(Composite):
    """Cross-correlation with the channels last, and zeros for padding.

    `conv(x, w)` takes `[n, *space, groups*inputs]` and `[*window, inputs, groups*outputs]`, and
    gives `[n, *counts, groups*outputs]`. It accumulates as `MatMul` does.
    """

    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    before: tuple[Size, ...]
    after: tuple[Size, ...]
    groups: int
    dtype: DType
    reported = False

    def windows(self, x: Shape, w: Shape) -> Windows:
        """The windows over the padded input."""
        padded = (a + size + b for a, size, b in zip(self.before, x[1:-1], self.after, strict=True))
        parts = zip(padded, w[:-2], self.strides, self.dilations, strict=True)
        counts = tuple(maximum((n - (k - 1) * d - 1) // s + 1, 0) for n, k, s, d in parts)
        return Windows(1, counts, w[:-2], self.strides, self.dilations)

    def infer(self, *operands: TensorType) -> TensorType:
        x, w = operands
        lengths = map(len, (self.strides, self.dilations, self.before, self.after))
        valid = {x.rank - 2, *lengths} == {w.rank - 2} and min(self.strides + self.dilations) > 0
        valid = valid and x.shape[-1] == w.shape[-2] * self.groups and self.groups > 0
        expect(valid and w.shape[-1] % self.groups == 0, f"{x} cannot be convolved with {w}")
        counts = self.windows(x.shape, w.shape).counts
        return TensorType(self.dtype, (x.shape[0], *counts, w.shape[-1]))

    def axis_map(self, *operands: TensorType) -> AxisMap:
        last = operands[0].rank - 1
        image, filters = (*range(last), None), (*[None] * last, last)
        return AxisMap((image, filters), range(1, last + (self.groups > 1)), pinned=last + 1)

    def decompose(self, b: Builder, *operands: Node) -> Node:
        x, w = operands
        result, groups = self.infer(x.type, w.type), self.groups
        padded = b.pad(x, (0, *self.before, 0), (0, *self.after, 0))
        patches = b.emit(self.windows(x.shape, w.shape), padded)
        rows, taps, inputs = product(result.shape[:-1]), product(w.shape[:-2]), w.shape[-2]
        patches = b.move_axis(b.reshape(patches, (rows, taps, groups, inputs)), 2, 0)
        filters = b.move_axis(b.reshape(w, (taps * inputs, groups, w.shape[-1] // groups)), 1, 0)
        grouped = b.matmul(b.reshape(patches, (groups, rows, taps * inputs)), filters, self.dtype)
        return b.reshape(b.move_axis(grouped, 0, 1), result.shape)


def decomposed(op: Composite, operands: list[TensorType]) -> Graph:
    """The decomposition of `op` as a graph of its own."""
    b = Builder()
    return b.finish(op.decompose(b, *(b.input(x.dtype, x.shape) for x in operands)))
