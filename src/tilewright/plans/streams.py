"""The kernels of a model with state: products that streams share, and attention over pages."""

from tilewright.ir import ops
from tilewright.ir.access import variables
from tilewright.ir.graph import Node
from tilewright.ir.indexing import Index, coordinates
from tilewright.ir.sizes import Size
from tilewright.plans.kernels import AttentionKernel, MatMulKernel
from tilewright.records import record


class JointMatMulKernel(MatMulKernel):
    """Its weights are constants, so one launch can multiply the rows of several streams."""

    emitter = "products.matmul:launch_joint_matmul"


@record
class PagedAttentionKernel(AttentionKernel):
    """With few queries, it reads caches that are in pages where they lie."""

    caches: tuple[tuple[int, int], ...] = ()
    """The position of each among the operands, and its axis of keys."""


def first_key(cache: Node, axis: int, attention: Node) -> Size | None:
    """The position in a cache of key 0, if each head reads one lane of it, a position a key."""
    if not (way := _way_to(attention, cache)):
        return None
    *_, key, column = wanted = coordinates("read", way[-1].shape)
    index = _source_index(way, wanted)
    if not {key, column}.isdisjoint(variables(index[:axis])) or key in variables(index[axis + 1 :]):
        return None
    return None if variables((index[axis] - key,)) else index[axis] - key


def corner_of(cache: Node, attention: Node, head: Index) -> Index:
    """The element of a cache at which the keys or the values of a head start."""
    return _source_index(_way_to(attention, cache), (*head, 0, 0))


def _way_to(attention: Node, cache: Node) -> list[Node]:
    """From an input to the keys or values. It is empty unless that is its only use, and simple."""
    way = [cache]
    while len(way[-1].users) == 1 and attention not in way[-1].users:
        way += way[-1].users
        if not isinstance(way[-1].op, ops.View | ops.Pointwise):
            return []
    places = [i for i, x in enumerate(attention.operands) if x is way[-1]]
    return way if places in ([1], [2]) and len(way[-1].users) == 1 else []


def _source_index(way: list[Node], index: Index) -> Index:
    for node in reversed(way):
        if isinstance(node.op, ops.View):
            index = node.op.source_index(index, node.operands[0].shape)
    return index
