"""Operators that read or change a shape, and leave the elements in place."""

from collections.abc import Sequence

from tilewright.frontends.common.shapes import natural_sizes, size_from
from tilewright.frontends.onnx.node import OnnxNode
from tilewright.frontends.onnx.registry import operator
from tilewright.frontends.onnx.values import Value
from tilewright.ir import functions as fn
from tilewright.ir.builder import Builder
from tilewright.ir.graph import Node, expect
from tilewright.ir.sizes import MAX_SIZE, Expr, Shape, Size, known_le, maximum, product, symbols_in


@operator("Identity", "MemcpyFromHost", "MemcpyToHost")
def identity(b: Builder, node: OnnxNode) -> Value:
    return node.value(0)


@operator("Shape")
def shape(b: Builder, node: OnnxNode) -> Node:
    x = node[0]
    return b.sizes(x.shape[node.integer("start", 0) : node.integer("end", x.rank)])


@operator("Size")
def size(b: Builder, node: OnnxNode) -> Node:
    return b.sizes(node[0].type.count)


@operator("Reshape")
def reshape(b: Builder, node: OnnxNode) -> Node:
    """A size that comes from a shape stands for itself, even where it turns out to be 0."""
    x, sizes = node[0], node.sizes(1)
    copied = () if node.flag("allowzero") else x.shape
    sizes = [copied[i] if n == 0 and i < len(copied) else n for i, n in enumerate(sizes)]
    too_large = [n for n in sizes if isinstance(n, int) and n > MAX_SIZE]
    expect(not too_large, f"the shape {sizes} has a size beyond the limit of {MAX_SIZE}")
    expect(sizes.count(-1) <= 1, f"the shape {sizes} leaves more than one size open")
    if any(symbol.signed for symbol in symbols_in(sizes)):
        sizes = _resolved_during_run(b, x, sizes, copied)
    if -1 in sizes:
        others = product(n for n in sizes if n != -1)
        expect(others != 0, f"the open size in {sizes} could be anything")
        sizes[sizes.index(-1)] = x.type.count // others
    return b.reshape(x, sizes)


def _resolved_during_run(
    b: Builder, x: Node, sizes: Sequence[Size], copied: Sequence[Size]
) -> list[Size]:
    """Resolves the computed sizes that may turn out to be one of the codes 0 and -1."""
    coded = [i for i, n in enumerate(sizes) if isinstance(n, Expr) and not known_le(0, n)]
    for i in coded:
        b.require_at_most(-1, sizes[i], "a shape holds the negative size <1>")
    resolved = [maximum(n, 0) if i in coded else n for i, n in enumerate(sizes)]
    if x.type.count == product(resolved):
        return resolved
    given = {i: b.sizes(sizes[i]) for i in coded}
    volume = b.sizes(product(n for i, n in enumerate(sizes) if i not in coded))
    for i in coded:
        if i < len(copied):
            given[i] = b.select(b.apply(fn.EQ, given[i], 0), copied[i], given[i])
        volume = b.mul(volume, given[i])
    remaining = b.div(x.type.count, b.apply(fn.NEG, volume))
    for i in coded:
        chosen = b.select(b.apply(fn.LT, given[i], 0), remaining, given[i])
        resolved[i] = size_from(b, chosen)
    return resolved


@operator("Flatten")
def flatten(b: Builder, node: OnnxNode) -> Node:
    x, axis = node[0], node.integer("axis", 1)
    expect(abs(axis) <= x.rank, f"axis {axis} is out of range for rank {x.rank}")
    return b.reshape(x, [product(x.shape[:axis]), product(x.shape[axis:])])


@operator("Squeeze")
def squeeze(b: Builder, node: OnnxNode) -> Node:
    """Without axes, the rank depends on which sizes turn out to be 1."""
    x, assumed = node[0], node.scope.model.assumed
    axes = node.known_ints(1, "axes") or [
        axis
        for axis, size in enumerate(x.shape)
        if assumed.is_zero(b, size - 1, f"axis {axis} has size 1 at node '{node.name}'")
    ]
    return b.squeeze(x, axes)


@operator("Unsqueeze")
def unsqueeze(b: Builder, node: OnnxNode) -> Node:
    return b.unsqueeze(node[0], node.known_ints(1, "axes") or [])


@operator("Transpose")
def transpose(b: Builder, node: OnnxNode) -> Node:
    return b.transpose(node[0], node.integers("perm", range(node[0].rank)[::-1]))


@operator("Expand")
def expand(b: Builder, node: OnnxNode) -> Node:
    x = node[0]
    return b.broadcast(x, b.joint_shape(x.shape, natural_sizes(b, node.sizes(1))))


@operator("Tile")
def tile(b: Builder, node: OnnxNode) -> Node:
    x, repeats = node[0], natural_sizes(b, node.sizes(1))
    expect(len(repeats) == x.rank, f"{x.type} needs {x.rank} repeats, not {len(repeats)}")
    pairs = list(zip(repeats, x.shape, strict=True))
    spread = b.broadcast(x, [n for pair in pairs for n in pair], range(1, 2 * x.rank, 2))
    return b.reshape(spread, [product(pair) for pair in pairs])


@operator("DepthToSpace")
def depth_to_space(b: Builder, node: OnnxNode) -> Node:
    block, (n, c, h, w) = node.integer("blocksize"), node[0].shape
    depth = c // (block * block)
    layouts: dict[str, tuple[Shape, tuple[int, ...]]] = {
        "DCR": ((n, block, block, depth, h, w), (0, 3, 4, 1, 5, 2)),
        "CRD": ((n, depth, block, block, h, w), (0, 1, 4, 2, 5, 3)),
    }
    split, order = layouts[node.choice("mode", layouts)]
    moved = b.transpose(b.reshape(node[0], split), order)
    return b.reshape(moved, (n, depth, h * block, w * block))


@operator("SpaceToDepth")
def space_to_depth(b: Builder, node: OnnxNode) -> Node:
    block, (n, c, h, w) = node.integer("blocksize"), node[0].shape
    orders = {"DCR": (0, 3, 5, 1, 2, 4), "CRD": (0, 1, 3, 5, 2, 4)}
    split = b.reshape(node[0], (n, c, h // block, block, w // block, block))
    moved = b.transpose(split, orders[node.choice("mode", orders)])
    return b.reshape(moved, (n, c * block * block, h // block, w // block))
