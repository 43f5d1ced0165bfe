"""The products that stay wider than they are asked to be, as they cost little time and much error.

These rules read the graph's shape alone. A pattern that singles a node out overrules them.
"""

from tilewright.ir import functions as fn
from tilewright.ir import ops
from tilewright.ir.composites import Conv, Unary
from tilewright.ir.convolution import Patches
from tilewright.ir.graph import Node
from tilewright.ir.sizes import known_le
from tilewright.passes.budgets import bits_for, is_singled_out
from tilewright.passes.context import Context

SAFE_BITS, HEAD_BITS = 16, 8

SHALLOWEST = 32
"""A convolution that sums no more terms spends its time on moving pixels."""

_KEEPS_CHANNELS = ops.View | ops.Elementwise | ops.Cast | Unary


def chosen_bits(product: Node, context: Context) -> int:
    if not why_wider(product, context):
        return bits_for(product, context)
    return HEAD_BITS if _is_head(product, context) else SAFE_BITS


def why_wider(product: Node, context: Context) -> str | None:
    if bits_for(product, context) >= SAFE_BITS or is_singled_out(product, context):
        return None
    if _is_head(product, context):
        return "it is the head, whose errors reach the scores undiluted"
    patches = product.operands[0]
    if type(product.op) is not ops.MatMul or not isinstance(patches.op, Patches):
        return None
    # Nothing has evened out the channels of a depthwise result, so the large ones set a block's
    # scale. Without a residual beside it, all that later layers see comes through this product.
    inputs, outputs = patches.shape[-1], product.shape[-1]
    is_projection = known_le(outputs + 1, inputs) and _follows_depthwise(patches.operands[0])
    if is_projection and not _joins_residual(product):
        return "it is a bottleneck after a depthwise convolution, which 8 bits would blur"
    if known_le(inputs, SHALLOWEST):
        return "it sums so few channels that 8 bits would save little time"
    return None


def _is_head(product: Node, context: Context) -> bool:
    return not context.heads.isdisjoint(product.sources)


def _follows_depthwise(x: Node) -> bool:
    pending, seen = [x], {x}
    while pending:
        if isinstance((x := pending.pop()).op, Conv):
            return True
        if isinstance(x.op, _KEEPS_CHANNELS) and not isinstance(x.op, ops.Broadcast):
            pending += {*x.operands} - seen
            seen.update(x.operands)
    return False


def _joins_residual(x: Node) -> bool:
    """Whether its one use is to be added to another image."""
    while len(x.users) == 1 and isinstance((user := next(iter(x.users))).op, _KEEPS_CHANNELS):
        images = [y for y in user.operands if not isinstance(y.op, ops.Broadcast | ops.Constant)]
        if user.op == ops.Elementwise(fn.ADD) and len(images) > 1:
            return True
        x = user
    return False
