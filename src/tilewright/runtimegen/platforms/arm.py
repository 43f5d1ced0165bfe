"""AArch64. The floating-point mode is in FPCR, and only the system knows the features."""

from tilewright.runtime.cpu import ARM_FEATURES
from tilewright.runtimegen.language import CFunction, Int, Int32
from tilewright.runtimegen.platforms.interface import Cpu
from tilewright.vector.ir import Operand, Value

_get_fpcr = CFunction("llvm.aarch64.get.fpcr", Int)
_set_fpcr = CFunction("llvm.aarch64.set.fpcr", None, Int)
_hint = CFunction("llvm.aarch64.hint", None, Int32)

_YIELD = 1


class Arm(Cpu):
    default_float_mode = 0
    flushing_float_mode = 1 << 24
    features = ARM_FEATURES

    def swap_float_mode(self, mode: Operand) -> Value:
        replaced = _get_fpcr(self.b)
        _set_fpcr(self.b, self.b.value(mode))
        return replaced

    def hint_spinning(self) -> None:
        _hint(self.b, _YIELD)

    def has_feature(self, name: str) -> Value:
        return self.system.has_arm_feature(ARM_FEATURES[name])
