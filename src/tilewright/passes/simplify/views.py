"""Rules that merge views, and move broadcasts past the work that they would repeat."""

from collections.abc import Sequence

from tilewright.ir import ops
from tilewright.ir.access import only_reshapes
from tilewright.ir.builder import Builder
from tilewright.ir.graph import Node
from tilewright.ir.indexing import common_factors, matching_runs
from tilewright.ir.sizes import Shape, Size, known_le
from tilewright.rewrite.driver import RuleSet
from tilewright.rewrite.patterns import capture, op

rules = RuleSet()


def long_axes(shape: Shape) -> list[int]:
    return [axis for axis, size in enumerate(shape) if size != 1]


def _without_units(shape: Shape) -> list[Size]:
    return [size for size in shape if size != 1]


def _spread(b: Builder, x: Node, shape: Shape, axes: Sequence[int]) -> Node:
    """Broadcasts `x` so that its long axes become `axes`. Its sizes are already checked."""
    squeezed = b.reshape(x, _without_units(x.shape))
    return b.emit(ops.Broadcast(shape, tuple(axes)), squeezed)


@rules.add
def drop_identity(
    b: Builder, node: Node, op: ops.Reshape | ops.Broadcast | ops.Slice | ops.Transpose | ops.Pad
) -> Node | None:
    """A view that changes nothing → its operand"""
    x = node.operands[0]
    match op:
        case ops.Transpose(permutation) if list(permutation) != sorted(permutation):
            return None
        case ops.Slice(starts, steps) if set(starts) - {0} or set(steps) - {1}:
            return None
    return x if x.shape == node.shape else None


@rules.add
def merge_reshapes(b: Builder, node: Node, op: ops.Reshape) -> Node | None:
    """`reshape(reshape(x))` → `reshape(x)`"""
    (inner,) = node.operands
    return b.emit(op, inner.operands[0]) if only_reshapes(inner) else None


@rules.add
def unsqueeze_by_broadcast(b: Builder, node: Node, op: ops.Reshape) -> Node | None:
    """A reshape that only adds axes of size 1 → a broadcast"""
    (x,) = node.operands
    axes: list[int] = []
    for axis, size in enumerate(node.shape):
        if len(axes) < x.rank and size == x.shape[len(axes)]:
            axes.append(axis)
        elif size != 1:
            return None
    return b.broadcast(x, node.shape, axes) if len(axes) == x.rank else None


@rules.add
def reshape_before_broadcast(b: Builder, node: Node, op: ops.Reshape) -> Node | None:
    """`reshape(broadcast(x))` → `broadcast(x)`, if the axes that come from `x` stay whole"""
    (inner,) = node.operands
    if not isinstance(inner.op, ops.Broadcast):
        return None
    (x,) = inner.operands
    carried = {inner.op.axes[axis] for axis in long_axes(x.shape)}
    axes = []
    for old, new in matching_runs(inner.shape, node.shape):
        if carried.intersection(range(old.start, old.stop)):
            sizes = _without_units(inner.shape[old])
            if len(sizes) != 1 or sizes != _without_units(node.shape[new]):
                return None
            axes.append(new.start + long_axes(node.shape[new])[0])
    return _spread(b, x, node.shape, axes)


_FOLDED_TRANSPOSE = op(ops.Transpose, op(ops.Reshape, capture("x")).named("merged"))


@rules.add
def transpose_whole_runs(b: Builder, node: Node, op: ops.Reshape) -> Node | None:
    """`reshape(transpose(reshape(x)))` → `transpose(x)`, if the reshapes merge and split alike"""
    (inner,) = node.operands
    found = _FOLDED_TRANSPOSE.match(inner)
    if not found or not isinstance(inner.op, ops.Transpose):
        return None
    x, merged = found["x"], found["merged"]
    runs = matching_runs(x.shape, merged.shape)
    if len(runs) != merged.rank:
        return None
    order = [axis for run in inner.op.permutation for axis in range(x.rank)[runs[run][0]]]
    return b.transpose(x, order) if tuple(x.shape[axis] for axis in order) == node.shape else None


_TRANSPOSED_TWICE = op(ops.Reshape, op(ops.Transpose).single_use().named("first")).single_use()


@rules.add
def merge_transposes_across_reshape(b: Builder, node: Node, op: ops.Transpose) -> Node | None:
    """`transpose(reshape(transpose(x)))` → one transpose of split axes, if that keeps the rows"""
    (middle,) = node.operands
    first = _TRANSPOSED_TWICE.match(middle).get("first")
    if first is None or not isinstance(first.op, ops.Transpose):
        return None
    if (found := common_factors(first.shape, middle.shape)) is None:
        return None
    sizes, before, after = found
    source = [i for axis in first.op.inverse for i in before[axis]]
    result = [i for axis in op.permutation for i in after[axis]]
    if not source or source[-1] != result[-1]:
        return None
    x = b.emit(ops.Reshape(tuple(sizes[i] for i in source)), first.operands[0])
    return b.emit(ops.Reshape(node.shape), b.transpose(x, map(source.index, result)))


@rules.add
def merge_broadcasts(b: Builder, node: Node, op: ops.Broadcast) -> Node | None:
    """`broadcast(broadcast(x))` → `broadcast(x)`"""
    (inner,) = node.operands
    if isinstance(inner.op, ops.Broadcast):
        axes = tuple(op.axes[axis] for axis in inner.op.axes)
        return b.emit(ops.Broadcast(node.shape, axes), inner.operands[0])
    return None


@rules.add
def merge_transposes(b: Builder, node: Node, op: ops.Transpose) -> Node | None:
    """`transpose(transpose(x))` → `transpose(x)`"""
    (inner,) = node.operands
    if isinstance(inner.op, ops.Transpose):
        first = inner.op.permutation
        return b.transpose(inner.operands[0], [first[axis] for axis in op.permutation])
    return None


@rules.add
def transpose_of_units(b: Builder, node: Node, op: ops.Transpose) -> Node | None:
    """A transpose that moves only axes of size 1 → a reshape"""
    order = [op.permutation[axis] for axis in long_axes(node.shape)]
    return b.reshape(node.operands[0], node.shape) if order == sorted(order) else None


@rules.add
def transpose_before_broadcast(b: Builder, node: Node, op: ops.Transpose) -> Node | None:
    """`transpose(broadcast(x))` → `broadcast(transpose(x))`"""
    (inner,) = node.operands
    if not isinstance(inner.op, ops.Broadcast):
        return None
    places = [op.inverse[axis] for axis in inner.op.axes]
    x = b.transpose(inner.operands[0], map(places.index, sorted(places)))
    return b.emit(ops.Broadcast(node.shape, tuple(sorted(places))), x)


@rules.add
def merge_slices(b: Builder, node: Node, op: ops.Slice) -> Node | None:
    """`slice(slice(x))` → `slice(x)`"""
    (inner,) = node.operands
    if not isinstance(inner.op, ops.Slice):
        return None
    (x,) = inner.operands
    steps = tuple(a * b for a, b in zip(inner.op.steps, op.steps, strict=True))
    return b.emit(ops.Slice(inner.op.source_index(op.starts, x.shape), steps, node.shape), x)


@rules.add
def slice_before_broadcast(b: Builder, node: Node, op: ops.Slice) -> Node | None:
    """`slice(broadcast(x))` → `broadcast(slice(x))`"""
    (inner,) = node.operands
    if not isinstance(inner.op, ops.Broadcast):
        return None
    (x,) = inner.operands
    carried = [(axis, inner.op.axes[axis]) for axis in long_axes(x.shape)]
    if any(x.shape[axis] != inner.shape[place] for axis, place in carried):
        return None
    for axis, place in carried:
        x = b.slice(x, axis, op.starts[place], node.shape[place], op.steps[place])
    return b.emit(ops.Broadcast(node.shape, inner.op.axes), x)


@rules.add
def slice_one_part(b: Builder, node: Node, op: ops.Slice) -> Node | None:
    """`slice(concat(x, y))` → `slice(x)`, if it lies within `x`"""
    (inner,) = node.operands
    if not isinstance(inner.op, ops.Concat) or op.steps[inner.op.axis] != 1:
        return None
    axis, starts = inner.op.axis, list(op.starts)
    for part in inner.operands:
        if known_le(0, starts[axis]) and known_le(
            starts[axis] + node.shape[axis], part.shape[axis]
        ):
            return b.emit(ops.Slice(tuple(starts), op.steps, node.shape), part)
        starts[axis] -= part.shape[axis]
    return None


@rules.add
def concat_without_stacking(b: Builder, node: Node, op: ops.Reshape) -> Node | None:
    """`flatten(stack([x, y], -2), -2)` → `concat(x, y)`, whose parts need no gather to read"""
    (stack,) = node.operands
    if stack.op != ops.Concat(node.rank - 1) or b.graph.use_count(stack) > 1:
        return None
    if stack.rank != node.rank + 1 or stack.shape[:-2] != node.shape[:-1]:
        return None
    shapes = ((*x.shape[:-2], x.shape[-2] * x.shape[-1]) for x in stack.operands)
    parts = map(b.reshape, stack.operands, shapes)
    joined = b.emit(stack.op, *parts)
    return joined if joined.shape == node.shape else None


@rules.add
def drop_empty_parts(b: Builder, node: Node, op: ops.Concat) -> Node | None:
    """`concat(x, [])` → `x`"""
    parts = [x for x in node.operands if x.shape[op.axis] != 0]
    if len(parts) in (0, len(node.operands)):
        return None
    return b.emit(op, *parts) if len(parts) > 1 else parts[0]


@rules.add
def broadcast_after_pointwise(b: Builder, node: Node, op: ops.Pointwise) -> Node | None:
    """`f(broadcast(x), broadcast(y))` → `broadcast(f(x, y))`, on the axes that either has"""
    spreads = [x.op for x in node.operands if isinstance(x.op, ops.Broadcast)]
    if len(spreads) < len(node.operands):
        return None
    sources = [x.operands[0] for x in node.operands]
    sizes: dict[int, Size] = {}
    for spread, source in zip(spreads, sources, strict=True):
        for axis, size in zip(spread.axes, source.shape, strict=True):
            sizes[axis] = node.shape[axis] if size != 1 else sizes.get(axis, 1)
    axes = tuple(sorted(sizes))
    shape = tuple(sizes[axis] for axis in axes)
    if shape == node.shape:
        return None
    operands = (
        source
        if source.shape == shape
        else b.emit(ops.Broadcast(shape, tuple(map(axes.index, spread.axes))), source)
        for spread, source in zip(spreads, sources, strict=True)
    )
    return b.emit(ops.Broadcast(node.shape, axes), b.emit(op, *operands))
