"""Builds an attention's `reweigh` function: what happens to the probabilities after the guard.

Every op is copied as it stands, since a quantisation turns the least error into a whole step.
"""

from tilewright.ir import functions as fn
from tilewright.ir.builder import Builder
from tilewright.ir.composites import Zeroing
from tilewright.ir.folding import scalar_of
from tilewright.ir.graph import Graph, Node
from tilewright.ir.sizes import symbols_in
from tilewright.passes.raising.frames import REACH, CoordinateFrame, Element, arranged
from tilewright.passes.raising.guards import guarded_softmax
from tilewright.passes.raising.scores import emit_primitives
from tilewright.passes.raising.search import NearMissError
from tilewright.rewrite.patterns import applies


def _guarded(b: Builder, frame: CoordinateFrame, softmax: Element) -> tuple[Element, Zeroing]:
    """The element that holds the probabilities after their guard, if they have one."""
    for part in frame.parts(frame.top):
        if applies(part.node, fn.SELECT) and part.node.dtype == softmax.node.dtype:
            inner = CoordinateFrame(frame.tensor(b, part), keep_casts=True)
            found = guarded_softmax(inner, frame.root.rank - 1)
            if found and found[0] == softmax:
                return part, found[1]
    return softmax, Zeroing.NONE


def _for_each_head(b: Builder, frame: CoordinateFrame, element: Element) -> Node | None:
    """As `[*batch, 1, 1]`, if it is the same for all queries and keys."""
    if not symbols_in(element.at).isdisjoint(frame.coordinates[-2:]):
        return None
    return arranged(b, element, (*frame.coordinates[:-2], 0, 0), (*frame.root.shape[:-2], 1, 1))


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
        elif frame.operands(element) and reach:
            operands = [copy(x, reach - 1) for x in frame.operands(element)]
            values[element] = emit_primitives(b, node.op, *operands)
        elif node not in dependent and (parameter := _for_each_head(outer, frame, element)):
            parameters.append(parameter)
            values[element] = b.input(node.dtype, ())
        else:
            raise NearMissError("not an attention: the probabilities change by more than scalars")
        return values[element]

    return guard, b.finish(copy(frame.top, REACH)), parameters
