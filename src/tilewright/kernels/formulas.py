"""Formulas: how to compute any element of a part of a kernel's body, whatever its extents.

Views are worked out to an offset into memory, and the strides in that offset become words of a
closure. A small graph of scalars remains. So `relu(x + bias)` is one formula for all layers.
"""

from __future__ import annotations

from functools import lru_cache

from tilewright.ir import functions as fn
from tilewright.ir import ops
from tilewright.ir.access import narrow_element, through_views
from tilewright.ir.builder import Builder
from tilewright.ir.composites import Composite
from tilewright.ir.dtypes import F32, I32, I64, DType
from tilewright.ir.graph import Node, Op, TensorType
from tilewright.ir.indexing import Index, flatten, split_linear
from tilewright.ir.scaled import Widen
from tilewright.ir.sizes import (
    Shape,
    Size,
    Symbol,
    atoms_in,
    from_terms,
    product,
    substitute,
    symbols_in,
    terms,
)
from tilewright.kernels.launches import CallSite
from tilewright.kernels.routines import Captures, Frame
from tilewright.kernels.scalars.pointwise import has_own_code
from tilewright.records import record
from tilewright.targets.target import WIDEST_SPAN
from tilewright.vector.ir import POINTER

ANY_LENGTH = Symbol("?length")
"""An extent that no code reads."""

_IN_CLOSURE = (1,)
"""The shape of an input that is a word of the closure itself, and not at an address there."""


def axis_symbol(axis: int) -> Symbol:
    return Symbol(f"?i{axis}", stage=1)


@lru_cache(maxsize=1 << 10)
def at_index(offset: Size, index: Index) -> Size:
    """The value at `index` of an offset that a `Tracer` gave."""
    return substitute(offset, {axis_symbol(axis): x for axis, x in enumerate(index)})


@record
class Lookup(ops.View):
    """The element of a vector that the formula needs."""

    offset: Size

    def infer(self, *operands: TensorType) -> TensorType:
        return TensorType(operands[0].dtype, ())

    def source_index(self, index: Index, source: Shape) -> Index:
        return (at_index(self.offset, index),)


@record
class Formula:
    steps: tuple[tuple[Op, tuple[int, ...]], ...]
    """Each op, with the steps that are its operands."""

    def nodes(self, frame: Frame) -> list[Node]:
        """One for each step. `frame.elements` can then compute them at any index."""
        b, nodes = Builder(), list[Node]()
        for op, positions in self.steps:
            node = b.graph.add(op, [nodes[i] for i in positions])
            if isinstance(op, Composite) and not has_own_code(node):
                node = op.decompose(b, *node.operands)
            elif isinstance(op, ops.Input) and op.type.shape == _IN_CLOSURE:
                frame.elements.inputs[node] = frame.b.offset(frame.closure, op.position, I64)
            elif isinstance(op, ops.Input) and op.type.shape:
                frame.elements.inputs[node] = frame.word(op.position, POINTER)
            nodes.append(node)
        return nodes


class Tracer:
    """Makes a formula from the nodes of a kernel's body.

    `coordinates` are the variables of the indices that it is given, with 0 for an axis of one
    element. Lanes run along the last. Strides stay known as multiples of `multiple` if they are.
    """

    def __init__(
        self, site: CallSite, keep: Captures, coordinates: Index, multiple: int = 1
    ) -> None:
        self.site, self.keep, self.multiple = site, keep, multiple
        self._axes = {x: axis_symbol(i) for i, x in enumerate(coordinates) if isinstance(x, Symbol)}
        self._item = coordinates[0] if len(coordinates) > 1 else None
        self._across = axis_symbol(len(coordinates) - 1)
        self._steps: dict[tuple[Op, tuple[int, ...]], int] = {}
        self._traced: dict[tuple[Node, Index], int] = {}

    @property
    def formula(self) -> Formula:
        return Formula(tuple(self._steps))

    def step(self, op: Op, *operands: int) -> int:
        return self._steps.setdefault((op, operands), len(self._steps))

    def trace(self, node: Node, index: Index) -> int:
        """The step that gives an element."""
        node, index = through_views(node, index)
        if (node, index) not in self._traced:
            self._traced[node, index] = self._trace(node, index)
        return self._traced[node, index]

    def _trace(self, node: Node, index: Index) -> int:
        match node.op:
            case ops.Input() | ops.Iota() | ops.Sizes():
                return self.read(node, flatten(index, node.shape))
            case ops.Constant():
                return self.step(node.op)
            case Widen(format):
                words, value, scale = narrow_element(node, index)
                number = self.step(ops.Cast(F32), self.read(words, value, format.left))
                return self.step(ops.Elementwise(fn.MUL), number, self.read(words, scale, F32))
        return self.step(node.op, *(self.operand(node, x, index) for x in node.operands))

    def read(self, node: Node, offset: Size, dtype: DType | None = None) -> int:
        """The step for an element of an input, or of a vector that is generated."""
        source: Op
        match node.op:
            case ops.Iota():
                source = ops.Iota(ANY_LENGTH)
            case ops.Sizes(values):
                source = ops.Sizes(tuple(map(self.keep.unless_fixed, values)), (len(values),))
            case _:
                slot = self.keep.word(self.site.inputs[node])
                source = ops.Input(slot, TensorType(dtype or node.dtype, (ANY_LENGTH,)))
        return self.step(Lookup(self.offset(offset)), self.step(source))

    def operand(self, node: Node, operand: Node, index: Index) -> int:
        """A scale or a shift is a word of the closure, as it is often a layer's own."""
        root = through_views(operand, index)[0].op
        is_affine = isinstance(node.op, ops.Elementwise) and node.op.function in (fn.ADD, fn.MUL)
        if not (is_affine and isinstance(root, ops.Constant) and operand.dtype == F32):
            return self.trace(operand, index)
        slot = self.keep.word(root.value.view(I32).item())
        return self.step(Lookup(0), self.step(ops.Input(slot, TensorType(F32, _IN_CLOSURE))))

    def offset(self, offset: Size) -> Size:
        """The same in the routine's terms: a word for each stride, but for the smallest."""
        strides: dict[Size, Size] = {}
        for variable in reversed(self._axes):  # This cancels remainders, which words would hide.
            if (linear := split_linear(offset, variable)) and not self._varies(linear[1]):
                offset, strides[variable] = linear
        for atoms, factor in terms(offset).items():
            varying = product(x for x in atoms if self._varies(x))
            fixed = from_terms({tuple(x for x in atoms if not self._varies(x)): factor})
            strides[varying] = strides.get(varying, 0) + fixed
        total = self.keep.signed(strides.pop(1, 0))
        if self._item is not None:  # Even with a stride of 0, so that one item is like many.
            total += axis_symbol(0) * self.keep.signed(strides.pop(self._item, 0))
        parts = {self._renamed(varying): stride for varying, stride in strides.items() if stride}
        for part, stride in sorted(parts.items(), key=lambda item: str(item[0])):
            in_lanes = self._across in symbols_in([part])
            is_near = in_lanes and isinstance(stride, int) and abs(stride) <= WIDEST_SPAN
            total += part * (
                stride if stride == 1 or is_near else self.keep.signed(stride, self.multiple)
            )
        return total

    def _varies(self, size: Size) -> bool:
        return not symbols_in([size]).isdisjoint(self._axes)

    def _renamed(self, size: Size) -> Size:
        fixed = [x for x in atoms_in([size], self._varies) if not self._varies(x)]
        return substitute(size, {**self._axes, **{x: self.keep.unless_fixed(x) for x in fixed}})


def formula_of(site: CallSite, keep: Captures, node: Node, coordinates: Index) -> Formula:
    """That of one node, which is its last step."""
    tracer = Tracer(site, keep, coordinates)
    tracer.trace(node, coordinates)
    return tracer.formula
