"""Follows a batch's items and positions through an op that treats each token alone."""

from tilewright.ir import ops
from tilewright.ir.access import through_views, variables
from tilewright.ir.composites import Attention
from tilewright.ir.graph import Node
from tilewright.ir.indexing import Index
from tilewright.ir.ragged import Digit, Tokens
from tilewright.ir.sizes import Shape, product
from tilewright.passes.slices.cuts import is_repeated


def in_result(node: Node, slot: int, tokens: Tokens) -> Tokens | None:
    """Where the tokens of an operand end up, if they stay apart."""
    if isinstance(node.op, ops.Reshape):
        return _reshaped(tokens, node.operands[0].shape, node.shape)
    axes = None if isinstance(node.op, Attention) else node.axis_map()
    if axes is None:
        return None
    partners = [axes.operands[slot][x.axis] for x in tokens.digits]
    return Tokens.of(
        None if axis is None or axis in axes.mixed else x._replace(axis=axis)
        for x, axis in zip(tokens.digits, partners, strict=True)
    )


def in_operands(node: Node, tokens: Tokens) -> dict[int, Tokens] | None:
    """By operand, the tokens that make those of the result. None if those are not made apart.

    The other operands are the same for all tokens, as weights are.
    """
    if isinstance(node.op, ops.Reshape):
        found = _reshaped(tokens, node.shape, node.operands[0].shape)
        return found and {0: found}
    axes = node.axis_map()
    if axes is None or any(x.axis in axes.mixed for x in tokens.digits):
        return None
    operands = {}
    for slot, (operand, partners) in enumerate(zip(node.operands, axes.operands, strict=True)):
        own = [x._replace(axis=partners.index(x.axis)) for x in tokens.digits if x.axis in partners]
        if len(own) == len(tokens.digits) and (whole := Tokens.of(own)):
            operands[slot] = whole
        elif not all(is_spread(operand, x.axis) for x in own):
            return None
    return operands or None


def made_from(node: Node, tokens: Tokens) -> set[Node]:
    """The values that `node` follows from token by token, but for what is only broadcast."""
    found, pending = set[Node](), [(node, tokens)]
    while pending:
        node, tokens = pending.pop()
        if node not in found:
            found.add(node)
            operands = None if isinstance(node.op, Attention) else in_operands(node, tokens)
            pending += [(node.operands[slot], own) for slot, own in (operands or {}).items()]
    return {x for x in found if not isinstance(x.op, ops.Broadcast)}


def is_spread(node: Node, axis: int) -> bool:
    return isinstance(node.op, ops.Broadcast) and is_repeated(node, axis)


def varying_axes(node: Node, index: Index, own: Index) -> set[int]:
    """The entries of `own` that the element at `index`, which is made of them, may depend on."""
    used = variables(through_views(node, index)[1])
    return {axis for axis, variable in enumerate(own) if variable in used}


def _reshaped(tokens: Tokens, before: Shape, after: Shape) -> Tokens | None:
    def moved(digit: Digit) -> Digit | None:
        stride = digit.inner * product(before[digit.axis + 1 :])
        for axis, size in enumerate(after):
            behind = product(after[axis + 1 :])
            if stride % behind == 0 and size % (digit.size * (inner := stride // behind)) == 0:
                return Digit(axis, digit.size, inner)
        return None

    return None if 0 in before else Tokens.of(map(moved, tokens.digits))
