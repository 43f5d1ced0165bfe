"""The C export: an object file, a header and the weights, for any target from any host."""

import re
from pathlib import Path

import llvmlite.binding as llvm

from tilewright.codegen.machine import emit_object, llvm_features
from tilewright.errors import Error, UnsupportedError
from tilewright.pipeline import Compiled
from tilewright.runtime.executable import Executable
from tilewright.runtime.files import Chunk, write_atomically
from tilewright.runtime.plan import StreamPlan
from tilewright.runtime.sharing import joined
from tilewright.runtimegen.machine import object_code, optimized
from tilewright.shipping import interface
from tilewright.shipping.elf import join_objects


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
    runtime, entries = _runtime(executable, name)
    code = emit_object([runtime, *map(_module, each, entries)], each[-1].target)
    return _write(executable, code, folder, name)


def export_code(executable: Executable, folder: Path, name: str) -> list[Path]:
    """The same from a model's own object files, which is all that a saved one has."""
    interface.check_name(name)
    if interface.platform_of(executable)[1] != "linux":
        raise UnsupportedError(
            f"an export for {executable.triple} needs the model's source, and this model has none: "
            "give tw.compile the path of the source"
        )
    runtime, entries = _runtime(executable, name)
    pairs = zip(executable.by_target, entries, strict=True)
    groups = [(x.objects, {entry: x.entry}) for x, entry in pairs]
    code = join_objects(object_code(runtime, executable.triple, level=2), groups)
    return _write(executable, code, folder, name)


def _runtime(executable: Executable, name: str) -> tuple[str, list[str]]:
    """LLVM IR for the header's functions, and what it calls the entry of each target."""
    executable.require_tensors("the C export")
    if len(set(map(_signature, executable.by_target))) > 1:
        raise UnsupportedError("these targets keep state in different types: export each alone")
    entries = [f"{name}_entry{number or ''}" for number in range(len(executable.by_target))]
    return optimized(
        interface.runtime_source(executable, name, entries), executable.triple
    ), entries


def _signature(executable: Executable) -> object:
    """What one header and one runtime fix for all targets. The names of sizes may differ."""
    dtypes = tuple(x.dtype for x in (*executable.inputs, *executable.outputs))
    return dtypes, StreamPlan(executable).data


def _write(executable: Executable, code: bytes, folder: Path, name: str) -> list[Path]:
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
