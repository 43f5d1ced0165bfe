"""Emits the steps of a schedule into the entry function, one after another."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from functools import reduce

from tilewright.bufferize import schedule as s
from tilewright.bufferize.schedule import Buffer, Schedule, Step, Tensor
from tilewright.codegen.context import RunContext
from tilewright.codegen.control import emit_branch, emit_loop
from tilewright.codegen.launcher import Address, Launcher
from tilewright.ir import ops
from tilewright.ir.caches import PAGED
from tilewright.ir.dtypes import I64
from tilewright.ir.graph import TensorType
from tilewright.ir.origins import Origins
from tilewright.ir.sizes import Size, product, symbols_in
from tilewright.kernels.blocks import THREADS
from tilewright.records import record
from tilewright.runtime.abi import ALIGNMENT, Appending
from tilewright.vector.builder import Values
from tilewright.vector.ir import INDEX, POINTER, Value


@record
class StepEmitter:
    """What all the schedules of a model share."""

    context: RunContext
    launcher: Launcher
    weights: Value
    """The table of the constants' addresses."""
    origins: Origins

    def run(self, schedule: Schedule, inputs: Values) -> list[Value]:
        """Gives a block of its own for each output."""
        walk = _Walk(self, schedule, inputs)
        for step in schedule.steps:
            walk.emit(step)
        for workspace in walk.workspaces:
            self.context.release(workspace)
        return [walk.address(x) for x in schedule.outputs]


class _Walk:
    def __init__(self, emitter: StepEmitter, schedule: Schedule, inputs: Values) -> None:
        self.emitter, self.schedule, self.inputs = emitter, schedule, inputs
        self.context, self.b = emitter.context, emitter.context.b
        self.workspaces: list[Value] = []
        self.slots: list[Value] = []
        self.scratch: dict[Size, Value] = {0: self.context.null}
        """Where the kernels that need so many bytes have their scratch memory."""
        self.unbound = set(schedule.binds)
        self.blocks: dict[Buffer, Value] = {}
        self.appended: dict[Buffer, Value] = {}
        """Where the results of appends lie that may or may not be in their own buffers."""
        self.appendings: dict[tuple[Size, ...], Value] = {}

    def address(self, tensor: Tensor) -> Value:
        start = self._start(tensor)
        if isinstance(start, int):
            start = self.b.load(POINTER, self.b.offset(self.emitter.weights, start, I64))
        return self.b.at(start, tensor.offset)

    def _start(self, tensor: Tensor) -> Value | int:
        if tensor.buffer in self.appended:
            return self.appended[tensor.buffer]
        match tensor.buffer.home:
            case s.InInput(position):
                return self.inputs[position]
            case s.InWeights(number):
                return number
            case s.InWorkspace(slot):
                return self.slots[slot]
        return self.blocks[tensor.buffer]

    def emit(self, step: Step) -> None:
        b, context = self.b, self.context
        if isinstance(step, s.Work):
            self.unbound.difference_update(step.node.op.binds)
        if isinstance(step, s.RunKernel):
            self._launch(step)
            return
        operands = [self.address(x) for x in step.operands] if isinstance(step, s.Work) else []
        if isinstance(step, s.BindSize | s.Seed | s.Control):
            context.wait()
        match step:
            case s.Require(check):
                left, right = map(context.checked_size, (check.left, check.right))
                failed = b.compare("ne", left, right) if check.equal else left > right
                problem = self.emitter.origins.problem(check)
                context.refuse_if(failed, problem, [b.size(x) for x in check.shown], check.guard)
            case s.Reserve(slots):
                self._reserve(slots, self._scratch_sizes())
            case s.Allocate(buffer):
                self.blocks[buffer] = context.allocate(context.checked_bytes(buffer.nbytes))
            case s.Release(buffer):
                context.release(self.blocks.pop(buffer))
            case s.BindSize(node):
                b.sizes.update(dict.fromkeys(node.op.binds, b.load(INDEX, operands[0])))
            case s.Seed(node, results=(result,)):
                assert isinstance(node.op, ops.Seed)
                context.store_seed(self.address(result), node.op.counts_runs)
            case s.Append():
                self._append(step, *operands)
            case s.Copy(results=(result,)):
                self._copy(operands[0], result)
            case s.Control(results=results):
                emit = emit_branch if isinstance(step, s.Branch) else emit_loop
                blocks = emit(context, self.emitter.run, step, operands)
                self.blocks.update(zip((x.buffer for x in results), blocks, strict=True))

    def _scratch(self, step: s.RunKernel) -> Size:
        launch = self.emitter.launcher.launches[step]
        return launch.scratch * THREADS + launch.shared

    def _scratch_sizes(self) -> list[Size]:
        """Those that are known by now, and have no room yet."""
        sizes = (self._scratch(x) for x in self.schedule.steps if isinstance(x, s.RunKernel))
        waiting = (size for size in dict.fromkeys(sizes) if size not in self.scratch)
        return [size for size in waiting if self.unbound.isdisjoint(symbols_in([size]))]

    def _reserve(self, buffers: Sequence[Sequence[Size]], scratch: Sequence[Size]) -> None:
        if not any(slots := [*buffers, scratch]):
            return
        b = self.b
        distinct = dict.fromkeys(size for sizes in slots for size in sizes)
        checked = {size: self.context.checked_bytes(size) for size in distinct}
        offsets = [b.constant(0)]
        for sizes in filter(None, slots):
            largest = reduce(b.max, [checked[size] for size in sizes])
            offsets.append(offsets[-1] + (largest + (ALIGNMENT - 1) & -ALIGNMENT))
        self.workspaces.append(workspace := self.context.allocate(offsets[-1]))
        *homes, rest = (b.offset(workspace, offset) for offset in offsets[: len(slots)])
        self.slots += homes
        self.scratch |= dict.fromkeys(scratch, rest)

    def _launch(self, step: s.RunKernel) -> None:
        addresses = [
            Address(self._start(x), x.offset)
            if isinstance(x.offset, int)
            else Address(self.address(x))
            for x in (*step.operands, *step.results)
        ]
        context, launcher, nbytes = self.context, self.emitter.launcher, self._scratch(step)
        if nbytes in self.scratch:
            launcher.launch(step, self.scratch[nbytes], addresses)
        else:
            scratch = context.allocate(context.checked_bytes(nbytes))
            launcher.launch(step, scratch, addresses)
            context.release(scratch)

    def _append(
        self, step: s.Append, buffer: Value, new: Value, starts: Value | None = None
    ) -> None:
        b, context, op, (result,) = self.b, self.context, step.node.op, step.results
        assert isinstance(op, ops.Append)
        whole = context.null
        if result is not step.operands[0]:
            is_copied, own = b.size(PAGED * op.is_read_whole) > 0, self.address(result)
            whole = b.select(is_copied, own, whole)
            self.appended[result.buffer] = b.select(is_copied, own, buffer)
        if starts:
            where = "".join(f"node '{name}': " for name in step.node.sources[:1])
            context.explain(f"{where}the length of an item is beyond what the state holds")
        sizes = self._appending(op, step.operands[1].type, bool(starts))
        context.serve("append", sizes, buffer, new, starts or context.null, whole)
        b.sizes[op.misfits] = b.constant(0)  # Or it has failed.

    def _appending(self, op: ops.Append, new: TensorType, by_item: bool) -> Value:
        """One serves all the layers that are alike."""
        b, shape, axis = self.b, new.shape, op.axis
        items, lanes = (shape[0], shape[1:axis]) if by_item else (1, shape[:axis])
        width = product(shape[axis + 1 :]) * new.dtype.itemsize
        buffer = items, product(lanes), op.type.shape[axis], width
        sizes = *buffer, shape[axis], op.held, op.length, PAGED if op.may_be_paged else 0
        if sizes not in self.appendings:
            self.appendings[sizes] = address = b.reserve(ctypes.sizeof(Appending))
            for i, size in enumerate(sizes):
                b.store(b.size(size), b.offset(address, i, I64))
        return self.appendings[sizes]

    def _copy(self, source: Value, to: Tensor) -> None:
        itemsize, shape = to.type.dtype.itemsize, to.type.shape
        axis, pitch = (to.rows.axis, to.rows.pitch) if to.rows else (0, 0)
        sizes = product(shape[:axis]), product(shape[axis:]) * itemsize, pitch * itemsize
        self.context.serve("copy", self.address(to), source, *map(self.b.size, sizes))
