"""Tries AMX on Linux, before any model relies on it.

Some virtual machines advertise it and then fault. So a child process multiplies two small matrices,
with the emitter that kernels use, and then with VNNI. The child shares this memory, which makes it
cheap to start, but has its own signal handlers, so a fault ends nothing else.
"""

import ctypes

from tilewright.ir.dtypes import I8, I32, U8, U32
from tilewright.runtime.cpu import Trial
from tilewright.runtimegen import libc
from tilewright.runtimegen.language import (
    CFunction,
    Code,
    Int,
    Int32,
    Pointer,
    Ref,
    Routine,
    local,
    routine,
    variable,
)
from tilewright.runtimegen.platforms.linux import Linux
from tilewright.targets import find_target
from tilewright.vector.builder import Values
from tilewright.vector.ir import Type, Value
from tilewright.vector.lowering import lower_function
from tilewright.vector.strips import PanelBlock, Strip, StripInstruction

_syscall = CFunction("syscall", Int, Int, ...)
_clone = CFunction("clone", Int32, Pointer, Pointer, Int32, Pointer, ...)
_waitpid = CFunction("waitpid", Int32, Int32, Pointer, Int32)
_signal = CFunction("signal", Pointer, Int32, Pointer)
_sigprocmask = CFunction("sigprocmask", Int32, Int32, Pointer, Pointer)

_ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA = 158, 0x1023, 18
_CLONE_VM, _CLONE_VFORK, _WAIT_FOR_ANY_KIND = 0x100, 0x4000, 0x40000000
_SET_MASK = 2
_FAULTS = (4, 7, 11)
"""SIGILL, SIGBUS and SIGSEGV."""

SIDE, STEPS, ROUNDS = 32, 128, 16

_TARGET = find_target("x86-64-avx512+amx-linux")
_FEATURES = '"target-features"="+amx-int8,+avx512bw,+avx512vnni"'


class Bench(ctypes.Structure):
    _fields_ = (
        ("a", ctypes.c_int32 * (SIDE * STEPS)),
        ("panel", ctypes.c_int32 * (STEPS * SIDE)),
        ("by_tiles", ctypes.c_int32 * (SIDE * SIDE)),
        ("by_vectors", ctypes.c_int32 * (SIDE * SIDE)),
        ("stack", ctypes.c_int64 * (16 << 10)),
        ("outcome", ctypes.c_int64),
    )


def request_permission(b: Code) -> Value:
    """Whether it is granted. It is not, if a thread's signal stack is too small for the tiles."""
    return b.equal(_syscall(b, _ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA), 0)


@routine
def try_apart(b: Code) -> Int:
    """Gives a `Trial`."""
    bench = Ref(b, Bench, Linux(b).allocate(ctypes.sizeof(Bench), 64))
    b.return_if(b.is_null(bench), Trial.FAILED)
    bench.outcome = Trial.FAILED
    top = b.offset(b.coerce(bench.stack), Bench.stack.size)
    child = _clone(b, compare_in_child, top, _CLONE_VM | _CLONE_VFORK, bench)
    with b.when(child > 0):
        _waitpid(b, child, None, _WAIT_FOR_ANY_KIND)
    outcome = b.coerce(bench.outcome)
    libc.free(b, bench)
    return outcome


@routine
def compare_in_child(b: Code, bench: Ref[Bench]) -> Int32:
    blocked = local(b, ctypes.c_int64, 16)
    blocked[0] = ~sum(1 << number - 1 for number in _FAULTS)
    for number in _FAULTS:
        _signal(b, number, b.imported("_exit"))
    _sigprocmask(b, _SET_MASK, blocked, None)

    with b.loop(0, SIDE * STEPS) as i:
        scattered = i * 0x9E3779B97F4A7C1
        bench.a[i], bench.panel[i] = (b.convert(scattered >> x, I32) for x in (8, 28))
    tiles, vectors = (_least_time(b, x, bench) for x in (multiply_tiles, multiply_vectors))
    with b.loop(0, SIDE * SIDE) as i:
        b.return_if(b.differ(bench.by_tiles[i], bench.by_vectors[i]), 0)
    bench.outcome = b.select(tiles < vectors, Trial.FASTER.value, Trial.SLOWER.value)
    return b.constant(0, Type(I32))


def _least_time(b: Code, multiply: Routine[None], bench: Ref[Bench]) -> Value:
    """The first rounds wake the unit, and any may be interrupted."""
    least = variable(b, 1 << 62)
    with b.loop(0, ROUNDS):
        start = Linux(b).now()
        multiply(b, bench)
        least.value = b.min(least.value, Linux(b).now() - start)
    return b.coerce(least.value)


def _instruction() -> StripInstruction:
    instruction = _TARGET.product(I32, U8, I8)
    assert isinstance(instruction, StripInstruction)
    return instruction


def _operands(b: Code, bench: Ref[Bench]) -> tuple[Strip, PanelBlock]:
    a, panel = b.coerce(bench.a), b.coerce(bench.panel)
    return Strip(a, (STEPS, 1), SIDE), PanelBlock(panel, SIDE, b.constant(STEPS))


def _lower(b: Code) -> None:
    b.function.body = lower_function(b.function, _TARGET).body
    b.function.attributes = _FEATURES


@routine
def multiply_tiles(b: Code, bench: Ref[Bench]) -> None:
    _instruction().multiply(b, *_operands(b, bench), (), b.coerce(bench.by_tiles))
    _lower(b)


@routine
def multiply_vectors(b: Code, bench: Ref[Bench]) -> None:
    dot, (a, panel) = _instruction().few_rows, _operands(b, bench)
    with b.loop(0, SIDE, dot.height) as row:

        def step(k: Value, sums: Values) -> Values:
            left = b.read_tile(Type(U32, (dot.height, 1)), a.at(b, row, k), STEPS, frozen=True)
            right = b.read_tile(Type(U32, (1, SIDE)), panel.at(b, k), SIDE, frozen=True)
            return [b.contract(left, right, sums[0], [], dot.name)]

        (sums,) = b.fold(0, STEPS, 1, [b.constant(0, Type(I32, (dot.height, SIDE)))], step)
        b.write_tile(sums, b.offset(b.coerce(bench.by_vectors), row * SIDE, I32), SIDE)
    _lower(b)
