"""Rewrites a region to work on packed rows."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial, reduce

from tilewright.ir import functions as fn
from tilewright.ir import ops
from tilewright.ir.builder import Builder
from tilewright.ir.composites import Attention
from tilewright.ir.functions import Combiner
from tilewright.ir.graph import Node, merge_sources
from tilewright.ir.ragged import Rows, Side, Tokens, in_items, shape_in_items, viewed
from tilewright.passes.padding.masks import Threshold, sight
from tilewright.passes.padding.region import Region
from tilewright.passes.padding.tokens import in_operands, is_spread


def pack_region(region: Region, thresholds: Mapping[Node, Threshold]) -> None:
    graph = region.masks.graph
    b = Builder(graph, merge_sources(x.sources for node in thresholds for x in node.operands[3:]))
    seen, kept = _kept_tokens(b, region, thresholds)
    packer = _Packer(region, Rows.of(b, kept))
    for node in region.masks.nodes:
        if node in region.packed or node in thresholds:
            packer.add(node)
    outputs = graph.outputs
    graph.outputs = [packer.padded(x, seen) if x in region.packed else x for x in outputs]
    for node in reversed(packer.values):
        if node in graph:
            graph.replace(node, packer.padded(node, kept))
    graph.sweep()


def _kept_tokens(
    b: Builder, region: Region, thresholds: Mapping[Node, Threshold]
) -> tuple[Node, Node]:
    """Those that some attention sees, and those that are computed."""

    def either(parts: Iterable[Node]) -> Node:
        return reduce(partial(b.apply, fn.OR), dict.fromkeys(parts))

    def anywhere(x: Node) -> Node:
        return b.reduce(Combiner.MAXIMUM, x, [1], keep=True)

    sights = {node: sight(b, node, region.batch.items, x) for node, x in thresholds.items()}
    seen = b.broadcast(either(keys for keys, _ in sights.values()), region.batch)
    needed = either([seen, *(build(b) for build in region.readings)])
    blind = [
        b.apply(fn.AND, queries, needed) if node in region.packed else queries
        for node, (_, queries) in sights.items()
    ]
    # An item with no token at all is kept too, so that there is always a row to unpack from.
    whole = either([*map(anywhere, blind), b.apply(fn.NOT, anywhere(needed))])
    return seen, either([needed, whole])


class _Packer:
    def __init__(self, region: Region, rows: Rows) -> None:
        self._region, self._rows = region, rows
        self.values: dict[Node, Node] = {}
        """What stands for each node. It is packed, but for an attention with all of its queries."""

    def _builder(self, node: Node) -> Builder:
        return Builder(self._region.masks.graph, node.sources)

    def add(self, node: Node) -> None:
        emit = self._attention if isinstance(node.op, Attention) else self._tokenwise
        self.values[node] = emit(self._builder(node), node)

    def padded(self, node: Node, shown: Node) -> Node:
        value, tokens = self.values[node], self._region.packed.get(node)
        if tokens is None:
            return value
        return self._rows.unpack(self._builder(node), value, tokens, node.shape, shown)

    def _packed(self, x: Node, tokens: Tokens) -> Node:
        """What enters the region is gathered before it is broadcast."""
        if x in self._region.packed and self._region.packed[x] == tokens:
            return self.values[x]
        b, rows, axes = self._builder(x), self._rows, {digit.axis for digit in tokens.digits}
        if not isinstance(x.op, ops.Broadcast):
            return rows.pack(b, x, tokens)
        shape = tokens.packed(x.shape, rows.total)
        if all(is_spread(x, axis) for axis in axes):
            return b.emit(replace(x.op, shape=shape), *x.operands)
        least = (1 if is_spread(x, i) and i not in axes else n for i, n in enumerate(x.shape))
        narrow = b.emit(replace(x.op, shape=tuple(least)), *x.operands)
        return b.broadcast(rows.pack(b, narrow, tokens), shape)

    def _tokenwise(self, b: Builder, node: Node) -> Node:
        op, tokens, operands = node.op, self._region.packed[node], list(node.operands)
        shape, along = tokens.packed(node.shape, self._rows.total), in_operands(node, tokens) or {}
        for slot, x in enumerate(operands):
            if slot in along:
                operands[slot] = self._packed(x, along[slot])
            elif isinstance(x.op, ops.Broadcast) and (axes := node.axis_map()):
                pairs = zip(x.shape, axes.operands[slot], strict=True)
                changed = {digit.axis for digit in tokens.digits}
                own = tuple(shape[i] if i is not None and i in changed else n for n, i in pairs)
                operands[slot] = b.emit(replace(x.op, shape=own), *x.operands)
        if isinstance(op, ops.Broadcast | ops.Reshape | ops.Slice):
            op = replace(op, shape=shape)
        return b.emit(op, *operands)

    def _attention(self, b: Builder, node: Node) -> Node:
        op, region, items = node.op, self._region, self._region.batch.items
        assert isinstance(op, Attention)
        tables, extras = op.tables(node.operands), op.split_extras(node.operands[3:])[0]
        operands, shape = list(node.operands[:3]), node.shape
        if node in region.packed:
            shape = region.packed[node].packed(shape, self._rows.total)
        fresh = [Side.QUERIES] * (node in region.packed) + [Side.KEYS] * (node in region.attentions)
        for slot, x in enumerate(operands):
            if Side.of(slot) in fresh:
                packed = self._packed(x, Tokens.in_heads(x.shape, items))
                heads = shape_in_items(x.shape, items)[1:-2]
                operands[slot] = viewed(b, packed, (1, *heads, *packed.shape[-2:]))
            elif Side.of(slot) not in tables:
                operands[slot] = in_items(b, x, items)
        tables |= dict.fromkeys(fresh, self._rows)
        extras = [in_items(b, x, items) for x in extras]
        flat = (x for rows in tables.values() for x in rows)
        return viewed(b, b.emit(replace(op, packed=(*tables,)), *operands, *extras, *flat), shape)
