"""Attention is a product, pointwise ops, a softmax along the keys, and a second product.

Everything is read in the frame of the probabilities as the second product takes them, so any
reshapes and transposes between the steps have no effect on the match.
"""

from itertools import permutations

from tilewright.ir import ops
from tilewright.ir.builder import Builder
from tilewright.ir.composites import Attention, Softmax
from tilewright.ir.dtypes import FLOATS
from tilewright.ir.graph import Graph, Node
from tilewright.ir.indexing import coordinate, regroup
from tilewright.ir.quantization import Quantize
from tilewright.ir.quantized_products import multiplies_integers
from tilewright.ir.sizes import Size, product, symbols_in
from tilewright.passes.raising.frames import (
    MOST_DIGITS,
    REACH,
    CoordinateFrame,
    Element,
    arranged,
)
from tilewright.passes.raising.guards import guarded_softmax
from tilewright.passes.raising.probabilities import reweighing
from tilewright.passes.raising.scores import Score
from tilewright.passes.raising.search import NearMissError, raises


def _swapped(b: Builder, x: Node) -> Node:
    return b.move_axis(x, -1, -2)


def _along_keys(frame: CoordinateFrame, weights: Element, axes: tuple[int, ...]) -> bool:
    """Whether the softmax runs over the last axis of the frame, and over nothing else."""
    node, at = weights
    key, keys = frame.coordinates[-1], frame.root.shape[-1]
    sizes = tuple(node.shape[axis] for axis in axes)
    others = [entry for axis, entry in enumerate(at) if axis not in axes]
    if product(sizes) != keys or key in symbols_in(others):
        return False
    return tuple(at[axis] for axis in axes) == regroup((key,), (keys,), sizes)


def _dependents(
    graph: Graph, first: Node, last: Node, rows: "Size | None" = None
) -> set[Node] | None:
    """`first` and the nodes that lead from it to `last`, unless something else needs them.

    With `rows`, an output may take one number from each row, as a log-sum-exp does.
    """
    found, pending = {first}, [first]
    while pending:
        node = pending.pop()
        if (graph.is_output(node) and node.type.count != rows) or len(found) > REACH:
            return None
        users = [x for x in node.users if x is not last and x not in found and x not in graph.fresh]
        found.update(users)
        pending += users
    return found


def _queries_and_keys(b: Builder, score: Score) -> tuple[Node, Node] | None:
    """The operands of the first product, with the batch axes of the frame."""
    node, (*batch, row, column) = score.product
    *axes, query, key = score.frame.coordinates
    *sizes, queries, keys = score.frame.root.shape
    left, right = map(score.absorb_factors, node.operands)
    depth = left.shape[-1]
    inner = coordinate("@depth", depth)
    sides = [
        Element(left, (*batch, row, inner)),
        Element(_swapped(b, right), (*batch, column, inner)),
    ]
    for q_side, k_side in (sides, sides[::-1]):
        q = arranged(b, q_side, (*axes, query, inner), (*sizes, queries, depth))
        k = arranged(b, k_side, (*axes, key, inner), (*sizes, keys, depth))
        if q and k:
            return q, k
    return None


def _attend(
    b: Builder, root: Node, anchor: Node, axes: tuple[int, ...], weights: Node, v: Node
) -> Node | None:
    """`weights @ v` as an attention."""
    frame = CoordinateFrame(weights, keep_casts=True)
    softmax = frame.find(anchor)
    if softmax is None:
        return None
    scores = CoordinateFrame(frame.viewed_like(b, softmax, anchor.operands[0]), keep_casts=True)
    parts = list(scores.parts(scores.top))
    products = [x for x in parts if isinstance(x.node.op, ops.MatMul) and x.node.dtype in FLOATS]
    if not products:
        return None
    if not _along_keys(frame, softmax, axes):
        raise NearMissError("not an attention: the softmax does not run along the keys")
    guarded = guarded_softmax(frame, weights.rank - 1)
    problem = "the scores or the probabilities have another user"
    # A statistic of the scores keeps a product of its own. The probabilities are never made twice.
    rows = product(weights.shape[:-1]) if _dependents(b.graph, anchor, root) else None
    for first in products:
        dependent = _dependents(b.graph, first.node, root, rows)
        if dependent is None or dependent.issuperset(root.operands):
            continue
        is_quantized = any(x.node in dependent and isinstance(x.node.op, Quantize) for x in parts)
        score = Score(b, scores, first, is_quantized)
        operands = _queries_and_keys(b, score)
        if operands is None:
            problem = "the scores are not one product of queries and keys for each batch item"
            continue
        function = score.finish(dependent)
        is_plain = guarded is not None and guarded[0] == softmax
        has_bytes = multiplies_integers(b, first.node) or multiplies_integers(b, root)
        if has_bytes and (is_quantized or not is_plain):
            raise NearMissError("not an attention: its quantised products are faster in int8")
        if guarded and is_plain:
            return b.emit(Attention(function, root.dtype, guarded[1]), *operands, v, *score.extras)
        guard, reweigh, parameters = reweighing(b, frame, softmax, dependent)
        attention = Attention(function, root.dtype, guard, reweigh)
        return b.emit(attention, *operands, v, *score.extras, *parameters)
    raise NearMissError(f"not an attention: {problem}")


def _row_digits(weights: Node, anchor: Node) -> tuple[Size, ...]:
    """The sizes of the softmax's axes that were merged into the rows, the slowest first."""
    frame = CoordinateFrame(weights, keep_casts=True)
    softmax, query = frame.find(anchor), frame.coordinates[-2]
    at = softmax.at if softmax else ()
    merged = [axis for axis, entry in enumerate(at) if query in symbols_in([entry])]
    for order in permutations(merged) if 1 < len(merged) <= MOST_DIGITS else ():
        sizes = tuple(anchor.shape[axis] for axis in order)
        if tuple(at[axis] for axis in order) == regroup((query,), (weights.shape[-2],), sizes):
            return sizes
    return ()


def _attend_by_heads(
    b: Builder, root: Node, anchor: Node, axes: tuple[int, ...], weights: Node, v: Node
) -> Node | None:
    """Also where heads that share their keys are rows, in another order than in the scores."""
    try:
        return _attend(b, root, anchor, axes, weights, v)
    except NearMissError:
        digits = _row_digits(weights, anchor)
        if not digits:
            raise
    *batch, rows, keys = weights.shape
    heads, last = (*batch, *digits[:-1]), len(batch) + len(digits)
    shared = b.broadcast(v, (*heads, *v.shape[-2:]), [*range(len(batch)), last - 1, last])
    new = _attend(b, root, anchor, axes, b.reshape(weights, (*heads, digits[-1], keys)), shared)
    return new and b.reshape(new, (*batch, rows, v.shape[-1]))


@raises(root=ops.MatMul)
def attention(b: Builder, root: Node, anchor: Node, op: Softmax) -> Node | None:
    """`softmax(f(q @ kᵀ)) @ v` → `attention(q, k, v)`, also with the second product transposed"""
    left, right = root.operands
    if new := _attend_by_heads(b, root, anchor, op.axes, left, right):
        return new
    if new := _attend_by_heads(b, root, anchor, op.axes, _swapped(b, right), _swapped(b, left)):
        return _swapped(b, new)
    return None
