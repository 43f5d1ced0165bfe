"""Runs another machine's code under an emulator, which shows its results and not its speed.

The executable's own object code is linked statically with the runtime of the C export and a small
driver. Nothing is compiled again, so a saved model serves as well as a fresh one.
"""

import ctypes
import io
import math
import shlex
import shutil
import signal
import struct
import subprocess
import tempfile
import weakref
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tilewright.errors import Error, InputError, UnsupportedError
from tilewright.runtime import abi
from tilewright.runtime.arrays import Array, as_arrays, in_order
from tilewright.runtime.dtypes import code_of
from tilewright.runtime.executable import Executable, TensorSpec
from tilewright.runtime.files import Chunk, write_atomically
from tilewright.runtime.plan import StreamPlan
from tilewright.runtime.threads import thread_count
from tilewright.runtimegen.machine import object_code
from tilewright.shipping import interface

_FAILED = 64
"""The driver exits with this plus the model's status."""


class EmulatedModel:
    """A model linked once, into a temporary folder, to be run under any number of emulators."""

    def __init__(self, executable: Executable) -> None:
        executable.require_tensors("emulation")
        plan = StreamPlan(executable)
        self._inputs, self._outputs = plan.fed, plan.results
        self._folder = Path(tempfile.mkdtemp(prefix="tilewright-"))
        weakref.finalize(self, shutil.rmtree, self._folder, ignore_errors=True)
        self.program = _link(executable, self._folder)

    def run(
        self, feed: Mapping[str, Any], emulator: str, threads: int | None = None
    ) -> dict[str, Array]:
        """As `Model.run`. `emulator` is a command, such as `qemu-aarch64 -cpu max`."""
        request = [
            _encode(array) for array in as_arrays(self._inputs, in_order(self._inputs, feed))
        ]
        request += [struct.pack("<q", spec.dtype.itemsize) for spec in self._outputs]
        weights, count = self._folder / "model.weights", str(thread_count(threads))
        try:
            command = shlex.split(emulator)
        except ValueError as error:
            raise Error(f"the emulator command {emulator!r} cannot be read: {error}") from None
        done = _execute([*command, self.program, weights, count], b"".join(request))
        if done.returncode == _FAILED + abi.Status.BAD_INPUT:
            raise InputError(done.stdout.decode(errors="replace"))
        if done.returncode != 0:
            raise Error(f"the model failed under {emulator!r}: {_complaint(done)}")
        reply = io.BytesIO(done.stdout)
        try:
            return {spec.name: _decode(reply, spec) for spec in self._outputs}
        except ValueError:
            raise Error(f"{emulator!r} did not run the model, or garbled its outputs") from None


def _link(executable: Executable, folder: Path) -> Path:
    _, system = interface.platform_of(executable)
    if system != "linux":
        raise UnsupportedError(f"only Linux code can be emulated, and this is {executable.triple}")
    runtime = interface.runtime_source(executable, "model", [executable.entry])
    sources = {
        "driver.c": interface.read_part("driver.c").encode(),
        **{f"model{i}.o": code for i, code in enumerate(executable.objects)},
        "runtime.o": object_code(runtime, executable.triple),
    }
    files: dict[str, list[Chunk]] = {
        **{name: [data] for name, data in sources.items()},
        "model.h": [interface.header(executable, "model").encode()],
        "model.weights": interface.weights_file(executable),
    }
    for name, chunks in files.items():
        write_atomically(folder / name, chunks, durable=False)
    compiler = f"{executable.triple.replace('-unknown', '')}-gcc"
    program = folder / "driver"
    paths = [folder / name for name in sources]
    done = _execute([compiler, "-static", "-o", program, *paths, "-lm", "-lpthread"])
    if done.returncode != 0:
        raise Error(f"{compiler} could not link the model: {_complaint(done)}")
    return program


def _execute(
    command: Sequence[str | Path], request: bytes = b""
) -> subprocess.CompletedProcess[bytes]:
    try:
        return subprocess.run(command, input=request, capture_output=True)
    except FileNotFoundError:
        raise Error(f"emulation needs {command[0]}, which is not on PATH") from None
    except OSError as error:
        raise Error(f"{command[0]} cannot be started: {error.strerror}") from None


def _complaint(done: subprocess.CompletedProcess[bytes]) -> str:
    text = (done.stdout if done.returncode > _FAILED else done.stderr).decode(errors="replace")
    status = done.returncode
    return text.strip() or (status < 0 and signal.strsignal(-status)) or f"exit status {status}"


def _encode(array: Array) -> bytes:
    tensor = abi.Tensor(None, code_of(array.dtype), array.ndim, array.shape[: abi.MAX_RANK])
    return bytes(tensor) + struct.pack("<q", array.nbytes) + array.tobytes()


def _decode(reply: io.BytesIO, spec: TensorSpec) -> Array:
    tensor = abi.Tensor.from_buffer_copy(reply.read(ctypes.sizeof(abi.Tensor)))
    if tensor.dtype != code_of(spec.dtype):
        raise ValueError
    shape = tensor.sizes[: tensor.rank]
    data = bytearray(reply.read(math.prod(shape) * spec.dtype.itemsize))
    return np.frombuffer(data, spec.dtype).reshape(shape)
