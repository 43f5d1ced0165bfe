"""x86-64. The floating-point mode is in MXCSR, and CPUID gives the features."""

import ctypes

from tilewright.ir.dtypes import I32, I64
from tilewright.runtime.cpu import Trial
from tilewright.runtimegen.language import CFunction, Code, Flag, Int, Pointer, local, routine
from tilewright.runtimegen.language.ops import CallMachineCode
from tilewright.runtimegen.platforms import amx
from tilewright.runtimegen.platforms.interface import Cpu
from tilewright.vector.ir import INDEX, Operand, Value

_EAX, _EBX, _ECX, _EDX = range(4)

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
    "paired": (7, 0, _ECX, 11),  # A way to use VNNI.
    "amx": (7, 0, _EDX, 25),
}
"""CPUID's leaf, subleaf, register and bit."""

_OSXSAVE_BIT = 27
_AVX_STATE, _AVX512_STATE, _AMX_STATE = 0x06, 0xE6, 0x600E6
"""The bits of XCR0 which say that the system saves those registers."""

_stmxcsr = CFunction("llvm.x86.sse.stmxcsr", None, Pointer)
_ldmxcsr = CFunction("llvm.x86.sse.ldmxcsr", None, Pointer)
_pause = CFunction("llvm.x86.sse2.pause", None)


def _machine_code(name: str, *instructions: str) -> CallMachineCode:
    return CallMachineCode(name, bytes.fromhex("".join(instructions)), "x86_64_sysvcc")


# LLVM has no intrinsic for CPUID, and llvmlite can assemble inline assembly only for the host.
_CPUID = _machine_code(
    "cpuid",
    "53",  # push rbx
    "49 89 D0",  # mov r8, rdx
    "89 F8",  # mov eax, edi
    "89 F1",  # mov ecx, esi
    "0F A2",  # cpuid
    "41 89 00",  # mov [r8], eax
    "41 89 58 04",  # mov [r8 + 4], ebx
    "41 89 48 08",  # mov [r8 + 8], ecx
    "41 89 50 0C",  # mov [r8 + 12], edx
    "5B",  # pop rbx
    "C3",  # ret
)
_READ_XCR0 = _machine_code(
    "read_xcr0",
    "31 C9",  # xor ecx, ecx
    "0F 01 D0",  # xgetbv
    "C3",  # ret
)


class X86(Cpu):
    default_float_mode = 0x1F80
    flushing_float_mode = 0x9FC0
    features = X86_FEATURES

    def swap_float_mode(self, mode: Operand) -> Value:
        b, register = self.b, local(self.b, ctypes.c_int32)
        _stmxcsr(b, register)
        replaced = b.convert(register.value, I64)
        register.value = b.convert(b.value(mode), I32)
        _ldmxcsr(b, register)
        return replaced

    def hint_spinning(self) -> None:
        _pause(self.b)

    def has_feature(self, name: str) -> Value:
        if name == "amx":
            return try_amx(self.b) > Trial.FAILED
        is_wide = name.startswith("avx512") and not self.system.enables_avx512_lazily
        return is_usable(self.b, *X86_FEATURES[name], _AVX512_STATE if is_wide else _AVX_STATE)


@routine
def try_amx(b: Code) -> Int:
    """Gives a `Trial`. Unless that is a failure, all threads may then use AMX."""
    for name in ("avx512vnni", "amx"):
        b.return_if(~is_usable(b, *X86_FEATURES[name], _AMX_STATE), Trial.FAILED)
    b.return_if(~amx.request_permission(b), Trial.FAILED)
    return amx.try_apart(b)


@routine
def is_usable(b: Code, leaf: Int, subleaf: Int, register: Int, bit: Int, state: Int) -> Flag:
    b.return_if(cpuid_register(b, 0, 0, _EAX) < leaf, False)
    b.return_if(b.equal(cpuid_register(b, 1, 0, _ECX) >> _OSXSAVE_BIT & 1, 0), False)
    is_saved = b.equal(b.emit(_READ_XCR0, [], INDEX) & state, state)
    return is_saved & b.differ(cpuid_register(b, leaf, subleaf, register) >> bit & 1, 0)


@routine
def cpuid_register(b: Code, leaf: Int, subleaf: Int, register: Int) -> Int:
    registers = local(b, ctypes.c_uint32, 4)
    b.emit(_CPUID, [leaf, subleaf, b.coerce(registers)], INDEX)
    return b.convert(registers[register], I64)
