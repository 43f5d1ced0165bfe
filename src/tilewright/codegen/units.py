"""Units: each distinct task function, and each routine that a kernel needs, is emitted once.

Two kernels share a task function if they have one structure, whatever their sizes are called. Its
name is a digest of that structure, so other models can share it too.
"""

from __future__ import annotations

import io
import pickle
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from pkgutil import resolve_name
from typing import Any, Protocol

from tilewright.bufferize import schedule
from tilewright.codegen.launcher import START
from tilewright.ir import ops
from tilewright.ir.graph import Graph, Node, Op
from tilewright.ir.sizes import Atom, Expr, Size, Substitution, Symbol, atoms_in, named_atoms, terms
from tilewright.kernels.launches import CallSite, Launch, pitch_symbol
from tilewright.kernels.routines import Routine, structural_name
from tilewright.kernels.scalars.pointwise import has_own_code
from tilewright.kernels.task import Task
from tilewright.passes.decompose import decompose_body
from tilewright.stopwatch import timed
from tilewright.targets import Target
from tilewright.vector.ir import Function, Module


class Collection(Protocol):
    """Where a model's functions go."""

    def has(self, name: str) -> bool:
        """Whether it holds a function and all that this needs, or could find them elsewhere."""

    def launch_of(self, name: str) -> bytes:
        """What was added with a task function that it finds elsewhere, or else nothing."""

    def add(self, function: Function, needs: tuple[str, ...] | None, launch: bytes = b"") -> None:
        """`needs` is None for a function whose name means nothing outside the model."""


class Listing:
    """A `Collection` of functions in the vector IR, which finds nothing elsewhere."""

    def __init__(self) -> None:
        self.module: Module = {}

    def has(self, name: str) -> bool:
        return name in self.module

    def launch_of(self, name: str) -> bytes:
        return b""

    def add(self, function: Function, needs: tuple[str, ...] | None, launch: bytes = b"") -> None:
        self.module[function.name] = function


class Units:
    def __init__(self, target: Target, collection: Collection) -> None:
        self.target, self.collection = target, collection
        self.launches: dict[schedule.RunKernel, Launch] = {}
        """How to call the unit of each step, in terms of that step's own sizes."""
        self._emitted: dict[Hashable, tuple[Launch, list[Atom]]] = {}
        self._known: dict[Hashable, Launch] = {}
        """By structure and very sizes, which most layers of a model repeat."""

    def add(self, step: schedule.RunKernel) -> None:
        row_axes = tuple(x.rows.axis if x.rows else 0 for x in step.results)
        pitches: dict[Atom, Size] = {
            pitch_symbol(i): x.rows.pitch for i, x in enumerate(step.results) if x.rows
        }
        description = step.kernel.description
        operations, wiring = _structure(step.kernel.body, description.anchors)
        wiring = wiring, replace(description, anchors=())
        exact = (operations, wiring, row_axes, *pitches.values())
        if exact not in self._known:
            anonymous, own_atoms = _without_names(operations)
            key = (anonymous or operations, wiring, row_axes)
            if key not in self._emitted:
                portable = key if anonymous else None
                self._emitted[key] = self._launch(step.kernel, row_axes, portable, own_atoms)
            launch, atoms = self._emitted[key]
            renamed = {old: new for old, new in zip(atoms, own_atoms, strict=True) if old != new}
            self._known[exact] = _with_sizes(launch, {**renamed, **pitches})
        self.launches[step] = self._known[exact]
        self._require([START])

    def _launch(
        self, kernel: ops.Kernel, row_axes: tuple[int, ...], key: Hashable, atoms: list[Atom]
    ) -> tuple[Launch, list[Atom]]:
        """With the atoms that it is in terms of. `key` is None if no other model can share it."""
        title, kind = f"{kernel.kind}_{len(self._emitted)}", type(kernel.description)
        emitter: Callable[..., Launch] = resolve_name(f"tilewright.kernels.{kind.emitter}")
        if kind.is_arranged:
            with timed("arrange", title):
                site = CallSite(title, kernel.body, self.target, row_axes)
                launch = emitter(site, kernel.description)
            self._require(launch.routines)
            return launch, atoms
        name = structural_name(kernel.kind, key) if key else title
        if key and (stored := self.collection.launch_of(name)):
            launch, atoms = pickle.loads(stored)
            return replace(launch, name=title), atoms
        with timed("emit", name):
            kernel = decompose_body(kernel, has_own_code)
            task = Task({}, CallSite(name, kernel.body, self.target, row_axes))
            launch = emitter(task, kernel.description)
        if key:
            needs = tuple(routine.name for routine in launch.routines)
            self.collection.add(task.b.function, needs, _pickled(launch, atoms))
        else:
            self.collection.add(task.b.function, None)
        self._require(launch.routines)
        return replace(launch, name=title), atoms

    def _require(self, routines: Sequence[Routine]) -> None:
        for routine in routines:
            if not self.collection.has(routine.name):
                module: Module = {}
                with timed("emit", routine.name):
                    callees = routine.emit(module, self.target)
                self.collection.add(module[routine.name], tuple(x.name for x in callees))
                self._require(callees)


def _pickled(launch: Launch, atoms: list[Atom]) -> bytes:
    """Routines become their names."""
    closure = tuple(word.name if isinstance(word, Routine) else word for word in launch.closure)
    file = io.BytesIO()
    _SizePickler(file).dump((replace(launch, name="", closure=closure, callees=()), atoms))
    return file.getvalue()


class _SizePickler(pickle.Pickler):
    def reducer_override(self, x: object) -> Any:
        return (x.intern, x.parts) if isinstance(x, Expr) else NotImplemented


def _structure(graph: Graph, anchors: Sequence[Node] = ()) -> tuple[tuple[Op, ...], Hashable]:
    """Its ops, in which constants compare by value, and how they are connected."""
    places = {node: place for place, node in enumerate(graph.nodes())}
    groups = [*(x.operands for x in places), graph.outputs, anchors]
    wiring = tuple(tuple(places[x] for x in group) for group in groups)
    return tuple(_comparable(x.op) for x in places), wiring


def _comparable(op: Op) -> Op:
    """Graphs compare by identity, so an attention's scalar functions become their structures."""
    regions = {name: _structure(x) for name, x in op.attributes().items() if isinstance(x, Graph)}
    return replace(op, **regions) if regions else op


def _without_names(operations: tuple[Op, ...]) -> tuple[Hashable, list[Atom]]:
    """A key in which each atom of a size is a number, if one is worth making, and those atoms."""
    if named_atoms(size for op in operations for size in op.sizes()):
        return None, []  # Each kernel would walk the whole chain of sizes before it.
    names = _SizeNames()
    anonymous = tuple(op.map_sizes(names.anonymous) for op in operations)
    return (anonymous, *names.formulas), list(names.atoms)


class _SizeNames:
    """Numbers the atoms of sizes in the order of their first use, which no name decides."""

    def __init__(self) -> None:
        self.atoms: dict[Atom, int] = {}
        self.formulas: list[Hashable] = []
        """Of the atoms and of the sizes, in terms of those numbers."""
        self._sizes: dict[Size, Symbol] = {}

    def anonymous(self, size: Size) -> Size:
        if size not in self._sizes:
            for atom in atoms_in([size], lambda atom: atom not in self.atoms):
                if atom not in self.atoms:
                    self.atoms[atom] = len(self.atoms)
                    self.formulas.append(
                        (type(atom).__name__, atom.bounds, *map(self._form, atom.operands))
                    )
            self.formulas.append(self._form(size))
            self._sizes[size] = Symbol(f"#{len(self._sizes)}")
        return self._sizes[size]

    def _form(self, size: Size) -> Hashable:
        numbers = ((sorted(self.atoms[x] for x in atoms), n) for atoms, n in terms(size).items())
        return tuple((*atoms, n) for atoms, n in sorted(numbers))


def _with_sizes(launch: Launch, values: dict[Atom, Size]) -> Launch:
    if not values:
        return launch
    change = Substitution(values)
    closure = tuple(change(x) if isinstance(x, Expr) else x for x in launch.closure)
    amounts = launch.tasks, launch.scratch, launch.cycles, launch.shared, launch.second_tasks
    tasks, scratch, cycles, shared, second_tasks = map(change, amounts)
    rest = second_tasks, launch.callees, change(launch.rounds)
    return Launch(launch.name, closure, tasks, scratch, cycles, shared, *rest, launch.joint)
