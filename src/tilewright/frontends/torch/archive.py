"""Opens a `.pt2` file, which is a ZIP archive of a graph in JSON and of raw weights.

PyTorch's loader also unpickles sample inputs and objects, and loads AOTInductor's libraries. None
of them is needed, so it gets a copy of the archive that lacks them.
"""

import io
import json
import zipfile
from pathlib import Path
from typing import Any

from torch.export.pt2_archive._package import load_pt2

from tilewright.errors import Error, UnsupportedError
from tilewright.runtime.files import read_file

_GRAPH = "models/model.json"
_SAMPLES = "data/sample_inputs/model.pt"
_VERSIONS = ("archive_format", "archive_version", "byteorder", ".data/version")
_TENSORS = {"weights": "weight_", "constants": "tensor_"}
"""The folders of tensors, and how their files' names start."""


def load(path: Path) -> Any:
    """Gives the `ExportedProgram`."""
    try:
        return load_pt2(_needed_part(read_file(path))).exported_programs["model"]
    except Error:
        raise
    except OSError as error:
        raise Error(f"it cannot be read: {error.strerror or error}") from None
    except Exception as error:  # PyTorch's loader has no error class of its own.
        cause = f"{error.__cause__ or error}"[:300]
        raise Error(f"it is damaged, or is not what torch.export.save writes: {cause}") from error


def _needed_part(data: bytes) -> io.BytesIO:
    """Reading a member checks its checksum."""
    part = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(data)) as old, zipfile.ZipFile(part, "w") as new:
        members = {name.partition("/")[2]: name for name in old.namelist()}
        if _GRAPH not in members:
            raise Error("it holds no exported program: write one with torch.export.save")
        kept = [name for name in _VERSIONS if name in members]
        for kind, prefix in _TENSORS.items():
            listing = f"data/{kind}/model_{kind}_config.json"
            kept.append(listing)
            for name, entry in json.loads(old.read(members[listing]))["config"].items():
                if entry["use_pickle"] or not entry["path_name"].startswith(prefix):
                    raise UnsupportedError(
                        f"{name!r} is a pickled object, and opening one can run any code. "
                        "If you trust the file, compile torch.export.load(path)"
                    )
                kept.append(f"data/{kind}/{entry['path_name']}")
        for name in dict.fromkeys(kept):
            new.writestr(f"model/{name}", old.read(members[name]))
        new.writestr(f"model/{_GRAPH}", _with_plain_containers(old.read(members[_GRAPH])))
        new.writestr(f"model/{_SAMPLES}", b"")
    part.seek(0)
    return part


def _with_plain_containers(graph: bytes) -> str:
    """So that the library that defines a result's class, such as Transformers, is not needed."""
    program = json.loads(graph)
    for call in program["graph_module"]["module_call_graph"]:
        for side in ("in_spec", "out_spec") if call.get("signature") else ():
            protocol, tree = json.loads(call["signature"][side])
            call["signature"][side] = json.dumps([protocol, _plain(tree, program)])
    return json.dumps(program)


def _plain(tree: dict[str, Any], program: dict[str, Any]) -> dict[str, Any]:
    if tree["type"] is None:
        return tree
    children = [_plain(child, program) for child in tree["children_spec"]]
    if tree["type"] == "collections.namedtuple":
        keys = program["graph_module"]["treespec_namedtuple_fields"][tree["context"]]["field_names"]
    else:
        keys = json.loads(tree["context"]) if isinstance(tree["context"], str) else None
    if keys := keys_in(keys, len(children)):
        return {"type": "builtins.dict", "context": json.dumps(keys), "children_spec": children}
    kind = tree["type"] if tree["type"] in ("builtins.dict", "builtins.list") else "builtins.tuple"
    context = tree["context"] if kind == tree["type"] else "null"
    return {"type": kind, "context": context, "children_spec": children}


def keys_in(context: Any, count: int) -> list[str] | None:
    """The names of a container's `count` items, from what PyTorch's pytrees record of it."""
    context = getattr(context, "_fields", context)
    if not isinstance(context, list | tuple) or not context:
        return None
    keys = context[0] if isinstance(context[0], list) else context  # The first is a dataclass's.
    return list(keys) if len(keys) == count and all(isinstance(x, str) for x in keys) else None
