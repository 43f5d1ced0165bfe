"""Joins a depthwise convolution to the pointwise one that follows it.

The wide image between them then never leaves the first cache. That pays only if one task can take
all of the product's columns, as each would otherwise repeat the convolution.
"""

from tilewright.ir import ops
from tilewright.ir.access import only_reshapes
from tilewright.ir.convolution import Patches
from tilewright.ir.dtypes import F32
from tilewright.ir.graph import Node
from tilewright.ir.sizes import known_le
from tilewright.passes.context import Context
from tilewright.passes.tokenize.partition import Group, Partition
from tilewright.plans.kernels import DepthwiseKernel, MatMulKernel, SeparableKernel
from tilewright.plans.products import Product


def join_separable(partition: Partition, context: Context) -> None:
    for group in dict.fromkeys(partition.owner.values()) if context.optimize else ():
        if not isinstance(group.description, MatMulKernel) or len(group.description.anchors) > 1:
            continue
        matmul = group.description.anchor
        columns = matmul.shape[-1]
        if type(matmul.op) is not Product or {x.dtype for x in matmul.operands} != {F32}:
            continue
        source = _group_behind(partition, matmul.operands[0])
        if not known_le(columns, matmul.op.plan.panels * matmul.op.plan.width):
            continue
        if source and _is_depthwise(source) and _feeds_only(partition, source, matmul):
            group.description = SeparableKernel((source.description.anchor, matmul))
            group.kind = SeparableKernel.kind
            for node in source.members:
                partition.add(group, node)


def _group_behind(partition: Partition, a: Node) -> Group | None:
    """The one that computes `a`, with the same rows in the same order."""
    while partition.is_free(a) and keeps_pixels(a):
        (a,) = a.operands
    return partition.owner.get(a)


def keeps_pixels(view: Node) -> bool:
    if isinstance(view.op, Patches):
        is_dense = {view.op.groups, *view.op.window, *view.op.strides} == {1}
        return is_dense and view.op.counts == view.operands[0].shape[1:-1]
    return only_reshapes(view) and view.shape[-1:] == view.operands[0].shape[-1:]


def _is_depthwise(group: Group) -> bool:
    """With one output for each input, and an epilogue that leaves the pixels as they are."""
    if not isinstance(group.description, DepthwiseKernel):
        return False
    conv, *followers = group.members
    (image, filters), is_f32 = conv.operands, conv.dtype == F32
    is_plain = is_f32 and filters.shape[-2] == 1 and image.shape[-1] == conv.shape[-1]
    return is_plain and all(isinstance(x.op, ops.Pointwise) or keeps_pixels(x) for x in followers)


def _feeds_only(partition: Partition, group: Group, matmul: Node) -> bool:
    users = {user for x in group.members for user, _ in partition.uses(x, group.members)}
    reaches_b = not set(group.members).isdisjoint(partition.producers(matmul, matmul.operands[:1]))
    is_wanted = not partition.needed_in_memory.isdisjoint(group.members)
    return users == {matmul} and not reaches_b and not is_wanted and len(set(matmul.operands)) == 2
