"""What a kernel is. The pass that forms one says so, by a subclass from `plans.kernels`.

A description names its *anchors*: the nodes of the body that the kernel is built around. The rest
of the body computes their operands, element by element, or follows their results.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import ClassVar, Self

from tilewright.ir.graph import Node, Op
from tilewright.ir.sizes import Size
from tilewright.records import record


@record
class Description:
    """A subclass may add fields, which must be hashable and hold no node."""

    anchors: tuple[Node, ...] = ()
    kind: ClassVar[str] = "other"
    """What reports call such a kernel, unless the pass knows better."""
    around: ClassVar[tuple[type[Op], ...]] = ()
    """The ops that always get such a kernel."""
    has_epilogue: ClassVar[bool] = False
    """Whether it also computes the pointwise ops and views that follow its anchors."""
    narrows: ClassVar[bool] = False
    """Whether that epilogue may end in a `Narrow`."""
    emitter: ClassVar[str]
    """`module:function` within `kernels/`. It is imported when a model needs it."""
    is_arranged: ClassVar[bool] = False
    """Whether that arranges routines at a `CallSite`. Otherwise it writes into a `Task`."""

    @staticmethod
    def flops(anchor: Node, count: Size) -> Size | None:
        """Those of so many elements of an anchor, if reports should not count them as usual."""
        return None

    @property
    def anchor(self) -> Node:
        (node,) = self.anchors
        return node

    def moved(self, copies: Mapping[Node, Node]) -> Self:
        """The same description for a copy of the body."""
        return replace(self, anchors=tuple(copies[node] for node in self.anchors))
