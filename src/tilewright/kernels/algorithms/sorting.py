"""Sorts, and the selection of the first few elements in order.

Elements become integer keys that ascend as the result must. They stream through a list of
candidates, which is sorted and cut back whenever it holds twice as many as are wanted. From then
on, most elements lose to the last one kept, and are rejected a vector at a time. So time is linear
in the length whatever the data, and memory is in proportion to the result.
"""

from functools import partial

from tilewright.ir import ops
from tilewright.ir.dtypes import FLOATS, I32, I64, U32, U64, DType, extremes, working_type
from tilewright.ir.sizes import Size, known_le, maximum, minimum
from tilewright.kernels.algorithms.sequential import BLOCK, Line, any_among, for_each_line
from tilewright.kernels.blocks import Blocks
from tilewright.kernels.launches import Launch
from tilewright.kernels.task import Task
from tilewright.plans.kernels import SortKernel
from tilewright.records import record
from tilewright.vector.builder import Builder, Values
from tilewright.vector.ir import INDEX, Operand, Type, Value

DIGIT_BITS = 8
FEWEST_TO_CUT = 16
"""Fewer candidates than this are not worth a sort."""


def key_type(dtype: DType) -> DType:
    return I64 if working_type(dtype).itemsize == 8 else I32


def sort_key(b: Builder, x: Value, descending: bool) -> Value:
    """A signed integer that orders as `x` does. The two zeros tie, and NaN is the highest."""
    dtype = key_type(x.dtype)
    lowest, highest = extremes(dtype)
    if x.dtype in FLOATS:
        bits = b.bitcast(x, dtype)
        key = b.select(b.is_nan(x), highest, b.select(bits < 0, -(bits & highest), bits))
    elif x.dtype in (U32, U64):
        key = b.bitcast(x, dtype) ^ lowest
    else:
        key = b.convert(x, dtype)
    return ~key if descending else key


@record
class Entries:
    """Keys in scratch memory, each with the position that it came from."""

    b: Builder
    dtype: DType
    keys: Value
    positions: Value

    def key(self, slot: Operand) -> Value:
        return self.b.load(Type(self.dtype), self.b.offset(self.keys, slot, self.dtype))

    def position(self, slot: Operand) -> Value:
        return self.b.load(INDEX, self.b.offset(self.positions, slot, I64))

    def put(self, slot: Operand, key: Value, position: Value) -> None:
        self.b.store(key, self.b.offset(self.keys, slot, self.dtype))
        self.b.store(position, self.b.offset(self.positions, slot, I64))


class Sorter:
    """Stable sorts between two lists of entries.

    `lists` are their four addresses, and each sort gives them back with the sorted list first.
    """

    def __init__(self, task: Task, dtype: DType, capacity: Size) -> None:
        self.task, self.dtype, self.lanes = task, dtype, task.target.lanes(dtype)
        self.capacity, room = capacity, capacity + self.lanes  # Ranking reads whole vectors.
        self.lists = [task.scratch(kind, room) for kind in (dtype, I64, dtype, I64)]
        self._counts = task.scratch(I64, 1 << DIGIT_BITS)
        self._ranks = task.scratch(dtype, self.lanes)

    def entries(self, lists: Values) -> tuple[Entries, Entries]:
        make = partial(Entries, self.task.b, self.dtype)
        return make(*lists[:2]), make(*lists[2:])

    def sort(self, lists: Values, count: Value) -> Values:
        by_rank, by_digits = (partial(f, lists, count) for f in (self._by_rank, self._by_digits))
        most_ranked = 32 + 8 * self.lanes
        if known_le(self.capacity, most_ranked):
            return by_rank()
        return self.task.b.branch(count <= most_ranked, by_rank, by_digits)

    def _by_rank(self, lists: Values, count: Value) -> Values:
        """Counts the keys that precede each. It is quadratic, but in vectors and branchless."""
        b, (source, to), dtype = self.task.b, self.entries(lists), self.dtype
        vector = Type(dtype, (self.lanes,))
        with b.loop(0, count, self.lanes) as start:
            own = b.load(vector, b.offset(source.keys, start, dtype))
            slots = b.convert(b.step(self.lanes), dtype) + b.convert(start, dtype)

            def tally(slot: Value, ranks: Values) -> Values:
                other = source.key(slot)
                precedes = (other < own) | ((other <= own) & (b.convert(slot, dtype) < slots))
                return [b.select(precedes, ranks[0] + 1, ranks[0])]

            b.store(b.fold(0, count, 1, [b.constant(0, vector)], tally)[0], self._ranks)
            with b.loop(start, b.min(start + self.lanes, count)) as slot:
                rank = b.load(Type(dtype), b.offset(self._ranks, slot - start, dtype))
                to.put(b.convert(rank, I64), source.key(slot), source.position(slot))
        return [*lists[2:], *lists[:2]]

    def _by_digits(self, lists: Values, count: Value) -> Values:
        """A radix sort from the lowest digit up, which skips the digits that all keys share."""
        b, source = self.task.b, self.entries(lists)[0]
        first = source.key(0)

        def compare(slot: Value, varying: Values) -> Values:
            self.task.poll_at(slot)
            return [varying[0] | (source.key(slot) ^ first)]

        (varying,) = b.fold(1, count, 1, [b.constant(0, first.type)], compare)

        def by_digit(shift: Value, lists: Values) -> Values:
            shift = b.convert(shift, self.dtype)
            is_shared = b.compare("eq", varying >> shift & (1 << DIGIT_BITS) - 1, 0)
            return b.branch(is_shared, lambda: lists, lambda: self._deal(lists, count, shift))

        return b.fold(0, 8 * self.dtype.itemsize, DIGIT_BITS, lists, by_digit)

    def _deal(self, lists: Values, count: Value, shift: Value) -> Values:
        """Sorts by the digit at `shift`."""
        b, (source, to), digits = self.task.b, self.entries(lists), 1 << DIGIT_BITS

        def count_one(key: Value) -> Value:
            digit = (key ^ extremes(self.dtype)[0]) >> shift & digits - 1
            counter = b.offset(self._counts, b.convert(digit, I64), I64)
            before = b.load(INDEX, counter)
            b.store(before + 1, counter)
            return before

        def to_first_slot(digit: Value, below: Values) -> Values:
            counter = b.offset(self._counts, digit, I64)
            total = below[0] + b.load(INDEX, counter)
            b.store(below[0], counter)
            return [total]

        with b.loop(0, digits) as digit:
            b.store(b.constant(0), b.offset(self._counts, digit, I64))
        with b.loop(0, count) as slot:
            self.task.poll_at(slot)
            count_one(source.key(slot))
        b.fold(0, digits, 1, [b.constant(0)], to_first_slot)
        with b.loop(0, count) as slot:
            self.task.poll_at(slot)
            key = source.key(slot)
            to.put(count_one(key), key, source.position(slot))
        return [*lists[2:], *lists[:2]]


def emit_sort(task: Task, kernel: SortKernel) -> Launch:
    node, b = kernel.anchor, task.b
    assert isinstance(node.op, ops.ArgSort)
    (x,), axis, descending = node.operands, node.op.axis, node.op.descending
    length, wanted, dtype = x.shape[axis], node.shape[axis], key_type(x.dtype)
    blocks, enough = Blocks(length, BLOCK), maximum(2 * wanted, FEWEST_TO_CUT)
    sorter = Sorter(task, dtype, minimum(length, enough + BLOCK))
    lowest, highest = extremes(dtype)

    def sort(line: Line) -> None:
        def consider(number: Size, carried: Values) -> Values:
            """`bound` is the highest key that may still be wanted."""
            held, bound, *lists = carried
            task.poll_at(b.size(number), 4096)
            start, count = blocks.span(b, number, BLOCK)

            def key(i: Size) -> Value:
                return sort_key(b, line.read(start + i), descending)

            def append(i: Size, held: Values) -> Values:
                sorter.entries(lists)[0].put(held[0], key(i), b.size(start + i))
                return [held[0] + b.convert(key(i) <= bound, I64)]

            def cut() -> Values:
                ordered = sorter.sort(lists, now)
                last = sorter.entries(ordered)[0].key(b.size(maximum(wanted - 1, 0)))
                return [b.size(wanted), b.max(last, lowest + 1) - 1, *ordered]

            found = any_among(task, count, lambda i: key(i) <= bound)
            (now,) = b.branch(found, lambda: b.fold_each(count, [held], append), lambda: [held])
            is_due = (now >= b.size(enough)) | (b.size(number) >= b.size(blocks.count - 1))
            return b.branch(is_due, cut, lambda: [now, bound, *lists])

        empty = [b.constant(0), b.constant(highest, Type(dtype)), *sorter.lists]
        result = sorter.entries(b.fold_each(blocks.count, empty, consider)[2:])[0]
        with b.each(wanted) as slot:
            task.poll_at(b.size(slot))
            line.write(slot, result.position(b.size(slot)))

    return task.finish(for_each_line(task, node, axis, sort), x.type.count + 32 * node.type.count)
