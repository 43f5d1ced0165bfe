"""Lays out each matmul's constant weights in the panels that its kernel reads."""

from tilewright.ir import ops
from tilewright.ir.builder import Builder
from tilewright.ir.dtypes import BF16, F16, F32, I8, U8, working_type
from tilewright.ir.graph import Graph, Node
from tilewright.ir.layouts import Pack, Unpack
from tilewright.ir.sizes import ints
from tilewright.passes.context import Context
from tilewright.rewrite.driver import RuleSet, apply_rules
from tilewright.rewrite.patterns import op, optional

_WIDENED_ON_LOAD = (F16, BF16, I8, U8)

_MATRIX = op(ops.Constant).where("be a matrix", lambda node, _: node.rank >= 2).named("weights")
_WEIGHTS = optional(
    lambda inner: op(ops.Broadcast, inner).named("shared"),
    optional(
        lambda inner: op(ops.Cast, inner).where("widen to f32", lambda node, _: node.dtype == F32),
        _MATRIX,
    ),
)


def pack_weights(graph: Graph, context: Context) -> None:
    rules = RuleSet()

    @rules.on(ops.MatMul)
    def pack(b: Builder, node: Node) -> Node | None:
        """`a @ weights` → `a @ unpack(pack(weights))`, with narrow weights kept narrow"""
        a, right = node.operands
        found = _WEIGHTS.match(right)
        if not found or found["weights"].shape[-2:] != right.shape[-2:]:
            return None
        weights, shared, dtype = found["weights"], found.get("shared"), working_type(node.dtype)
        axes = (
            shared.op.axes if shared and isinstance(shared.op, ops.Broadcast) else range(right.rank)
        )
        if axes[-2] != right.rank - 2 or weights.dtype not in (dtype, *_WIDENED_ON_LOAD):
            return None
        (columns,) = ints(weights.shape[-1:])
        packed = b.emit(Pack(context.target.panel_width(dtype, columns)), weights)
        return b.emit(node.op, a, b.broadcast(b.emit(Unpack(columns), packed), right.shape, axes))

    apply_rules(graph, rules)
