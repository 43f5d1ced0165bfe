"""Turns functions into object files, on several threads, while Python emits the next."""

from collections import OrderedDict
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from tilewright.codegen.background import Background
from tilewright.codegen.llvm import write_llvm
from tilewright.codegen.machine import ParsedModule
from tilewright.runtime.threads import usable_cpus
from tilewright.stopwatch import timed
from tilewright.targets import Target
from tilewright.vector.ir import Function

MOST_THREADS = 4
"""More would wait for Python."""

MOST_REMEMBERED = 64

_latest: OrderedDict[tuple[str, Target], bytes] = OrderedDict()
"""By their LLVM IR. Most models call the same few microkernels."""


class Objects(Background[bytes]):
    def __init__(self, target: Target, legalize: Callable[[Function, Target], Function]) -> None:
        super().__init__(min(usable_cpus(), MOST_THREADS))
        self._target, self._legalize = target, legalize

    def add(self, function: Function) -> None:
        name = function.name
        with timed("legalize", name):
            legal = replace(self._legalize(function, self._target), exported=True)
        with timed("write", name):
            key = write_llvm({name: legal}), self._target
        if known := _latest.get(key):
            self.submit(partial(bytes, known))
            return
        # Not on the other threads: after each of its many short calls they would wait for the GIL.
        with timed("llvm parse", name):
            module = ParsedModule(key[:1], self._target)

        @timed("llvm", name)
        def emit() -> bytes:
            code = _latest[key] = module.emit(cold=function.cold)
            if len(_latest) > MOST_REMEMBERED:
                _latest.popitem(last=False)
            return code

        self.submit(emit)
