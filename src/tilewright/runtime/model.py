"""A compiled model, as its user holds it."""

import os
import time
from collections.abc import Mapping, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Protocol

from tilewright.errors import Error, InputError, UnsupportedError
from tilewright.runtime import saved
from tilewright.runtime.executable import Compilation, Executable, TensorSpec
from tilewright.runtime.files import checked_path, refuse_overwriting
from tilewright.runtime.instance import for_this_machine, nanoseconds, why_unrunnable
from tilewright.runtime.native.streams import Addresses
from tilewright.runtime.plan import StreamPlan
from tilewright.runtime.shield import shielded
from tilewright.runtime.stream import Stream, blaming_stream, run_together
from tilewright.runtime.threads import thread_count
from tilewright.runtime.variants import Build, Variants, refusal_in


class Source(Protocol):
    """What a model was compiled from."""

    @property
    def files(self) -> tuple[Path, ...]: ...

    def export(self, folder: Path, name: str) -> list[Path]: ...


class Model:
    """A compiled model. Any number of threads may call it, and the arrays it returns are theirs.

    One compiled for another machine can be inspected and saved, but not run.
    """

    def __init__(
        self,
        compiled: Compilation | Executable,
        threads: int | None = None,
        build: Build | None = None,
        source: Source | None = None,
    ) -> None:
        self._source = source
        whole = Compilation.of(compiled) if isinstance(compiled, Executable) else compiled
        self._interface, self._metadata = whole.interface.for_callers, whole.metadata
        self._waiting_for = whole.waiting_for
        self._chosen_threads = threads
        self._threads = thread_count(threads)
        self._input_names = [spec.name for spec in self.inputs]
        self._output_names = [port.spec.name for port in self._interface.outputs]
        self._variants = Variants(whole, self._threads, build)

    @property
    def inputs(self) -> tuple[TensorSpec, ...]:
        return tuple(port.spec for port in self._interface.inputs)

    @property
    def outputs(self) -> tuple[TensorSpec, ...]:
        return tuple(port.spec for port in self._interface.outputs)

    @property
    def metadata(self) -> dict[str, str]:
        """The source's key-value strings."""
        return dict(self._metadata)

    def run(self, feed: Mapping[str, Any], timeout: float | None = None) -> dict[str, Any]:
        """The outputs by name, in the model's order. `timeout` is in seconds of running.

        For a model with state, it is the first call of a new stream.
        """
        run = self.stream().run if self._interface.state else self._step
        return run(feed, timeout)

    def stream(self) -> Stream:
        """A series of calls, each of which takes the state that the last one left."""
        self._require_state()
        return Stream(self._plan, self._step)

    def run_streams(
        self,
        streams: Sequence[Stream],
        feeds: Sequence[Mapping[str, Any]],
        timeout: float | None = None,
    ) -> list[dict[str, Any]]:
        """Runs each stream on its feed, in one pass over the weights, and gives their results.

        Each gets the bits that it would get alone. If it fails, every stream is as it was.
        """
        self._require_state()
        return run_together(streams, feeds, self._step, partial(self._steps, timeout=timeout))

    def _require_state(self) -> None:
        if not self._interface.state:
            raise Error("the model has no state: compile it with `state`, as in state='auto'")

    def _steps(
        self, feeds: Sequence[Mapping[str, Any]], streams: Addresses, timeout: float | None
    ) -> list[dict[str, Any]]:
        began, usual = time.monotonic_ns(), self._variants.usual
        reason = usual.why_not_in_step if usual else "the values of its inputs choose its code"
        if usual and not reason:
            try:
                results = usual.run_streams(feeds, timeout, streams)
                return [dict(zip(self._output_names, x, strict=True)) for x in results]
            except InputError as error:  # Another variant may serve that stream.
                reason = f"the code that it last used refuses one: {error}"
        from tilewright.progress import LOGGER

        LOGGER.info("the model runs its streams one after another, as %s", reason)

        def step(number: int) -> dict[str, Any]:
            spent = time.monotonic_ns() - began
            left = None if timeout is None else max(nanoseconds(timeout) - spent, 1) / 1e9
            with blaming_stream(number):
                return self._step(feeds[number], left, streams[number])

        return list(map(step, range(len(feeds))))

    @cached_property
    def _plan(self) -> StreamPlan:
        return StreamPlan(self._executable)

    def _step(
        self, feed: Mapping[str, Any], timeout: float | None, stream: int | None = None
    ) -> dict[str, Any]:
        refusals = {}
        if usual := self._variants.usual:
            try:
                results = usual.run(usual.values_of(feed), timeout, stream)
                return dict(zip(self._output_names, results, strict=False))
            except InputError as error:
                refusals[usual] = refusal_in(error)
        results = self._variants.run(feed, timeout, refusals, stream)
        return dict(zip(self._output_names, results, strict=False))

    def __call__(self, *inputs: Any) -> Any:
        """Takes the inputs by position. Returns the one output, or a tuple of several."""
        names, refusals = self._input_names, {}
        if len(inputs) != len(names):
            raise InputError(f"the model takes the inputs {names}, but was given {len(inputs)}")
        if self._interface.state:
            results = tuple(self.run(dict(zip(names, inputs, strict=True))).values())
            return results[0] if len(results) == 1 else results
        if (usual := self._variants.usual) and len(usual.specs) == len(inputs):
            try:
                results = usual.run(inputs, None)
                return results[0] if len(results) == 1 else results
            except InputError as error:
                refusals[usual] = refusal_in(error)
        results = self._variants.run(dict(zip(names, inputs, strict=True)), None, refusals)
        return results[0] if len(results) == 1 else results

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a `.tw` file, whole or not at all, with the variants that are built so far."""
        file = checked_path(path, "a saved model")
        refuse_overwriting([file], self._source.files if self._source else ())
        saved.write(self._code("saved"), file)

    def export(self, folder: str | os.PathLike[str], name: str = "model") -> list[Path]:
        """Writes `name`.o, `name`.h and `name`.weights for a C program, and gives their paths."""
        if not isinstance(name, str):
            raise Error(f"the name of an export is a string, not {name!r:.80}")
        path = checked_path(folder, "an export")
        if self._source:
            return self._source.export(path, name)
        with shielded():
            from tilewright.shipping.export import export_code

            return export_code(self._code("exported").variants[0], path, name)

    def __reduce__(self) -> tuple[Any, ...]:
        """A default thread count is worked out again by the process that unpickles."""
        return _unpickle, (saved.to_bytes(self._code("pickled")), self._chosen_threads)

    def __repr__(self) -> str:
        inputs, outputs = (", ".join(repr(y.name) for y in x) for x in (self.inputs, self.outputs))
        return f"<tilewright.Model ({inputs}) -> ({outputs})>"

    @property
    def _executable(self) -> Executable:
        """For tools that work on one piece of code."""
        return for_this_machine(self._code("treated as one piece of code").variants[0])

    def _code(self, action: str) -> Compilation:
        if self._variants.first is None:
            raise UnsupportedError(
                f"the model cannot be {action} before it has been called, as it has no code yet: "
                f"{self._waiting_for}"
            )
        return self._variants.compilation


def load(
    path: str | os.PathLike[str], *, threads: int | None = None, mapped: bool = False
) -> Model:
    """Opens a `.tw` file. It holds machine code, so open only files that you trust.

    With `mapped`, the weights stay in the file, where processes share them. Nothing may then write
    into it.
    """
    compilation = saved.read(checked_path(path, "a saved model"), mapped)
    for executable in compilation.variants:
        if reason := why_unrunnable(for_this_machine(executable)):
            raise Error(f"{path} cannot run here: {reason}")
    return Model(compilation, threads)


def _unpickle(data: bytes, threads: int | None) -> Model:
    return Model(saved.from_bytes(data), threads)
