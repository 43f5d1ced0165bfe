"""Sinks: what becomes of each finished block of a product, an attention or a convolution.

That is the *epilogue*: pointwise ops and views that keep every element, so each element of the
product leads to one element of each output. It may end in a `Narrow`, for the next product.
A sink is the only code that a layer has of its own.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from math import gcd

from tilewright.ir import ops
from tilewright.ir.access import follow
from tilewright.ir.dtypes import F32, I64, U32, DType, working_type
from tilewright.ir.formats import NumberFormat
from tilewright.ir.graph import Graph, Node, TensorType
from tilewright.ir.indexing import Index
from tilewright.ir.scaled import Narrow
from tilewright.ir.sizes import Size, ceil_div, minimum
from tilewright.kernels.blocks import CACHE_LINE
from tilewright.kernels.formulas import Formula, Tracer, at_index
from tilewright.kernels.launches import CallSite
from tilewright.kernels.matrices import Alignment, Matrix, Strided, transpose_block
from tilewright.kernels.products.narrow import MOST_UNROLLED, NarrowBlocks, blocks_at_once
from tilewright.kernels.routines import Captures, Closure, ClosureRoutine, Frame, InScratch, Slot
from tilewright.records import record
from tilewright.vector.builder import Values
from tilewright.vector.ir import INDEX, POINTER, Type, Value


@record
class Sink(ClosureRoutine):
    """Takes an item, a span of rows, a span of columns, and where the block lies.

    That is its address, the stride of its rows, and the pitch from one product's block to the next.
    Several rows that are longer than the stride lie in panels, one after another.
    """

    parameters = (INDEX, INDEX, INDEX, INDEX, INDEX, POINTER, INDEX, INDEX)


@record
class Epilogue:
    products: Sequence[Node]
    """They have one shape."""
    followers: Sequence[Node]

    @staticmethod
    def all_of(body: Graph, products: Sequence[Node]) -> list[Epilogue]:
        """Products whose results meet share an epilogue."""
        nodes = body.nodes()
        part: dict[Node, set[Node]] = {product: {product} for product in products}
        for node in nodes:
            if node not in part and any(x in part for x in node.operands):
                merged = {node}.union(*(part.get(x, ()) for x in node.operands))
                part.update(dict.fromkeys(merged, merged))
        return [
            Epilogue(
                [x for x in products if x in members],
                [x for x in nodes if x in members and x not in products],
            )
            for members in dict.fromkeys(frozenset(part[product]) for product in products)
        ]

    @staticmethod
    def of(body: Graph, product: Node) -> Epilogue:
        return Epilogue.all_of(body, [product])[0]

    @staticmethod
    def between(body: Graph, product: Node, last: Node) -> Epilogue:
        """The part that leads to `last`, less the views at its end."""
        while isinstance(last.op, ops.View):
            last = last.operands[0]
        members, nodes = {product: None}, body.nodes()
        for node in nodes[: nodes.index(last) + 1]:
            if any(x in members for x in node.operands):
                members[node] = None
        return Epilogue([product], [*members][1:])

    @property
    def format(self) -> NumberFormat | None:
        """That of the result that it narrows, if any."""
        return next((x.op.format for x in self.followers if isinstance(x.op, Narrow)), None)

    @property
    def columns_at_once(self) -> int:
        """The spans that its sink is given must start at multiples of this."""
        return self.format.block if self.format else 1

    def places(self, index: Index) -> dict[Node, Index]:
        """Where the products' element at `index` ends up in each node."""
        places = dict.fromkeys(self.products, index)
        for node in self.followers:
            first = next(x for x in node.operands if x in places)
            if isinstance(node.op, Narrow):  # That is, the block that holds it.
                (*row, k), format = places[first], node.op.format
                places[node] = (*row, format.left_places(0, k)[1])
                continue
            place = follow(node, {first: places[first]})
            assert place is not None
            places[node] = place
        return places

    def swapped_outputs(self, site: CallSite, result: Matrix) -> dict[Node, Strided]:
        """The outputs in which the columns of `result` are contiguous, and not its rows."""
        places = self.places(result.any_index)
        outputs = [x for x in site.outputs if x in places]
        layouts = {x: result.strided(x, site.offset(x, places[x])) for x in outputs}
        return {x: layout for x, layout in layouts.items() if layout and layout.is_by_columns}

    def sink(
        self,
        site: CallSite,
        result: Matrix,
        width: Size,
        area: Size,
        row_step: Size = 1,
        in_place: bool = False,
        panel: int = 0,
    ) -> Closure:
        """For blocks of `result` of up to `area` elements, which start at multiples of `width`.

        Their rows are `row_step` apart. `in_place`, the last follower overwrites the block.
        `panel` is the width of their panels, if they may have several.
        """
        keep, places = Captures(), self.places(result.any_index)
        tracer, dtype = Tracer(site, keep, result.coordinates), working_type(result.node.dtype)
        steps = {
            x: tracer.step(ops.Input(i, TensorType(x.dtype, ())))
            for i, x in enumerate(self.products)
        }
        for node in self.followers:
            operands = [
                steps[x] if x in steps else tracer.operand(node, x, places[node])
                for x in node.operands
            ]
            passes_on = isinstance(node.op, ops.View | Narrow)
            steps[node] = operands[0] if passes_on else tracer.step(node.op, *operands)
        swapped = self.swapped_outputs(site, result) if row_step == 1 and not self.format else {}
        outputs = [_Output([*steps.values()][-1])] if in_place else []
        if (band := site.band) and band.node in steps:
            offset = tracer.offset(band.offset(band.node.shape, places[band.node]))
            outputs.append(_Output(steps[band.node], InScratch(keep.size(band.origin)), offset))
        for node in sorted(filter(site.outputs.__contains__, steps), key=_is_narrow):
            for argument in site.outputs[node]:
                place = keep.word(argument), tracer.offset(site.offset(node, places[node]))
                room = keep.size(site.reserve(node.dtype, area)) if node in swapped else None
                outputs.append(_Output(steps[node], *place, room))
        columns = Alignment.of(result.columns, width, site.target.lanes(F32))
        count, step = len(self.products), keep.unless_one(row_step)
        shared = tracer.formula, count, dtype, columns, step, (*outputs,)
        if not (format := self.format):
            return keep.close(Finish(*shared))
        at_once = blocks_at_once(format, site.target)
        routine = FinishNarrow(
            *shared[:-1],
            outputs=(*outputs[:-1],),
            format=format,
            words=outputs[-1],
            floats=keep.size(site.reserve(F32, at_once * format.block)),
            table=keep.size(site.reserve(I64, at_once)),
            panel=panel,
            is_ragged=result.columns % format.block != 0,
        )
        return keep.close(routine)


def _is_narrow(node: Node) -> bool:
    return isinstance(node.op, Narrow)


@record
class _Output:
    step: int
    address: Slot | InScratch | None = None
    """None stands for the block itself."""
    offset: Size = 0
    room: Size | None = None
    """Where a block waits to be transposed, if the output's columns are contiguous."""


@record
class Finish(Sink):
    formula: Formula
    products: int
    """They are the first steps of the formula."""
    dtype: DType
    columns: Alignment
    row_step: Size
    outputs: tuple[_Output, ...]

    def _writer(
        self, frame: Frame, nodes: list[Node], arguments: Values
    ) -> Callable[[Index, Size], None]:
        """It takes an element's index, and its place in the block."""
        elements, block, pitch = frame.elements, arguments[5], frame.b.name(arguments[7])
        addresses = {x: frame.address(x.address) for x in self.outputs if x.address}

        def finish(index: Index, place: Size) -> None:
            for number, product in enumerate(nodes[: self.products]):
                elements.given[product] = elements.load(block, number * pitch + place, self.dtype)
            for output in self.outputs:
                node = nodes[output.step]
                to: tuple[Value, Size] = block, place
                if output.room is not None:
                    to = frame.room(output.room), place
                elif output.address:
                    to = addresses[output], at_index(output.offset, index)
                elements.store(elements.value(node, index), *to, node.dtype)

        return finish

    def define(self, frame: Frame, arguments: Values) -> None:
        b, nodes = frame.b, self.formula.nodes(frame)
        item, first_row, rows, stride = map(b.name, (*arguments[:3], arguments[6]))
        first, columns = self.columns.span(b, *arguments[3:5])
        finish = self._writer(frame, nodes, arguments)
        with b.each(rows) as i:
            row = b.let(first_row + i * self.row_step)
            frame.elements.across(columns, lambda j: finish((item, row, first + j), i * stride + j))
        for output in self.outputs:
            if output.address and output.room is not None:
                dtype = nodes[output.step].dtype
                start, beside = (
                    at_index(output.offset, (item, first_row, first + j)) for j in (0, 1)
                )
                to = b.at(frame.address(output.address), start, dtype)
                waiting = frame.room(output.room)
                transpose_block(frame, dtype, waiting, stride, to, beside - start, columns, rows)


@record
class FinishNarrow(Finish):
    """It takes one of the format's blocks and a few rows at a time, so the floats stay in cache."""

    format: NumberFormat
    words: _Output
    floats: Size
    table: Size
    """Room for those floats, and for the address of each row's words."""
    panel: int
    is_ragged: bool
    """Whether the columns end within a block."""

    def define(self, frame: Frame, arguments: Values) -> None:
        b, elements, nodes = frame.b, frame.elements, self.formula.nodes(frame)
        item, first_row, rows, stride = map(b.name, (*arguments[:3], arguments[6]))
        first, columns = self.columns.span(b, *arguments[3:5])
        finish, floats = self._writer(frame, nodes, arguments), frame.room(self.floats)
        block, at_once = self.format.block, blocks_at_once(self.format, frame.target)
        lanes, common = elements.width, gcd(block, self.panel)
        piece = next(n * lanes for n in range(MOST_UNROLLED, 0, -1) if common % (n * lanes) == 0)
        assert self.words.address
        words, table = frame.address(self.words.address), frame.room(self.table)

        def compute(i: Size, start: Size, within: Size, j: Size) -> None:
            """Column `start + j` of the span, which is `within + j` of its block."""
            place = (top + i) * stride + start
            if self.panel:
                place += start // self.panel * (rows - 1) * self.panel
            index = item, first_row + (top + i) * self.row_step, first + start + j
            finish(index, place + j)
            value = elements.value(nodes[self.words.step], index)
            elements.store(value, floats, i * block + within + j, F32)

        with b.each(b.let(ceil_div(columns, block))) as n, b.loop(0, b.size(rows), at_once) as row:
            top = b.name(row)
            count, length = b.let(minimum(rows - top, at_once)), minimum(columns - n * block, block)
            with b.each(count) as i:
                index = item, first_row + (top + i) * self.row_step, first + n * block
                to = b.at(words, at_index(self.words.offset, index), U32)
                b.store(to, b.at(table, i, I64))
                for line in range(0, self.format.left_words * U32.itemsize, CACHE_LINE):
                    b.prefetch(b.offset(to, line))
            if self.is_ragged:
                with b.when(b.size(length) < block), b.each(count * block // lanes) as i:
                    b.store(b.constant(0, Type(F32, (lanes,))), b.at(floats, i * lanes, F32))
            with b.each(b.let(ceil_div(length, piece)) if self.is_ragged else block // piece) as p:
                start, within = n * block + p * piece, p * piece
                with b.each(count) as i:
                    if self.is_ragged:
                        rest = b.let(minimum(columns - start, piece))
                        elements.across(rest, partial(compute, i, start, within))
                    for j in range(0, 0 if self.is_ragged else piece, lanes):
                        visit = partial(compute, i, start, within)
                        elements.across(lanes, partial(_shifted, visit, j))
            frame.call(NarrowBlocks(self.format, True), floats, block, table, count, floats)


def _shifted(visit: Callable[[Size], None], by: int, position: Size) -> None:
    visit(position + by)
