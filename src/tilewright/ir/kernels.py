"""What a kernel is. The pass that forms one says so, and `kernels/` dispatches on the type.

A description names its *anchors*: the nodes of the body that the kernel is built around. The rest
of the body computes their operands, element by element, or follows their results.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import ClassVar, Self

from tilewright.ir.graph import Node
from tilewright.records import record


@record
class Description:
    """A subclass may add fields, which must be hashable and hold no node."""

    anchors: tuple[Node, ...] = ()
    kind: ClassVar[str] = "other"
    """What reports call such a kernel, unless the pass knows better."""

    @property
    def anchor(self) -> Node:
        (node,) = self.anchors
        return node

    def moved(self, copies: Mapping[Node, Node]) -> Self:
        """The same description for a copy of the body."""
        return replace(self, anchors=tuple(copies[node] for node in self.anchors))


class MatMulKernel(Description):
    """One or more products of the same A, and their epilogues. A may be an image's patches."""

    kind = "matmul"


class NarrowKernel(Description):
    """Turns the A of scaled products into blocks."""

    kind = "narrow"


class AttentionKernel(Description):
    kind = "attention"


class DepthwiseKernel(Description):
    """A `Conv` in which each output channel reads one input channel, or a few."""

    kind = "conv"


class SeparableKernel(Description):
    """A depthwise `Conv`, and a product whose A is its result, which is never stored."""

    kind = "conv"


class WinogradKernel(Description):
    kind = "conv"


class PoolKernel(Description):
    """A `Reduce` of the windows over an image."""

    kind = "reduce"


class BoxKernel(Description):
    kind = "reduce"


class LoopKernel(Description):
    """A loop nest over the shape that its outputs share. It has no anchor."""

    kind = "elementwise"


class TransposeKernel(Description):
    """Its anchor is its only output."""

    kind = "transpose"


class ScanKernel(Description):
    pass


class SortKernel(Description):
    pass


class TruePositionsKernel(Description):
    pass


class ScatterKernel(Description):
    pass


class ForestKernel(Description):
    kind = "forest"


class SuppressionKernel(Description):
    kind = "suppress"
