"""The source of the native runtime, as Python that generates it.

`run` calls a model's entry, and gives it memory from `heap` and threads from `pool`. `stream`
carries state from one run to the next, in what is `held`, and `lockstep` lets several streams share
a step. `python` and `c_api` are the two callers of all that.
`platforms` holds all that differs between systems and CPUs, and `language` is what the rest is
written in.

Python's runtime ships as an object file for each platform, so that loading a model needs none of
this. After a change here, run `python scripts/generate_runtime.py`. A C export generates its own.
"""

from tilewright.runtime.cpu import TRIPLES
from tilewright.runtime.native import SYMBOL
from tilewright.runtimegen import python
from tilewright.runtimegen.c_api import Exported, add_c_api
from tilewright.runtimegen.language import Runtime, write_runtime
from tilewright.runtimegen.machine import object_code, optimized


def python_runtime(architecture: str, system: str) -> bytes:
    """The object file that `runtime.native` loads."""
    runtime, triple = Runtime(architecture, system), TRIPLES[architecture, system]
    python.list_functions.export(runtime, SYMBOL)
    return object_code(optimized(write_runtime(runtime), triple), triple, level=2)


def c_runtime(architecture: str, system: str, prefix: str, model: Exported) -> str:
    """LLVM IR that defines the functions of an export's header, and has yet to be `optimized`."""
    runtime = Runtime(architecture, system)
    add_c_api(runtime, prefix, model)
    return write_runtime(runtime)
