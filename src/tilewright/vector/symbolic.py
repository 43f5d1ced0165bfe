"""Loops and arithmetic over the graph IR's symbolic sizes.

Kernels index with `Size` expressions, so that views simplify away before any code exists. Each
loop binds a new symbol, and `size` turns an expression over bound symbols into instructions.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import reduce

from tilewright.ir import sizes
from tilewright.ir.dtypes import I64, U64, DType
from tilewright.ir.sizes import Atom, Expr, Size, Symbol, atoms_in, bounds
from tilewright.vector.builder import Builder, Values
from tilewright.vector.ir import Module, Type, Value


def _innerness(value: Value) -> tuple[tuple[int, ...], int]:
    return value.type.shape, value.block.depth


class SizeBuilder(Builder):
    def __init__(self, module: Module, name: str, parameters: Sequence[Type]) -> None:
        super().__init__(module, name, parameters)
        self.sizes: dict[Expr, Value] = {}

    def name(self, value: Value, limit: Size | None = None) -> Symbol:
        """A new symbol for a value that is at least 0, and below `limit` wherever it is used."""
        symbol = Symbol(f"#{len(self.sizes)}", limit, stage=1)
        self.sizes[symbol] = value
        return symbol

    def let(self, size: Size, limit: Size | None = None) -> Size:
        """Names a size that is never negative, which keeps the expressions that use it short."""
        if isinstance(size, int | Symbol):
            return size
        high = bounds(size)[1]
        return self.name(
            self.size(size), int(high) + 1 if limit is None and high < 2**62 else limit
        )

    def varies(self, size: Size) -> bool:
        """Whether it differs between the lanes of a vector."""
        return any(self.sizes[symbol].type.shape for symbol in sizes.symbols_in([size]))

    def size(self, size: Size) -> Value:
        if isinstance(size, int):
            return self.constant(size)
        known = self.sizes.get(size)
        if known is not None and known.block.open:
            return known
        if isinstance(size, Atom):
            for atom in atoms_in([size], self._is_missing):
                if self._is_missing(atom):
                    self.sizes[atom] = self._atom(atom)
        else:
            self.sizes[size] = self._sum(size)
        return self.sizes[size]

    def _is_missing(self, size: Expr) -> bool:
        known = self.sizes.get(size)
        return known is None or not known.block.open

    def _sum(self, size: Size) -> Value:
        factors = [(list(map(self.size, atoms)), n) for atoms, n in sizes.terms(size).items()]
        terms = [
            self._combined("mul", [self.constant(n)] * (n != 1 or not values) + values)
            for values, n in factors
        ]
        return self._combined("add", terms)

    def _combined(self, name: str, values: list[Value]) -> Value:
        """Scalars and outer values first, so that as much as possible is hoisted."""
        total, *rest = sorted(values, key=_innerness) if len(values) > 1 else values
        for value in rest:
            total = self.arith(name, total, value)
        return total

    def _atom(self, atom: Atom) -> Value:
        assert not isinstance(atom, Symbol), f"{atom} is not bound here"
        parts = [self.size(part) for part in atom.parts]
        match atom:
            case sizes.Minimum():
                return reduce(self.min, parts)
            case sizes.Maximum():
                return reduce(self.max, parts)
            case sizes.Abbreviation():
                return parts[0]
            case sizes.BroadcastSize():
                return reduce(lambda a, b: self.select(self.compare("eq", a, 1), b, a), parts)
        dividend, divisor = parts
        if bounds(atom.parts[1])[0] < 1:
            divisor = self.max(divisor, 1)
        if bounds(atom.parts[0])[0] >= 0:
            quotient = self.bitcast(self.bitcast(dividend, U64) / self._unsigned(divisor), I64)
        else:
            sign = dividend >> 63
            quotient = ((dividend ^ sign) / divisor) ^ sign
        return quotient if isinstance(atom, sizes.Quotient) else dividend - quotient * divisor

    def _unsigned(self, value: Value) -> Value:
        if value.constant is None:
            return self.bitcast(value, U64)
        return self.constant(value.constant, value.type.of(U64))

    def at(self, address: Value, offset: Size, dtype: DType | None = None) -> Value:
        """The address `offset` elements on, or `offset` bytes without a dtype."""
        return self.offset(address, self.size(offset), dtype)

    @contextmanager
    def each(self, stop: Size, start: Size = 0, limit: Size | None = None) -> Iterator[Size]:
        """A loop over `start <= i < stop`. `limit` is a simpler bound on `i`, if there is one."""
        if stop - start == 1:
            yield start
            return
        with self.loop(self.size(start), self.size(stop)) as counter:
            yield self.name(counter, stop if limit is None else limit)

    def fold_each(
        self, stop: Size, initial: Values, advance: Callable[[Size, Values], Values]
    ) -> Values:
        """A loop over `0 <= i < stop` in which `advance(i, carried)` gives the next values."""
        if stop in (0, 1):
            following = advance(0, initial) if stop else initial
            return [self.splat(new, old.type) for new, old in zip(following, initial, strict=True)]
        return self.fold(
            0, self.size(stop), 1, initial, lambda i, carried: advance(self.name(i, stop), carried)
        )
