"""Where units that were compiled before are found: in the package, this process or the cache.

A unit's name is a digest of all that its code depends on, but for the target and the compiler.
The package's library and the cache's entries are each tied to those two, so none is ever stale.
"""

import hashlib
import pickle
from collections import OrderedDict
from collections.abc import Mapping
from functools import lru_cache
from io import BufferedReader
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import llvmlite

from tilewright.cache.store import Store, entry_name, source_digest
from tilewright.errors import Error
from tilewright.targets import Target, find_target

LIBRARIES = Path(__file__).with_name("libraries")
"""A file for each target, which `tilewright.ahead` writes when the package is built."""

MOST_REMEMBERED = 1024


class UnitCode(NamedTuple):
    code: bytes
    """An object file that defines one function."""
    needs: tuple[str, ...] = ()
    """The routines that must be linked with it."""
    launch: bytes = b""
    """How to launch it, if it is a kernel's own task function."""


class Shelf:
    """With `cache`, it uses the cache's folder too. A target that is made by hand has neither."""

    _remembered: ClassVar[OrderedDict[tuple[str, Target], UnitCode]] = OrderedDict()

    def __init__(self, target: Target, cache: bool) -> None:
        self._target = target
        is_standard = target == find_target(target.name)
        self._library = _library(LIBRARIES / library_name(target)) if is_standard else {}
        self._store = Store.open() if cache and is_standard else None

    def find(self, name: str) -> UnitCode | None:
        found = self._library.get(name) or self._remembered.get((name, self._target))
        if found is None and self._store:
            return self._store.read(self._entry(name), lambda x: UnitCode(*_unsealed(x, b"")))
        return found

    def keep(self, units: Mapping[str, UnitCode]) -> None:
        """A process remembers only routines, which belong to no one model."""
        for name, unit in units.items():
            if not unit.launch:
                self._remembered[name, self._target] = unit
        while len(self._remembered) > MOST_REMEMBERED:
            self._remembered.popitem(last=False)
        if self._store:
            self._store.write({self._entry(name): _sealed((*x,), b"") for name, x in units.items()})

    def _entry(self, name: str) -> str:
        return entry_name(".unit", self._target.name, name)


def library_name(target: Target) -> str:
    return f"{target.name}.units"


def library_file(units: Mapping[str, UnitCode]) -> list[bytes]:
    return _sealed({name: (*unit,) for name, unit in sorted(units.items())}, _compiler())


def read_library(path: Path) -> dict[str, UnitCode]:
    """Empty if it is missing, damaged, or was made by other source or another LLVM."""
    try:
        with path.open("rb") as file:
            return {name: UnitCode(*unit) for name, unit in _unsealed(file, _compiler()).items()}
    except (OSError, Error):
        return {}


_library = lru_cache(maxsize=8)(read_library)


def _compiler() -> bytes:
    return source_digest() + str(llvmlite.__version__).encode()


def _sealed(content: object, maker: bytes) -> list[bytes]:
    data = pickle.dumps(content, 5)
    return [hashlib.sha256(maker + data).digest(), data]


def _unsealed(file: BufferedReader, maker: bytes) -> Any:
    seal, data = file.read(32), file.read()
    if hashlib.sha256(maker + data).digest() != seal:
        raise Error("a compiled unit is damaged")
    return pickle.loads(data)
