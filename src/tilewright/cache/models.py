"""Whole models in the cache, as `.tw` files.

Which further files a model names is known only once it has been parsed. So a miss lists them in a
`.json` file under the hash of the model alone, and a hit imports no reader.
"""

import json
from collections.abc import Callable, Mapping
from typing import NamedTuple, TypeAlias

from tilewright.cache.origin import Origin
from tilewright.cache.store import Store, entry_name
from tilewright.progress import LOGGER
from tilewright.records import record
from tilewright.runtime import saved
from tilewright.runtime.executable import Compilation, Executable

Compile: TypeAlias = Callable[[], tuple[Executable, Mapping[str, object]]]
"""Also gives the further files that the model names, as `Program.data_files` has them."""

_HIT = "found %s in the compile cache"


class Found(NamedTuple):
    executable: Executable
    fingerprint: bytes | None
    """Of what it was compiled from, if that is known."""
    data_files: tuple[str, ...] = ()


@record
class ModelCache:
    """With `mapped`, a model's weights stay in its entry, where all processes share them."""

    mapped: bool = False

    def find(self, origin: Origin, settings: str, compile: Compile) -> Found:
        """What `compile` returns, or returned before for the same model, settings and compiler."""
        store = Store.open()
        name = origin.path.name if origin.path else ""  # It decides those of GGUF's further shards.
        listing = origin.digest and entry_name(".json", origin.digest, name)
        if store and listing:
            files = store.read(listing, lambda file: [*map(str, json.load(file))]) or ()
            fingerprint = origin.fingerprint(files) or b""
            if executable := self._load(store, entry_name(".tw", fingerprint, settings)):
                LOGGER.info(_HIT, origin.label)
                return Found(executable, fingerprint, tuple(files))
        executable, versions = compile()
        as_read = origin.fingerprint_as_read(versions)
        if store and listing and as_read:
            executable = self._keep(store, entry_name(".tw", as_read, settings), executable)
            if versions:
                store.write({listing: [json.dumps(list(versions)).encode()]})
        return Found(executable, as_read, tuple(versions))

    def find_by_fingerprint(
        self, fingerprint: bytes, settings: str, subject: str, compile: Callable[[], Executable]
    ) -> Executable:
        """For a model that has been read already."""
        if (store := Store.open()) is None:
            return compile()
        name = entry_name(".tw", fingerprint, settings)
        if executable := self._load(store, name):
            LOGGER.info(_HIT, subject)
            return executable
        return self._keep(store, name, compile())

    def _load(self, store: Store, name: str) -> Executable | None:
        return store.read(name, lambda file: saved.from_file(file, name, self.mapped).variants[0])

    def _keep(self, store: Store, name: str, executable: Executable) -> Executable:
        store.write({name: saved.chunks(Compilation.of(executable))})
        return (self._load(store, name) if self.mapped else None) or executable
