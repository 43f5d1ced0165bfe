"""Reads ONNX models, from opset 7 on.

`files` loads the model and its tensors, `coverage` refuses what has no definition, and `scope`
walks the graph, handing each node to its function under `operators/`.
"""

from collections.abc import Mapping

import numpy as np
import onnx

from tilewright.errors import Error, UnsupportedError
from tilewright.frontends import Source
from tilewright.frontends.common.errors import located
from tilewright.frontends.onnx import operators as operators
from tilewright.frontends.onnx.coverage import Definitions, opsets_of
from tilewright.frontends.onnx.files import ModelFile, element_type
from tilewright.frontends.onnx.scope import Model, Scope
from tilewright.frontends.signature import Declared, Shapes, input_types
from tilewright.ir.builder import Builder
from tilewright.ir.dtypes import Array, DType
from tilewright.ir.graph import expect
from tilewright.ir.program import Program, spec_of
from tilewright.runtime.executable import TensorSpec

__all__ = ["Reader", "read"]


def read(
    source: Source,
    shapes: Shapes | None = None,
    function: str | None = None,
    values: Mapping[str, Array] | None = None,
) -> Program:
    """`values` turns inputs into constants, as `ValuesNeededError` asks. They stay declared."""
    reader = Reader(source, shapes or {})
    with located(reader.label):
        if function is not None:
            raise Error(f"an ONNX model has one graph, so function '{function}' cannot be chosen")
    return reader.program(values or {})


class Reader:
    """A loaded model, from which a program can be built for any values of its inputs."""

    def __init__(self, source: Source, shapes: Shapes) -> None:
        self._file = ModelFile(source)
        self.label = self._file.label
        with located(self.label):
            self._proto = self._file.load()
            graph, self._definitions = self._proto.graph, Definitions(self._proto)
            self._definitions.require_all(graph.node, opsets_of(self._proto))
            weights = {x.name for x in graph.initializer}
            weights |= {x.values.name for x in graph.sparse_initializer}
            declared = {x.name: _declared(x) for x in graph.input if x.name not in weights}
            self._types = input_types(declared, shapes)

    @property
    def metadata(self) -> dict[str, str]:
        return {entry.key: entry.value for entry in self._proto.metadata_props}

    def input_specs(self) -> tuple[TensorSpec, ...]:
        return tuple(spec_of(name, type) for name, type in self._types.items())

    def output_specs(self) -> tuple[TensorSpec, ...]:
        """As declared. A missing dtype is `object`, and a missing shape is `("...",)`."""
        with located(self.label):
            return tuple(map(_hinted, self._proto.graph.output))

    def program(self, values: Mapping[str, Array]) -> Program:
        b, graph, types = Builder(), self._proto.graph, self._types
        inputs = {name: b.input(type.dtype, type.shape) for name, type in types.items()}
        model = Model(self._file, self._definitions, {x: name for name, x in inputs.items()})
        with located(self.label):
            for name, value in values.items():
                fits = name in types and value.dtype == types[name].dtype
                expect(fits, f"the model has no {value.dtype} input '{name}'")
                with located(f"input '{name}'"):
                    b.conform(inputs[name], value.shape)
                inputs[name] = b.constant(value.copy())
            outputs = Scope(model, b.graph, opsets_of(self._proto)).run(graph, inputs)
        return Program(b.finish(*outputs), types, [x.name for x in graph.output], self.metadata)


def _declared(value: onnx.ValueInfoProto) -> tuple[DType, Declared]:
    with located(f"input '{value.name}'"):
        kind = value.type.WhichOneof("value")
        expect(kind is not None, "it has no type")
        if kind != "tensor_type":
            raise UnsupportedError(f"{str(kind).removesuffix('_type')} values are not supported")
        tensor = value.type.tensor_type
        return element_type(tensor.elem_type), _sizes(tensor) if tensor.HasField("shape") else None


def _hinted(value: onnx.ValueInfoProto) -> TensorSpec:
    tensor = value.type.tensor_type
    dtype = element_type(tensor.elem_type) if tensor.elem_type else np.dtype(object)
    return TensorSpec(value.name, dtype, _sizes(tensor) if tensor.HasField("shape") else ("...",))


def _sizes(tensor: onnx.TypeProto.Tensor) -> tuple[int | str, ...]:
    sizes = tensor.shape.dim
    return tuple(x.dim_value if x.HasField("dim_value") else x.dim_param or "?" for x in sizes)
