"""What this machine can run."""

import ctypes
import platform
import sys
from enum import IntEnum
from functools import cache
from pathlib import Path
from typing import NamedTuple

import llvmlite.binding as llvm

from tilewright.errors import UnsupportedError

TRIPLES = {
    ("x86-64", "linux"): "x86_64-unknown-linux-gnu",
    ("x86-64", "macos"): "x86_64-apple-macosx11.0",
    ("x86-64", "windows"): "x86_64-w64-windows-gnu",
    ("aarch64", "linux"): "aarch64-unknown-linux-gnu",
    ("aarch64", "macos"): "arm64-apple-macosx11.0",
}


class ArmFeature(NamedTuple):
    """Where a system reports it: a bit of an entry in Linux's auxiliary vector, or macOS's flag."""

    entry: int
    bit: int
    sysctl: str


_HWCAP, _HWCAP2 = 16, 26

ARM_FEATURES = {
    "neon": ArmFeature(_HWCAP, 1, "hw.optional.neon"),
    "dotprod": ArmFeature(_HWCAP, 20, "hw.optional.arm.FEAT_DotProd"),
    "i8mm": ArmFeature(_HWCAP2, 13, "hw.optional.arm.FEAT_I8MM"),
    "sme": ArmFeature(_HWCAP2, 23, "hw.optional.arm.FEAT_SME"),
    "f64f64": ArmFeature(_HWCAP2, 25, "hw.optional.arm.FEAT_SME_F64F64"),
}


class Trial(IntEnum):
    """How a small product with AMX went, beside one with VNNI."""

    FAILED = 0
    """It is missing, is not permitted, faulted, or gave a wrong answer."""
    SLOWER = 1
    FASTER = 2


_MIDR, _APPLE = Path("/sys/devices/system/cpu/cpu0/regs/identification/midr_el1"), 0x61


def host_system() -> str:
    system = {"linux": "linux", "darwin": "macos", "win32": "windows"}.get(sys.platform)
    if system is None:
        raise UnsupportedError(
            f"Tilewright runs on Linux, macOS and Windows, not on {sys.platform}"
        )
    return system


def host_architecture() -> str:
    machine = platform.machine()
    names = {"x86_64": "x86-64", "AMD64": "x86-64", "aarch64": "aarch64", "arm64": "aarch64"}
    architecture = names.get(machine)
    if architecture is None:
        raise UnsupportedError(
            f"Tilewright runs on x86-64, and on 64-bit Arm but for Windows, not on {machine}"
        )
    return architecture


@cache
def host_features() -> frozenset[str]:
    """All that code may use here, mostly by LLVM's names."""
    if host_architecture() == "aarch64":  # LLVM's own detection misses some of these.
        return frozenset(name for name, feature in ARM_FEATURES.items() if _has(feature))
    features = {name for name, present in llvm.get_host_cpu_features().items() if present}
    if "avx512vnni" in features:
        features.add("paired")  # A way to use it.
    if "amx-int8" in features and host_system() == "linux" and amx_trial() != Trial.FAILED:
        features.add("amx")
    return frozenset(features)


@cache
def amx_trial() -> Trial:
    from tilewright.runtime import native

    return Trial(native.functions().try_amx())


def host_choices() -> frozenset[str]:
    """The features that `host` uses. The code records them, and so does its key in the cache."""
    features = host_features()
    unwanted = {"sme", "f64f64"}  # One unit serves many cores, which are reported to outrun it.
    if "i8mm" in features and _is_apple():
        unwanted.add("i8mm")  # There `smmla` is no faster than `sdot`, and must arrange its B.
    if "amx" in features and amx_trial() != Trial.FASTER:
        unwanted.add("amx")
    if "sse4a" not in features:
        unwanted.add("paired")  # It needs the idle adders of AMD's CPUs, which alone have SSE4a.
    return features - unwanted


def _is_apple() -> bool:
    """Linux runs on those CPUs too, as in a container."""
    try:
        return host_system() == "macos" or int(_MIDR.read_text(), 16) >> 24 == _APPLE
    except (OSError, ValueError):
        return False


def _has(feature: ArmFeature) -> bool:
    libc = ctypes.CDLL(None)
    if host_system() == "linux":
        libc.getauxval.restype = ctypes.c_uint64
        return bool(libc.getauxval(ctypes.c_uint64(feature.entry)) >> feature.bit & 1)
    return sysctl(feature.sysctl) != 0


def sysctl(name: str) -> int:
    """A number that macOS reports, or 0."""
    value, size, no_new_value = ctypes.c_int64(0), ctypes.c_size_t(8), (None, ctypes.c_size_t(0))
    ctypes.CDLL(None).sysctlbyname(
        name.encode(), ctypes.byref(value), ctypes.byref(size), *no_new_value
    )
    return value.value
