"""A model's inputs and outputs: from their declared types to the tensors of the graph."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import onnx

from tilewright.errors import Error, UnsupportedError
from tilewright.frontends.common.errors import located
from tilewright.frontends.onnx import sequences
from tilewright.frontends.onnx.assumptions import Assumptions
from tilewright.frontends.onnx.files import element_type
from tilewright.frontends.onnx.values import Dictionary, Nothing, Text, Value, packed
from tilewright.frontends.signature import Declared, input_types
from tilewright.ir.builder import Builder
from tilewright.ir.dtypes import I64, DType
from tilewright.ir.graph import Node, TensorType, expect
from tilewright.ir.program import spec_of
from tilewright.ir.sizes import Symbol
from tilewright.options import Shapes
from tilewright.records import record
from tilewright.runtime import edges
from tilewright.runtime.abi import MAX_RANK
from tilewright.runtime.executable import ANY_RANK, Port, TensorSpec


@record
class Declaration:
    """`dtype` and `shape` are those of the innermost tensors."""

    edge: edges.Edge
    dtype: DType
    shape: Declared

    @property
    def content(self) -> "Declaration":
        """What an optional holds."""
        return (
            replace(self, edge=self.edge.content) if isinstance(self.edge, edges.Absent) else self
        )

    @property
    def is_tensor(self) -> bool:
        return isinstance(self.edge, edges.Plain | edges.Strings)

    def port(self, name: str) -> Port:
        shape = ANY_RANK if self.shape is None else ["?" if x is None else x for x in self.shape]
        return Port(TensorSpec(name, self.dtype, tuple(shape)), self.edge)


def declaration(type: onnx.TypeProto) -> Declaration:
    kind = type.WhichOneof("value")
    expect(kind is not None, "it has no type")
    if kind == "tensor_type":
        tensor = type.tensor_type
        sizes = [
            x.dim_value if x.HasField("dim_value") else x.dim_param or None
            for x in tensor.shape.dim
        ]
        shape = sizes if tensor.HasField("shape") else None
        if tensor.elem_type == onnx.TensorProto.STRING:
            return Declaration(edges.Strings(), edges.TEXT, shape)
        return Declaration(edges.PLAIN, element_type(tensor.elem_type), shape)
    if kind == "optional_type":
        content = declaration(type.optional_type.elem_type)
        return replace(content, edge=edges.Absent(content.edge))
    if kind == "sequence_type":
        element = declaration(type.sequence_type.elem_type)
        if element.edge == edges.PLAIN:
            return replace(element, edge=edges.Ragged())
    if kind == "map_type" and (values := declaration(type.map_type.value_type)).is_tensor:
        keys = edges.Strings() if type.map_type.key_type == onnx.TensorProto.STRING else edges.PLAIN
        return Declaration(edges.Map(keys, values.edge), values.dtype, None)
    raise UnsupportedError(f"this kind of {str(kind).removesuffix('_type')} is not supported")


def hinted_port(output: onnx.ValueInfoProto) -> Port:
    """For a model that has no code yet. What the file leaves out is `object`, or of any rank."""
    try:
        return declaration(output.type).port(output.name)
    except Error:
        return Port(TensorSpec(output.name, np.dtype(object), ANY_RANK))


class Inputs:
    """Adds the graph's inputs to `b`. One that is still `Absent` is taken to be None."""

    def __init__(
        self, b: Builder, declared: Mapping[str, Declaration], shapes: Shapes, assumed: Assumptions
    ) -> None:
        self._b, self._assumed = b, assumed
        self.types: dict[str, TensorType] = {}
        self.values: dict[str, Value] = {}
        self.ports: list[Port] = []
        absent = {name for name, x in declared.items() if isinstance(x.edge, edges.Absent)}
        tensors: dict[str, tuple[DType, Declared]] = {}
        for name, x in declared.items():
            if x.is_tensor:
                is_known = x.shape is not None or name in shapes
                shape = x.shape if is_known else [None] * assumed.rank_of(name)
                tensors[name] = x.dtype if x.edge == edges.PLAIN else edges.CODE, shape
        pins = {name: shape for name, shape in shapes.items() if name not in absent}
        self._stated = input_types(tensors, pins)
        types = assumed.fitted(self._stated)
        for name, x in declared.items():
            with located(f"input '{name}'"):
                self.values[name], port = self._add(name, x, types.get(name))
            self.ports.append(port)

    def _add(self, name: str, x: Declaration, type: TensorType | None) -> tuple[Value, Port]:
        if type is not None:
            value = self._as(x.edge, self._tensor(name, type))
            return value, Port(spec_of(name, self._stated[name])._replace(dtype=x.dtype), x.edge)
        count = Symbol(f"?length of {name}")
        if isinstance(x.edge, edges.Absent):
            return Nothing(x.edge.content, x.dtype), x.port(name)
        if isinstance(x.edge, edges.Map):
            dtype = x.dtype if x.edge.values == edges.PLAIN else edges.CODE
            keys = self._tensor(f"keys of {name}", TensorType(I64, (count,)))
            values = self._tensor(name, TensorType(dtype, (count,)))
            pair = self._as(x.edge.keys, keys), self._as(x.edge.values, values)
            return Dictionary(*pair), x.port(name)
        rank = self._assumed.rank_of(name) if x.shape is None else len(x.shape)
        elements = self._tensor(name, TensorType(x.dtype, (Symbol(f"?elements of {name}"),)))
        table = self._tensor(f"shapes of {name}", TensorType(I64, (count, MAX_RANK)))
        sequence = sequences.Ragged.of(self._b, elements, table, (None,) * rank)
        return sequence, replace(x, edge=edges.Ragged(rank)).port(name)

    def _tensor(self, name: str, type: TensorType) -> Node:
        expect(name not in self.types, f"two inputs are named '{name}'")
        self.types[name] = type
        return self._b.input(type.dtype, type.shape)

    @staticmethod
    def _as(edge: edges.Edge, tensor: Node) -> Node | Text:
        return tensor if edge == edges.PLAIN else Text(tensor)


def outputs_of(b: Builder, values: Mapping[str, Value]) -> tuple[dict[str, Node], list[Port]]:
    """The tensors that the graph gives, and the ports that they make up."""
    tensors, ports = dict[str, Node](), list[Port]()
    for name, value in values.items():
        with located(f"output '{name}'"):
            edge, parts, dtype, shape = packed(b, value)
        tensors |= {f"part {i} of {name}" if i else name: x for i, x in enumerate(parts)}
        sizes = ANY_RANK if shape is None else spec_of(name, TensorType(dtype, shape)).shape
        ports.append(Port(TensorSpec(name, dtype, sizes), edge))
    return tensors, ports
