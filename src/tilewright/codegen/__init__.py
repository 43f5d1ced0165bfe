"""From kernels to object code: the entry function, LLVM IR and the machine."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property

from tilewright.codegen.entry import ENTRY, emit_entry
from tilewright.codegen.llvm import write_llvm
from tilewright.codegen.machine import emit_assembly, emit_object
from tilewright.ir.program import Program
from tilewright.runtime.executable import Executable
from tilewright.targets import Target
from tilewright.vector.ir import Module
from tilewright.vector.lowering import lower_module


@dataclass
class Compiled:
    """The code for a tokenized program. Each later stage is made when it is first asked for."""

    program: Program
    target: Target

    def __post_init__(self) -> None:
        self.module: Module = {}
        services = emit_entry(self.module, self.program, self.target)
        self.weights = services.weights
        self.launched = services.launcher.launched

    @cached_property
    def llvm(self) -> str:
        return write_llvm(lower_module(self.module, self.target))

    @cached_property
    def assembly(self) -> str:
        return emit_assembly([self.llvm], self.target)

    @cached_property
    def executable(self) -> Executable:
        # Copying and LLVM both release the GIL, so the weights are packed meanwhile.
        with ThreadPoolExecutor(1) as packer:
            weights = packer.submit(self.weights.build)
            code = emit_object([self.llvm], self.target)
        return Executable(
            code=code,
            entry=ENTRY,
            weights=weights.result(),
            inputs=self.program.input_specs,
            outputs=self.program.output_specs,
            metadata=self.program.metadata,
            triple=self.target.triple,
            features=self.target.features,
        )
