"""Keeps what an f16 model computes in f32 from one node to the next, as ONNX Runtime does on a CPU.

Operators still see f16. But each such result is a cast of an f32 node, and the next op takes that
node in its place. So the cast remains only where f16 is stored: in an output, or in a KV cache.
"""

from dataclasses import dataclass, field, replace
from typing import Any

from tilewright.ir import ops
from tilewright.ir.builder import Builder
from tilewright.ir.composites import Attention, Conv, Rotary, Unary
from tilewright.ir.dtypes import F16, F32
from tilewright.ir.graph import Graph, Node, Op
from tilewright.ir.scaled import BlockMatMul

_PRODUCTS = {ops.MatMul: 2, Conv: 2, Attention: 3, BlockMatMul: 1}
"""So many of their first operands may have any float type, so stored ones are read in place."""

_MOVEMENTS = (ops.View, ops.Concat, ops.Pad, ops.Gather, ops.Scatter)


@dataclass
class Halves:
    """What one reading knows of its nodes."""

    unrounded: dict[Node, Node] = field(default_factory=dict)
    """The f32 node behind each f16 one that has not been rounded."""
    rounded: set[Node] = field(default_factory=set)
    """The casts that the model asks for."""
    weights: set[Node] = field(default_factory=set)
    """Those that depend on constants alone, and were too large to fold. They stay narrow."""

    def is_weight(self, x: Node) -> bool:
        return isinstance(x.op, ops.Constant) or x in self.weights


class WideBuilder(Builder):
    """Builds one ONNX node, whose operator is `op_type`."""

    def __init__(self, graph: Graph, name: str, op_type: str, halves: Halves) -> None:
        super().__init__(graph, (name,))
        self._op_type, self._halves = op_type, halves

    def emit(self, op: Op, *operands: Node) -> Node:
        halves = self._halves
        if all(map(halves.is_weight, operands)):
            result = super().emit(op, *operands)
            if operands:
                halves.weights.add(result)
            return result
        narrow = [x for x in operands if x.dtype == F16]
        if isinstance(op, ops.Cast) and op.dtype == F16:
            return self._cast_to_half(*operands)
        if not narrow and getattr(op, "dtype", F32) != F16:
            return super().emit(op, *operands)
        if count := _PRODUCTS.get(type(op)):
            operands = (*(halves.unrounded.get(x, x) for x in operands[:count]), *operands[count:])
            if getattr(op, "dtype", F32) != F16:
                return super().emit(op, *operands)
            product: Any = op
            return self._deferred(super().emit(replace(product, dtype=F32), *operands))
        if not self._takes_wide(op, narrow):
            return super().emit(op, *operands)
        dtype, wide = op.infer(*(x.type for x in operands)).dtype, [*map(self._wide, operands)]
        result = wide[0] if op == ops.Cast(F32) else super().emit(op, *wide)
        return self._deferred(result) if dtype == F16 else result

    def _takes_wide(self, op: Op, narrow: list[Node]) -> bool:
        if not isinstance(op, _MOVEMENTS):
            return op.arithmetic or isinstance(op, Unary | Rotary)
        halves = self._halves
        stored = [x for x in narrow if x not in halves.unrounded]
        if len(stored) == len(narrow):
            return False
        # What joins a cache is stored in f16. Only a cache grows, or is hidden in an operator.
        if self._op_type == "Concat" and isinstance(op, ops.Concat):
            return all(isinstance(x.shape[op.axis], int) for x in stored)
        return all(map(halves.is_weight, stored))

    def _cast_to_half(self, x: Node) -> Node:
        if self._op_type not in ("Cast", "CastLike"):
            return self._deferred(self.cast(x, F32))
        result = super().emit(ops.Cast(F16), x)
        self._halves.unrounded.pop(result, None)
        self._halves.rounded.add(result)
        return result

    def _wide(self, x: Node) -> Node:
        if x.dtype != F16:
            return x
        return self._halves.unrounded.get(x) or super().emit(ops.Cast(F32), x)

    def _deferred(self, wide: Node) -> Node:
        if (result := super().emit(ops.Cast(F16), wide)) not in self._halves.rounded:
            self._halves.unrounded[result] = wide
        return result
