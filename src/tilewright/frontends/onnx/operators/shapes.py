"""Operators that read or change a shape, and leave the elements in place."""

from collections.abc import Mapping, Sequence

from tilewright.frontends.common.shapes import natural_sizes, size_from
from tilewright.frontends.onnx.node import OnnxNode
from tilewright.frontends.onnx.registry import operator
from tilewright.frontends.onnx.values import Value
from tilewright.ir import functions as fn
from tilewright.ir.builder import Builder
from tilewright.ir.graph import Node, expect
from tilewright.ir.sizes import (
    MAX_SIZE,
    Expr,
    Shape,
    Size,
    known_le,
    maximum,
    minimum,
    product,
    substitute,
    symbols_in,
    terms,
)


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
    x, sizes = node[0], node.sizes(1)
    copied = () if node.flag("allowzero") else x.shape
    sizes = [copied[i] if n == 0 and i < len(copied) else n for i, n in enumerate(sizes)]
    too_large = [n for n in sizes if isinstance(n, int) and n > MAX_SIZE]
    expect(not too_large, f"the shape {sizes} has a size beyond the limit of {MAX_SIZE}")
    expect(sizes.count(-1) <= 1, f"the shape {sizes} leaves more than one size open")
    is_data = any(symbol.signed for symbol in symbols_in(sizes))
    coded = [
        i for i, n in enumerate(sizes) if is_data and isinstance(n, Expr) and not known_le(0, n)
    ]
    for i in coded:
        b.require_at_most(-1, sizes[i], "a shape holds the negative size <1>")
    plain = [maximum(n, 0) if i in coded else n for i, n in enumerate(sizes)]
    meant = _with_zeros_copied(plain, copied)
    if is_data and x.type.count != product(plain):
        sizes = _resolved_during_run(b, x, meant, {i: sizes[i] for i in coded}, copied)
    else:  # Later sizes would not simplify after `meant`, so only the calls that need it get it.
        claim = f"a computed size of 0 stands for the input's own at node '{node.name}'"
        copies = meant != plain and node.scope.model.assumed.may_happen(
            b, minimum(sum(meant) - sum(plain), _fits(meant, x.type.count)), claim
        )
        sizes = meant if copies else plain
    if -1 in sizes:
        others = product(n for n in sizes if n != -1)
        expect(others != 0, f"the open size in {sizes} could be anything")
        sizes[sizes.index(-1)] = x.type.count // others
    return b.reshape(x, sizes)


def _with_zeros_copied(sizes: Sequence[Size], copied: Sequence[Size]) -> list[Size]:
    """Where a symbolic size turns out to be 0, it is the code for the size in `copied`."""

    def meant(size: Size, own: Size) -> Size:
        if isinstance(size, int) or known_le(1, size) or known_le(own, size * MAX_SIZE):
            return size
        # From `[b*s, …]` to `[b, s, …]`, a `b` of 0 copies a 0.
        factors = [atom for atoms in terms(size) for atom in atoms] if len(terms(size)) == 1 else []
        if factors and all(substitute(own, {atom: 0}) == 0 for atom in factors):
            return size
        return size + maximum(1 - maximum(size, -size), 0) * own

    return [*map(meant, sizes, copied), *sizes[len(copied) :]]


def _fits(sizes: Sequence[Size], count: Size) -> Size:
    """1 if a tensor of `count` elements can have these sizes, and else 0."""
    known = product(n for n in sizes if n != -1)
    if -1 in sizes:
        return minimum(known, maximum(1 - count % maximum(known, 1), 0))
    return maximum(1 - maximum(known - count, count - known), 0)


def _resolved_during_run(
    b: Builder, x: Node, sizes: Sequence[Size], coded: Mapping[int, Size], copied: Sequence[Size]
) -> list[Size]:
    """`coded` has, by position, the sizes that may turn out to be one of the codes 0 and -1."""
    resolved, given = list(sizes), {i: b.sizes(size) for i, size in coded.items()}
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
