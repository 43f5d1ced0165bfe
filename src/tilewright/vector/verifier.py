"""Checks legalized functions, because an error in LLVM's back end ends the process."""

from functools import lru_cache

from tilewright.ir.dtypes import BOOL, F16, F32, F64, HALF_FLOATS
from tilewright.vector import ir
from tilewright.vector.ir import Block, Function, Type, Value


class MalformedFunctionError(AssertionError):
    pass


def verify(function: Function) -> None:
    body = function.body
    if function.streaming and any(x.type.shape for x in (*body.arguments, *body.results)):
        raise MalformedFunctionError(f"{function.name} passes a vector across a change of mode")
    _verify_block(function, body, set())


def _verify_block(function: Function, block: Block, visible: set[Value]) -> None:
    own = list(block.arguments)
    visible.update(own)
    for instruction in block.instructions:
        operands = tuple([x.type for x in instruction.operands])
        results = tuple([x.type for x in instruction.results])
        kind: type = type(instruction.op)
        problem = _problem(kind, operands, results, function.streaming)
        for x in instruction.operands:
            if x not in visible and x.constant is None:
                problem = problem or "is out of scope"
        for inner in instruction.blocks:
            if tuple(x.type for x in inner.results) != results:
                problem = problem or "has a block that yields other types"
        if problem:
            raise MalformedFunctionError(
                f"in {function.name}, {instruction.op} on {list(operands)} {problem}"
            )
        for inner in instruction.blocks:
            _verify_block(function, inner, visible)
        own += instruction.results
        visible.update(instruction.results)
    if any(x not in visible and x.constant is None for x in block.results):
        raise MalformedFunctionError(f"in {function.name}, a block's result is out of scope")
    visible.difference_update(own)


@lru_cache(maxsize=1 << 12)
def _problem(
    kind: type[ir.Op], operands: tuple[Type, ...], results: tuple[Type, ...], streaming: bool
) -> str | None:
    if any(type.is_tile for type in operands + results):
        return "holds a tile that was not legalized"
    if kind in (ir.Arith, ir.Compare, ir.MathCall):
        if len(set(operands)) != 1:
            return "mixes types"
        if operands[0].dtype in HALF_FLOATS:
            return "computes in a storage type"
    if kind is ir.Convert:
        pair = (operands[0].dtype, results[0].dtype)
        # LLVM would call a helper that the loader does not have.
        is_half = pair[0] in HALF_FLOATS or pair[1] in HALF_FLOATS
        if is_half and pair[1] != F32 and pair != (F32, F16):
            return "is no conversion that every target has"
        if pair[1] == BOOL and pair[0] in (F32, F64):
            return "should be a comparison"
    return _mode_problem(kind, [type for type in operands + results if type.shape], streaming)


def _mode_problem(kind: type[ir.Op], vectors: list[Type], streaming: bool) -> str | None:
    """Streaming mode has only scalable vectors, and a CPU need not have those outside it."""
    if not streaming:
        needs_mode = kind is ir.VectorScale or any(x.scalable for x in vectors)
        return "is illegal outside streaming mode" if needs_mode else None
    if any(type.dtype == ir.ADDRESS for type in vectors):
        return "gathers or scatters while streaming"
    if kind in (ir.Step, ir.Shuffle) or not all(type.scalable for type in vectors):
        return "needs vectors of a fixed length while streaming"
    if kind in (ir.Call, ir.MathCall):
        return "calls a function while streaming"
    return None
