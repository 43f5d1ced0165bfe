"""Builds an attention's `reweigh` function: what happens to the probabilities after the guard.

Every op is copied as it stands, since a quantisation turns the least error into a whole step.
"""

from functools import cache
from itertools import islice

from tilewright.ir import functions as fn
from tilewright.ir import ops
from tilewright.ir.builder import Builder
from tilewright.ir.composites import Zeroing
from tilewright.ir.folding import scalar_of
from tilewright.ir.graph import Graph, Node
from tilewright.ir.quantization import Dequantize, Quantize
from tilewright.passes.raising.frames import REACH, CoordinateFrame, Element
from tilewright.passes.raising.guards import guarded_softmax
from tilewright.passes.raising.scores import emit_primitives
from tilewright.passes.raising.search import ONE_TO_ONE, NearMissError, downstream
from tilewright.rewrite.patterns import applies


def with_quantization_spelled_out(b: Builder, weights: Node, softmax: Node) -> Node:
    """`weights`, with each quantisation after `softmax` as ops that a frame can read."""
    following = set(islice(downstream(softmax), REACH))

    @cache
    def spelled(node: Node) -> Node:
        if node not in following or not isinstance(node.op, ONE_TO_ONE):
            return node
        operands = map(spelled, node.operands)
        if isinstance(node.op, Quantize | Dequantize):
            return node.op.decompose(b, *operands)
        return b.emit(node.op, *operands)

    return spelled(weights)


def _guarded(b: Builder, frame: CoordinateFrame, softmax: Element) -> tuple[Element, Zeroing]:
    """The element that holds the probabilities after their guard, if they have one."""
    for part in frame.parts(frame.top):
        if applies(part.node, fn.SELECT) and part.node.dtype == softmax.node.dtype:
            inner = CoordinateFrame(frame.tensor(b, part), keep_casts=True)
            found = guarded_softmax(inner, frame.root.rank - 1)
            if found and found[0] == softmax:
                return part, found[1]
    return softmax, Zeroing.NONE


def reweighing(
    outer: Builder, frame: CoordinateFrame, softmax: Element, dependent: set[Node]
) -> tuple[Zeroing, Graph, list[Node]]:
    """The guard, the function whose result is the frame's root, and its other operands.

    `dependent` nodes need the scores.
    """
    b, parameters = Builder(sources=outer.sources), []
    probability, guard = _guarded(outer, frame, softmax)
    values = {probability: b.input(softmax.node.dtype, ())}

    def copy(element: Element, reach: int) -> Node:
        node = element.node
        if element in values:
            return values[element]
        if (value := scalar_of(node)) is not None:
            values[element] = b.constant(value, node.dtype)
        elif isinstance(node.op, ops.Pointwise) and reach:
            operands = [copy(x, reach - 1) for x in frame.operands(element)]
            values[element] = emit_primitives(b, node.op, *operands)
        elif node.type.count == 1 and node not in dependent and reach:
            shape = (*frame.root.shape[:-2], 1, 1)
            parameters.append(outer.broadcast(outer.reshape(node, ()), shape))
            values[element] = b.input(node.dtype, ())
        else:
            raise NearMissError("not an attention: the probabilities change by more than scalars")
        return values[element]

    return guard, b.finish(copy(frame.top, REACH)), parameters
