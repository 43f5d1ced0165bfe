"""From the vector IR that kernels write to what LLVM may be given."""

from collections.abc import Iterator
from dataclasses import replace

from tilewright.errors import UnsupportedError
from tilewright.vector import ir
from tilewright.vector.ir import Block, Function, Module
from tilewright.vector.legalize import legalize
from tilewright.vector.registers import Registers
from tilewright.vector.tiles import Machine, TileHolder
from tilewright.vector.verifier import verify


def lower_module(module: Module, machine: Machine) -> Module:
    return {name: lower_function(function, machine) for name, function in module.items()}


def lower_function(function: Function, machine: Machine) -> Function:
    if function.streaming or _holds_tiles(function.body):
        function = legalize(function, _unit_of(function, machine)(machine))
    verify(function)
    if machine.tuning and not function.streaming:
        return replace(function, attributes=f'"tune-cpu"="{machine.tuning}"')
    return function


def _holds_tiles(block: Block) -> bool:
    for instruction in block.instructions:
        for value in instruction.operands + instruction.results:
            if value.type.is_tile:
                return True
        if instruction.blocks and any(map(_holds_tiles, instruction.blocks)):
            return True
    return False


def _named_instructions(block: Block) -> Iterator[str]:
    for instruction in block.instructions:
        if isinstance(instruction.op, ir.Contract) and instruction.op.instruction:
            yield instruction.op.instruction
        for inner in instruction.blocks:
            yield from _named_instructions(inner)


def _unit_of(function: Function, machine: Machine) -> type[TileHolder]:
    """That of the instructions that it names, or else the one that its mode implies."""
    names = set(_named_instructions(function.body))
    units = [x.unit for x in machine.instructions if x.name in names]
    units += [Registers, *(x.unit for x in machine.instructions)]
    for unit in units:
        if unit.streams == function.streaming:
            return unit
    raise UnsupportedError(f"{machine.baseline} has no streaming mode")
