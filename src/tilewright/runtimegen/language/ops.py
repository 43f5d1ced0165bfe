"""The instructions that the runtime needs beyond those of the vector IR."""

from enum import StrEnum

from tilewright.records import record
from tilewright.vector.ir import Op, Pure


class Order(StrEnum):
    """C's memory orders, by LLVM's names."""

    RELAXED = "monotonic"
    ACQUIRE = "acquire"
    RELEASE = "release"
    ACQUIRE_RELEASE = "acq_rel"
    SEQUENTIAL = "seq_cst"


@record
class Repeat(Op):
    """Runs its block until a `BreakIf` or a `LeaveIf` in it."""


@record
class BreakIf(Op):
    """`(condition)` ends the innermost `Repeat`."""


@record
class LeaveIf(Op):
    """`(condition)` leaves a function that has no result."""


@record
class AtomicLoad(Op):
    """`(address)`"""

    order: Order


@record
class AtomicStore(Op):
    """`(address, value)`"""

    order: Order


@record
class AtomicUpdate(Op):
    """`(address, value)` gives the old value. The names are xchg and add."""

    name: str
    order: Order


@record
class CompareSwap(Op):
    """`(address, expected, new)` gives whether it stored. `order` holds only if it did."""

    order: Order


@record
class AddressCast(Pure):
    """From an address to an integer, or back."""


@record
class AddressOfGlobal(Pure):
    """Memory that starts as zeros, on cache lines of its own."""

    name: str
    nbytes: int
    per_thread: bool


@record
class AddressOfImport(Pure):
    """A symbol that the linker supplies. If it is weak and there is none, that is null."""

    name: str
    is_weak: bool = False


@record
class ReserveBytes(Op):
    """`(bytes)` of the stack, until the function returns."""


@record
class CallVariadic(Op):
    """Calls a C function whose first `fixed` parameters are followed by `...`."""

    name: str
    fixed: int


@record
class CallMachineCode(Op):
    """Calls a function that is given as bytes, and that keeps one of LLVM's calling conventions."""

    name: str
    code: bytes
    convention: str
