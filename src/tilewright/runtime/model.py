"""A compiled model, as its user holds it."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tilewright.errors import Error
from tilewright.runtime import saved
from tilewright.runtime.arrays import Array, as_arrays, in_order
from tilewright.runtime.executable import Executable, TensorSpec
from tilewright.runtime.instance import instantiate, why_unrunnable
from tilewright.runtime.threads import thread_count


class Model:
    """A compiled model. Any number of threads may call it, and the arrays it returns are theirs.

    One compiled for another machine can be inspected and saved, but not run.
    """

    def __init__(self, executable: Executable, threads: int | None = None) -> None:
        self._executable = executable
        self._chosen_threads = threads
        self._threads = thread_count(threads)
        self._output_names = [spec.name for spec in executable.outputs]
        self._instance = instantiate(executable, self._threads)

    @property
    def inputs(self) -> tuple[TensorSpec, ...]:
        return self._executable.inputs

    @property
    def outputs(self) -> tuple[TensorSpec, ...]:
        return self._executable.outputs

    @property
    def metadata(self) -> dict[str, str]:
        """The source's key-value strings."""
        return dict(self._executable.metadata)

    def run(self, feed: Mapping[str, Any], timeout: float | None = None) -> dict[str, Array]:
        """The outputs by name, in the model's order. `timeout` is in seconds."""
        specs = self._executable.inputs
        results = self._instance.run(as_arrays(specs, in_order(specs, feed)), timeout)
        return dict(zip(self._output_names, results, strict=False))

    def __call__(self, *inputs: Any) -> Any:
        """Takes the inputs by position. Returns the one output, or a tuple of several."""
        results = self._instance.run(as_arrays(self._executable.inputs, inputs))
        return results[0] if len(results) == 1 else results

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a `.tw` file, whole or not at all, for `load` to read."""
        saved.write(self._executable, _as_path(path))

    def __reduce__(self) -> tuple[Any, ...]:
        """A default thread count is worked out again by the process that unpickles."""
        return _unpickle, (saved.to_bytes(self._executable), self._chosen_threads)

    def __repr__(self) -> str:
        inputs = ", ".join(repr(spec.name) for spec in self.inputs)
        return f"<tilewright.Model ({inputs}) -> ({', '.join(map(repr, self._output_names))})>"


def load(path: str | os.PathLike[str], *, threads: int | None = None) -> Model:
    """Opens a `.tw` file. It holds machine code, so open only files that you trust."""
    executable = saved.read(_as_path(path))
    if reason := why_unrunnable(executable):
        raise Error(f"{path} cannot run here: {reason}")
    return Model(executable, threads)


def _unpickle(data: bytes, threads: int | None) -> Model:
    return Model(saved.from_bytes(data), threads)


def _as_path(path: str | os.PathLike[str]) -> Path:
    if not isinstance(path, str | os.PathLike) or "\0" in str(path):
        raise Error(f"a saved model needs a path, not {path!r:.80}")
    return Path(path)
