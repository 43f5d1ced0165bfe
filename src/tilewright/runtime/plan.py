"""Describes the state of one piece of code to the native stream."""

import struct

import numpy as np

from tilewright.runtime.dtypes import code_of
from tilewright.runtime.executable import Executable
from tilewright.runtime.native.streams import NONE, Plan, SizeRule, Slot
from tilewright.runtime.state import CallSize, Room, State


class StreamPlan:
    """All variants of a model have the same slots, though their inputs and outputs may differ."""

    def __init__(self, executable: Executable) -> None:
        interface, self._specs = executable.interface, {x.name: x for x in executable.inputs}
        self._inputs = {spec.name: i for i, spec in enumerate(executable.inputs)}
        self._outputs = {spec.name: i for i, spec in enumerate(executable.outputs)}
        states = [part for state in interface.state for part in state.parts]
        rooms = {x.room: x for x in reversed(states) if x.room}
        held = [*(room.length_input for room in rooms), *(x.input for x in states)]
        self.slots = {name: number for number, name in enumerate(held)}
        """By the name of the input."""
        self.states, self.dtypes = interface.state, {x: self._specs[x].dtype for x in held}
        fed = [name for name in self._inputs if name not in self.slots]
        self.fed = tuple(self._specs[name] for name in fed)
        """The caller's tensors."""
        self._fed = {name: i for i, name in enumerate(fed)}
        growing = [x for x in states if x.growing_axis is not None]
        self._counted = {x.input for x in [x for x in growing if x.appends] or growing}
        slots = [*(self._lengths(*pair) for pair in rooms.items()), *map(self._slot, states)]
        own = {n for slot in slots for n in (slot.output, slot.kept_if)} - {NONE}
        self.results = executable.outputs[: len(executable.outputs) - len(own)]
        header = Plan(len(slots), len(fed), len(self.results), interface.shares_steps)
        places = struct.pack(f"<{len(fed)}q", *(self._inputs[name] for name in fed))
        self.data = b"".join([bytes(header), *map(bytes, slots), places])
        self._aligned = np.frombuffer(self.data, np.int64).copy()
        self.address: int = self._aligned.ctypes.data

    def _slot(self, state: State) -> Slot:
        slot = self._plain(state.input, state.start)
        slot.batch_axis = NONE if state.batch_axis is None else state.batch_axis
        slot.growing_axis = state.growing_axis if state.input in self._counted else NONE
        slot.kept_if = self._outputs[state.kept_if] if state.kept_if else NONE
        slot.is_steady, slot.may_be_paged = state.steady, state.may_be_paged
        if state.room:
            slot.lengths = self.slots[state.room.length_input]
        else:
            slot.output = self._outputs[state.output]
        return slot

    def _lengths(self, room: Room, state: State) -> Slot:
        items = 1 if state.batch_axis is None else state.start[state.batch_axis]
        is_version_2 = len(self._specs[room.length_input].shape) == 2
        slot = self._plain(room.length_input, (0, 0) if is_version_2 else (items,))
        slot.output, slot.added = self._outputs[room.length_output], self._rule(room.added)
        slot.least, slot.is_lengths = self._rule(room.least), True
        return slot

    def _plain(self, name: str, start: tuple[CallSize, ...]) -> Slot:
        dtype = self._specs[name].dtype
        slot = Slot(self._inputs[name], NONE, code_of(dtype), len(start), dtype.itemsize)
        slot.start[: len(start)] = list(map(self._rule, start))
        slot.batch_axis = slot.growing_axis = slot.lengths = slot.kept_if = NONE
        return slot

    def _rule(self, size: CallSize) -> SizeRule:
        if isinstance(size, int):
            return SizeRule(NONE, 0, size)
        return SizeRule(self._fed[size[0]], size[1], size[2] if len(size) == 3 else 1)
