"""Reads the functional ATen graphs that PyTorch traces, with their symbolic sizes.

Every tensor that the graph takes, parameters included, is an input, named after its placeholder.
Inputs and outputs are declared as they lie in memory, so that none is ever copied: permuted to
`memory_order`, or for an input with gaps, as the vector that `spanned` gives.
"""

import operator
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from tilewright.errors import Error, UnsupportedError
from tilewright.frontends.signature import Declared, Shapes, input_types
from tilewright.frontends.torch import operators as operators
from tilewright.frontends.torch.operators.views import strided_view
from tilewright.frontends.torch.registry import Call, lowering_of
from tilewright.frontends.torch.symbols import Symbols
from tilewright.frontends.torch.tensors import (
    Tensor,
    as_array,
    element_type,
    inverse,
    memory_order,
    output_order,
)
from tilewright.ir.builder import Builder
from tilewright.ir.dtypes import F64, I64, DType
from tilewright.ir.graph import Node, expect
from tilewright.ir.program import Program

_DECOMPOSED_TOO = (
    *("_adaptive_avg_pool2d", "adaptive_max_pool2d", "grid_sampler_2d", "diagonal", "unfold"),
    *("_upsample_nearest_exact1d", "_upsample_nearest_exact2d", "_upsample_nearest_exact3d"),
    *("upsample_nearest1d", "upsample_nearest2d", "upsample_nearest3d", "upsample_bicubic2d"),
    *("upsample_bilinear2d", "upsample_trilinear3d", "_weight_norm_interface", "xlogy"),
)
"""Operators that PyTorch can decompose, though it does not by default."""


def decompositions() -> dict[Any, Any]:
    """What tracing should expand: everything that has no lowering of its own."""
    table = torch.export.default_decompositions().materialize()
    table |= torch._decomp.get_decompositions([getattr(torch.ops.aten, x) for x in _DECOMPOSED_TOO])
    return {target: expand for target, expand in table.items() if not lowering_of(target)}


def read(source: Any, shapes: Shapes | None = None, function: str | None = None) -> Program:
    """`source` is a `GraphModule` that was traced with `decompositions`, and returns tensors."""
    expect(function is None, f"a traced graph is one function, so '{function}' cannot be chosen")
    _require_lowerings(source.graph)
    placeholders = {x.name: x for x in source.graph.find_nodes(op="placeholder")}
    types = input_types(_declared(list(placeholders.values())), shapes or {})
    reader = _Reader(source)
    reader.bind({placeholders[name]: reader.b.input(x.dtype, x.shape) for name, x in types.items()})
    for node in source.graph.nodes:
        if node.op in ("call_function", "get_attr"):
            reader.build(node)
    results = source.graph.output_node().args[0]
    outputs = [reader.output(node) for node in results]
    return Program(reader.b.finish(*outputs), types, [node.name for node in results])


def _is_number(node: Any) -> bool:
    """Python's arithmetic on sizes needs no lowering, as tracing records what it comes to."""
    numbers = (int, float, torch.SymInt, torch.SymFloat, torch.SymBool)
    return isinstance(node.meta.get("val"), numbers) and not lowering_of(node.target)


def _require_lowerings(graph: Any) -> None:
    missing = {
        str(node.target): _place(node)
        for node in graph.nodes
        if node.op == "call_function" and node.target is not operator.getitem
        if not (lowering_of(node.target) or _is_number(node))
    }
    if missing:
        listed = "; ".join(f"{name} at {place}" for name, place in missing.items())
        raise UnsupportedError(f"these operators are not supported: {listed}")


def _place(node: Any) -> str:
    frames = [line.strip() for line in (node.stack_trace or "").splitlines() if 'File "' in line]
    return f"node '{node.name}'" + "".join(f" ({frame})" for frame in frames[-1:])


@contextmanager
def _located(node: Any) -> Iterator[None]:
    try:
        yield
    except Error as error:
        error.args = (f"{_place(node)}: {error}",)
        raise


def _declared(placeholders: list[Any]) -> dict[str, tuple[DType, Declared]]:
    """The tensors, and those numbers that are not the size of one."""
    declared: dict[str, tuple[DType, Declared]] = {}
    for node in placeholders:
        if isinstance(value := node.meta.get("val"), torch.Tensor):
            with _located(node):
                declared[node.name] = _declared_tensor(value)
    named = {size for _, shape in declared.values() for size in shape or ()}
    for node in placeholders:
        if isinstance(value := node.meta.get("val"), torch.SymFloat):
            declared[node.name] = (F64, ())
        elif isinstance(value, torch.SymInt) and str(value) not in named:
            declared[node.name] = (I64, ())
    return declared


def _declared_tensor(tensor: Tensor) -> tuple[DType, Declared]:
    if tensor.device.type != "cpu" or tensor.layout != torch.strided:
        raise UnsupportedError(f"it is {tensor.layout} on {tensor.device}, not dense on the CPU")
    order = memory_order(tensor)
    # A size prints as a number, a symbol or a formula, and equal ones print alike.
    names = ["?"] if order is None else [str(tensor.shape[axis]) for axis in order]
    return element_type(tensor.dtype), [int(name) if name.isdigit() else name for name in names]


class _Reader:
    def __init__(self, module: Any) -> None:
        self.module = module
        self.b = Builder()
        self.symbols = Symbols(self.b)
        self.values: dict[Any, Any] = {}

    def bind(self, inputs: dict[Any, Node]) -> None:
        """Names every size first, as one input's strides may mention the sizes of another."""
        orders = {}
        for node, x in inputs.items():
            value = node.meta["val"]
            if isinstance(value, torch.SymFloat):
                self.symbols.define(value, x)
            elif isinstance(value, torch.SymInt):
                signed = not value.node.expr.is_nonnegative
                self.symbols.define(value, self.b.read_sizes(x, signed)[0])
            else:
                orders[node] = memory_order(value)
                for axis, size in zip(orders[node] or (), x.shape, strict=False):
                    self.symbols.define(value.shape[axis], size)
        for node, order in orders.items():
            value, self.b.sources = node.meta["val"], (node.name,)
            with _located(node):
                if order is None:
                    shape, strides = self._argument([value.shape, value.stride()])
                    x = strided_view(self.b, inputs[node], shape, strides, 0)
                else:
                    x = self.b.transpose(inputs[node], inverse(order))
                self.values[node] = self._as_traced(x, value)

    def build(self, node: Any) -> None:
        self.b.sources = (node.name,)
        with _located(node):
            if node.op == "get_attr":
                tensor = operator.attrgetter(node.target)(self.module)
                with torch._subclasses.fake_tensor.unset_fake_temporarily():
                    self.values[node] = self.b.constant(as_array(tensor).copy())
            elif node.target is operator.getitem:
                self.values[node] = self._result(node)
            elif lowering := lowering_of(node.target):
                result = lowering(self.b, Call(node, self.symbols), *self._arguments(node))
                if isinstance(result, Node):
                    result = self._as_traced(result, node.meta["val"])
                self.values[node] = result

    def output(self, node: Any) -> Node:
        self.b.sources = (node.name,)
        return self.b.transpose(self.values[node], output_order(node.meta["val"]))

    def _result(self, node: Any) -> Node:
        call, position = node.args
        if position >= len(self.values[call]):
            raise UnsupportedError(f"result {position} of {call.target} is not supported")
        return self._as_traced(self.values[call][position], node.meta["val"])

    def _as_traced(self, x: Node, traced: Tensor) -> Node:
        for number, size in zip(traced.shape, x.shape, strict=False):
            self.symbols.define(number, size)
        x = self.b.cast(x, element_type(traced.dtype))
        return self.b.conform(x, self._argument(traced.shape))

    def _arguments(self, node: Any) -> list[Any]:
        schema = node.target._schema.arguments
        named = [node.kwargs.get(x.name, x.default_value) for x in schema[len(node.args) :]]
        return [self._argument(x) for x in (*node.args, *named)]

    def _argument(self, argument: Any) -> Any:
        match argument:
            case list() | tuple():
                return [self._argument(item) for item in argument]
            case torch.fx.Node():
                value = self.values.get(argument)
                return self._argument(argument.meta["val"]) if value is None else value
            case torch.SymInt():
                return self.symbols.size(argument)
            case torch.SymFloat():
                return self.symbols.real(argument)
        return argument
