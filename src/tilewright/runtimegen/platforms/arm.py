"""AArch64. The floating-point mode is in FPCR, and only the system knows the features."""

from tilewright.runtime.cpu import ARM_FEATURES, ArmFeature
from tilewright.runtimegen.language import CFunction, Int, Int32
from tilewright.runtimegen.language.records import HAS_LSE
from tilewright.runtimegen.platforms.interface import Cpu
from tilewright.vector.ir import Operand, Value

_get_fpcr = CFunction("llvm.aarch64.get.fpcr", Int)
_set_fpcr = CFunction("llvm.aarch64.set.fpcr", None, Int)
_isb = CFunction("llvm.aarch64.isb", None, Int32)

_FULL_SYSTEM = 15
_LSE = ArmFeature(ARM_FEATURES["neon"].entry, 8, "hw.optional.armv8_1_atomics")


class Arm(Cpu):
    default_float_mode = 0
    flushing_float_mode = 1 << 24
    features = ARM_FEATURES

    def swap_float_mode(self, mode: Operand) -> Value:
        replaced = _get_fpcr(self.b)
        _set_fpcr(self.b, self.b.value(mode))
        return replaced

    def prepare_atomics(self) -> None:
        with self.b.when(self.system.has_arm_feature(_LSE)):
            HAS_LSE(self.b).value.store(1)

    def hint_spinning(self) -> None:
        """`yield` takes no time on a core without hyper-threads, so the loop would hog a line."""
        _isb(self.b, _FULL_SYSTEM)

    def has_feature(self, name: str) -> Value:
        return self.system.has_arm_feature(ARM_FEATURES[name])
