"""Operators that hold subgraphs."""

from collections.abc import Sequence
from functools import partial

import onnx

from tilewright.errors import UnsupportedError
from tilewright.frontends.common.shapes import size_from
from tilewright.frontends.onnx import carrying
from tilewright.frontends.onnx.assumptions import is_known_at_call
from tilewright.frontends.onnx.node import Fork, OnnxNode, Scope
from tilewright.frontends.onnx.registry import operator
from tilewright.frontends.onnx.values import Value, kind_of, mapped
from tilewright.ir import functions as fn
from tilewright.ir.builder import Builder, normal_axis
from tilewright.ir.dtypes import BOOL, I64, extremes
from tilewright.ir.folding import scalar_of
from tilewright.ir.graph import Node, expect
from tilewright.ir.regions import RankError, Region, Trip, loop
from tilewright.ir.sizes import Size, Symbol

MOST_PEELED = 3
"""Ranks must have settled after so many trips of a loop."""


def _run(node: OnnxNode, name: str, scope: Scope, inputs: Sequence[Value] = ()) -> list[Value]:
    """Builds the subgraph in attribute `name`."""
    graph = node.graph(name)
    weights = {x.name for x in graph.initializer}
    names = [x.name for x in graph.input][: len(inputs)]
    others = {x.name for x in graph.input[len(inputs) :]} - weights
    fits = len(names) == len(inputs) and not others
    expect(fits, f"its {name} takes {len(graph.input)} inputs, and is given {len(inputs)}")
    return scope.run(graph, dict(zip(names, inputs, strict=True)))


def _tensors(values: Sequence[Value]) -> list[Node]:
    for x in values:
        expect(isinstance(x, Node), f"its body gives {kind_of(x)}, where numbers are needed")
    return [x for x in values if isinstance(x, Node)]


def _condition(b: Builder, x: Node) -> Node:
    expect(x.dtype == BOOL, f"a condition is {x.type}, not boolean")
    return b.reshape(x, ())


@operator("If")
def if_(b: Builder, node: OnnxNode) -> list[Value]:
    """Where the branches differ in rank or in kind, the code forks, or assumes one of them."""
    condition, scope = _condition(b, node[0]), node.scope

    def case(truth: object, b: Builder) -> list[Value]:
        return _run(node, "then_branch" if truth else "else_branch", scope.nested(b))

    if (known := scope.choices.get(node.identity, scalar_of(condition))) is not None:
        return case(known, b)
    try:
        return carrying.branch(b, condition, partial(case, True), partial(case, False))
    except RankError:
        if scope.forks_left and not is_known_at_call(condition):
            raise Fork(node, condition) from None
        claim = f"node '{node.name}' takes its first branch"
        return case(scope.model.assumed.is_true(b, condition, claim), b)


@operator("Loop")
def loop_(b: Builder, node: OnnxNode) -> list[Value]:
    """The body's condition counts even where the node has none, as in ONNX Runtime."""
    limit = b.reshape(node[0], ()) if node.optional(0) else b.constant(extremes(I64)[1], I64)
    if node.optional(1) and not scalar_of(node[1]):
        limit = b.select(_condition(b, node[1]), limit, 0)
    initial = [node.value(position) for position in range(2, len(node.inputs))]
    kept = _passed_through(node.graph("body"))
    moving = [i for i in range(len(initial)) if i not in kept]

    def all_of(b: Builder, carried: Sequence[Value]) -> list[Value]:
        new = dict(zip(moving, carried, strict=False))
        return [new[i] if i in new else _seen_from(b, x) for i, x in enumerate(initial)]

    def body(b: Builder, counter: Size, carried: Sequence[Value]) -> carrying.Trip:
        inputs = [b.sizes(counter), b.constant(True), *all_of(b, carried)]
        outputs = _run(node, "body", node.scope.nested(b), inputs)
        expect(len(outputs) > len(initial), f"its body has only {len(outputs)} outputs")
        go_on, *items = _tensors([outputs[0], *outputs[1 + len(initial) :]])
        return [outputs[1 + i] for i in moving], items, _condition(b, go_on)

    def trips_from(first: int, limit: Node, carried: Sequence[Value]) -> list[Value]:
        """A trip that gives a value another rank, or fills an empty optional, is peeled off."""
        try:
            trips = size_from(b, limit)
            return carrying.loop(b, trips, carried, lambda b, i, x: body(b, i + first, x))
        except RankError:
            if first == MOST_PEELED:
                raise
        claim = f"node '{node.name}' runs" + f" at least {first + 1} times" * bool(first)
        if not node.scope.model.assumed.is_true(b, b.apply(fn.LT, 0, limit), claim, usually=True):
            unused = Region(b)
            _, items, _ = body(unused, first, [_seen_from(unused, x) for x in carried])
            return [*carried, *(b.full([0] * (x.rank + 1), 0, x.dtype) for x in items)]
        carried, items, go_on = body(b, first, carried)
        results = trips_from(first + 1, b.select(go_on, b.sub(limit, 1), 0), carried)
        stacks = zip(items, _tensors(results[len(carried) :]), strict=True)
        return [*results[: len(carried)], *(_prepended(b, x, stack) for x, stack in stacks)]

    results = trips_from(0, limit, [initial[i] for i in moving])
    return [*all_of(b, results), *results[len(moving) :]]


def _passed_through(body: onnx.GraphProto) -> set[int]:
    """The carried values that no trip changes. Paddle passes every weight so."""
    copies = {(*x.output,): (*x.input,) for x in body.node if x.op_type == "Identity"}
    pairs = enumerate(zip(body.input[2:], body.output[1:], strict=False))
    return {i for i, (old, new) in pairs if (old.name,) in ((new.name,), copies.get((new.name,)))}


def _seen_from(b: Builder, outer: Value) -> Value:
    return mapped(outer, b.capture) if isinstance(b, Region) else outer


def _prepended(b: Builder, item: Node, stack: Node) -> Node:
    """A stack without items has lost their shape."""
    return b.concat([b.unsqueeze(item, [0]), b.reshape(stack, (stack.shape[0], *item.shape))], 0)


@operator("Scan")
def scan(b: Builder, node: OnnxNode) -> list[Node]:
    if node.opset >= 9:
        return _scan(b, node, node.scope, node.operands, "scan_input_directions")
    if node.optional(0):
        raise UnsupportedError("the sequence lengths of opset 8 are not supported")
    batched = [node[position] for position in range(1, len(node.inputs))]

    def one_of_batch(b: Region, row: Symbol, _: list[Node]) -> Trip:
        operands = [b.index(b.capture(x), 0, row) for x in batched]
        return Trip([], _scan(b, node, node.scope.nested(b), operands, "directions"))

    for x in batched:
        b.require_equal(x.shape[0], batched[0].shape[0], "the batch sizes <0> and <1> differ")
    return loop(b, batched[0].shape[0], [], one_of_batch)


def _scan(
    b: Builder, node: OnnxNode, scope: Scope, operands: list[Node], directions: str
) -> list[Node]:
    count = node.integer("num_scan_inputs")
    expect(0 < count <= len(operands), f"it cannot scan {count} of {len(operands)} inputs")
    initial, scanned = operands[:-count], operands[-count:]
    given = zip(scanned, node.integers("scan_input_axes", [0] * count), strict=True)
    axes = [normal_axis(axis, x.rank) for x, axis in given]
    sequences = list(zip(scanned, axes, node.integers(directions, [0] * count), strict=True))
    length = scanned[0].shape[axes[0]]
    for x, axis, _ in sequences:
        b.require_equal(x.shape[axis], length, "the sequences have lengths <0> and <1>")

    def body(b: Region, step: Symbol, carried: list[Node]) -> Trip:
        elements = [
            b.index(b.capture(x), axis, length - 1 - step if backwards else step)
            for x, axis, backwards in sequences
        ]
        outputs = _tensors(_run(node, "body", scope.nested(b), [*carried, *elements]))
        expect(len(outputs) >= len(carried), f"its body has only {len(outputs)} outputs")
        return Trip(outputs[: len(carried)], outputs[len(carried) :])

    results = loop(b, length, initial, body)
    final, stacks = results[: len(initial)], results[len(initial) :]
    placed = zip(
        stacks,
        node.integers("scan_output_axes", [0] * len(stacks)),
        node.integers("scan_output_directions", [0] * len(stacks)),
        strict=True,
    )
    return final + [
        b.move_axis(b.flip(x, 0) if backwards else x, 0, axis) for x, axis, backwards in placed
    ]
