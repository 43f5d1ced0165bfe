"""Windows, through kernel32 and the C library."""

import ctypes
from typing import Any

from tilewright.ir.dtypes import I32, I64
from tilewright.runtime.cpu import ArmFeature
from tilewright.runtimegen import libc
from tilewright.runtimegen.language import (
    Atomic,
    AtomicWord,
    CFunction,
    Global,
    Int,
    Int32,
    Pointer,
    Ref,
    Routine,
    local,
    variable,
)
from tilewright.runtimegen.platforms.cores import Tally, count_cpu
from tilewright.runtimegen.platforms.interface import Bed, System
from tilewright.vector.ir import Operand, Value

_create_thread = CFunction("CreateThread", Pointer, Pointer, Int, Pointer, Pointer, Int32, Pointer)
_close_handle = CFunction("CloseHandle", Int32, Pointer)
_find_module = CFunction("GetModuleHandleExW", Int32, Int32, Pointer, Pointer)
_count_groups = CFunction("GetActiveProcessorGroupCount", Int32)
_count_processors = CFunction("GetActiveProcessorCount", Int32, Int32)
_set_group = CFunction("SetThreadGroupAffinity", Int32, Pointer, Pointer, Pointer)
_get_group = CFunction("GetThreadGroupAffinity", Int32, Pointer, Pointer)
_get_masks = CFunction("GetProcessAffinityMask", Int32, Pointer, Pointer, Pointer)
_list_cpus = CFunction("GetSystemCpuSetInformation", Int32, Pointer, Int32, Pointer, Pointer, Int32)
_module_named = CFunction("GetModuleHandleA", Pointer, Pointer)
_find_function = CFunction("GetProcAddress", Pointer, Pointer, Pointer)
_lock = CFunction("AcquireSRWLockExclusive", None, Pointer)
_unlock = CFunction("ReleaseSRWLockExclusive", None, Pointer)
_wait = CFunction("SleepConditionVariableSRW", Int32, Pointer, Pointer, Int32, Int32)
_wake = CFunction("WakeConditionVariable", None, Pointer)
_switch_to_thread = CFunction("SwitchToThread", Int32)
_aligned_malloc = CFunction("_aligned_malloc", Pointer, Int, Int)
_aligned_free = CFunction("_aligned_free", None, Pointer)
_virtual_alloc = CFunction("VirtualAlloc", Pointer, Pointer, Int, Int32, Int32)
_virtual_free = CFunction("VirtualFree", Int32, Pointer, Int, Int32)
_read_counter = CFunction("QueryPerformanceCounter", Int32, Pointer)
_read_frequency = CFunction("QueryPerformanceFrequency", Int32, Pointer)

_ONLY_RESERVE_STACK = 0x10000
_PIN_BY_ADDRESS = 0x5  # GET_MODULE_HANDLE_EX_FLAG_PIN and _FROM_ADDRESS
_ALL_GROUPS = 0xFFFF
_FOREVER = -1
_THIS_PROCESS, _THIS_THREAD = -1, -2
_RESERVE_AND_COMMIT, _READ_AND_WRITE, _RELEASE = 0x3000, 4, 0x8000

_THREADS_STARTED = Global("threads_started", AtomicWord)


class _GroupAffinity(ctypes.Structure):
    _fields_ = (("mask", ctypes.c_int64), ("group", ctypes.c_int64))  # The rest is reserved.


class _Cpu(ctypes.Structure):
    """The start of a `SYSTEM_CPU_SET_INFORMATION`."""

    _fields_ = (
        ("size", ctypes.c_uint32),
        ("unused", ctypes.c_uint32 * 2),
        ("place", ctypes.c_uint32),  # From the low end: 16 bits of group, its number, its core's.
        ("kind", ctypes.c_uint32),  # The third byte is higher for faster cores.
    )


class Windows(System):
    def start_thread(self, life: Routine[Value], argument: Ref[Any], stack_bytes: int) -> Value:
        b = self.b
        handle = _create_thread(b, None, stack_bytes, life, argument, _ONLY_RESERVE_STACK, None)
        with b.when(~b.is_null(handle)):
            self._deal_to_a_group(handle)
            _close_handle(b, handle)
        return ~b.is_null(handle)

    def _deal_to_a_group(self, thread: Value) -> None:
        """Before Windows 11, a thread stays within one group of at most 64 processors."""
        b = self.b
        groups = b.convert(_count_groups(b), I64) & 0xFFFF
        # This function came with Windows 11, where a group would only confine the thread.
        newer = _find_function(b, _module_named(b, "kernel32"), "SetThreadSelectedCpuSetMasks")
        with b.when((groups > 1) & b.is_null(newer) & b.equal(self._confinement(), 0)):
            affinity = libc.zeroed_local(b, _GroupAffinity)
            affinity.group = b.remainder(_THREADS_STARTED(b).value.add(1) + 1, groups)
            count = b.convert(_count_processors(b, b.convert(affinity.group, I32)), I64)
            affinity.mask = ~(b.constant(-2) << b.max(count, 1) - 1)
            _set_group(b, thread, affinity, None)

    def call_in_forked_children(self, handler: Routine[None]) -> None:
        """It has no fork."""

    def keep_loaded(self, address: Value) -> None:
        _find_module(self.b, _PIN_BY_ADDRESS, address, local(self.b, ctypes.c_void_p))

    def count_cpus(self) -> Value:
        b, size, start = self.b, variable(self.b, 0), variable(self.b, 0)
        tally, own = libc.zeroed_local(b, Tally), libc.zeroed_local(b, _GroupAffinity)
        mask = self._confinement()
        _get_group(b, b.as_address(b.constant(_THIS_THREAD)), own)
        _list_cpus(b, None, 0, size, None, 0)
        records = libc.calloc(b, size.value, 1)
        with (
            b.when(~b.is_null(records)),
            b.when(b.differ(_list_cpus(b, records, b.convert(size.value, I32), size, None, 0), 0)),
            b.repeat_while(lambda: start.value < size.value),
        ):
            cpu = Ref(b, _Cpu, b.offset(records, start.value))
            place, rank = b.convert(cpu.place, I64), b.convert(cpu.kind, I64) >> 16 & 0xFF
            group, number, core = place & 0xFFFF, place >> 16 & 63, place >> 24
            is_in_mask = b.equal(group, own.group) & b.differ(mask >> number & 1, 0)
            with b.when(b.equal(mask, 0) | is_in_mask):
                count_cpu(b, tally, group * 256 + core, rank)
            start.value += b.convert(cpu.size, I64)
        libc.free(b, records)
        every = b.convert(_count_processors(b, _ALL_GROUPS), I64)
        return b.select(tally.cores > 0, tally.cores, every)

    def _confinement(self) -> Value:
        """The process's mask, if that leaves out some of its group. Or else 0."""
        b, own, whole = self.b, variable(self.b, 0), variable(self.b, 0)
        _get_masks(b, b.as_address(b.constant(_THIS_PROCESS)), own, whole)
        return b.select(b.equal(own.value, whole.value), 0, own.value)

    def prepare(self, bed: Ref[Bed]) -> None:
        bed.lock[0], bed.condition[0] = 0, 0

    def sleep_while(self, bed: Ref[Bed], word: Atomic) -> None:
        b = self.b
        _lock(b, bed.lock)
        with b.repeat_while(lambda: b.differ(word.load(), 0)):
            _wait(b, bed.condition, bed.lock, _FOREVER, 0)
        _unlock(b, bed.lock)

    def wake(self, bed: Ref[Bed]) -> None:
        # Once the lock has been free, the sleeper is waiting or has yet to read its word.
        _lock(self.b, bed.lock)
        _unlock(self.b, bed.lock)
        _wake(self.b, bed.condition)

    def offer_core(self) -> None:
        _switch_to_thread(self.b)

    def allocate(self, nbytes: Operand, alignment: int) -> Value:
        return _aligned_malloc(self.b, self.b.value(nbytes), alignment)

    def free(self, address: Value) -> None:
        _aligned_free(self.b, address)

    def map_pages(self, nbytes: Value) -> Value:
        """Huge pages would need a privilege that few users have."""
        return _virtual_alloc(self.b, None, nbytes, _RESERVE_AND_COMMIT, _READ_AND_WRITE)

    def unmap_pages(self, address: Value, nbytes: Value) -> None:
        _virtual_free(self.b, address, 0, _RELEASE)

    def now(self) -> Value:
        b = self.b
        ticks, rate = local(b, ctypes.c_int64), local(b, ctypes.c_int64)
        _read_counter(b, ticks)
        _read_frequency(b, rate)
        rest = b.remainder(ticks.value, rate.value) * 10**9 / rate.value
        return b.fma(ticks.value / rate.value, 10**9, rest)

    def has_arm_feature(self, feature: ArmFeature) -> Value:
        raise NotImplementedError("no target has Windows on Arm")
