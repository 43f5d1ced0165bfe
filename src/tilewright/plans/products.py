"""The plan of a product: its instruction, its number format, its panels and its blocks."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from tilewright.ir.dtypes import F32, F64, FLOATS, U32, Array, DType, short_name
from tilewright.ir.formats import NumberFormat
from tilewright.ir.formats.narrowing import decode_left
from tilewright.ir.graph import TensorType, expect
from tilewright.ir.ops import MatMul
from tilewright.ir.sizes import Size
from tilewright.records import record
from tilewright.targets import ProductInstruction, Target
from tilewright.targets.fleet import Fleet, shared_width
from tilewright.targets.tiles import tiled_for, tiled_for_format, tiled_for_panels

MOST_ROWS = 144
MOST_WORDS = 400
"""A block of A of so many rows and words, and two panels of B, fit a cache of 512 KiB."""

MOST_PANELS = 4
"""How many panels of B one task takes."""

NARROW_PANEL = 16
"""A row of it is one cache line."""


@record
class Plan:
    """K is counted in *steps*: the values that one instruction takes, or a group of the format."""

    instruction: ProductInstruction
    width: int
    """The columns in a panel of B."""
    packed: DType | None = None
    """What B is stored as, if it lies in panels. Otherwise a task copies each panel as it goes."""
    format: NumberFormat | None = None
    rows: int = MOST_ROWS
    depth: int = MOST_WORDS
    panels: int = MOST_PANELS
    """The most rows of A, steps of K and panels of B in a block."""
    abreast: int = 1
    """How many panels a tile spans. With several, a block has all of K."""

    @staticmethod
    def of(instruction: ProductInstruction, columns: Size, packed: DType | None = None) -> Plan:
        instruction = tiled_for(instruction, columns)
        return Plan(instruction, instruction.panel_width(columns), packed)

    @staticmethod
    def scaled(target: Target, format: NumberFormat, columns: Size, depth: Size) -> Plan:
        instruction = tiled_for_format(target.product_for(format), format, columns, depth)
        plan = Plan(instruction, instruction.panel_width(columns), U32, format)
        return replace(plan, depth=max(MOST_WORDS // plan.left_step, 1))

    def shared_by(self, fleet: Fleet, columns: int) -> Plan:
        """With panels that the other targets of a file can read too, if that costs little."""
        return replace(self, width=shared_width(fleet, self.instruction, columns))

    @staticmethod
    def in_narrow_panels(instruction: ProductInstruction, columns: int, packed: DType) -> Plan:
        """Every target has the same ones, and threads can divide few columns among them."""
        width = min(NARROW_PANEL, instruction.panel_width(columns))
        instruction = tiled_for_panels(instruction, width, -(-columns // width))
        return Plan(instruction, width, packed, abreast=max(instruction.tile[1] // width, 1))

    @property
    def product_width(self) -> int:
        """The length of a row of sums."""
        return self.abreast * self.width

    @property
    def sums(self) -> DType:
        return F32 if self.format else self.instruction.result

    @property
    def left_step(self) -> int:
        """How many elements of a row of A one step takes."""
        format = self.format
        return format.left_words * format.coding.group if format else self.instruction.ways

    @property
    def left_ways(self) -> int:
        """How many of those elements make a word. A format's blocks are words already."""
        return 1 if self.format and self.format.narrows_left else self.instruction.ways

    @property
    def right_step(self) -> int:
        """How many elements of a packed column of B."""
        return self.format.coding.words if self.format else self.instruction.ways

    def reads_a_like(self, other: Plan) -> bool:
        """Whether the two differ at most in the width of their panels, and so in their tiles."""
        instruction = replace(other.instruction, tile=self.instruction.tile)
        return self == replace(other, instruction=instruction, width=self.width)

    def __repr__(self) -> str:
        x = self.instruction
        operands = self.format or f"{short_name(x.left)}*{short_name(x.right)}"
        panels = f"{'packed' if self.packed else 'copied'} panels of {self.width}"
        panels += f", {self.abreast} abreast" if self.abreast > 1 else ""
        return (
            f"({operands}, {panels}, blocks of {self.rows}x{self.depth}x{self.panels * self.width})"
        )


@record
class Product(MatMul):
    """A matmul with its plan. No other kind reaches a kernel."""

    plan: Plan
    foldable = False


@record
class ScaledProduct(Product):
    """That of A's rows of blocks and B's columns of blocks, in the plan's number format."""

    @property
    def format(self) -> NumberFormat:
        assert self.plan.format
        return self.plan.format

    def infer(self, *operands: TensorType) -> TensorType:
        (a, b), format = operands, self.format
        blocks = b.shape[-2] // format.coding.words * format.coding.group
        valid = (a.shape[:-2], a.shape[-1]) == (b.shape[:-2], blocks * format.left_words)
        valid &= b.dtype == U32 and (a.dtype == U32 if format.narrows_left else a.dtype in FLOATS)
        expect(valid, f"{a} cannot be multiplied by {b} as {format}")
        return TensorType(self.dtype, (*a.shape[:-1], b.shape[-1]))

    def evaluate(self, *operands: Array) -> Array:
        a, b = operands
        left = decode_left(self.format, a) if self.format.narrows_left else a.astype(F64)
        return np.asarray(left @ self.format.coding.decode(b, F64))
