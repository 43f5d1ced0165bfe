"""ONNX Runtime's session classes, for code that switches by changing one line.

Names, arguments and results are ONNX Runtime's. Opening a `.tw` file imports no compiler.
"""

import difflib
import os
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, ClassVar

from tilewright.errors import Error, InputError, UnsupportedError
from tilewright.integrations.binding import IOBinding, OrtValue, contents_of
from tilewright.integrations.descriptions import ModelMetadata, NodeArg
from tilewright.integrations.handover import HandedOver, is_their_method
from tilewright.integrations.opening import Opened, Settings, is_saved, open_model
from tilewright.integrations.ort_errors import also, as_ours, of_loading, of_running, warn
from tilewright.integrations.ort_options import is_native
from tilewright.integrations.run_log import RunLog
from tilewright.options import Bits, Targets, checked_operators, checked_precision
from tilewright.runtime.shield import shielded

PROVIDER = "CPUExecutionProvider"
_THEIR_KEYWORDS = {"disabled_optimizers", "enable_fallback", "read_config_from_model"}

_HANDING_OVER = threading.Lock()


@dataclass(slots=True)
class SessionOptions:
    """An `intra_op_num_threads` of 0 means one for each usable core.

    But for profiling, the rest matter only to a session that is handed over to ONNX Runtime.
    """

    intra_op_num_threads: int = 0
    inter_op_num_threads: int = 0
    graph_optimization_level: object = None
    execution_mode: object = None
    execution_order: object = None
    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    enable_profiling: bool = False
    use_deterministic_compute: bool = False
    use_per_session_threads: bool = True
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    optimized_model_filepath: str = ""
    profile_file_prefix: str = "onnxruntime_profile_"
    _entries: dict[str, str] = field(default_factory=dict, init=False, repr=False)
    _libraries: tuple[str, ...] = field(default=(), init=False, repr=False)

    def register_custom_ops_library(self, library_name: str | os.PathLike[str]) -> None:
        self._libraries = (*self._libraries, os.fspath(library_name))

    def add_session_config_entry(self, key: str, value: str) -> None:
        self._entries[key] = value

    def get_session_config_entry(self, key: str) -> str:
        if key not in self._entries:
            raise also(Error(f"the options have no entry {key!r}"), "RuntimeError")
        return self._entries[key]


class InferenceSession:
    """Compiles a model from a path or from ONNX bytes, or opens a `.tw` file.

    `sess_options` may be ONNX Runtime's own. Whichever providers are asked for, it runs on the CPU.
    With `fallback`, a valid model that cannot be compiled goes to ONNX Runtime, with a warning.
    Libraries read ONNX Runtime's private attributes too, so those have its names.
    """

    _defaults: ClassVar[Settings] = Settings()
    _settings = Settings()
    _model_path: str | None = None
    _model_bytes: Any = None
    _their_keywords: Mapping[str, Any] = {}
    _providers: list[str]
    _provider_options: dict[str, dict[str, str]]
    _enable_fallback = True
    _run_log: RunLog | None = None

    def __init__(
        self,
        path_or_bytes: str | os.PathLike[str] | bytes,
        sess_options: Any = None,
        providers: Sequence[object] | None = None,
        provider_options: Sequence[Mapping[Any, Any]] | None = None,
        *,
        precision: Bits = None,
        outputs: Sequence[str] | None = None,
        target: Targets | None = None,
        mapped: bool | None = None,
        operators: Sequence[object] | None = None,
        skip_padding: bool | None = None,
        fallback: bool | None = None,
        **kwargs: object,
    ) -> None:
        for keyword in kwargs.keys() - _THEIR_KEYWORDS:
            self._reject(keyword)
        self._sess_options = SessionOptions() if sess_options is None else sess_options
        if not hasattr(self._sess_options, "intra_op_num_threads"):
            problem = f"sess_options must be a SessionOptions, not {sess_options!r:.80}"
            raise also(Error(problem), "TypeError")
        if isinstance(path_or_bytes, str | os.PathLike):
            self._model_path = os.fspath(path_or_bytes)
        else:
            self._model_bytes = path_or_bytes
        own = {
            "precision": precision,
            "outputs": outputs,
            "target": target,
            "operators": None if operators is None else checked_operators(operators),
            "skip_padding": skip_padding,
        }
        fixed = [name for name, x in own.items() if x not in (None, (), False)]
        if is_saved(self._model_path) and fixed:
            raise Error(f"{self._model_path} is already compiled, so it takes no {fixed[0]}")
        own |= {"mapped": mapped, "fallback": fallback}
        chosen: dict[str, Any] = {name: x for name, x in own.items() if x is not None}
        if precision is not None:
            chosen["precision"] = checked_precision(precision)
        self._settings = replace(self._defaults, **chosen)
        self._their_keywords = kwargs
        self.set_providers(providers, provider_options)
        if getattr(self._sess_options, "enable_profiling", False):
            self._run_log = RunLog(self._sess_options.profile_file_prefix)
        self._load_model()

    def _reject(self, keyword: str) -> None:
        """Libraries pass on whatever they are given, so only a slip of the pen is an error."""
        problem = f"a session has no keyword {keyword!r}"
        if near := difflib.get_close_matches(keyword, vars(self._defaults), 1, 0.75):
            raise also(Error(f"{problem}: did you mean {near[0]!r}?"), "TypeError")
        warn(f"{problem}, so it has no effect")

    def _load_model(self) -> None:
        _ = self._opened

    @cached_property
    def _opened(self) -> Opened | HandedOver:
        """Lazy for a subclass's instance that ONNX Runtime made before it was replaced."""
        source = self._model_bytes if self._model_path is None else self._model_path
        try:
            opened = open_model(source, self._sess_options, self._settings, self._their_keywords)
        except Error as error:
            of_loading(error, source)
            raise
        return self._adopted(opened) if isinstance(opened, HandedOver) else opened

    def _adopted(self, handed: HandedOver) -> HandedOver:
        self._providers, self._provider_options = handed._providers, handed._provider_options
        if handed.get_session_options().enable_profiling:
            self._run_log = None
        return handed

    @property
    def _handed_over(self) -> HandedOver | None:
        opened = vars(self).get("_opened")
        return opened if isinstance(opened, HandedOver) else None

    def __getattr__(self, name: str) -> Any:
        """A session that was handed over has all of ONNX Runtime's methods, and any may be."""
        if self._handed_over and not name.startswith("__"):
            return getattr(self._handed_over, name)
        opened = vars(self).get("_opened")
        if not (opened and opened.spare and is_their_method(name)):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

        def method(*arguments: Any, **keywords: Any) -> Any:
            self._hand_over(opened, UnsupportedError(f"a compiled session has no method {name}"))
            return getattr(self._opened, name)(*arguments, **keywords)

        return method

    def _hand_over(self, opened: Opened, refusal: Error) -> None:
        assert opened.spare
        with shielded(), _HANDING_OVER:
            if self._opened is opened:  # Or another thread has done it.
                self._opened = self._adopted(opened.spare.take_over(refusal))

    def __getstate__(self) -> dict[str, Any]:
        options = self._sess_options
        if is_native(options, "SessionOptions"):  # Those do not pickle.
            options = SessionOptions(options.intra_op_num_threads)
        kept = {"_opened": self._opened, "_sess_options": options}
        return {**vars(self), **kept, "_model_bytes": None, "_run_log": None, "_their_keywords": {}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if "_model" in state:  # From version 0.1 or 0.2.
            self._opened = Opened(vars(self).pop("_model"))
        if "_options" in state:  # From version 0.1.
            self._sess_options = vars(self).pop("_options")
            InferenceSession.set_providers(self)

    # Running

    def run(
        self,
        output_names: Iterable[str] | None,
        input_feed: Mapping[str, Any],
        run_options: Any = None,
    ) -> list[Any]:
        """The named outputs in that order, or all of them."""
        return self._outputs_for(output_names, input_feed, run_options, adapted=True)

    def run_with_ort_values(
        self,
        output_names: Iterable[str] | None,
        input_dict_ort_values: Mapping[str, Any],
        run_options: Any = None,
    ) -> list[OrtValue]:
        feed = input_dict_ort_values
        if not self._handed_over:  # Or it may hold what only ONNX Runtime can read.
            feed = {name: contents_of(value) for name, value in feed.items()}
        return list(map(OrtValue, self._outputs_for(output_names, feed, run_options, adapted=True)))

    def create_ortvalue_from_shape_and_type(self, *arguments: Any, **keywords: Any) -> OrtValue:
        return OrtValue.ortvalue_from_shape_and_type(*arguments, **keywords)

    def io_binding(self) -> IOBinding:
        return IOBinding(self)

    def run_with_iobinding(self, iobinding: IOBinding, run_options: Any = None) -> None:
        if self._handed_over and not isinstance(iobinding, IOBinding):
            with as_ours("ONNX Runtime"):
                self._handed_over.run_with_iobinding(iobinding, run_options)
            return
        if not isinstance(iobinding, IOBinding):
            problem = "the binding must come from this session's io_binding()"
            raise also(InputError(problem), "ValueError")
        iobinding._run(lambda names, feed: self._outputs_for(names, feed, run_options, bound=True))

    def run_async(
        self,
        output_names: Iterable[str] | None,
        input_feed: Mapping[str, Any],
        callback: Callable[[list[Any], Any, str], object],
        user_data: Any,
        run_options: Any = None,
    ) -> None:
        """Another thread calls `callback(results, user_data, error)`, where no error is ""."""

        def work(feed: Mapping[str, Any]) -> None:
            try:
                results, problem = self._outputs_for(output_names, feed, run_options), ""
            except Exception as error:  # Whoever waits for the callback must hear of it.
                results, problem = [], str(error) or repr(error)
            callback(results, user_data, problem)

        threading.Thread(target=work, args=[dict(input_feed)]).start()

    def _outputs_for(
        self,
        names: Iterable[str] | None,
        feed: Mapping[str, Any],
        options: Any,
        *,
        adapted: bool = False,
        bound: bool = False,
    ) -> list[Any]:
        """Apart from `run`, which subclasses wrap."""
        listed = names if type(names) is list or names is None else _listed(names)
        opened = self._opened
        try:
            if self._run_log:
                with self._run_log.recording("model_run"):
                    return opened.run(listed, feed, options, adapted)
            return opened.run(listed, feed, options, adapted)
        except Error as error:
            if isinstance(opened, HandedOver):
                raise
            if bound:
                also(error, "RuntimeError")
            refusal = of_running(error, opened.model._interface, feed)
            if not (opened.spare and isinstance(error, UnsupportedError)):
                raise
        self._hand_over(opened, refusal)
        return self._outputs_for(listed, feed, options, adapted=adapted, bound=bound)

    # The model

    def get_inputs(self) -> list[NodeArg]:
        return self._opened.get_inputs()

    def get_outputs(self) -> list[NodeArg]:
        return self._opened.get_outputs()

    def get_overridable_initializers(self) -> list[NodeArg]:
        return self._opened.get_overridable_initializers()

    def get_modelmeta(self) -> ModelMetadata:
        return self._opened.get_modelmeta()

    # Settings

    def get_session_options(self) -> Any:
        return self._sess_options

    def get_providers(self) -> list[str]:
        return list(self._providers)

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return self._provider_options

    def set_providers(self, providers: object = None, provider_options: object = None) -> None:
        """They count only once the session is handed over."""
        if handed := self._handed_over:
            with as_ours("ONNX Runtime"):
                handed.set_providers(providers, provider_options)
            self._adopted(handed)
            return
        asked = {"providers": providers, "provider_options": provider_options}
        self._their_keywords = {**self._their_keywords, **asked}
        self._providers = [PROVIDER]
        self._provider_options = {PROVIDER: {}}

    def disable_fallback(self) -> None:
        """In ONNX Runtime this is about providers, so it does not stop a session's handing over."""
        self._enable_fallback = False

    def enable_fallback(self) -> None:
        self._enable_fallback = True

    def get_profiling_start_time_ns(self) -> int:
        if self._handed_over and not self._run_log:
            return int(self._handed_over.get_profiling_start_time_ns())
        return self._run_log.start_ns if self._run_log else 0

    def end_profiling(self) -> str:
        """The path of the trace that it writes, or "" if `enable_profiling` was not set."""
        if self._handed_over and not self._run_log:
            return str(self._handed_over.end_profiling())
        log, self._run_log = self._run_log, None
        return log.write() if log else ""


def _listed(names: object) -> list[str]:
    if isinstance(names, str | bytes | Mapping) or not isinstance(names, Iterable):
        problem = f"output_names must be a list or None, not {names!r:.80}"
        raise also(InputError(problem), "TypeError")
    return list(names)
