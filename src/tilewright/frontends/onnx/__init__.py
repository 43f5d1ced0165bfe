"""Reads ONNX models, from opset 7 on.

`files` loads the model and its tensors, `coverage` refuses what has no definition, and `scope`
walks the graph, handing each node to its function under `operators/`.
"""

from collections.abc import Mapping

import onnx

from tilewright.errors import Error, UnsupportedError
from tilewright.frontends.onnx import operators as operators
from tilewright.frontends.onnx.coverage import Definitions, opsets_of
from tilewright.frontends.onnx.files import ModelFile, Source, element_type
from tilewright.frontends.onnx.node import ValuesNeededError
from tilewright.frontends.onnx.scope import Model, Scope, located
from tilewright.frontends.signature import Declared, Shapes, input_types
from tilewright.ir.builder import Builder
from tilewright.ir.dtypes import Array, DType
from tilewright.ir.graph import expect
from tilewright.ir.program import Program

__all__ = ["ValuesNeededError", "read"]


def read(
    source: Source,
    shapes: Shapes | None = None,
    function: str | None = None,
    values: Mapping[str, Array] | None = None,
) -> Program:
    """`values` turns inputs into constants, as `ValuesNeededError` asks. They stay declared."""
    file = ModelFile(source)
    with located(file.label):
        if function is not None:
            raise Error(f"an ONNX model has one graph, so function '{function}' cannot be chosen")
        return _program(file, shapes or {}, values or {})


def _program(file: ModelFile, shapes: Shapes, values: Mapping[str, Array]) -> Program:
    proto = file.load()
    graph, opsets, definitions = proto.graph, opsets_of(proto), Definitions(proto)
    definitions.require_all(graph.node, opsets)
    weights = {x.name for x in graph.initializer} | {
        x.values.name for x in graph.sparse_initializer
    }
    declared = {x.name: _declared(x) for x in graph.input if x.name not in weights}
    types = input_types(declared, shapes)
    b = Builder()
    inputs = {name: b.input(type.dtype, type.shape) for name, type in types.items()}
    model = Model(file, definitions, {node: name for name, node in inputs.items()})
    for name, value in values.items():
        fits = name in types and value.dtype == types[name].dtype
        expect(fits, f"the model has no {value.dtype} input '{name}'")
        b.conform(inputs[name], value.shape)
        inputs[name] = b.constant(value.copy())
    outputs = Scope(model, b.graph, opsets).run(graph, inputs)
    metadata = {entry.key: entry.value for entry in proto.metadata_props}
    return Program(b.finish(*outputs), types, [x.name for x in graph.output], metadata)


def _declared(value: onnx.ValueInfoProto) -> tuple[DType, Declared]:
    with located(f"input '{value.name}'"):
        kind = value.type.WhichOneof("value")
        expect(kind is not None, "it has no type")
        if kind != "tensor_type":
            raise UnsupportedError(f"{str(kind).removesuffix('_type')} values are not supported")
        tensor = value.type.tensor_type
        sizes = [d.dim_value if d.HasField("dim_value") else d.dim_param for d in tensor.shape.dim]
        return element_type(tensor.elem_type), sizes if tensor.HasField("shape") else None
