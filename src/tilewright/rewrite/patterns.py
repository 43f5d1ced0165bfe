"""Composable patterns over the graph IR.

    x = capture("x")
    square = apply(fn.MUL, x, x) | apply(fn.POW, x, scalar(2))
    if found := square.match(node):
        found["x"]

A name that is captured twice must capture the same node. Matching backtracks over immutable
captures, so a failed alternative leaves nothing behind.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from tilewright.ir.dtypes import Scalar
from tilewright.ir.folding import scalar_of
from tilewright.ir.functions import Function
from tilewright.ir.graph import Node, Op
from tilewright.ir.ops import Elementwise

Captures: TypeAlias = Mapping[str, Node]


@dataclass(frozen=True)
class Match:
    """True if the pattern fitted. Otherwise `failure` says where the best attempt stopped."""

    captures: Captures | None
    failure: str = ""
    progress: int = 0
    """How many conditions that attempt had met, which tells a near miss from a far one."""

    def __bool__(self) -> bool:
        return self.captures is not None

    def __getitem__(self, name: str) -> Node:
        return (self.captures or {})[name]

    def get(self, name: str) -> Node | None:
        return (self.captures or {}).get(name)


@dataclass(frozen=True)
class Attempt:
    """One way of matching, as far as it has come."""

    captures: Captures = field(default_factory=dict)
    progress: int = 0
    failures: list[tuple[int, Node, str]] = field(default_factory=list)

    def require(self, holds: bool, node: Node, condition: str) -> Iterator[Attempt]:
        if holds:
            yield Attempt(self.captures, self.progress + 1, self.failures)
        else:
            self.failures.append((self.progress, node, condition))


@dataclass(frozen=True)
class Pattern:
    ways: Callable[[Node, Attempt], Iterator[Attempt]]
    """Yields every way in which the pattern fits a node."""

    def match(self, node: Node) -> Match:
        start = Attempt()
        for attempt in self.ways(node, start):
            return Match(attempt.captures)
        progress, where, condition = max(start.failures, key=lambda failure: failure[0])
        subject = f"'{where.sources[-1]}'" if where.sources else str(where)
        return Match(None, f"{subject} should {condition}", progress)

    def fits(self, node: Node) -> bool:
        return any(self.ways(node, Attempt()))

    def __or__(self, other: Pattern) -> Pattern:
        def ways(node: Node, attempt: Attempt) -> Iterator[Attempt]:
            yield from self.ways(node, attempt)
            yield from other.ways(node, attempt)

        return Pattern(ways)

    def __and__(self, other: Pattern) -> Pattern:
        def ways(node: Node, attempt: Attempt) -> Iterator[Attempt]:
            for partial in self.ways(node, attempt):
                yield from other.ways(node, partial)

        return Pattern(ways)

    def where(self, condition: str, holds: Callable[[Node, Captures], bool]) -> Pattern:
        """`condition` completes the sentence "the node should …"."""
        return self & Pattern(
            lambda node, attempt: attempt.require(holds(node, attempt.captures), node, condition)
        )

    def named(self, name: str) -> Pattern:
        return self & capture(name)

    def single_use(self) -> Pattern:
        return self.where("have one user", lambda node, _: len(node.users) == 1)


ANY = Pattern(lambda node, attempt: iter([attempt]))


def capture(name: str) -> Pattern:
    def ways(node: Node, attempt: Attempt) -> Iterator[Attempt]:
        if name in attempt.captures:
            return attempt.require(attempt.captures[name] is node, node, f"be the same as {name}")
        return iter([Attempt({**attempt.captures, name: node}, attempt.progress, attempt.failures)])

    return Pattern(ways)


def _each(
    patterns: Sequence[Pattern], nodes: Sequence[Node], attempt: Attempt
) -> Iterator[Attempt]:
    if not patterns:
        yield attempt
        return
    for partial in patterns[0].ways(nodes[0], attempt):
        yield from _each(patterns[1:], nodes[1:], partial)


def _operands(patterns: Sequence[Pattern], order: int = 1) -> Pattern:
    return Pattern(lambda node, attempt: _each(patterns, node.operands[::order], attempt))


def op(kind: type[Op], *operands: Pattern) -> Pattern:
    """A node of this kind whose first operands fit these patterns."""
    return ANY.where(
        f"be a {kind.__name__}",
        lambda node, _: isinstance(node.op, kind) and len(node.operands) >= len(operands),
    ) & _operands(operands)


def apply(function: Function, *operands: Pattern) -> Pattern:
    """An elementwise function. The operands of a commutative one match in either order."""
    root = ANY.where(f"be {function}", lambda node, _: applies(node, function))
    in_order = _operands(operands)
    return root & (in_order | _operands(operands, -1) if function.commutative else in_order)


def scalar(value: Scalar | None = None) -> Pattern:
    """A tensor filled with one constant, which is exactly `value` if that is given."""
    if value is None:
        return ANY.where("be a constant scalar", lambda node, _: scalar_of(node) is not None)
    return ANY.where(f"be the constant {value}", lambda node, _: scalar_of(node) == value)


def optional(wrap: Callable[[Pattern], Pattern], inner: Pattern) -> Pattern:
    """`wrap(inner)`, or `inner` alone."""
    return wrap(inner) | inner


def behind(kinds: tuple[type[Op], ...], inner: Pattern) -> Pattern:
    """`inner`, under any number of ops of these kinds. The fewest are tried first."""

    def ways(node: Node, attempt: Attempt) -> Iterator[Attempt]:
        yield from inner.ways(node, attempt)
        while isinstance(node.op, kinds):
            node = node.operands[0]
            yield from inner.ways(node, attempt)

    return Pattern(ways)


def applies(node: Node, function: Function) -> bool:
    return isinstance(node.op, Elementwise) and node.op.function is function
