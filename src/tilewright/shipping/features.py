"""How a C export finds out whether the CPU has the features that its code uses."""

from collections.abc import Iterable

from tilewright.errors import UnsupportedError
from tilewright.runtime.cpu import ARM_FEATURES

_EAX, _EBX, _ECX = range(3)

X86_FEATURES = {
    "fma": (1, 0, _ECX, 12),
    "f16c": (1, 0, _ECX, 29),
    "avx2": (7, 0, _EBX, 5),
    "avxvnni": (7, 1, _EAX, 4),
    "avx512f": (7, 0, _EBX, 16),
    "avx512dq": (7, 0, _EBX, 17),
    "avx512bw": (7, 0, _EBX, 30),
    "avx512vl": (7, 0, _EBX, 31),
    "avx512vnni": (7, 0, _ECX, 11),
}
"""CPUID's leaf, subleaf, register and bit."""

_AVX_STATE, _AVX512_STATE = 0x06, 0xE6


def feature_check(features: Iterable[str], system: str) -> str:
    """LLVM IR for `@missing_feature`, which returns the name of one that the CPU lacks, or null."""
    constants, body, missing = [], [], "null"
    for i, feature in enumerate(sorted(features, reverse=True)):
        constants.append(_string(f"@feature.{i}", feature))
        if feature in X86_FEATURES:
            # macOS enables AVX-512's registers only when a thread first uses them.
            is_wide = feature.startswith("avx512") and system != "macos"
            place = ", ".join(f"i32 {number}" for number in X86_FEATURES[feature])
            probe = f"@has_cpuid({place}, i64 {_AVX512_STATE if is_wide else _AVX_STATE})"
        elif feature not in ARM_FEATURES:
            raise UnsupportedError(f"a C export cannot check for the CPU feature '{feature}'")
        elif system == "macos":
            constants.append(_string(f"@sysctl.{i}", ARM_FEATURES[feature].sysctl))
            probe = f"@has_sysctl(ptr @sysctl.{i})"
        else:
            entry, bit, _ = ARM_FEATURES[feature]
            probe = f"@has_hwcap(i64 {entry}, i64 {bit})"
        body.append(f"  %has.{i} = call i1 {probe}")
        body.append(f"  %missing.{i} = select i1 %has.{i}, ptr {missing}, ptr @feature.{i}")
        missing = f"%missing.{i}"
    start = "define internal ptr @missing_feature() #0 {"
    return "\n".join([*constants, start, *body, f"  ret ptr {missing}", "}"])


def _string(symbol: str, text: str) -> str:
    return f'{symbol} = internal constant [{len(text) + 1} x i8] c"{text}\\00"'
