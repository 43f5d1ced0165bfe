"""What Linux and macOS share."""

import ctypes
from typing import Any, ClassVar

from tilewright.runtime.memory import HUGE_PAGE
from tilewright.runtimegen import libc
from tilewright.runtimegen.language import (
    Atomic,
    CFunction,
    Int,
    Int32,
    Pointer,
    Ref,
    Routine,
    local,
    variable,
)
from tilewright.runtimegen.platforms.interface import Bed, System
from tilewright.vector.ir import POINTER, STATUS, Operand, Value

_attr_init = CFunction("pthread_attr_init", Int32, Pointer)
_attr_setstacksize = CFunction("pthread_attr_setstacksize", Int32, Pointer, Int)
_attr_destroy = CFunction("pthread_attr_destroy", Int32, Pointer)
_create = CFunction("pthread_create", Int32, Pointer, Pointer, Pointer, Pointer)
_atfork = CFunction("pthread_atfork", Int32, Pointer, Pointer, Pointer)
_mutex_init = CFunction("pthread_mutex_init", Int32, Pointer, Pointer)
_mutex_lock = CFunction("pthread_mutex_lock", Int32, Pointer)
_mutex_unlock = CFunction("pthread_mutex_unlock", Int32, Pointer)
_cond_init = CFunction("pthread_cond_init", Int32, Pointer, Pointer)
_cond_wait = CFunction("pthread_cond_wait", Int32, Pointer, Pointer)
_cond_signal = CFunction("pthread_cond_signal", Int32, Pointer)
_posix_memalign = CFunction("posix_memalign", Int32, Pointer, Int, Int)
_mmap = CFunction("mmap", Pointer, Pointer, Int, Int32, Int32, Int32, Int)
_munmap = CFunction("munmap", Int32, Pointer, Int)
_clock_gettime = CFunction("clock_gettime", Int32, Int32, Pointer)

_READ_AND_WRITE = 3


class _Time(ctypes.Structure):
    _fields_ = (("seconds", ctypes.c_int64), ("nanoseconds", ctypes.c_int64))


class Posix(System):
    monotonic_clock: ClassVar[int]
    private_anonymous_mapping: ClassVar[int]
    only_if_loaded: ClassVar[int]

    def start_thread(self, life: Routine[Value], argument: Ref[Any], stack_bytes: int) -> Value:
        b = self.b
        attributes, handle = local(b, ctypes.c_int64, 16), local(b, ctypes.c_void_p)
        _attr_init(b, attributes)
        _attr_setstacksize(b, attributes, stack_bytes)
        error = _create(b, handle, attributes, life, argument)
        _attr_destroy(b, attributes)
        return b.equal(error, 0)

    def call_in_forked_children(self, handler: Routine[None]) -> None:
        _atfork(self.b, None, None, handler)

    def keep_loaded(self, address: Value) -> None:
        """By opening it once more. A program that does not link `dlopen` closes no library."""
        b, found = self.b, local(self.b, ctypes.c_void_p, 4)  # A `Dl_info` starts with the path.
        dladdr, dlopen = (b.imported(name, is_weak=True) for name in ("dladdr", "dlopen"))
        with (
            b.when(~b.is_null(dladdr) & ~b.is_null(dlopen)),
            b.when(b.differ(b.call_address(dladdr, STATUS, address, found), 0)),
        ):
            b.call_address(dlopen, POINTER, found[0], b.constant(self.only_if_loaded, STATUS))

    def prepare(self, bed: Ref[Bed]) -> None:
        _mutex_init(self.b, bed.lock, None)
        _cond_init(self.b, bed.condition, None)

    def sleep_while(self, bed: Ref[Bed], word: Atomic) -> None:
        b = self.b
        _mutex_lock(b, bed.lock)
        with b.repeat_while(lambda: b.differ(word.load(), 0)):
            _cond_wait(b, bed.condition, bed.lock)
        _mutex_unlock(b, bed.lock)

    def wake(self, bed: Ref[Bed]) -> None:
        # Once the lock has been free, the sleeper is waiting or has yet to read its word.
        _mutex_lock(self.b, bed.lock)
        _mutex_unlock(self.b, bed.lock)
        _cond_signal(self.b, bed.condition)

    def allocate(self, nbytes: Operand, alignment: int) -> Value:
        b, result = self.b, local(self.b, ctypes.c_void_p)
        error = _posix_memalign(b, result, alignment, b.value(nbytes))
        return b.select(b.equal(error, 0), result.value, b.coerce(None))

    def free(self, address: Value) -> None:
        libc.free(self.b, address)

    def map_pages(self, nbytes: Value) -> Value:
        """It maps too much, and trims that to start on a huge page."""
        b, result = self.b, variable(self.b, None)
        flags = self.private_anonymous_mapping
        mapping = _mmap(b, None, nbytes + HUGE_PAGE, _READ_AND_WRITE, flags, -1, 0)
        with b.when(b.differ(b.as_integer(mapping), -1)):
            before = -b.as_integer(mapping) & (HUGE_PAGE - 1)
            result.value = start = b.offset(mapping, before)
            _munmap(b, mapping, before)
            _munmap(b, b.offset(start, nbytes), HUGE_PAGE - before)
            self.advise_huge_pages(start, nbytes)
        return b.coerce(result.value)

    def advise_huge_pages(self, start: Value, nbytes: Value) -> None:
        """POSIX has no such advice."""

    def unmap_pages(self, address: Value, nbytes: Value) -> None:
        _munmap(self.b, address, nbytes)

    def now(self) -> Value:
        time = local(self.b, _Time)
        _clock_gettime(self.b, self.monotonic_clock, time)
        return self.b.fma(time.seconds, 10**9, time.nanoseconds)
