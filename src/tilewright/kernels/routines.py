"""Routines: the functions that kernels, and models, share.

A routine is a frozen record of all that its code depends on. So equal records are compiled once,
and a digest of the record names the code in any model.

What differs between layers is left out of the record, and is read from a *closure*: a run of
64-bit words, of which the first is the routine's address. The others are sizes, addresses of
operands, and the distances to further closures. In the record, a size is a symbol that says which
word holds it, so the size algebra works on it as on any other.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import fields, is_dataclass
from enum import Enum
from functools import cache, cached_property, lru_cache
from hashlib import blake2b
from typing import ClassVar, NewType, TypeAlias

import numpy as np

from tilewright.ir import functions as fn
from tilewright.ir.dtypes import I64, DType
from tilewright.ir.sizes import Expr, Size, Symbol, bounds, symbols_in
from tilewright.kernels.elements import Elements
from tilewright.records import record
from tilewright.targets import Target
from tilewright.vector.builder import Values
from tilewright.vector.ir import INDEX, POINTER, Module, Operand, Type, Value
from tilewright.vector.symbolic import SizeBuilder

_SPELLED_IN_FULL = (int, type, str, float, Enum, np.generic, fn.Function)

Slot = NewType("Slot", int)
"""The number of a word within a closure."""


@record
class InScratch:
    """An address that is not in the closure, as it differs between threads."""

    room: Size


class Frame:
    """What a function is written into."""

    closure: Value
    scratch_start: Value
    """The memory that only this thread uses."""

    def __init__(
        self, module: Module, name: str, parameters: Sequence[Type], target: Target
    ) -> None:
        self.b, self.target = SizeBuilder(module, name, parameters), target
        self.elements = Elements(self.b, target, {})
        self.callees: dict[Routine, None] = {}

    def word(self, slot: int | Value, type: Type = INDEX) -> Value:
        return self.b.load(type, self.b.offset(self.closure, slot, I64))

    def address(self, place: Slot | InScratch) -> Value:
        if isinstance(place, InScratch):
            return self.b.load(POINTER, self.room(place.room))
        return self.word(place, POINTER)

    def room(self, offset: Size) -> Value:
        """Scratch memory that `CallSite.reserve` set aside."""
        return self.b.at(self.scratch_start, offset)

    def call(self, routine: Routine, *arguments: Value | Size) -> None:
        self.callees[routine] = None
        self.b.call(routine.name, self._values(arguments))

    def invoke(
        self, slot: int | Value, *arguments: Value | Size, gives: Type | None = None
    ) -> Value:
        """Calls the closure that a word of this one leads to."""
        b = self.b
        closure = b.offset(self.closure, self.word(slot), I64)
        given = [closure, self.scratch_start, *self._values(arguments)]
        results = b.call(b.load(POINTER, closure), given, *[gives] if gives else [])
        return results[0] if results else closure

    def _values(self, arguments: Sequence[Value | Size]) -> list[Operand]:
        return [x if isinstance(x, Value) else self.b.size(x) for x in arguments]


@record
class Routine:
    parameters: ClassVar[Sequence[Type]]

    @cached_property
    def name(self) -> str:
        kind = re.sub("(?<=.)(?=[A-Z])", "_", type(self).__name__.lstrip("_")).lower()
        return structural_name(kind, self)

    def define(self, frame: Frame, arguments: Values) -> Value | None:
        """Writes the body, and gives its result if it has one."""
        raise NotImplementedError

    def emit(self, module: Module, target: Target) -> list[Routine]:
        """Adds the function to `module`, and gives the routines that it calls by name."""
        frame, arguments = self._enter(module, target)
        result = self.define(frame, arguments)
        frame.b.finish(*[result] if result else [])
        return list(frame.callees)

    def _enter(self, module: Module, target: Target) -> tuple[Frame, Values]:
        frame = Frame(module, self.name, self.parameters, target)
        return frame, frame.b.arguments


@record
class ClosureRoutine(Routine):
    """One that takes its closure and the thread's scratch memory before its `parameters`."""

    def _enter(self, module: Module, target: Target) -> tuple[Frame, Values]:
        frame = Frame(module, self.name, [POINTER, POINTER, *self.parameters], target)
        frame.closure, frame.scratch_start, *arguments = frame.b.arguments
        sizes = symbols_in(x for x in _leaves(self) if isinstance(x, Expr))
        for symbol in sorted(sizes, key=lambda symbol: symbol.order):
            if symbol.name.startswith("$"):
                frame.b.sizes[symbol] = frame.word(int(symbol.name[1:]))
        return frame, arguments


def structural_name(kind: str, structure: object) -> str:
    """It is the same in every process, and differs wherever the structure does."""
    text = " ".join(map(_spelling, _leaves(structure)))
    return f"{kind}_{blake2b(text.encode(errors='backslashreplace'), digest_size=8).hexdigest()}"


def _leaves(structure: object) -> list[object]:
    """What a record holds, with the kind and the length of each part before its own parts."""
    leaves, pending = list[object](), [structure]
    while pending:
        value = pending.pop()
        kind: type = type(value)
        names = _field_names(kind)
        if names is None and not isinstance(value, tuple):
            leaves.append(value)
            continue
        parts = value if isinstance(value, tuple) else [getattr(value, x) for x in names or ()]
        leaves += kind, len(parts)
        pending += parts
    return leaves


@cache
def _field_names(kind: type) -> list[str] | None:
    has_parts = is_dataclass(kind) and kind is not fn.Function
    return [field.name for field in fields(kind)] if has_parts else None


def _spelling(leaf: object) -> str:
    """The text of any other kind of value may leave something out, or hold an address."""
    if leaf is None or isinstance(leaf, _SPELLED_IN_FULL):
        return repr(leaf)
    if isinstance(leaf, Expr | np.dtype):
        return _slow_spelling(leaf)
    if isinstance(leaf, np.ndarray):
        return f"{_spelling(leaf.dtype)}{leaf.shape}{blake2b(leaf.tobytes()).hexdigest()}"
    raise TypeError(f"a {type(leaf).__name__} cannot be part of a unit's name")


@lru_cache(maxsize=1 << 10, typed=True)
def _slow_spelling(leaf: Expr | DType) -> str:
    symbols = leaf.symbols if isinstance(leaf, Expr) else ()
    return f"{leaf!r}{sorted((x.name, x.bounds) for x in symbols)}"


@record
class Argument:
    """The address of a kernel's operand or result, counted in that order."""

    position: int


Word: TypeAlias = Size | Argument | Routine | str
"""A string names a kernel's own task function."""

Closure: TypeAlias = tuple[Word, ...]
"""The closures that it leads to follow its own words, so it may lie anywhere."""


class Captures:
    """Gathers the words of one closure."""

    def __init__(self) -> None:
        self._words: list[Word] = [0]
        self._closures: dict[Slot, Closure] = {}

    def word(self, word: Word) -> Slot:
        self._words.append(word)
        return Slot(len(self._words) - 1)

    def size(self, size: Size, multiple: int = 1) -> Size:
        """The routine's name for a size that is never negative. It keeps a known `multiple`."""
        factor = multiple if size % multiple == 0 else 1
        return factor * Symbol(f"${self.word(size // factor)}", stage=1)

    def signed(self, size: Size, multiple: int = 1) -> Size:
        factor = multiple if size % multiple == 0 else 1
        return factor * Symbol(f"${self.word(size // factor)}", stage=1, signed=True)

    def unless_fixed(self, size: Size) -> Size:
        """For the sizes that code is unrolled by: a number stays one."""
        if isinstance(size, int):
            return size
        return self.size(size) if bounds(size)[0] >= 0 else self.signed(size)

    def unless_one(self, size: Size) -> Size:
        return 1 if size == 1 else self.size(size)

    def closure(self, closure: Closure) -> Slot:
        slot = self.word(0)
        self._closures[slot] = closure
        return slot

    def close(self, function: Routine | str) -> Closure:
        words = [function, *self._words[1:]]
        for slot, closure in self._closures.items():
            words[slot] = len(words)
            words += closure
        return tuple(words)
