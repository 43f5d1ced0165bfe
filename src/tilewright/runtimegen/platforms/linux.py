"""Linux: what POSIX leaves open."""

import ctypes

from tilewright.runtime.cpu import ArmFeature
from tilewright.runtimegen import libc
from tilewright.runtimegen.language import CFunction, Int, Int32, Pointer
from tilewright.runtimegen.platforms.cores import CpuSet
from tilewright.runtimegen.platforms.linux_cores import usable_cores
from tilewright.runtimegen.platforms.posix import Posix
from tilewright.vector.ir import Value

_getauxval = CFunction("getauxval", Int, Int)
_madvise = CFunction("madvise", Int32, Pointer, Int, Int32)
_sched_getaffinity = CFunction("sched_getaffinity", Int32, Int32, Int, Pointer)
_sched_yield = CFunction("sched_yield", Int32)

_MADV_HUGEPAGE = 14


class Linux(Posix):
    monotonic_clock = 1  # CLOCK_MONOTONIC
    private_anonymous_mapping = 0x22  # MAP_PRIVATE | MAP_ANONYMOUS
    only_if_loaded = 0x5  # RTLD_NOLOAD | RTLD_LAZY

    def count_cpus(self) -> Value:
        allowed = libc.zeroed_local(self.b, CpuSet)
        _sched_getaffinity(self.b, 0, ctypes.sizeof(CpuSet), allowed)
        return usable_cores(self.b, "", allowed)

    def offer_core(self) -> None:
        _sched_yield(self.b)

    def advise_huge_pages(self, start: Value, nbytes: Value) -> None:
        _madvise(self.b, start, nbytes, _MADV_HUGEPAGE)

    def has_arm_feature(self, feature: ArmFeature) -> Value:
        return self.b.differ(_getauxval(self.b, feature.entry) >> feature.bit & 1, 0)
