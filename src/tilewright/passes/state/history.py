"""What a call does to one piece of state: leaves it, adds to it, or changes it."""

from tilewright.ir import functions as fn
from tilewright.ir import ops
from tilewright.ir.access import part_indices, through_views
from tilewright.ir.builder import Builder
from tilewright.ir.caches import ROW_AXIS, WriteRows
from tilewright.ir.graph import Node
from tilewright.ir.indexing import Index, coordinate, coordinates
from tilewright.ir.sizes import Size, Symbol, is_static, known_le, substitute
from tilewright.passes.simplify.arithmetic import holds_exactly
from tilewright.passes.state.flow import Flow, Pair, branch_outputs
from tilewright.runtime.state import CallSize


class History:
    def __init__(self, flow: Flow, pair: Pair, start: tuple[CallSize, ...]) -> None:
        self._flow, self._pair, self._start = flow, pair, start
        self._placeholders = set(filter(self._is_placeholder, pair.forms))
        self._produced = [x for x in pair.forms if x not in self._placeholders]

    @property
    def is_steady(self) -> bool:
        is_passed_on = all(x is self._pair.past for x in self._produced)
        return is_passed_on or (bool(self._placeholders) and all(map(self._is_new, self._produced)))

    def keeping(self, b: Builder) -> Node | None:
        """A boolean that says whether a call took the branch of a placeholder, if there is one."""
        if not self._placeholders:
            return None
        present = self._pair.present
        then, otherwise = (
            not self._placeholders.isdisjoint(self._flow.forms(x)) for x in branch_outputs(present)
        )
        condition = present.operands[0].operands[0]
        if then and otherwise:
            return b.constant(True)
        return condition if then else b.apply(fn.NOT, condition)

    def appends(self, axis: int) -> bool:
        """Whether each call keeps every element in its place, unless it starts afresh."""
        index = coordinates("held", self._pair.past.shape)
        forms = (x for x in self._produced if not self._is_new(x))
        return all(self._holds(x, index, index, axis) for x in forms)

    def _is_new(self, form: Node) -> bool:
        return not self._flow.reads(form, (pair.past for pair in self._flow.pairs))

    def _is_placeholder(self, form: Node) -> bool:
        """A branch of a merged decoder gives an empty constant for the cache that it only reads.

        A branch that empties a buffer gives an empty value too. That one has the shape of the
        state, and another branch adds to what is there.
        """
        pair = self._pair
        if form.type.count != 0 or not pair.filled:
            return False
        lacks_items = any(n == 0 != first for n, first in zip(form.shape, self._start, strict=True))
        is_remade = not any(self._flow.reads(x, [pair.past]) for x in pair.filled)
        return lacks_items or not pair.fits(form) or (is_remade and is_static(form.shape))

    def _holds(self, node: Node, index: Index, wanted: Index, axis: int) -> bool:
        """Whether the element of `node` at `index` is that of the past at `wanted`."""
        node, index = through_views(node, index)
        if (outer := self._flow.resolved(node)) is not node:
            return self._holds(outer, index, wanted, axis)
        match node.op:
            case ops.Cast(dtype) if holds_exactly(dtype, self._pair.past.dtype):
                return self._holds(node.operands[0], index, wanted, axis)
            case WriteRows() if index[ROW_AXIS] == wanted[axis]:
                return self._holds(node.operands[0], index, wanted, axis)
            case ops.Concat(joined) if index[joined] == wanted[axis]:
                first = node.operands[0]
                is_whole = known_le(self._pair.past.shape[axis], first.shape[joined])
                return is_whole and self._holds(first, index, wanted, axis)
            case ops.Concat(joined):
                return self._holds_in_parts(node, joined, index, wanted, axis)
        return node is self._pair.past and index == wanted

    def _holds_in_parts(
        self, concat: Node, joined: int, index: Index, wanted: Index, axis: int
    ) -> bool:
        """For state that stacks several caches, such as keys and values."""
        position = index[joined]
        if not isinstance(position, Symbol) or position.limit != concat.shape[joined]:
            return False
        for part, within in zip(concat.operands, part_indices(concat, index), strict=True):
            start = position - within[joined]
            moved: dict[Size, Size] = {
                position: start + coordinate(f"{position} part", part.shape[joined])
            }
            there, sought = (tuple(substitute(i, moved) for i in x) for x in (within, wanted))
            if not self._holds(part, there, sought, axis):
                return False
        return True
