"""Turns a session's source and options into a model, and runs that as the options ask.

An option that changes results is honoured, or else refused.
"""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from tilewright.errors import Error, UnsupportedError
from tilewright.integrations.ort_options import (
    DATA_FOLDER,
    HeldByOptions,
    adapter_inputs,
    entry_of,
    is_native,
)
from tilewright.options import Options, Precision, Targets, Weight
from tilewright.records import record
from tilewright.runtime.edges import Absent
from tilewright.runtime.executable import Port
from tilewright.runtime.instance import CONTROLS, StoppedError
from tilewright.runtime.model import Model, load
from tilewright.runtime.native.records import Controls

_VALUE_LAYOUT = "session.gqa_value_layout"
_FLUSH_SUBNORMALS = "session.set_denormal_as_zero"


@record
class Settings:
    """The keywords of a session that are Tilewright's own."""

    precision: Precision | None = None
    outputs: Sequence[str] | None = None
    target: Targets = "host"
    mapped: bool = False


@dataclass
class Opened:
    model: Model
    flushes_subnormals: bool = False
    fixed_sizes: dict[str, int] = field(default_factory=dict)
    """The named sizes that the options give a number."""

    @cached_property
    def size_names(self) -> list[str]:
        sizes = (size for spec in self.model.inputs for size in spec.shape)
        return list(dict.fromkeys(size for size in sizes if isinstance(size, str)))

    def run(self, feed: Mapping[str, Any], options: Any, adapted: bool) -> dict[str, Any]:
        if options is None and not self.flushes_subnormals:
            return self.model.run(feed)

        def should_stop() -> bool:
            return bool(getattr(options, "terminate", False))

        if should_stop():
            raise Error("the run was not started, as run_options.terminate is set")
        if adapted and is_native(options, "RunOptions") and isinstance(feed, Mapping):
            feed = {**feed, **adapter_inputs(options, self._omissible)}
        earlier = CONTROLS.set(Controls(should_stop, self.flushes_subnormals))
        try:
            return self.model.run(feed)
        except StoppedError:
            raise Error("the run was stopped, as run_options.terminate is set") from None
        finally:
            CONTROLS.reset(earlier)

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


def open_model(source: Any, options: Any, settings: Settings) -> Opened:
    if (layout := entry_of(options, _VALUE_LAYOUT)) not in (None, "", "BNSH"):
        raise UnsupportedError(f"sess_options: {_VALUE_LAYOUT} cannot be {layout!r}, only 'BNSH'")
    flushes = entry_of(options, _FLUSH_SUBNORMALS) == "1"
    if not is_native(options, "SessionOptions"):
        return Opened(_model(source, options, settings, {}), flushes)

    held = HeldByOptions(options)
    # Few options hold weights, and only a model that is compiled or parsed can tell their names.
    model = None if held.has_external_data() else _model(source, options, settings, {})
    if model is None or held.shared_among(model._interface.statement.weights):
        if is_saved(source):
            raise Error(f"{source} is already compiled, so sess_options cannot give it weights")
        model = _model(source, options, settings, held.weights_for(source, _data_folder(options)))
    opened = Opened(model, flushes)
    opened.fixed_sizes = held.sizes_among(opened.size_names)
    return opened


def _model(source: Any, options: Any, settings: Settings, weights: Mapping[str, Weight]) -> Model:
    threads = options.intra_op_num_threads or None
    if is_saved(source):
        return load(source, threads=threads, mapped=settings.mapped)
    from tilewright.compiler import compile_source

    require_runnable(settings.target)
    checked = Options.checked(
        target=settings.target, precision=settings.precision, outputs=settings.outputs, strict=False
    )
    checked = replace(checked, data_folder=_data_folder(options), weights=weights)
    return compile_source(source, checked, threads, mapped=settings.mapped)


def _data_folder(options: Any) -> str | None:
    folder = entry_of(options, DATA_FOLDER)
    return None if folder is None else os.path.abspath(folder)
