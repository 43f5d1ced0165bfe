"""What ONNX Runtime's own `SessionOptions` and `RunOptions` hold.

They have setters for weights, sizes and LoRA adapters, and no getters. So ONNX Runtime opens a
probe with them: a tiny model, whose outputs show what it was given.
"""

import ctypes
import gc
import os
import sys
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import fields
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from tilewright.errors import Error, UnsupportedError
from tilewright.integrations import probes
from tilewright.integrations.binding import OrtValue
from tilewright.integrations.ort_errors import NATIVE_MODULE, as_ours
from tilewright.options import Weight
from tilewright.runtime.dtypes import code_of
from tilewright.runtime.edges import PLAIN, Absent
from tilewright.runtime.executable import Port

DATA_FOLDER = "session.model_external_initializers_file_folder_path"

_FATAL = 4
_STRING = 8
_SILENCED = ("ep.context_enable", "session.compile_only", "session.disable_cpu_ep_fallback")
"""These entries would make a probe write a file, or fail."""


def is_native(options: object, kind: str) -> bool:
    """Whether `options` is of ONNX Runtime's class of that name."""
    return NATIVE_MODULE in sys.modules and isinstance(options, getattr(_native(), kind))


def entry_of(options: Any, key: str) -> str | None:
    try:
        return str(options.get_session_config_entry(key))
    except (AttributeError, Error, RuntimeError):  # The last is ONNX Runtime's own.
        return None


def data_folder_of(options: Any) -> str | None:
    folder = entry_of(options, DATA_FOLDER)
    return None if folder is None else os.path.abspath(folder)


def as_native(options: Any) -> Any:
    """ONNX Runtime's `SessionOptions` for ours."""
    if is_native(options, "SessionOptions"):
        return options
    native = _native().SessionOptions()
    for name in (x.name for x in fields(options) if x.init):
        if (value := getattr(options, name)) is not None:
            setattr(native, name, value)
    for key, value in options._entries.items():
        native.add_session_config_entry(key, value)
    for path in options._libraries:
        native.register_custom_ops_library(path)
    return native


class HeldByOptions:
    """Questions for ONNX Runtime's `SessionOptions`, which are left as they are."""

    def __init__(self, options: Any) -> None:
        with as_ours("sess_options"):
            session = _native().InferenceSession(options, probes.empty(), False, False)
        if options.enable_profiling:
            Path(session.end_profiling()).unlink(missing_ok=True)
        self.as_they_were = kept = session.session_options  # Each is a copy.
        kept.enable_profiling, kept.optimized_model_filepath = False, ""
        self._options = own = session.session_options
        self._external: dict[str, probes.Part] = {}
        """The tensors that the options' external data is for. No probe opens without them."""
        own.enable_profiling, own.optimized_model_filepath = False, ""
        own.intra_op_num_threads, own.inter_op_num_threads, own.log_severity_level = 1, 1, _FATAL
        for key in _SILENCED:
            if entry_of(own, key) == "1":
                own.add_session_config_entry(key, "0")

    def has_external_data(self) -> bool:
        """Weights or files in memory, either of which makes it refuse a model with other data."""
        folder, file = os.path.split(os.path.realpath(probes.__file__))
        probe = probes.model(["probe"], [], [probes.external_weight("probe", file)])
        with suppress(Error):
            _open(probe, self._copy(folder))
            return False
        return True

    def shared_among(self, names: Iterable[str]) -> list[str]:
        """The names that `add_initializer` has been given, as it takes none twice."""
        options, found = self._copy(), []
        filler = OrtValue(np.zeros(1, np.float32))
        for name in dict.fromkeys(names):
            try:
                options.add_initializer(name, filler)
            except RuntimeError:
                found.append(name)
        return found

    def weights_for(self, source: str | bytes, folder: str | None) -> dict[str, Weight]:
        """The values of those that the options replace, or may replace."""
        from tilewright.frontends.onnx.statement import stored_weights

        names, external, has_inner = stored_weights(source, folder)
        tensors = {name: probes.weight(name) for name in self.shared_among(names)}
        if self.has_external_data():
            if has_inner:
                problem = "external data in memory cannot serve a subgraph or a node's attribute"
                raise UnsupportedError(f"sess_options: {problem}")
            self._external = external
        tensors |= self._external
        beside = os.path.dirname(os.path.abspath(source)) if isinstance(source, str) else None
        probe = probes.model(tensors, [], tensors.values()) if tensors else probes.empty()
        self._options = self._copy(folder or beside)
        session = _open(probe, self._options)
        return {name: _weight(session, name) for name in tensors}

    def sizes_among(self, names: Sequence[str]) -> dict[str, int]:
        """Those that `add_free_dimension_override_by_name` has fixed."""
        sized = probes.named_sizes_input("probe", names)
        probe = probes.model(["probe", *self._external], [sized], self._external.values())
        (declared,) = _open(probe, self._options).inputs_meta
        return {x: n for x, n in zip(names, declared.shape, strict=True) if isinstance(n, int)}

    def _copy(self, folder: str | None = None) -> Any:
        options = (
            _native().InferenceSession(self._options, probes.empty(), False, False).session_options
        )
        if folder and folder != entry_of(options, DATA_FOLDER):
            options.add_session_config_entry(DATA_FOLDER, folder)
        return options


def any_value_lives() -> bool:
    """Whether any options can hold a weight, since `add_initializer` only borrows an `OrtValue`."""
    from onnxruntime.capi import onnxruntime_inference_collection as home

    values = (x for x in gc.get_objects() if issubclass(type(x), OrtValue | home.OrtValue))
    return any("_ortvalue" in vars(x) for x in values)


def adapter_inputs(run_options: Any, ports: Sequence[Port]) -> dict[str, Any]:
    """What the active LoRA adapters feed. They may give only inputs that a call can leave out."""
    with suppress(Error), as_ours("run_options"):
        _adapter_probe(()).run(["probe"], {}, run_options)  # It takes no input.
        return {}
    tensors = [x.spec for x in ports if x.edge in (PLAIN, Absent(PLAIN))]
    probe = _adapter_probe(tuple((x.name, code_of(x.dtype)) for x in tensors))
    with as_ours("the LoRA adapter in run_options does not fit the model"):
        values = probe.run([x.name for x in tensors] or ["probe"], {}, run_options)
    return {x.name: value for x, value in zip(tensors, values, strict=False) if value is not None}


@lru_cache(maxsize=16)
def _adapter_probe(inputs: tuple[tuple[str, int], ...]) -> Any:
    declared = [probes.optional_input(*x) for x in inputs]
    return _open_plainly(probes.model(dict(inputs), declared, []) if inputs else probes.empty())


def their_seed() -> int:
    """A number that `onnxruntime.set_seed` decides. It is 0 if nothing has imported that."""
    if NATIVE_MODULE not in sys.modules:
        return 0
    (drawn,) = _open_plainly(probes.random()).run(["probe"], {}, None)
    return int(drawn.view(np.int64)[0])


def _open_plainly(probe: bytes) -> Any:
    options = _native().SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, _FATAL
    return _open(probe, options)


def _weight(session: Any, name: str) -> Weight:
    with as_ours(f"sess_options: weight {name!r}"):
        value = session.run_with_ort_values({}, [name], None)[0]
    if value.element_type() == _STRING:
        raise UnsupportedError(f"sess_options: weight {name!r} holds strings")
    size = value.tensor_size_in_bytes()
    data = bytes((ctypes.c_char * size).from_address(value.data_ptr())) if size else b""
    return Weight(value.element_type(), tuple(value.shape()), data)


def _open(probe: bytes, options: Any) -> Any:
    with as_ours("sess_options"):
        session = _native().InferenceSession(options, probe, False, False)
        session.initialize_session(["CPUExecutionProvider"], [{}], set())
    return session


def _native() -> Any:
    return sys.modules[NATIVE_MODULE]
