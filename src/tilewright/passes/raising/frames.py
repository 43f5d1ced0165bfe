"""Sees a computation one element at a time, so that views stop mattering.

A frame gives each axis of a root node a coordinate. What the root is computed from is then an
`Element`: a node and a symbolic index into it. Two elements are equal only if they hold the same
value at every position of the root, however they were broadcast, reshaped or transposed.
"""

from collections import deque
from collections.abc import Iterator, Sequence
from itertools import islice, permutations
from typing import NamedTuple, TypeAlias

from tilewright.ir import ops
from tilewright.ir.builder import Builder
from tilewright.ir.dtypes import FLOATS, DType
from tilewright.ir.folding import scalar_of
from tilewright.ir.functions import Combiner
from tilewright.ir.graph import Node
from tilewright.ir.indexing import (
    Index,
    coordinates,
    flatten,
    regroup,
    split_linear,
    without_remainders,
)
from tilewright.ir.quantization import Dequantize, Quantize
from tilewright.ir.sizes import Shape, Size, bounds, product, symbols_in
from tilewright.passes.simplify.arithmetic import holds_exactly

MOST_DIGITS = 4
"""How many axes may be merged into one in any order, and still be told apart."""

REACH = 48
"""The most nodes that one search visits, which keeps raising linear in the size of the graph."""

LAYOUTS = (ops.Broadcast, ops.Reshape, ops.Transpose)
"""The views that keep every element."""

Route: TypeAlias = tuple[ops.View, ...]
"""The views between a frame's root and an element, the root's end first."""


class Element(NamedTuple):
    node: Node
    at: Index


class Reduction(NamedTuple):
    """Combines `operand` along `axes` of the frame, which hold `length` elements."""

    axes: tuple[int, ...]
    length: Size
    operand: Element


def widens(node: Node) -> bool:
    """Whether `node` converts one float to another without loss."""
    if not isinstance(node.op, ops.Cast):
        return False
    source = node.operands[0].dtype
    return source in FLOATS and holds_exactly(node.dtype, source)


def _ends_wide_statistic(cast: Node) -> bool:
    """Whether a narrowing cast only undoes a widening that was made for a reduction's sake."""
    pending, reduces = list(cast.operands), False
    for _ in range(REACH):
        if not pending:
            return reduces
        node = pending.pop()
        if widens(node) and holds_exactly(cast.dtype, node.operands[0].dtype):
            continue
        if isinstance(node.op, (ops.Elementwise, ops.Reduce, *LAYOUTS)):
            reduces |= isinstance(node.op, ops.Reduce)
            pending += node.operands
        elif node.type.count != 1:
            break
    return False


def is_incidental_cast(node: Node) -> bool:
    """Whether a raised op that computes in the wider type may ignore this cast."""
    if not isinstance(node.op, ops.Cast) or not {node.dtype, node.operands[0].dtype} <= FLOATS:
        return False
    return widens(node) or _ends_wide_statistic(node)


class CoordinateFrame:
    """The elements behind `root`. With `keep_casts`, every cast is an element of its own, and a
    quantisation is one more pointwise op.
    """

    def __init__(self, root: Node, keep_casts: bool = False) -> None:
        self.root = root
        self.keep_casts = keep_casts
        self.coordinates = coordinates("@", root.shape)
        self._steps: dict[Element, list[tuple[Element, Route]]] = {}
        self.top, self._top_route = self._resolve(root, self.coordinates)

    def _resolve(self, node: Node, at: Index) -> tuple[Element, Route]:
        route: list[ops.View] = []
        while True:
            if isinstance(node.op, LAYOUTS):
                route.append(node.op)
                at = node.op.source_index(at, node.operands[0].shape)
            elif self.keep_casts or not is_incidental_cast(node):
                return Element(node, at), tuple(route)
            node = node.operands[0]

    def element(self, node: Node, at: Index) -> Element:
        return self._resolve(node, at)[0]

    def _step(self, element: Element) -> list[tuple[Element, Route]]:
        if element not in self._steps:
            node, at = element
            is_scaled = self.keep_casts and isinstance(node.op, Quantize | Dequantize)
            operands = node.operands if is_scaled or isinstance(node.op, ops.Pointwise) else ()
            self._steps[element] = [self._spread(x, at, node.shape) for x in operands]
        return self._steps[element]

    def _spread(self, node: Node, at: Index, shape: Shape) -> tuple[Element, Route]:
        """A scale or a zero point is broadcast without a node that says so."""
        if node.shape == shape:
            return self._resolve(node, at)
        view = ops.Broadcast(shape, tuple(range(node.rank)))
        element, route = self._resolve(node, view.source_index(at, node.shape))
        return element, (view, *route)

    def operands(self, element: Element) -> list[Element]:
        """The operands of a pointwise op. Any other op has none."""
        return [operand for operand, _ in self._step(element)]

    def _walk(self, start: Element, route: Route) -> Iterator[tuple[Element, Route]]:
        pending, seen = deque([(start, route)]), {start}
        while pending:
            element, route = pending.popleft()
            yield element, route
            for operand, views in self._step(element):
                if operand not in seen:
                    seen.add(operand)
                    pending.append((operand, route + views))

    def parts(self, element: Element) -> Iterator[Element]:
        """`element` and what it is computed from pointwise, nearest first, constants aside."""
        found = islice(self._walk(element, ()), REACH)
        return (part for part, _ in found if scalar_of(part.node) is None)

    def find(self, node: Node) -> Element | None:
        """The element of `node` that the root is computed from."""
        return next((part for part in self.parts(self.top) if part.node is node), None)

    def reduction(self, element: Element, combiner: Combiner) -> Reduction | None:
        """Reads a reduction as running along the axes on which its result does not depend."""
        node, at = element
        if not isinstance(node.op, ops.Reduce) or node.op.combiner is not combiner:
            return None
        (x,) = node.operands
        known = {0, *symbols_in(at)}
        axes = tuple(axis for axis, c in enumerate(self.coordinates) if c not in known)
        sizes = tuple(self.root.shape[axis] for axis in axes)
        reduced = tuple(x.shape[axis] for axis in node.op.axes)
        if product(sizes) != product(reduced):
            return None
        inner = iter(regroup(tuple(self.coordinates[axis] for axis in axes), sizes, reduced))
        outer = iter(at)
        index = tuple(next(inner if axis in node.op.axes else outer) for axis in range(x.rank))
        return Reduction(axes, product(sizes), self.element(x, index))

    def tensor(self, b: Builder, element: Element, dtype: DType | None = None) -> Node:
        """A node of the root's shape that holds `element`, which is a part of the root."""
        node = self.viewed_like(b, element, element.node)
        return node if dtype is None else b.cast(node, dtype)

    def viewed_like(self, b: Builder, element: Element, node: Node) -> Node:
        """`node` under the views that bring `element`, of the same shape, to the root."""
        route = next(way for part, way in self._walk(self.top, self._top_route) if part == element)
        for view in reversed(route):
            node = b.emit(view, node)
        return node


def _slowest_first(entry: Size, axes: Sequence[Size], shape: Shape) -> Sequence[int]:
    """The axes that an entry of an index runs through, as digits if that is what they are."""
    used = [axis for axis, c in enumerate(axes) if c in symbols_in([entry])]
    for order in permutations(used) if 1 < len(used) <= MOST_DIGITS else ():
        if flatten(tuple(axes[i] for i in order), tuple(shape[i] for i in order)) == entry:
            return order
    return used


def _unstretched(entry: Size, axes: Sequence[Size]) -> Size:
    """`i` for the index of an axis that is `i`, or 0 if its size turns out to be 1."""
    used = [c for c in axes if c in symbols_in([entry])]
    base, factor = (len(used) == 1 and split_linear(entry, used[0])) or (entry, 0)
    return used[0] if used and base == 0 and bounds(factor)[1] <= 1 else entry


def arranged(b: Builder, element: Element, axes: Sequence[Size], shape: Shape) -> Node | None:
    """A view of `shape`, whose coordinates are `axes`, that holds `element`, if there is one."""
    node, at = element.node, tuple(_unstretched(entry, axes) for entry in element.at)
    stretched = {c: n for c, old, n in zip(at, element.at, node.shape, strict=True) if c != old}
    used = [axis for entry in at for axis in _slowest_first(entry, axes, shape)]
    order = list(dict.fromkeys(used))
    sizes = tuple(stretched.get(axes[axis], shape[axis]) for axis in order)
    offset = flatten(tuple(axes[axis] for axis in order), sizes)
    if product(sizes) != node.type.count or without_remainders(flatten(at, node.shape)) != offset:
        return None
    moved = b.transpose(b.reshape(node, sizes), map(order.index, sorted(order)))
    return b.broadcast(moved, shape, sorted(order))
