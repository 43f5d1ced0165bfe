"""Gathers a model's object files: from the shelf, or from LLVM while Python emits the next."""

from concurrent.futures import Future
from dataclasses import replace

from tilewright.codegen.background import Background
from tilewright.codegen.llvm import write_llvm
from tilewright.codegen.machine import ParsedModule
from tilewright.codegen.shelf import Shelf, UnitCode
from tilewright.runtime.threads import usable_cpus
from tilewright.stopwatch import timed
from tilewright.targets import Target
from tilewright.vector.ir import Function
from tilewright.vector.lowering import lower_function

MOST_THREADS = 4
"""More would wait for Python."""


class Objects(Background[UnitCode]):
    """A `Collection` of compiled functions."""

    def __init__(self, target: Target, cache: bool = False) -> None:
        super().__init__(min(usable_cpus(), MOST_THREADS))
        self._target, self._shelf = target, Shelf(target, cache)
        self._found: dict[str, UnitCode] = {}
        self._made: dict[str, Future[UnitCode]] = {}
        self._private: set[str] = set()

    def has(self, name: str) -> bool:
        if name in self._found or name in self._made:
            return True
        unit = self._shelf.find(name)
        if unit is None or not all(map(self.has, unit.needs)):
            return False
        self._found[name] = unit
        return True

    def launch_of(self, name: str) -> bytes:
        return self._found[name].launch if self.has(name) and name in self._found else b""

    def add(self, function: Function, needs: tuple[str, ...] | None, launch: bytes = b"") -> None:
        name = function.name
        with timed("legalize", name):
            legal = replace(lower_function(function, self._target), exported=True)
        with timed("write", name):
            text = write_llvm({name: legal})
        # Not on the other threads: after each of its many short calls they would wait for the GIL.
        with timed("llvm parse", name):
            module = ParsedModule([text], self._target)

        @timed("llvm", name)
        def emit() -> UnitCode:
            return UnitCode(module.emit(cold=function.cold), needs or (), launch)

        self._made[name] = self.submit(emit)
        if needs is None:
            self._private.add(name)

    def finish(self) -> dict[str, UnitCode]:
        """In an order that does not depend on where each came from."""
        made = {name: future.result() for name, future in self._made.items()}
        self._shelf.keep({name: x for name, x in made.items() if name not in self._private})
        return dict(sorted({**self._found, **made}.items()))
