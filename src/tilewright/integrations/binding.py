"""ONNX Runtime's `OrtValue` and `IOBinding`, over NumPy arrays."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from functools import cached_property
from importlib import import_module
from types import SimpleNamespace
from typing import Any, Protocol

import numpy as np

from tilewright.errors import InputError, UnsupportedError
from tilewright.integrations.ort_errors import NATIVE_MODULE, also
from tilewright.runtime.abi import DTYPE_CODES
from tilewright.runtime.arrays import Array
from tilewright.runtime.dtypes import DType, code_of, dtype_named

_TYPE_NAMES = {"float32": "float", "float64": "double", "float4_e2m1fn": "float4e2m1"}
"""The rest are NumPy's names without underscores."""

_NAMES_BY_CODE = {code: name for name, code in DTYPE_CODES.items()}


def tensor_type(dtype: DType) -> str:
    """Such as `tensor(float)`."""
    return f"tensor({_TYPE_NAMES.get(dtype.name, dtype.name.replace('_', ''))})"


class OrtValue:
    """An array, which it shares with whoever made it, or another result of a model."""

    def __init__(self, contents: Any) -> None:
        self._contents = contents

    @classmethod
    def ortvalue_from_numpy(
        cls, array: Array, /, device_type: str = "cpu", device_id: int = 0, vendor_id: int = -1
    ) -> OrtValue:
        _require_cpu(device_type)
        return cls(np.asarray(array, order="C"))

    @classmethod
    def ortvalue_from_numpy_with_onnx_type(cls, data: Array, /, onnx_element_type: int) -> OrtValue:
        """Reads the same bits as another type, such as bfloat16."""
        dtype = _dtype(onnx_element_type)
        if dtype.itemsize != data.itemsize:
            raise _misuse(f"{data.dtype} cannot be read as {dtype}, whose width differs")
        return cls(np.asarray(data, order="C").view(dtype))

    @classmethod
    def ortvalue_from_shape_and_type(
        cls,
        shape: Sequence[int],
        element_type: Any,
        device_type: str = "cpu",
        device_id: int = 0,
        vendor_id: int = -1,
        memory_info: object = None,
    ) -> OrtValue:
        _require_cpu(device_type)
        return cls(np.zeros(_shape(shape), _dtype(element_type)))

    @classmethod
    def from_dlpack(cls, data: Any, /) -> OrtValue:
        return cls.ortvalue_from_numpy(np.from_dlpack(data))

    @cached_property
    def _ortvalue(self) -> Any:
        """What ONNX Runtime reads of one that it is given, as in `add_initializer`."""
        array = self.numpy()
        native = import_module(NATIVE_MODULE).OrtValue
        return native.ortvalue_from_numpy_with_onnx_type(array, code_of(array.dtype))

    def _get_c_value(self) -> Any:
        return self._ortvalue

    def numpy(self) -> Array:
        if not isinstance(self._contents, np.ndarray):
            raise _misuse(f"the OrtValue holds a {type(self._contents).__name__}, not a tensor")
        return self._contents

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self.numpy(), dtype, copy=copy)

    def __dlpack__(self, **options: Any) -> Any:
        return self.numpy().__dlpack__(**options)

    def __dlpack_device__(self) -> Any:
        return self.numpy().__dlpack_device__()

    def update_inplace(self, data: Any) -> None:
        mine, new = self.numpy(), np.asarray(data)
        if (new.dtype, new.size) != (mine.dtype, mine.size):
            raise _misuse(f"an OrtValue of {_described(mine)} cannot take {_described(new)}")
        mine[...] = new.reshape(mine.shape)

    def data_ptr(self) -> int:
        return int(self.numpy().ctypes.data)

    def device_name(self) -> str:
        return "cpu"

    def shape(self) -> list[int]:
        return list(self.numpy().shape)

    def data_type(self) -> str:
        return tensor_type(self.numpy().dtype)

    def element_type(self) -> int:
        return code_of(self.numpy().dtype)

    def tensor_size_in_bytes(self) -> int:
        return self.numpy().nbytes

    def has_value(self) -> bool:
        return self._contents is not None

    def is_tensor(self) -> bool:
        return isinstance(self._contents, np.ndarray)

    def is_tensor_sequence(self) -> bool:
        return isinstance(self._contents, list)

    def is_sparse_tensor(self) -> bool:
        return False


def contents_of(value: Any) -> Any:
    """What an `OrtValue` holds, be it ours or ONNX Runtime's. The caller keeps `value` alive."""
    if isinstance(value, OrtValue):
        return value._contents
    if not hasattr(value, "device_name"):
        raise _misuse(f"an OrtValue is needed, not a {type(value).__name__}")
    _require_cpu(value.device_name())
    return _array_at(value.data_ptr(), value.element_type(), value.shape())


class _Session(Protocol):
    def get_inputs(self) -> Sequence[Any]: ...
    def get_outputs(self) -> Sequence[Any]: ...
    def get_overridable_initializers(self) -> Sequence[Any]: ...


class IOBinding:
    """Where a session reads its inputs and leaves its outputs.

    Inputs are read in place at each run. An output is copied to its buffer once the whole run has
    succeeded, so it may share that buffer with an input.
    """

    def __init__(self, session: _Session) -> None:
        inputs = [*session.get_inputs(), *session.get_overridable_initializers()]
        self._names = {
            "input": [x.name for x in inputs],
            "output": [x.name for x in session.get_outputs()],
        }
        self._inputs: dict[str, Any] = {}
        self._buffers: dict[str, Any] = {}
        """None for an output that gets new memory at each run."""
        self._results: dict[str, Any] = {}

    def bind_cpu_input(self, name: str, arr_on_cpu: Array) -> None:
        self.bind_ortvalue_input(name, OrtValue(arr_on_cpu))

    def bind_input(
        self,
        name: str,
        device_type: str,
        device_id: int,
        element_type: Any,
        shape: Sequence[int],
        buffer_ptr: int,
    ) -> None:
        _require_cpu(device_type)
        self.bind_cpu_input(name, _array_at(buffer_ptr, element_type, shape))

    def bind_ortvalue_input(self, name: str, ortvalue: Any) -> None:
        self._inputs[self._known("input", name)] = ortvalue

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        _require_cpu(device_type)
        if buffer_ptr is None:
            self.bind_ortvalue_output(name, None)
        elif element_type is None or shape is None:
            raise _misuse(f"the buffer of output {name!r} needs an element_type and a shape")
        else:
            self.bind_ortvalue_output(name, OrtValue(_array_at(buffer_ptr, element_type, shape)))

    def bind_ortvalue_output(self, name: str, ortvalue: Any) -> None:
        self._buffers[self._known("output", name)] = self._results[name] = ortvalue

    def get_outputs(self) -> list[Any]:
        """In the order in which they were first bound."""
        return [OrtValue(None) if value is None else value for value in self._results.values()]

    get_outputs_as_ortvaluevector = get_outputs

    def copy_outputs_to_cpu(self) -> list[Any]:
        return [deepcopy(contents_of(value)) for value in self.get_outputs()]

    def clear_binding_inputs(self) -> None:
        self._inputs.clear()

    def clear_binding_outputs(self) -> None:
        self._buffers.clear()
        self._results.clear()

    def synchronize_inputs(self) -> None:
        """There is no device to wait for."""

    synchronize_outputs = synchronize_inputs

    def _known(self, role: str, name: str) -> str:
        if name not in self._names[role]:
            raise _misuse(f"there is no {role} {name!r}: the model has {self._names[role]}")
        return name

    def _run(self, run: Callable[[list[str], Mapping[str, Any]], list[Any]]) -> None:
        if not self._buffers:
            raise _misuse("no output is bound")
        feed = {name: contents_of(value) for name, value in self._inputs.items()}
        results = dict(zip(self._buffers, run(list(self._buffers), feed), strict=True))
        buffers = {name: contents_of(x) for name, x in self._buffers.items() if x is not None}
        for name, buffer in buffers.items():
            if not _fits(results[name], buffer):
                raise _misuse(
                    f"output {name!r} is {_described(results[name])}, and cannot be written to "
                    f"its buffer of {_described(buffer)}"
                )
        for name, result in results.items():
            if name in buffers:
                buffers[name][...] = result
            else:
                self._results[name] = OrtValue(result)


def _misuse(problem: str) -> InputError:
    return also(InputError(problem), "RuntimeError", "ValueError")


def _fits(result: Any, buffer: Any) -> bool:
    if not (isinstance(result, np.ndarray) and isinstance(buffer, np.ndarray)):
        return False
    return buffer.flags.writeable and (result.dtype, result.shape) == (buffer.dtype, buffer.shape)


def _described(value: Any) -> str:
    if not isinstance(value, np.ndarray):
        return f"a {type(value).__name__}"
    return f"{'' if value.flags.writeable else 'read-only '}{value.dtype}{list(value.shape)}"


def _require_cpu(device: str) -> None:
    if device.lower() != "cpu":
        raise UnsupportedError(f"the device {device!r} is not supported: use 'cpu'")


def _dtype(element_type: Any) -> DType:
    """From a NumPy type, or from ONNX's number for one."""
    try:
        is_number = isinstance(element_type, int)
        dtype = dtype_named(_NAMES_BY_CODE[element_type]) if is_number else np.dtype(element_type)
        code_of(dtype)
    except (KeyError, TypeError):
        raise UnsupportedError(f"the element type {element_type!r} is not supported") from None
    if dtype.name.startswith(("int4", "uint4", "int2", "uint2", "float4")):
        raise UnsupportedError(f"{dtype} is packed in ONNX Runtime's buffers: pass an array to run")
    return dtype


def _shape(sizes: Sequence[int]) -> list[int]:
    if not all(isinstance(size, int | np.integer) and size >= 0 for size in sizes):
        raise _misuse(f"{list(sizes)} is not a shape")
    return list(map(int, sizes))


def _array_at(address: int, element_type: Any, sizes: Sequence[int]) -> Array:
    """A view of memory that the caller owns."""
    dtype, shape = _dtype(element_type), _shape(sizes)
    if 0 in shape:
        return np.empty(shape, dtype)
    if not address:
        raise _misuse(f"a buffer of {dtype}{shape} has a null pointer")
    interface = {"version": 3, "data": (address, False), "typestr": "|u1"}
    interface["shape"] = (math.prod(shape) * dtype.itemsize,)
    return np.asarray(SimpleNamespace(__array_interface__=interface)).view(dtype).reshape(shape)
