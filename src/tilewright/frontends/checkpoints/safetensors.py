"""The safetensors container: the length of a JSON header, the header, and then the data."""

import os

from tilewright.errors import Error, UnsupportedError
from tilewright.frontends.checkpoints.files import Files, json_object
from tilewright.frontends.checkpoints.settings import Settings
from tilewright.frontends.checkpoints.weights import Stored, require_within
from tilewright.frontends.common.errors import located
from tilewright.ir.dtypes import BF16, F16, F32
from tilewright.ir.graph import expect

WHOLE, INDEX = "model.safetensors", "model.safetensors.index.json"

_DTYPES = {"F32": F32, "F16": F16, "BF16": BF16}
_LENGTH_BYTES = 8


def read_tensors(files: Files) -> dict[str, Stored]:
    if files.has(WHOLE):
        return _read_shard(files, WHOLE)
    if not files.has(INDEX):
        raise UnsupportedError(f"it has neither {WHOLE} nor {INDEX}, and no other weights are read")
    homes = Settings(files.json(INDEX)).get("weight_map", dict)
    shards = {name: _read_shard(files, name) for name in dict.fromkeys(map(str, homes.values()))}
    for name, home in homes.items():
        expect(name in shards[str(home)], f"{home!r} lacks the tensor {name!r}")
    return {name: shards[str(home)][name] for name, home in homes.items()}


def _read_shard(files: Files, name: str) -> dict[str, Stored]:
    with files.open(name) as file, located(name):
        size = os.fstat(file.fileno()).st_size
        start = _LENGTH_BYTES + int.from_bytes(file.read(_LENGTH_BYTES), "little")
        expect(start <= size, f"it is cut short or damaged: its header goes past its {size} bytes")
        header = json_object(file.read(start - _LENGTH_BYTES), "its header")
        header.pop("__metadata__", None)
        tensors = [_stored(Settings(header), x, name, start) for x in header]
        require_within(tensors, size)
    return {x.name: x for x in tensors}


def _stored(header: Settings, name: str, file: str, start: int) -> Stored:
    with located(f"tensor {name!r:.80}"):
        entry = Settings(header.get(name, dict))
        shape, (first, end) = entry.get("shape", list), entry.get("data_offsets", list)
        if not all(type(x) is int and x >= 0 for x in (*shape, first, end)):
            raise Error("its shape and offsets are not all whole numbers")
        stored = Stored(name, tuple(shape), entry.choice("dtype", _DTYPES), file, start + first)
        expect(end - first == stored.nbytes, f"it has {end - first} bytes of {stored.nbytes}")
    return stored
