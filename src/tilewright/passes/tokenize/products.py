"""Groups each matmul, attention, convolution or pool with its siblings and its epilogue."""

import heapq
import math
from collections.abc import Sequence

from tilewright.ir import ops
from tilewright.ir.access import before_reshapes, follow, only_reshapes
from tilewright.ir.caches import scaled_parts
from tilewright.ir.composites import Attention
from tilewright.ir.graph import Node, Op
from tilewright.ir.indexing import Index, coordinates, flatten, split_linear
from tilewright.ir.scaled import Widen
from tilewright.passes.context import Context
from tilewright.passes.tokenize.narrowing import absorb_narrowing
from tilewright.passes.tokenize.partition import MOST_MEMBERS, Partition
from tilewright.plans.kernels import kernel_with_epilogue, slides_over_image
from tilewright.plans.products import Product
from tilewright.targets import Position
from tilewright.targets.target import keeps_rows

MOST_SIBLINGS = 4


def group_products(partition: Partition, context: Context) -> None:
    for node in partition.nodes:
        described = kernel_with_epilogue(node)
        if described is None or node in partition.owner:
            continue
        members = [node]
        if context.optimize:
            siblings = _siblings(partition, node)
            members = _best_group(partition, siblings, context) or _best_group(
                partition, [node], context
            )
        time = _time_for(partition, members)
        assert time is not None
        anchors = tuple(filter(kernel_with_epilogue, members))
        group = partition.new_group(described(anchors), members, time)
        absorb_narrowing(partition, group, context)
        if isinstance(node.op, ops.MatMul) and slides_over_image(node):
            group.kind = "conv"


def absorb_padding(partition: Partition, context: Context) -> None:
    """If only convolutions and pools read a pad, each gets a copy, and it is never stored.

    A transpose between them must have its kernel by now, as it then reads the pad itself.
    """
    for pad in partition.nodes if context.optimize else ():
        if not isinstance(pad.op, ops.Pad) or not partition.is_unassigned(pad):
            continue
        uses = list(partition.uses(pad))
        users = [user for user, _ in uses]
        is_spatial = pad.rank > 1 and {
            *pad.op.before[:: pad.rank - 1],
            *pad.op.after[:: pad.rank - 1],
        } == {0}
        is_image = all(_is_image_of(user, pad, operand) for user, operand in uses)
        if users and is_spatial and is_image and pad not in partition.needed_in_memory:
            # The last to add it owns it, and that must be the first to run.
            for user in sorted(users, key=partition.time, reverse=True):
                partition.add(partition.owner[user], pad)


def absorb_scales(partition: Partition, context: Context) -> None:
    """If only attentions read keys or values that are narrow numbers times scales, each computes
    them as it reads, so that a KV cache is never widened as a whole.
    """
    for node in partition.nodes if context.optimize else ():
        parts = scaled_parts(node)
        if not parts or not all(map(partition.is_unassigned, members := [node, parts[0]])):
            continue
        uses = list(partition.uses(node))
        are_attentions = all(
            isinstance(user.op, Attention) and user.operands[0] is not x for user, x in uses
        )
        stay_inside = len(parts[0].users) == 1 and partition.needed_in_memory.isdisjoint(members)
        if are_attentions and stay_inside:
            for user in sorted((user for user, _ in uses), key=partition.time, reverse=True):
                for member in members:
                    partition.add(partition.owner[user], member)


def store_images(partition: Partition) -> None:
    """A convolution or a pool reads each pixel's channels side by side. A view that has them
    otherwise, or an image that is generated, is stored first.
    """
    images = []
    for node in filter(slides_over_image, partition.nodes):
        x = node.operands[0]
        x = x.operands[0] if isinstance(x.op, ops.Windows) else x
        images.append(x.operands[0] if isinstance(x.op, ops.Pad) and x in partition.owner else x)
    while image := next((x for x in images if not _has_whole_pixels(partition, x)), None):
        partition.needed_in_memory.add(before_reshapes(image))


def _has_whole_pixels(partition: Partition, node: Node) -> bool:
    index = coordinates("i", node.shape)
    channel = index[-1]
    while partition.is_free(node) and node not in partition.needed_in_memory:
        if not isinstance(node.op, ops.View):
            return isinstance(node.op, Widen)  # Only those that can read it are given one.
        index = node.op.source_index(index, node.operands[0].shape)
        (node,) = node.operands
    linear = split_linear(flatten(index, node.shape), channel)
    return channel == 0 or 0 in node.shape or (linear is not None and linear[1] == 1)


def _is_image_of(user: Node, pad: Node, operand: Node) -> bool:
    """Whether `user`, whose `operand` leads to `pad`, slides over just that."""
    if not slides_over_image(user) or operand in user.operands[1:]:
        return False
    return pad is (operand.operands[0] if isinstance(operand.op, ops.Windows) else operand)


def _siblings(partition: Partition, node: Node) -> list[Node]:
    """Matmuls of one A with different weights, which can share its trip through the cache."""

    def is_sibling(other: Node) -> bool:
        if not _reads_a_alike(other.op, node.op) or other in partition.owner:
            return False
        a, b = other.operands
        return a is node.operands[0] and b is not a and not any(partition.producers(other, [a]))

    if not is_sibling(node):
        return [node]
    found = sorted(filter(is_sibling, node.operands[0].users), key=partition.place.__getitem__)
    return found[:MOST_SIBLINGS]


def _reads_a_alike(op: Op, other: Op) -> bool:
    if not (isinstance(op, Product) and isinstance(other, Product)):
        return False
    return op.dtype == other.dtype and op.plan.reads_a_like(other.plan)


def _best_group(partition: Partition, products: Sequence[Node], context: Context) -> list[Node]:
    """The longest epilogue among those that leave the fewest tensors to store."""
    followers = _followers(partition, products, context)
    best: list[Node] = []
    fewest = math.inf
    for count in range(len(followers) + 1):
        members = [*products, *followers[:count]]
        stored = sum(
            x in partition.graph.outputs or not x.users.keys() <= set(members) for x in members
        )
        if stored <= fewest and _time_for(partition, members) is not None:
            best, fewest = members, stored
    return best


def _followers(partition: Partition, products: Sequence[Node], context: Context) -> list[Node]:
    """Nodes whose every element comes from one element of the products, in the graph's order."""
    places: dict[Node, Index] = {node: coordinates("i", node.shape) for node in products}
    origins = {node: node.shape for node in products}
    swapped: set[Node] = set()
    pending = sorted({partition.place[user] for node in products for user in node.users})
    deadline = math.inf
    while pending and len(places) < MOST_MEMBERS:
        node = partition.nodes[heapq.heappop(pending)]
        inside = [x for x in node.operands if x in places]
        place = follow(node, places) if node not in partition.owner else None
        fits = place is not None and len({origins[x] for x in inside}) == 1
        # Arithmetic after a swap would read its other operands across their rows.
        fits = fits and (only_reshapes(node) or swapped.isdisjoint(inside))
        if fits and isinstance(node.op, ops.Transpose):
            fits = context.target.absorbs_transpose(node.op.permutation, Position.RESULT)
        others = partition.producers(node, places)
        if (
            place is None
            or not fits
            or any(x in places or partition.time(x) >= deadline for x in others)
        ):
            deadline = min(deadline, _first_use(partition, node))
            continue
        places[node], origins[node] = place, origins[inside[0]]
        is_swap = isinstance(node.op, ops.Transpose) and not keeps_rows(node.op.permutation)
        if is_swap or swapped.intersection(inside):
            swapped.add(node)
        for user in node.users:
            if partition.place[user] not in pending:
                heapq.heappush(pending, partition.place[user])
    return [node for node in places if node not in products]


def _first_use(partition: Partition, node: Node) -> float:
    if not partition.is_free(node):
        return partition.time(node)
    return min((partition.time(user) for user, _ in partition.uses(node)), default=math.inf)


def _time_for(partition: Partition, members: Sequence[Node]) -> float | None:
    """A time at which `members` can run together, if there is one."""
    inside = set(members)
    producers = {x for node in members for x in partition.producers(node, inside)}
    anchors = filter(kernel_with_epilogue, members)
    reads_own_result = any(x in inside for node in anchors for x in node.operands)
    if reads_own_result or producers & inside:
        return None
    after = max(map(partition.time, producers), default=-1)
    consumers = (user for node in members for user, _ in partition.uses(node, inside))
    before = min(map(partition.time, consumers), default=math.inf)
    latest = max(partition.place[node] for node in members)
    if after >= before:
        return None
    return latest if after < latest < before else (after + min(before, after + 1)) / 2
