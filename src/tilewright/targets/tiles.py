"""The shape of a microkernel's tile, where the target's usual one does not suit the columns."""

from dataclasses import replace
from math import prod

from tilewright.ir.formats import NumberFormat
from tilewright.ir.sizes import Size, known_le
from tilewright.targets.dot_products import DotProduct
from tilewright.targets.target import Target
from tilewright.vector.instructions import ProductInstruction

WIDE_ROW = 4
"""In registers, so that a tile divides any large power of two."""

FEWEST_ROWS = 6
"""With fewer, B streams from the second-level cache faster than that can give it."""

NARROW_ROW = 2

FEW_STEPS = 8
"""Adding a block's sums to totals in memory takes as long as about four steps."""

LEAST_GAIN = 1.03
"""Where both tiles divide the columns, the usual one measures faster than its cost says."""


def tiled_for(instruction: ProductInstruction, columns: Size) -> ProductInstruction:
    """With its sums in 6 × 64 and not 8 × 48, say, if there are 256 columns.

    The usual tile would take those in panels of 32, and leave a third of its registers idle.
    """
    tile = _wide_tile(instruction)
    needs_no_more_registers = type(instruction) in (ProductInstruction, DotProduct)
    if not needs_no_more_registers or not tile or not isinstance(columns, int):
        return instruction
    wide = replace(instruction, tile=tile)
    usual_cost, wide_cost = (x.cost(x.panel_width(columns), columns) for x in (instruction, wide))
    return wide if wide_cost * LEAST_GAIN < usual_cost else instruction


def tiled_for_panels(instruction: ProductInstruction, width: int, count: int) -> ProductInstruction:
    """With a tile that spans several of `count` panels. Those left over are taken one by one."""
    rows, widest = instruction.tile
    tiles = [(rows, n * width) for n in range(widest // width, 0, -1)]
    if wide := _wide_tile(instruction):
        tiles.append(wide)

    def cost(tile: tuple[int, int]) -> float:
        rest = count * width % tile[1]
        whole = instruction.cost(tile[1], count * width - rest)
        return whole * (LEAST_GAIN if tile[0] < rows else 1) + instruction.cost(width, rest)

    return replace(instruction, tile=min(tiles, key=cost))


def tiled_for_format(
    instruction: ProductInstruction, format: NumberFormat, columns: Size, depth: Size
) -> ProductInstruction:
    """The same for a scaled product, which may need registers for more than its sums."""
    (rows, _), lanes = instruction.tile, instruction.shape.n
    if not isinstance(instruction, DotProduct) or rows <= FEWEST_ROWS:
        return tiled_for(instruction, columns)
    if format.steps_per_word > 1:
        # Each register of a row is decoded from several. If those spill, it takes twice as long.
        narrow = replace(instruction, tile=(rows, NARROW_ROW * lanes))
        return instruction if _is_simple(format) else narrow
    if _has_short_blocks(instruction, format) and not known_le(depth, format.block):
        return _with_room_for_totals(instruction, rows * instruction.tile[1])
    return tiled_for(instruction, columns)


def tiled_for_decoded(
    instruction: ProductInstruction, format: NumberFormat, target: Target
) -> ProductInstruction:
    """For a panel that has been decoded into memory, which frees the registers for that."""
    (rows, widest), lanes = instruction.tile, instruction.shape.n
    if (
        rows > FEWEST_ROWS
        and widest == NARROW_ROW * lanes
        and _has_short_blocks(instruction, format)
    ):
        return _with_room_for_totals(instruction, prod(target.product_tile) * lanes)
    return instruction


def rows_to_decode_once(instruction: ProductInstruction, format: NumberFormat) -> int:
    """With more, a panel is decoded once into memory, and not in registers for each tile."""
    return instruction.height * (8 if _is_simple(format) else 2)


def _wide_tile(instruction: ProductInstruction) -> tuple[int, int] | None:
    """The same sums in wide rows, if that leaves enough of those."""
    width = WIDE_ROW * instruction.shape.n
    height = prod(instruction.tile) // width
    return (height, width) if height >= FEWEST_ROWS else None


def _is_simple(format: NumberFormat) -> bool:
    return format.steps_per_word == 2 and not format.coding.high_bits


def _has_short_blocks(instruction: ProductInstruction, format: NumberFormat) -> bool:
    return type(instruction) is DotProduct and format.block // format.ways <= FEW_STEPS


def _with_room_for_totals(instruction: ProductInstruction, room: int) -> ProductInstruction:
    """With half of the registers left for the totals, no block stores anything."""
    width = NARROW_ROW * instruction.shape.n
    return replace(instruction, tile=(room // (2 * width), width))
