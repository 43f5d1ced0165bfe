"""Ops, nodes and graphs.

Invariants:
- A graph holds no two nodes with equal ops and operands: common subexpressions never arise.
- `replace` erases what it leaves unused, so `Node.users` lists live nodes only.
- There is no stored order. `Graph.nodes` derives one from the data flow and from the sizes that
  are bound during the run.
- A region (a graph held by an op) sees the sizes of its surroundings, and no other value.
"""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache, cached_property, lru_cache
from typing import Any, ClassVar, Self, TypeAlias

from tilewright.errors import Error
from tilewright.ir.axes import AxisMap, Order
from tilewright.ir.dtypes import Array, DType, short_name
from tilewright.ir.indexing import split_linear
from tilewright.ir.sizes import Atom, Expr, Shape, Size, Symbol, named_atoms, product, symbols_in
from tilewright.records import record
from tilewright.runtime.guards import Guard

Sources: TypeAlias = tuple[str, ...]
"""The names of the model's nodes that something came from."""


def expect(condition: bool, problem: str) -> None:
    """Shape rules use this to refuse operands. Front ends add the name of the node."""
    if not condition:
        raise Error(problem)


@record
class TensorType:
    dtype: DType
    shape: Shape

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def count(self) -> Size:
        return product(self.shape)

    @property
    def nbytes(self) -> Size:
        return self.count * self.dtype.itemsize

    def __repr__(self) -> str:
        return _type_text(self.dtype, self.shape)


@lru_cache(maxsize=1 << 10)
def _type_text(dtype: DType, shape: Shape) -> str:
    """Shape rules word their refusals whether or not they refuse."""
    return f"{short_name(dtype)}[{', '.join(map(str, shape))}]"


@record
class Op:
    """An operation. A subclass declares its attributes, its shape rule, its NumPy meaning, and
    what it does to axes.
    """

    arithmetic: ClassVar[bool] = False
    """Whether `evaluate` wants its operands in their working type."""

    foldable: ClassVar[bool] = True
    """Whether it is evaluated at compile time when its operands are constants."""

    @property
    def name(self) -> str:
        return _snake_case(type(self).__name__)

    @property
    def binds(self) -> tuple[Symbol, ...]:
        """The sizes that get their value when this op runs."""
        return ()

    def infer(self, *operands: TensorType) -> TensorType:
        """The type of the result. Raises `Error` for operands that do not fit."""
        raise NotImplementedError

    def evaluate(self, *operands: Array) -> Array:
        """The result, for an op whose sizes are all static. The caller rounds it to its dtype."""
        raise NotImplementedError

    def axis_map(self, *operands: TensorType) -> AxisMap | None:
        """Without one, no transpose or slice moves through the op."""
        return None

    def permuted(self, order: Order) -> Self:
        """The op that does the same to its first operand in `order`. Attributes may name axes."""
        return self

    def attributes(self) -> dict[str, Any]:
        kind: type = type(self)
        return {name: getattr(self, name) for name in _field_names(kind)}

    def regions(self) -> list[Graph]:
        return [value for value in self.attributes().values() if isinstance(value, Graph)]

    def symbols(self) -> frozenset[Symbol]:
        """The symbols that the attributes mention, and that the regions use."""
        return self._symbols

    @cached_property
    def _symbols(self) -> frozenset[Symbol]:
        """Kept, or each level of nesting would walk those below it. A rewrite adds no symbol."""
        return symbols_in(self.sizes())

    def sizes(self) -> Iterator[Size]:
        return _sizes_within(self.attributes().values())

    def map_sizes(self, change: Callable[[Size], Size]) -> Self:
        """A copy with `change` applied to the symbolic sizes of the attributes, regions aside."""
        old = self.attributes()
        new = {name: _map_sizes(value, change) for name, value in old.items()}
        return self if all(new[name] is old[name] for name in old) else type(self)(**new)


@cache
def _snake_case(name: str) -> str:
    return re.sub("(?<=.)(?=[A-Z])", "_", name).lower()


@cache
def _field_names(kind: Any) -> list[str]:
    return [field.name for field in dataclasses.fields(kind)]


def _sizes_within(values: Iterable[Any]) -> Iterator[Size]:
    for value in values:
        if isinstance(value, int):
            continue
        if isinstance(value, Expr):
            yield value
        elif isinstance(value, tuple):
            yield from _sizes_within(value)
        elif isinstance(value, TensorType):
            yield from value.shape
        elif isinstance(value, Graph):
            yield from value.free_symbols()


def _map_sizes(value: Any, change: Callable[[Size], Size]) -> Any:
    match value:
        case Expr():
            return change(value)
        case TensorType():
            return TensorType(value.dtype, _map_sizes(value.shape, change))
        case tuple():
            return tuple(_map_sizes(item, change) for item in value)
    return value


class Node:
    """An op applied to operands, and also the value that results."""

    __slots__ = ("dtype", "op", "operands", "rank", "shape", "sources", "table", "type", "users")

    def __init__(self, op: Op, operands: tuple[Node, ...], sources: Sources) -> None:
        self.op = op
        self.operands = operands
        self.type: TensorType = op.infer(*[operand.type for operand in operands])
        self.dtype, self.shape, self.rank = self.type.dtype, self.type.shape, len(self.type.shape)
        self.sources = sources
        self.users: dict[Node, None] = {}
        self.table: object = None
        """That of the graph which holds it, and None once it is erased."""

    def axis_map(self) -> AxisMap | None:
        return self.op.axis_map(*[operand.type for operand in self.operands])

    def __repr__(self) -> str:
        return f"<{self.op.name}: {self.type}>"


@record
class Check:
    """A condition on sizes, tested as soon as they are known: `left == right`, or `<=`.

    `problem` is the error's text, in which `<0>` and `<1>` stand for the values of `shown`.
    """

    left: Size
    right: Size
    equal: bool
    problem: str = dataclasses.field(compare=False)
    shown: tuple[Size, Size] = dataclasses.field(compare=False)
    guard: Guard | None = dataclasses.field(default=None, compare=False)
    """Set if a call that fails it is not bad, but one for another variant."""

    @cached_property
    def symbols(self) -> frozenset[Symbol]:
        return symbols_in([self.left, self.right, *self.shown])

    @cached_property
    def lower_bound(self) -> tuple[Symbol, int] | None:
        """A symbol and the least value that passes, if the check says no more than that."""
        margin = self.right - self.left
        if isinstance(margin, Expr) and len(margin.symbols) == 1:
            (symbol,) = margin.symbols
            match split_linear(margin, symbol):
                case (int(base), int(slope)) if slope > 0 > base:
                    return symbol, -(base // slope)
        return None

    def message(self, first: object, second: object) -> str:
        return self.problem.replace("<0>", str(first)).replace("<1>", str(second))


def merge_sources(groups: Iterable[Sources]) -> Sources:
    return tuple(dict.fromkeys(name for group in groups for name in group))


class Graph:
    """A function from tensors to tensors."""

    def __init__(self) -> None:
        self.inputs: list[Node] = []
        self.outputs = []
        self.checks: dict[Check, None] = {}
        self.binders: dict[Symbol, Node] = {}
        self.fresh: list[Node] = []
        """Nodes added since the last `sweep`, which may yet be unused."""
        self._table: dict[tuple[Op, tuple[Node, ...]], Node] = {}
        self._order: tuple[list[Node], list[Node]] | None = None
        """The roots that `nodes` last started from, and what it found."""

    @property
    def outputs(self) -> list[Node]:
        """To change them, assign a new list."""
        return self._outputs

    @outputs.setter
    def outputs(self, nodes: list[Node]) -> None:
        self._outputs = list(nodes)
        self._output_positions: dict[Node, list[int]] = {}
        for position, node in enumerate(nodes):
            self._output_positions.setdefault(node, []).append(position)

    def is_output(self, node: Node) -> bool:
        return node in self._output_positions

    def add(self, op: Op, operands: Sequence[Node] = (), sources: Sources = ()) -> Node:
        """The node for `op(operands)`, which is an existing one if there is one."""
        key = (op, tuple(operands))
        node = self._table.get(key)
        if node is None:
            node = self._table[key] = Node(op, key[1], sources)
            node.table = self._table
            for operand in operands:
                operand.users[node] = None
            for symbol in op.binds:
                self.binders[symbol], self._order = node, None
            self.fresh.append(node)
        return node

    def __contains__(self, node: Node) -> bool:
        return node.table is self._table

    def use_count(self, node: Node) -> int:
        """How many nodes use this one, plus one if it is an output."""
        return len(node.users) + self.is_output(node)

    def replace(self, old: Node, new: Node) -> list[Node]:
        """Points every use of `old` at `new`, and returns the nodes whose operands changed."""
        assert old.type == new.type, f"{old} cannot become {new}"
        if old is new:
            return []
        changed: list[Node] = []
        replaced: dict[Node, Node] = {}
        pending, self._order = [(old, new)], None
        while pending:
            old, new = pending.pop()
            while new in replaced:
                new = replaced[new]
            replaced[old] = new
            self._replace_output(old, new)
            for user in list(old.users):
                was_unique = user in self
                if was_unique:
                    del self._table[user.op, user.operands]
                user.operands = tuple([new if x is old else x for x in user.operands])
                new.users[user] = None
                if was_unique:
                    twin = self._table.setdefault((user.op, user.operands), user)
                    if twin is not user:
                        user.table = None
                        twin.sources = merge_sources([twin.sources, user.sources])
                        pending.append((user, twin))
                    changed.append(twin)
            old.users.clear()
        self._erase_unused(list(replaced))
        return changed

    def _replace_output(self, old: Node, new: Node) -> None:
        if positions := self._output_positions.pop(old, None):
            self._output_positions.setdefault(new, []).extend(positions)
            self._outputs = self._outputs.copy()
            for position in positions:
                self._outputs[position] = new

    def sweep(self) -> list[Node]:
        """Erases the fresh nodes that nothing uses, and returns the others."""
        fresh, self.fresh = self.fresh, []
        self._erase_unused(list(fresh))
        return [node for node in fresh if node in self]

    def _erase_unused(self, candidates: list[Node]) -> None:
        while candidates:
            node = candidates.pop()
            if node.users or self.is_output(node) or (not node.operands and node in self.inputs):
                continue
            if node in map(self.binders.get, node.op.binds):
                continue
            if node in self:
                del self._table[node.op, node.operands]
                node.table = None
            for operand in node.operands:
                if node in operand.users:
                    del operand.users[node]
                    candidates.append(operand)

    def dependencies(self, node: Node) -> Sequence[Node]:
        """What must run first: the operands, and the binders of the sizes that the op mentions."""
        if not self.binders or self.binders.keys().isdisjoint(symbols := node.op.symbols()):
            return node.operands
        binders = self._binders_of(symbols)
        return [*(binder for binder in binders if binder is not node), *node.operands]

    def _binders_of(self, symbols: Iterable[Symbol]) -> list[Node]:
        bound = sorted((s for s in symbols if s in self.binders), key=lambda s: s.stage)
        return [self.binders[symbol] for symbol in bound]

    def nodes(self) -> list[Node]:
        """The inputs, then every node that an output or a check needs, dependencies first."""
        checks = self.checks if self.binders else ()
        checked = self._binders_of({s for check in checks for s in check.symbols})
        roots = [*self.inputs, *checked, *self.outputs]
        if self._order is None or self._order[0] != roots:
            self._order = roots, self._walk(roots)
        return self._order[1].copy()

    def all_nodes(self) -> list[Node]:
        """With those of the regions that they hold."""
        regions = [region for node in self.nodes() for region in node.op.regions()]
        return [*self.nodes(), *(node for region in regions for node in region.all_nodes())]

    def _walk(self, roots: list[Node]) -> list[Node]:
        order: dict[Node, None] = {}
        path: list[tuple[Node | None, Iterator[Node]]] = [(None, iter(roots))]
        while path:
            for x in path[-1][1]:
                if x not in order:
                    path.append((x, iter(self.dependencies(x))))
                    break
            else:
                if node := path.pop()[0]:
                    order[node] = None
        return list(order)

    def free_symbols(self) -> frozenset[Symbol]:
        """The sizes that the graph uses and does not bind."""
        used = [node.op.symbols() for node in self.nodes()] + [c.symbols for c in self.checks]
        return frozenset[Symbol]().union(*used) - self.binders.keys()

    def size_arguments(self) -> list[Atom]:
        """What a kernel's body is given: its symbols, and the values of its large sizes."""
        named = named_atoms(size for node in self.nodes() for size in node.op.sizes())
        return sorted([*self.free_symbols(), *named], key=lambda atom: atom.order)

    def become(self, other: Graph) -> None:
        """Takes over the contents of `other`, for passes that rebuild a graph."""
        other.sweep()
        for node in self._table.values():  # In a cycle, their weights would wait for the collector.
            node.users, node.table = {}, None
        self.__dict__ = other.__dict__
