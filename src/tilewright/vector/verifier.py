"""Checks legalized functions, because an error in LLVM's back end ends the process."""

from tilewright.ir.dtypes import BF16, BOOL, F16, F32, F64
from tilewright.vector import ir
from tilewright.vector.ir import Block, Function, Instruction, Value


class MalformedFunctionError(AssertionError):
    pass


def verify(function: Function) -> None:
    _verify_block(function, function.body, set())


def _verify_block(function: Function, block: Block, visible: set[Value]) -> None:
    def defined(values: tuple[Value, ...]) -> bool:
        return all(x.constant is not None or x in visible for x in values)

    own = list(block.arguments)
    visible.update(own)
    for instruction in block.instructions:
        problem = _problem(instruction) if defined(instruction.operands) else "is out of scope"
        if problem:
            types = [x.type for x in instruction.operands]
            raise MalformedFunctionError(
                f"in {function.name}, {instruction.op} on {types} {problem}"
            )
        for inner in instruction.blocks:
            _verify_block(function, inner, visible)
        own += instruction.results
        visible.update(instruction.results)
    if not defined(block.results):
        raise MalformedFunctionError(f"in {function.name}, a block's result is out of scope")
    visible.difference_update(own)


def _problem(instruction: Instruction) -> str | None:
    operands = [x.type for x in instruction.operands]
    results = [x.type for x in instruction.results]
    if any(len(type.shape) > 1 for type in operands + results):
        return "holds a tile that was not legalized"
    match instruction.op:
        case ir.Arith() | ir.Compare() | ir.MathCall():
            if len(set(operands)) != 1:
                return "mixes types"
            if operands[0].dtype in (F16, BF16):
                return "computes in a storage type"
        case ir.Convert():
            pair = (operands[0].dtype, results[0].dtype)
            # LLVM would call a helper that the loader does not have.
            if {F16, BF16} & set(pair) and pair not in [(F16, F32), (F32, F16), (BF16, F32)]:
                return "is no conversion that every target has"
            if pair[1] == BOOL and pair[0] in (F32, F64):
                return "should be a comparison"
        case ir.For() | ir.If():
            if any([x.type for x in block.results] != results for block in instruction.blocks):
                return "has a block that yields other types"
    return None
