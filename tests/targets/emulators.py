"""Arm CPUs under QEMU. Debian's is too old to compute SME's 4-way products correctly."""

from tests.shipping.tools import require

QEMU, COMPILER = "qemu-execve-aarch64", "aarch64-linux-gnu-gcc"
STREAMING_BYTES = (16, 32, 64, 128, 256)


def sme_cpu(vector_bytes):
    """Without FA64, so that NEON traps while streaming as it does on Apple's CPUs."""
    require(QEMU, COMPILER)
    return f"{QEMU} -cpu max,sme_fa64=off,sme-default-vector-length={vector_bytes}"


def cpus_for(target):
    """The oldest CPU that has a NEON target's features, or SME at every vector length."""
    require(QEMU, COMPILER)
    if "sme" in target:
        return [sme_cpu(length) for length in STREAMING_BYTES]
    model = "max" if "i8mm" in target else "neoverse-n1" if "dotprod" in target else "cortex-a53"
    return [f"{QEMU} -cpu {model}"]
