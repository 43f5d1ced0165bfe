"""Runs LLVM's back end.

The vector builder has already shared and hoisted what it can, and kernels unroll and vectorise
themselves, so of LLVM's optimiser only a little tidying pays for its time.
"""

import ctypes
import threading
from collections.abc import Sequence
from functools import cache
from typing import Any

import llvmlite.binding as llvm
from llvmlite.binding import ffi

from tilewright.targets import Target

_LLVM_NAMES = {"f64f64": "sme-f64f64", "amx": "amx-int8", "paired": "fast-dpwssd"}

_TUNING = {"x86-64": ["fast-dpwssd"]}
"""Without it LLVM splits `vpdpwssd` in two, to shorten a latency that a microkernel hides."""


class ParsedModule:
    """Modules of LLVM IR, linked into one. Several threads may each emit their own at once."""

    def __init__(self, texts: Sequence[str], target: Target) -> None:
        self._target = target
        machine, context = _MACHINES.get(target), llvm.create_context()
        header = f'target datalayout = "{machine.target_data}"\ntarget triple = "{target.triple}"\n'
        module, *others = (llvm.parse_assembly(header + text, context) for text in texts)
        for other in others:
            module.link_in(other)
        module.verify()
        passes = llvm.create_new_module_pass_manager()
        passes.add_dead_code_elimination_pass()
        passes.add_simplify_cfg_pass()
        passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
        self._module = module

    def emit(self, as_object: bool = True, cold: bool = False) -> bytes:
        """Position-independent code. `cold` code is made by the quick back end, in linear time.

        llvmlite takes one lock around all its calls. LLVM needs none between threads that share no
        context and no target machine, so the one long call is made without it.
        """
        machine, lib = _MACHINES.get(self._target, cold), ffi.lib
        with self._module as module, ffi.OutputString() as error:
            buffer = lib.LLVMPY_TargetMachineEmitToMemory._cfn(machine, module, as_object, error)
            if not buffer:
                raise RuntimeError(str(error))
        code = ctypes.string_at(lib.LLVMPY_GetBufferStart(buffer), lib.LLVMPY_GetBufferSize(buffer))
        lib.LLVMPY_DisposeMemoryBuffer(buffer)
        return code


def emit_object(texts: Sequence[str], target: Target) -> bytes:
    return ParsedModule(texts, target).emit()


def emit_assembly(texts: Sequence[str], target: Target) -> str:
    return ParsedModule(texts, target).emit(as_object=False).decode()


def llvm_features(target: Target) -> str:
    features = [_LLVM_NAMES.get(x, x) for x in sorted(target.features)]
    return ",".join(f"+{x}" for x in [*features, *_TUNING.get(target.architecture, ())])


@cache
def _initialize() -> None:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()


class _Machines(threading.local):
    def __init__(self) -> None:
        self._made: dict[tuple[str, frozenset[str], bool], Any] = {}

    def get(self, target: Target, cold: bool = False) -> Any:
        key = target.triple, target.features, cold
        if key not in self._made:
            _initialize()
            self._made[key] = llvm.Target.from_triple(target.triple).create_target_machine(
                cpu="generic",
                features=llvm_features(target),
                opt=0 if cold else 2,
                reloc="pic",
                codemodel="small",
            )
        return self._made[key]


_MACHINES = _Machines()
