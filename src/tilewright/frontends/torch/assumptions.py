"""Turns what `torch.export` assumed of the sizes of inputs into checks."""

import ast
import operator
import re
from collections.abc import Callable, Collection, Mapping
from functools import reduce
from typing import Any

import sympy  # type: ignore[import-untyped]
from torch.export.exported_program import _get_shape_env
from torch.utils._sympy.functions import ToFloat
from torch.utils._sympy.printers import PythonPrinter

from tilewright.errors import UnsupportedError
from tilewright.ir.builder import Builder
from tilewright.ir.sizes import Size, maximum, minimum

_ARITHMETIC: dict[type, Callable[[Size, Size], Size]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
}
_SLACK: dict[type, Callable[[Size], Size]] = {
    ast.GtE: lambda gap: gap,
    ast.Gt: lambda gap: gap - 1,
    ast.LtE: lambda gap: -gap,
    ast.Lt: lambda gap: -gap - 1,
    ast.Eq: lambda gap: minimum(gap, -gap),
    ast.NotEq: lambda gap: maximum(gap, -gap) - 1,
}
"""Of the left side minus the right. It is negative where the comparison fails."""


def require_range(b: Builder, size: Size, allowed: Any, subject: str) -> None:
    """Tracing takes every size for 2 or more, so PyTorch too enforces only a higher minimum."""
    if allowed.lower > 2:
        b.require_at_most(int(allowed.lower), size, f"{subject} is <1>, and its minimum is <0>")
    if allowed.upper.is_Integer:
        b.require_at_most(size, int(allowed.upper), f"{subject} is <0>, and its maximum is <1>")


def guards_of(source: Any, decomposed: Any, symbols: Collection[str]) -> list[str]:
    """Tracing records guards with the symbols, but those that came from a file are only text."""
    guards = [x for x in source._guards_code if x not in decomposed._guards_code]
    traced = _get_shape_env(decomposed.graph_module)
    for guard in traced.guards if traced else ():
        merged = {x: traced.replace(x) for x in guard.expr.free_symbols if str(x) not in symbols}
        if not _holds_from_two(condition := _in_integers(guard.expr.xreplace(merged))):
            guards.append(PythonPrinter().doprint(condition))
    return guards


def _in_integers(condition: Any) -> Any:
    """A slice with a step leaves guards such as `0.5 * float(2 * n) == float(m)`."""
    if not (condition.is_Relational and condition.has(ToFloat)):
        return condition
    gap = (condition.lhs - condition.rhs).replace(ToFloat, lambda x: x)
    gap = gap.xreplace({x: sympy.Rational(x) for x in gap.atoms(sympy.Float)})
    numerator, denominator = gap.as_numer_denom()
    return condition.func(numerator, 0) if denominator.is_positive else condition


def _holds_from_two(condition: Any) -> bool:
    """Tracing takes such a guard for granted, except when its symbols came from a file."""
    shifted = {x: sympy.Dummy(integer=True, nonnegative=True) + 2 for x in condition.free_symbols}
    condition = condition.xreplace(shifted)
    if condition.is_Relational:
        condition = condition.func(sympy.expand(condition.lhs - condition.rhs), 0)
    return condition is sympy.true


def require_guard(b: Builder, guard: str, sizes: Mapping[str, Size]) -> None:
    """`guard` is Python, such as `L['x'].size()[0] % 2 == 0`. `sizes` has that size as `x.0`.

    It also has the symbols by their names.
    """
    shown = re.sub(r"L\['(\w+)'\]", r"\1", guard)

    def slack(condition: ast.expr) -> Size:
        match condition:
            case ast.BoolOp(op, parts):
                return (minimum if isinstance(op, ast.And) else maximum)(*map(slack, parts))
            case ast.UnaryOp(ast.Not(), opposite):
                return -slack(opposite) - 1
            case ast.Compare(left, ops, rest) if all(type(op) in _SLACK for op in ops):
                sides = [size(side) for side in (left, *rest)]
                steps = zip(ops, sides, sides[1:], strict=False)
                return reduce(minimum, (_SLACK[type(op)](x - y) for op, x, y in steps))
        raise UnsupportedError(f"the export assumes that {shown}, which cannot be checked")

    def size(term: ast.expr) -> Size:
        match term:
            case ast.Constant(int(number)):
                return number
            case ast.UnaryOp(ast.USub(), operand):
                return -size(operand)
            case ast.BinOp(left, op, right) if type(op) in _ARITHMETIC:
                return _ARITHMETIC[type(op)](size(left), size(right))
            case ast.Call(ast.Name("min" | "max" as extreme), parts):
                return (minimum if extreme == "min" else maximum)(*map(size, parts))
            case _ if (name := _name_of(term)) in sizes:
                return sizes[name]
        raise UnsupportedError(f"the export assumes that {shown}, which cannot be checked")

    condition = ast.parse(guard, mode="eval").body
    b.require_at_most(0, slack(condition), f"the export assumes that {shown}")


def _name_of(term: ast.expr) -> str:
    """An input is named after its path among the arguments: `L['x']['a'][0]` is `x_a_0`."""
    path, _, axis = ast.unparse(term).removeprefix("L").partition(".size()")
    name = "_".join(re.findall(r"\w+", path)).lower()
    return f"{name}.{axis.strip('[]')}" if axis else name
