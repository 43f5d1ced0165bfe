"""What an operator sees of its node: operands that are already built, and typed attributes.

A getter without a default reads something that the node must have, and raises `Error` otherwise.
"""

from __future__ import annotations

from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import field
from itertools import count
from typing import Any, Protocol, TypeVar

import numpy as np
import onnx
from onnx import AttributeProto

from tilewright.errors import Error, UnsupportedError
from tilewright.frontends.onnx.assumptions import Assumptions
from tilewright.frontends.onnx.files import ModelFile, element_type
from tilewright.frontends.onnx.values import Compound, Text, Value, kind_of
from tilewright.frontends.values import ValuesNeededError
from tilewright.ir.builder import Builder, normal_axis
from tilewright.ir.dtypes import I64, INTEGERS, Array, DType
from tilewright.ir.folding import constant_of
from tilewright.ir.graph import Graph, Node, expect
from tilewright.ir.regions import Region
from tilewright.ir.sizes import Size
from tilewright.records import record

CompoundT = TypeVar("CompoundT", bound=Compound)


@record
class Model:
    """What all scopes of one reading share."""

    file: ModelFile
    input_names: Mapping[Node, str]
    assumed: Assumptions
    state: frozenset[Node] = frozenset()
    """The inputs that a stream feeds."""
    streams: Iterator[int] = field(default_factory=count)
    """Numbers the draws of random tensors."""
    vocabulary: dict[str, int] = field(default_factory=dict)
    """The code of each string that the model mentions."""

    def codes(self, strings: Array) -> Array:
        words = map(_decoded, strings.flat)
        codes = [self.vocabulary.setdefault(word, len(self.vocabulary)) for word in words]
        return np.array(codes, I64).reshape(strings.shape)

    def constant(self, b: Builder, array: Array) -> Node | Text:
        """An array of objects holds strings."""
        return Text(b.constant(self.codes(array))) if array.dtype == object else b.constant(array)


class Fork(Exception):
    """An `If` whose branches differ in rank asks for the rest of its subgraph to join each."""

    def __init__(self, node: OnnxNode, condition: Node) -> None:
        self.node, self.condition = node, condition


class Scope(Protocol):
    """The graph or function that a node lies in."""

    model: Model
    graph: Graph
    forks_left: int
    """How many more times a `Fork` may be raised within it."""
    choices: Mapping[Hashable, bool]
    """After a fork: the branch that the `If` with this `identity` takes here."""

    def nested(self, b: Builder) -> Scope:
        """A scope for a subgraph, which is inlined if `b` builds this scope's graph."""

    def run(self, proto: onnx.GraphProto, inputs: Mapping[str, Value]) -> list[Value]:
        """Builds `proto` on these inputs, and returns its outputs."""

    def regions(self) -> Iterable[Region]:
        """Those that this scope lies within, innermost first."""

    def inputs_behind(self, node: Node) -> list[str]:
        """The model's inputs whose values would make `node` a constant. Empty if none would."""


@record
class OnnxNode:
    name: str
    op_type: str
    opset: int
    """The version of the operator's domain."""
    inputs: Sequence[Node | None]
    outputs: Sequence[str]
    """Their names, which are empty for those that are not asked for."""
    attributes: Mapping[str, AttributeProto]
    scope: Scope
    compounds: Mapping[int, Compound] = field(default_factory=dict)
    """By position, the operands that are no tensors of numbers. In `inputs` they are None."""

    @property
    def identity(self) -> Hashable:
        """Within its graph, where names may repeat."""
        return self.name, *self.outputs

    # Operands and results

    def __getitem__(self, position: int) -> Node:
        operand = self.optional(position)
        if operand is None:
            raise Error(f"input {position} is missing")
        return operand

    def value(self, position: int) -> Value:
        return self.compounds[position] if position in self.compounds else self[position]

    def compound(self, position: int, kind: type[CompoundT], wanted: str) -> CompoundT:
        if not isinstance(value := self.value(position), kind):
            raise Error(f"input {position} is {kind_of(value)}, not {wanted}")
        return value

    def optional(self, position: int) -> Node | None:
        if position in self.compounds:
            # Many operators are defined for strings too.
            kind = UnsupportedError if isinstance(self.compounds[position], Text) else Error
            raise kind(f"input {position} is {self.compounds[position].kind}, and cannot be")
        return self.inputs[position] if position < len(self.inputs) else None

    @property
    def operands(self) -> list[Node]:
        """All the inputs, for an operator that needs at least one and has no optional one."""
        return [self[position] for position in range(max(len(self.inputs), 1))]

    def wants(self, position: int) -> bool:
        return position < len(self.outputs) and self.outputs[position] != ""

    def constant(self, position: int) -> Array:
        """The value of an operand that must be known now, as it decides axes or a rank."""
        value = constant_of(self[position])
        if value is None:
            raise self.values_needed(position)
        return value

    def values_needed(self, position: int) -> UnsupportedError:
        problem = f"input {position} must be known at compile time"
        if names := self.scope.inputs_behind(self[position]):
            return ValuesNeededError(f"{problem}, but depends on the model's inputs {names}", names)
        return UnsupportedError(f"{problem}, but is computed during the run")

    def known_ints(self, position: int, attribute: str = "") -> list[int] | None:
        """A `constant` operand, or the attribute that older opsets have in its place."""
        if self.optional(position) is None:
            return self.integers(attribute) if attribute in self.attributes else None
        expect(self[position].dtype in INTEGERS, f"input {position} does not hold integers")
        return [int(value) for value in self.constant(position).flat]

    def sizes(self, position: int, attribute: str = "") -> list[Size]:
        """As `known_ints`, but required, and only the number of elements must be known now."""
        if self.optional(position) is None and attribute in self.attributes:
            return list(self.integers(attribute))
        if not isinstance(self[position].type.count, int):
            raise self.values_needed(position)
        return Builder(self.scope.graph, (self.name,)).read_sizes(self[position])

    # Attributes

    def _attribute(self, name: str, kind: int, default: Any = None) -> Any:
        found = self.attributes.get(name)
        if found is None:
            expect(default is not None, f"attribute '{name}' is missing")
            return default
        if found.type != kind:
            wanted = AttributeProto.AttributeType.Name(kind)
            raise Error(f"attribute '{name}' is not of type {wanted}")
        return onnx.helper.get_attribute_value(found)

    def integer(self, name: str, default: int | None = None) -> int:
        return int(self._attribute(name, AttributeProto.INT, default))

    def integers(self, name: str, default: Sequence[int] | None = None) -> list[int]:
        return list(self._attribute(name, AttributeProto.INTS, default))

    def flag(self, name: str, default: bool = False) -> bool:
        return self.integer(name, default) != 0

    def axis(self, default: int | None = None) -> int:
        """The attribute `axis`, as an axis of the first operand that is not negative."""
        return normal_axis(self.integer("axis", default), self[0].rank)

    def real(self, name: str, default: float | None = None) -> float:
        return float(self._attribute(name, AttributeProto.FLOAT, default))

    def reals(self, name: str, default: Sequence[float] | None = None) -> list[float]:
        return list(self._attribute(name, AttributeProto.FLOATS, default))

    def text(self, name: str, default: str | None = None) -> str:
        return _decoded(self._attribute(name, AttributeProto.STRING, default))

    def texts(self, name: str, default: Sequence[str] | None = None) -> list[str]:
        return list(map(_decoded, self._attribute(name, AttributeProto.STRINGS, default)))

    def choice(self, name: str, choices: Collection[str]) -> str:
        """One of `choices`, and by default the first."""
        chosen = self.text(name, next(iter(choices)))
        expect(chosen in choices, f"attribute '{name}' is '{chosen}', not one of {list(choices)}")
        return chosen

    def dtype(self, name: str, default: DType | None = None) -> DType:
        if default is not None and name not in self.attributes:
            return default
        return element_type(self.integer(name))

    def tensor(self, name: str) -> Array:
        return self.scope.model.file.array(self._attribute(name, AttributeProto.TENSOR))

    def type_proto(self, name: str) -> onnx.TypeProto:
        type: onnx.TypeProto = self._attribute(name, AttributeProto.TYPE_PROTO)
        return type

    def graph(self, name: str) -> onnx.GraphProto:
        """A subgraph, to be built with `scope.nested(...).run`."""
        graph: onnx.GraphProto = self._attribute(name, AttributeProto.GRAPH)
        return graph


def _decoded(text: str | bytes) -> str:
    return text.decode(errors="replace") if isinstance(text, bytes) else text
