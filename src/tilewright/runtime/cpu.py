"""What this machine can run."""

import platform
import sys
from functools import cache

import llvmlite.binding as llvm

from tilewright.errors import UnsupportedError

TRIPLES = {
    ("x86-64", "linux"): "x86_64-unknown-linux-gnu",
    ("x86-64", "macos"): "x86_64-apple-macosx11.0",
    ("aarch64", "linux"): "aarch64-unknown-linux-gnu",
    ("aarch64", "macos"): "arm64-apple-macosx11.0",
}


def host_system() -> str:
    system = {"linux": "linux", "darwin": "macos"}.get(sys.platform)
    if system is None:
        raise UnsupportedError(f"Tilewright runs on Linux and macOS, not on {platform.system()}")
    return system


def host_architecture() -> str:
    machine = platform.machine()
    architecture = {"x86_64": "x86-64", "aarch64": "aarch64", "arm64": "aarch64"}.get(machine)
    if architecture is None:
        raise UnsupportedError(f"Tilewright runs on x86-64 and 64-bit Arm, not on {machine}")
    return architecture


@cache
def host_features() -> frozenset[str]:
    """By LLVM's names."""
    return frozenset(name for name, present in llvm.get_host_cpu_features().items() if present)
