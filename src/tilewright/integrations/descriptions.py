"""What a session says of its model, in ONNX Runtime's classes."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from tilewright.runtime.executable import ANY_RANK, Port

Size: TypeAlias = int | str | None


@dataclass(frozen=True)
class NodeArg:
    """An input or output. A size is a number, a name or a formula, or None if it is nameless."""

    name: str
    type: str
    shape: list[Size]


@dataclass(frozen=True)
class ModelMetadata:
    custom_metadata_map: dict[str, str]
    producer_name: str = ""
    graph_name: str = ""
    graph_description: str = ""
    domain: str = ""
    description: str = ""
    version: int = 0


def node_arg(
    port: Port, declared: Sequence[Size], names: Collection[str], fixed: Mapping[str, int]
) -> NodeArg:
    """Only a tensor of known rank has sizes. A number that is known beats a declared size.

    `names` are those of the inputs' sizes, of which the options have `fixed` some.
    """

    def merged(inferred: Size, stated: Size) -> Size:
        return (
            inferred if isinstance(inferred, int) or (inferred in names and not stated) else stated
        )

    if "seq(" in port.type or "map(" in port.type:
        return NodeArg(port.spec.name, port.type, [])
    sizes = [None if "?" in str(size) else size for size in port.spec.shape]
    if port.spec.shape == ANY_RANK:
        sizes = list(declared)
    elif len(declared) == len(sizes):
        sizes = list(map(merged, sizes, declared))
    return NodeArg(port.spec.name, port.type, [fixed.get(str(x), x) for x in sizes])
