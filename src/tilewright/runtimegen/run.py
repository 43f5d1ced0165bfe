"""One run of a model: the context that its entry sees, and the tidying up after it."""

import ctypes

from tilewright.runtime import abi
from tilewright.runtime.native.records import LoadedModel
from tilewright.runtimegen import heap, pool
from tilewright.runtimegen.context import Run, poll
from tilewright.runtimegen.heap import Block, block_of, data_of
from tilewright.runtimegen.language import Code, Int, Int32, Pointer, Ref, field_address, routine
from tilewright.runtimegen.platforms import cpu
from tilewright.vector.ir import STATUS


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
    run.version, run.threads, run.model = abi.VERSION, model.threads, model
    run.parallel_for, run.poll = model.parallel_for, poll
    run.allocate, run.release = allocate, release

    modes = b.constant(cpu(b).default_float_mode), b.constant(cpu(b).flushing_float_mode)
    callers_mode = cpu(b).swap_float_mode(b.select(b.equal(run.flushes_subnormals, 0), *modes))
    status = b.call_address(model.entry, STATUS, run, model.weights, inputs, outputs)
    cpu(b).swap_float_mode(callers_mode)
    pool.leave(b, run)

    with b.when(b.equal(status, abi.Status.OK)), b.loop(0, model.output_count) as i:
        untrack(b, block_of(b, outputs[i].data))
    with b.repeat_while(lambda: ~b.is_null(run.blocks)):
        release(b, run, data_of(b, Ref(b, Block, run.blocks)))
    heap.age_heap(b, model.heap)
    return status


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
