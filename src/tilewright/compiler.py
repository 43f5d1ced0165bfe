"""`tilewright.compile`."""

from tilewright.frontends import Source, read
from tilewright.frontends.signature import Shapes
from tilewright.ir.program import Program
from tilewright.passes.context import Context
from tilewright.pipeline import lower
from tilewright.runtime.model import Model
from tilewright.targets import find_target


def compile(
    source: Source,
    *,
    target: str = "host",
    threads: int | None = None,
    shapes: Shapes | None = None,
    function: str | None = None,
    optimize: bool = True,
    cache: bool = True,
) -> Model:
    return compile_program(read(source, shapes or {}, function), target, threads, optimize)


def compile_program(
    program: Program, target: str = "host", threads: int | None = None, optimize: bool = True
) -> Model:
    """Rewrites the program's graph in place."""
    return Model(lower(program, Context(find_target(target), optimize)).executable, threads)
