"""Composable patterns over the graph IR.

    x = capture("x")
    square = apply(fn.MUL, x, x) | apply(fn.POW, x, scalar(2))
    if found := square.match(node):
        found["x"]

A name that is captured twice must capture the same node. Matching backtracks over immutable
captures, so a failed alternative leaves nothing behind.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TypeAlias

from tilewright.ir.dtypes import Scalar
from tilewright.ir.folding import scalar_of
from tilewright.ir.functions import Function
from tilewright.ir.graph import Node, Op
from tilewright.ir.ops import Elementwise
from tilewright.records import record

Captures: TypeAlias = Mapping[str, Node]


@record
class Match:
    """True if the pattern fitted."""

    captures: Captures | None

    def __bool__(self) -> bool:
        return self.captures is not None

    def __getitem__(self, name: str) -> Node:
        return (self.captures or {})[name]

    def get(self, name: str) -> Node | None:
        return (self.captures or {}).get(name)


@record
class Pattern:
    ways: Callable[[Node, Captures], Iterable[Captures]]
    """Extends the captures so far in every way in which the pattern fits a node."""

    def match(self, node: Node) -> Match:
        return Match(next(iter(self.ways(node, {})), None))

    def fits(self, node: Node) -> bool:
        return bool(self.match(node))

    def __or__(self, other: Pattern) -> Pattern:
        def ways(node: Node, captures: Captures) -> Iterator[Captures]:
            yield from self.ways(node, captures)
            yield from other.ways(node, captures)

        return Pattern(ways)

    def __and__(self, other: Pattern) -> Pattern:
        def ways(node: Node, captures: Captures) -> Iterator[Captures]:
            for partial in self.ways(node, captures):
                yield from other.ways(node, partial)

        return Pattern(ways)

    def where(self, holds: Callable[[Node, Captures], bool]) -> Pattern:
        return self & Pattern(lambda node, captures: [captures] if holds(node, captures) else [])

    def named(self, name: str) -> Pattern:
        return self & capture(name)

    def single_use(self) -> Pattern:
        return self.where(lambda node, _: len(node.users) == 1)


ANY = Pattern(lambda node, captures: [captures])


def capture(name: str) -> Pattern:
    def ways(node: Node, captures: Captures) -> list[Captures]:
        return [{**captures, name: node}] if captures.get(name, node) is node else []

    return Pattern(ways)


def _each(
    patterns: Sequence[Pattern], nodes: Sequence[Node], captures: Captures
) -> Iterator[Captures]:
    if not patterns:
        yield captures
        return
    for partial in patterns[0].ways(nodes[0], captures):
        yield from _each(patterns[1:], nodes[1:], partial)


def op(kind: type[Op], *operands: Pattern) -> Pattern:
    """A node of this kind whose first operands fit these patterns."""

    def ways(node: Node, captures: Captures) -> Iterable[Captures]:
        fits = isinstance(node.op, kind) and len(node.operands) >= len(operands)
        return _each(operands, node.operands, captures) if fits else ()

    return Pattern(ways)


def apply(function: Function, *operands: Pattern) -> Pattern:
    """An elementwise function. The operands of a commutative one match in either order."""

    def ways(node: Node, captures: Captures) -> Iterator[Captures]:
        if applies(node, function):
            yield from _each(operands, node.operands, captures)
            if function.commutative:
                yield from _each(operands, node.operands[::-1], captures)

    return Pattern(ways)


def scalar(value: Scalar | None = None) -> Pattern:
    """A tensor filled with one constant, which is exactly `value` if that is given."""
    if value is None:
        return ANY.where(lambda node, _: scalar_of(node) is not None)
    return ANY.where(lambda node, _: scalar_of(node) == value)


def optional(wrap: Callable[[Pattern], Pattern], inner: Pattern) -> Pattern:
    """`wrap(inner)`, or `inner` alone."""
    return wrap(inner) | inner


def behind(kinds: tuple[type[Op], ...], inner: Pattern) -> Pattern:
    """`inner`, under any number of ops of these kinds. The fewest are tried first."""

    def ways(node: Node, captures: Captures) -> Iterator[Captures]:
        yield from inner.ways(node, captures)
        while isinstance(node.op, kinds):
            node = node.operands[0]
            yield from inner.ways(node, captures)

    return Pattern(ways)


def applies(node: Node, function: Function) -> bool:
    return isinstance(node.op, Elementwise) and node.op.function is function
