"""Linux: what POSIX leaves open."""

import ctypes

from tilewright.runtime.cpu import ArmFeature
from tilewright.runtimegen import libc
from tilewright.runtimegen.language import CFunction, Int, Int32, Pointer, local
from tilewright.runtimegen.platforms.posix import Posix
from tilewright.vector.ir import Value

_getauxval = CFunction("getauxval", Int, Int)
_madvise = CFunction("madvise", Int32, Pointer, Int, Int32)
_sched_getaffinity = CFunction("sched_getaffinity", Int32, Int32, Int, Pointer)
_sched_yield = CFunction("sched_yield", Int32)

_MADV_HUGEPAGE = 14
_MASK_WORDS = 128


class Linux(Posix):
    monotonic_clock = 1  # CLOCK_MONOTONIC
    private_anonymous_mapping = 0x22  # MAP_PRIVATE | MAP_ANONYMOUS
    only_if_loaded = 0x5  # RTLD_NOLOAD | RTLD_LAZY

    def count_cpus(self) -> Value:
        b, mask = self.b, local(self.b, ctypes.c_int64, _MASK_WORDS)
        libc.memset(b, mask, 0, 8 * _MASK_WORDS)
        _sched_getaffinity(b, 0, 8 * _MASK_WORDS, mask)
        return b.fold(
            0, _MASK_WORDS, 1, [b.constant(0)], lambda i, n: [n[0] + libc.count_ones(b, mask[i])]
        )[0]

    def offer_core(self) -> None:
        _sched_yield(self.b)

    def advise_huge_pages(self, start: Value, nbytes: Value) -> None:
        _madvise(self.b, start, nbytes, _MADV_HUGEPAGE)

    def has_arm_feature(self, feature: ArmFeature) -> Value:
        return self.b.differ(_getauxval(self.b, feature.entry) >> feature.bit & 1, 0)
