"""Sinks: what becomes of each finished block of a product, an attention or a convolution.

That is the *epilogue*: pointwise ops and views that keep every element, so each element of the
product leads to one element of each output. A sink is the only code that a layer has of its own.
"""

from __future__ import annotations

from collections.abc import Sequence

from tilewright.ir import ops
from tilewright.ir.access import follow
from tilewright.ir.dtypes import F32, DType, working_type
from tilewright.ir.graph import Graph, Node, TensorType
from tilewright.ir.indexing import Index
from tilewright.ir.sizes import Size
from tilewright.kernels.formulas import Formula, Tracer, at_index
from tilewright.kernels.launches import CallSite
from tilewright.kernels.matrices import Alignment, Matrix, Strided, transpose_block
from tilewright.kernels.routines import Captures, Closure, ClosureRoutine, Frame, Slot
from tilewright.records import record
from tilewright.vector.builder import Values
from tilewright.vector.ir import INDEX, POINTER


@record
class Sink(ClosureRoutine):
    """Takes an item, a span of rows, a span of columns, and where the block lies.

    That is its address, the stride of its rows, and the pitch from one product's block to the next.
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

    def places(self, index: Index) -> dict[Node, Index]:
        """Where the products' element at `index` ends up in each node."""
        places = dict.fromkeys(self.products, index)
        for node in self.followers:
            first = next(x for x in node.operands if x in places)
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
    ) -> Closure:
        """For blocks of `result` of up to `area` elements, which start at multiples of `width`.

        Their rows are `row_step` apart. `in_place`, the last follower overwrites the block.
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
            is_view = isinstance(node.op, ops.View)
            steps[node] = operands[0] if is_view else tracer.step(node.op, *operands)
        swapped = self.swapped_outputs(site, result) if row_step == 1 else {}
        outputs = [_Output([*steps.values()][-1])] if in_place else []
        for node in filter(site.outputs.__contains__, steps):
            for argument in site.outputs[node]:
                place = keep.word(argument), tracer.offset(site.offset(node, places[node]))
                room = keep.size(site.reserve(node.dtype, area)) if node in swapped else None
                outputs.append(_Output(steps[node], *place, room))
        columns = Alignment.of(result.columns, width, site.target.lanes(F32))
        count, step = len(self.products), keep.unless_one(row_step)
        return keep.close(Finish(tracer.formula, count, dtype, columns, step, (*outputs,)))


@record
class _Output:
    step: int
    address: Slot | None = None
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

    def define(self, frame: Frame, arguments: Values) -> None:
        b, elements, nodes = frame.b, frame.elements, self.formula.nodes(frame)
        item, first_row, rows = map(b.name, arguments[:3])
        first, columns = self.columns.span(b, *arguments[3:5])
        block, (stride, pitch) = arguments[5], map(b.name, arguments[6:])
        addresses = {x: frame.word(x.address, POINTER) for x in self.outputs if x.address}
        with b.each(rows) as i:
            row = b.let(first_row + i * self.row_step)

            def finish(j: Size) -> None:
                index, place = (item, row, first + j), i * stride + j
                for number, product in enumerate(nodes[: self.products]):
                    elements.given[product] = elements.load(
                        block, number * pitch + place, self.dtype
                    )
                for output in self.outputs:
                    node = nodes[output.step]
                    if output.room is not None:
                        to = frame.room(output.room), place
                    elif output.address:
                        to = addresses[output], at_index(output.offset, index)
                    else:
                        to = block, place
                    elements.store(elements.value(node, index), *to, node.dtype)

            elements.across(columns, finish)
        for output in self.outputs:
            if output.room is not None:
                dtype = nodes[output.step].dtype
                start, beside = (
                    at_index(output.offset, (item, first_row, first + j)) for j in (0, 1)
                )
                to, waiting = b.at(addresses[output], start, dtype), frame.room(output.room)
                transpose_block(frame, dtype, waiting, stride, to, beside - start, columns, rows)
