"""The kinds that rearrange elements, number them, or leave them alone."""

import math

from tilewright.frontends.onednn.call import Call, kind
from tilewright.ir.builder import Builder
from tilewright.ir.dtypes import I32
from tilewright.ir.graph import Node, expect
from tilewright.ir.sizes import Size, product


@kind("End")
def end(b: Builder, call: Call) -> list[Node]:
    return []


@kind("Reorder")
def reorder(b: Builder, call: Call) -> Node:
    return call.operands[0]


@kind("StaticTranspose")
def transpose(b: Builder, call: Call) -> Node:
    (x,) = call.operands
    order = call.integers("order") or list(reversed(range(x.rank)))
    expect(len(order) == x.rank, f"{order} is not an order of the axes of {x.type}")
    return b.transpose(x, order)


@kind("StaticReshape")
def reshape(b: Builder, call: Call) -> Node:
    (x,), given, copies = call.operands, call.integers("shape"), call.flag("special_zero")
    valid = given.count(-1) < 2 and not (copies and 0 in given[x.rank :])
    expect(valid, f"{x.type} cannot be reshaped to {given}")
    shape: list[Size] = [x.shape[i] if copies and n == 0 else n for i, n in enumerate(given)]
    if -1 in given:
        others = product(size for size, n in zip(shape, given, strict=True) if n != -1)
        expect(others != 0, f"the -1 of {given} could be any size")
        shape[given.index(-1)] = x.type.count // others
    return b.reshape(x, shape)


@kind("Concat", optional=math.inf)
def concat(b: Builder, call: Call) -> Node:
    return b.concat(call.alike(b, *call.operands), call.axis("axis"))


@kind("GenIndex")
def positions(b: Builder, call: Call) -> Node:
    return b.cast(b.iota(call.operands[0].shape, call.axis("axis")), I32)
