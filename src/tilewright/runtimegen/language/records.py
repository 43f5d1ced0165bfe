"""Memory by field name. A record is a `ctypes.Structure`, so Python can share its declaration.

Every target lays records out as this process does, since all have 64-bit addresses and align
each field to its size.
"""

import ctypes
from dataclasses import dataclass
from typing import Any, Generic, TypeAlias, TypeVar

from tilewright.ir.dtypes import I32, U32
from tilewright.runtimegen.language import ops
from tilewright.runtimegen.language.code import FLAG, Addressable, Argument, Code
from tilewright.runtimegen.language.ops import Order
from tilewright.vector import ir
from tilewright.vector.ir import INDEX, POINTER, Operand, Type, Value

Layout: TypeAlias = type[Any]
"""A type of `ctypes`."""

T = TypeVar("T")

_SCALARS: dict[Layout, Type] = {
    ctypes.c_bool: FLAG,
    ctypes.c_int32: Type(I32),
    ctypes.c_uint32: Type(U32),
    ctypes.c_int64: INDEX,
    ctypes.c_void_p: POINTER,
}
"""Any other layout that is not a record or an array is some kind of address."""


class AtomicWord(ctypes.c_int64):
    """The type of a field that threads share. It reads as an `Atomic`."""


@dataclass(frozen=True)
class Atomic:
    b: Code
    address: Value

    def load(self, order: Order = Order.RELAXED) -> Value:
        return self.b.emit(ops.AtomicLoad(order), [self.address], INDEX)

    def store(self, value: Operand, order: Order = Order.RELAXED) -> None:
        self.b.perform(ops.AtomicStore(order), [self.address, self.b.value(value)])

    def swap(self, value: Operand, order: Order = Order.RELAXED) -> Value:
        return self._update(ops.AtomicUpdate("xchg", order), INDEX, value)

    def add(self, amount: Operand, order: Order = Order.RELAXED) -> Value:
        """Gives the value before."""
        return self._update(ops.AtomicUpdate("add", order), INDEX, amount)

    def compare_swap(self, expected: Operand, new: Operand, order: Order) -> Value:
        """Gives whether it stored."""
        return self._update(ops.CompareSwap(order), FLAG, expected, new)

    def _update(self, op: ir.Op, result: Type, *operands: Operand) -> Value:
        b, values = self.b, [self.address, *map(self.b.value, operands)]
        if b.runtime.architecture != "aarch64":
            return b.emit(op, values, result)
        name = ".".join(["lse", *vars(op).values()])
        if name not in b.runtime.functions:
            own = Code(b.runtime, name, [x.type for x in values], result)
            own.function.attributes = '"target-features"="+lse"'
            own.finish(own.emit(op, own.arguments, result))
        return b.branch(
            HAS_LSE(b).value.load() > 0,
            lambda: b.call(name, values, result),
            lambda: [b.emit(op, values, result)],
        )[0]


class Ref(Addressable, Generic[T]):
    """The address of a `T`. Using a field loads it, and assigning to one stores.

    As in `ctypes`, `ref[i]` is the `i`-th `T` from there, and `ref.value` is a scalar itself.
    A field that is an array or a typed pointer reads as a `Ref` to its first element.
    """

    _b: Code
    _layout: Layout
    _address: Value

    def __init__(self, b: Code, layout: type[T], address: Argument) -> None:
        vars(self).update(_b=b, _layout=layout, _address=b.coerce(address, POINTER))

    def address_in(self, b: Code) -> Value:
        return self._address

    def __getattr__(self, name: str) -> Any:
        return _read(self._b, *self._field(name))

    def __setattr__(self, name: str, value: Argument) -> None:
        _write(self._b, *self._field(name), value)

    def __getitem__(self, index: Operand) -> Any:
        return _read(self._b, *self._element(index))

    def __setitem__(self, index: Operand, value: Argument) -> None:
        _write(self._b, *self._element(index), value)

    def _element(self, index: Operand) -> tuple[Layout, Value]:
        return self._layout, self._b.offset(self._address, index * ctypes.sizeof(self._layout))

    def _field(self, name: str) -> tuple[Layout, Value]:
        if name == "value":
            return self._element(0)
        offset = getattr(self._layout, name).offset
        fields = dict(x for base in self._layout.__mro__ for x in vars(base).get("_fields_", ()))
        return fields[name], self._b.offset(self._address, offset)


def _read(b: Code, layout: Layout, address: Value) -> Ref[Any] | Atomic | Value:
    if layout is AtomicWord:
        return Atomic(b, address)
    if issubclass(layout, ctypes.Structure):
        return Ref(b, layout, address)
    if issubclass(layout, ctypes.Array):
        return Ref(b, vars(layout)["_type_"], address)
    value = b.load(_SCALARS.get(layout, POINTER), address)
    return Ref(b, vars(layout)["_type_"], value) if issubclass(layout, ctypes._Pointer) else value


def _write(b: Code, layout: Layout, address: Value, value: Argument) -> None:
    if issubclass(layout, AtomicWord | ctypes.Structure | ctypes.Array):
        raise TypeError(f"in {b.function.name}, a {layout.__name__} cannot be assigned to")
    b.store(b.coerce(value, _SCALARS.get(layout, POINTER)), address)


def field_address(record: Ref[Any], name: str) -> Value:
    return record._field(name)[1]


def local(b: Code, layout: type[T], count: int | Value = 1) -> Ref[T]:
    """Room on the stack, which holds junk."""
    size = ctypes.sizeof(layout)  # type: ignore[arg-type]
    if isinstance(count, Value):
        return Ref(b, layout, b.emit(ops.ReserveBytes(), [count * size], POINTER))
    # LLVM keeps a local in registers only if the function starts by reserving it.
    address = Value(POINTER, b.function.body)
    b.function.body.instructions.insert(0, ir.Instruction(ir.Reserve(count * size), (), (address,)))
    return Ref(b, layout, address)


def variable(b: Code, initial: Argument) -> Ref[Any]:
    """A scalar that changes, as `variable.value`."""
    first = b.coerce(initial)
    place = local(b, next(layout for layout, type in _SCALARS.items() if type == first.type))
    place.value = first
    return place


@dataclass(frozen=True)
class Global(Generic[T]):
    """A record that starts as zeros. A call gives its `Ref`."""

    name: str
    layout: type[T]
    per_thread: bool = False

    def __call__(self, b: Code) -> Ref[T]:
        size = ctypes.sizeof(self.layout)  # type: ignore[arg-type]
        op = ops.AddressOfGlobal(self.name, size, self.per_thread)
        return Ref(b, self.layout, b.emit(op, [], POINTER))


HAS_LSE = Global("has_lse", AtomicWord)
"""Whether Arm's atomics may be single instructions, and not loops that retry under contention.

The two kinds work together, so it may be set at any time.
"""
