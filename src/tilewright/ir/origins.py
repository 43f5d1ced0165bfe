"""Where things came from in a model, so that an error or a report can say what to change.

Nodes are traced back to the modules that held them, and sizes and indices to the inputs.
"""

from collections.abc import Iterable, Sequence
from itertools import accumulate
from typing import NamedTuple, TypeAlias

from tilewright.ir import ops
from tilewright.ir.graph import Check, Graph, Node
from tilewright.ir.program import Program
from tilewright.ir.sizes import Expr, Size, Symbol, known_le, symbols_in
from tilewright.records import record

MOST_LISTED = 4


class SourceName(str):
    """The name of a model's node. Passes hand it on as it is, so it brings these facts along."""

    module = ""
    """The path of the module that held the node, such as `layers.0.mlp`, if the model says."""
    is_half = False
    """Whether the model has it compute in f16, though the graph may do so in f32."""


def module_of(source: str) -> str:
    return source.module if isinstance(source, SourceName) else ""


def aliases_of(source: str) -> list[str]:
    """A node's name, and the path of each module around it."""
    parts = module_of(source).split(".")
    return [source, *filter(None, accumulate(parts, "{}.{}".format))]


def is_from_halves(node: Node) -> bool:
    return any(isinstance(x, SourceName) and x.is_half for x in node.sources)


def labels_of(sources: Iterable[str]) -> tuple[str, ...]:
    """What people know these nodes as: each one's module, or else its name."""
    return tuple(dict.fromkeys(module_of(source) or source for source in sources))


class Origin(NamedTuple):
    position: int
    """Of the input."""
    axis: int | None
    """None stands for the input's elements."""


Found: TypeAlias = frozenset[Origin]

_NOWHERE: Found = frozenset()


@record
class IndexFault:
    """What to say when an index is out of range. `<0>` and `<1>` stand for the sizes `shown`."""

    problem: str
    shown: tuple[Size, ...]


class Origins:
    def __init__(self, program: Program) -> None:
        self._names = list(program.inputs)
        self._of_symbol: dict[Symbol, Found] = {}
        self._axes: dict[Symbol, Origin] = {}
        self._lists: dict[Size, str] = {}
        self._faults: dict[Node, IndexFault | None] = {}
        for position, type in enumerate(program.inputs.values()):
            for axis, size in enumerate(type.shape):
                if isinstance(size, Symbol) and size not in self._axes:
                    self._axes[size] = Origin(position, axis)
                    self._of_symbol[size] = frozenset([self._axes[size]])
        for name, symbol in program.lengths.items():
            self._of_symbol.setdefault(symbol, frozenset([Origin(self._names.index(name), None)]))
        self._trace(program.graph, [frozenset([Origin(i, None)]) for i in range(len(self._names))])

    def problem(self, check: Check) -> str:
        """The check's own text, and then where its sizes came from."""
        notes = [
            self._note(f"<{i}>" if f"<{i}>" in check.problem else "this", size)
            for i, size in enumerate(check.shown)
        ]
        return check.problem + _aside(notes)

    def index_fault(self, kernel: Node) -> IndexFault | None:
        """None if no index within this kernel can be out of range."""
        return self._faults[kernel]

    def _trace(self, graph: Graph, inputs: Sequence[Found]) -> dict[Node, Found]:
        """The origins of the elements of each node."""
        found = dict(zip(graph.inputs, inputs, strict=True))
        results: dict[Node, list[Found]] = {}
        for node in graph.nodes()[len(inputs) :]:
            op, operands = node.op, [found[x] for x in node.operands]
            sizes = _sizes_in_elements(node)
            found[node] = _union([*operands, self._of_sizes(sizes)] if sizes else operands)
            match op:
                case ops.Kernel():
                    within = self._trace(op.body, operands)
                    results[node] = [within[x] for x in op.body.outputs]
                    self._faults[node] = self._fault_of(op.body, within)
                case ops.Result() if node.operands[0] in results:
                    found[node] = results[node.operands[0]][op.position]
                case ops.BindSize():
                    self._of_symbol[op.symbol] = found[node]
                case ops.If():
                    for region, own in op.cases(operands):
                        self._trace(region, own)
                    self._note_varying(node, found[node])
                case ops.Loop():
                    self._of_symbol[op.counter] = self._of_sizes([op.trips])
                    self._note_varying(node, found[node])
                    self._trace(op.body, [found[node]] * op.carried + operands[op.carried :])
        return found

    def _note_varying(self, node: Node, elements: Found) -> None:
        """Whatever a branch or a loop sees may decide the sizes that it binds."""
        shapes = self._of_sizes(size for x in node.operands for size in x.shape)
        self._of_symbol |= dict.fromkeys(node.op.binds, elements | shapes)

    def _fault_of(self, body: Graph, found: dict[Node, Found]) -> IndexFault | None:
        """A task does not say which of its indices was bad, so each suspect is named."""
        shown: dict[Size, str] = {}
        suspects: dict[str, None] = {}
        for node in (x for x in body.nodes() if isinstance(x.op, ops.Gather | ops.Scatter)):
            data = node.operands[0]
            for index, bound in zip(node.operands[-data.rank :], data.shape, strict=False):
                if _counts_within(index, bound):
                    continue
                if isinstance(bound, Expr) and len(shown) < 2:
                    shown.setdefault(bound, f"<{len(shown)}>")
                size = shown.get(bound, str(bound))
                where = "".join(f"at node '{name}', " for name in node.sources[-1:])
                origins = found[index] or self._of_sizes(index.shape)
                notes = [f"the index comes from {self._listed(origins)}" if origins else ""]
                aside = _aside([*notes, self._note(size, bound)])
                suspects[f"{where}for an axis of size {size}{aside}"] = None
        listed = ", or ".join(list(suspects)[:MOST_LISTED])
        return IndexFault(f"an index is out of range {listed}", (*shown,)) if suspects else None

    def _of_sizes(self, sizes: Iterable[Size]) -> Found:
        return _union(self._of_symbol.get(symbol, frozenset()) for symbol in symbols_in(sizes))

    def _note(self, subject: str, size: Size) -> str:
        if size not in self._lists:
            self._lists[size] = self._listed(self._of_sizes([size]))
        verb = "is" if size in self._axes and subject != "this" else "comes from"
        return f"{subject} {verb} {self._lists[size]}" if self._lists[size] else ""

    def _listed(self, origins: Found) -> str:
        ordered = sorted(origins, key=lambda x: (x.position, -1 if x.axis is None else x.axis))
        texts = [
            f"{'the values' if axis is None else f'axis {axis}'} of input '{self._names[position]}'"
            for position, axis in ordered[:MOST_LISTED]
        ]
        if len(ordered) > MOST_LISTED:
            texts.append(f"{len(ordered) - MOST_LISTED} more")
        return " and ".join(filter(None, [", ".join(texts[:-1]), *texts[-1:]]))


def _sizes_in_elements(node: Node) -> Iterable[Size]:
    """The sizes that decide what its elements are, as opposed to how many."""
    if isinstance(node.op, ops.Slice):
        return node.op.starts
    return node.op.sizes() if isinstance(node.op, ops.Sizes | ops.Iota | ops.If | ops.Loop) else ()


def _counts_within(index: Node, bound: Size) -> bool:
    while isinstance(index.op, ops.View):
        index = index.operands[0]
    return isinstance(index.op, ops.Iota) and known_le(index.op.size, bound)


def _union(groups: Iterable[Found]) -> Found:
    """Late in a decoder each holds every cache before it, so the largest is shared if it can be."""
    largest, *others = sorted(groups, key=len, reverse=True) or [_NOWHERE]
    further = [x for x in others if x is not largest and not x <= largest]
    return largest.union(*further) if further else largest


def _aside(notes: Iterable[str]) -> str:
    text = "; ".join(dict.fromkeys(filter(None, notes)))
    return f" ({text})" if text else ""
