"""Which axis of each piece of state counts the items of the batch.

Axes that run together form a class: those of one symbolic size, and those of a fixed size that
meet in some value. The batch is the class that comes earliest among the axes of the largest
input, and that no product sums over.
"""

from collections.abc import Hashable, Iterator
from typing import NamedTuple, TypeAlias

from tilewright.ir import ops
from tilewright.ir.caches import WriteRows
from tilewright.ir.composites import Attention, Conv
from tilewright.ir.graph import Node
from tilewright.ir.sizes import Size, Symbol, product
from tilewright.passes.state.flow import Flow, Pair, branch_outputs
from tilewright.passes.state.sizes import FirstSizes

Label: TypeAlias = Hashable
"""An axis of an input: its size if that is symbolic, or else the input and the axis."""


class Place(NamedTuple):
    """Where an axis lies in a value. After a reshape it may be only a factor of an axis."""

    axis: int
    size: int
    stride: Size = 1


class Batch:
    def __init__(self, flow: Flow, sizes: FirstSizes) -> None:
        self._flow, self._sizes = flow, sizes
        self._parents: dict[Label, Label] = {}
        self._summed: set[Label] = set()
        for node in flow.nodes:
            if isinstance(node.op, ops.MatMul):
                self._summed.add(sizes.first(node.operands[0].shape[-1]))
        for left, right in sizes.ties:
            if isinstance(left, Symbol) and isinstance(right, Symbol):
                self._unite(sizes.first(left), sizes.first(right))
        self._axes, self._is_one = self._choose(), False
        # The batch is rarely fixed, and following fixed axes takes a walk over the graph.
        if len(self._axes) < len(flow.pairs) or self._best > (0, 0):
            self._trace()
            self._axes = self._choose()
        if not self._axes and all(x.shape[:1] in ((), (1,)) for x in flow.fed.values()):
            self._is_one = True

    def axis_of(self, pair: Pair) -> int | None:
        if self._is_one:
            return next((i for i, n in enumerate(self._sizes.start(pair)) if n == 1), None)
        return self._axes.get(pair)

    def is_shared(self, pair: Pair) -> bool:
        """Whether it has no axis of items, and needs none."""
        if self.axis_of(pair) is not None or self._is_one:
            return self.axis_of(pair) is None
        batched = [x.past for x in self._axes] + [x for x in self._flow.fed.values() if x.rank]
        counts = {self._sizes.start(x)[axis] for x, axis in self._axes.items()} - {1}
        may_have_items = not counts.isdisjoint(self._sizes.start(pair))
        return not may_have_items and not self._flow.reads(pair.present, batched)

    def _choose(self) -> dict[Pair, int]:
        summed = set(map(self._find, self._summed))
        ranks: dict[Label, tuple[tuple[int, int], bool]] = {}
        for x in self._flow.fed.values():
            for axis in range(x.rank):
                label, rank = self._label(x, axis), ((axis, -x.rank), 0 < axis == x.rank - 1)
                if label not in summed:
                    ranks[label] = min(rank, ranks.get(label, rank))
        found: list[tuple[tuple[int, int], Pair, int]] = []
        for pair in self._flow.pairs:
            for axis in range(pair.past.rank):
                if (label := self._label(pair.past, axis)) in ranks:
                    order, is_last = ranks[label]
                    if not (is_last and axis == pair.past.rank - 1):  # Those are features.
                        found.append((order, pair, axis))
        self._best = min((order for order, _, _ in found), default=(0, 0))
        chosen = [(pair, axis) for order, pair, axis in found if order == self._best]
        return {pair: axis for pair, axis in chosen if sum(x is pair for x, _ in chosen) == 1}

    def _label(self, x: Node, axis: int) -> Label:
        size = self._sizes.first(x.shape[axis])
        return self._find((x, axis) if isinstance(size, int) else size)

    def _find(self, label: Label) -> Label:
        while label in self._parents:
            label = self._parents[label]
        return label

    def _unite(self, one: Label, other: Label) -> None:
        is_number = isinstance(one, int) or isinstance(other, int)
        if not is_number and (one := self._find(one)) != (other := self._find(other)):
            self._parents[other] = one

    def _trace(self) -> None:
        """Follows each axis of a fixed size from the inputs to the outputs of the state."""
        flow = self._flow
        marks: dict[Node, dict[Place, Label]] = {x: {} for x in flow.nodes}

        def mark(node: Node, place: Place, label: Label) -> None:
            self._unite(marks[node].setdefault(place, label), label)

        for x in (*flow.fed.values(), *(pair.past for pair in flow.pairs)):
            for axis, size in enumerate(map(self._sizes.first, x.shape)):
                if isinstance(size, int) and size > 1:
                    mark(x, Place(axis, size), (x, axis))
        for node in flow.nodes:
            for operand, shift in _copied_from(flow, node):
                for place, label in marks[operand].items():
                    mark(node, place._replace(axis=place.axis + shift), label)
            for slot, operand in enumerate(node.operands):
                for place, label in marks[operand].items():
                    if _is_summed(node, slot, place.axis):
                        self._summed.add(label)
                    elif moved := _moved(node, slot, place):
                        mark(node, moved, label)
        for pair in flow.pairs:
            for place, label in marks[pair.present].items():
                self._unite(marks[pair.past].get(place, label), label)


def _copied_from(flow: Flow, node: Node) -> Iterator[tuple[Node, int]]:
    """The values that cross the edge of a region as `node`, and how many axes they gain."""
    if node in flow.outer:
        yield flow.outer[node], 0
    yield from ((x, 0) for x in branch_outputs(node))
    if isinstance(node.op, ops.Result) and isinstance(loop := node.operands[0].op, ops.Loop):
        inner = loop.body.outputs[node.op.position]
        yield inner, node.rank - inner.rank
        if node.op.position < loop.carried:
            yield node.operands[0].operands[node.op.position], 0


def _is_summed(node: Node, slot: int, axis: int) -> bool:
    from_end = node.operands[slot].rank - 1 - axis
    return from_end == slot and isinstance(node.op, ops.MatMul if slot else ops.MatMul | Conv)


def _moved(node: Node, slot: int, place: Place) -> Place | None:
    """Where an axis of an operand lies in the result, if it stays whole."""
    operand, axis = node.operands[slot], place.axis
    match node.op:
        case ops.Reshape():
            return _reshaped(place, operand, node)
        case ops.Transpose(permutation):
            axis = permutation.index(axis)
        case ops.Broadcast(axes=axes):
            axis = axes[axis]
        case ops.Reduce(axes=axes) if axis not in axes:
            axis -= sum(other < axis for other in axes)
        case ops.Windows(first, counts) if not first <= axis < first + len(counts):
            axis += len(counts) * (axis > first)
        case ops.Gather() if slot == 0:
            index = node.operands[1 + axis]
            whole = index.operands[0] if isinstance(index.op, ops.Broadcast) else index
            if not isinstance(whole.op, ops.Iota):
                return None
            axis = index.op.axes[0] if isinstance(index.op, ops.Broadcast) else 0
        case ops.Pointwise() | ops.Concat() | ops.Pad() | ops.Slice() | ops.Gather() | ops.MatMul():
            pass
        case Attention() | WriteRows() if axis < node.rank - 2:
            pass
        case _ if operand.rank != node.rank or axis == node.rank - 1 or slot:
            return None
    is_whole = axis < node.rank and node.shape[axis] == operand.shape[place.axis]
    return place._replace(axis=axis) if is_whole else None


def _reshaped(place: Place, before: Node, after: Node) -> Place | None:
    offset = place.stride * product(before.shape[place.axis + 1 :])
    for axis, size in enumerate(after.shape):
        inner = product(after.shape[axis + 1 :])
        stride = offset // inner if inner != 0 else 0
        if stride != 0 and stride * inner == offset and size % (stride * place.size) == 0:
            return Place(axis, place.size, stride)
    return None
