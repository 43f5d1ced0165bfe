"""Which elements of its operands an element of a node needs.

Fusion decides by these indices, and kernels lay out their loops by them.
"""

from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate

from tilewright.ir import ops
from tilewright.ir.composites import Normalizer, Rotary
from tilewright.ir.graph import Graph, Node
from tilewright.ir.indexing import Index, coordinate, flatten, regroup
from tilewright.ir.scaled import Narrow, Widen
from tilewright.ir.sizes import Size, Symbol, symbols_in

_SWEPT = "swept"


def _swept(operand: Node, partners: Iterable[int | None], index: Index) -> Index:
    """It is `index` along the axes that have partners, and runs over all of the others."""
    return tuple(
        coordinate(f"{_SWEPT}{axis}", operand.shape[axis]) if partner is None else index[partner]
        for axis, partner in enumerate(partners)
    )


def is_swept(index: Index) -> bool:
    """Whether the element is needed within a reduction's loop."""
    return any(symbol.name.startswith(_SWEPT) for symbol in symbols_in(index))


def variables(index: Index) -> frozenset[Symbol]:
    return frozenset(symbol for symbol in symbols_in(index) if symbol.limit is not None)


def kept_part(index: Index, axes: Sequence[int]) -> Index:
    return tuple(position for axis, position in enumerate(index) if axis not in axes)


def part_indices(node: Node, index: Index) -> list[Index]:
    """For a concat, `index` relative to each operand. Only one of them is within its operand."""
    assert isinstance(node.op, ops.Concat)
    axis = node.op.axis
    starts = accumulate((x.shape[axis] for x in node.operands[:-1]), initial=0)
    return [(*index[:axis], index[axis] - start, *index[axis + 1 :]) for start in starts]


def operand_indices(node: Node, index: Index) -> list[tuple[Node, Index | None]]:
    """None stands for elements that no index expression describes."""
    operands = node.operands
    match node.op:
        case ops.Pointwise() | Narrow():  # The second counts its elements as its operand does.
            return [(x, index) for x in operands]
        case ops.View():
            return [(operands[0], node.op.source_index(index, operands[0].shape))]
        case ops.Reduce() | Normalizer() if axes := node.axis_map():
            # Along a mixed axis it needs its own element, and also all of the others.
            own = axes.operands[0]
            apart = tuple(None if axis in axes.mixed else axis for axis in own)
            indices = [_swept(operands[0], x, index) for x in dict.fromkeys([own, apart])]
            return [*((operands[0], x) for x in indices), *((x, ()) for x in operands[1:])]
        case Rotary(axis, interleaved):
            at, size = index[axis], node.shape[axis]
            other = at + 1 - 2 * (at % 2) if interleaved else (at + size // 2) % size
            partner = (*index[:axis], other, *index[axis + 1 :])
            return [*((x, index) for x in operands), (operands[0], partner)]
        case ops.Concat():
            return list(zip(operands, part_indices(node, index), strict=True))
        case ops.Pad(before):
            inner = tuple(position - start for position, start in zip(index, before, strict=True))
            return [(operands[0], inner), (operands[1], ())]
        case ops.Gather():
            return [(operands[0], None), *((x, index) for x in operands[1:])]
    return [(x, None) for x in operands]


def accesses(graph: Graph, index: Index) -> list[tuple[Node, Index]]:
    """Every element that the outputs at `index` need, producers first."""
    needed: dict[Node, dict[Index, None]] = {output: {index: None} for output in graph.outputs}
    nodes = graph.nodes()
    for node in reversed(nodes):
        for own in needed.get(node, ()):
            for operand, inner in operand_indices(node, own):
                if inner is not None:
                    needed.setdefault(operand, {})[inner] = None
    return [(node, own) for node in nodes for own in needed.get(node, ())]


def through_views(node: Node, index: Index) -> tuple[Node, Index]:
    while isinstance(node.op, ops.View):
        index = node.op.source_index(index, node.operands[0].shape)
        node = node.operands[0]
    return node, index


def narrow_element(node: Node, index: Index) -> tuple[Node, Size, Size]:
    """For a `Widen`: the stored words, and where an element's value and its scale lie in them."""
    assert isinstance(node.op, Widen)
    words, first = through_views(node.operands[0], (*index[:-1], 0))
    return words, *node.op.format.left_places(flatten(first, words.shape), index[-1])


def only_reshapes(node: Node) -> bool:
    """Whether `node` is a view of the same elements in the same order."""
    if isinstance(node.op, ops.Broadcast):
        return [n for n in node.shape if n != 1] == [n for n in node.operands[0].shape if n != 1]
    return isinstance(node.op, ops.Reshape)


def before_reshapes(node: Node) -> Node:
    """The value that `node` is a reshape of, or else `node` itself."""
    while only_reshapes(node):
        node = node.operands[0]
    return node


def follow(node: Node, places: Mapping[Node, Index]) -> Index | None:
    """Where the elements at `places` in its operands end up in `node`, if in one place."""
    indices = [places[x] for x in node.operands if x in places]
    if isinstance(node.op, ops.Transpose):
        return tuple(indices[0][axis] for axis in node.op.permutation)
    if only_reshapes(node):
        return regroup(indices[0], node.operands[0].shape, node.shape)
    return indices[0] if isinstance(node.op, ops.Pointwise) and len(set(indices)) == 1 else None
