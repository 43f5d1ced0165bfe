"""One item's rows within the packed queries, or the packed keys, of a ragged attention."""

from tilewright.ir.dtypes import BOOL
from tilewright.ir.graph import Node
from tilewright.ir.indexing import Index, coordinate, flatten, unflatten
from tilewright.ir.ragged import Rows
from tilewright.ir.sizes import Size, product
from tilewright.kernels.matrices import Matrix
from tilewright.kernels.task import Task
from tilewright.vector.ir import Type, Value


class Item:
    def __init__(self, task: Task, rows: Rows, index: Index) -> None:
        """`index` is that of a head, and starts with the item's number."""
        self._task, self._rows, (self._number, *self._head) = task, rows, index
        start, end = (task.elements.value(rows.offsets, (index[0], i)) for i in (0, rows.length))
        self.start, self.count = task.b.name(start), task.b.name(end - start, rows.length + 1)

    def matrix(self, node: Node) -> Matrix:
        def index(row: Size, column: Size) -> Index:
            return 0, *self._head, self.start + row, column

        return Matrix(node, index, self.count, node.shape[-1])

    def among(self, node: Node) -> Size:
        """Which of `any_item_of(node)` its matrix is."""
        return flatten((self.start, *self._head), (node.shape[-2], *node.shape[1:-2]))

    def position(self, row: Size) -> Size:
        """Where a row stood before packing. Masks and biases go by that."""
        b, length = self._task.b, self._rows.length
        place = self._task.elements.value(self._rows.places, (self.start + row,))
        return b.name(place - b.size(self._number * length), length)

    def is_unbroken(self) -> Value:
        """Whether it has rows, and their positions follow each other."""
        b = self._task.b

        def spans_its_count() -> list[Value]:
            span = self.position(self.count - 1) - self.position(0) + 1
            return [b.compare("eq", b.size(span), b.size(self.count))]

        never = [b.constant(False, Type(BOOL))]
        return b.branch(b.size(self.count) > 0, spans_its_count, lambda: never)[0]


def any_item_of(node: Node) -> Matrix:
    """As `Matrix.any_of` for a packed tensor, where a head's matrix may start at any row."""
    _, *heads, rows, columns = node.shape
    assert not isinstance(rows, int), "routines would take each item to be aligned as all rows are"
    item = coordinate("item", rows * product(heads))
    start, *head = unflatten(item, (rows, *heads))
    return Matrix(node, lambda row, column: (0, *head, start + row, column), rows, columns, item)
