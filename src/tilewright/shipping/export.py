"""The C export: an object file, a header and the weights, for any target from any host."""

import re
from pathlib import Path

import llvmlite.binding as llvm

from tilewright.codegen.machine import emit_object, llvm_features
from tilewright.errors import Error, UnsupportedError
from tilewright.pipeline import Compiled
from tilewright.runtime.files import Chunk, write_atomically
from tilewright.runtime.sharing import joined
from tilewright.runtimegen.machine import optimized
from tilewright.shipping import interface


def paths_of(folder: Path, name: str) -> list[Path]:
    return [folder / f"{name}.{suffix}" for suffix in ("weights", "o", "h")]


def export(compiled: Compiled | list[Compiled], folder: Path, name: str) -> list[Path]:
    """Writes `name`.o, `name`.h and `name`.weights, and returns their paths.

    Every global symbol starts with `name`, so several models link into one program. A list
    has the model for each of several targets.
    """
    interface.check_name(name)
    each = compiled if isinstance(compiled, list) else [compiled]
    executable = joined(x.executable for x in each)
    executable.require_tensors("the C export")
    if any(x.interface != executable.interface for x in executable.alternatives):
        raise UnsupportedError("these targets keep state in different types: export each alone")
    entries = [f"{name}_entry{number or ''}" for number in range(len(each))]
    runtime = optimized(interface.runtime_source(executable, name, entries), executable.triple)
    code = emit_object([runtime, *map(_module, each, entries)], each[-1].target)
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


def _module(compiled: Compiled, name: str) -> str:
    """Its entry gets a name that a shared library does not export.

    Each function names its own CPU features, as it may share an object file with other targets'.
    """
    features = f'"target-features"="{llvm_features(compiled.target)}"'
    text = re.sub(r"(?m)^define .* nounwind", lambda x: f"{x[0]} {features}", compiled.llvm)
    with llvm.create_context() as context, llvm.parse_assembly(text, context) as module:
        entry = module.get_function(compiled.executable.entry)
        entry.name, entry.visibility = name, "hidden"
        return str(module)
