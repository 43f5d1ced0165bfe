"""Has AOTAutograd trace Dynamo's graph sooner, and closer to what eager mode does."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import torch
from torch._inductor import config
from torch._subclasses import FakeTensor
from torch.nn.functional import dropout, linear
from torch.utils._pytree import tree_leaves

from tilewright.frontends.torch.expansions import decompositions
from tilewright.frontends.torch.tensors import Tensor

_UNIQUE = torch.ops.aten.unique_dim.default, torch.ops.aten.unique_consecutive.default


@cache
def expansions() -> dict[Any, Any]:
    """The table takes longer to make than a small graph does to trace."""
    table = {target: partial(_unless_complex, x) for target, x in decompositions().items()}
    return table | {x: partial(_along_first_axis, x) for x in _UNIQUE}


def _along_first_axis(unique: Any, x: Tensor, *args: Any) -> Any:
    """Eager mode moves the axis there and back, which a trace would not show in the strides."""
    named = dict(zip((a.name for a in unique._schema.arguments[1:]), args, strict=False))
    axis = named.get("dim")
    if not axis or (axis < 0 and unique is _UNIQUE[1]):  # Dynamo gets the rank wrong there.
        return NotImplemented
    values, *rest = unique(x.movedim(axis, 0), **named | {"dim": 0})
    return values.movedim(0, axis), *rest


def _unless_complex(expand: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Its pieces would run in eager mode too, where the operator itself is faster and exact."""
    if any(isinstance(x, torch.Tensor) and x.is_complex() for x in tree_leaves(args)):
        return NotImplemented
    return expand(*args, **kwargs)


def _shape_of_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return x.new_empty((*x.shape[:-1], weight.shape[0]))


# PyTorch would expand `linear` to four operators, and infer the shape of each of them twice.
_LIBRARY = torch.library.Library("tilewright", "FRAGMENT")
_LIBRARY.define("linear(Tensor input, Tensor weight, Tensor? bias=None) -> Tensor")
_LIBRARY.impl("linear", linear, "CompositeExplicitAutograd")
torch.library.register_fake("tilewright::linear", _shape_of_linear, lib=_LIBRARY)


def _is_plain(node: Any) -> bool:
    """Not so under autocast or `vmap`, with gradients, or for a subclass of tensors."""
    result, *operands = (x.meta.get("example_value") for x in (node, *node.all_input_nodes))
    return (
        all(type(x) is FakeTensor and x.dtype == result.dtype for x in (result, *operands))
        and all(x.layout == torch.strided for x in operands)
        and not (result.requires_grad or node.kwargs)
        and node.args[1].meta["example_value"].ndim == 2
    )


def _dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """Tracing would copy the input where it drops nothing, and draw numbers where it drops all."""
    if not training or p == 0:
        return input
    if p == 1:
        return input.mul_(0) if inplace else input * 0
    return dropout(input, p, training, inplace)


@contextmanager
def prepared(graph: Any) -> Iterator[None]:
    """The graph is afterwards as it was, so that eager mode can still run it."""
    stand_ins = dict.fromkeys(graph.find_nodes(op="call_function", target=dropout), _dropout)
    if not any("dual" in str(node.target) for node in graph.nodes):  # Forward-mode gradients.
        products = filter(_is_plain, graph.find_nodes(op="call_function", target=linear))
        stand_ins |= dict.fromkeys(products, torch.ops.tilewright.linear.default)
    targets = {node: node.target for node in stand_ins}
    try:
        for node, stand_in in stand_ins.items():
            node.target = stand_in
        with config.patch(fallback_random=True):  # Or random numbers that go unused are not drawn.
            yield
    finally:
        for node, target in targets.items():
            node.target = target
