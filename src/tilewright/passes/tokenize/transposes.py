"""Asks the target about each transpose that no product has taken as its result."""

from tilewright.ir import ops
from tilewright.ir.convolution import Patches
from tilewright.ir.graph import Node
from tilewright.passes.context import Context, Remark
from tilewright.passes.tokenize.partition import Partition
from tilewright.passes.transposes.layouts import PRODUCT_OPERANDS
from tilewright.plans.kernels import TransposeKernel
from tilewright.targets import Position


def expose_transposes(partition: Partition, context: Context) -> None:
    """One that is refused becomes a kernel that nothing else may join."""
    for node in reversed(partition.nodes):
        if isinstance(node.op, ops.Transpose) and partition.is_free(node):
            reason = _refusal(partition, node, node.op.permutation, context)
            if reason:
                partition.group_of_one(TransposeKernel((node,)), node)
                message = f"transpose {list(node.op.permutation)} is exposed: {reason}"
                context.remarks.append(Remark("tokenize", "missed", node.sources, message))


def _refusal(
    partition: Partition, node: Node, permutation: tuple[int, ...], context: Context
) -> str | None:
    if node in partition.generated:
        return None
    if not context.optimize:
        return "fusion is off"
    positions = {Position.ELSEWHERE} if node in partition.needed_in_memory else set()
    for user, operand in partition.uses(node):
        # Patches are staged channel by channel, as an elementwise loop would read them.
        roles = () if isinstance(operand.op, Patches) else PRODUCT_OPERANDS.get(type(user.op), ())
        for slot, x in enumerate(user.operands):
            if x is operand:
                positions.add(roles[slot] if slot < len(roles) else Position.ELSEWHERE)
    for position in Position:
        if position in positions and not context.target.absorbs_transpose(permutation, position):
            return f"the target does not absorb it as {position.value}"
    return None
