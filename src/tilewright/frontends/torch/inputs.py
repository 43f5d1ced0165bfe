"""The inputs of the program that a traced graph becomes, and how a call's arguments fill them.

A tensor is declared as it lies in memory, so that it is never copied: permuted to `memory_order`,
or if it has gaps, as the vector that `spanned` gives.
"""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from tilewright.frontends.signature import Declared
from tilewright.frontends.torch.places import located
from tilewright.frontends.torch.storage import root_of, strided_nodes
from tilewright.frontends.torch.tensors import (
    as_array,
    element_type,
    memory_order,
    require_dense,
    spanned,
    whole_storage,
)
from tilewright.ir.dtypes import BOOL, F64, I64, Array, DType
from tilewright.records import record


@record
class Input:
    position: int
    """Of the argument that it comes from."""
    dtype: DType
    shape: Declared
    fetch: Callable[[Any], Array]


def inputs_of(graph: Any) -> dict[str, Input]:
    """The tensors, and those numbers that are not the size of one, named after their placeholders.

    `as_strided` can reach all of its operand's storage, so there `x.storage` and `x.offset` join.
    """
    placeholders = list(enumerate(graph.find_nodes(op="placeholder")))
    exposed = {root_of(node.args[0]) for node in strided_nodes(graph)}
    inputs: dict[str, Input] = {}
    for position, node in placeholders:
        if isinstance(node.meta.get("val"), torch.Tensor):
            with located(node):
                inputs.update(_tensor_inputs(node, position, node in exposed))
    named = {size for x in inputs.values() for size in x.shape or ()}
    number_types = {torch.SymFloat: F64, torch.SymInt: I64, torch.SymBool: BOOL}
    for position, node in placeholders:
        value = node.meta.get("val")
        if type(value) in number_types and str(value) not in named:
            inputs[node.name] = Input(position, number_types[type(value)], (), np.asarray)
    return inputs


def _tensor_inputs(node: Any, position: int, exposed: bool) -> Iterator[tuple[str, Input]]:
    traced = node.meta["val"]
    require_dense(traced)
    dtype, order = element_type(traced.dtype), memory_order(traced)
    if order is None:
        yield node.name, Input(position, dtype, [None], lambda x: as_array(spanned(x)))
    else:
        # A size prints as a number, a symbol or a formula, and equal ones print alike.
        names = [str(traced.shape[axis]) for axis in order]
        shape = [int(name) if name.isdigit() else name for name in names]
        yield node.name, Input(position, dtype, shape, lambda x: as_array(x).transpose(order))
    if exposed:
        storage = Input(position, dtype, [None], lambda x: as_array(whole_storage(x)))
        offset = Input(position, I64, (), lambda x: np.asarray(x.storage_offset()))
        yield from ((f"{node.name}.storage", storage), (f"{node.name}.offset", offset))
