"""Generated code's side of `runtime.abi`: the services that it calls, and how it fails."""

import struct
from collections.abc import Sequence
from typing import NamedTuple

from tilewright.ir.dtypes import F64, I64
from tilewright.ir.sizes import Atom, Size, atoms_in, bounds, from_terms, terms
from tilewright.runtime import abi
from tilewright.runtime.abi import Status
from tilewright.runtime.guards import Guard
from tilewright.vector import ir
from tilewright.vector.ir import INDEX, POINTER, STATUS, Operand, Type, Value
from tilewright.vector.symbolic import SizeBuilder

MOST_BYTES = 1 << 46
"""More than any machine has, and little enough that sums of such sizes cannot overflow."""

MOST_PRODUCT = 1 << 58


class Field(NamedTuple):
    """An integer in a record, and the one value that it may have."""

    offset: int
    nbytes: int
    value: int
    problem: str
    """`<0>` stands for what it holds instead."""


def _escaped(problem: str) -> str:
    return problem.replace("%", "%%").replace("\0", "")


class RunContext:
    def __init__(
        self, b: SizeBuilder, address: Value, system: str, guards: Sequence[Guard]
    ) -> None:
        self.b, self.address, self._system = b, address, system
        self._numbers = {None: abi.BAD_CALL} | {x: i for i, x in enumerate(guards, 1)}
        self._checked: dict[Size, ir.Block] = {}
        self.stop_if(self._field("version", INDEX) < abi.VERSION, Status.WRONG_VERSION)
        self.threads = self._field("threads", INDEX)

    def _place(self, name: str) -> Value:
        return self.b.offset(self.address, getattr(abi.Context, name).offset)

    def _field(self, name: str, type: Type) -> Value:
        return self.b.load(type, self._place(name))

    def stop_if(self, condition: Value, status: Status) -> None:
        self.b.return_if(condition, self.b.constant(status, STATUS))

    def explain(
        self, problem: str, details: Sequence[Value] = (), guard: Guard | None = None
    ) -> None:
        """Says why the run fails, if it does next. `<0>` and `<1>` stand for the details."""
        text = _escaped(problem)
        for i, detail in enumerate(details):
            if f"<{i}>" in text:
                text = text.replace(f"<{i}>", f"%{i + 1}$ld")
                self.b.store(
                    self.b.convert(detail, I64), self.b.offset(self._place("details"), i, I64)
                )
            elif i == 0:
                # A format may not skip an argument.
                return self.explain(problem.replace("<1>", "<0>"), details[1:], guard)
        return self._blame(self.b.emit(ir.Text(text), [], POINTER), guard)

    def _blame(self, message: Value, guard: Guard | None = None) -> None:
        self.b.store(message, self._place("message"))
        self.b.store(self.b.constant(self._numbers[guard]), self._place("check"))

    def refuse_if(
        self,
        condition: Value,
        problem: str,
        details: Sequence[Value] = (),
        guard: Guard | None = None,
    ) -> None:
        with self.b.when(condition):
            self.explain(problem, details, guard)
        self.stop_if(condition, Status.BAD_INPUT)

    def require_fields(self, record: Value, fields: Sequence[Field]) -> None:
        """One loop over a table, as a model that takes its weights as inputs has thousands."""
        if not fields:
            return
        b, rows, texts, row = self.b, bytearray(), bytearray(), struct.Struct("<5q")
        for offset, nbytes, value, problem in fields:
            within, spare = offset % 8, 8 - nbytes
            rows += row.pack(offset - within, 8 * (spare - within), 8 * spare, value, len(texts))
            texts += _escaped(problem).replace("<0>", "%1$ld").encode(errors="replace") + b"\0"
        table, messages = b.data(bytes(rows)), b.data(bytes(texts))
        with b.loop(0, len(rows), row.size) as start:
            cells = (b.load(INDEX, b.offset(table, start + 8 * i)) for i in range(5))
            word, left, right, expected, text = cells
            given = b.load(INDEX, b.offset(record, word)) << left >> right
            with b.when(is_wrong := b.compare("ne", given, expected)):
                b.store(given, self._place("details"))
                self._blame(b.offset(messages, text))
            self.stop_if(is_wrong, Status.BAD_INPUT)

    def checked_size(self, size: Size) -> Value:
        """Its value, once floats have shown that no product within it overflows."""
        for atom in atoms_in([size], self._is_unchecked):
            if self._is_unchecked(atom):
                for operand in atom.operands:
                    self._check_products(operand)
                self._checked[atom] = self.b.block
        self._check_products(size)
        return self.b.size(size)

    def _is_unchecked(self, size: Size) -> bool:
        return size not in self._checked or not self._checked[size].open

    def _check_products(self, size: Size) -> None:
        b = self.b
        if isinstance(size, Atom) or not self._is_unchecked(size):
            return
        self._checked[size] = b.block
        for atoms, factor in terms(size).items():
            is_product = (len(atoms), abs(factor)) != (1, 1)
            if is_product and max(map(abs, bounds(from_terms({atoms: factor})))) > MOST_PRODUCT:
                term = b.constant(float(factor), Type(F64))
                for atom in atoms:
                    term = term * b.convert(b.size(atom), F64)
                self.stop_if(abs(term) > MOST_PRODUCT, Status.OUT_OF_MEMORY)

    def checked_bytes(self, nbytes: Size) -> Value:
        value = self.checked_size(nbytes)
        self.stop_if((value < 0) | (value > MOST_BYTES), Status.OUT_OF_MEMORY)
        return value

    def allocate(self, nbytes: Value) -> Value:
        (block,) = self.b.call(self._field("allocate", POINTER), [self.address, nbytes], POINTER)
        self.stop_if(self.b.compare("eq", block, self.null), Status.OUT_OF_MEMORY)
        return block

    @property
    def null(self) -> Value:
        return Value(POINTER, self.b.function.body, 0)

    def release(self, block: Value) -> None:
        self.b.call(self._field("release", POINTER), [self.address, block])

    @property
    def is_paged(self) -> Value:
        return self._field("is_paged", INDEX)

    def serve(self, name: str, *operands: Operand) -> None:
        """Calls a function of the context that gives a status, and fails if that does."""
        (status,) = self.b.call(self._field(name, POINTER), [self.address, *operands], STATUS)
        self.b.return_if(self.b.compare("ne", status, Status.OK), status)

    def wait(self) -> None:
        """Comes before the entry itself reads or writes a tensor."""
        self.serve("wait")

    def copy(self, destination: Value, source: Value, nbytes: Value) -> None:
        self.b.call("memcpy", [destination, source, nbytes], POINTER)

    def duplicate(self, source: Value, nbytes: Size) -> Value:
        """A new block with the same bytes."""
        length = self.checked_bytes(nbytes)
        block = self.allocate(length)
        self.copy(block, source, length)
        return block

    def store_seed(self, address: Value, counts_runs: bool) -> None:
        """The word that `ops.Seed` stands for."""
        b, given = self.b, self._field("run_number" if counts_runs else "seed", INDEX)
        b.store(given, address)
        if counts_runs:
            return
        calls: list[tuple[str, list[Operand]]] = [("getentropy", [address, 8])]
        if self._system == "windows":
            calls = [("rand_s", [b.offset(address, start)]) for start in (0, 4)]
        with b.when(b.compare("eq", given, 0)):
            for function, arguments in calls:
                (status,) = b.call(function, arguments, STATUS)
                self.refuse_if(b.compare("ne", status, 0), "the system gave no random bits")

    def stop_if_cancelled(self) -> None:
        self.serve("parallel_for", self.null, self.null, 0, 1)
