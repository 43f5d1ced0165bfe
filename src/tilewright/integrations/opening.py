"""Turns a session's source and options into a model, and runs that as the options ask.

An option that changes results is honoured, or else refused.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np

from tilewright.errors import Error, InputError, UnsupportedError
from tilewright.integrations.descriptions import ModelMetadata, NodeArg, node_arg
from tilewright.integrations.handover import HandedOver, Spare
from tilewright.integrations.ort_errors import also
from tilewright.integrations.ort_options import (
    HeldByOptions,
    adapter_inputs,
    any_value_lives,
    data_folder_of,
    entry_of,
    is_native,
    their_seed,
)
from tilewright.options import Function, Options, Precision, Targets, Weight
from tilewright.records import record
from tilewright.runtime.edges import PLAIN, Absent
from tilewright.runtime.executable import Port
from tilewright.runtime.files import version_of
from tilewright.runtime.instance import CONTROLS, StoppedError
from tilewright.runtime.model import Model, load
from tilewright.runtime.native.records import Controls
from tilewright.runtime.shield import shielded
from tilewright.runtime.threads import thread_count

_VALUE_LAYOUT = "session.gqa_value_layout"
_FLUSH_SUBNORMALS = "session.set_denormal_as_zero"


@record
class Settings:
    """The keywords of a session that are Tilewright's own."""

    precision: Precision | None = None
    outputs: Sequence[str] | None = None
    target: Targets = "host"
    mapped: bool = False
    operators: tuple[Function, ...] = ()
    skip_padding: bool = False
    fallback: bool = True

    @property
    def may_hand_over(self) -> bool:
        """ONNX Runtime would ignore the others, and so give other results."""
        return self.fallback and self.outputs is None and not (self.operators or self.skip_padding)


@dataclass
class Opened:
    """A session's compiled model."""

    model: Model
    flushes_subnormals: bool = False
    fixed_sizes: dict[str, int] = field(default_factory=dict)
    """The named sizes that the options give a number."""
    spare: Spare | None = None
    """For a call whose variant cannot be compiled."""
    seed: int = 0
    """For random operators that have none. With 0 they ask the system."""

    def __reduce__(self) -> tuple[Any, ...]:
        """Without the seed, or every worker would draw the same numbers."""
        return Opened, (self.model, self.flushes_subnormals, self.fixed_sizes)

    @cached_property
    def size_names(self) -> list[str]:
        sizes = (size for spec in self.model.inputs for size in spec.shape)
        return list(dict.fromkeys(size for size in sizes if isinstance(size, str)))

    def get_inputs(self) -> list[NodeArg]:
        return self._described(self.model._interface.inputs, {})

    def get_outputs(self) -> list[NodeArg]:
        interface = self.model._interface
        return self._described(interface.outputs, dict(interface.statement.output_shapes))

    def get_overridable_initializers(self) -> list[NodeArg]:
        return self._described(self.model._interface.initializers, {})

    def get_modelmeta(self) -> ModelMetadata:
        return ModelMetadata(self.model.metadata, **dict(self.model._interface.statement.fields))

    def _described(self, ports: Sequence[Port], declared: Mapping[str, Any]) -> list[NodeArg]:
        sizes = self.size_names, self.fixed_sizes
        return [node_arg(x, declared.get(x.spec.name, ()), *sizes) for x in ports]

    def run(
        self, names: Sequence[str] | None, feed: Mapping[str, Any], options: Any, adapted: bool
    ) -> list[Any]:
        """Not every kind of call is `adapted`, or takes LoRA adapters."""
        if type(feed) is dict and list in map(type, feed.values()):
            feed = self._with_lists_converted(feed)
        results = self._results(feed, options, adapted)
        try:
            return [results[name] for name in names or results]
        except (KeyError, TypeError):
            problem = f"the outputs {names!r} are not all among the model's {list(results)}"
            raise also(InputError(problem), "InvalidArgument") from None

    def _with_lists_converted(self, feed: Mapping[str, Any]) -> dict[str, Any]:
        """ONNX Runtime lets NumPy do it, which reads "1.5" as a number, and None as NaN."""
        converted, interface = dict(feed), self.model._interface
        for port in (*interface.inputs, *interface.initializers):
            name, dtype, _ = port.spec
            if port.edge == PLAIN and type(feed.get(name)) is list:
                with suppress(ArithmeticError, TypeError, ValueError), np.errstate(all="raise"):
                    converted[name] = np.array(feed[name], dtype)
        return converted

    def _results(self, feed: Mapping[str, Any], options: Any, adapted: bool) -> dict[str, Any]:
        if options is None and not (self.flushes_subnormals or self._runs):
            return self.model.run(feed)

        def should_stop() -> bool:
            return bool(getattr(options, "terminate", False))

        if should_stop():
            raise Error("the run was not started, as run_options.terminate is set")
        if adapted and is_native(options, "RunOptions") and isinstance(feed, Mapping):
            feed = {**feed, **adapter_inputs(options, self._omissible)}
        number = next(self._runs) if self._runs else 0
        seed = self.seed and self.seed + number
        earlier = CONTROLS.set(Controls(should_stop, self.flushes_subnormals, number, seed))
        try:
            return self.model.run(feed)
        except StoppedError:
            raise Error("the run was stopped, as run_options.terminate is set") from None
        finally:
            CONTROLS.reset(earlier)

    @cached_property
    def _runs(self) -> Iterator[int] | None:
        """Numbers them, if it matters: as in ONNX Runtime, a seed's draws go on from run to run."""
        return count() if self.model._interface.statement.is_random else None

    @cached_property
    def _omissible(self) -> list[Port]:
        interface = self.model._interface
        optional = (x for x in interface.inputs if isinstance(x.edge, Absent))
        return [*interface.initializers, *optional]


def is_saved(source: object) -> bool:
    return isinstance(source, str) and Path(source).suffix == ".tw"


def require_runnable(target: Targets) -> None:
    if target == "host":
        return
    from tilewright.targets.fleet import find_fleet, runs_here

    if not any(map(runs_here, find_fleet(Options.checked(target=target).targets))):
        raise Error(f"a session runs where it is opened, and this machine is no {target!r}")


def open_model(
    source: Any, options: Any, settings: Settings, theirs: Mapping[str, Any]
) -> Opened | HandedOver:
    """`theirs` has the further keywords for ONNX Runtime, should it take over."""
    if is_saved(source):
        return _open(source, options, settings, None)
    from tilewright.frontends import format_of

    require_runnable(settings.target)
    thread_count(options.intra_op_num_threads or None)
    if not settings.may_hand_over or format_of(source) != "onnx":
        return _open(source, options, settings, None)
    absolute = str(Path(source).absolute()) if isinstance(source, str) else source
    spare = Spare(absolute, options, theirs)
    try:
        return _open(source, options, settings, spare)
    except (Error, AssertionError) as error:  # The last is a fault in the compiler.
        refusal = error
    with shielded():
        return spare.take_over(refusal)


def _open(source: Any, options: Any, settings: Settings, spare: Spare | None) -> Opened:
    if (layout := entry_of(options, _VALUE_LAYOUT)) not in (None, "", "BNSH"):
        raise UnsupportedError(f"sess_options: {_VALUE_LAYOUT} cannot be {layout!r}, only 'BNSH'")
    held = HeldByOptions(options) if is_native(options, "SessionOptions") else None
    # Few options hold weights, and only a model that is compiled or parsed can tell their names.
    model = None if held and held.has_external_data() else _model(source, options, settings, {})
    if held and (model is None or held.shared_among(model._interface.statement.weights)):
        if is_saved(source):
            raise Error(f"{source} is already compiled, so sess_options cannot give it weights")
        weights = held.weights_for(source, data_folder_of(options))
        model = _model(source, options, settings, weights)
        spare = None  # By the time of a later call, the caller may have freed those weights.
    assert model
    if held and is_saved(source) and not model._interface.statement.fields and any_value_lives():
        raise Error(
            f"{source} does not list its weights, so add_initializer in sess_options could go "
            "unnoticed: compile it again, or pass a tilewright.SessionOptions"
        )
    opened = Opened(model, entry_of(options, _FLUSH_SUBNORMALS) == "1")
    opened.fixed_sizes = held.sizes_among(opened.size_names) if held else {}
    opened.seed = their_seed() if model._interface.statement.is_random else 0
    if spare:
        kept = held.as_they_were if held else deepcopy(options)
        versions = {x: version_of(x) for x in (model._source.files if model._source else ())}
        opened.spare = replace(spare, options=kept, versions=versions)
    return opened


def _model(source: Any, options: Any, settings: Settings, weights: Mapping[str, Weight]) -> Model:
    threads = options.intra_op_num_threads or None
    if is_saved(source):
        return load(source, threads=threads, mapped=settings.mapped)
    from tilewright.compiler import compile_source

    checked = Options.checked(
        target=settings.target,
        precision=settings.precision,
        outputs=settings.outputs,
        strict=False,
        operators=settings.operators,
        skip_padding=settings.skip_padding,
    )
    checked = replace(checked, data_folder=data_folder_of(options), weights=weights)
    return compile_source(source, checked, threads, mapped=settings.mapped)
