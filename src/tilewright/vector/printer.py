"""The text form of the vector IR."""

import dataclasses
import re
from collections.abc import Iterable, Iterator

from tilewright.vector import ir
from tilewright.vector.ir import Block, Function, Module, Value


def format_module(module: Module) -> str:
    return "\n\n".join(map(format_function, module.values()))


def format_function(function: Function) -> str:
    names: dict[Value, str] = {}

    def uses(values: Iterable[Value]) -> list[str]:
        return [names[x] if x.constant is None else f"{x.constant}:{x.type}" for x in values]

    def definitions(values: Iterable[Value]) -> str:
        return ", ".join(f"{names.setdefault(x, f'%{len(names)}')}: {x.type}" for x in values)

    def lines(block: Block, indent: str) -> Iterator[str]:
        for instruction in block.instructions:
            name, attributes = _describe(instruction.op)
            call = f"{name}({', '.join([*uses(instruction.operands), *attributes])})"
            results = definitions(instruction.results)
            yield f"{indent}{results} = {call}" if results else indent + call
            for position, inner in enumerate(instruction.blocks):
                if inner.instructions or inner.results or not position:
                    yield f"{indent}  block({definitions(inner.arguments)}):"
                    yield from lines(inner, indent + "    ")
        if block.results:
            yield f"{indent}yield {', '.join(uses(block.results))}"

    flags = "".join(f" {x}" for x in ("exported", "cold", "streaming") if getattr(function, x))
    header = f"function {function.name}({definitions(function.body.arguments)}){flags}:"
    return "\n".join([header, *lines(function.body, "  ")])


def op_name(kind: type[ir.Op]) -> str:
    return re.sub("(?<=.)(?=[A-Z])", "_", kind.__name__).lower()


def _describe(op: ir.Op) -> tuple[str, list[str]]:
    if isinstance(op, ir.Arith | ir.Compare):
        return op.name, []
    changed = (x.name for x in dataclasses.fields(op) if getattr(op, x.name) != x.default)
    return op_name(type(op)), [f"{name}={getattr(op, name)!a}" for name in changed]
