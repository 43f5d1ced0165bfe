"""ONNX's standard backend interface: this module is a backend, as `onnx.backend.test` takes one."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper
from onnx.backend import base

from tilewright import compiler
from tilewright.errors import InputError, UnsupportedError
from tilewright.runtime.model import Model

__all__ = ["is_compatible", "prepare", "run_model", "run_node", "supports_device"]

_OPTIONS = (
    "target",
    "threads",
    "shapes",
    "optimize",
    "cache",
    "precision",
    "strict",
    "operators",
    "skip_padding",
)


class _Prepared(base.BackendRep):
    def __init__(self, model: Model) -> None:
        self._model = model
        self._outputs = base.namedtupledict("Outputs", [spec.name for spec in model.outputs])

    def run(self, inputs: Any, **_: Any) -> tuple[Any, ...]:
        """Takes a list, a mapping by name or one array. The outputs go by position and by name."""
        if isinstance(inputs, Mapping):
            named = self._model.run(inputs)
            return self._outputs(*(named[spec.name] for spec in self._model.outputs))
        results = self._model(*(inputs if isinstance(inputs, list | tuple) else [inputs]))
        return self._outputs(*(results if isinstance(results, tuple) else [results]))


def supports_device(device: str) -> bool:
    return device.partition(":")[0] == "CPU"


def prepare(model: onnx.ModelProto, device: str = "CPU", **options: Any) -> base.BackendRep:
    """Passes on the options that `tilewright.compile` knows. ONNX's test runner adds others."""
    if not supports_device(device):
        raise UnsupportedError(f"device {device!r} is not supported: the only one is 'CPU'")
    known = {name: options[name] for name in _OPTIONS if name in options}
    return _Prepared(compiler.compile(model, **known))


def is_compatible(model: onnx.ModelProto, device: str = "CPU", **options: Any) -> bool:
    """Whether the model compiles."""
    try:
        prepare(model, device, **options)
    except UnsupportedError:
        return False
    return True


def run_model(
    model: onnx.ModelProto, inputs: Any, device: str = "CPU", **options: Any
) -> tuple[Any, ...]:
    return prepare(model, device, **options).run(inputs)


def run_node(
    node: onnx.NodeProto,
    inputs: Sequence[Any] | Mapping[str, Any],
    device: str = "CPU",
    outputs_info: object = None,
    **options: Any,
) -> tuple[Any, ...]:
    """Runs one node, at the option `opset_version` or else at the newest."""
    names = [name for name in node.input if name]
    given = inputs if isinstance(inputs, Mapping) else dict(zip(names, inputs, strict=False))
    if given.keys() != set(names) or len(inputs) > len(names):
        raise InputError(f"the node takes the inputs {names}, but was given {len(inputs)}")
    feed = {name: np.asarray(value) for name, value in given.items()}
    declared = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        for name, x in feed.items()
    ]
    outputs = [onnx.ValueInfoProto(name=name) for name in node.output if name]
    newest = 1 if node.domain else onnx.defs.onnx_opset_version()
    opset = helper.make_opsetid(node.domain, options.get("opset_version", newest))
    graph = helper.make_graph([node], "node", declared, outputs)
    return run_model(helper.make_model(graph, opset_imports=[opset]), feed, device, **options)
