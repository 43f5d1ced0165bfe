"""Einsum, as matrix products from left to right."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from typing import NamedTuple

from tilewright.frontends.onnx.node import OnnxNode
from tilewright.frontends.onnx.registry import operator
from tilewright.ir.builder import Builder
from tilewright.ir.dtypes import working_type
from tilewright.ir.graph import Node, expect
from tilewright.ir.sizes import Size, product

_TERM = re.compile(r"([A-Za-z]*)(\.\.\.)?([A-Za-z]*)")


class _Term(NamedTuple):
    value: Node
    labels: list[str]
    """One for each axis. Those of an ellipsis are numbers that count up to -1."""

    def arranged(self, b: Builder, labels: Sequence[str]) -> Node:
        return b.transpose(self.value, map(self.labels.index, labels))

    def summed_to(self, b: Builder, kept: Collection[str]) -> "_Term":
        axes = [axis for axis, label in enumerate(self.labels) if label not in kept]
        return _Term(b.sum(self.value, axes), [label for label in self.labels if label in kept])


def _labels(text: str, rank: int | None, dots: int = 0) -> list[str]:
    """An ellipsis stands for the axes that `rank` leaves, or else for `dots` axes."""
    found = _TERM.fullmatch(text)
    expect(found is not None, f"'{text}' is not a term of an equation")
    assert found
    before, ellipsis, after = found.groups()
    dots = dots if rank is None else rank - len(before + after)
    labels = [*before, *map(str, range(-dots, 0) if ellipsis else ()), *after]
    expect(rank in (None, len(labels)), f"the term '{text}' does not fit rank {rank}")
    return labels


def _diagonal(b: Builder, term: _Term) -> _Term:
    """Leaves one axis for each label."""
    labels = list(dict.fromkeys(term.labels))
    if labels == term.labels:
        return term
    sizes = dict(zip(term.labels, term.value.shape, strict=True))
    value = b.conform(term.value, [sizes[label] for label in term.labels])
    shape = [sizes[label] for label in labels]
    return _Term(b.gather(value, [b.iota(shape, labels.index(x)) for x in term.labels]), labels)


def _contract(b: Builder, left: _Term, right: _Term, kept: set[str]) -> _Term:
    left, right = (
        left.summed_to(b, {*kept, *right.labels}),
        right.summed_to(b, {*kept, *left.labels}),
    )
    sizes: dict[str, Size] = {}
    for term in left, right:
        for label, size in zip(term.labels, term.value.shape, strict=True):
            (sizes[label],) = b.joint_shape([sizes.get(label, 1)], [size])
    shared = [label for label in left.labels if label in right.labels]
    batch, inner = [x for x in shared if x in kept], [x for x in shared if x not in kept]
    rows, columns = ([x for x in term.labels if x not in shared] for term in (left, right))
    labels = batch + rows + columns

    def shape(labels: list[str]) -> list[Size]:
        return [sizes[label] for label in labels]

    def matrices(term: _Term, down: list[str], across: list[str]) -> Node:
        order = batch + down + across
        whole = b.broadcast(term.arranged(b, order), shape(order))
        return b.reshape(whole, [*shape(batch), product(shape(down)), product(shape(across))])

    x, y = matrices(left, rows, inner), matrices(right, inner, columns)
    dtype = working_type(y.dtype)
    result = b.matmul(x, y, dtype) if inner else b.mul(b.cast(x, dtype), b.cast(y, dtype))
    return _Term(b.reshape(result, shape(labels)), labels)


@operator("Einsum")
def einsum(b: Builder, node: OnnxNode) -> Node:
    inputs, arrow, output = node.text("equation").replace(" ", "").partition("->")
    texts = inputs.split(",")
    expect(len(texts) == len(node.inputs), f"{len(texts)} terms meet {len(node.inputs)} inputs")
    terms = [_Term(x, _labels(text, x.rank)) for text, x in zip(texts, node.operands, strict=True)]
    uses = Counter(label for term in terms for label in term.labels)
    if not arrow:
        output = "..." + "".join(sorted(x for x in uses if x.isalpha() and uses[x] == 1))
    wanted = _labels(output, None, sum(not label.isalpha() for label in uses))
    valid = len(set(wanted)) == len(wanted) and uses.keys() >= set(wanted)
    expect(valid, f"the output '{output}' repeats a label, or has one that no input has")
    result, *rest = (_diagonal(b, term) for term in terms)
    while rest:
        right = rest.pop(0)
        result = _contract(b, result, right, set(wanted).union(*(term.labels for term in rest)))
    return b.cast(result.summed_to(b, wanted).arranged(b, wanted), node[0].dtype)
