"""How a C export finds out whether the CPU has the features that its code uses."""

from collections.abc import Iterable

from tilewright.errors import UnsupportedError

_EAX, _EBX, _ECX = range(3)
_HWCAP, _HWCAP2 = 16, 26

X86 = {
    "fma": (1, 0, _ECX, 12),
    "f16c": (1, 0, _ECX, 29),
    "avx2": (7, 0, _EBX, 5),
    "avxvnni": (7, 1, _EAX, 4),
    "avx512f": (7, 0, _EBX, 16),
    "avx512dq": (7, 0, _EBX, 17),
    "avx512bw": (7, 0, _EBX, 30),
    "avx512vl": (7, 0, _EBX, 31),
    "avx512vnni": (7, 0, _ECX, 11),
    "avx512bf16": (7, 1, _EAX, 5),
}
"""CPUID's leaf, subleaf, register and bit."""

ARM = {
    "neon": (_HWCAP, 1, "neon"),
    "dotprod": (_HWCAP, 20, "arm.FEAT_DotProd"),
    "i8mm": (_HWCAP2, 13, "arm.FEAT_I8MM"),
    "bf16": (_HWCAP2, 14, "arm.FEAT_BF16"),
    "sme": (_HWCAP2, 23, "arm.FEAT_SME"),
    "sme-i16i64": (_HWCAP2, 24, "arm.FEAT_SME_I16I64"),
    "sme-f64f64": (_HWCAP2, 25, "arm.FEAT_SME_F64F64"),
    "sme2": (_HWCAP2, 37, "arm.FEAT_SME2"),
}
"""Linux's auxiliary vector entry and bit, and macOS's name under `hw.optional`."""

_AVX_STATE, _AVX512_STATE = 0x06, 0xE6


def feature_check(features: Iterable[str], system: str) -> str:
    """LLVM IR for `@missing_feature`, which returns the name of one that the CPU lacks, or null."""
    constants, body, missing = [], [], "null"
    for i, feature in enumerate(sorted(features, reverse=True)):
        constants.append(_string(f"@feature.{i}", feature))
        if feature in X86:
            # macOS enables AVX-512's registers only when a thread first uses them.
            is_wide = feature.startswith("avx512") and system != "macos"
            place = ", ".join(f"i32 {number}" for number in X86[feature])
            probe = f"@has_cpuid({place}, i64 {_AVX512_STATE if is_wide else _AVX_STATE})"
        elif feature not in ARM:
            raise UnsupportedError(f"a C export cannot check for the CPU feature '{feature}'")
        elif system == "macos":
            constants.append(_string(f"@sysctl.{i}", f"hw.optional.{ARM[feature][2]}"))
            probe = f"@has_sysctl(ptr @sysctl.{i})"
        else:
            probe = f"@has_hwcap(i64 {ARM[feature][0]}, i64 {ARM[feature][1]})"
        body.append(f"  %has.{i} = call i1 {probe}")
        body.append(f"  %missing.{i} = select i1 %has.{i}, ptr {missing}, ptr @feature.{i}")
        missing = f"%missing.{i}"
    start = "define internal ptr @missing_feature() #0 {"
    return "\n".join([*constants, start, *body, f"  ret ptr {missing}", "}"])


def _string(symbol: str, text: str) -> str:
    return f'{symbol} = internal constant [{len(text) + 1} x i8] c"{text}\\00"'
