"""A stream: calls of one model that hand their state on to each other.

The stream itself is native, and a C export has the same one: see `runtimegen/stream.py`. This is
Python's handle on it, which checks arguments and converts arrays.
"""

from __future__ import annotations

import ctypes
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from numbers import Integral
from types import SimpleNamespace
from typing import Any, TypeAlias

import numpy as np

from tilewright.errors import Error, InputError
from tilewright.runtime import abi, native
from tilewright.runtime.arrays import as_arrays
from tilewright.runtime.dtypes import code_of, dtype_named
from tilewright.runtime.edges import Array
from tilewright.runtime.executable import TensorSpec
from tilewright.runtime.native.streams import Addresses, NativeStream
from tilewright.runtime.plan import StreamPlan
from tilewright.runtime.state import Room, State, narrowed

Step: TypeAlias = Callable[[Mapping[str, Any], float | None, int], dict[str, Any]]
"""Runs the model on a caller's inputs, and the native stream at an address."""

Steps: TypeAlias = Callable[[Sequence[Mapping[str, Any]], Addresses], list[dict[str, Any]]]
"""The same for several."""


class Stream:
    """Made by `Model.stream`. It serves one caller at a time, and shares its model's weights.

    What replaces state builds a new `Store`, so that a failure leaves the old one as it was.
    """

    def __init__(self, plan: StreamPlan, step: Step) -> None:
        self._plan, self._step = plan, step
        self._states = {state.input: state for state in plan.states}
        self._store, self._lock = Store(plan), threading.Lock()

    def run(self, feed: Mapping[str, Any], timeout: float | None = None) -> dict[str, Any]:
        """As `Model.run`. Feeding a state input replaces it."""
        with self._alone():
            store, feed = self._taking(feed)
            try:
                results = self._step(feed, timeout, store.address)
            except BaseException:
                store.finish(has_succeeded=False)
                raise
            store.finish(has_succeeded=True)
            self._store = store
            return results

    @property
    def length(self) -> int:
        """Of the state that grows, or 0 if there is none."""
        return int(self._store.record.length)

    def state(self) -> dict[str, Array]:
        """A copy, by input name, in the model's own dtypes and shapes. It is empty at the start."""
        with self._alone():
            return {state.input: self._widened(state) for state in self._held()}

    def copy(self) -> Stream:
        """An independent stream with the same state. The two share the memory of that."""
        with self._alone():
            other = Stream(self._plan, self._step)
            other._store = self._in_pages().copy(self._held())
            return other

    __copy__ = copy

    def select(self, indices: Sequence[int] | Array) -> None:
        """Item `i` of the batch becomes what item `indices[i]` was."""
        with self._alone():
            (chosen,) = as_arrays([TensorSpec("indices", np.dtype(np.int64), ())], [indices])
            if not self._held() or chosen.ndim != 1:
                raise InputError("select takes a list of indices, and only after the first call")
            batched = [x for x in self._held() if x.start and x.batch_axis is not None]
            if mixed := [x.input for x in self._held() if x.batch_axis is None and not x.shared]:
                raise Error(f"nothing in the model shows a batch axis in state {mixed[0]!r}")
            old = self._in_pages()
            store = old.copy([x for x in self._held() if x not in batched])
            for part in (part for state in batched for part in state.parts):
                batch = old.batch_of(part)
                if ((chosen < -batch) | (chosen >= batch)).any():
                    raise InputError(f"{chosen.tolist()} are not all in a batch of {batch}")
                store.take(old, part, chosen + batch * (chosen < 0))
            self._store = store

    def truncate(self, length: int) -> None:
        """Cuts the state that grows back to its first `length` positions."""
        with self._alone():
            for name, state in self._states.items():
                if not state.steady and (state.growing_axis is None or not state.appends):
                    raise Error(f"state {name!r} changes at each call, so it cannot be cut back")
            if not isinstance(length, Integral) or not 0 <= length <= self.length:
                raise InputError(f"a stream of length {self.length} cannot be cut to {length!r}")
            for state in (x for x in self._held() if x.growing_axis is not None):
                if (own := self._store.length_of(state)) != self.length:
                    problem = f"has length {own}, and other state {self.length}"
                    raise Error(f"state {state.input!r} {problem}, so they cannot be cut alike")
            if length < (least := self._store.record.least_length):
                raise Error(f"a call remade state at length {least}, so no less can be kept")
            self._store.truncate(int(length))

    def reset(self) -> None:
        with self._alone():
            self._store = Store(self._plan)

    @contextmanager
    def _alone(self) -> Iterator[None]:
        if not self._lock.acquire(blocking=False):
            raise Error("the stream is in use: give each thread a stream of its own")
        try:
            yield
        finally:
            self._lock.release()

    def _in_pages(self) -> Store:
        """Until there is something to share, a cache is in one piece, which any kernel can read."""
        if not self._store.record.is_paged and any(x.may_be_paged for x in self._held()):
            self._store = self._store.copy(self._held(), into_pages=True)
        return self._store

    def _taking(self, feed: Mapping[str, Any]) -> tuple[Store, Mapping[str, Any]]:
        """The store that a call starts from, and the rest of its feed."""
        if not isinstance(feed, Mapping) or self._states.keys().isdisjoint(feed):
            return self._store, feed
        store = self._with_fed({name: feed[name] for name in feed if name in self._states})
        return store, {name: feed[name] for name in feed if name not in self._states}

    def _held(self) -> list[State]:
        """All of the state, or none before the first call."""
        return list(filter(self._store.holds, self._states.values()))

    def _widened(self, state: State) -> Array:
        array = self._store.contents(state).astype(dtype_named(state.dtype), order="C")
        return array * self._store.contents(state.scales) if state.scales else array

    def _with_fed(self, fed: Mapping[str, Any]) -> Store:
        arrays: dict[State, Array] = {}
        for name, value in fed.items():
            state = self._states[name]
            (array,) = as_arrays([TensorSpec(name, dtype_named(state.dtype), ())], [value])
            if array.ndim != len(state.start):
                raise InputError(f"state {name!r} has rank {len(state.start)}, not {array.ndim}")
            arrays[state] = array
        lengths: dict[Room, set[int]] = {}
        for state in self._states.values():
            if state.room and state.growing_axis is not None:
                found = lengths.setdefault(state.room, set())
                is_fed, axis = state in arrays, state.growing_axis
                found.add(arrays[state].shape[axis] if is_fed else self._store.length_of(state))
                if len(found) > 1:
                    subject = f"state {state.input!r} and those that grow with it"
                    raise InputError(f"{subject} would have the lengths {sorted(found)}")
        store = self._store.copy([x for x in self._held() if x not in arrays])
        if len(arrays) == len(self._states):
            store.record.least_length = 0
        for state, array in arrays.items():
            parts = narrowed(array, state.row_axis) if state.scales else [array]
            for part, contents in zip(state.parts, parts, strict=True):
                store.put(part, contents)
        return store


def run_together(
    streams: Sequence[Stream], feeds: Sequence[Mapping[str, Any]], step: Step, steps: Steps
) -> list[dict[str, Any]]:
    """`Model.run_streams`, for the model whose streams have that `step`."""
    _check_company(streams, feeds, step)
    if not streams:
        return []
    with ExitStack() as locks:
        stores, rest = [], []
        for number, (stream, feed) in enumerate(zip(streams, feeds, strict=True)):
            with blaming_stream(number):
                locks.enter_context(stream._alone())
                store, inputs = stream._taking(feed)
            stores.append(store)
            rest.append(inputs)
        addresses = (ctypes.c_void_p * len(stores))(*(x.address for x in stores))
        plan, finish_all = streams[0]._plan.address, native.functions().stream.finish_all
        try:
            results = steps(rest, addresses)
        except BaseException:
            finish_all(addresses, plan, len(stores), False)
            raise
        finish_all(addresses, plan, len(stores), True)
        for stream, store in zip(streams, stores, strict=True):
            stream._store = store
        return results


@contextmanager
def blaming_stream(number: int) -> Iterator[None]:
    try:
        yield
    except Error as error:
        error.args = (f"stream {number}: {error}",)
        raise


def _check_company(streams: object, feeds: object, step: Step) -> None:
    if not isinstance(streams, Sequence) or not isinstance(feeds, Sequence):
        given = " and ".join(type(x).__name__ for x in (streams, feeds))
        raise InputError(f"run_streams takes a list of streams and a list of feeds, not {given}")
    if len(streams) != len(feeds):
        raise InputError(f"there are {len(streams)} streams, but {len(feeds)} feeds")
    places: dict[Stream, int] = {}
    for number, stream in enumerate(streams):
        if not isinstance(stream, Stream):
            raise InputError(f"stream {number} is a {type(stream).__name__}, not a Stream")
        if stream._step != step:
            raise InputError(f"stream {number} belongs to another model")
        if (first := places.setdefault(stream, number)) != number:
            raise InputError(f"stream {first} is given twice, again as stream {number}")


class Store:
    """Owns a native stream. The arrays that it gives may be views, which last until it changes."""

    def __init__(self, plan: StreamPlan) -> None:
        self._plan, self._functions = plan, native.functions().stream
        self.record = NativeStream()
        self.address = ctypes.addressof(self.record)
        # Not at exit, when a daemon thread may be in a run.
        weakref.finalize(self, self._functions.reset, ctypes.byref(self.record)).atexit = False

    def finish(self, has_succeeded: bool) -> None:
        self._functions.finish(self.address, self._plan.address, has_succeeded)

    def truncate(self, length: int) -> None:
        if length < self.record.length:
            self._functions.truncate(self.address, self._plan.address, length)

    def holds(self, state: State) -> bool:
        return bool(self.record.count and self._tensor(state).data)

    def length_of(self, state: State) -> int:
        if not self.holds(state):
            return 0
        number = self._plan.slots[state.input]
        return int(self._functions.length_of(self.address, self._plan.address, number))

    def contents(self, state: State) -> Array:
        tensor, dtype = self._tensor(state), self._plan.dtypes[state.input]
        shape, data = tuple(tensor.sizes[: tensor.rank]), (tensor.data, True)
        if self._is_paged(state):
            axis, number = state.growing_axis or 0, self._plan.slots[state.input]
            array = np.empty((*shape[:axis], self.length_of(state), *shape[axis + 1 :]), dtype)
            self._functions.read_pages(self.address, self._plan.address, number, array.ctypes.data)
            return array
        layout = {"version": 3, "data": data, "shape": shape, "typestr": f"<u{dtype.itemsize}"}
        array = np.asarray(SimpleNamespace(__array_interface__=layout)).view(dtype)
        if not state.room:
            return array
        return array[(*[slice(None)] * (state.growing_axis or 0), slice(self.length_of(state)))]

    def put(self, state: State, contents: Array) -> None:
        dtype = self._plan.dtypes[state.input]
        if contents.dtype != dtype:  # Code of version 2 has f16 buffers without scales.
            contents = contents.clip(np.finfo(dtype).min, np.finfo(dtype).max)
        array = np.asarray(contents, dtype, order="C")
        tensor = abi.Tensor(array.ctypes.data, code_of(dtype), array.ndim, array.shape)
        self._put(state, tensor, array.shape[state.growing_axis or 0] if state.room else 0)

    def copy(self, states: Sequence[State], into_pages: bool = False) -> Store:
        """Another, which holds only these."""
        other = Store(self._plan)
        other.record.least_length = self.record.least_length
        other.record.is_paged = self.record.is_paged or into_pages
        for part in (part for state in states for part in state.parts):
            other._share(self, part)
        return other

    def batch_of(self, state: State) -> int:
        return int(self._tensor(state).sizes[state.batch_axis or 0])

    def take(self, other: Store, state: State, items: Array) -> None:
        if other._is_paged(state):
            self._share(other, state, items.ctypes.data, len(items))
        else:
            self.put(state, other.contents(state).take(items, state.batch_axis or 0))

    def _is_paged(self, state: State) -> bool:
        return bool(self.record.is_paged and state.may_be_paged)

    def _tensor(self, state: State) -> Any:
        return self.record.held[self._plan.slots[state.input]].tensor

    def _put(self, state: State, tensor: abi.Tensor, length: int) -> None:
        number, source = self._plan.slots[state.input], ctypes.byref(tensor)
        _check(self._functions.put(self.address, self._plan.address, source, number, length), state)

    def _share(self, other: Store, state: State, items: int | None = None, count: int = 0) -> None:
        source = other.address, self._plan.slots[state.input], items, count
        _check(self._functions.share(self.address, self._plan.address, *source), state)


def _check(status: int, state: State) -> None:
    if status:
        raise Error(f"there is not enough memory for state {state.input!r}")
