"""Prints a program as linalg on tensors, for MLIR 22.

`expansion` first rewrites what linalg has no op for. Each remaining node then prints as a few
lines, with a named op where there is one.
"""

from tilewright.errors import UnsupportedError
from tilewright.frontends.mlir.syntax import TYPE_NAMES
from tilewright.frontends.mlir.writer.expansion import expanded
from tilewright.frontends.mlir.writer.nodes import WRITERS
from tilewright.frontends.mlir.writer.text import Function, Value, tensor_type
from tilewright.ir.dtypes import UNSIGNED
from tilewright.ir.graph import Check, Graph, TensorType
from tilewright.ir.program import Program
from tilewright.ir.sizes import Symbol


def format_mlir(program: Program) -> str:
    """A module whose `@main` takes the inputs and returns the outputs, in order."""
    graph = expanded(program.graph)
    _refuse_unwritable(graph)
    f = Function()
    parameters = [
        Value(f"%arg{position}", _interface_type(type))
        for position, type in enumerate(program.inputs.values())
    ]
    for parameter, (name, type) in zip(parameters, program.inputs.items(), strict=True):
        _bind_sizes(f, parameter, name, type)
    waiting = _assert_ready(f, list(graph.checks))
    for node, parameter, type in zip(
        graph.inputs, parameters, program.inputs.values(), strict=True
    ):
        signless = f.converted("tensor.bitcast", parameter, tensor_type(type))
        f.values[node] = f.converted("tensor.cast", signless, tensor_type(node.type))
    for node in graph.nodes()[len(graph.inputs) :]:
        WRITERS[node.op.__class__](f, node)
        if node.op.binds:
            waiting = _assert_ready(f, waiting)
    results = [f.converted("tensor.bitcast", f[x], _interface_type(x.type)) for x in graph.outputs]
    f.terminate("return", *results)
    header = ", ".join(f"{x.name}: {x.type}" for x in parameters)
    opening = f"  func.func @main({header}) -> ({', '.join(x.type for x in results)}) {{"
    aliases = [f"{alias} = affine_map<{text}>" for text, alias in f.maps.items()]
    return "\n".join([*aliases, "module {", opening, *f.lines, "  }", "}", ""])


def _refuse_unwritable(graph: Graph) -> None:
    unwritable = {
        node.op.name: f"{node.op.name} (node '{node.sources[0]}')" if node.sources else node.op.name
        for node in graph.nodes()[len(graph.inputs) :]
        if type(node.op) not in WRITERS and node.op.name != "result"
    }
    if unwritable:
        raise UnsupportedError(f"linalg on tensors cannot express {', '.join(unwritable.values())}")


def _interface_type(type: TensorType) -> str:
    """Arithmetic takes only signless integers, but callers need to know the sign."""
    return tensor_type(type, TYPE_NAMES[type.dtype] if type.dtype in UNSIGNED else None)


def _bind_sizes(f: Function, parameter: Value, name: str, type: TensorType) -> None:
    for axis, size in enumerate(type.shape):
        if isinstance(size, Symbol):
            dim = f.emit(f"tensor.dim {parameter}, {f.size(axis)} : {parameter.type}", "index")
            if f.symbols.setdefault(size, dim) != dim:
                problem = f"axis {axis} of input '{name}' must be {size}"
                f.require(f.compare("eq", dim, f.symbols[size]), problem)


def _assert_ready(f: Function, checks: list[Check]) -> list[Check]:
    """Prints the checks whose sizes are known by now, and returns the rest."""
    ready = [check for check in checks if check.symbols <= f.symbols.keys()]
    for check in ready:
        holds = f.compare("eq" if check.equal else "sle", f.size(check.left), f.size(check.right))
        f.require(holds, check.message(*check.shown))
    return [check for check in checks if check not in ready]
