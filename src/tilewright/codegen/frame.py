"""Runs a graph of kernels: its checks, its memory and its launches, in order.

A buffer lives in the frame's workspace if its size is known when the frame starts. One whose size
is bound during the run, and one that outlives the frame, is a block of its own. A region
of a branch or a loop is a frame too, which starts and ends each time that it runs.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

from tilewright.codegen.context import RunContext
from tilewright.codegen.control import emit_if, emit_loop
from tilewright.codegen.launcher import Launcher
from tilewright.codegen.weights import Weights
from tilewright.ir import ops
from tilewright.ir.graph import Graph, Node
from tilewright.ir.layouts import Pack
from tilewright.ir.sizes import Size, symbols_in
from tilewright.kernels.task import THREADS, Launch
from tilewright.passes.memory import Buffer, plan_slots
from tilewright.runtime.abi import ALIGNMENT
from tilewright.vector.ir import INDEX, Value


@dataclass(frozen=True)
class Services:
    """What all the frames of a model share."""

    context: RunContext
    launcher: Launcher
    weights: Weights
    weights_address: Value


def _owner(node: Node) -> Node:
    """The node whose buffer holds this one."""
    return _owner(node.operands[0]) if isinstance(node.op, ops.Reshape) else node


def _results_by_position(node: Node) -> dict[int, Node]:
    return {x.op.position: x for x in node.users if isinstance(x.op, ops.Result)}


def _results(node: Node) -> list[Node]:
    by_position = _results_by_position(node)
    return [by_position[position] for position in sorted(by_position)]


class Frame:
    def __init__(self, services: Services, graph: Graph) -> None:
        self.services, self.graph = services, graph
        self.context, self.b = services.context, services.context.b
        self.steps = [x for x in graph.nodes() if isinstance(x.op, ops.MultiResult | ops.BindSize)]
        self.addresses: dict[Node, Value] = {}
        self._waiting = list(graph.checks)
        self._unbound = set(graph.binders)
        self._planned: dict[Node, Value] = {}
        """Places in the workspace: for a result, or for a kernel's scratch."""
        self._launches: dict[Node, Launch] = {}
        self._last_use = {_owner(x): step for step, n in enumerate(self.steps) for x in n.operands}
        self._outputs = [_owner(x) for x in graph.outputs]

    def run(self, inputs: Sequence[Value]) -> list[Value]:
        """Gives a block of its own for each output."""
        self.addresses.update(zip(self.graph.inputs, inputs, strict=True))
        self._check()
        workspace = self._plan()
        for step, node in enumerate(self.steps):
            self._run_step(node)
            for value in dict.fromkeys([*map(_owner, node.operands), *_results(node)]):
                is_block = isinstance(value.op, ops.Result) and value not in self._planned
                is_dead = self._last_use.get(value, step) == step and value not in self._outputs
                if is_block and is_dead:
                    self.context.release(self.addresses[value])
        outputs = [self._hand_over(position) for position in range(len(self._outputs))]
        if workspace:
            self.context.release(workspace)
        return outputs

    def address(self, node: Node) -> Value:
        node = _owner(node)
        if isinstance(node.op, ops.Constant | Pack):
            return self.b.offset(
                self.services.weights_address, self.services.weights.offset_of(node)
            )
        return self.addresses[node]

    def _check(self) -> None:
        """Tests the checks whose sizes have become known."""
        b = self.b
        for check in [x for x in self._waiting if x.symbols.isdisjoint(self._unbound)]:
            self._waiting.remove(check)
            left, right = map(self.context.checked_size, (check.left, check.right))
            failed = b.compare("ne", left, right) if check.equal else left > right
            self.context.refuse_if(failed, check.problem, [b.size(size) for size in check.shown])

    def _plan(self) -> Value | None:
        buffers: dict[Buffer, Node] = {}
        for step, node in enumerate(self.steps):
            if isinstance(node.op, ops.Kernel):
                launch = self._launches[node] = self.services.launcher.compile(node.op)
                wanted = {x: x.type.nbytes for x in _results(node) if x not in self._outputs}
                for value, nbytes in {**wanted, node: launch.scratch * THREADS}.items():
                    if nbytes != 0 and symbols_in([nbytes]).isdisjoint(self._unbound):
                        last = step if value is node else self._last_use[value]
                        buffers[Buffer(nbytes, step, last)] = value
        if not buffers:
            return None
        b = self.b
        sizes = {x: self.context.checked_bytes(x) for x in dict.fromkeys(x.nbytes for x in buffers)}
        offsets, end = {}, b.constant(0)
        for slot in plan_slots(list(buffers)):
            offsets.update({buffers[buffer]: end for buffer in slot})
            largest = reduce(b.max, dict.fromkeys(sizes[buffer.nbytes] for buffer in slot))
            end = end + (largest + (ALIGNMENT - 1) & -ALIGNMENT)
        workspace = self.context.allocate(end)
        self._planned = {value: b.offset(workspace, offset) for value, offset in offsets.items()}
        return workspace

    def _allocate(self, nbytes: Size) -> Value:
        return self.context.allocate(self.context.checked_bytes(nbytes))

    def _run_step(self, node: Node) -> None:
        operands = [self.address(x) for x in node.operands]
        match node.op:
            case ops.BindSize(symbol):
                self.b.sizes[symbol] = self.b.load(INDEX, operands[0])
            case ops.Kernel():
                self._launch(node, operands)
            case ops.Seed():
                (type,) = node.op.results
                block = self._allocate(type.nbytes)
                self.context.fill_with_entropy(block, type.dtype.itemsize)
                self._receive(node, [block])
            case ops.If():
                self._receive(node, emit_if(self.context, self._run_region, node, operands))
            case ops.Loop():
                self._receive(node, emit_loop(self.context, self._run_region, node, operands))
        if node.op.binds:
            self._unbound.difference_update(node.op.binds)
            self._check()

    def _run_region(self, region: Graph, inputs: Sequence[Value]) -> list[Value]:
        return Frame(self.services, region).run(inputs)

    def _receive(self, node: Node, blocks: Sequence[Value]) -> None:
        """Takes over a block for each result, and releases those that nothing reads."""
        wanted = _results_by_position(node)
        for position, block in enumerate(blocks):
            if position in wanted:
                self.addresses[wanted[position]] = block
            else:
                self.context.release(block)

    def _launch(self, node: Node, operands: list[Value]) -> None:
        launch, results = self._launches[node], _results(node)
        for result in results:
            self.addresses[result] = self._planned.get(result) or self._allocate(result.type.nbytes)
        own_scratch = launch.scratch != 0 and node not in self._planned
        scratch = self._planned.get(node, self.context.null)
        if own_scratch:
            scratch = self._allocate(launch.scratch * THREADS)
        buffers = [*operands, *(self.addresses[result] for result in results)]
        self.services.launcher.launch(node, launch, scratch, buffers)
        if own_scratch:
            self.context.release(scratch)

    def _hand_over(self, position: int) -> Value:
        node = self._outputs[position]
        if isinstance(node.op, ops.Result) and self._outputs.index(node) == position:
            return self.addresses[node]
        return self.context.duplicate(self.address(node), node.type.nbytes)
