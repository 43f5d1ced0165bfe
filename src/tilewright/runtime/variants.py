"""The pieces of code that one model has, and how a call finds the one that serves it."""

import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, TypeAlias

from tilewright.errors import InputError
from tilewright.runtime import forks
from tilewright.runtime.arrays import as_arrays, in_order
from tilewright.runtime.dtypes import DType
from tilewright.runtime.edges import PLAIN, Absent, Array, Crossing, Vocabulary
from tilewright.runtime.executable import Compilation, Executable, Interface, Port, TensorSpec
from tilewright.runtime.guards import BrokenGuardError, Guard, Request, Value
from tilewright.runtime.instance import for_this_machine, instantiate
from tilewright.runtime.native.streams import Addresses
from tilewright.runtime.placement import place
from tilewright.runtime.sharing import joined
from tilewright.runtime.shield import shielded

MOST_VARIANTS = 16
"""Beside the first. Past this many, the one that has gone unused the longest is dropped."""

_TABLE_LOCK = threading.RLock()
forks.hold_during_forks(_TABLE_LOCK)

Build: TypeAlias = Callable[[Request, Sequence[tuple[Executable, Guard]]], Executable]
"""Gives new code for a call. It gets what the call has tried, in order, and the failed guards."""

Refusal: TypeAlias = Guard | str
"""Why code did not run a call: the guard that it stopped at, or what is wrong with the call."""


def refusal_in(error: InputError) -> Refusal:
    return error.guard if isinstance(error, BrokenGuardError) else str(error)


class Variant:
    """One loaded executable, with its edges."""

    def __init__(self, for_all_targets: Executable, threads: int) -> None:
        self.for_all_targets = for_all_targets
        self.executable = executable = for_this_machine(for_all_targets)
        self.instance = instantiate(executable, threads)
        place(executable.constants, threads)
        self.refuses_misfits = not any(isinstance(guard, Value) for guard in executable.guards)
        """Whether it can be run without testing its guards first."""
        self._interface = interface = executable.interface.for_callers
        self.specs = tuple(port.spec for port in interface.inputs)
        self.left_out = dict.fromkeys(_optional_inputs(interface))
        self._is_plain = all(x.edge == PLAIN for x in (*interface.inputs, *interface.outputs))
        self._codes = {word: code for code, word in enumerate(interface.vocabulary)}

    def values_of(self, feed: Mapping[str, Any]) -> list[object]:
        if self.left_out and isinstance(feed, Mapping):
            feed = {**self.left_out, **feed}
        return in_order(self.specs, feed)

    def run(
        self, values: Sequence[object], timeout: float | None, stream: int | None = None
    ) -> tuple[Any, ...]:
        if self._is_plain:
            return self.instance.run(as_arrays(self.specs, values), timeout, stream)
        vocabulary = Vocabulary(self._codes, self._interface.vocabulary)
        arrays: list[Array] = []
        for port, value in zip(self._interface.inputs, values, strict=True):
            arrays += port.edge.split(value, port.spec.dtype, _crossing(port, vocabulary))
        results = iter(self.instance.run(arrays, timeout, stream))
        return tuple([port.edge.join(results, vocabulary) for port in self._interface.outputs])

    @property
    def why_not_in_step(self) -> str | None:
        """What keeps it from serving several streams in one pass over its weights."""
        if not self._interface.shares_steps:
            return "an earlier release compiled it"
        return None if self._is_plain else "it takes or gives something other than tensors"

    def run_streams(
        self, feeds: Sequence[Mapping[str, Any]], timeout: float | None, streams: Addresses
    ) -> list[tuple[Any, ...]]:
        arrays = [x for feed in feeds for x in as_arrays(self.specs, self.values_of(feed))]
        results, each = self.instance.run(arrays, timeout, streams), len(self._interface.outputs)
        return [results[i * each : (i + 1) * each] for i in range(len(feeds))]


class Variants:
    """Any number of threads may use it. A call whose variant is kept waits for no compile."""

    def __init__(self, compilation: Compilation, threads: int, build: Build | None) -> None:
        self._compilation, self._threads, self._build = compilation, threads, build
        self._kept = tuple(Variant(x, threads) for x in compilation.variants)
        """The most recently used come first. It is replaced, never changed."""
        self.first = self._kept[0] if self._kept else None
        """It is never dropped, as the others may share its weights."""
        self.usual = self.first if self.first and self.first.refuses_misfits else None
        """The one to try before looking at any guard."""
        self._build_lock = threading.Lock()

    @property
    def compilation(self) -> Compilation:
        ordered = sorted(self._kept, key=lambda variant: variant is not self.first)
        return replace(self._compilation, variants=tuple(x.for_all_targets for x in ordered))

    def run(
        self,
        feed: Mapping[str, Any],
        timeout: float | None,
        refusals: Mapping[Variant, Refusal],
        stream: int | None = None,
    ) -> tuple[Any, ...]:
        """Runs the variant whose guards hold. `refusals` has what `usual` said, if it was tried."""
        call = call_of(self._compilation.interface.for_callers, feed)
        failed: dict[Variant, Guard] = {}
        while True:
            if len(failed) > 2 * MOST_VARIANTS + 1:
                raise InputError(
                    f"no variant serves this call: the last assumes {[*failed.values()][-1]}"
                )
            for variant in self._kept:
                if variant not in failed:
                    outcome = _attempt(variant, call, feed, timeout, stream, refusals.get(variant))
                    if not isinstance(outcome, Guard):
                        self._promote(variant)
                        return outcome
                    failed[variant] = outcome
            self._extend(call, failed)

    def _extend(self, call: Request, failed: Mapping[Variant, Guard]) -> None:
        if self._build is None:
            assumed = ", or that ".join(dict.fromkeys(map(str, failed.values())))
            raise InputError(
                f"the model was saved without code for this call: what it has assumes that "
                f"{assumed}. Make such a call before you save or pickle it"
            )
        with shielded(), self._build_lock:
            kept = self._kept
            if all(variant in failed for variant in kept):  # Or another thread has added one.
                others = [x for variant in kept for x in variant.for_all_targets.by_target]
                executable = self._build(call, [(x.executable, y) for x, y in failed.items()])
                executable = joined(executable.by_target, others) if others else executable
                variant = Variant(executable, self._threads)
                self.first = self.first or variant
                self._keep(variant)

    def _promote(self, variant: Variant) -> None:
        if variant.refuses_misfits:
            self.usual = variant
        if variant is not self._kept[0]:
            self._keep(variant)

    def _keep(self, variant: Variant) -> None:
        with _TABLE_LOCK:
            kept = [variant, *(x for x in self._kept if x is not variant)]
            dropped = [x for x in kept if x is not self.first][MOST_VARIANTS:]
            self._kept = tuple(x for x in kept if x not in dropped)


def _attempt(
    variant: Variant,
    call: Request,
    feed: Mapping[str, Any],
    timeout: float | None,
    stream: int | None,
    refusal: Refusal | None,
) -> tuple[Any, ...] | Guard:
    """The results, or the guard that the call fails. Raises `InputError` for a bad call."""
    broken = [guard for guard in variant.executable.guards if not guard.holds(call)]
    if lenient := [guard for guard in broken if not guard.strict]:
        return lenient[0]
    if refusal is None:
        try:
            return variant.run(variant.values_of(feed), timeout, stream)
        except InputError as error:
            refusal = refusal_in(error)
    if isinstance(refusal, Guard):
        return refusal
    advice = f" (with strict=False, the model does not insist that {broken[0]})" if broken else ""
    raise InputError(refusal + advice)


def call_of(interface: Interface, feed: Mapping[str, Any]) -> Request:
    optional = _optional_inputs(interface)
    omissible = {*optional, *(port.spec.name for port in interface.initializers)}
    required = [port.spec for port in interface.inputs if port.spec.name not in omissible]
    is_mapping = isinstance(feed, Mapping)
    in_order(required, {x: feed[x] for x in feed if x not in omissible} if is_mapping else feed)
    given = {name for name in feed if feed[name] is not None or name not in optional}
    arrays, vocabulary = {}, Vocabulary()
    for port in (*interface.inputs, *interface.initializers):
        name, dtype, _ = port.spec
        if name in given:
            example = port.edge.example(feed[name], dtype, _crossing(port, vocabulary))
            if example is not None:
                arrays[name] = example
    return Request(arrays, frozenset(given & omissible))


def _optional_inputs(interface: Interface) -> list[str]:
    return [port.spec.name for port in interface.inputs if isinstance(port.edge, Absent)]


def _crossing(port: Port, vocabulary: Vocabulary) -> Crossing:
    return Crossing(port.spec.name, partial(_convert, port.spec), vocabulary)


def _convert(spec: TensorSpec, value: object, dtype: DType) -> Array:
    return as_arrays([spec if dtype is spec.dtype else spec._replace(dtype=dtype)], [value])[0]
