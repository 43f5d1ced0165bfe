"""Finds each node's definition, and names at once all the operators that have none."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeAlias

import onnx
from onnx import FunctionProto, NodeProto
from onnx.defs import OpSchema

from tilewright.errors import UnsupportedError
from tilewright.frontends.onnx.registry import OPERATORS, Operator
from tilewright.options import Function

Opsets: TypeAlias = Mapping[str, int]
"""The version of each domain."""

NEWEST_OPSET = onnx.defs.onnx_opset_version()

FIRST_MODERN_OPSET = 7
"""Before it, some operators had other forms."""


def domain_of(item: NodeProto | FunctionProto | onnx.OperatorSetIdProto) -> str:
    return "" if item.domain == "ai.onnx" else _text(item.domain)


def opsets_of(owner: onnx.ModelProto | FunctionProto) -> Opsets:
    return {domain_of(entry): entry.version for entry in owner.opset_import}


def name_of(node: NodeProto) -> str:
    """A node without a name goes by its first output's."""
    return _text(node.name or next(filter(None, node.output), node.op_type))


def _text(name: str | bytes) -> str:
    """Protobuf gives a string that is not UTF-8 as bytes."""
    return name if isinstance(name, str) else name.decode(errors="backslashreplace")


def expandable_schema(domain: str, name: str, version: int) -> OpSchema | None:
    """ONNX's definition of an operator, if that has a function body."""
    if not onnx.defs.has(name, version, domain):
        return None
    schema: Any = onnx.defs.get_schema(name, version, domain)  # Its type stubs are incomplete.
    return schema if schema.has_function or schema.has_context_dependent_function else None


class Definitions:
    def __init__(self, model: onnx.ModelProto, given: Iterable[Function] = ()) -> None:
        """The functions that are `given` come before the model's own, and before operators."""
        functions = [*model.functions, *(FunctionProto.FromString(x.data) for x in given)]
        self._local = {(domain_of(f), f.name, f.overload): f for f in functions}

    def local(self, node: NodeProto) -> FunctionProto | None:
        """The function that the node calls."""
        return self._local.get((domain_of(node), _text(node.op_type), node.overload))

    def find(self, node: NodeProto, opsets: Opsets) -> Operator | FunctionProto | OpSchema | None:
        domain, name = domain_of(node), _text(node.op_type)
        version = opsets.get(domain, 1)
        if not domain and version > NEWEST_OPSET:
            raise UnsupportedError(
                f"it uses opset {version}, and the newest known is {NEWEST_OPSET}"
            )
        local = self.local(node)
        if not local and (written := OPERATORS.get((domain, name))):
            if domain or version >= FIRST_MODERN_OPSET:
                return written
            from tilewright.frontends.onnx.operators.legacy import upgraded

            return upgraded(name, version, written)
        return local or expandable_schema(domain, name, version)

    def require_all(self, nodes: Iterable[NodeProto], opsets: Opsets) -> None:
        missing: dict[str, list[str]] = {}
        for node in self._undefined(nodes, opsets, set()):
            qualified = ".".join(filter(None, [domain_of(node), _text(node.op_type)]))
            missing.setdefault(qualified, []).append(name_of(node))
        listed = [
            f"{operator} (node '{first}'{f' and {len(others)} more' if others else ''})"
            for operator, (first, *others) in sorted(missing.items())
        ]
        if listed:
            raise UnsupportedError(f"unsupported operators: {', '.join(listed)}")

    def _undefined(
        self, nodes: Iterable[NodeProto], opsets: Opsets, visited: set[int]
    ) -> Iterator[NodeProto]:
        for node in nodes:
            found = self.find(node, opsets)
            if found is None:
                yield node
            elif isinstance(found, FunctionProto) and id(found) not in visited:
                visited.add(id(found))
                yield from self._undefined(found.node, {**opsets, **opsets_of(found)}, visited)
            for attribute in node.attribute:
                if attribute.HasField("g"):
                    yield from self._undefined(attribute.g.node, opsets, visited)
