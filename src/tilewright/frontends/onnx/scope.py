"""Builds the nodes of an ONNX graph or function, and keeps the value of each name."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import onnx
from onnx import AttributeProto, FunctionProto, NodeProto
from onnx.defs import OpSchema
from onnx.shape_inference import InferenceError

from tilewright.errors import Error
from tilewright.frontends.common.errors import located, require_storable
from tilewright.frontends.onnx import carrying
from tilewright.frontends.onnx.coverage import Definitions, Opsets, domain_of, opsets_of
from tilewright.frontends.onnx.halves import Halves, WideBuilder
from tilewright.frontends.onnx.names import source_name
from tilewright.frontends.onnx.node import Fork, Model, OnnxNode
from tilewright.frontends.onnx.registry import Values
from tilewright.frontends.onnx.sequences import TensorSequence
from tilewright.frontends.onnx.strings import run_on_strings
from tilewright.frontends.onnx.values import Compound, Value, mapped
from tilewright.ir import ops
from tilewright.ir.builder import Builder
from tilewright.ir.dtypes import F16, Array
from tilewright.ir.graph import Graph, Node, expect
from tilewright.ir.regions import RankError, Region

MAX_CALL_DEPTH = 32
MOST_FORKS = 3
"""Each doubles the code for the rest of its subgraph."""


@dataclass(eq=False)
class GraphScope:
    """A `node.Scope`."""

    model: Model
    definitions: Definitions
    graph: Graph
    opsets: Opsets
    outer: GraphScope | None = None
    """Whose names it sees."""
    calling: GraphScope | None = None
    """For a function's body, where the call lies."""
    callers: tuple[OnnxNode, ...] = ()
    """The calls that are being expanded, outermost first."""
    credited: str | None = None
    """The name for all nodes, within a body of ONNX's that the user never saw."""
    region: Region | None = None
    """Set if this scope is a branch or the body of a loop, as opposed to being inlined."""
    halves: Halves = field(default_factory=Halves)
    forks_left: int = 0
    choices: Mapping[Hashable, bool] = field(default_factory=dict)
    _values: dict[str, Value] = field(default_factory=dict, init=False)
    _weights: dict[str, Callable[[], Array]] = field(default_factory=dict, init=False)
    _producers: dict[str, NodeProto] = field(default_factory=dict, init=False)

    def nested(self, b: Builder) -> GraphScope:
        region = b if isinstance(b, Region) and b.graph is not self.graph else None
        return replace(self, graph=b.graph, outer=self, region=region, choices={})

    def regions(self) -> Iterator[Region]:
        scope: GraphScope | None = self
        while scope:
            if scope.region:
                yield scope.region
            scope = scope.outer or scope.calling

    def run(self, proto: onnx.GraphProto, inputs: Mapping[str, Value]) -> list[Value]:
        self.forks_left = MOST_FORKS
        nodes = self._declare(proto, proto.node, inputs)
        return self._finish(nodes, [output.name for output in proto.output])

    def build(
        self, proto: onnx.GraphProto, nodes: Sequence[NodeProto], inputs: Mapping[str, Value]
    ) -> None:
        self._build_all(self._declare(proto, nodes, inputs))

    def _declare(
        self, proto: onnx.GraphProto, nodes: Sequence[NodeProto], inputs: Mapping[str, Value]
    ) -> Sequence[NodeProto]:
        """Gives the nodes that are left to build."""
        file = self.model.file
        self._weights = {x.name: partial(file.array, x) for x in proto.initializer}
        self._weights |= {x.values.name: partial(file.dense, x) for x in proto.sparse_initializer}
        if file.given:
            constants = (x for node in nodes if node.op_type == "Constant" for x in node.output)
            replaced = file.given.keys() & {*self._weights, *constants}
            self._weights |= {name: partial(file.given_array, name) for name in replaced}
            nodes = [node for node in nodes if replaced.isdisjoint(node.output)]
        self._values.update(inputs)
        return nodes

    def _finish(self, nodes: Sequence[NodeProto], wanted: Sequence[str]) -> list[Value]:
        try:
            self._build_all(nodes)
        except Fork as fork:
            rest = [x for x in nodes if any(y and y not in self._values for y in x.output)]
            try:
                self._fork(fork, rest, wanted)
            except RankError:
                self.forks_left = 0
                self._build_all(rest)
        return [self.value(name) for name in wanted]

    def _fork(self, fork: Fork, rest: Sequence[NodeProto], wanted: Sequence[str]) -> None:
        """Builds `rest` once for each branch, as ranks may agree again by its end."""
        late = [name for node in rest for name in node.output if name in wanted]

        def case(truth: bool, b: Builder) -> list[Value]:
            scope = self.nested(b)
            scope.choices = {**self.choices, fork.node.identity: truth}
            scope.forks_left -= 1
            return scope._finish(rest, late)

        self._producers = {}
        b = Builder(self.graph, (fork.node.name,))
        results = carrying.branch(b, fork.condition, partial(case, True), partial(case, False))
        self._values.update(zip(late, results, strict=True))

    def value(self, name: str) -> Value:
        found: Value
        if name in self._producers:  # Some tools leave nodes out of order.
            self._build(self._producers[name])
        if name in self._values:
            return self._values[name]
        if name in self._weights:
            with located(f"tensor '{name}'"):
                found = self.model.constant(Builder(self.graph), self._weights[name]())
        elif self.outer is None:
            raise Error(f"'{name}' is used, but nothing before defines it")
        else:
            found = self.outer.value(name)
            if self.region and isinstance(found, Node) and found in self.model.input_names:
                found = self.model.assumed.in_branch(self.region, self.region.capture(found))
            elif self.region:
                found = mapped(found, self.region.capture)
        self._values[name] = found
        return found

    def inputs_behind(self, node: Node) -> list[str]:
        origins = {inner: outer for x in self.regions() for outer, inner in x.captured.items()}
        seen, pending = set(), [node]
        while pending:
            if (node := pending.pop()) not in seen:
                seen.add(node)
                pending += [origins[node]] if node in origins else self.graph.dependencies(node)
        names = self.model.input_names
        if any(isinstance(x.op, ops.Input) and x not in names and x not in origins for x in seen):
            return []
        return [name for x, name in names.items() if x in seen]

    def _build_all(self, nodes: Sequence[NodeProto]) -> None:
        self._producers = {name: node for node in nodes for name in node.output if name}
        for node in nodes:
            if not self._producers.keys().isdisjoint(node.output):
                self._build(node)

    def _build(self, proto: NodeProto) -> None:
        for output in proto.output:
            self._producers.pop(output, None)
        name = source_name(proto, self.callers[-1].name if self.callers else None, self.credited)
        place = proto.op_type if self.credited else f"node '{name}' ({proto.op_type})"
        with located(place, InferenceError):
            values = [self.value(x) if x else None for x in proto.input]
            inputs = [x if isinstance(x, Node) else None for x in values]
            name.is_half = any(x and x.dtype == F16 for x in inputs)
            compounds = {i: x for i, x in enumerate(values) if isinstance(x, Compound)}
            opset = self.opsets.get(domain_of(proto), 1)
            attributes = dict(self._resolved(proto.attribute))
            node = OnnxNode(
                name, proto.op_type, opset, inputs, proto.output, attributes, self, compounds
            )
            b = self._builder(node)
            results = self._results(b, proto, node)
            results = [results] if isinstance(results, Node | Compound) else results
            for position, output in enumerate(proto.output):
                result = results[position] if position < len(results) else None
                if isinstance(result, Node):
                    require_storable(result)
                    self._values[output] = b.shortened(result)
                elif result is not None:
                    self._values[output] = result
                elif output:
                    raise Error(f"it has no output {position}")

    def _resolved(self, written: Iterable[AttributeProto]) -> Iterator[tuple[str, AttributeProto]]:
        """Within a function, an attribute may refer to one of the call's."""
        given = self.callers[-1].attributes if self.callers else {}
        for attribute in written:
            if not attribute.ref_attr_name:
                yield attribute.name, attribute
            elif attribute.ref_attr_name in given:
                yield attribute.name, given[attribute.ref_attr_name]

    def _results(self, b: Builder, proto: NodeProto, node: OnnxNode) -> Values:
        found = self.definitions.find(proto, self.opsets)
        if isinstance(found, FunctionProto):
            return self._call(found, node, found.attribute_proto, self.credited)
        if isinstance(found, OpSchema):
            defaults = [x.default_value for x in found.attributes.values() if x.default_value.name]
            body = FunctionProto.FromString(_function_body(found, node))
            self.definitions.require_all(body.node, {**self.opsets, **opsets_of(body)})
            return self._call(body, node, defaults, node.name)
        assert found is not None
        return run_on_strings(found, b, node)

    def _builder(self, node: OnnxNode) -> Builder:
        """The casts in a body of ONNX's are not the model's own."""
        op_type = self.callers[-1].op_type if self.credited else node.op_type
        return WideBuilder(self.graph, node.name, op_type, self.halves)

    def _call(
        self,
        function: FunctionProto,
        node: OnnxNode,
        defaults: Iterable[AttributeProto],
        credited: str | None,
    ) -> list[Value | None]:
        expect(len(self.callers) < MAX_CALL_DEPTH, "functions call each other without end")
        extra = any(x is not None for x in _values_of(node)[len(function.input) :])
        expect(not extra, f"it has more inputs than its function's {len(function.input)}")
        call = replace(node, attributes={**{x.name: x for x in defaults}, **node.attributes})
        opsets = {**self.opsets, **opsets_of(function)}
        scope = GraphScope(
            self.model,
            self.definitions,
            self.graph,
            opsets,
            None,
            self,
            (*self.callers, call),
            credited,
            halves=self.halves,
            forks_left=self.forks_left,
            choices=self.choices,
        )
        given = dict(
            zip(function.input, _values_of(node) + [None] * len(function.input), strict=False)
        )
        scope._values = {name: x for name, x in given.items() if x is not None}
        scope._build_all([_without(given.keys() - scope._values, x) for x in function.node])
        return [scope.value(x) if node.wants(i) else None for i, x in enumerate(function.output)]


def _values_of(node: OnnxNode) -> list[Value | None]:
    return [node.compounds.get(i, x) for i, x in enumerate(node.inputs)]


def _without(absent: set[str], node: NodeProto) -> NodeProto:
    """`node`, with the optional inputs that a call left out left out too."""
    if absent.isdisjoint(node.input):
        return node
    copy = NodeProto()
    copy.CopyFrom(node)
    copy.input[:] = ["" if name in absent else name for name in node.input]
    return copy


def _function_body(schema: Any, node: OnnxNode) -> bytes:
    """The newest body that the node's opset allows, or else the oldest that there is."""
    fixed = schema.has_function
    versions = (
        schema.function_opset_versions
        if fixed
        else schema.context_dependent_function_opset_versions
    )
    version = max((v for v in versions if v <= node.opset), default=min(versions))
    if fixed:
        return bytes(schema.get_function_with_opset_version(version))
    names = ["" if x is None else f"input{i}" for i, x in enumerate(_values_of(node))]
    proto = onnx.helper.make_node(node.op_type, names, node.outputs, domain=schema.domain)
    for name, attribute in node.attributes.items():
        proto.attribute.append(attribute)
        proto.attribute[-1].name = name
    types = [_type_proto(x).SerializeToString() for x in _values_of(node)]
    body = schema.get_context_dependent_function_with_opset_version(
        version, proto.SerializeToString(), types
    )
    expect(len(body) > 0, "ONNX does not define it for these inputs and attributes")
    return bytes(body)


def _type_proto(x: Value | None) -> onnx.TypeProto:
    if isinstance(x, TensorSequence):
        code = onnx.helper.np_dtype_to_tensor_dtype(x.dtype)
        return onnx.helper.make_sequence_type_proto(onnx.helper.make_tensor_type_proto(code, None))
    if not isinstance(x, Node):
        return onnx.TypeProto()
    shape = [size if isinstance(size, int) else str(size) for size in x.shape]
    return onnx.helper.make_tensor_type_proto(onnx.helper.np_dtype_to_tensor_dtype(x.dtype), shape)
