"""Compiles the commonest routines when the package is built, so that no first compile has to.

They are whatever some small sample layers need. A routine that is missing costs only time.
"""

from collections.abc import Iterable
from pathlib import Path

from tilewright.ahead.samples import samples
from tilewright.codegen.objects import Objects
from tilewright.codegen.shelf import UnitCode, library_file, library_name, read_library
from tilewright.ir.program import Program
from tilewright.passes.context import Context
from tilewright.pipeline import lower
from tilewright.runtime.files import write_atomically
from tilewright.runtime.shield import shielded
from tilewright.targets import Target
from tilewright.vector.ir import Function


class _Routines(Objects):
    def add(self, function: Function, needs: tuple[str, ...] | None, launch: bytes = b"") -> None:
        if needs is not None and not launch:
            super().add(function, needs)


def routines_of(programs: Iterable[tuple[Program, int]], target: Target) -> dict[str, UnitCode]:
    """Each program comes with its precision."""
    with _Routines(target) as routines:
        for program, precision in programs:
            lower(program, Context(target, precision=precision)).emit(routines)
        return routines.finish()


@shielded()
def write_library(folder: Path, target: Target) -> Path:
    """Leaves one that is current as it is."""
    path = folder / library_name(target)
    if not read_library(path):
        folder.mkdir(exist_ok=True)
        write_atomically(path, library_file(routines_of(samples(), target)), durable=False)
    return path
