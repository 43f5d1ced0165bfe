"""Gives each convolution the form that its kernel takes.

Its padding becomes a `Pad`, which the kernel will absorb. Then it is a `Winograd`, a `Conv` of
narrow groups, or a `MatMul` of `Patches`, which is packed and blocked like any other.
"""

from dataclasses import replace

from tilewright.ir import ops
from tilewright.ir.builder import Builder
from tilewright.ir.composites import Conv
from tilewright.ir.convolution import Patches, outputs_abreast
from tilewright.ir.dtypes import F32
from tilewright.ir.folding import scalar_of
from tilewright.ir.graph import Graph, Node
from tilewright.ir.sizes import Size, known_le, product
from tilewright.passes.budgets import bits_for
from tilewright.passes.context import Context, Remark
from tilewright.passes.convolution import scales
from tilewright.passes.convolution.winograd import choose_tiles, emit_winograd
from tilewright.rewrite.driver import apply_rules
from tilewright.targets.target import WIDEST_SPAN


def lower_convolutions(graph: Graph, context: Context) -> bool:
    """Says whether there were any."""
    if not _convolutions(graph):
        return False
    apply_rules(graph, scales.rules)
    for node in _convolutions(graph):
        if node in graph and (new := _lower(Builder(graph, node.sources), node, context)) != node:
            graph.replace(node, new)
    graph.sweep()
    return True


def _convolutions(graph: Graph) -> list[Node]:
    return [node for node in graph.nodes() if isinstance(node.op, Conv)]


def _is_narrow(inputs: Size, outputs: Size, lanes: int) -> bool:
    """Whether several groups should share a vector, rather than each be a thin matrix product.

    The inputs of those groups must lie within a few vectors, or they would have to be gathered.
    """
    most_inputs = WIDEST_SPAN * outputs_abreast(outputs, lanes)
    return known_le(outputs, lanes) and known_le(1, inputs) and known_le(inputs, most_inputs)


def _padded_last(b: Builder, x: Node) -> Node:
    """`transpose(pad(y))` → `pad(transpose(y))`, as where an input is padded by hand."""
    if not isinstance(x.op, ops.Transpose) or len(x.users) > 1:
        return x
    (pad,) = x.operands
    if not isinstance(pad.op, ops.Pad) or len(pad.users) > 1 or scalar_of(pad.operands[1]) != 0:
        return x
    moved = pad.op.permuted(x.op.permutation)
    if any(side[axis] != 0 for side in (moved.before, moved.after) for axis in (0, -1)):
        return x
    return b.emit(moved, b.emit(x.op, pad.operands[0]), pad.operands[1])


def _lower(b: Builder, node: Node, context: Context) -> Node:
    conv, (x, w), target = node.op, node.operands, context.target
    assert isinstance(conv, Conv)
    image = b.pad(_padded_last(b, x), (0, *conv.before, 0), (0, *conv.after, 0))
    if axes := choose_tiles(node, target, bits_for(node, context)):
        window, tile = "x".join(map(str, w.shape[:-2])), "x".join(str(x.tile) for x in axes)
        if tiled := emit_winograd(b, image, w, axes, context):
            message = f"a window of {window} runs by Winograd's method, in tiles of {tile}"
            context.remarks.append(Remark("decompose", "applied", node.sources, message))
            return tiled
        message = "is summed directly, not by Winograd's method, as its filters look designed"
        context.remarks.append(Remark("decompose", "missed", node.sources, message))
    inputs, outputs = w.shape[-2], w.shape[-1] // conv.groups
    if conv.groups > 1 and _is_narrow(inputs, outputs, target.lanes(F32)):
        no_padding = (0,) * len(conv.before)
        return b.emit(replace(conv, before=no_padding, after=no_padding), image, w)
    windows = conv.windows(x.shape, w.shape)
    patches = b.emit(Patches(**windows.attributes(), groups=conv.groups), image)
    products = b.matmul(patches, _as_matrices(b, w, conv.groups), conv.dtype)
    return b.reshape(b.move_axis(products, 0, 1), node.shape)


def _as_matrices(b: Builder, w: Node, groups: int) -> Node:
    """`[groups, depth, outputs]`

    Filters that arrive by output in each run are not transposed whole, but panel by panel.
    """
    depth, outputs = product(w.shape[:-1]), w.shape[-1] // groups
    if isinstance(w.op, ops.Transpose) and w.op.permutation[-1] == 0:
        by_output = b.transpose(w.operands[0], [0, *w.op.permutation[:-1]])
        return b.transpose(b.reshape(by_output, (groups, outputs, depth)), [0, 2, 1])
    return b.move_axis(b.reshape(w, (depth, groups, outputs)), 1, 0)
