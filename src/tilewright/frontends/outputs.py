"""The `outputs` and `state` options: which values of a model are wanted, and which part of each."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from difflib import get_close_matches
from fnmatch import fnmatchcase
from types import EllipsisType
from typing import TypeAlias

from tilewright.errors import Error
from tilewright.frontends.common.errors import located
from tilewright.ir.builder import Builder
from tilewright.ir.graph import Node, expect
from tilewright.ir.program import Program
from tilewright.ir.sizes import MAX_SIZE, Size, ceil_div, maximum, minimum
from tilewright.options import Options, StatePairs

Subscript: TypeAlias = tuple[int | slice | EllipsisType, ...]
"""A NumPy index. An empty one keeps everything."""

_NUMBER = r"\s*([-+]?[0-9]{1,30})?\s*"
_RANGE = re.compile(f"{_NUMBER}:{_NUMBER}(?::{_NUMBER})?")
_MOST_LISTED = 6


def resolve(
    requests: Sequence[str], outputs: Sequence[str], inner: Collection[str] = ()
) -> dict[str, Subscript]:
    """The wanted names in order. `inner` has those of the other values that can be tapped."""
    names = dict.fromkeys([*outputs, *inner])
    wanted: dict[str, Subscript] = {}
    for request in requests:
        with located(f"outputs: {request!r}"):
            for name, subscript in _matches(request, outputs, names).items():
                expect(name not in wanted, f"'{name}' is asked for twice")
                wanted[name] = subscript
    return wanted


def _matches(request: str, outputs: Sequence[str], names: Collection[str]) -> dict[str, Subscript]:
    if request in names:
        return {request: ()}
    pattern = re.sub(r"[\[?]", r"[\g<0>]", request)
    if matched := [name for name in outputs if fnmatchcase(name, pattern)]:
        return dict.fromkeys(matched, ())
    stem, bracket, index = request.rpartition("[")
    name = stem if bracket and index.endswith("]") else request
    if name in names:
        return {name: tuple(map(_item, index[:-1].strip().removesuffix(",").split(",")))}
    problem = "no output matches it" if "*" in request else "the model has no value of that name"
    if near := get_close_matches(name, names):
        raise Error(f"{problem}. Did you mean {' or '.join(map(repr, near))}?")
    listed = [*map(repr, outputs[:_MOST_LISTED]), *["…"] * (len(outputs) > _MOST_LISTED)]
    raise Error(f"{problem}. Its outputs are {', '.join(listed)}")


def _item(text: str) -> int | slice | EllipsisType:
    text = text.strip()
    if text == "...":
        return ...
    if text and re.fullmatch(_NUMBER, text):
        return int(text)
    found = _RANGE.fullmatch(text)
    if found is None:
        raise Error(f"an index holds integers, ranges and '...', not {text!r}")
    start, stop, step = (x and max(-MAX_SIZE, min(int(x), MAX_SIZE)) for x in found.groups())
    expect(step != 0, "a step is 0")
    return slice(start, stop, step)


def subscripted(
    b: Builder, values: Mapping[str, Node], wanted: Mapping[str, Subscript]
) -> dict[str, Node]:
    """Each of `values`, indexed as NumPy would."""
    by_axis = {}
    # What an integer requires of a size simplifies the ranges along it, so those checks come first.
    for name, x in values.items():
        with located(f"outputs: '{name}'"):
            by_axis[name] = _for_each_axis(wanted[name], x)
            for axis, item in enumerate(by_axis[name]):
                if isinstance(item, int):
                    problem = f"index {item} is out of range for axis {axis} of '{name}'"
                    needed = min(max(item + 1, -item), 1 << 62)
                    b.require_at_most(needed, x.shape[axis], f"{problem}, which has size <1>")
    return {name: _part(b, x, by_axis[name]) for name, x in values.items()}


def _for_each_axis(subscript: Subscript, x: Node) -> list[int | slice]:
    items = [item for item in subscript if item is not ...]
    expect(len(subscript) - len(items) <= 1, "an index may hold '...' only once")
    expect(len(items) <= x.rank, f"it is {x.type}, which cannot take {len(items)} indices")
    gap = subscript.index(...) if ... in subscript else len(items)
    return [*items[:gap], *[slice(None)] * (x.rank - len(items)), *items[gap:]]


def _part(b: Builder, x: Node, items: Sequence[int | slice]) -> Node:
    for axis, (item, size) in enumerate(zip(items, x.shape, strict=True)):
        if isinstance(item, int):
            x = b.slice(x, axis, item if item >= 0 else size + item, 1)
        else:
            first, count = map(b.simplified, _span(item, size))
            x = b.slice(x, axis, first, count, item.step or 1)
    return b.squeeze(x, [axis for axis, item in enumerate(items) if isinstance(item, int)])


def _span(item: slice, size: Size) -> tuple[Size, Size]:
    """The first position of a range, and how many it has."""
    start, stop, step = item.start, item.stop, item.step or 1
    if step < 0:
        start, stop = (None if end is None else -1 - end for end in (start, stop))
        first, count = _span(slice(start, stop, -step), size)
        return size - 1 - first, count
    starts = [0] if start is None else [start] if start >= 0 else [0, size + start]
    stops = [size] if stop is None else [size, stop] if stop >= 0 else [size + stop]
    length = minimum(*(end - first for end in stops for first in starts))
    return maximum(*starts), ceil_div(maximum(length, 0), step)


def pairs_of(
    state: StatePairs | None, inputs: Sequence[str], outputs: Sequence[str]
) -> dict[str, str]:
    """Each output of the state, with its input."""
    if isinstance(state, str):
        pasts = {_stem(name): name for name in inputs if name.startswith("past")}
        presents = [name for name in outputs if name.startswith("present")]
        state = {name: pasts[_stem(name)] for name in presents if _stem(name) in pasts}
        expect(bool(state), "state: no output 'present…' matches an input 'past…': list the pairs")
    pairs = dict(state or {})
    for output, input in pairs.items():
        expect(output in outputs, f"state: the model has no output '{output}'")
        expect(input in inputs, f"state: the model has no input '{input}'")
    expect(len(set(pairs.values())) == len(pairs), "state: two outputs feed one input")
    return pairs


def _stem(name: str) -> str:
    return re.sub(r"^(past|present)(_key_values)?", "", name)


def wanted_with_state(
    requests: Sequence[str] | None,
    state: Collection[str],
    outputs: Sequence[str],
    inner: Collection[str] = (),
) -> dict[str, Subscript]:
    """The outputs of the `state` come last, whole, whatever the requests say."""
    wanted = dict.fromkeys(outputs, ()) if requests is None else resolve(requests, outputs, inner)
    return {x: index for x, index in wanted.items() if x not in state} | dict.fromkeys(state, ())


def with_outputs(program: Program, options: Options) -> Program:
    """For a format in which only the outputs have names. It changes the program's graph."""
    if options.outputs is None and options.state is None:
        return program
    pairs = pairs_of(options.state, list(program.inputs), program.output_names)
    wanted = wanted_with_state(options.outputs, pairs, program.output_names)
    outputs = dict(zip(program.output_names, program.graph.outputs, strict=True))
    b = Builder(program.graph)
    b.finish(*subscripted(b, {name: outputs[name] for name in wanted}, wanted).values())
    return replace(program, output_names=list(wanted), pairs=pairs)
