"""The builder of a routine: loops with no counter, early returns and addresses."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TypeAlias

from tilewright.ir.dtypes import BOOL, U64
from tilewright.runtimegen.language import ops
from tilewright.vector import ir
from tilewright.vector.builder import Builder
from tilewright.vector.ir import INDEX, POINTER, Module, Type, Value

FLAG = Type(BOOL)


@dataclass
class Runtime:
    """Routines for one platform, which become one object file."""

    architecture: str
    system: str
    functions: Module = field(default_factory=dict)


class Addressable(ABC):
    """What may stand for its address."""

    @abstractmethod
    def address_in(self, b: Code) -> Value: ...


Argument: TypeAlias = Value | Addressable | int | str | None
"""A string stands for the address of its text, and `None` for the null address."""


class Code(Builder):
    def __init__(
        self, runtime: Runtime, name: str, parameters: Sequence[Type], result: Type | None
    ) -> None:
        super().__init__(runtime.functions, name, parameters)
        self.runtime, self._result = runtime, result

    def coerce(self, x: Argument, type: Type | None = None) -> Value:
        """`x` as a value, which must be of `type` if that is given."""
        if isinstance(x, Addressable):
            x = x.address_in(self)
        elif isinstance(x, str):
            x = self.emit(ir.Text(x), [], POINTER)
        elif x is None:
            x = Value(POINTER, self.function.body, 0)
        elif not isinstance(x, Value):
            x = self.constant(x, type or (FLAG if isinstance(x, bool) else INDEX))
        if type not in (None, x.type):
            raise TypeError(f"in {self.function.name}, {x.type} is given where {type} is needed")
        return x

    def equal(self, x: Argument, y: Argument) -> Value:
        first = self.coerce(x)
        return self.compare("eq", first, self.coerce(y, first.type))

    def differ(self, x: Argument, y: Argument) -> Value:
        return ~self.equal(x, y)

    def is_null(self, address: Argument) -> Value:
        return self.equal(address, None)

    def is_below(self, x: Value, limit: Value | int) -> Value:
        """`0 <= x < limit`"""
        return self.bitcast(x, U64) < self.bitcast(self.value(limit), U64)

    def remainder(self, x: Value, divisor: Value) -> Value:
        return self.arith("rem", x, divisor)

    def as_integer(self, address: Argument) -> Value:
        return self.emit(ops.AddressCast(), [self.coerce(address, POINTER)], INDEX)

    def as_address(self, integer: Value) -> Value:
        return self.emit(ops.AddressCast(), [integer], POINTER)

    def imported(self, symbol: str, is_weak: bool = False) -> Value:
        return self.emit(ops.AddressOfImport(symbol, is_weak), [], POINTER)

    def call_address(self, callee: Value, result: Type, *arguments: Argument) -> Value:
        return self.call(callee, [self.coerce(x) for x in arguments], result)[0]

    @contextmanager
    def repeat(self) -> Iterator[None]:
        with self.nested() as body:
            yield
        self.perform(ops.Repeat(), [], [], [body])

    @contextmanager
    def repeat_while(self, condition: Callable[[], Value]) -> Iterator[None]:
        with self.repeat():
            self.break_if(~condition())
            yield

    def break_if(self, condition: Value) -> None:
        """Ends the innermost `repeat` or `repeat_while`."""
        self.perform(ops.BreakIf(), [condition])

    def return_if(self, condition: Value, value: Argument = None) -> None:
        if self._result is None:
            self.perform(ops.LeaveIf(), [condition])
        else:
            super().return_if(condition, self.coerce(value, self._result))

    def return_now(self, value: Argument = None) -> None:
        """Returns from within a branch or a loop."""
        self.return_if(self.constant(True, FLAG), value)
