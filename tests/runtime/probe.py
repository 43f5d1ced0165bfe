"""Builds probe_model.py, which tests the runtime without the compiler."""

import subprocess
import sys
import textwrap
from functools import cache
from pathlib import Path

import numpy as np

from tests.runtime.probe_model import llvm_text
from tilewright.runtime import loader
from tilewright.runtime.executable import Executable, TensorSpec
from tilewright.runtime.memory import weights_buffer
from tilewright.runtime.model import Model
from tilewright.runtimegen.machine import object_code

TEXT = llvm_text()
HOST = loader.host_triple()
WEIGHT = 42
FOREVER = 1 << 60
RUNS, THREAD, QUOTIENT, FIRST_WEIGHT = range(4)


@cache
def executable(triple=HOST):
    weights = weights_buffer(4096)
    weights[0] = WEIGHT
    return Executable(
        code=object_code(TEXT, triple),
        entry="probe",
        constants=(weights,),
        inputs=(TensorSpec("plan", np.dtype(np.int64), (5,)),),
        outputs=(TensorSpec("rows", np.dtype(np.int64), ("tasks", 4)),),
        metadata={"author": "Zoë"},
        triple=triple,
        features=frozenset(),
    )


def probe(threads=2):
    return Model(executable(), threads)


def plan(tasks=8, launches=1, work=0, failing=-1, workspace=0):
    return np.array([tasks, launches, work, failing, workspace])


def resident_megabytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * 4096 / 2**20


def in_new_process(script, with_probe=True):
    """What `script` prints. It must end quietly and well, and may see this module's names."""
    prelude = f"from {__name__} import *" if with_probe else ""
    done = subprocess.run(
        [sys.executable, "-c", f"{prelude}\n{textwrap.dedent(script)}"],
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout.strip()
