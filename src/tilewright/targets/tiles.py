"""The shape of a microkernel's tile, where the target's usual one does not suit the columns."""

from dataclasses import replace

from tilewright.ir.sizes import Size
from tilewright.targets.dot_products import DotProduct
from tilewright.vector.instructions import ProductInstruction

WIDE_ROW = 4
"""In registers, so that a tile divides any large power of two."""

FEWEST_ROWS = 6
"""With fewer, B streams from the second-level cache faster than that can give it."""

FEW_STEPS = 8

LEAST_GAIN = 1.03
"""Where both tiles divide the columns, the usual one measures faster than its cost says."""


def tiled_for(instruction: ProductInstruction, columns: Size) -> ProductInstruction:
    """With its sums in 6 × 64 and not 8 × 48, say, if there are 256 columns.

    The usual tile would take those in panels of 32, and leave a third of its registers idle.
    """
    (rows, widest), lanes = instruction.tile, instruction.shape.n
    height = rows * widest // (WIDE_ROW * lanes)
    needs_no_more_registers = type(instruction) in (ProductInstruction, DotProduct)
    if not needs_no_more_registers or height < FEWEST_ROWS or not isinstance(columns, int):
        return instruction
    wide = replace(instruction, tile=(height, WIDE_ROW * lanes))
    usual_cost, wide_cost = (x.cost(x.panel_width(columns), columns) for x in (instruction, wide))
    return wide if wide_cost * LEAST_GAIN < usual_cost else instruction


def tiled_for_blocks(instruction: ProductInstruction, steps: int) -> ProductInstruction:
    """With half of the registers left for the totals, if a block takes so few `steps`.

    Otherwise each block's sums are added to totals in memory, which takes as long as four steps.
    """
    (rows, widest), lanes = instruction.tile, instruction.shape.n
    height = rows * widest // (WIDE_ROW * lanes)
    if type(instruction) is not DotProduct or height < FEWEST_ROWS or steps > FEW_STEPS:
        return instruction
    return replace(instruction, tile=(height, WIDE_ROW // 2 * lanes))
