"""Arithmetic on `index` and `i64` scalars that stays symbolic.

Sizes then reach shapes as expressions, and loop positions reach `tensor.extract` as affine
indices. Whatever this module declines is computed on tensors instead.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import TypeAlias

from tilewright.frontends.mlir.lowering.scalars import predicate_of
from tilewright.frontends.mlir.syntax import Operation
from tilewright.ir import functions as fn
from tilewright.ir.dtypes import I64
from tilewright.ir.sizes import (
    Size,
    Symbol,
    bounds,
    ceil_div,
    estimate,
    known_le,
    maximum,
    minimum,
    symbols_in,
)
from tilewright.records import record

LONGEST = 400
"""The most characters in an expression. Products of sums would otherwise grow without end."""


@record
class Condition:
    """`left == right`, `left != right` or `left <= right`."""

    left: Size
    relation: str
    right: Size

    def __invert__(self) -> Condition:
        if self.relation == "<=":
            return Condition(self.right + 1, "<=", self.left)
        return Condition(self.left, "!=" if self.relation == "==" else "==", self.right)

    @property
    def indicator(self) -> Size:
        """1 where it holds, and 0 elsewhere."""
        gap = self.right - self.left
        if self.relation == "<=":
            return 1 if known_le(0, gap) else minimum(maximum(gap + 1, 0), 1)
        differs = minimum(maximum(gap, -gap), 1)
        return differs if self.relation == "!=" else 1 - differs


Symbolic: TypeAlias = "Size | Condition"


def varies(value: Symbolic) -> bool:
    """Whether it depends on the position in a loop nest."""
    sizes = [value.left, value.right] if isinstance(value, Condition) else [value]
    return any(symbol.limit is not None for symbol in symbols_in(sizes))


def _by_positive(function: Callable[..., Size | None] | None) -> Callable[..., Size | None]:
    assert function
    return lambda a, b: function(a, b) if b != 0 and known_le(0, b) and not varies(b) else None


_BINARY: dict[str, Callable[[Size, Size], Size | None]] = {
    "arith.addi": operator.add,
    "arith.subi": operator.sub,
    "arith.muli": operator.mul,
    "arith.maxsi": maximum,
    "arith.minsi": minimum,
    "arith.divsi": _by_positive(fn.DIV.on_sizes),
    "arith.remsi": _by_positive(fn.REM.on_sizes),
    "arith.floordivsi": _by_positive(operator.floordiv),
    "arith.ceildivsi": _by_positive(ceil_div),
}
_SIGNED_TWINS = {
    f"arith.{name}ui": f"arith.{name}si" for name in ("div", "rem", "ceildiv", "max", "min")
}
_LOGIC: dict[str, Callable[[Size, Size], Size]] = {
    "arith.andi": minimum,
    "arith.ori": maximum,
    "arith.xori": lambda a, b: maximum(a - b, b - a),
}


def _compare(relation: str, a: Size, b: Size) -> Condition:
    if relation in ("eq", "ne"):
        return Condition(a, "==" if relation == "eq" else "!=", b)
    low, high = (a, b) if relation[0] == "l" else (b, a)
    return Condition(low + 1 if relation[1] == "t" else low, "<=", high)


def _select(condition: Condition, a: Size, b: Size) -> Size | None:
    if condition.relation == "!=":
        return _select(~condition, b, a)
    holds, gap = condition.indicator, condition.right - condition.left
    if isinstance(holds, int):
        return a if holds else b
    if condition.relation == "==":
        # Exporters broadcast with `select(size == 1, 0, i)`, which is `i` if that is below `size`.
        limit = b.limit if isinstance(b, Symbol) and (a, condition.right) == (0, 1) else None
        if a - b in (gap, -gap) or (limit is not None and known_le(limit, condition.left)):
            return b
    elif b - a in (gap, gap + 1):
        return minimum(a, b)
    elif a - b in (gap, gap + 1):
        return maximum(a, b)
    return None if any(map(varies, (condition, a, b))) else b + holds * (a - b)


def _evaluate(op: Operation, sizes: list[Size], conditions: list[Condition]) -> Symbolic | None:
    natural = all(known_le(0, size) for size in sizes)
    name = _SIGNED_TWINS.get(op.name, op.name) if natural else op.name
    gives_size = [type.dtype for type in op.result_types] == [I64]
    match conditions, sizes:
        case [], [a, b] if name in _BINARY:
            return _BINARY[name](a, b)
        case [], [a, b] if name == "arith.cmpi" and (natural or predicate_of(op)[0] != "u"):
            return _compare(predicate_of(op)[-2:], a, b)
        case [], [a] if name in ("arith.index_cast", "arith.index_castui") and gives_size:
            return a
        case [], [a] if name == "math.absi":
            return maximum(a, -a)
        case [condition], [a, b] if name == "arith.select":
            return _select(condition, a, b)
        case [p], [] if name in ("arith.extui", "arith.index_castui") and gives_size:
            return None if varies(p) else p.indicator
        case [p, q], [] if name in _LOGIC and not varies(p) and not varies(q):
            return Condition(1, "<=", _LOGIC[name](p.indicator, q.indicator))
    return None


def _is_tame(size: Size) -> bool:
    """Expressions never wrap around, so they stand only for values that would not."""
    low, high = bounds(size)
    fits = low >= -(2**63) and high < 2**63
    return len(repr(size)) <= LONGEST and (
        fits or (not varies(size) and abs(estimate(size)) < 2**40)
    )


def evaluate(op: Operation, operands: list[Symbolic]) -> Symbolic | None:
    conditions = [x for x in operands if isinstance(x, Condition)]
    sizes = [x for x in operands if not isinstance(x, Condition)]
    if operands != [*conditions, *sizes]:
        return None
    result = _evaluate(op, sizes, conditions)
    parts = [result.left, result.right] if isinstance(result, Condition) else [result]
    return result if all(part is not None and _is_tame(part) for part in parts) else None
