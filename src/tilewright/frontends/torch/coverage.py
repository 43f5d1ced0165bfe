"""Which nodes of a graph cannot be read, as far as their operators and types show."""

import operator
from collections.abc import Iterable
from typing import Any

import torch

from tilewright.errors import UnsupportedError
from tilewright.frontends.torch.places import place_of
from tilewright.frontends.torch.registry import lowering_of
from tilewright.frontends.torch.tensors import element_type, require_dense
from tilewright.records import record


@record
class Refusal:
    operator: str
    reason: str
    """It starts with the node's place."""


def refusal_of(node: Any) -> Refusal | None:
    if not lowering_of(node.target):
        return Refusal(str(node.target), place_of(node))
    try:
        for value in (x.meta.get("val") for x in (*node.all_input_nodes, node)):
            for tensor in value if isinstance(value, list | tuple) else [value]:
                if isinstance(tensor, torch.Tensor):
                    require_dense(tensor)
                    element_type(tensor.dtype)
    except UnsupportedError as error:
        return Refusal(str(node.target), f"{place_of(node)}: {error}")
    return None


class RefusedError(UnsupportedError):
    """It names each operator once."""

    operators: frozenset[str]


def unsupported(refusals: Iterable[Refusal]) -> RefusedError:
    reasons = {x.operator: x.reason for x in refusals}
    listed = "; ".join(f"{name} at {reason}" for name, reason in reasons.items())
    error = RefusedError(f"these operators are not supported: {listed}")
    error.operators = frozenset(reasons)
    return error


def require_lowerings(graph: Any) -> None:
    """Python's arithmetic on sizes needs none, as tracing records what it comes to."""
    calls = (x for x in graph.nodes if x.op == "call_function" and x.target is not operator.getitem)
    if missing := [x for x in calls if not (lowering_of(x.target) or is_number(x))]:
        raise unsupported(Refusal(str(x.target), place_of(x)) for x in missing)


def is_number(node: Any) -> bool:
    numbers = (int, float, torch.SymInt, torch.SymFloat, torch.SymBool)
    return isinstance(node.meta.get("val"), numbers)
