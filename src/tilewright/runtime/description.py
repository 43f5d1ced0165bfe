"""The JSON in a `.tw` file, for the plain data that describes a model."""

from dataclasses import fields, is_dataclass
from typing import Any

from tilewright.runtime.derived import Mixture
from tilewright.runtime.dtypes import dtype_named
from tilewright.runtime.edges import Edge
from tilewright.runtime.executable import Interface, Port, Statement, TensorSpec
from tilewright.runtime.guards import Guard
from tilewright.runtime.state import Room, State


def encode(value: Any) -> Any:
    if isinstance(value, TensorSpec):
        return {"name": value.name, "dtype": value.dtype.name, "shape": value.shape}
    if is_dataclass(value):
        parts = {field.name: encode(getattr(value, field.name)) for field in fields(value)}
        return {"kind": type(value).__name__, **parts}
    return list(map(encode, value)) if isinstance(value, tuple) else value


def decode(item: Any) -> Any:
    if isinstance(item, list):
        return tuple(map(decode, item))
    if not isinstance(item, dict):
        return item
    if "kind" not in item:
        return TensorSpec(item["name"], dtype_named(item["dtype"]), tuple(item["shape"]))
    kinds = (
        Interface,
        Mixture,
        Port,
        State,
        Room,
        Statement,
        *Edge.__subclasses__(),
        *Guard.__subclasses__(),
    )
    kind = {x.__name__: x for x in kinds}[item["kind"]]
    return kind(**{name: decode(x) for name, x in item.items() if name != "kind"})
