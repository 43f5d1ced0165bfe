"""Gives each tile of a legalized function its place in SME's ZA array.

Instructions change a tile where it lies, and none moves one. So a value shares its place with the
one that it was made from, and with those that a loop or a branch passes it on as. A linear scan
then places these families. Tiles of different element sizes are views of the same array, so they
conflict wherever they cover the same 128-bit tile. If ZA is full, the last to end is spilled.
"""

from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import count

from tilewright.errors import UnsupportedError
from tilewright.ir.dtypes import I8, I32
from tilewright.targets.sme.spilling import borrowed, most_bytes
from tilewright.vector import ir
from tilewright.vector.builder import Builder, Values
from tilewright.vector.ir import Block, Function, Instruction, Type, Value

_SMALLEST_TILES = 16


def covered(tile: Type, number: int) -> frozenset[int]:
    """The 128-bit tiles that a tile overlaps. A type has as many tiles as an element has bytes."""
    return frozenset(range(number, _SMALLEST_TILES, tile.dtype.itemsize))


@dataclass(eq=False)
class _Family:
    """Values that share a place, and the span of the function in which they need it."""

    members: list[Value]
    start: int
    end: int
    number: int = 0
    home: Value | None = None
    """Where it lives on the stack, if it is spilled."""

    @property
    def covered(self) -> frozenset[int]:
        return covered(self.members[0].type, self.number)


def allocate_tiles(function: Function) -> None:
    """Replaces each tile operand with its number, and drops the tiles from loops and branches."""
    allocator = _Allocator(function)
    allocator.gather(function.body)
    allocator.check(function.body, {})
    allocator.place()
    allocator.rewrite(function.body)


def _tiles(values: Iterable[Value]) -> list[Value]:
    return [x for x in values if x.type.is_tile]


def _others(values: Iterable[Value]) -> tuple[Value, ...]:
    return tuple(x for x in values if not x.type.is_tile)


class _Allocator:
    def __init__(self, function: Function) -> None:
        assert isinstance(function.body.builder, Builder)
        self.name, self.b = function.name, function.body.builder
        self.refuge: Value | None = None
        self.families: dict[Value, _Family] = {}
        self.clock = count()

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
            self.families.setdefault(value, _Family([value], now, now)).end = now
        return now

    def _unite(self, values: Values) -> None:
        parts = list(dict.fromkeys(self.families[x] for x in values))
        members = [x for part in parts for x in part.members]
        whole = _Family(members, min(x.start for x in parts), max(x.end for x in parts))
        self.families.update(dict.fromkeys(members, whole))

    def check(self, block: Block, held: dict[_Family, Value]) -> None:
        """Follows which value each place holds, to see that none is used once overwritten."""

        def use(values: Values) -> None:
            if any(held.get(self.families[x]) is not x for x in _tiles(values)):
                raise UnsupportedError(f"{self.name} needs a copy of a tile, which SME cannot make")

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

    def place(self) -> None:
        live: list[_Family] = []
        for family in sorted(dict.fromkeys(self.families.values()), key=lambda x: x.start):
            live = [other for other in live if other.end >= family.start]
            taken = frozenset().union(*(other.covered for other in live))
            type = family.members[0].type
            free = [n for n in range(type.dtype.itemsize) if taken.isdisjoint(covered(type, n))]
            live.append(family)
            if free:
                family.number = free[0]
                continue
            alike = (x for x in live if x.members[0].type.dtype.itemsize == type.dtype.itemsize)
            spilled = max(alike, key=lambda x: x.end)
            family.number, spilled.number = spilled.number, 0
            live.remove(spilled)
            spilled.home = self.b.reserve(most_bytes(type))
            self.refuge = self.refuge or self.b.reserve(most_bytes(Type(I8)))

    def rewrite(self, block: Block) -> None:
        block.arguments, block.results = _others(block.arguments), _others(block.results)
        instructions, block.instructions = block.instructions, []
        for instruction in instructions:
            for inner in instruction.blocks:
                self.rewrite(inner)
            tiles = _tiles([*instruction.operands, *instruction.results])
            if tiles and isinstance(instruction.op, ir.NewTile | ir.OnTile):
                self.b.resume(block)
                self._on_tile(instruction, self.families[tiles[0]])
                continue
            if isinstance(instruction.op, ir.For | ir.If):
                instruction.operands = _others(instruction.operands)
                instruction.results = _others(instruction.results)
            block.instructions.append(instruction)

    def _on_tile(self, instruction: Instruction, family: _Family) -> None:
        b, op = self.b, instruction.op
        if op == ir.NewTile(zeroed=False):
            return
        with ExitStack() as stack:
            if family.home and self.refuge:
                stack.enter_context(borrowed(b, family.members[0].type, family.home, self.refuge))
            if isinstance(op, ir.NewTile):
                mask = sum(1 << n for n in family.covered if n < 8)  # Of the eight 64-bit tiles.
                b.perform(ir.OnTile("llvm.aarch64.sme.zero"), [b.constant(mask, Type(I32))])
            else:
                number = b.constant(family.number, Type(I32))
                operands = tuple(number if x.type.is_tile else x for x in instruction.operands)
                b.block.instructions.append(Instruction(op, operands, _others(instruction.results)))
