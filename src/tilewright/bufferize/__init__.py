"""Decides where each value of a graph of kernels lives, and writes the steps of a run."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property

from tilewright.bufferize import schedule as s
from tilewright.bufferize.aliases import may_overwrite, parts_made_in_place, parts_of
from tilewright.bufferize.schedule import Buffer, Schedule, Step, Tensor
from tilewright.bufferize.slots import Life, assign_slots
from tilewright.bufferize.weights import Weights
from tilewright.ir import ops
from tilewright.ir.access import before_reshapes
from tilewright.ir.caches import PAGED
from tilewright.ir.graph import Check, Graph, Node, TensorType
from tilewright.ir.indexing import split_linear
from tilewright.ir.layouts import Pack
from tilewright.ir.sizes import Size, Symbol, known_le, symbols_in

MANY_BUFFERS = 8
"""Fewer do not repay a workspace of their own."""


def bufferize(graph: Graph, weights: Weights, aliases: bool = True) -> Schedule:
    """Adds the graph's constants to `weights`. Without `aliases` each value has its own buffer."""
    return _Planner(graph, weights, aliases).schedule()


class _Planner:
    """First gives each value a buffer, in the order of the work. Their lives then give homes."""

    def __init__(self, graph: Graph, weights: Weights, aliases: bool) -> None:
        self.graph, self.weights, self.aliases = graph, weights, aliases
        nodes = graph.nodes()
        self.nodes = [
            x for x in nodes if isinstance(x.op, ops.MultiResult | ops.BindSize | ops.Concat)
        ]
        self.results = {
            (x.operands[0], x.op.position): x for x in nodes if isinstance(x.op, ops.Result)
        }
        concats = [x for x in self.nodes if isinstance(x.op, ops.Concat)]
        self.parts = parts_made_in_place(graph, concats) if aliases and concats else {}
        self.last_readers: dict[Node, Node | None] = {
            **{self._whole(x): node for node in self.nodes for x in node.operands},
            **dict.fromkeys(map(self._whole, graph.outputs)),
        }
        self.tensors = {
            x: Tensor(x.type, Buffer(x.type.nbytes, s.InInput(i)))
            for i, x in enumerate(graph.inputs)
        }
        self.work: list[s.Work] = []

    def schedule(self) -> Schedule:
        for node in self.nodes:
            self.work += self._work(node)
        outputs = tuple(self._output(x, position) for position, x in enumerate(self.graph.outputs))
        inputs = tuple(self.tensors[x] for x in self.graph.inputs)
        return Schedule(inputs, tuple(self._steps()), outputs, frozenset(self.graph.binders))

    # Values and their buffers

    def _whole(self, node: Node) -> Node:
        """The value that holds `node` as a reshape or as a part."""
        node = before_reshapes(node)
        while node in self.parts:
            node = self.parts[node].concat
        return node

    def _tensor(self, node: Node) -> Tensor:
        value = before_reshapes(node)
        if value not in self.tensors:
            self.tensors[value] = self._place(value)
        return self.tensors[node] if value is node else replace(self.tensors[value], type=node.type)

    def _place(self, value: Node) -> Tensor:
        if isinstance(value.op, ops.Constant | Pack):
            home = s.InWeights(self.weights.number_of(value))
            return Tensor(value.type, Buffer(value.type.nbytes, home))
        if value not in self.parts:
            return _fresh(value.type)
        part = inner = self.parts[value]
        offset = part.offset
        while part.concat in self.parts:
            part = self.parts[part.concat]
            offset += part.offset
        return Tensor(value.type, self._tensor(part.concat).buffer, offset, inner.rows)

    def _work(self, node: Node) -> Iterator[s.Work]:
        op = node.op
        if isinstance(op, ops.Concat):
            yield from self._copies(node)
            return
        operands = tuple(map(self._tensor, node.operands))
        types = op.results if isinstance(op, ops.MultiResult) else ()
        values = [self.results.get((node, position)) for position in range(len(types))]
        if isinstance(op, ops.Append):
            result = operands[0]
            if op.may_be_paged and values[0]:
                result = Tensor(op.type, Buffer(PAGED * op.is_read_whole * op.type.nbytes))
            self.tensors |= dict.fromkeys(filter(None, values), result)
            yield s.Append(node, operands, (result,))
            return
        if self.aliases and isinstance(op, ops.Kernel):
            self._reuse_operands(node, op, operands, [x for x in values if x])
        results = tuple(
            self._tensor(value) if value else _fresh(type)
            for value, type in zip(values, types, strict=True)
        )
        match op:
            case ops.Kernel():
                yield s.RunKernel(node, operands, results)
            case ops.BindSize():
                yield s.BindSize(node, operands, results)
            case ops.Seed():
                yield s.Seed(node, operands, results)
            case ops.If() | ops.Loop():
                regions = tuple(bufferize(x, self.weights, self.aliases) for x in op.regions())
                step = s.Branch if isinstance(op, ops.If) else s.Loop
                yield step(node, operands, results, regions)
            case _:
                raise NotImplementedError(op)

    def _copies(self, concat: Node) -> Iterator[s.Copy]:
        whole = self._tensor(concat)
        for operand, part in zip(concat.operands, parts_of(concat), strict=True):
            placed = self.parts.get(before_reshapes(operand))
            if placed is None or (placed.concat, placed.offset) != (concat, part.offset):
                to = Tensor(operand.type, whole.buffer, whole.offset + part.offset, part.rows)
                yield s.Copy(concat, (self._tensor(operand),), (to,))

    def _reuse_operands(
        self, node: Node, kernel: ops.Kernel, operands: tuple[Tensor, ...], results: list[Node]
    ) -> None:
        """Gives results the buffers of operands that nothing reads later."""
        waiting = [x for x in results if x not in self.parts]
        dying = {
            x.buffer: x
            for x, value in zip(operands, node.operands, strict=True)
            if isinstance(x.buffer.home, s.InBlock)
            and self.last_readers[self._whole(value)] is node
        }
        for buffer in dying:
            readers = {i: x for i, x in enumerate(operands) if x.buffer is buffer}
            for result in waiting:
                fits = all(
                    x.fills_buffer and x.type.dtype.itemsize == result.dtype.itemsize
                    for x in readers.values()
                )
                if fits and result.type.nbytes == buffer.nbytes and may_overwrite(kernel, readers):
                    self.tensors[result] = Tensor(result.type, buffer)
                    waiting.remove(result)
                    break

    def _output(self, node: Node, position: int) -> Tensor:
        tensor = self._tensor(node)
        if not (isinstance(tensor.buffer.home, s.InBlock) and tensor.fills_buffer):
            source, tensor = tensor, _fresh(node.type)
            self.work.append(s.Copy(node, (source,), (tensor,)))
        tensor.buffer.home = s.InOutput(position)
        return tensor

    # Lives and homes

    def _steps(self) -> Iterator[Step]:
        lives: dict[Buffer, Life] = {}
        for time, work in enumerate(self.work):
            for buffer in (x.buffer for x in (*work.operands, *work.results)):
                if isinstance(buffer.home, s.InBlock | s.InOutput):
                    first = lives[buffer].first if buffer in lives else time
                    lives[buffer] = Life(buffer.nbytes, first, time)
        handed = {x.buffer for w in self.work if isinstance(w, s.Control) for x in w.results}
        reserves = self._fill_workspaces({x: life for x, life in lives.items() if x not in handed})
        before: defaultdict[int, list[Step]] = defaultdict(list)
        after: defaultdict[int, list[Step]] = defaultdict(list)
        for buffer, life in lives.items():
            if not isinstance(buffer.home, s.InWorkspace) and buffer not in handed:
                # An output follows the workspace, while the allocator is still in the cache.
                is_early = isinstance(buffer.home, s.InOutput) and self._known_at(buffer.nbytes) < 0
                before[0 if is_early else life.first].append(s.Allocate(buffer))
            if isinstance(buffer.home, s.InBlock):
                after[life.last].append(s.Release(buffer))
        checks = self._checks_by_time()
        yield from map(s.Require, checks[-1])
        yield reserves.pop(-1)
        for time, work in enumerate(self.work):
            yield from (*before[time], work, *map(s.Require, checks[time]), *after[time])
            if time in reserves:
                yield reserves[time]

    def _fill_workspaces(self, lives: dict[Buffer, Life]) -> dict[int, s.Reserve]:
        """By the time after which each is reserved. They take buffers that stay inside.

        The first takes those whose sizes have a bound at the start. A second takes the most that
        become known together. No more follow, as each lasts until the schedule ends.
        """
        stages: defaultdict[int, dict[Buffer, Life]] = defaultdict(dict)
        for buffer, life in lives.items():
            if isinstance(buffer.home, s.InBlock):
                room = self._at_most(buffer.nbytes)
                stages[self._known_at(room)][buffer] = life._replace(nbytes=room)
        reserves = {-1: self._fill_workspace(stages.pop(-1, {}), 0)}
        busiest = max(stages, key=lambda time: len(stages[time]), default=-1)
        if len(stages[busiest]) >= MANY_BUFFERS:
            reserves[busiest] = self._fill_workspace(stages[busiest], len(reserves[-1].slots))
        return reserves

    def _fill_workspace(self, lives: dict[Buffer, Life], first_slot: int) -> s.Reserve:
        slots: defaultdict[int, dict[Size, None]] = defaultdict(dict)
        # Copies of pages are large but mostly absent, and would scatter the rest over more slots.
        rare = {x.results[0].buffer for x in self.work if isinstance(x, s.Append)}
        for group in [x for x in lives if x not in rare], [x for x in lives if x in rare]:
            first = len(slots)
            for buffer, slot in zip(group, assign_slots([lives[x] for x in group]), strict=True):
                room = lives[buffer].nbytes
                bound = None if room == buffer.nbytes else room
                buffer.home = s.InWorkspace(first_slot + first + slot, bound)
                slots[first + slot][room] = None
        return s.Reserve(tuple(tuple(slots[slot]) for slot in range(len(slots))))

    def _at_most(self, nbytes: Size) -> Size:
        """So the real tokens of a batch take the room that all of its tokens would."""
        for symbol in symbols_in([nbytes]) & self.graph.binders.keys():
            op, linear = self.graph.binders[symbol].op, split_linear(nbytes, symbol)
            most = op.most if isinstance(op, ops.BindSize) else None
            if most is not None and linear and known_le(0, linear[1]):
                nbytes = linear[0] + linear[1] * most
        return nbytes

    @cached_property
    def _binding_times(self) -> dict[Symbol, int]:
        return {x: time for time, work in enumerate(self.work) for x in work.node.op.binds}

    def _known_at(self, *sizes: Size) -> int:
        """The time of the work that binds the last of their symbols. The start is -1."""
        times = self._binding_times
        return max((times.get(x, -1) for x in symbols_in(sizes)), default=-1) if times else -1

    def _checks_by_time(self) -> defaultdict[int, list[Check]]:
        checks: defaultdict[int, list[Check]] = defaultdict(list)
        for check in self.graph.checks:
            checks[self._known_at(check.left, check.right, *check.shown)].append(check)
        return checks


def _fresh(type: TensorType) -> Tensor:
    return Tensor(type, Buffer(type.nbytes))
