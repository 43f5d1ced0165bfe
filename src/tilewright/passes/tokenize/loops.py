"""Fuses pointwise ops, data movement and reductions into loop nests, from the outputs back.

A node joins its earliest consumer if that computes none of its elements many times over. Since
every other consumer runs later, this never forms a cycle. `costs` says when gathers should not.
"""

from dataclasses import dataclass, field, replace

from tilewright.ir import ops
from tilewright.ir.access import is_swept, kept_part, only_reshapes, operand_indices, variables
from tilewright.ir.builder import MOST_PARTS
from tilewright.ir.composites import Normalizer
from tilewright.ir.folding import scalar_of
from tilewright.ir.graph import Node
from tilewright.ir.indexing import Index, coordinates
from tilewright.ir.scaled import Narrow
from tilewright.ir.sizes import Shape, Size, Symbol, estimate, known_le, product
from tilewright.passes.context import Context
from tilewright.passes.tokenize.costs import gathers_faster_apart, last_variable
from tilewright.passes.tokenize.partition import MOST_MEMBERS, Group, Partition, is_stored
from tilewright.plans.kernels import LoopKernel, TransposeKernel, kernel_around
from tilewright.records import record
from tilewright.targets import Target

LONGEST_ROW = 1 << 16
"""A row is one thread's work, so a longer one is better reduced by a kernel of its own."""

MOST_ACCESSES = 4


@record
class Access:
    """An element that a loop nest needs, in terms of the nest's own index."""

    index: Index | None
    repeated: bool = False
    """Whether a broadcast or a window asks for it in several trips."""
    conditional: bool = False
    """Whether it is needed only within one part of a concat or a pad."""


@dataclass
class Nest:
    group: Group
    shape: Shape
    accesses: dict[Node, set[Access]] = field(default_factory=dict)
    row: frozenset[Symbol] | None = None
    """The variables that its reductions keep."""

    @property
    def index(self) -> Index:
        return coordinates("i", self.shape)

    def lane(self, index: Index) -> Size:
        """The variable along which vectors run, where an element at `index` is computed."""
        for node in self.group.members if is_swept(index) else ():
            if isinstance(node.op, ops.Reduce | Normalizer):
                for _, inner in operand_indices(node, coordinates("i", node.shape)):
                    last = last_variable(inner or ())
                    if is_swept((last,)) and last in variables(index):
                        return last
        return last_variable(self.index)


def group_loops(partition: Partition, context: Context) -> None:
    nests: dict[Group | None, Nest] = {}
    for node in reversed(partition.nodes):
        needed = node in partition.needed_in_memory
        if not partition.is_unassigned(node) or (partition.is_free(node) and not needed):
            continue
        if described := kernel_around(node):
            group = partition.group_of_one(described((node,)), node)
            if isinstance(node.op, Narrow):  # It takes whole rows, which it may as well compute.
                nest = nests[group] = Nest(group, node.operands[0].shape)
                nest.accesses[node], nest.row = {Access(nest.index)}, variables(nest.index[:-1])
            continue
        consumers = sorted((user for user, _ in partition.uses(node)), key=partition.time)
        first = nests.get(partition.owner.get(consumers[0])) if consumers else None
        if context.optimize and first and not partition.is_free(node):
            leaves = needed or any(partition.owner.get(x) is not first.group for x in consumers)
            if _joins(partition, first, node, leaves, context.target):
                continue
        group = partition.group_of_one(LoopKernel(), node)
        nest = nests[group] = Nest(group, node.shape)
        nest.accesses[node] = {Access(nest.index)}
        nest.row = _row_variables(node, nest.index)
    for nest in nests.values():
        group = nest.group
        if isinstance(group.description, LoopKernel) or len(group.members) > 1:
            group.kind = kind_of_nest(group.members)
        if len(group.members) == 1 and isinstance(group.members[0].op, ops.Transpose):
            group.description = TransposeKernel(tuple(group.members))


def kind_of_nest(members: list[Node]) -> str:
    if any(isinstance(node.op, ops.Reduce | Normalizer) for node in members):
        return "reduce"
    if members and all(isinstance(node.op, ops.Transpose) for node in members):
        return "transpose"
    moves = ops.View | ops.Concat | ops.Pad | ops.Gather
    return "copy" if all(isinstance(node.op, moves) for node in members) else "elementwise"


def _row_variables(node: Node, index: Index) -> frozenset[Symbol] | None:
    if isinstance(node.op, Normalizer):
        return variables(kept_part(index, node.op.axes))
    return variables(index) if isinstance(node.op, ops.Reduce) else None


def _accesses(partition: Partition, nest: Nest, node: Node) -> set[Access]:
    found = set()
    for user in node.users:
        outer = nest.accesses.get(user, set())
        if partition.is_free(user):
            outer = _accesses(partition, nest, user)
        repeats = isinstance(user.op, ops.Broadcast | ops.Windows) and not only_reshapes(user)
        for access in outer:
            if access.index is None:
                return {access}
            if isinstance(user.op, ops.Reduce):
                access = replace(access, repeated=False)
            conditional = access.conditional or isinstance(user.op, ops.Concat | ops.Pad)
            assert access.index is not None
            for operand, index in operand_indices(user, access.index):
                if operand is node:
                    found.add(Access(index, access.repeated or repeats, conditional))
    return found


def _joins(partition: Partition, nest: Nest, node: Node, leaves: bool, target: Target) -> bool:
    """Adds `node` to the nest if it fits. One that `leaves` it is stored as a further output."""
    accesses = _accesses(partition, nest, node)
    indices = [access.index for access in accesses if access.index is not None]
    if (
        len(nest.group.members) >= MOST_MEMBERS
        or not len(accesses) == len(indices) <= MOST_ACCESSES
    ):
        return False
    if isinstance(node.op, ops.Concat) and _parts([*nest.group.members, node]) > MOST_PARTS:
        return False
    if leaves:
        if node.shape != nest.shape:
            return False
        accesses.add(Access(nest.index))
        indices.append(nest.index)
    is_cheap = isinstance(node.op, ops.Cast) or (
        isinstance(node.op, ops.Elementwise) and not node.op.function.costly
    )
    copies = MOST_ACCESSES if _adds_lines(node) else 2 if is_cheap else 1
    if len({index for index in indices if not is_swept(index)}) > copies:
        return False
    if isinstance(node.op, ops.Reduce | Normalizer):
        if any(access.conditional for access in accesses) or not _shares_rows(nest, node, indices):
            return False
    elif any(access.repeated for access in accesses) and not (is_cheap and _reads_one_input(node)):
        once_a_row = all(_is_row(nest, index, node.shape) for index in indices)
        if not (once_a_row and _follows_reduction(node)):
            return False
    if any(gathers_faster_apart(partition, target, node, x, nest.lane(x)) for x in indices):
        return False
    nest.accesses[node] = accesses
    partition.add(nest.group, node)
    return True


def _adds_lines(node: Node) -> bool:
    """Whether it pads an input with whole lines, which costs a load only a branch."""
    is_pad = isinstance(node.op, ops.Pad) and is_stored(node.operands[0])
    return is_pad and node.shape[-1] == node.operands[0].shape[-1]


def _parts(nodes: list[Node]) -> int:
    return sum(len(node.operands) for node in nodes if isinstance(node.op, ops.Concat))


def _reads_one_input(node: Node) -> bool:
    """Then it adds one instruction to a load, which is cheaper to repeat than to store."""
    tensors = [x for x in node.operands if scalar_of(x) is None]
    while len(tensors) == 1 and isinstance(tensors[0].op, ops.View):
        tensors = list(tensors[0].operands)
    return len(tensors) == 1 and is_stored(tensors[0])


def _shares_rows(nest: Nest, node: Node, indices: list[Index]) -> bool:
    """Whether the reduction can run once for each row of the nest. If so, that fixes its rows."""
    axes = node.op.axes if isinstance(node.op, Normalizer) else ()
    row, *others = {kept_part(index, axes) for index in indices}
    if others or not _is_row(nest, row, kept_part(node.shape, axes)):
        return False
    nest.row = variables(row)
    return True


def _is_row(nest: Nest, index: Index, shape: Shape) -> bool:
    """Whether looping over the variables of `index` visits no element of `shape` twice."""
    kept = variables(index)
    if is_swept(index) or nest.row not in (None, kept):
        return False
    sizes = list(zip(nest.index, nest.shape, strict=True))
    rest = product(size for variable, size in sizes if variable not in kept)
    visits = product(size for variable, size in sizes if variable in kept)
    return known_le(visits, product(shape)) and (
        nest.row is not None or estimate(rest) <= LONGEST_ROW
    )


def _follows_reduction(node: Node, depth: int = 6) -> bool:
    if isinstance(node.op, ops.Reduce):
        return True
    passes_through = isinstance(node.op, ops.Pointwise) or only_reshapes(node)
    return (
        passes_through
        and depth > 0
        and any(_follows_reduction(x, depth - 1) for x in node.operands)
    )
