"""What the runtime is written in: the vector IR's builder, with a layer that kernels do not see.

    @routine
    def count_blocks(b: Code, run: Ref[Run]) -> Int:
        count, block = variable(b, 0), variable(b, run.blocks)
        with b.repeat_while(lambda: ~b.is_null(block.value)):
            count.value += 1
            block.value = Ref(b, Block, block.value).next
        return count.value

Python's own `if` and `for` run when the code is generated, and those of `b` when it runs.
"""

from tilewright.runtimegen.language.code import Code, Runtime
from tilewright.runtimegen.language.llvm import write_runtime
from tilewright.runtimegen.language.ops import Order
from tilewright.runtimegen.language.records import (
    Atomic,
    AtomicWord,
    Global,
    Ref,
    field_address,
    local,
    variable,
)
from tilewright.runtimegen.language.routines import (
    CFunction,
    Flag,
    Int,
    Int32,
    Pointer,
    Routine,
    routine,
)

__all__ = [
    "Atomic",
    "AtomicWord",
    "CFunction",
    "Code",
    "Flag",
    "Global",
    "Int",
    "Int32",
    "Order",
    "Pointer",
    "Ref",
    "Routine",
    "Runtime",
    "field_address",
    "local",
    "routine",
    "variable",
    "write_runtime",
]
