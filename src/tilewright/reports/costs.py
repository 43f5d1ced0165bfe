"""The arithmetic and the memory traffic of a kernel, counted from its body."""

from tilewright.ir import ops
from tilewright.ir.composites import Composite, Normalizer
from tilewright.ir.graph import Graph, Node, Sources, TensorType
from tilewright.ir.quantization import Dequantize, Quantize
from tilewright.ir.sizes import Size, estimate, minimum
from tilewright.plans.kernels import kernel_around

_SELECTING = (ops.Gather, ops.Slice, ops.Windows)
_ONE_FOR_ONE = (*_SELECTING, ops.View, ops.Pointwise, ops.Concat, ops.Pad, Quantize, Dequantize)
"""An element of their result needs at most one element of each operand."""


def cost_of(body: Graph) -> tuple[Size, Size]:
    """Operations and bytes. What a gather or a slice passes over is neither read nor computed."""
    used = _elements_used(body)
    nbytes = sum(TensorType(x.dtype, (used[x],)).nbytes for x in [*body.inputs, *body.outputs])
    return sum(_flops(node, count) for node, count in used.items()), nbytes


def chief_sources(kernel: Node) -> Sources:
    """A kernel's sources, starting with those of the op that does the most."""
    assert isinstance(kernel.op, ops.Kernel)
    used = _elements_used(kernel.op.body)
    chief = max(used, key=lambda node: estimate(_flops(node, used[node])))
    return tuple(sorted(kernel.sources, key=lambda name: name not in chief.sources))


def _elements_used(body: Graph) -> dict[Node, Size]:
    """For each node, a bound on how many of its elements the outputs depend on."""
    used: dict[Node, Size] = {}
    for node in reversed(body.nodes()):
        users = [user for user in node.users if user in used]
        if node in body.outputs or any(_uses_all(user, used[user]) for user in users):
            used[node] = node.type.count
        else:
            used[node] = minimum(node.type.count, sum(used[user] for user in users))
    return {**dict.fromkeys(body.inputs, 0), **used}


def _uses_all(node: Node, count: Size) -> bool:
    """Whether `count` elements of a node need the whole of its operands."""
    if not isinstance(node.op, _ONE_FOR_ONE):
        return True
    return count == node.type.count and not isinstance(node.op, _SELECTING)


def _flops(node: Node, count: Size) -> Size:
    operands = node.operands
    if (kernel := kernel_around(node)) and (flops := kernel.flops(node, count)) is not None:
        return flops
    match node.op:
        case Normalizer():
            return 4 * count
        case ops.Reduce() | ops.Scan():
            return operands[0].type.count
        case ops.Pointwise() | Composite():
            return count
    return 0
