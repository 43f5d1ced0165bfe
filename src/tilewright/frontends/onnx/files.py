"""Loads a model's file and its tensors.

No array refers to the parsed model, so that can be dropped. External data is mapped, not read.
"""

import math
import os
from pathlib import Path, PureWindowsPath

import numpy as np
import onnx
from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
from onnx import TensorProto, numpy_helper

from tilewright.errors import Error, UnsupportedError
from tilewright.frontends import Source
from tilewright.ir.dtypes import ALL, BOOL, U8, Array, DType, bit_width
from tilewright.ir.graph import expect

_LFS_POINTER = b"version https://git-lfs"
_LFS_PROBLEM = "is a Git LFS pointer and not the real file: run `git lfs pull`"
_IR_VERSION_TAG = b"\x08"
"""The first byte that every ONNX writer emits."""


def element_type(code: int) -> DType:
    expect(code != 0 and code in TensorProto.DataType.values(), f"{code} is no element type")
    dtype: DType = onnx.helper.tensor_dtype_to_np_dtype(code)
    if dtype not in ALL:
        name = TensorProto.DataType.Name(code).lower()
        raise UnsupportedError(f"{name} tensors are not supported")
    return dtype


class ModelFile:
    def __init__(self, source: Source) -> None:
        self._source = source
        self._path = Path(source) if isinstance(source, str | os.PathLike) else None
        self._mapped: dict[str, Array] = {}
        self.label = str(self._path or "the ONNX model")

    def load(self) -> onnx.ModelProto:
        model = self._source if isinstance(self._source, onnx.ModelProto) else self._parse()
        expect(model.HasField("graph"), "it holds no graph, so it is cut short or is not ONNX")
        expect(len(model.opset_import) > 0, "it names no opset, so it is cut short or damaged")
        expect(len(model.graph.output) > 0, "its graph has no outputs")
        return model

    def _parse(self) -> onnx.ModelProto:
        try:
            data = self._path.read_bytes() if self._path else self._source
        except OSError as error:
            raise Error(f"it cannot be read: {error.strerror}") from None
        assert isinstance(data, bytes)
        expect(len(data) > 0, "it is empty")
        expect(not data.startswith(_LFS_POINTER), f"it {_LFS_PROBLEM}")
        try:
            model: onnx.ModelProto = onnx.ModelProto.FromString(data)
        except DecodeError:
            expect(data.startswith(_IR_VERSION_TAG), "it is not an ONNX model")
            raise Error("it starts as an ONNX model, but is cut short or damaged") from None
        return model

    def array(self, tensor: TensorProto) -> Array:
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
        return np.require(elements.reshape(shape), requirements="A")

    def dense(self, sparse: onnx.SparseTensorProto) -> Array:
        values, indices = self.array(sparse.values), self.array(sparse.indices)
        result = np.zeros(tuple(sparse.dims), values.dtype)
        (result.reshape(-1) if indices.ndim == 1 else result)[(*np.atleast_2d(indices.T),)] = values
        return result

    def _external(self, tensor: TensorProto, length: int) -> Array:
        fields = {entry.key: entry.value for entry in tensor.external_data}
        location = fields.get("location", "")
        if location not in self._mapped:
            self._mapped[location] = self._map(location)
        data, start = self._mapped[location], int(fields.get("offset", 0))
        end = start + int(fields.get("length", length))
        problem = f"it lies at bytes {start} to {end}, but '{location}' has only {data.size}"
        expect(0 <= start <= end <= data.size, f"its external data is cut short: {problem}")
        return data[start:end]

    def _map(self, location: str) -> Array:
        """Only the location's text is confined to the folder: model caches are made of links."""
        where = f"its external data '{location}'"
        written = PureWindowsPath(location)  # It knows both separators, and drives.
        expect(not written.anchor, f"{where} is at an absolute path")
        expect(".." not in written.parts, f"{where} climbs out of the model's folder with '..'")
        if self._path is None:
            raise Error(f"{where} can be found only if the model is given by its path")
        path = self._path.parent / location
        expect(path.is_file(), f"{where} is missing: there is no file {path}")
        try:
            data = np.memmap(path, U8, "r") if path.stat().st_size else np.empty(0, U8)
        except OSError as error:
            raise Error(f"{where} cannot be read: {error.strerror}") from None
        expect(data[: len(_LFS_POINTER)].tobytes() != _LFS_POINTER, f"{where} {_LFS_PROBLEM}")
        return np.asarray(data)
