"""What a model calls its nodes, whether or not a program needs them."""

import re
from collections.abc import Iterable, Iterator

from onnx import FunctionProto, NodeProto

from tilewright.frontends.onnx.coverage import Definitions, name_of
from tilewright.ir.origins import SourceName, module_of

_NAME_SCOPES = "pkg.torch.onnx.name_scopes"
_LAST_MODULE = re.compile(r"'([^']*)', '[^']*'\]$")


def source_name(node: NodeProto, caller: str | None, credited: str | None = None) -> SourceName:
    """`caller` is the node that called the function that this one lies in."""
    name = SourceName(credited or (f"{caller}/" if caller else "") + name_of(node))
    name.module = module_of(caller or "")
    # PyTorch's exporter lists the paths of the modules around a node, and then its name.
    for entry in node.metadata_props:
        if entry.key == _NAME_SCOPES and (found := _LAST_MODULE.search(str(entry.value))):
            name.module = found[1]
    return name


def source_names(
    nodes: Iterable[NodeProto],
    definitions: Definitions,
    caller: str | None = None,
    within: tuple[FunctionProto, ...] = (),
) -> Iterator[SourceName]:
    """With those in branches, loops and functions."""
    for node in nodes:
        yield (name := source_name(node, caller))
        if (function := definitions.local(node)) and not any(function is x for x in within):
            yield from source_names(function.node, definitions, name, (*within, function))
        for attribute in node.attribute:
            yield from source_names(attribute.g.node, definitions, caller, within)
