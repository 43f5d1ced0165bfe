"""Loads a model's file and its tensors.

Files are read and never mapped, since writing into a mapped file kills the process. Each tensor is
an array of its own, which refers to neither the parsed model nor another tensor.
"""

import math
import os
from collections.abc import Iterable, Iterator, Mapping
from functools import cache
from pathlib import Path
from typing import Any, cast

import numpy as np
import onnx
from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
from onnx import TensorProto, numpy_helper

from tilewright.errors import Error, UnsafeError, UnsupportedError
from tilewright.frontends import Source
from tilewright.frontends.common.errors import located
from tilewright.frontends.data_folder import DataFolder
from tilewright.ir.dtypes import ALL, BOOL, U8, Array, DType, bit_width
from tilewright.ir.graph import expect
from tilewright.options import Weight
from tilewright.runtime.files import open_regular, read_file, version_of
from tilewright.runtime.memory import weights_buffer

_LARGE_TENSOR = 1 << 17
_LFS_POINTER = b"version https://git-lfs"
_LFS_PROBLEM = "is a Git LFS pointer and not the real file: run `git lfs pull`"
_IR_VERSION_TAG = b"\x08"
"""The first byte that every ONNX writer emits."""
_FLATBUFFER_TAG = b"ORTM"


@cache
def element_type(code: int) -> DType:
    expect(code != 0 and code in TensorProto.DataType.values(), f"{code} is no element type")
    dtype: DType = onnx.helper.tensor_dtype_to_np_dtype(code)
    if dtype not in ALL:
        name = TensorProto.DataType.Name(code).lower()
        raise UnsupportedError(f"{name} tensors are not supported")
    return dtype


class ModelFile:
    """`data_folder` is where external data lies, if not beside the model.

    The weights that are `given` stand in for the file's own of those names.
    """

    def __init__(
        self, source: Source, data_folder: str | None = None, given: Mapping[str, Weight] = {}
    ) -> None:
        self._source, self.given = source, given
        self._path = Path(source) if isinstance(source, str | os.PathLike) else None
        self._folder = DataFolder.of(source, data_folder)
        self._copies: dict[str, Array] = {}
        self.label = str(self._path or "the ONNX model")
        self.data_paths: dict[str, Path] = {}
        """Of each file of external data, by its location."""
        self.versions: dict[str, object] = {}
        """Of the same files, from before they were read."""

    def load(self, copy: bool = False) -> onnx.ModelProto:
        """With `copy`, nothing that happens to the files later matters."""
        model = self._source if isinstance(self._source, onnx.ModelProto) else self._parse()
        expect(model.HasField("graph"), "it holds no graph, so it is cut short or is not ONNX")
        expect(len(model.opset_import) > 0, "it names no opset, so it is cut short or damaged")
        expect(len(model.graph.output) > 0, "its graph has no outputs")
        graphs, nodes = contents_of(model)
        _refuse_blocked_layout(any(node.domain == "com.microsoft.nchwc" for node in nodes))
        for tensor in tensors_of(graphs, nodes):
            location = _external_fields(tensor).get("location", "")
            if self._folder.path and location and location not in self.versions:
                self._find(location)
                if copy and self.versions[location]:
                    self._copies[location] = self._read(location)
        return model

    def _parse(self) -> onnx.ModelProto:
        try:
            data = read_file(self._path) if self._path else cast(bytes, self._source)
        except OSError as error:
            raise Error(f"it cannot be read: {error.strerror}") from None
        expect(len(data) > 0, "it is empty")
        expect(not data.startswith(_LFS_POINTER), f"it {_LFS_PROBLEM}")
        if data.startswith(_FLATBUFFER_TAG, 4):
            _refuse_blocked_layout(b"ReorderOutput" in data)
            raise UnsupportedError("it is in ONNX Runtime's own format, and not ONNX")
        try:
            return onnx.load_model_from_string(data)
        except DecodeError:
            expect(data.startswith(_IR_VERSION_TAG), "it is not an ONNX model")
            raise Error("it starts as an ONNX model, but is cut short or damaged") from None

    def array(self, tensor: TensorProto) -> Array:
        """Strings are objects. An array may be unaligned."""
        location = _external_fields(tensor).get("location")
        if location and location not in self.versions:
            self._find(location)
        if tensor.data_type == TensorProto.STRING:
            return np.array(tensor.string_data, object).reshape(tensor.dims)
        dtype, shape = element_type(tensor.data_type), tuple(tensor.dims)
        expect(min(shape, default=0) >= 0, f"its shape {list(shape)} holds a negative size")
        length = (math.prod(shape) * bit_width(dtype) + 7) // 8
        if tensor.data_location == TensorProto.EXTERNAL:
            data = self._external(tensor, length)
        elif tensor.HasField("raw_data"):
            data = np.frombuffer(tensor.raw_data, U8)
        else:
            return numpy_helper.to_array(tensor)
        expect(data.size == length, f"it has {data.size} bytes of data, and needs {length}")
        if bit_width(dtype) < 8:
            packed = TensorProto(dims=shape, data_type=tensor.data_type, raw_data=data.tobytes())
            return numpy_helper.to_array(packed)
        elements = data != 0 if dtype == BOOL else data.view(dtype)
        return elements.reshape(shape)

    def given_array(self, name: str) -> Array:
        x = self.given[name]
        return self.array(TensorProto(data_type=x.element_type, dims=x.shape, raw_data=x.data))

    def dense(self, sparse: onnx.SparseTensorProto) -> Array:
        values, indices = self.array(sparse.values), self.array(sparse.indices)
        result = np.zeros(tuple(sparse.dims), values.dtype)
        (result.reshape(-1) if indices.ndim == 1 else result)[(*np.atleast_2d(indices.T),)] = values
        return result

    def _external(self, tensor: TensorProto, length: int) -> Array:
        """As in ONNX Runtime, a `length` of 0 stands for the tensor's own."""
        fields = _external_fields(tensor)
        location, start = fields.get("location", ""), int(fields.get("offset", 0))
        end = start + (int(fields.get("length", 0)) or length)
        if start == end:
            return np.empty(0, U8)
        if location in self._copies:
            _require_within(location, start, end, self._copies[location].size)
            return self._copies[location][start:end]
        if location not in self.versions:
            self._find(location)
        return self._read(location, start, end)

    def _find(self, location: str) -> None:
        self.data_paths[location] = self._folder.find(location)
        self.versions[location] = version_of(self.data_paths[location])

    def _read(self, location: str, start: int = 0, end: int | None = None) -> Array:
        path, where = self.data_paths[location], f"its external data {location!r}"
        try:
            with open_regular(path) as file:
                expect(file.read(len(_LFS_POINTER)) != _LFS_POINTER, f"{where} {_LFS_PROBLEM}")
                size = file.seek(0, os.SEEK_END)
                end = size if end is None else end
                _require_within(location, start, end, size)
                file.seek(start)
                count = file.readinto((data := _room(end - start)).data)
        except FileNotFoundError:
            raise Error(f"{where} is missing: there is no file {path}") from None
        except OSError as error:
            raise Error(f"{where} cannot be read: {error.strerror}") from None
        is_same = count == data.size and version_of(path) == self.versions[location]
        expect(is_same, f"{where} changed while it was being read")
        return data


def data_files_of(model: Path) -> list[Path]:
    file = ModelFile(model)
    with located(file.label):
        file.load()
    return list(file.data_paths.values())


def _room(nbytes: int) -> Array:
    """A large tensor stays out of the C library's heap, which keeps what is freed within it."""
    return weights_buffer(nbytes) if nbytes >= _LARGE_TENSOR else np.empty(nbytes, U8)


def _require_within(location: str, start: int, end: int, size: int) -> None:
    problem = f"it lies at bytes {start} to {end}, but '{location}' has only {size}"
    expect(0 <= start <= end <= size, f"its external data is cut short: {problem}")


def _refuse_blocked_layout(is_blocked: bool) -> None:
    if is_blocked:
        raise UnsafeError(
            "ONNX Runtime saved it in the NCHWc layout, which is right only on the kind of CPU "
            "that wrote it, and the file does not say which. Use the original model, or save it "
            "again with graph_optimization_level = ORT_ENABLE_EXTENDED"
        )


def _external_fields(tensor: TensorProto) -> dict[str, str]:
    is_external = tensor.data_location == TensorProto.EXTERNAL
    return {entry.key: entry.value for entry in tensor.external_data} if is_external else {}


def contents_of(model: onnx.ModelProto) -> tuple[list[onnx.GraphProto], list[onnx.NodeProto]]:
    """All its graphs and nodes, those of functions and of other nodes included."""
    graphs = [model.graph]
    nodes = [*model.graph.node, *(node for function in model.functions for node in function.node)]
    # The defaults of a function's attributes may hold tensors and graphs, as a node's do.
    nodes += [onnx.NodeProto(attribute=x.attribute_proto) for x in model.functions]
    for node in nodes:  # It grows meanwhile.
        for graph in _held(node.attribute, "g", "graphs"):
            graphs.append(graph)
            nodes.extend(graph.node)
    return graphs, nodes


def tensors_of(graphs: list[onnx.GraphProto], nodes: list[onnx.NodeProto]) -> Iterator[TensorProto]:
    attributes = [x for node in nodes for x in node.attribute]
    sparse = [x for graph in graphs for x in graph.sparse_initializer]
    sparse += _held(attributes, "sparse_tensor", "sparse_tensors")
    yield from (x for graph in graphs for x in graph.initializer)
    yield from _held(attributes, "t", "tensors")
    yield from (part for x in sparse for part in (x.values, x.indices))


def _held(attributes: Iterable[onnx.AttributeProto], one: Any, many: str) -> Iterator[Any]:
    """Whatever type an attribute claims to have."""
    for x in attributes:
        if x.HasField(one):
            yield getattr(x, one)
        yield from getattr(x, many)
