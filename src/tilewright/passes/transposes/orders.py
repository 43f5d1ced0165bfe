"""Which orders of a node's axes differ in memory, and how views pass a demand for one on."""

from tilewright.ir import ops
from tilewright.ir.axes import Order, permute, places
from tilewright.ir.graph import Node


def identity(node: Node) -> Order:
    return tuple(range(node.rank))


def long_order(node: Node, order: Order) -> list[int]:
    """`order` without the axes of size 1, whose place makes no difference in memory."""
    return [axis for axis in order if node.shape[axis] != 1]


def is_free(node: Node, have: Order, want: Order) -> bool:
    """Whether going from one order of `node` to another moves nothing during the run."""
    if have == want or isinstance(node.op, ops.Constant):
        return True
    return long_order(node, have) == long_order(node, want)


def is_transparent(node: Node) -> bool:
    """Transposes and broadcasts have no layout of their own: they only pass a demand on."""
    return isinstance(node.op, (ops.Transpose, ops.Broadcast))


def operand_order(view: Node, order: Order) -> Order:
    """What a transparent node needs of its operand, to come out in `order`."""
    match view.op:
        case ops.Transpose(permutation):
            return permute(permutation, order)
        case ops.Broadcast(axes=axes):
            return places([axis for axis in order if axis in axes], axes)
    return order


def unsqueezed_order(op: ops.Broadcast, order: Order) -> Order:
    """`order` of the operand as one of the result. A new axis stays before its neighbour."""
    starts = [0, *(axis + 1 for axis in op.axes)]
    moved = (axis for i in order for axis in range(starts[i], starts[i + 1]))
    return (*moved, *range(starts[-1], len(op.shape)))


def origin(node: Node, order: Order) -> tuple[Node, Order]:
    """The value behind the transparent nodes, and its order that gives `node` in `order`."""
    while is_transparent(node):
        node, order = node.operands[0], operand_order(node, order)
    return node, order
