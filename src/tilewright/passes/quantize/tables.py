"""Turns a costly function from bytes to bytes, such as a quantised sigmoid, into a table."""

import numpy as np

from tilewright.ir import ops
from tilewright.ir.builder import Builder
from tilewright.ir.composites import Composite
from tilewright.ir.dtypes import I8, I64, U8
from tilewright.ir.folding import constant_of, scalar_of
from tilewright.ir.graph import Node
from tilewright.ir.quantization import Dequantize, Quantize
from tilewright.rewrite.driver import RuleSet

WIDEST_VECTOR = 32
"""In bytes. A lookup is made lane by lane, so wider vectors compute faster than that."""

MOST_OPS = 32

rules = RuleSet()


def _is_lookup(x: Node) -> bool:
    return isinstance(x.op, ops.Gather) and isinstance(x.operands[0].op, ops.Constant)


def _is_costly(x: Node) -> bool:
    if isinstance(x.op, ops.Elementwise):
        return x.op.function.costly
    return _is_lookup(x) or (isinstance(x.op, Composite) and isinstance(x.op, ops.Pointwise))


def _function_of_bytes(result: Node) -> tuple[Node, set[Node]] | None:
    """The one tensor of bytes from which each element follows, and the nodes on the way."""
    sources: set[Node] = set()
    between: set[Node] = set()
    pending = [result]
    while pending and len(between) < MOST_OPS:
        x = pending.pop()
        if x in between or scalar_of(x) is not None:
            continue
        if _is_lookup(x) and len(x.operands) == 2:
            pending.append(x.operands[1])
        elif x.dtype in (I8, U8) and x is not result:
            sources.add(x)
            continue
        elif isinstance(x.op, ops.Pointwise | Quantize | Dequantize):
            pending += x.operands
        else:
            return None
        between.add(x)
    is_whole = not pending and [x.shape for x in sources] == [result.shape]
    return (sources.pop(), between) if is_whole else None


@rules.add
def tabulate(b: Builder, node: Node, op: Quantize) -> Node | None:
    """`quantize(sigmoid(dequantize(x)))` → `table[x]`"""
    source, between = _function_of_bytes(node) or (node, set())
    if node.dtype not in (I8, U8) or not any(map(_is_costly, between)):
        return None
    # In this order a negative byte, as an index, counts from the end to its own entry.
    tables = {source: b.constant(np.arange(256).astype(source.dtype))}

    def table(x: Node) -> Node:
        if x in tables:
            return tables[x]
        if (value := scalar_of(x)) is not None:
            return b.full([256], value, x.dtype)
        if _is_lookup(x):
            return b.gather(x.operands[0], [table(x.operands[1])])
        operands = map(table, x.operands)
        own = (
            x.op.decompose(b, *operands) if isinstance(x.op, Composite) else b.emit(x.op, *operands)
        )
        return tables.setdefault(x, own)

    entries = table(node)
    return None if constant_of(entries) is None else b.gather(entries, [b.cast(source, I64)])
