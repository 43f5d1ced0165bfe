"""The C export: an object file, a header and the weights, for any target from any host."""

from pathlib import Path

import llvmlite.binding as llvm

from tilewright.codegen.machine import emit_object
from tilewright.errors import Error
from tilewright.pipeline import Compiled
from tilewright.runtime.files import Chunk, write_atomically
from tilewright.runtimegen.machine import optimized
from tilewright.shipping import interface


def paths_of(folder: Path, name: str) -> list[Path]:
    return [folder / f"{name}.{suffix}" for suffix in ("weights", "o", "h")]


def export(compiled: Compiled, folder: Path, name: str) -> list[Path]:
    """Writes `name`.o, `name`.h and `name`.weights, and returns their paths.

    Every global symbol starts with `name`, so several models link into one program.
    """
    interface.check_name(name)
    executable, entry = compiled.executable, f"{name}_entry"
    executable.require_tensors("the C export")
    runtime = optimized(interface.runtime_source(executable, name, entry), executable.triple)
    code = emit_object([runtime, _renamed(compiled.llvm, executable.entry, entry)], compiled.target)
    contents: list[list[Chunk]] = [
        interface.weights_file(executable),
        [code],
        [interface.header(executable, name).encode()],
    ]
    files = dict(zip(paths_of(folder, name), contents, strict=True))
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise Error(f"the folder {folder} cannot be made: {error.strerror}") from None
    for path, chunks in files.items():
        write_atomically(path, chunks)
    return list(files)


def _renamed(text: str, old: str, new: str) -> str:
    """The module, with its entry under a new name that a shared library does not export."""
    with llvm.create_context() as context, llvm.parse_assembly(text, context) as module:
        entry = module.get_function(old)
        entry.name, entry.visibility = new, "hidden"
        return str(module)
