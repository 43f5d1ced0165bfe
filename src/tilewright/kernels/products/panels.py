"""Hands a block of A and one panel of B to the microkernel.

A panel is `width` columns of B, one row after another. The product goes to scratch memory in the
same layout, so that one function serves every kernel, and sinks read it from the first cache.
Each element is summed in the order of K, however the work is split.
"""

from dataclasses import replace

from tilewright.ir.dtypes import DType
from tilewright.ir.formats import GRANULE, LONGEST_BIASED, NumberFormat
from tilewright.ir.formats.codings import WORD_BITS
from tilewright.ir.sizes import Size, ceil_div, known_le, minimum
from tilewright.kernels.blocks import CACHE_LINE
from tilewright.kernels.products.decoding import DecodePanel
from tilewright.kernels.products.microkernel import SHORT_BLOCK, Microkernel
from tilewright.kernels.products.strips import StripKernel
from tilewright.kernels.routines import Frame
from tilewright.records import record
from tilewright.targets import ProductInstruction
from tilewright.targets.tiles import rows_to_decode_once, tiled_for_decoded
from tilewright.vector.ir import Value
from tilewright.vector.strips import StripInstruction


@record
class Left:
    """A block of A in memory, whose rows are contiguous, or else its columns."""

    address: Value
    stride: Size
    by_columns: bool
    instruction: ProductInstruction
    """What it was laid out for."""
    is_listed: bool = False
    """Whether it is a table, in which the addresses of each group's rows follow one another."""


@record
class Panel:
    address: Value
    dtype: DType
    """As it is stored, which may be narrower than the product."""
    width: int
    upcoming: Value | None = None
    """The panel after this one, if it must be fetched from memory meanwhile."""
    columns: int | None = None
    """How many to multiply, if not all. Any more are in the panels that follow this one's end."""
    product_width: int | None = None
    """The length of the product's rows, if it is more than `width`."""
    decoded: Value | None = None
    """Room for its values as the instruction takes them, if it does not hold them so."""


def multiply(
    frame: Frame, a: Left, panel: Panel, product: Value, rows: Size, steps: Size, resume: Size
) -> None:
    """Overwrites `product` if `resume` is 0, and otherwise adds to it."""
    _call(frame, a, panel, product, rows, (steps, 1), resume)


def multiply_blocks(
    frame: Frame,
    format: NumberFormat,
    a: Left,
    panel: Panel,
    product: Value,
    rows: Size,
    groups: Size,
    resume: Size,
    length: Size | None = None,
) -> None:
    """The same in a number format. Blocks may have a `length` less than the format's."""
    depth = (format.block if length is None else length) * format.coding.low_bits // WORD_BITS
    if format.block > SHORT_BLOCK:  # Two microkernels serve all such lengths.
        block = GRANULE + (SHORT_BLOCK if format.bias else LONGEST_BIASED)
        format = replace(format, coding=replace(format.coding, block=block), rotation=0)
    _call(frame, a, panel, product, rows, (depth, groups), resume, format)


def _call(
    frame: Frame,
    a: Left,
    panel: Panel,
    product: Value,
    rows: Size,
    depth: tuple[Size, Size],
    resume: Size,
    format: NumberFormat | None = None,
) -> None:
    b, x, prefetches = frame.b, a.instruction, panel.upcoming is not None
    widths = panel.width, panel.columns or panel.width, panel.product_width or panel.width
    layout = panel.dtype, *widths, a.by_columns, prefetches, format, a.is_listed
    others = (address or panel.address for address in (panel.upcoming, panel.decoded))
    addresses = a.address, panel.address, product, *others

    def call(kernel: Microkernel) -> tuple[()]:
        # Spread over all the tiles of the block, so that the memory system is never flooded.
        pace = ceil_div(CACHE_LINE, b.let(ceil_div(rows, kernel.instruction.height)))
        frame.call(kernel, *addresses, a.stride, rows, *depth, resume, pace)
        return ()

    def decode_first() -> tuple[()]:
        assert format and panel.decoded
        frame.call(DecodePanel(format, panel.width), panel.address, panel.decoded, *depth)
        instruction = tiled_for_decoded(few.instruction, format, frame.target)
        return call(replace(few, instruction=instruction, is_decoded=True))

    few = Microkernel(x.few_rows if isinstance(x, StripInstruction) else x, *layout)
    if isinstance(x, StripInstruction):
        many, steps = StripKernel(x, *layout), depth[0] * (format.steps_per_word if format else 1)
        spare = minimum(rows - x.fewest_rows, steps - x.fewest_steps)
        if many.is_possible and not known_le(spare, -1):
            b.branch(b.size(spare) >= 0, lambda: call(many), lambda: call(few))
            return
    if format and panel.decoded:
        is_repaid = b.size(rows) > rows_to_decode_once(few.instruction, format)
        b.branch(is_repaid, decode_first, lambda: call(few))
    else:
        call(few)
