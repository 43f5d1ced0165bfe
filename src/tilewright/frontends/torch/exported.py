"""Reads a `torch.export.ExportedProgram`, or a `.pt2` file, as a model of its own.

Its weights are copied into constants. Inputs and outputs have their logical shapes, however the
examples lay in memory.
"""

import os
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch.export.graph_signature import InputKind, OutputKind

from tilewright.errors import Error, UnsupportedError
from tilewright.frontends.common.errors import located
from tilewright.frontends.signature import input_types
from tilewright.frontends.torch import GraphReader, archive
from tilewright.frontends.torch.assumptions import guards_of, require_guard, require_range
from tilewright.frontends.torch.coverage import require_lowerings
from tilewright.frontends.torch.expansions import decompositions
from tilewright.frontends.torch.storage import root_of, strided_nodes
from tilewright.frontends.torch.tensors import as_array, element_type, require_dense
from tilewright.ir.dtypes import I64
from tilewright.ir.graph import Node, TensorType, expect
from tilewright.ir.program import Program
from tilewright.ir.sizes import Size
from tilewright.options import Shapes


def read(source: Any, shapes: Shapes | None = None, function: str | None = None) -> Program:
    expect(function is None, f"an export is one function, so '{function}' cannot be chosen")
    if isinstance(source, str | os.PathLike):
        with located(str(source)):
            return read(archive.load(Path(source)), shapes)
    program = _functional(source)
    require_lowerings(program.graph)
    _require_plain_storage(program.graph)
    reader = GraphReader(program.graph_module)
    _bind_weights(reader, program)
    types, sizes = _bind_inputs(reader, program, shapes or {})
    for node in program.graph.nodes:
        if node.op in ("call_function", "get_attr"):
            reader.build(node)
    reader.b.sources = ()
    for guard in guards_of(source, program, sizes):  # Lowerings may have added some.
        require_guard(reader.b, guard, sizes)
    names = _names(source.call_spec.out_spec)
    results = zip(names, program.graph.output_node().args[0], strict=True)
    outputs: dict[str, Node] = {}
    for name, result in results:
        expect(name not in outputs, f"two outputs are named '{name}'")
        if result is not None and (value := _output(reader, name, result)) is not None:
            outputs[name] = value
    expect(bool(outputs), "the program returns nothing")
    return Program(reader.b.finish(*outputs.values()), types, list(outputs))


def _functional(source: Any) -> Any:
    """Only once it is decomposed does a program's signature list what it updates."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)  # Of PyTorch's calls to itself.
            program = source.run_decompositions(decompositions())
    except Exception as error:
        raise UnsupportedError(f"PyTorch cannot decompose the program: {error}") from error
    specs = program.graph_signature.output_specs
    if updated := [x.target or x.arg.name for x in specs if x.kind != OutputKind.USER_OUTPUT]:
        raise UnsupportedError(
            f"the program updates {updated} in place, and a compiled model changes neither its "
            "inputs nor its weights. Export the module in eval() mode, or return the new values "
            "and feed them back with `state`"
        )
    return program


def _require_plain_storage(graph: Any) -> None:
    for root in (root_of(node.args[0]) for node in strided_nodes(graph)):
        if root.op == "placeholder" and root.meta["val"].storage_offset() != 0:
            raise UnsupportedError(f"as_strided cannot take '{root.name}', which is a slice")


def _placeholders(program: Any) -> Iterator[tuple[Any, Any]]:
    nodes = program.graph.find_nodes(op="placeholder")
    return zip(nodes, program.graph_signature.input_specs, strict=True)


def _user_inputs(program: Any) -> list[str]:
    return [x.name for x, spec in _placeholders(program) if spec.kind == InputKind.USER_INPUT]


def _bind_weights(reader: GraphReader, program: Any) -> None:
    weights: Any = {**program.state_dict, **program.constants}
    for node, spec in _placeholders(program):
        if spec.kind != InputKind.USER_INPUT and node.users:
            tensor, reader.b.sources = weights.get(spec.target), (node.name,)
            with located(f"'{spec.target or node.name}'"):
                if type(tensor) not in (torch.Tensor, torch.nn.Parameter):
                    raise UnsupportedError(f"it is a {type(tensor).__name__}, not a plain tensor")
                require_dense(tensor)
                reader.values[node] = reader.b.constant(as_array(tensor.detach()).copy())


def _bind_inputs(
    reader: GraphReader, program: Any, shapes: Shapes
) -> tuple[dict[str, TensorType], dict[str, Size]]:
    """Gives their types, and their sizes by the names that `require_guard` takes.

    An argument that is neither a tensor nor a dynamic integer is part of the graph, and no input.
    """
    b, nodes, declared = reader.b, {}, {}
    for node, spec in _placeholders(program):
        value = node.meta.get("val")
        if spec.kind == InputKind.USER_INPUT and isinstance(value, torch.Tensor):
            with located(f"input '{node.name}'"):
                require_dense(value)
                shape = [int(n) if n.isdigit() else n for n in map(str, value.shape)]
                nodes[node.name], declared[node.name] = node, (element_type(value.dtype), shape)
        elif isinstance(value, torch.SymInt):
            nodes[node.name], declared[node.name] = node, (I64, [])
    types = input_types(declared, shapes)
    sizes: dict[str, Size] = {}
    symbolic: list[tuple[str, Any, Size]] = []
    for name, type in types.items():
        b.sources, value = (name,), nodes[name].meta["val"]
        x = b.input(type.dtype, type.shape)
        if isinstance(value, torch.SymInt):
            (sizes[name],) = b.read_sizes(x, not value.node.expr.is_nonnegative)
            symbolic.append((f"input '{name}'", value, sizes[name]))
            continue
        reader.values[nodes[name]] = x
        for axis, (number, size) in enumerate(zip(value.shape, x.shape, strict=True)):
            sizes[f"{name}.{axis}"] = size
            if isinstance(number, torch.SymInt):
                symbolic.append((f"axis {axis} of input '{name}'", number, size))
    # A strict export's guards name the arguments by position.
    for position, argument in enumerate(_user_inputs(program)):
        own = {x: size for x, size in sizes.items() if x.partition(".")[0] == argument}
        sizes |= {x.replace(argument, f"flat_args_{position}", 1): n for x, n in own.items()}
    b.sources = ()
    for subject, number, size in sorted(symbolic, key=lambda x: not x[1].node.expr.is_Symbol):
        sizes |= _define_root(reader, number, size)
        problem = f"{subject} is <0>, and was exported as {number}, which is <1>"
        b.require_equal(size, reader.symbols.size(number), problem)
        if (allowed := program.range_constraints.get(number.node.expr)) is not None:
            require_range(b, size, allowed, subject)
    for node, x in ((x, reader.values[x]) for x in nodes.values() if x in reader.values):
        reader.values[node] = b.conform(x, [*map(reader.symbols.size, node.meta["val"].shape)])
    return types, sizes


def _define_root(reader: GraphReader, number: Any, size: Size) -> dict[str, Size]:
    """A size such as `2 * n + 1` defines `n`, unless another has."""
    offset, rest = number.node.expr.as_coeff_Add()
    factor, root = rest.as_coeff_Mul()
    if not root.is_Symbol:
        return {}
    symbol = number.node.shape_env.create_symintnode(root, hint=None)
    reader.symbols.define(symbol, (size - int(offset)) // int(factor))
    return {str(root): reader.symbols.size(symbol)}


def _names(tree: Any, path: str = "") -> Iterator[str]:
    """Of a result's leaves: `output`, `output_0`, `logits` or `hidden_states_0`."""
    if tree.is_leaf():
        yield path or "output"
    keys = archive.keys_in(tree.context, tree.num_children)
    for index in range(tree.num_children):
        key = keys[index] if keys else str(index) if path else f"output_{index}"
        yield from _names(tree.child(index), f"{path}_{key}" if path else key)


def _output(reader: GraphReader, name: str, result: Any) -> Node | None:
    reader.b.sources = (name,)
    match value := reader.argument(result):
        case Node() | None:
            return value
        case bool() | float():
            return reader.b.constant(value)
        case str() | torch.SymBool():
            raise Error(f"output '{name}' is neither a tensor nor a number")
    return reader.b.sizes(value, I64)
