"""Tiny ONNX models. Their parts are dicts of the fields in `onnx.proto`, or its messages."""

import runpy
import sys
from collections.abc import Iterable, Sequence
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any, TypeAlias

FLOAT, UINT8 = 1, 2
_IR_VERSION, _OPSET = 10, 21

Part: TypeAlias = Any


def model(
    outputs: Iterable[str], inputs: Iterable[Part], weights: Iterable[Part], *nodes: Part
) -> bytes:
    """An output that no node gives is the input or the weight of its name."""
    ports = {"input": list(inputs), "output": [{"name": name} for name in outputs]}
    graph = {"name": "probe", "node": nodes, "initializer": list(weights), **ports}
    messages = vars(sys.modules["onnx"]) if "onnx" in sys.modules else _messages_alone()
    whole = messages["ModelProto"](
        ir_version=_IR_VERSION, opset_import=[{"version": _OPSET}], graph=graph
    )
    return bytes(whole.SerializeToString())


def empty() -> bytes:
    return model(["probe"], [], [weight("probe")])


def random() -> bytes:
    shape = {"name": "shape", "type": "INTS", "ints": [2]}
    draw = {"op_type": "RandomUniform", "output": ["probe"], "attribute": [shape]}
    return model(["probe"], [], [], draw)


def weight(name: str) -> Part:
    """A scalar, which only stands in for another value."""
    return {"name": name, "data_type": UINT8, "raw_data": b"\0"}


def external_weight(name: str, location: str) -> Part:
    """The first byte of a file."""
    where = [{"key": "location", "value": location}, {"key": "length", "value": "1"}]
    return {"name": name, "data_type": UINT8, "data_location": "EXTERNAL", "external_data": where}


def named_sizes_input(name: str, sizes: Sequence[str]) -> Part:
    shape = {"dim": [{"dim_param": size} for size in sizes]}
    return {"name": name, "type": {"tensor_type": {"elem_type": FLOAT, "shape": shape}}}


def optional_input(name: str, element_type: int) -> Part:
    tensor = {"tensor_type": {"elem_type": element_type}}
    return {"name": name, "type": {"optional_type": {"elem_type": tensor}}}


@cache
def _messages_alone() -> dict[str, Any]:
    """ONNX's generated classes, for a quarter of the time that its package takes to import."""
    package = find_spec("onnx")
    assert package and package.origin
    return runpy.run_path(str(Path(package.origin).with_name("onnx_ml_pb2.py")))
