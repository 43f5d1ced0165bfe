"""What differs between operating systems, and between CPUs. Each is one class, in one file."""

from collections.abc import Callable

from tilewright.runtimegen.language import Code
from tilewright.runtimegen.platforms.arm import Arm
from tilewright.runtimegen.platforms.interface import Cpu, System
from tilewright.runtimegen.platforms.linux import Linux
from tilewright.runtimegen.platforms.macos import MacOS
from tilewright.runtimegen.platforms.windows import Windows
from tilewright.runtimegen.platforms.x86 import X86

_SYSTEMS: dict[str, Callable[[Code], System]] = {"linux": Linux, "macos": MacOS, "windows": Windows}
_CPUS: dict[str, Callable[[Code, System], Cpu]] = {"x86-64": X86, "aarch64": Arm}


def system(b: Code) -> System:
    return _SYSTEMS[b.runtime.system](b)


def cpu(b: Code) -> Cpu:
    return _CPUS[b.runtime.architecture](b, system(b))
