"""From the vector IR that kernels write to what LLVM may be given."""

from tilewright.targets import Target
from tilewright.vector.allocation import allocate_tiles
from tilewright.vector.ir import Function, Module
from tilewright.vector.legalize import legalize
from tilewright.vector.matrix_unit import MatrixUnit
from tilewright.vector.registers import Registers
from tilewright.vector.verifier import verify


def lower_module(module: Module, target: Target) -> Module:
    return {name: lower_function(function, target) for name, function in module.items()}


def lower_function(function: Function, target: Target) -> Function:
    if function.streaming:
        legal = legalize(function, MatrixUnit(target))
        allocate_tiles(legal)
    else:
        legal = legalize(function, Registers(target))
    verify(legal)
    return legal
