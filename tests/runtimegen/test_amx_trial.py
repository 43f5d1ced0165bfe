"""The trial that AMX must pass before `host` uses it."""

import ctypes
import os

import numpy as np
import pytest

import tilewright as tw
from tests.frontends.onnx.support import weights
from tests.shipping.tools import output_of, require
from tests.targets.stand_ins import HAS_AMX, HAS_VNNI, Interpreter
from tests.targets.test_fleet import PROGRAM, layer
from tilewright.runtime import cpu
from tilewright.runtime.cpu import Trial
from tilewright.runtime.loader import Library, host_triple
from tilewright.runtimegen.language import Runtime, write_runtime
from tilewright.runtimegen.machine import object_code
from tilewright.runtimegen.platforms.amx import try_apart


@pytest.fixture(scope="module")
def trial():
    """As if the CPU had advertised AMX."""
    runtime = Runtime("x86-64", "linux")
    try_apart.export(runtime, "trial")
    code = object_code(write_runtime(runtime), host_triple(), level=2)

    def run(**imports):
        library = Library([code], "trial", imports)
        return Trial(ctypes.CFUNCTYPE(ctypes.c_int64)(library.address)())

    return run


def test_a_fault_ends_only_the_trial(trial):
    assert (cpu.amx_trial() != Trial.FAILED) == HAS_AMX
    assert (trial() != Trial.FAILED) == HAS_AMX
    with pytest.raises(ChildProcessError):  # No child of its kind is left behind.
        os.waitpid(-1, os.WNOHANG | -0x80000000)


@pytest.mark.slow
@pytest.mark.parametrize(("error", "outcome"), [(0, Trial.SLOWER), (1, Trial.FAILED)])
def test_a_slow_or_wrong_unit_is_found_out(trial, tmp_path, error, outcome):
    """The interpreter is such a unit, if the child leaves its handler in place."""
    nothing = ctypes.cast(ctypes.CDLL(None).getpid, ctypes.c_void_p).value
    with Interpreter(tmp_path).running() as interpreter:
        interpreter.error_in_sums.value = error
        found = trial(signal=nothing) if HAS_VNNI else trial()
    if HAS_AMX:
        assert found != Trial.FAILED
    else:
        assert found == (outcome if HAS_VNNI else Trial.FAILED)
        assert bool(interpreter.products.value) == HAS_VNNI


@pytest.mark.slow
def test_a_c_program_takes_amx_only_where_it_works(tmp_path):
    require("gcc")
    model, x = (
        tw.compile(layer(), target=["x86-64-avx512+amx", "x86-64-avx2"], precision=8),
        weights(20, 512),
    )
    model.export(tmp_path, "m")
    x.tofile(tmp_path / "x.bin")
    (tmp_path / "main.c").write_text(PROGRAM)
    output_of("gcc", "main.c", "m.o", "-lm", "-lpthread", folder=tmp_path)
    assert output_of("./a.out", folder=tmp_path) == ""
    assert (tmp_path / "y.bin").read_bytes() == np.asarray(model(x)).tobytes()
