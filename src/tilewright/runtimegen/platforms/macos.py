"""macOS: what POSIX leaves open."""

import ctypes

from tilewright.runtime.cpu import ArmFeature
from tilewright.runtimegen import libc
from tilewright.runtimegen.language import CFunction, Int, Int32, Pointer, variable
from tilewright.runtimegen.platforms.posix import Posix
from tilewright.vector.ir import Value

_strcmp = CFunction("strcmp", Int32, Pointer, Pointer)
_sysctlbyname = CFunction("sysctlbyname", Int32, Pointer, Pointer, Pointer, Pointer, Int)

_MOST_LEVELS = 4


class _Name(ctypes.Structure):
    _fields_ = (("text", ctypes.c_char * 64),)


class MacOS(Posix):
    monotonic_clock = 8  # CLOCK_UPTIME_RAW
    private_anonymous_mapping = 0x1002  # MAP_PRIVATE | MAP_ANON
    only_if_loaded = 0x11  # RTLD_NOLOAD | RTLD_LAZY
    enables_avx512_lazily = True

    def count_cpus(self) -> Value:
        """From the M5 on, there are two levels of fast cores. Intel's Macs may list none."""
        b, cores = self.b, self.b.constant(0)
        for level in (f"hw.perflevel{n}" for n in range(_MOST_LEVELS)):
            name, size = libc.zeroed_local(b, _Name), variable(b, ctypes.sizeof(_Name) - 1)
            _sysctlbyname(b, f"{level}.name", name, size, None, 0)
            is_efficient = b.equal(_strcmp(b, name, "Efficiency"), 0)
            cores += b.select(is_efficient, 0, self._number(f"{level}.physicalcpu"))
        return b.select(cores > 0, cores, self._number("hw.physicalcpu"))

    def offer_core(self) -> None:
        """Never: `sched_yield` can cost a whole time slice here."""

    def has_arm_feature(self, feature: ArmFeature) -> Value:
        return self.b.differ(self._number(feature.sysctl), 0)

    def _number(self, name: str) -> Value:
        """0 if the system has none of that name."""
        number, size = variable(self.b, 0), variable(self.b, 8)
        _sysctlbyname(self.b, name, number, size, None, 0)
        return self.b.coerce(number.value)
