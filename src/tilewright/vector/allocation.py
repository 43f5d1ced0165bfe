"""Gives each tile of a legalized function its place in a matrix unit.

Instructions change a tile where it lies, and none moves one. So a value shares its place with the
one that it was made from, and with those that a loop or a branch passes it on as. A linear scan
then places these families.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import count
from typing import ClassVar

from tilewright.errors import UnsupportedError
from tilewright.vector import ir
from tilewright.vector.builder import Builder, Values
from tilewright.vector.ir import Block, Function, Instruction, Type, Value


@dataclass(eq=False)
class Family:
    """Values that share a place, and the span of the function in which they need it."""

    members: list[Value]
    start: int
    end: int
    number: int = 0
    home: Value | None = None
    """Where it lives on the stack, if it is spilled."""

    @property
    def type(self) -> Type:
        return self.members[0].type


def _tiles(values: Iterable[Value]) -> list[Value]:
    return [x for x in values if x.type.is_tile]


def _others(values: Iterable[Value]) -> tuple[Value, ...]:
    return tuple(x for x in values if not x.type.is_tile)


class Allocator(ABC):
    unit: ClassVar[str]
    """Its name, for messages."""
    number_type: ClassVar[Type]
    """How its instructions take the number of a tile."""

    def __init__(self, function: Function) -> None:
        assert isinstance(function.body.builder, Builder)
        self.name, self.body, self.b = function.name, function.body, function.body.builder
        self.families: dict[Value, Family] = {}
        self.clock = count()

    def allocate(self) -> None:
        """Replaces each tile operand with its number, and drops tiles from loops and branches."""
        self.gather(self.body)
        self.check(self.body, {})
        live: list[Family] = []
        for family in sorted(dict.fromkeys(self.families.values()), key=lambda x: x.start):
            live = [other for other in live if other.end >= family.start]
            self.place(family, live)
        self.rewrite(self.body)

    @abstractmethod
    def place(self, family: Family, live: list[Family]) -> None:
        """Numbers it, and leaves in `live` those that then have a place."""

    @abstractmethod
    def zero(self, family: Family) -> None: ...

    def gather(self, block: Block) -> None:
        self._touch(block.arguments)
        for instruction in block.instructions:
            entered = self._touch(instruction.operands)
            for inner in instruction.blocks:
                self.gather(inner)
            left = self._touch(instruction.results)
            passed: list[Values] = [instruction.operands, instruction.results]
            passed += [x for inner in instruction.blocks for x in (inner.arguments, inner.results)]
            for same in zip(*filter(None, map(_tiles, passed)), strict=False):
                self._unite(same)
            if isinstance(instruction.op, ir.For):
                # What a loop reads from outside must last through every trip.
                for family in self.families.values():
                    if family.start < entered < family.end:
                        family.end = left
        self._touch(block.results)

    def _touch(self, values: Values) -> int:
        now = next(self.clock)
        for value in _tiles(values):
            self.families.setdefault(value, Family([value], now, now)).end = now
        return now

    def _unite(self, values: Values) -> None:
        parts = list(dict.fromkeys(self.families[x] for x in values))
        members = [x for part in parts for x in part.members]
        whole = Family(members, min(x.start for x in parts), max(x.end for x in parts))
        self.families.update(dict.fromkeys(members, whole))

    def check(self, block: Block, held: dict[Family, Value]) -> None:
        """Follows which value each place holds, to see that none is used once overwritten."""

        def use(values: Values) -> None:
            if any(held.get(self.families[x]) is not x for x in _tiles(values)):
                problem = f"{self.name} needs a copy of a tile, which {self.unit} cannot make"
                raise UnsupportedError(problem)

        def define(values: Values) -> None:
            held.update({self.families[x]: x for x in _tiles(values)})
            use(values)

        define(block.arguments)
        for instruction in block.instructions:
            use(instruction.operands)
            before = dict(held)
            for inner in instruction.blocks:
                after = dict(before)
                for _trip in range(2 if isinstance(instruction.op, ir.For) else 1):
                    self.check(inner, after)
                held.update({key: x for key, x in after.items() if before.get(key) is not x})
            define(instruction.results)
        use(block.results)

    def rewrite(self, block: Block) -> None:
        block.arguments, block.results = _others(block.arguments), _others(block.results)
        instructions, block.instructions = block.instructions, []
        for instruction in instructions:
            for inner in instruction.blocks:
                self.rewrite(inner)
            tiles = _tiles([*instruction.operands, *instruction.results])
            if tiles and isinstance(instruction.op, ir.NewTile | ir.OnTile):
                self.b.resume(block)
                if instruction.op != ir.NewTile(zeroed=False):
                    self.on_tile(instruction, self.families[tiles[0]])
                continue
            if isinstance(instruction.op, ir.For | ir.If):
                instruction.operands = _others(instruction.operands)
                instruction.results = _others(instruction.results)
            block.instructions.append(instruction)

    def on_tile(self, instruction: Instruction, family: Family) -> None:
        if isinstance(instruction.op, ir.NewTile):
            self.zero(family)
            return
        number = self.b.constant(family.number, self.number_type)
        operands = tuple(number if x.type.is_tile else x for x in instruction.operands)
        numbered = Instruction(instruction.op, operands, _others(instruction.results))
        self.b.block.instructions.append(numbered)
