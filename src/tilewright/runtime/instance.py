"""An executable loaded into this process, and the native call that runs it."""

import ctypes
import re
import threading
import weakref
from collections.abc import Sequence
from contextvars import ContextVar
from numbers import Real
from typing import NoReturn

import numpy as np

from tilewright.errors import Error, InputError
from tilewright.records import record
from tilewright.runtime import abi, cpu, loader, native
from tilewright.runtime.arrays import Array
from tilewright.runtime.dtypes import code_of
from tilewright.runtime.executable import Executable
from tilewright.runtime.guards import BrokenGuardError, Condition, Guard
from tilewright.runtime.native.records import Binding, Controls
from tilewright.runtime.native.streams import Addresses, Plan
from tilewright.runtime.plan import StreamPlan

_NEVER = 1 << 62
_SIGNAL_INTERVAL = 50_000_000
"""Nanoseconds. A run on the main thread takes the GIL this often, to let signal handlers run.

So does one with `CONTROLS`, to ask whether it should stop.
"""

CONTROLS: ContextVar[Controls | None] = ContextVar("controls", default=None)
"""Those of the runs that this thread starts."""


class StoppedError(Error):
    """A run has met its timeout, or was told to stop."""


def why_unrunnable(executable: Executable) -> str | None:
    """What keeps this machine from running the code, if anything does."""
    if executable.triple != loader.host_triple():
        return f"it was compiled for {executable.triple}, and this is {loader.host_triple()}"
    if missing := executable.features - cpu.host_features():
        return f"it needs CPU features that this machine lacks: {', '.join(sorted(missing))}"
    return None


def for_this_machine(executable: Executable) -> Executable:
    """The code of the first target that it can run, or else of the last resort."""
    each = executable.by_target
    return next((x for x in each[:-1] if not why_unrunnable(x)), each[-1])


class Instance:
    """Any number of threads may run one at once. Dropping it frees its code and its heap."""

    def __init__(self, executable: Executable, threads: int) -> None:
        functions = native.functions()
        self._run, self._run_streams = functions.run, functions.run_streams
        self._guards = executable.guards
        self._library = loader.Library(executable.objects, executable.entry)
        self._constants = executable.constants
        table = np.array([x.ctypes.data for x in executable.constants], np.uintp)
        self._weights = executable.constants[0] if executable.takes_block else table
        heap = functions.open_heap()
        if heap is None:
            raise Error("there is not enough memory to load the model")
        # Not at exit, when a daemon thread may be in a run.
        weakref.finalize(self, functions.close_heap, heap).atexit = False
        self._plan = plan = StreamPlan(executable)
        codes = [code_of(spec.dtype) for spec in plan.fed]
        self.binding = Binding(
            entry=self._library.address,
            weights=self._weights.ctypes.data,
            threads=threads,
            heap=heap,
            input_count=len(executable.inputs),
            output_count=len(executable.outputs),
            parallel_for=functions.parallel_for,
            plan=ctypes.cast(plan.address, ctypes.POINTER(Plan)),
            array_count=len(plan.fed),
            result_count=len(plan.results),
            input_codes=(ctypes.c_int32 * len(codes))(*codes),
            output_dtypes=tuple(spec.dtype for spec in executable.outputs),
            object_header=object.__basicsize__,
        )
        self._address = ctypes.addressof(self.binding)

    def run(
        self,
        arrays: list[Array],
        timeout: float | None = None,
        stream: int | Addresses | None = None,
    ) -> tuple[Array, ...]:
        """`arrays` come from `arrays.as_arrays`. Code with state needs the address of a stream.

        With several, the arrays and the results of each follow those of the one before.
        """
        assert bool(stream) == bool(self._plan.states)
        limit = _NEVER if timeout is None else nanoseconds(timeout)
        controls = CONTROLS.get()
        is_watched = controls or threading.get_ident() == threading.main_thread().ident
        interval = _SIGNAL_INTERVAL if is_watched else _NEVER
        address = controls and ctypes.addressof(controls)
        if stream is None or isinstance(stream, int):
            result = self._run(self._address, arrays, limit, interval, address, stream)
        else:
            call = self._address, arrays, limit, interval, address
            result = self._run_streams(*call, stream, len(stream))
        if type(result) is tuple:
            return result
        raise _failure(self._guards, timeout, *result)


@record
class Unrunnable:
    """Stands in for the instance of another machine's code."""

    reason: str

    def run(self, arrays: list[Array], *_: object) -> NoReturn:
        raise Error(f"the model cannot run here: {self.reason}")


def instantiate(executable: Executable, threads: int) -> Instance | Unrunnable:
    reason = why_unrunnable(executable)
    return Unrunnable(reason) if reason else Instance(executable, threads)


def nanoseconds(timeout: float) -> int:
    if isinstance(timeout, bool) or not isinstance(timeout, Real) or not timeout > 0:
        raise Error(f"timeout must be None or a positive number of seconds, not {timeout!r}")
    seconds = timeout if isinstance(timeout, int) else float(timeout)
    return int(min(seconds * 10**9, _NEVER))


def _failure(
    guards: Sequence[Guard],
    timeout: float | None,
    status: int,
    check: int,
    message: bytes | None,
    *details: int,
) -> Error:
    match status:
        case abi.Status.BAD_INPUT:
            if (number := check or _numbers_of_version_2(guards).get(message, abi.BAD_CALL)) > 0:
                return BrokenGuardError(guards[number - 1])
            fields = {"%%": "%", "%1$ld": str(details[0]), "%2$ld": str(details[1])}
            text = (message or b"the inputs do not fit the model").decode(errors="replace")
            return InputError(re.sub(r"%%|%[12]\$ld", lambda found: fields[found[0]], text))
        case abi.Status.OUT_OF_MEMORY:
            return Error("there is not enough memory to run the model on inputs of these sizes")
        case abi.Status.CANCELLED:
            cause = "on request" if timeout is None else f"at its timeout of {timeout} s"
            return StoppedError(f"the run was stopped {cause}")
        case _:
            return Error("the model was compiled for another version of Tilewright's runtime")


def _numbers_of_version_2(guards: Sequence[Guard]) -> dict[bytes | None, int]:
    """Its code sets no `check`, but each guard that it tests has one fixed message."""
    return {
        guard.refusal.replace("%", "%%").replace("\0", "").encode(): number
        for number, guard in enumerate(guards, 1)
        if isinstance(guard, Condition)
    }
