"""Joins a convolution to the depthwise convolution or the pool that alone reads its result."""

from tilewright.ir import ops
from tilewright.ir.convolution import Patches
from tilewright.ir.graph import Node
from tilewright.ir.scaled import Narrow
from tilewright.passes.context import Context
from tilewright.passes.tokenize.partition import MOST_MEMBERS, Group, Partition
from tilewright.passes.tokenize.separable import keeps_pixels
from tilewright.plans.bands import Bands
from tilewright.plans.kernels import BandedKernel, DepthwiseKernel, MatMulKernel, PoolKernel
from tilewright.plans.products import Product


def join_bands(partition: Partition, context: Context) -> None:
    for group in dict.fromkeys(partition.owner.values()) if context.optimize else ():
        if not isinstance(group.description, DepthwiseKernel | PoolKernel):
            continue
        slide = group.description.anchor
        source = _only_source(partition, slide)
        if not source or len(source.members) + len(group.members) > MOST_MEMBERS:
            continue
        convolution = source.description.anchor
        block = next((x.op.format.block for x in group.members if isinstance(x.op, Narrow)), 1)
        assert isinstance(convolution.op, Product)
        bands = Bands.of(convolution, convolution.op.plan, slide, block)
        if bands and bands.pays(convolution.operands[0].shape[-1]):
            group.description, group.kind = BandedKernel((convolution, slide)), BandedKernel.kind
            for node in source.members:
                partition.add(group, node)


def _only_source(partition: Partition, slide: Node) -> Group | None:
    """The product whose epilogue ends in the image, if nothing else needs any of that."""
    way, x = [slide], slide.operands[0]
    for kind in ops.Windows, ops.Pad:
        if type(x.op) is kind:
            way, x = [*way, x], x.operands[0]
    pads = [y.op for y in way if isinstance(y.op, ops.Pad)]
    if any({pad.before[0], pad.before[-1], pad.after[0], pad.after[-1]} != {0} for pad in pads):
        return None
    source = partition.owner.get(x)
    if not source or type(source.description) is not MatMulKernel:
        return None
    convolution, *followers = source.members
    inside = {*source.members, *way[1:]}
    readers = {user for y in inside for user in y.users} - inside
    is_private = readers == {slide} and inside.isdisjoint(slide.operands[1:])
    is_private &= partition.needed_in_memory.isdisjoint(inside)
    is_plain = all(isinstance(y.op, ops.Pointwise) or keeps_pixels(y) for y in followers)
    patches = convolution.operands[0].op
    is_same = isinstance(patches, Patches) and patches.counts == x.shape[1:-1]
    return source if is_private and is_plain and is_same else None
