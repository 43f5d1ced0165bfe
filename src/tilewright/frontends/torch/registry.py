"""The table of ATen operators that are lowered here. PyTorch decomposes the others into these.

A lowering takes a builder, the `Call`, and then every argument in the order of the operator's
schema, defaults included. Tensors are nodes, and symbolic integers are sizes. What it returns is
cast to the dtype that PyTorch traced, so it may leave a result in its working type.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

import torch

from tilewright.frontends.torch.symbols import Symbols
from tilewright.frontends.torch.tensors import Tensor, element_type
from tilewright.ir.builder import Builder, Operand
from tilewright.ir.dtypes import DType, working_type
from tilewright.ir.graph import Node
from tilewright.ir.sizes import Expr, Shape


@dataclass(frozen=True)
class Call:
    """A node of the traced graph, which knows the type of its (first) result."""

    node: Any
    symbols: Symbols

    @property
    def name(self) -> str:
        return str(self.node.target.overloadpacket.__name__)

    @property
    def result(self) -> Tensor:
        value = self.node.meta["val"]
        return value[0] if isinstance(value, list | tuple) else value

    @property
    def dtype(self) -> DType:
        return element_type(self.result.dtype)

    @property
    def working_type(self) -> DType:
        return working_type(self.dtype)

    @property
    def shape(self) -> Shape:
        return tuple(map(self.symbols.size, self.result.shape))

    def traced(self, position: int) -> Any:
        """An argument as tracing saw it."""
        argument = self.node.args[position]
        return argument.meta["val"] if isinstance(argument, torch.fx.Node) else argument


def typed(b: Builder, x: Operand, dtype: DType) -> Node:
    """A tensor or a number as `dtype`. An integer that does not fit wraps, as in PyTorch."""
    if not isinstance(x, Node):
        x = b.sizes(x) if isinstance(x, Expr) else b.constant(x)
    return b.cast(x, dtype)


Lowering: TypeAlias = Callable[..., Node | Sequence[Node] | None]
LoweringT = TypeVar("LoweringT", bound=Lowering)

LOWERINGS: dict[str, Lowering] = {}


def lowers(*names: str) -> Callable[[LoweringT], LoweringT]:
    """Registers a function for one overload, as `max.dim`, or for all the others, as `max`."""

    def register(function: LoweringT) -> LoweringT:
        assert LOWERINGS.keys().isdisjoint(names), f"one of {names} is defined twice"
        LOWERINGS.update(dict.fromkeys(names, function))
        return function

    return register


def lowering_of(target: Any) -> Lowering | None:
    if not isinstance(target, torch._ops.OpOverload):
        return None
    overload = str(target).removeprefix("aten.")
    return LOWERINGS.get(overload) or LOWERINGS.get(overload.rpartition(".")[0])
