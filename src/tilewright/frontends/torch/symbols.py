"""PyTorch's symbolic numbers, which are SymPy expressions, as sizes and scalars of the IR."""

import operator
from collections.abc import Callable
from functools import reduce
from typing import Any

import torch

from tilewright.errors import UnsupportedError
from tilewright.ir import functions as fn
from tilewright.ir.builder import Builder
from tilewright.ir.dtypes import F64, I64
from tilewright.ir.graph import Node
from tilewright.ir.sizes import Size, ceil_div, maximum, minimum

_ON_SIZES: dict[str, Callable[[Size, Size], Size]] = {
    "Add": operator.add,
    "CeilDiv": ceil_div,
    "CleanDiv": operator.floordiv,
    "FloorDiv": operator.floordiv,
    "Max": maximum,
    "Min": minimum,
    "Mod": operator.mod,
    "Mul": operator.mul,
    "PythonMod": operator.mod,
}
_DIVISIONS = {kind for kind in _ON_SIZES if kind.endswith(("Div", "Mod"))}
_ON_FLOATS = {
    "Add": fn.ADD,
    "CeilToInt": fn.CEIL,
    "FloatPow": fn.POW,
    "FloatTrueDiv": fn.DIV,
    "FloorToInt": fn.FLOOR,
    "IntTrueDiv": fn.DIV,
    "Max": fn.MAX,
    "Min": fn.MIN,
    "Mul": fn.MUL,
    "OpaqueUnaryFn_exp": fn.EXP,
    "OpaqueUnaryFn_log": fn.LOG,
    "OpaqueUnaryFn_sqrt": fn.SQRT,
    "Pow": fn.POW,
    "PowByNatural": fn.POW,
    "RoundToInt": fn.ROUND,
}


class Symbols:
    def __init__(self, b: Builder) -> None:
        self._b = b
        self._sizes: dict[Any, Size] = {}
        self._floats: dict[Any, Node] = {}

    def define(self, number: Any, value: "Size | Node") -> None:
        """Takes `value` for a symbolic `number` that has no name yet.

        The two algebras write a size such as that of a strided convolution differently. Naming
        PyTorch's form after ours keeps later shapes equal, with no check between them.
        """
        if isinstance(value, Node):
            self._floats.setdefault(number.node.expr, value)
        elif isinstance(number, torch.SymInt):
            constant, rest = number.node.expr.as_coeff_Add()
            if rest.free_symbols:
                self._sizes.setdefault(rest, value - int(constant))

    def size(self, number: Any) -> Size:
        return self._size(number.node.expr) if isinstance(number, torch.SymInt) else int(number)

    def real(self, number: Any) -> Node:
        return self._real(number.node.expr)

    def require(self, condition: Any, problem: str) -> None:
        """Turns a comparison of sizes into a check."""
        expression = condition.node.expr
        match type(expression).__name__:
            case "BooleanTrue":
                pass
            case "Equality":
                left, right = map(self._size, expression.args)
                self._b.require_equal(left, right, problem)
            case "LessThan" | "GreaterThan" | "StrictLessThan" | "StrictGreaterThan" as kind:
                low, high = self._size(expression.lts), self._size(expression.gts)
                self._b.require_at_most(low + int(kind.startswith("Strict")), high, problem)
            case _:
                raise UnsupportedError(f"the condition {expression} is not supported")

    def _size(self, expression: Any) -> Size:
        kind, parts = type(expression).__name__, expression.args
        if expression.is_Integer:
            return int(expression)
        if expression in self._sizes:
            return self._sizes[expression]
        if kind in _DIVISIONS and not parts[1].is_positive:
            return self._signed_division(kind, *map(self._size, parts))
        if kind in _ON_SIZES:
            return reduce(_ON_SIZES[kind], map(self._size, parts))
        if kind in ("Pow", "PowByNatural") and parts[1].is_Integer and parts[1] > 0:
            power: Size = reduce(operator.mul, [self._size(parts[0])] * int(parts[1]))
            return power
        if kind == "TruncToInt":
            value = self._real(parts[0])
        elif kind in _ON_FLOATS:
            value = self._applied(expression)
        else:
            raise UnsupportedError(f"the size {expression} is not supported")
        return self._b.read_sizes(self._b.cast(value, I64))[0]

    def _signed_division(self, kind: str, dividend: Size, divisor: Size) -> Size:
        """The algebra of sizes takes a divisor to be positive."""
        sign, length = minimum(maximum(divisor, -1), 1), maximum(divisor, -divisor)
        self._b.require_at_most(1, length, "a size is divided by 0")
        result = _ON_SIZES[kind](sign * dividend, maximum(length, 1))
        return sign * result if kind.endswith("Mod") else result

    def _real(self, expression: Any) -> Node:
        kind = type(expression).__name__
        if expression.is_Number:
            return self._b.constant(float(expression), F64)
        if expression in self._floats:
            return self._floats[expression]
        if expression.is_integer:
            return self._b.sizes(self._size(expression), F64)
        if kind == "ToFloat":
            return self._real(expression.args[0])
        if kind not in _ON_FLOATS:
            raise UnsupportedError(f"the number {expression} is not supported")
        return self._applied(expression)

    def _applied(self, expression: Any) -> Node:
        function = _ON_FLOATS[type(expression).__name__]
        parts = [self._real(part) for part in expression.args]
        if function.arity == 1:
            return self._b.apply(function, *parts)
        return reduce(lambda x, y: self._b.apply(function, x, y), parts)
