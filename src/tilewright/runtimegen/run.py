"""One run of a model: the context that its entry sees, and the tidying up after it."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from tilewright.runtime import abi
from tilewright.runtime.native.records import LoadedModel
from tilewright.runtimegen import heap, moves, pool
from tilewright.runtimegen.context import Run, poll
from tilewright.runtimegen.heap import Block, block_of, data_of
from tilewright.runtimegen.language import (
    Code,
    Flag,
    Int,
    Int32,
    Pointer,
    Ref,
    field_address,
    routine,
)
from tilewright.runtimegen.platforms import cpu
from tilewright.vector.ir import STATUS, Value


@routine
def run_model(
    b: Code,
    run: Ref[Run],
    model: Ref[LoadedModel],
    inputs: Ref[abi.Tensor],
    outputs: Ref[abi.Tensor],
) -> Int32:
    """Calls the entry. On success each output's data is the caller's, to give to `heap.recycle`.

    Every other block is taken back.
    """
    open_run(b, run, model)
    with running(b, run):
        status = call_entry(b, run, inputs, outputs)
    close_run(b, run, outputs, b.equal(status, abi.Status.OK))
    heap.age_heap(b, model.heap)
    return status


@routine
def open_run(b: Code, run: Ref[Run], model: Ref[LoadedModel]) -> None:
    run.version, run.threads, run.model = abi.VERSION, model.threads, model
    run.parallel_for, run.poll = model.parallel_for, poll
    run.allocate, run.release = allocate, release
    run.copy, run.append, run.wait = moves.copy, moves.append, never_wait


@contextmanager
def running(b: Code, run: Ref[Run]) -> Iterator[None]:
    """The run has its float mode, and may have a place in the pool. Nothing within may return."""
    modes = b.constant(cpu(b).default_float_mode), b.constant(cpu(b).flushing_float_mode)
    callers_mode = cpu(b).swap_float_mode(b.select(b.equal(run.flushes_subnormals, 0), *modes))
    yield
    cpu(b).swap_float_mode(callers_mode)
    pool.leave(b, run)


def call_entry(b: Code, run: Ref[Any], inputs: Ref[abi.Tensor], outputs: Ref[abi.Tensor]) -> Value:
    return b.call_address(run.model.entry, STATUS, run, run.model.weights, inputs, outputs)


@routine
def close_run(b: Code, run: Ref[Run], outputs: Ref[abi.Tensor], keeps_outputs: Flag) -> None:
    with b.when(keeps_outputs), b.loop(0, run.model.output_count) as i:
        untrack(b, block_of(b, outputs[i].data))
    with b.repeat_while(lambda: ~b.is_null(run.blocks)):
        release(b, run, data_of(b, Ref(b, Block, run.blocks)))


@routine
def never_wait(b: Code, run: Ref[Run]) -> Int32:
    return b.constant(abi.Status.OK, STATUS)


@routine
def allocate(b: Code, run: Ref[Run], nbytes: Int) -> Pointer:
    block = heap.new_block(b, run.model.heap, nbytes)
    b.return_if(b.is_null(block), None)
    link_block(b, field_address(block, "next"), run.blocks)
    link_block(b, field_address(run, "blocks"), block)
    return data_of(b, block)


@routine
def release(b: Code, run: Ref[Run], data: Pointer) -> None:
    b.return_if(b.is_null(data))
    untrack(b, block_of(b, data))
    heap.recycle(b, data)


@routine
def untrack(b: Code, block: Ref[Block]) -> None:
    """Removes a block from its run's list."""
    link_block(b, block.link, block.next)


@routine
def link_block(b: Code, link: Ref[ctypes.c_void_p], block: Ref[Block]) -> None:
    """Points `link` at a block, which may be null, and the block back at `link`."""
    link.value = block
    with b.when(~b.is_null(block)):
        block.link = link
