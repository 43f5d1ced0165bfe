"""Takes strings and sequences through branches and loops, whose regions yield only tensors."""

from collections.abc import Callable, Iterator, Sequence
from typing import NoReturn, TypeAlias

from tilewright.frontends.onnx import sequences
from tilewright.frontends.onnx.sequences import CommonShape, Listed, Ragged, TensorSequence
from tilewright.frontends.onnx.values import Text, Value, kind_of
from tilewright.ir import regions
from tilewright.ir.builder import Builder
from tilewright.ir.dtypes import DType
from tilewright.ir.graph import Node
from tilewright.ir.regions import RankError, Region
from tilewright.ir.sizes import Size, Symbol, stage
from tilewright.records import record

Form: TypeAlias = type[Node] | type[Text] | CommonShape
"""How all the values that can stand at one place are made of tensors. A shape is a sequence's."""


def _form_of(*values: Value) -> Form:
    if all(isinstance(x, TensorSequence) for x in values):
        return sequences.common_shape(x.common for x in values if isinstance(x, TensorSequence))
    for kind in (Node, Text):
        if all(isinstance(x, kind) for x in values):
            return kind
    kinds = " or ".join(dict.fromkeys(map(kind_of, values)))
    raise RankError(f"a value that may be {kinds} cannot pass through a loop")


def _flattened(b: Builder, value: Value) -> list[Node]:
    if isinstance(value, TensorSequence):
        return list(value.packed(b).tensors)
    assert isinstance(value, Node | Text)
    return [value.codes if isinstance(value, Text) else value]


def _rebuilt(b: Builder, form: Form, tensors: Iterator[Node]) -> Value:
    if isinstance(form, type):
        return next(tensors) if form is Node else Text(next(tensors))
    return Ragged.of(b, next(tensors), next(tensors), form)


Case: TypeAlias = Callable[[Region], list[Value]]


def branch(b: Builder, condition: Node, then: Case, otherwise: Case) -> list[Value]:
    cases = regions.possible_cases(b, condition, then, otherwise)
    forms = [_form_of(*values) for values in zip(*(values for _, values in cases), strict=True)]
    flat = [(r, [x for value in values for x in _flattened(r, value)]) for r, values in cases]
    results = iter(regions.either(b, condition, flat))
    return [_rebuilt(b, form, results) for form in forms]


class _WasRead(Exception):
    """A loop's body does more with a sequence than append to it."""

    def __init__(self, token: object) -> None:
        self.token = token


@record
class Appended(TensorSequence):
    """What a loop carries, and then `items`. A body that only appends takes linear time.

    Anything else that is asked of it has the loop built again, with the sequence in full.
    """

    token: object
    element_type: DType
    items: tuple[Node, ...] = ()

    @property
    def dtype(self) -> DType:
        return self.element_type

    @property
    def length(self) -> NoReturn:
        raise _WasRead(self.token)

    @property
    def common(self) -> NoReturn:
        raise _WasRead(self.token)

    def ragged(self, b: Builder) -> NoReturn:
        raise _WasRead(self.token)

    def appended(self, b: Builder, x: Node) -> TensorSequence:
        return Appended(self.token, self.dtype, (*self.items, x))


Trip: TypeAlias = tuple[Sequence[Value], Sequence[Node], Node]
"""The carried values, the items to stack, and whether to go on."""

Body: TypeAlias = Callable[[Region, Symbol, list[Value]], Trip]


def loop(b: Builder, trips: Size, initial: Sequence[Value], body: Body) -> list[Value]:
    """The last carried values, and then each item stacked over the trips."""
    return _Loop(b, trips, initial, body).results()


class _Widened(Exception):
    """A carried sequence has gained elements of other shapes than it was built for."""


class _Loop:
    def __init__(self, b: Builder, trips: Size, initial: Sequence[Value], body: Body) -> None:
        self.b, self.trips, self.initial, self.body = b, trips, initial, body
        self.forms = {i: _form_of(x) for i, x in enumerate(initial) if not _is_sequence(x)}
        """Of what is carried, by position. The sequences that are left are only appended to."""
        self.added: dict[int, Listed] = {}
        """What one trip appends to each of those."""

    def results(self) -> list[Value]:
        while True:
            self.forms, self.added = dict(sorted(self.forms.items())), {}
            flat = [x for i in self.forms for x in _flattened(self.b, self.initial[i])]
            try:
                return self._gathered(regions.loop(self.b, self.trips, flat, self._trip))
            except _Widened:
                continue
            except _WasRead as read:
                match read.token:
                    case (owner, int(position)) if owner is self:
                        self.forms[position] = _form_of(self.initial[position])
                    case _:
                        raise

    def _trip(self, b: Region, counter: Symbol, flat: list[Node]) -> regions.Trip:
        tensors, given = iter(flat), list[Value]()
        for i, x in enumerate(self.initial):
            if isinstance(x, TensorSequence) and i not in self.forms:
                given.append(Appended((self, i), x.dtype))
            else:
                given.append(_rebuilt(b, self.forms[i], tensors))
        following, items, go_on = self.body(b, counter, given)
        carried, stacked, joined = list[Node](), list[Node](), list[Node]()
        for i, (old, new) in enumerate(zip(given, following, strict=True)):
            if i in self.forms:
                if (form := _form_of(old, new)) != self.forms[i]:
                    self.forms[i] = form
                    raise _Widened
                carried += _flattened(b, new)
            elif isinstance(new, Appended) and new.token == (self, i):
                added = self.added[i] = Listed(new.dtype, new.items)
                if _is_steady(added):
                    stacked.append(added.stacked(b))
                else:
                    ragged = added.ragged(b)
                    stacked.append(ragged.shapes)
                    joined.append(ragged.elements)
            else:
                raise _WasRead((self, i))
        return regions.Trip(carried, [*stacked, *items], go_on, joined)

    def _gathered(self, results: list[Node]) -> list[Value]:
        b, split = self.b, len(results) - sum(not _is_steady(x) for x in self.added.values())
        tensors, joined = iter(results[:split]), iter(results[split:])
        values = {i: _rebuilt(b, form, tensors) for i, form in self.forms.items()}
        for i, start in enumerate(self.initial):
            if isinstance(start, TensorSequence) and i not in values:
                added, stack = self.added[i], next(tensors)
                rows = b.reshape(stack, (stack.shape[0] * stack.shape[1], *stack.shape[2:]))
                tail: TensorSequence = sequences.Stacked(rows)
                if not _is_steady(added):
                    tail = Ragged.of(b, next(joined), rows, added.common)
                values[i] = sequences.joined(b, start, tail)
        return [*(values[i] for i in sorted(values)), *tensors]


def _is_sequence(value: Value) -> bool:
    return isinstance(value, TensorSequence)


def _is_steady(added: Listed) -> bool:
    """Whether every trip adds tensors of one shape."""
    return added.uniform_shape is not None and not any(map(stage, added.uniform_shape))
