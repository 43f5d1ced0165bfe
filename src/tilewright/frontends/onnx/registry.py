"""The table of operators that are written here, as opposed to expanded from a function body.

A file of operators is imported when a model first uses one of them. `operators/families.txt`, which
`scripts/generate_operators.py` writes, says which file that is.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from importlib import import_module
from pathlib import Path
from typing import TypeAlias, TypeVar

from tilewright.frontends.onnx.node import OnnxNode
from tilewright.frontends.onnx.values import Value
from tilewright.ir.builder import Builder
from tilewright.ir.graph import Node

Results: TypeAlias = Node | Sequence[Node | None]
"""In the operator's order. Those that the node does not ask for may be None, or left off."""

Values: TypeAlias = Value | Sequence[Value | None]
"""The results of an operator that may give more than tensors of numbers."""

Operator: TypeAlias = Callable[[Builder, OnnxNode], Values]
OperatorT = TypeVar("OperatorT", bound=Operator)

FAMILIES = Path(__file__).parent / "operators" / "families.txt"
"""Each line holds a file's name, and then operators as `domain:name`."""

IMPORTED: dict[tuple[str, str], Operator] = {}


class _Operators(Mapping[tuple[str, str], Operator]):
    def __init__(self) -> None:
        self._families = {
            (domain, name): family
            for family, *operators in map(str.split, FAMILIES.read_text().splitlines())
            for domain, _, name in (x.rpartition(":") for x in operators)
        }

    def __getitem__(self, key: tuple[str, str]) -> Operator:
        if key not in IMPORTED:
            import_module(f"{__package__}.operators.{self._families[key]}")
        return IMPORTED[key]

    def __iter__(self) -> Iterator[tuple[str, str]]:
        return iter(self._families)

    def __len__(self) -> int:
        return len(self._families)


OPERATORS = _Operators()
"""By domain and name. ONNX's own domain is the empty string."""


def operator(*names: str, domain: str = "") -> Callable[[OperatorT], OperatorT]:
    """Registers a function as the meaning of these operators, at every opset."""

    def register(function: OperatorT) -> OperatorT:
        for name in names:
            assert (domain, name) not in IMPORTED, f"{name} is defined twice"
            IMPORTED[domain, name] = function
        return function

    return register
