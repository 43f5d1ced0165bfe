"""macOS: what POSIX leaves open."""

from tilewright.runtime.cpu import ArmFeature
from tilewright.runtimegen.language import CFunction, Int, Int32, Pointer, variable
from tilewright.runtimegen.platforms.posix import Posix
from tilewright.vector.ir import Value

_sysconf = CFunction("sysconf", Int, Int32)
_sysctlbyname = CFunction("sysctlbyname", Int32, Pointer, Pointer, Pointer, Pointer, Int)

_SC_NPROCESSORS_ONLN = 58


class MacOS(Posix):
    monotonic_clock = 8  # CLOCK_UPTIME_RAW
    private_anonymous_mapping = 0x1002  # MAP_PRIVATE | MAP_ANON
    only_if_loaded = 0x11  # RTLD_NOLOAD | RTLD_LAZY
    enables_avx512_lazily = True

    def count_cpus(self) -> Value:
        return _sysconf(self.b, _SC_NPROCESSORS_ONLN)

    def offer_core(self) -> None:
        """Never: `sched_yield` can cost a whole time slice here."""

    def has_arm_feature(self, feature: ArmFeature) -> Value:
        flag, size = variable(self.b, 0), variable(self.b, 8)
        _sysctlbyname(self.b, feature.sysctl, flag, size, None, 0)
        return self.b.differ(flag.value, 0)
