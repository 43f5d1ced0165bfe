"""A stream: calls of one model that hand their state on to each other."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from numbers import Integral
from typing import Any, TypeAlias

import numpy as np

from tilewright.errors import Error, InputError
from tilewright.runtime.arrays import as_arrays, in_order
from tilewright.runtime.dtypes import dtype_named
from tilewright.runtime.edges import Array
from tilewright.runtime.executable import Interface, TensorSpec
from tilewright.runtime.state import CallSize, Room, State, narrowed

LEAST_ROOM = 256

Step: TypeAlias = Callable[[Mapping[str, Any], float | None], dict[str, Any]]
"""Runs the model on all of its tensors, those of the state included."""

Held: TypeAlias = dict[str, Array]
"""What a stream feeds by itself: state, buffers and lengths. It is empty before the first call."""


class Stream:
    """Made by `Model.stream`. It serves one caller at a time, and shares its model's weights.

    No call changes an array that is held, but for the spare room of a buffer. So a call that fails
    leaves the state as it was.
    """

    def __init__(self, interface: Interface, step: Step) -> None:
        self._interface, self._step = interface, step
        self._specs = {port.spec.name: port.spec for port in interface.inputs}
        self._inputs = [port.spec for port in interface.callers_inputs]
        self._outputs = [port.spec.name for port in interface.callers_outputs]
        self._states = {state.input: state for state in interface.state}
        self._replaced = [state for state in interface.state if state.room is None]
        self._rooms: dict[Room, list[State]] = {}
        for state in interface.state:
            if state.room:
                self._rooms.setdefault(state.room, []).append(state)
        self._held: Held = {}
        self._lock = threading.Lock()

    def run(self, feed: Mapping[str, Any], timeout: float | None = None) -> dict[str, Any]:
        """As `Model.run`. Feeding a state input replaces it."""
        with self._alone():
            if not isinstance(feed, Mapping):
                in_order(self._inputs, feed)
            given = {name: value for name, value in feed.items() if name not in self._states}
            held = dict(self._held) if self._held else self._zeros(given)
            if len(given) < len(feed):
                self._replace(held, {name: feed[name] for name in feed if name not in given})
            for room, states in self._rooms.items():
                needed = len(held[room.length_input]) + self._size(room.added, given)
                if needed > _extent(held[states[0].input], states[0]):
                    parts = (part for state in states for part in state.parts)
                    held |= {x.input: _enlarged(held, x, 2 * needed) for x in parts}
            try:
                results = self._step({**held, **given}, timeout)
            except InputError:
                if given.keys() != {spec.name for spec in self._inputs}:
                    in_order(self._inputs, given)  # Its message leaves out the state.
                raise
            for state in self._replaced:
                keeps = results[state.kept_if] if state.kept_if else state.steady
                if results[state.output].size or not keeps:
                    held[state.input] = results[state.output]
            held |= {room.length_input: results[room.length_output] for room in self._rooms}
            self._held = held
            return {name: results[name] for name in self._outputs}

    @property
    def length(self) -> int:
        """Of the state that grows, or 0 if there is none."""
        held, states = self._held, self._states.values()
        growing = [state for state in states if held and state.growing_axis is not None]
        growing = [state for state in growing if state.appends] or growing
        return max((_extent(_contents(held, state), state) for state in growing), default=0)

    def state(self) -> dict[str, Array]:
        """A copy, by input name, in the model's own dtypes and shapes. It is empty at the start."""
        with self._alone():
            states = self._states if self._held else {}
            return {name: _widened(self._held, state) for name, state in states.items()}

    def copy(self) -> Stream:
        """An independent stream with the same state."""
        with self._alone():
            other, held = Stream(self._interface, self._step), self._held
            buffers = [x for y in self._states.values() if y.room and held for x in y.parts]
            other._held = held | {x.input: _enlarged(held, x, self.length + 1) for x in buffers}
            return other

    __copy__ = copy

    def select(self, indices: Sequence[int] | Array) -> None:
        """Item `i` of the batch becomes what item `indices[i]` was."""
        with self._alone():
            (chosen,) = as_arrays([TensorSpec("indices", np.dtype(np.int64), ())], [indices])
            if not self._held or chosen.ndim != 1:
                raise InputError("select takes a list of indices, and only after the first call")
            held = dict(self._held)
            batched = [x for x in self._states.values() if not x.shared]
            for state in (part for x in batched for part in x.parts):
                if state.batch_axis is None:
                    raise Error(f"nothing in the model shows a batch axis in state {state.input!r}")
                contents = _contents(held, state)
                batch = contents.shape[state.batch_axis]
                if ((chosen < -batch) | (chosen >= batch)).any():
                    raise InputError(f"{chosen.tolist()} are not all in a batch of {batch}")
                held[state.input] = self._stored(state, contents.take(chosen, state.batch_axis))
            self._held = held

    def truncate(self, length: int) -> None:
        """Cuts the state that grows back to its first `length` positions."""
        with self._alone():
            for name, state in self._states.items():
                if not state.steady and (state.growing_axis is None or not state.appends):
                    raise Error(f"state {name!r} changes at each call, so it cannot be cut back")
            if not isinstance(length, Integral) or not 0 <= length <= self.length:
                raise InputError(f"a stream of length {self.length} cannot be cut to {length!r}")
            held = dict(self._held)
            for name, state in self._states.items() if held else ():
                if state.room:
                    held[state.room.length_input] = _length(length)
                elif state.growing_axis is not None:
                    held[name] = held[name][_first(length, state)].copy()
            self._held = held

    def reset(self) -> None:
        with self._alone():
            self._held = {}

    @contextmanager
    def _alone(self) -> Iterator[None]:
        if not self._lock.acquire(blocking=False):
            raise Error("the stream is in use: give each thread a stream of its own")
        try:
            yield
        finally:
            self._lock.release()

    def _size(self, size: CallSize, feed: Mapping[str, Any]) -> int:
        """A call that lacks the size is left for the code to refuse."""
        if isinstance(size, int):
            return size
        name, axis, factor = size if len(size) == 3 else (*size, 1)
        shape = as_arrays([self._specs[name]], [feed[name]])[0].shape if name in feed else ()
        return int(shape[axis]) * factor if axis < len(shape) else 0

    def _zeros(self, feed: Mapping[str, Any]) -> Held:
        held = {room.length_input: _length(0) for room in self._rooms}
        for state in (part for x in self._states.values() for part in x.parts):
            shape = [self._size(x, feed) for x in state.start]
            held[state.input] = np.zeros(shape, self._specs[state.input].dtype)
        return held

    def _replace(self, held: Held, fed: Mapping[str, Any]) -> None:
        arrays = {}
        for name, value in fed.items():
            state = self._states[name]
            (array,) = as_arrays([TensorSpec(name, dtype_named(state.dtype), ())], [value])
            if array.ndim != len(state.start):
                raise InputError(f"state {name!r} has rank {len(state.start)}, not {array.ndim}")
            arrays[name] = array
        for room, states in self._rooms.items():
            lengths = {_extent(arrays.get(x.input, _contents(held, x)), x) for x in states}
            if len(lengths) > 1:
                subject = f"state {states[0].input!r} and those that grow with it"
                raise InputError(f"{subject} would have the lengths {sorted(lengths)}")
            if any(x.input in arrays for x in states):
                arrays |= {x.input: arrays.get(x.input, _widened(held, x)) for x in states}
                held[room.length_input] = _length(lengths.pop())
        for name, array in arrays.items():
            state = self._states[name]
            parts = narrowed(array, state.row_axis) if state.scales else [array]
            held |= {x.input: self._stored(x, y) for x, y in zip(state.parts, parts, strict=True)}

    def _stored(self, state: State, contents: Array) -> Array:
        """A copy, as the code takes it."""
        if state.room is None:
            return contents.copy()
        return _buffer(
            contents, state, _extent(contents, state) + 1, self._specs[state.input].dtype
        )


def _length(length: int) -> Array:
    return np.empty((length, 0), np.uint8)


def _extent(array: Array, state: State) -> int:
    assert state.growing_axis is not None
    return int(array.shape[state.growing_axis])


def _first(length: int, state: State) -> tuple[slice, ...]:
    assert state.growing_axis is not None
    return (*[slice(None)] * state.growing_axis, slice(length))


def _contents(held: Held, state: State) -> Array:
    array = held[state.input]
    return array[_first(len(held[state.room.length_input]), state)] if state.room else array


def _widened(held: Held, state: State) -> Array:
    array = _contents(held, state).astype(dtype_named(state.dtype), order="C")
    return array * _contents(held, state.scales) if state.scales else array


def _enlarged(held: Held, state: State, least: int) -> Array:
    return _buffer(_contents(held, state), state, least, held[state.input].dtype)


def _buffer(contents: Array, state: State, least: int, dtype: np.dtype[Any]) -> Array:
    """The system gives the zeros that follow the contents no memory until they are written."""
    room = least + -least % LEAST_ROOM + 1  # Odd, so that heads do not fall into one cache set.
    shape = [room if axis == state.growing_axis else n for axis, n in enumerate(contents.shape)]
    try:
        buffer = np.zeros(shape, dtype)
    except (MemoryError, ValueError):
        raise Error(f"there is not enough memory for state {state.input!r} of {shape}") from None
    if dtype != contents.dtype:
        contents = contents.clip(np.finfo(dtype).min, np.finfo(dtype).max)
    buffer[_first(_extent(contents, state), state)] = contents
    return buffer
