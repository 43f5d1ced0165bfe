"""LLVM works on several units at once, and gives the same bytes as it does for each alone."""

import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from tests.native import lowered
from tests.onnx_models import attention_model
from tilewright.codegen.llvm import write_llvm
from tilewright.codegen.machine import ParsedModule, emit_object
from tilewright.frontends import read
from tilewright.runtime.loader import LOCK


def test_threads_give_the_bytes_that_one_does():
    compiled = lowered(read(attention_model()))
    texts = [write_llvm({name: replace(x, exported=True)}) for name, x in compiled.legal.items()]
    modules = [ParsedModule([text], compiled.target) for text in texts * 2]
    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(ParsedModule.emit, modules))
    assert together == [emit_object([text], compiled.target) for text in texts] * 2


def test_llvmlites_lock_is_free_while_code_is_emitted(monkeypatch):
    from llvmlite.binding import ffi

    wrapper, free = ffi.lib.LLVMPY_TargetMachineEmitToMemory, threading.Event()
    emit = wrapper._cfn

    def take_lock():
        with LOCK:
            free.set()

    def watched(*arguments):
        threading.Thread(target=take_lock).start()
        assert free.wait(30)
        return emit(*arguments)

    monkeypatch.setattr(wrapper, "_cfn", watched)
    assert emit_object(["define void @f() { ret void }"], lowered(read(attention_model())).target)
    assert free.is_set()
