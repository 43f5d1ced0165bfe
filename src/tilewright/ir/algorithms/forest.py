"""Decision trees, as one op on tables.

A place in a tree is one integer, a *link*. A negative link is the complement of a leaf's number.
Any other holds, from its lowest bit up: two flags, the feature to test, and a branch's number. A
branch is three such integers: the bits of a threshold, and the links to follow if the test holds
and if it fails. So a step takes three loads, and a walk's whole state fits one lane of a vector.
"""

import numpy as np

from tilewright.ir import ops
from tilewright.ir.builder import Builder
from tilewright.ir.dtypes import F32, F64, I32, I64, Array
from tilewright.ir.functions import Combiner
from tilewright.ir.graph import Node, Op, TensorType, expect
from tilewright.records import record

NAN_HOLDS = 1
"""The flag for a test that NaN passes."""

EQUALITY = 2
"""The flag for a test that is `x == threshold`. Without it, the test is `x <= threshold`."""

FLAG_BITS = 2


def blank(combiner: Combiner) -> float:
    """What changes nothing that it is combined with. Only a sum of -0.0 alone is -0.0."""
    return float(combiner.identity(F64)) or -0.0


@record
class Forest(Op):
    """`forest(x, roots, branches, leaves, columns)` sends each row of `x` down every tree.

    Where a tree ends at leaf `i`, `leaves[i]` is combined into the result from `columns[i]` on.
    Trees are combined in their order, so a row's result depends on that row alone. What no leaf
    has touched is left `blank`.
    """

    combiner: Combiner
    targets: int
    depth: int
    """The most branches on any path."""
    feature_bits: int
    flags: int
    """Those that any link has."""

    def infer(self, *operands: TensorType) -> TensorType:
        x, roots, branches, leaves, _ = operands
        fits = x.rank == 2 and (x.dtype, branches.dtype) in ((F32, I32), (F64, I64))
        expect(fits and roots.dtype == branches.dtype, f"{x} does not fit trees of {branches}")
        return TensorType(leaves.dtype, (x.shape[0], self.targets))

    def evaluate(self, *operands: Array) -> Array:
        x, roots, branches, leaves, columns = operands
        thresholds = branches.view(f"f{branches.itemsize}")[:, 0]
        totals = np.full((len(x), self.targets), blank(self.combiner), leaves.dtype)
        for root in roots:
            links = np.full(len(x), root)
            while (rows := np.flatnonzero(links >= 0)).size:
                link = links[rows]
                branch, feature = np.divmod(link >> FLAG_BITS, 1 << self.feature_bits)
                value, threshold = x[rows, feature], thresholds[branch]
                holds = np.where(link & EQUALITY, value == threshold, value <= threshold)
                holds |= np.isnan(value) & (link & NAN_HOLDS != 0)
                links[rows] = branches[branch, np.where(holds, 1, 2)]
            part = np.arange(len(x))[:, None], columns[~links, None] + np.arange(leaves.shape[1])
            totals[part] = self.combiner.ufunc(totals[part], leaves[~links])
        return totals


@record
class Trees:
    """The tests of a forest, a branch to a row.

    A root or a child is a branch's number, or the complement of a leaf's.
    """

    roots: Array
    features: Array
    thresholds: Array
    flags: Array
    children: Array
    """For a test that holds, and for one that fails."""

    def depth(self) -> int:
        """Peels off the branches that nothing leads to, until none is left."""
        count = len(self.children)
        parents = np.bincount(self.children[self.children >= 0], minlength=count)
        level, depth = np.flatnonzero(parents == 0), 0
        while level.size:
            below = self.children[level]
            below, arrivals = np.unique(below[below >= 0], return_counts=True)
            parents[below] -= arrivals
            level, depth = below[parents[below] == 0], depth + 1
        expect(not parents.any(), "the branches of a tree form a cycle")
        return depth


def emit_forest(
    b: Builder,
    x: Node,
    trees: Trees,
    leaves: Array,
    columns: Array,
    targets: int,
    combiner: Combiner = Combiner.SUM,
) -> Node:
    """`x` is a matrix of the thresholds' dtype. The rest is as for `Forest`."""
    expect(bool((trees.features >= 0).all()), "a tree tests a negative feature")
    used, ranks = np.unique(trees.features, return_inverse=True)
    span, features = int(used.max(initial=0)) + 1, trees.features
    b.require_at_most(span, x.shape[1], "the trees need <0> features, but there are <1>")
    if span > 4 * len(used) + 64:  # Rows are copied for the walk, so few of many are picked first.
        x, span, features = b.take(x, b.constant(used), 1), len(used), ranks
    feature_bits = (span - 1).bit_length()
    tests = np.arange(len(features)) << feature_bits | features
    links = tests << FLAG_BITS | trees.flags
    # Links must fit 31 bits, and so must the offsets of branches in bytes.
    is_narrow = x.dtype == F32 and len(links) << max(feature_bits + FLAG_BITS, 4) < 1 << 31
    real, word = (F32, I32) if is_narrow else (F64, I64)

    def linked(places: Array) -> Array:
        result = places.astype(word)
        result[places >= 0] = links[places[places >= 0]]
        return result

    # A walk that has ended goes on reading the first branch, so there must be one.
    branches = np.zeros((max(len(links), 1), 3), word)
    branches[: len(links), 0] = trees.thresholds.astype(real).view(word)
    branches[: len(links), 1:] = linked(trees.children)
    flags = int(np.bitwise_or.reduce(trees.flags))
    op = Forest(combiner, targets, trees.depth(), feature_bits, flags)
    tables = (linked(trees.roots), branches, leaves, columns.astype(I32))
    # `Builder.constant` would make a broadcast of a uniform table, and the kernel needs memory.
    stored = (b.emit(ops.Constant(table)) for table in tables)
    return b.emit(op, b.cast(b.slice(x, 1, 0, span), real), *stored)
