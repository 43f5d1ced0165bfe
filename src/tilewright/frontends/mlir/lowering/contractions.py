"""A sum of products over some loops, as a matmul or a convolution.

Loops are told apart by which factor moves along them, so the spelling does not matter: a named
op and the generic that it stands for give the same nodes.
"""

from collections.abc import Sequence

from tilewright.frontends.mlir.lowering.space import Indexed, Loops, Space
from tilewright.ir import ops
from tilewright.ir.composites import Conv
from tilewright.ir.dtypes import BOOL, FLOATS, DType
from tilewright.ir.folding import scalar_of
from tilewright.ir.graph import Node
from tilewright.ir.sizes import Shape, product


def contract(space: Space, left: Indexed, right: Indexed, kept: Loops) -> Indexed | None:
    """Sums `left * right` over all loops but `kept`. None if a plain reduction says it better."""
    dtype = left.node.dtype
    summed = [loop for loop in range(len(space.sizes)) if loop not in kept]
    shares_depth = any(loop in left.loops and loop in right.loops for loop in summed)
    if dtype == BOOL or not shares_depth or set(left.loops) == set(right.loops):
        return None
    left, right = _narrowed(left), _narrowed(right)
    for image, kernel in ((left, right), (right, left)):
        if convolved := _convolve(space, image, kernel, kept, summed, dtype):
            return convolved
    if _own(right, left, kept) and kept[-1] in _own(left, right, kept):
        left, right = right, left
    rows, columns = _own(left, right, kept), _own(right, left, kept)
    if not rows and not columns:
        return None
    # Further rows become batch axes, over which the right factor is shared.
    row = rows[-1:]
    batch = [loop for loop in kept if loop in left.loops and loop not in row]
    leading = [[loop] for loop in batch]
    a, b = (
        space.grouped(left, [*leading, row, summed]),
        space.grouped(right, [*leading, summed, columns]),
    )
    return _labelled(space, space.b.matmul(a, b, dtype), (*batch, *row, *columns))


def _own(x: Indexed, other: Indexed, loops: Sequence[int]) -> list[int]:
    return [loop for loop in loops if loop in x.loops and loop not in other.loops]


def _labelled(space: Space, node: Node, loops: Loops) -> Indexed:
    return Indexed(space.b.reshape(node, space.shape(loops)), loops)


def _narrowed(x: Indexed) -> Indexed:
    """`x` before it was widened, as the product widens its factors itself."""
    if isinstance(x.node.op, ops.Cast):
        (source,) = x.node.operands
        alike = source.dtype != BOOL and (source.dtype in FLOATS) == (x.node.dtype in FLOATS)
        if alike and source.dtype.itemsize < x.node.dtype.itemsize:
            return Indexed(source, x.loops)
    return x


def _convolve(
    space: Space, image: Indexed, kernel: Indexed, kept: Loops, summed: list[int], dtype: DType
) -> Indexed | None:
    b, windows = space.b, image.node.op
    if not isinstance(windows, ops.Windows):
        return None
    start, rank = windows.axis, len(windows.window)
    places, taps = image.loops[start : start + rank], image.loops[start + rank : start + 2 * rank]
    shared = [loop for loop in image.loops if loop in kernel.loops]
    batch = [loop for loop in _own(image, kernel, kept) if loop not in places]
    groups = [loop for loop in kept if loop in shared]
    inputs = [loop for loop in summed if loop not in taps]
    outputs = _own(kernel, image, kept)
    count = product(space.shape(groups))
    fits = set(places) <= set(kept) - set(shared) and set(taps) <= set(summed) <= set(shared)
    if not fits or not isinstance(count, int):
        return None

    source, before, after = _unpadded(image.node.operands[0], range(start, start + rank))
    axes = [loop for loop in image.loops if loop not in taps]
    x = b.transpose(source, map(axes.index, [*batch, *places, *groups, *inputs]))
    extent, channels = source.shape[start : start + rank], product(space.shape(groups + inputs))
    x = b.reshape(x, [product(space.shape(batch)), *extent, channels])
    w = space.grouped(kernel, [*([tap] for tap in taps), inputs, groups + outputs])
    y = b.emit(Conv(windows.strides, windows.dilations, before, after, count, dtype), x, w)
    for axis, size in enumerate(windows.counts, 1):  # The loops need not visit every window.
        y = b.slice(y, axis, 0, size)
    return _labelled(space, y, (*batch, *places, *groups, *outputs))


def _unpadded(x: Node, axes: range) -> tuple[Node, Shape, Shape]:
    """`x` without the zeros around `axes`, and how many there are before and after."""
    if isinstance(x.op, ops.Pad) and scalar_of(x.operands[1]) == 0:
        sides = (x.op.before, x.op.after)
        if all(side[axis] == 0 for side in sides for axis in range(x.rank) if axis not in axes):
            return x.operands[0], sides[0][axes.start : axes.stop], sides[1][axes.start : axes.stop]
    return x, (0,) * len(axes), (0,) * len(axes)
