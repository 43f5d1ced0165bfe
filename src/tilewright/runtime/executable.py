"""What the compiler hands to the runtime."""

from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np

from tilewright.errors import UnsupportedError
from tilewright.records import record
from tilewright.runtime.derived import Mixture
from tilewright.runtime.edges import PLAIN, Edge
from tilewright.runtime.guards import Guard, Value
from tilewright.runtime.memory import Bytes
from tilewright.runtime.state import State

ANY_RANK = ("...",)
"""Stands for the shape of an input or output whose rank is not fixed."""


class TensorSpec(NamedTuple):
    """An input or output. A symbolic size is a string."""

    name: str
    dtype: np.dtype[Any]
    shape: tuple[int | str, ...]


@record
class Port:
    """An input or output as a caller sees it. If it is no tensor, `spec` describes its elements."""

    spec: TensorSpec
    edge: Edge = PLAIN

    @property
    def type(self) -> str:
        return self.edge.type(self.spec.dtype)


@record
class Statement:
    """What an ONNX file says of itself, which a session repeats."""

    fields: tuple[tuple[str, Any], ...] = ()
    """Those of ONNX Runtime's `ModelMetadata`, by name."""
    output_shapes: tuple[tuple[str, tuple[int | str | None, ...]], ...] = ()
    weights: tuple[str, ...] = ()
    """The names under which a session's options may replace one."""
    is_random: bool = False
    """Whether it may draw random numbers."""


@record
class Interface:
    """What a caller passes and gets. The ports' tensors are those of the code, in order."""

    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    initializers: tuple[Port, ...] = ()
    """Further inputs, which have a value unless they are fed."""
    vocabulary: tuple[str, ...] = ()
    """The strings that the model mentions. A string's code is its position."""
    state: tuple[State, ...] = ()
    """What a stream feeds back. Its tensors are among the ports, but no caller sees them."""
    statement: Statement = Statement()
    shares_steps: bool = False
    """Whether several streams can run the code in step. Older code with state cannot."""

    @cached_property
    def for_callers(self) -> "Interface":
        """Without the tensors that a stream feeds and takes."""
        parts = [part for state in self.state for part in state.parts]
        fed = {name for x in parts for name in (x.input, x.room and x.room.length_input)}
        taken = {n for x in parts for n in (x.output, x.room and x.room.length_output, x.kept_if)}
        return replace(
            self,
            inputs=tuple(port for port in self.inputs if port.spec.name not in fed),
            outputs=tuple(port for port in self.outputs if port.spec.name not in taken),
        )


@record
class Executable:
    code: bytes
    """A position-independent object file. It defines the entry of `runtime.abi`."""
    entry: str
    constants: tuple[Bytes, ...]
    """Each is aligned to `abi.ALIGNMENT`. The entry takes a table of their addresses."""
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    metadata: dict[str, str]
    triple: str
    features: frozenset[str]
    """The CPU features that the code uses, by LLVM's names."""
    units: tuple[bytes, ...] = ()
    """Further object files, which define what `code` and each other call."""
    declared: Interface | None = None
    """None stands for the tensors themselves."""
    guards: tuple[Guard, ...] = ()
    takes_block: bool = False
    """Only in files of formats 1 and 2: the entry takes the address of its one constant."""
    launches: tuple[tuple[str, tuple[str, ...]], ...] = ()
    """For profiles: each one's kernel, and the parts of the model that it computes."""
    mixtures: tuple[Mixture, ...] = ()
    """The constants that a file leaves out."""
    alternatives: tuple["Executable", ...] = ()
    """The same model for further targets, in order, for a CPU that cannot run this code."""

    @property
    def by_target(self) -> tuple["Executable", ...]:
        """Each alone, in order of preference."""
        return (
            (replace(self, alternatives=()), *self.alternatives) if self.alternatives else (self,)
        )

    @property
    def objects(self) -> tuple[bytes, ...]:
        return (self.code, *self.units)

    @property
    def interface(self) -> Interface:
        return self.declared or Interface((*map(Port, self.inputs),), (*map(Port, self.outputs),))

    def require_tensors(self, user: str) -> None:
        """For a `user` that has no edges, such as the C export."""
        if any(isinstance(guard, Value) for guard in self.guards):
            raise UnsupportedError(f"{user} cannot take a model whose inputs decide axes or a rank")
        for side, ports in ("input", self.interface.inputs), ("output", self.interface.outputs):
            for port in ports:
                if port.edge != PLAIN:
                    raise UnsupportedError(
                        f"{user} takes only tensors of numbers with a fixed rank, "
                        f"and {side} {port.spec.name!r}, a {port.type}, is not one"
                    )


@record
class Compilation:
    """All the code that a model has, and what it says of itself."""

    variants: tuple[Executable, ...]
    interface: Interface
    metadata: dict[str, str]
    waiting_for: str = ""
    """If there is no variant: what only a call can tell."""

    @classmethod
    def of(cls, executable: Executable) -> Self:
        return cls((executable,), executable.interface, executable.metadata)
