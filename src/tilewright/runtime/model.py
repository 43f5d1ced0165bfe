"""A compiled model, as its user holds it."""

from collections.abc import Mapping
from typing import Any

from tilewright.runtime.arrays import Array, as_arrays, in_order
from tilewright.runtime.executable import Executable, TensorSpec
from tilewright.runtime.instance import instantiate
from tilewright.runtime.threads import thread_count


class Model:
    """A compiled model. Any number of threads may call it, and the arrays it returns are theirs.

    One compiled for another machine can be inspected and saved, but not run.
    """

    def __init__(self, executable: Executable, threads: int | None = None) -> None:
        self._executable = executable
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

    def __repr__(self) -> str:
        inputs = ", ".join(repr(spec.name) for spec in self.inputs)
        return f"<tilewright.Model ({inputs}) -> ({', '.join(map(repr, self._output_names))})>"
