"""Operators that make a tensor from numbers, or a number from a tensor, and assertions."""

from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes

from tilewright.errors import UnsupportedError
from tilewright.frontends.torch.registry import Call, lowers, typed
from tilewright.ir.builder import Builder, Operand
from tilewright.ir.dtypes import BOOL, F64, FLOATS, I64
from tilewright.ir.graph import Node


@lowers("full", "full_like", "fill.Scalar")
def full(b: Builder, call: Call, like: Any, value: Operand, *_: Any) -> Node:
    return b.broadcast(typed(b, value, call.dtype), call.shape)


@lowers("empty", "empty_strided", "empty_permuted")
def empty(b: Builder, call: Call, *_: Any) -> Node:
    return b.full(call.shape, 0, call.dtype)


@lowers("scalar_tensor")
def scalar_tensor(b: Builder, call: Call, value: Operand, *_: Any) -> Node:
    return typed(b, value, call.dtype)


@lowers("arange.start_step")
def arange(b: Builder, call: Call, start: Operand, end: Operand, step: Operand, *_: Any) -> Node:
    dtype = F64 if call.dtype in FLOATS else I64
    steps = b.mul(b.cast(b.iota(call.shape, 0), dtype), typed(b, step, dtype))
    return b.add(steps, typed(b, start, dtype))


@lowers("linspace.default")
def spaced_integers(b: Builder, call: Call, *numbers: Any) -> Node:
    """Whether eager mode truncates a point to the integer below depends on its CPU's rounding."""
    if not all(isinstance(x, int | float) for x in numbers[:3]):
        raise UnsupportedError("evenly spaced integers need fixed ends and a fixed count")
    with _disable_current_modes():
        return b.constant(torch.linspace(*numbers[:3], dtype=call.result.dtype).numpy())


@lowers("prims.iota")
def iota(b: Builder, call: Call, length: Operand, start: Operand, step: Operand, *_: Any) -> Node:
    return arange(b, call, start, length, step)


@lowers("_local_scalar_dense")
def item(b: Builder, call: Call, x: Node) -> None:
    x = b.reshape(x, ())
    if isinstance(call.result, torch.SymFloat):
        call.symbols.define(call.result, b.cast(x, F64))
    elif isinstance(call.result, torch.SymInt):
        call.symbols.define(call.result, b.read_sizes(x)[0])


@lowers("_assert_scalar")
def assert_scalar(b: Builder, call: Call, condition: Any, problem: str) -> None:
    if isinstance(condition, torch.SymBool):
        call.symbols.require(condition, problem)
    elif not condition:
        raise UnsupportedError(f"an assertion always fails: {problem}")


@lowers("_assert_async")
def assert_tensor(b: Builder, call: Call, x: Node, problem: str = "an assertion failed") -> None:
    (holds,) = b.read_sizes(b.cast(b.cast(x, BOOL), I64))
    b.require_at_most(1, holds, problem)


@lowers("_assert_tensor_metadata", "sym_constrain_range_for_size")
def hint(b: Builder, call: Call, *_: Any) -> None:
    """These inform tracing, which is over."""
