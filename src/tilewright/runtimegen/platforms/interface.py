"""All that the runtime asks of an operating system and of a CPU. Each method emits code."""

import ctypes
from abc import ABC, abstractmethod
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, ClassVar

from tilewright.runtime.cpu import ArmFeature
from tilewright.runtimegen.language import Atomic, Code, Ref, Routine
from tilewright.vector.ir import Operand, Value


class Bed(ctypes.Structure):
    """Where one thread sleeps. It has room for any system's lock and condition."""

    _fields_ = (("lock", ctypes.c_int64 * 8), ("condition", ctypes.c_int64 * 8))


@dataclass
class System(ABC):
    b: Code

    enables_avx512_lazily: ClassVar[bool] = False
    """Whether a thread's registers for AVX-512 appear only when it first uses them."""

    # Threads

    @abstractmethod
    def start_thread(self, life: Routine[Value], argument: Ref[Any], stack_bytes: int) -> Value:
        """Gives whether it started."""

    @abstractmethod
    def call_in_forked_children(self, handler: Routine[None]) -> None: ...

    @abstractmethod
    def keep_loaded(self, address: Value) -> None:
        """The shared library that holds `address`, if any, then stays until the process ends."""

    @abstractmethod
    def count_cpus(self) -> Value:
        """The physical cores that this process may use. Efficient ones count only if all are."""

    # Waiting

    @abstractmethod
    def prepare(self, bed: Ref[Bed]) -> None: ...

    @abstractmethod
    def sleep_while(self, bed: Ref[Bed], word: Atomic) -> None:
        """Returns once the word is 0. Whoever clears it then calls `wake`."""

    @abstractmethod
    def wake(self, bed: Ref[Bed]) -> None: ...

    @abstractmethod
    def offer_core(self) -> None:
        """Lets another thread run, if one is waiting and this one can be back soon."""

    # Memory

    @abstractmethod
    def allocate(self, nbytes: Operand, alignment: int) -> Value:
        """Junk, or null."""

    @abstractmethod
    def free(self, address: Value) -> None: ...

    @abstractmethod
    def map_pages(self, nbytes: Value) -> Value:
        """Whole pages of their own, huge ones if possible, or null."""

    @abstractmethod
    def unmap_pages(self, address: Value, nbytes: Value) -> None: ...

    # Time and features

    @abstractmethod
    def now(self) -> Value:
        """Nanoseconds on a monotonic clock, read without entering the kernel."""

    @abstractmethod
    def has_arm_feature(self, feature: ArmFeature) -> Value: ...


@dataclass
class Cpu(ABC):
    b: Code
    system: System

    default_float_mode: ClassVar[int]
    """Round to nearest, keep subnormals, trap nothing."""
    flushing_float_mode: ClassVar[int]
    """The same, but subnormal operands and results count as 0."""
    features: ClassVar[Collection[str]]
    """Those that `has_feature` knows, by LLVM's names."""

    @abstractmethod
    def swap_float_mode(self, mode: Operand) -> Value:
        """Sets the mode, and gives the one that it replaced."""

    def prepare_atomics(self) -> None:  # noqa: B027
        """Before threads contend for them. They are right without it."""

    @abstractmethod
    def hint_spinning(self) -> None: ...

    @abstractmethod
    def has_feature(self, name: str) -> Value: ...
