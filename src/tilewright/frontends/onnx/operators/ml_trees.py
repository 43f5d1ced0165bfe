"""Tree ensembles. The old operators and the new one differ only in how they list their nodes."""

import numpy as np

from tilewright.errors import UnsupportedError
from tilewright.frontends.onnx.node import OnnxNode
from tilewright.frontends.onnx.operators.ml_scores import (
    ML,
    TRANSFORMS,
    bare_labels,
    best,
    both_classes,
    class_labels,
    exceeds,
    integers,
    label_at,
    reals,
    rows_of,
    transform_of,
    transformed,
)
from tilewright.frontends.onnx.registry import Values, operator
from tilewright.ir import functions as fn
from tilewright.ir import ops
from tilewright.ir.algorithms.forest import EQUALITY, NAN_HOLDS, Trees, blank, emit_forest
from tilewright.ir.builder import Builder
from tilewright.ir.dtypes import F32, F64, I64, Array, DType
from tilewright.ir.functions import Combiner
from tilewright.ir.graph import Node, expect
from tilewright.records import record

LEQ, LT, GTE, GT, EQ, NEQ, MEMBER, LEAF = range(8)
_MODES = {
    **{f"BRANCH_{name}": i for i, name in enumerate(["LEQ", "LT", "GTE", "GT", "EQ", "NEQ"])},
    "LEAF": LEAF,
}
_AGGREGATES = {
    "SUM": Combiner.SUM,
    "AVERAGE": Combiner.SUM,
    "MIN": Combiner.MINIMUM,
    "MAX": Combiner.MAXIMUM,
}
_NUMBERED_AGGREGATES = ("AVERAGE", "SUM", "MIN", "MAX")

MOST_PADDING = 1 << 26
"""A leaf is stored as a run of targets. So many elements of all runs may be gaps."""


@record
class _Ensemble:
    """Each weight belongs to a leaf and a target. A leaf may have any number of them."""

    trees: Trees
    leaf_count: int
    leaves: Array
    targets: Array
    weights: Array

    def totals(self, b: Builder, x: Node, count: int, aggregate: str = "SUM") -> tuple[Node, Node]:
        """The `count` targets of each row, and which of them no leaf gave a weight. Those are 0."""
        fits = count > 0 and ((self.targets >= 0) & (self.targets < count)).all()
        expect(bool(fits), f"a leaf has a weight for none of the {count} targets")
        dtype, combiner = self.trees.thresholds.dtype, _AGGREGATES[aggregate]
        columns = np.full(self.leaf_count, count - 1)
        np.minimum.at(columns, self.leaves, self.targets)
        width = int((self.targets - columns[self.leaves]).max(initial=0)) + 1
        if self.leaf_count * width - self.weights.size > MOST_PADDING:
            raise UnsupportedError(f"{self.leaf_count} leaves are spread over {width} targets")
        columns = np.minimum(columns, count - width)
        table = np.full((self.leaf_count, width), blank(combiner), dtype)
        places = self.leaves, self.targets - columns[self.leaves]
        combiner.ufunc.at(table, places, self.weights.astype(dtype) + 0.0)  # -0.0 would be blank.
        totals = emit_forest(b, rows_of(b, x, dtype), self.trees, table, columns, count, combiner)
        nothing, bits = np.array(blank(combiner), dtype), np.dtype(f"i{dtype.itemsize}")
        if width == count and not (table.view(bits) == nothing.view(bits)).any():
            is_blank = b.constant(False)
        else:
            is_blank = b.apply(fn.EQ, b.emit(ops.Bitcast(bits), totals), int(nothing.view(bits)))
        totals = b.select(is_blank, 0, totals)
        return b.div(totals, len(self.trees.roots)) if aggregate == "AVERAGE" else totals, is_blank


def _expect_equal_lengths(prefix: str, *arrays: Array) -> None:
    expect(len({len(x) for x in arrays}) == 1, f"the attributes '{prefix}_*' differ in length")


def _nan_tracks(node: OnnxNode, count: int) -> Array:
    tracks = integers(node, "nodes_missing_value_tracks_true")
    return tracks != 0 if tracks.size else np.zeros(count, bool)


def _working_type(x: Node, thresholds: Array) -> DType:
    return F64 if F64 in (x.dtype, thresholds.dtype) else F32


def _normal_trees(
    roots: Array, features: Array, modes: Array, values: Array, nan_tracks: Array, children: Array
) -> Trees:
    """Writes every test as `x <= t` or `x == t`, with its children swapped if that negates it."""
    expect(roots.size > 0, "it has no tree")
    with np.errstate(all="ignore"):
        below = np.where(values == -np.inf, np.nan, np.nextafter(values, -np.inf))
    thresholds = np.where(np.isin(modes, (LT, GTE)), below, values)
    # Nothing is at least NaN, and nothing is at most NaN either, so those are not opposites.
    is_negated = (np.isin(modes, (GTE, GT)) & ~np.isnan(values)) | (modes == NEQ)
    nan_holds = (nan_tracks | (modes == NEQ)) != is_negated
    flags = nan_holds * NAN_HOLDS | np.isin(modes, (EQ, NEQ, MEMBER)) * EQUALITY
    children = np.where(is_negated[:, None], children[:, ::-1], children)
    return Trees(roots, features, thresholds.astype(values.dtype), flags, children)


def _old_ensemble(node: OnnxNode, prefix: str) -> _Ensemble:
    """Branches and leaves are in one list, named by their tree and their number within it."""
    trees, names, features, if_true, if_false = (
        integers(node, f"nodes_{name}ids")
        for name in ("tree", "node", "feature", "truenode", "falsenode")
    )
    modes = np.array([_MODES.get(mode, -1) for mode in node.texts("nodes_modes")], I64)
    expect(modes.size > 0 and modes.min() >= 0, f"each node's mode must be one of {list(_MODES)}")
    values, nan_tracks = reals(node, "nodes_values"), _nan_tracks(node, len(modes))
    _expect_equal_lengths(
        "nodes", trees, names, features, if_true, if_false, modes, values, nan_tracks
    )
    (tree_names, firsts), node_names = np.unique(trees, return_index=True), np.unique(names)

    def key(trees: Array, names: Array) -> Array:
        first = _positions(tree_names, trees) * len(node_names)
        return np.asarray(first + _positions(node_names, names))

    keys, rows = np.unique(key(trees, names), return_index=True)
    expect(len(keys) == len(names), "two nodes of a tree have the same number")
    is_leaf = modes == LEAF
    places = np.where(is_leaf, -np.cumsum(is_leaf), np.cumsum(~is_leaf) - 1)

    def place(trees: Array, names: Array) -> Array:
        return places[rows[_positions(keys, key(trees, names))]]

    own = ~is_leaf
    children = np.stack([place(trees[own], x[own]) for x in (if_true, if_false)], 1)
    tests = features[own], modes[own], values[own].astype(_working_type(node[0], values))
    normal = _normal_trees(places[np.sort(firsts)], *tests, nan_tracks[own], children)
    owners = [integers(node, f"{prefix}_{name}ids") for name in ("tree", "node")]
    targets, weights = integers(node, f"{prefix}_ids"), reals(node, f"{prefix}_weights")
    _expect_equal_lengths(prefix, *owners, targets, weights)
    leaves = ~place(*owners)
    kept = leaves >= 0  # Old converters also gave weights to branches.
    return _Ensemble(normal, int(is_leaf.sum()), leaves[kept], targets[kept], weights[kept])


def _positions(ordered: Array, wanted: Array) -> Array:
    found = np.minimum(np.searchsorted(ordered, wanted), len(ordered) - 1)
    expect(bool((ordered[found] == wanted).all()), "it refers to a node that no tree has")
    return found


def _base_values(node: OnnxNode, dtype: DType, *lengths: int) -> Array:
    base = reals(node, "base_values").astype(dtype)
    expect(base.size in (0, *lengths), f"it has {base.size} base values for {lengths[0]} targets")
    return base


@operator("TreeEnsembleRegressor", domain=ML)
def tree_ensemble_regressor(b: Builder, node: OnnxNode) -> Node:
    count, aggregate = node.integer("n_targets"), node.choice("aggregate_function", _AGGREGATES)
    totals, is_blank = _old_ensemble(node, "target").totals(b, node[0], count, aggregate)
    if (base := _base_values(node, totals.dtype, count)).size:
        totals = b.select(is_blank, 0, b.add(totals, b.constant(base)))
    return b.cast(transformed(b, totals, transform_of(node)), F32)


@operator("TreeEnsembleClassifier", domain=ML)
def tree_ensemble_classifier(b: Builder, node: OnnxNode) -> Values:
    labels, ensemble = class_labels(node, "classlabels_int64s"), _old_ensemble(node, "class")
    if labels.size <= 2:
        return _binary_classifier(b, node, ensemble, labels)
    scores, is_blank = ensemble.totals(b, node[0], labels.size)
    if (base := _base_values(node, scores.dtype, labels.size)).size:
        contest = scores = b.add(scores, b.constant(base))
    else:
        contest = b.select(is_blank, -np.inf, scores)
    scores = b.cast(transformed(b, scores, transform_of(node)), F32)
    return label_at(b, node, labels, best(b, contest)), scores


def _binary_classifier(b: Builder, node: OnnxNode, ensemble: _Ensemble, labels: Array) -> Values:
    """Converters give weights to the first class alone, and mean them for the second."""
    transform, scored = transform_of(node), set(ensemble.targets.tolist()) or {0}
    totals, _ = ensemble.totals(b, node[0], labels.size if scored != {0} else 1)
    base, first = _base_values(node, totals.dtype, labels.size, 1), b.slice(totals, 1, 0, 1)
    if 1 in scored and base.size == 2:
        deciding = b.add(first, float(base[1]))
        scores = b.concat([b.apply(fn.NEG, deciding) if 0 in scored else first, deciding], 1)
    else:
        deciding = first = b.add(first, float(base[0])) if base.size and 0 in scored else first
        scores = b.pad(first, [0, 0], [0, int(base.size == 2)])
        if 1 in scored:
            deciding = b.slice(totals, 1, 1, 1)
            scores = b.concat([first, deciding], 1)
    is_one_sided = labels.size == 2 and len(scored) == 1
    is_probability = is_one_sided and bool((ensemble.weights >= 0).all())
    is_second = exceeds(b, deciding, 0.5 if is_probability else 0)
    if scores.shape[1] == labels.size:
        scores = transformed(b, scores, transform)
    else:
        scores = both_classes(b, scores, transform, is_probability)
    labels = labels if is_one_sided else bare_labels(labels)
    return label_at(b, node, labels, is_second), b.cast(scores, F32)


@operator("TreeEnsemble", domain=ML)
def tree_ensemble(b: Builder, node: OnnxNode) -> Node:
    def numbered(name: str, choices: tuple[str, ...], default: int) -> str:
        number = node.integer(name, default)
        expect(0 <= number < len(choices), f"attribute '{name}' cannot be {number}")
        return choices[number]

    aggregate = numbered("aggregate_function", _NUMBERED_AGGREGATES, 1)
    totals, _ = _new_ensemble(node).totals(b, node[0], node.integer("n_targets"), aggregate)
    return b.cast(transformed(b, totals, numbered("post_transform", TRANSFORMS, 0)), node[0].dtype)


def _new_ensemble(node: OnnxNode) -> _Ensemble:
    modes, values, weights = (
        node.tensor(name).ravel() for name in ("nodes_modes", "nodes_splits", "leaf_weights")
    )
    features, targets = integers(node, "nodes_featureids"), integers(node, "leaf_targetids")
    names = [integers(node, f"nodes_{side}nodeids") for side in ("true", "false")]
    ends = [integers(node, f"nodes_{side}leafs") != 0 for side in ("true", "false")]
    nan_tracks, roots = _nan_tracks(node, len(modes)), integers(node, "tree_roots")
    _expect_equal_lengths("nodes", modes, values, features, nan_tracks, *names, *ends)
    _expect_equal_lengths("leaf", targets, weights)
    expect(bool(np.isin(modes, range(LEAF)).all()), f"each node's mode must be below {LEAF}")
    children, is_leaf = np.stack(names, 1), np.stack(ends, 1)
    exist = (children >= 0) & (children < np.where(is_leaf, len(weights), len(modes)))
    exist = np.append(exist, (roots >= 0) & (roots < len(modes)))
    expect(bool(exist.all()), "it refers to a node that no tree has")
    values, children = (
        values.astype(_working_type(node[0], values)),
        np.where(is_leaf, ~children, children),
    )
    trees = _normal_trees(roots, features, modes, values, nan_tracks, children)
    if (branches := np.flatnonzero(modes == MEMBER)).size:
        members = node.tensor("membership_values").astype(values.dtype).ravel()
        sets = np.split(members, np.flatnonzero(np.isnan(members)) + 1)
        expect(len(sets) >= len(branches), f"{len(branches)} nodes need a set of members each")
        trees = _with_searches(trees, dict(zip(branches.tolist(), sets, strict=False)))
    return _Ensemble(trees, len(weights), np.arange(len(weights)), targets, weights)


def _with_searches(trees: Trees, sets: dict[int, Array]) -> Trees:
    """Turns each of these branches into a binary search for a member of its set."""
    owners = list(range(len(trees.flags)))
    columns = trees.thresholds, trees.flags, *trees.children.T
    rows = list(zip(*(column.tolist() for column in columns), strict=True))

    def search(owner: int, members: list[float]) -> tuple[float, int, int, int]:
        if len(members) < 2:
            _, flags, if_true, if_false = rows[owner]
            return members[0] if members else np.nan, flags, if_true, if_false
        middle = len(members) // 2
        rows.extend([search(owner, members[:middle]), search(owner, members[middle:])])
        owners.extend([owner, owner])
        return members[middle - 1], 0, len(rows) - 2, len(rows) - 1

    for branch, members in sets.items():
        rows[branch] = search(branch, np.unique(members[~np.isnan(members)]).tolist())
    thresholds, flags, *children = map(np.array, zip(*rows, strict=True))
    thresholds = thresholds.astype(trees.thresholds.dtype)
    return Trees(trees.roots, trees.features[owners], thresholds, flags, np.stack(children, 1))
