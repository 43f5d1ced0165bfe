"""Multiplies a block of A by some panels of B, in the way that a plan calls for."""

from dataclasses import replace

from tilewright.ir.dtypes import F32, FLOATS, U32
from tilewright.ir.formats import NumberFormat
from tilewright.ir.formats.codings import Coding
from tilewright.ir.sizes import Size
from tilewright.kernels.launches import CallSite
from tilewright.kernels.products.decoding import StoredBlock
from tilewright.kernels.products.one_row import FEWEST_PANELS, MultiplyRow
from tilewright.kernels.products.panels import Left, Panel, multiply, multiply_blocks
from tilewright.kernels.products.sources import Block
from tilewright.kernels.routines import Captures, Closure, ClosureRoutine, Frame
from tilewright.plans.products import Plan
from tilewright.records import record
from tilewright.vector.builder import Values
from tilewright.vector.ir import INDEX, POINTER, Type, Value


def multiplier(site: CallSite, plan: Plan, a: Block, b: Block, most_rows: Size) -> Closure:
    keep, format = Captures(), plan.format
    room: Size = 0
    if format and not format.narrows_left:
        room = plan.depth * format.coding.group * _expanded(format).coding.words * plan.width
    elif format and not plan.instruction.unit.computes:
        room = most_rows * plan.width
    elif format and not format.is_verbatim:
        room = plan.depth * format.coding.span // format.ways * plan.width
    sizes = keep.signed(a.stride), keep.size(b.pitch), keep.size(site.reserve(F32, room))
    return keep.close(
        Multiply(replace(plan, rows=0, depth=0, panels=0), a.by_columns, a.is_listed, *sizes)
    )


def _expanded(format: NumberFormat) -> NumberFormat:
    """The same blocks, with each value in f32."""
    return NumberFormat(F32, F32, Coding(8 * F32.itemsize, format.block, native=F32))


@record
class _Operands:
    left: Left
    panel: Panel
    product: Value
    rows: Size
    depth: Size
    """In steps."""
    resume: Size
    """Whether to add to the product, and not overwrite it."""


@record
class Multiply(ClosureRoutine):
    """Takes A, the first panel, the first product and what to prefetch after the last panel.

    Then the counts of rows, panels and steps, and whether to resume. It is given several panels
    only for a single row, or as many as the plan takes abreast.
    """

    plan: Plan
    by_columns: bool
    is_listed: bool
    stride: Size
    panel_pitch: Size
    room: Size
    parameters = (POINTER,) * 4 + (INDEX,) * 4

    def define(self, frame: Frame, arguments: Values) -> None:
        b, plan, (a, first, product, upcoming) = frame.b, self.plan, arguments[:4]
        rows, panels, depth, resume = map(b.name, arguments[4:])
        left = Left(a, self.stride, self.by_columns, plan.instruction, self.is_listed)

        alone = left
        if plan.abreast > 1:  # One panel needs the tallest tile, to keep the FMAs busy.
            alone = replace(left, instruction=frame.target.multiply_add(plan.sums))

        def panel_at(address: Value, ahead: Value) -> Panel:
            stored = plan.packed or plan.instruction.right
            upcoming = ahead if plan.packed else None
            return Panel(address, stored, plan.width, upcoming, product_width=plan.product_width)

        def in_turn() -> tuple[()]:
            with b.each(panels) as i:
                address, following = (b.at(first, n * self.panel_pitch) for n in (i, i + 1))
                ahead = b.select(b.size(i + 1) < b.size(panels), following, upcoming)
                to = b.at(product, i * plan.width, plan.sums)
                operands = _Operands(alone, panel_at(address, ahead), to, rows, depth, resume)
                self._multiply(frame, operands)
            return ()

        def abreast() -> tuple[()]:
            all_of = replace(panel_at(first, upcoming), columns=plan.product_width)
            multiply(frame, left, all_of, product, rows, depth, resume)
            return ()

        def at_once() -> tuple[()]:
            assert plan.packed
            sizes = self.stride if self.by_columns else 1, self.panel_pitch, panels, depth, resume
            frame.call(MultiplyRow(plan.sums, plan.packed, plan.width), a, first, product, *sizes)
            return ()

        is_fma = plan.sums in FLOATS and plan.instruction.is_plain
        if plan.abreast > 1:
            b.branch(b.size(panels) >= plan.abreast, abreast, in_turn)
        elif is_fma and plan.packed and not plan.format:
            b.branch(b.size(panels) >= FEWEST_PANELS, at_once, in_turn)
        else:
            in_turn()

    def _multiply(self, frame: Frame, step: _Operands) -> None:
        b, format, instruction = frame.b, self.plan.format, self.plan.instruction
        operands = step.left, step.panel, step.product, step.rows, step.depth, step.resume
        if not format:
            multiply(frame, *operands)
        elif not instruction.unit.computes:
            self._block_by_block(frame, format, step)
        elif format.narrows_left:
            panel = replace(
                step.panel, decoded=None if format.is_verbatim else frame.room(self.room)
            )
            multiply_blocks(frame, format, step.left, panel, *operands[2:])
        else:
            # Widening in registers is repeated for each tile, so it suits one tile's rows.
            is_one_tile = b.size(step.rows) <= instruction.height
            with b.when(is_one_tile):
                multiply_blocks(frame, format, *operands)
            with b.when(~is_one_tile):
                self._through_floats(frame, format, step)

    def _through_floats(self, frame: Frame, format: NumberFormat, step: _Operands) -> None:
        """Expands the panel to f32 first. Blocks keep their scales, so sums round as they would."""
        b, width, room, coding = frame.b, self.plan.width, frame.room(self.room), format.coding
        lanes, per_word, expanded = (
            frame.target.lanes(F32),
            format.steps_per_word,
            _expanded(format),
        )

        def read(address: Value) -> Value:
            return b.load(Type(U32, (lanes,)), address)

        with (
            b.loop(0, b.size(step.depth)) as group,
            b.loop(0, coding.group) as number,
            b.loop(0, width, lanes) as column,
        ):
            words = b.offset(step.panel.address, group * (coding.words * width) + column, U32)
            stored = StoredBlock(b, frame.target, format, width, read, words, number)
            start = (group * coding.group + number) * (expanded.coding.words * width) + column
            scales = b.offset(room, start, F32)
            b.store(b.constant(1, stored.scale.type) if coding.offset else stored.scale, scales)
            with b.loop(0, coding.block // per_word) as k:
                to = b.offset(scales, k * (per_word * width), F32)
                for place, values in enumerate(stored.values(k), 1):
                    floats = stored.weights(values) if coding.offset else values
                    b.store(floats, b.offset(to, place * width, F32))
        panel, sizes = Panel(room, U32, width), (step.rows, step.depth * coding.group, step.resume)
        multiply_blocks(frame, expanded, step.left, panel, step.product, *sizes)

    def _block_by_block(self, frame: Frame, format: NumberFormat, step: _Operands) -> None:
        """A matrix unit has no arithmetic but its products, so each block's is scaled outside."""
        b, elements, width, sums = frame.b, frame.elements, self.plan.width, frame.room(self.room)
        a, packed, dtype = step.left, step.panel.address, self.plan.instruction.result
        with b.each(step.depth) as block:
            a_scales = block * format.left_words * a.stride
            b_scales = block * format.coding.words * width
            left = replace(
                a, address=b.at(a.address, a_scales + format.left_header * a.stride, U32)
            )
            values = b.at(packed, b_scales + format.coding.low_start * width, U32)
            panel = Panel(values, format.right, width)
            multiply(frame, left, panel, sums, step.rows, format.block // format.ways, 0)
            with b.each(step.rows) as i:

                def add(j: Size) -> None:
                    place = i * width + j
                    (total,) = b.branch(
                        b.size(step.resume + block) > 0,
                        lambda: [elements.load(step.product, place, F32)],
                        lambda: [b.constant(0, Type(F32))],
                    )
                    term = b.convert(elements.load(sums, place, dtype), F32)
                    term = term * elements.load(packed, b_scales + j, F32)
                    total = b.fma(term, elements.load(a.address, a_scales + i, F32), total)
                    elements.store(total, step.product, place, F32)

                elements.across(width, add)
