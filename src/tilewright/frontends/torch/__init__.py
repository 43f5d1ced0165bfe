"""Reads the functional ATen graphs that PyTorch traces, with their symbolic sizes.

Every tensor that the graph takes, parameters included, is an input, unless it is given as a
constant. Inputs and outputs are declared as they lie in memory, so that none is ever copied.
"""

import operator
from collections.abc import Mapping
from typing import Any

import torch

from tilewright.errors import UnsupportedError
from tilewright.frontends.signature import input_types
from tilewright.frontends.torch import compatibility as compatibility
from tilewright.frontends.torch import operators as operators
from tilewright.frontends.torch.coverage import require_lowerings
from tilewright.frontends.torch.inputs import inputs_of
from tilewright.frontends.torch.places import located, source_name
from tilewright.frontends.torch.registry import Call, lowering_of, typed
from tilewright.frontends.torch.storage import Location, Locations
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
from tilewright.ir.dtypes import Array
from tilewright.ir.graph import Node, expect
from tilewright.ir.program import Program
from tilewright.options import Shapes


def read(
    source: Any,
    shapes: Shapes | None = None,
    function: str | None = None,
    constants: Mapping[str, Array] | None = None,
) -> Program:
    """`source` is a `GraphModule` that was traced with `decompositions`, and returns tensors.

    `constants` take the place of the inputs that they name.
    """
    expect(function is None, f"a traced graph is one function, so '{function}' cannot be chosen")
    require_lowerings(source.graph)
    reader = GraphReader(source)
    given = {name: reader.b.constant(array) for name, array in (constants or {}).items()}
    inputs = {name: x for name, x in inputs_of(source.graph).items() if name not in given}
    types = input_types({name: (x.dtype, x.shape) for name, x in inputs.items()}, shapes or {})
    reader.bind(given | {name: reader.b.input(x.dtype, x.shape) for name, x in types.items()})
    for node in source.graph.nodes:
        if node.op in ("call_function", "get_attr"):
            reader.build(node)
    results = source.graph.output_node().args[0]
    outputs = [reader.output(node) for node in results]
    return Program(reader.b.finish(*outputs), types, [node.name for node in results])


class GraphReader:
    def __init__(self, module: Any) -> None:
        self.module = module
        self.b = Builder()
        self.symbols = Symbols(self.b)
        self.values: dict[Any, Any] = {}
        self.locations = Locations(self.b, self.symbols, self.values)

    def bind(self, inputs: dict[str, Node]) -> None:
        """Names every size first, as one input's strides may mention the sizes of another."""
        orders = {}
        for node in self.module.graph.find_nodes(op="placeholder"):
            value, x = node.meta.get("val"), inputs.get(node.name)
            if x is None:
                continue
            if isinstance(value, torch.SymFloat | torch.SymBool):
                self.symbols.define(value, x)
            elif isinstance(value, torch.SymInt):
                signed = not value.node.expr.is_nonnegative
                self.symbols.define(value, self.b.read_sizes(x, signed)[0])
            else:
                orders[node] = memory_order(value)
                for axis, size in zip(orders[node] or (), x.shape, strict=False):
                    self.symbols.define(value.shape[axis], size)
        for node, order in orders.items():
            value, x, self.b.sources = node.meta["val"], inputs[node.name], (node.name,)
            with located(node):
                if order is None:
                    x = Location(x, 0).view(self.b, *self.argument([value.shape, value.stride()]))
                else:
                    x = self.b.transpose(x, inverse(order))
                self.values[node] = self._as_traced(x, value)
            if storage := inputs.get(f"{node.name}.storage"):
                (offset,) = self.b.read_sizes(inputs[f"{node.name}.offset"], signed=False)
                self.locations.known[node] = Location(storage, offset)

    def build(self, node: Any) -> None:
        self.b.sources = (source_name(node),)
        with located(node):
            if node.op == "get_attr":
                tensor = operator.attrgetter(node.target)(self.module)
                with torch._subclasses.fake_tensor.unset_fake_temporarily():
                    self.values[node] = self.b.constant(as_array(tensor).copy())
            elif node.target is operator.getitem:
                self.values[node] = self._result(node)
            elif lowering := lowering_of(node.target):
                call = Call(node, self.symbols, self.locations)
                result = lowering(self.b, call, *self._arguments(node))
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
        x = typed(self.b, x, element_type(traced.dtype))
        return self.b.conform(x, self.argument(traced.shape))

    def _arguments(self, node: Any) -> list[Any]:
        schema = node.target._schema.arguments
        named = [node.kwargs.get(x.name, x.default_value) for x in schema[len(node.args) :]]
        return [self.argument(x) for x in (*node.args, *named)]

    def argument(self, argument: Any) -> Any:
        match argument:
            case list() | tuple():
                return [self.argument(item) for item in argument]
            case torch.fx.Node():
                value = self.values.get(argument)
                return self.argument(argument.meta["val"]) if value is None else value
            case torch.SymInt():
                return self.symbols.size(argument)
            case torch.SymFloat():
                return self.symbols.real(argument)
        return argument
