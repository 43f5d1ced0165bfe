"""Builds an attention's score function: all that happens between the product and the softmax."""

from tilewright.ir import functions as fn
from tilewright.ir import ops
from tilewright.ir.builder import Builder
from tilewright.ir.composites import Composite
from tilewright.ir.dtypes import working_type
from tilewright.ir.folding import scalar_of
from tilewright.ir.graph import Graph, Node, Op
from tilewright.passes.raising.frames import LAYOUTS, CoordinateFrame, Element, widens
from tilewright.passes.raising.search import NearMissError
from tilewright.rewrite.patterns import applies, apply, behind, capture

_UNIFORM = behind(LAYOUTS, capture("factor").where(lambda x, _: x.type.count == 1))
_SCALED = apply(fn.MUL, capture("x"), _UNIFORM) | apply(fn.DIV, capture("x"), _UNIFORM)


def _is_moderate(value: float) -> bool:
    """Whether a constant and its reciprocal are far from the ends of f32."""
    return 2.0**-60 < abs(value) < 2.0**60


def emit_primitives(b: Builder, op: Op, *operands: Node) -> Node:
    """No later pass decomposes a raised op within a function of scalars."""
    return op.decompose(b, *operands) if isinstance(op, Composite) else b.emit(op, *operands)


class Score:
    """A scalar function of one element of the product, and the extra tensors that it reads.

    One that `is_quantized` keeps its arithmetic as written, as the least error could be a step.
    """

    def __init__(
        self, b: Builder, frame: CoordinateFrame, product: Element, is_quantized: bool
    ) -> None:
        self.outer, self.frame, self.product, self.is_quantized = b, frame, product, is_quantized
        self.scale = 1.0
        self.factors: list[tuple[fn.Function, Node]] = []
        """Scalars known only during the run, by which the product is multiplied or divided."""
        self.extras: list[Node] = []
        self._b = Builder(sources=b.sources)

    def absorb_factors(self, x: Node) -> Node:
        """Takes over the scalar factors of an operand of the product, and returns the rest."""
        if self.is_quantized:
            return x
        if isinstance(x.op, LAYOUTS) or widens(x):
            return self.outer.emit(x.op, self.absorb_factors(x.operands[0]))
        found = _SCALED.match(x) if self.outer.graph.use_count(x) == 1 else None
        if not found or found["x"].type.count == 1:
            return x
        function = fn.MUL if applies(x, fn.MUL) else fn.DIV
        value = scalar_of(found["factor"])
        if value is None:
            self.factors.append((function, found["factor"]))
        elif _is_moderate(value) and _is_moderate(self.scale):
            self.scale *= value if function is fn.MUL else 1 / value
        else:
            return x
        return self.absorb_factors(found["x"])

    def _extra(self, tensor: Node) -> Node:
        self.extras.append(tensor)
        return self._b.input(tensor.dtype, ())

    def _scaled_product(self) -> Node:
        """Without its factors, the product might overflow a narrow float."""
        b, dtype = self._b, self.product.node.dtype
        if self.scale == 1 and not self.factors:
            return b.input(dtype, ())
        value = b.input(working_type(dtype), ())
        for function, factor in self.factors:
            spread = self.outer.broadcast(self.outer.reshape(factor, ()), self.frame.root.shape)
            value = b.apply(function, value, b.cast(self._extra(spread), value.dtype))
        return b.cast(value if self.scale == 1 else b.mul(value, self.scale), dtype)

    def finish(self, dependent: set[Node]) -> Graph:
        """The function whose result is the frame's root. `dependent` nodes need the product."""
        values = {self.product: self._scaled_product()}

        def copy(element: Element) -> Node:
            if element not in values:
                node = element.node
                if node in dependent:
                    if not self.frame.operands(element):
                        raise NearMissError("not an attention: a score depends on other scores")
                    values[element] = self._emit(node.op, *map(copy, self.frame.operands(element)))
                elif (value := scalar_of(node)) is not None:
                    values[element] = self._b.constant(value, node.dtype)
                else:
                    values[element] = self._extra(self.frame.tensor(self.outer, element))
            return values[element]

        return self._b.finish(copy(self.frame.top))

    def _emit(self, op: Op, *operands: Node) -> Node:
        """A division by a constant becomes a multiplication, unless that would round coarsely."""
        divisor = scalar_of(operands[-1]) if op == ops.Elementwise(fn.DIV) else None
        if isinstance(divisor, float) and _is_moderate(divisor) and not self.is_quantized:
            dtype = operands[0].dtype
            reciprocal = self._b.constant(1 / divisor, dtype)
            if dtype == working_type(dtype) or scalar_of(reciprocal) == 1 / divisor:
                return self._b.mul(operands[0], reciprocal)
        return emit_primitives(self._b, op, *operands)
