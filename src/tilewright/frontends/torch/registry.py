"""The table of ATen operators that are lowered here. PyTorch decomposes the others into these.

A lowering takes a builder, the `Call`, and then every argument in the order of the operator's
schema, defaults included. Tensors are nodes, and symbolic integers are sizes. What it returns is
cast to the dtype that PyTorch traced, so it may leave a result in its working type.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypeVar

import torch

from tilewright.frontends.torch.storage import Locations
from tilewright.frontends.torch.symbols import Symbols
from tilewright.frontends.torch.tensors import Tensor, element_type
from tilewright.ir import functions as fn
from tilewright.ir.builder import Builder, Operand
from tilewright.ir.dtypes import (
    FLOATS,
    I32,
    I64,
    INTEGERS,
    U8,
    U32,
    U64,
    DType,
    extremes,
    working_type,
)
from tilewright.ir.graph import Node
from tilewright.ir.sizes import Expr, Shape
from tilewright.records import record
from tilewright.runtime.cpu import host_architecture


@record
class Call:
    """A node of the traced graph, which knows the type of its (first) result."""

    node: Any
    symbols: Symbols
    locations: Locations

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
    if x.dtype in FLOATS and dtype in INTEGERS:
        x = _truncated(b, x, dtype)
    return b.cast(x, dtype)


def _truncated(b: Builder, x: Node, dtype: DType) -> Node:
    """A float as the wide integer that eager mode converts it to, before it wraps to `dtype`.

    What overflows even that is up to the CPU: Arm saturates, and x86 gives the lowest value.
    """
    wide = I64 if dtype in (U8, U32, I64, U64) else I32
    x, lowest = b.cast(x, working_type(x.dtype)), extremes(wide)[0]
    whole = b.cast(x, wide)
    if host_architecture() == "x86-64":
        whole = b.select(b.apply(fn.LT, x, -float(lowest)), whole, lowest)
    if dtype == U64:
        return b.select(b.apply(fn.LT, x, 0), b.cast(whole, U64), b.cast(x, U64))
    return whole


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
