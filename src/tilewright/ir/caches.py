"""KV caches: the update of one whose items have lengths of their own, and narrow ones."""

from tilewright.ir import functions as fn
from tilewright.ir import ops
from tilewright.ir.builder import Builder
from tilewright.ir.composites import Composite
from tilewright.ir.dtypes import I64
from tilewright.ir.graph import Node, TensorType, expect
from tilewright.ir.sizes import Size, Symbol
from tilewright.records import record

ROW_AXIS = 2

PAGED = Symbol("?paged")
"""1 in a call whose caches are in pages, as a stream's are once it has been copied, and else 0."""


@record
class WriteRows(Composite):
    """`write_rows(past, new, starts)` is `[batch, heads, length, size]`.

    Item `i` has `starts[i]` rows of `past`, then those of `new`, and then zeros.
    """

    length: Size
    reported = False

    def infer(self, *operands: TensorType) -> TensorType:
        past, new, starts = operands
        batch, heads, _, size = past.shape
        fits = new == TensorType(past.dtype, (batch, heads, new.shape[ROW_AXIS], size))
        expect(fits and starts == TensorType(I64, (batch,)), f"{past} cannot hold {new}")
        return TensorType(past.dtype, (batch, heads, self.length, size))

    def decompose(self, b: Builder, *operands: Node) -> Node:
        past, new, starts = operands
        held, count = past.shape[ROW_AXIS], new.shape[ROW_AXIS]
        rows = b.pad(b.concat([past, new], ROW_AXIS), (0, 0, 0, 0), (0, 0, 1, 0))
        row = b.iota((1, 1, self.length, 1), ROW_AXIS)
        start = b.reshape(starts, (*starts.shape, 1, 1, 1))
        fresh = b.add(b.minimum(b.sub(row, start), count), held)
        source = b.select(b.apply(fn.LT, row, start), row, fresh)
        # Lengths that do not fit the cache become an index out of range, which is an error.
        fits = b.apply(fn.LE, start, b.minimum(b.sizes(held), self.length - count))
        return take_rows(b, rows, b.select(fits, source, rows.shape[ROW_AXIS]))


def take_rows(b: Builder, x: Node, source: Node) -> Node:
    """Each item's rows of `x` at `source`, which is `[batch, 1, rows, 1]`."""
    shape = (*x.shape[:2], source.shape[ROW_AXIS], x.shape[3])
    return b.gather(x, b.indices_along(b.broadcast(source, shape), ROW_AXIS))


def scaled_parts(node: Node) -> tuple[Node, Node] | None:
    """The two operands of `cast(narrow) * broadcast(scales)`, if `node` is that."""
    if node.op != ops.Elementwise(fn.MUL):
        return None
    values, scales = node.operands
    is_widened = isinstance(values.op, ops.Cast)
    is_widened = is_widened and values.operands[0].dtype.itemsize < values.dtype.itemsize
    return (values, scales) if is_widened and isinstance(scales.op, ops.Broadcast) else None
