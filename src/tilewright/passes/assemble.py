"""Takes a concat out of its kernel, if producers can write their parts straight into it.

A `Concat` outside any kernel costs nothing: it only tells bufferization where its operands live.
Each other part gets a kernel of its own.
"""

from collections import Counter

from tilewright.ir import ops
from tilewright.ir.access import before_reshapes, only_reshapes
from tilewright.ir.builder import Builder
from tilewright.ir.graph import Graph, Node
from tilewright.ir.kernels import Description
from tilewright.ir.sizes import estimate, product, symbols_in
from tilewright.passes.context import Context
from tilewright.passes.tokenize.loops import kind_of_nest
from tilewright.plans.kernels import LoopKernel

SHORTEST_ROW = 64
"""In bytes. Parts with shorter rows would share cache lines, and not fill a vector."""

BYTES_PER_LAUNCH = 1 << 16
"""Copying this much takes about as long as one more launch."""


def _takes_pitch(kernel: Description) -> bool:
    """Whether it can leave gaps between the rows of a result."""
    return kernel.has_epilogue or isinstance(kernel, LoopKernel)


class PartWriters:
    """Says which values of a graph of kernels can be made inside a concat."""

    def __init__(self, graph: Graph) -> None:
        self._late = graph.binders.keys()
        self._outputs = set(map(before_reshapes, graph.outputs))
        readers = (node for node in graph.nodes() if not only_reshapes(node))
        self._reads = Counter(before_reshapes(x) for node in readers for x in node.operands)

    def row_axis(self, concat: Node, position: int, value: Node) -> int | None:
        """The axis of `value`'s owner at which its rows start, if it can be that part."""
        assert isinstance(concat.op, ops.Concat)
        value, axis = before_reshapes(value), concat.op.axis
        producer = value.operands[0].op if isinstance(value.op, ops.Result) else value.op
        # A size that is bound during the run may come later than the producer.
        if value in self._outputs or not self._late.isdisjoint(symbols_in(concat.shape)):
            return None
        if product(concat.shape[:axis]) == 1:
            return 0 if isinstance(producer, ops.Kernel | ops.Concat) else None
        takes_pitch = isinstance(producer, ops.Kernel) and _takes_pitch(producer.description)
        if not takes_pitch or self._reads[value] > 1:  # Operands must be dense.
            return None
        row = product(concat.operands[position].shape[axis:])
        return next((i for i in range(1, value.rank) if product(value.shape[i:]) == row), None)


def assemble_concats(graph: Graph, context: Context) -> None:
    kernels = [(node, concat) for node in graph.nodes() if (concat := _concat_of(node))]
    if not kernels:
        return
    writers, taken = PartWriters(graph), set[Node]()
    for node, concat in kernels:
        made = {
            position: value
            for position, value in _stored_parts(node, concat).items()
            if before_reshapes(value) not in taken
            and writers.row_axis(concat, position, value) is not None
        }
        saved = sum(estimate(value.type.nbytes) for value in made.values())
        further_launches = len(concat.operands) - len(made) - 1
        if made and saved >= further_launches * BYTES_PER_LAUNCH:
            taken.update(map(before_reshapes, made.values()))
            _take_out(graph, node, concat, made)
    graph.sweep()


def _concat_of(node: Node) -> Node | None:
    """The concat that is a kernel's only result, if its parts are worth writing apart."""
    if not isinstance(node.op, ops.Kernel) or len(node.op.body.outputs) > 1:
        return None
    concat = before_reshapes(node.op.body.outputs[0])
    if not isinstance(concat.op, ops.Concat) or not isinstance(node.op.description, LoopKernel):
        return None
    axis = concat.op.axis
    shortest = min(estimate(product(x.shape[axis:])) for x in concat.operands)
    is_dense = product(concat.shape[:axis]) == 1
    return concat if is_dense or shortest * concat.dtype.itemsize >= SHORTEST_ROW else None


def _stored_parts(node: Node, concat: Node) -> dict[int, Node]:
    """By their position in the concat, the kernel's operands that it does nothing but copy."""
    assert isinstance(node.op, ops.Kernel)
    body = node.op.body
    outer = dict(zip(body.inputs, node.operands, strict=True))
    readers = (x for x in body.nodes() if not only_reshapes(x))
    reads = Counter(
        before_reshapes(outer[before_reshapes(y)])
        for x in readers
        for y in x.operands
        if before_reshapes(y) in outer
    )
    parts = {
        i: outer[before_reshapes(x)]
        for i, x in enumerate(concat.operands)
        if before_reshapes(x) in outer
    }
    return {position: x for position, x in parts.items() if reads[before_reshapes(x)] == 1}


def _take_out(graph: Graph, node: Node, concat: Node, made: dict[int, Node]) -> None:
    def reshaped(x: Node, like: Node) -> Node:
        return x if x.type == like.type else graph.add(ops.Reshape(like.shape), [x], node.sources)

    parts = [
        reshaped(made[position], part) if position in made else _kernel_for(graph, node, part)
        for position, part in enumerate(concat.operands)
    ]
    (result,) = node.users
    graph.replace(result, reshaped(graph.add(concat.op, parts, node.sources), result))


def _kernel_for(graph: Graph, node: Node, part: Node) -> Node:
    """Adds a kernel that computes only `part` of the body of `node`, and gives its result."""
    b, copies, operands = Builder(), dict[Node, Node](), []

    def copied(x: Node) -> Node:
        if x not in copies and isinstance(x.op, ops.Input):
            operands.append(node.operands[x.op.position])
            copies[x] = b.input(x.dtype, x.shape)
        elif x not in copies:
            copies[x] = b.graph.add(x.op, [copied(y) for y in x.operands], x.sources)
        return copies[x]

    body = b.finish(copied(part))
    kind = kind_of_nest([x for x in copies if x.operands])
    (result,) = Builder(graph, node.sources).results(
        ops.Kernel(LoopKernel(), kind, body), *operands
    )
    return result
