"""What a kernel gives the entry function: a closure to run as tasks, and what those need.

The arguments of a task function of `runtime.abi` are 64-bit words: the `Header`, then the closure.
"""

from collections.abc import Sequence
from enum import IntEnum

from tilewright.ir.dtypes import I64, DType
from tilewright.ir.graph import Graph, Node
from tilewright.ir.indexing import Index, flatten
from tilewright.ir.sizes import Shape, Size, Symbol, round_up
from tilewright.kernels.routines import Argument, Captures, Closure, ClosureRoutine, Frame, Routine
from tilewright.records import record
from tilewright.runtime.abi import ALIGNMENT, Context, Status
from tilewright.targets import Target
from tilewright.vector.builder import Builder, Values
from tilewright.vector.ir import INDEX, POINTER, STATUS, Type, Value

TASK_PARAMETERS = (POINTER, INDEX, INDEX, POINTER)
"""The arguments, the number of the task, that of the thread, and the run's context."""


class Header(IntEnum):
    NUMBER = 0
    """Of the launch."""
    NBYTES = 1
    JOINT = 2
    """So far it is an `abi.Arguments`."""
    SCRATCH = 3
    PITCH = 4
    """The bytes of one thread's scratch memory."""
    ROUND = 5
    """How many times the launch has run all of its tasks. A second launch counts on from there."""


@record
class Launch:
    name: str
    """Kernels of one structure and the same fixed sizes have the same."""
    closure: Closure
    tasks: Size
    scratch: Size
    """In bytes, for each thread."""
    cycles: Size
    """Roughly how long it takes one core, which decides how many threads are worth having."""
    shared: Size = 0
    """In bytes: scratch that follows that of the threads."""
    second_tasks: Size = 0
    """Those of a second launch, which finishes what the first has left in the shared scratch."""
    callees: tuple[Routine, ...] = ()
    """What the kernel's own task function calls by name."""
    rounds: Size = 1
    """How many times the tasks run. Each round sees what the last wrote, and takes `cycles`."""
    joint: int = 0
    """The word of the closure at which an `abi.Joint` starts, or 0 if there is none."""

    @property
    def routines(self) -> list[Routine]:
        return [*self.callees, *(word for word in self.closure if isinstance(word, Routine))]


@record
class Work:
    """Tasks that a `Worker` does."""

    closure: Closure
    tasks: Size
    cycles: Size


@record
class Worker(ClosureRoutine):
    """Does one task, given its number, that of the thread and the context. It gives a status."""

    parameters = TASK_PARAMETERS[1:]


def pitch_symbol(position: int) -> Symbol:
    """How many elements apart the rows of an output start, if it is a part of a larger tensor."""
    return Symbol(f"?pitch{position}", stage=1)


@record
class Band:
    """A value of a kernel's body of which each thread holds a part, in its scratch memory."""

    node: Node
    origin: Size
    """Room for the address that its first element would have."""
    pitch: int
    """From one of its rows to the next."""

    def offset(self, shape: Shape, index: Index) -> Size:
        return flatten(index[:-1], shape[:-1]) * self.pitch + index[-1]


class CallSite:
    """One kernel's body, with where its operands, its results and its scratch memory lie.

    `row_axes` has the axis at which each output's rows begin. With 0 it is dense.
    """

    def __init__(self, name: str, body: Graph, target: Target, row_axes: Sequence[int]) -> None:
        self.name, self.body, self.target, self.row_axes = name, body, target, row_axes
        self.inputs = {node: Argument(i) for i, node in enumerate(body.inputs)}
        self.outputs: dict[Node, list[Argument]] = {node: [] for node in body.outputs}
        for position, node in enumerate(body.outputs, len(body.inputs)):
            self.outputs[node].append(Argument(position))
        self.rows = {body.outputs[i]: (x, pitch_symbol(i)) for i, x in enumerate(row_axes) if x}
        self.scratch_bytes: Size = 0
        self.band: Band | None = None

    def reserve(self, dtype: DType, length: Size) -> Size:
        """The offset of room that only one thread uses, and that holds junk when a task starts."""
        offset = self.scratch_bytes
        self.scratch_bytes += round_up(length * dtype.itemsize, ALIGNMENT)
        return offset

    def offset(self, node: Node, index: Index) -> Size:
        """How many elements into its memory an element of an output lies."""
        if node not in self.rows:
            return flatten(index, node.shape)
        (axis, pitch), shape = self.rows[node], node.shape
        return flatten(index[:axis], shape[:axis]) * pitch + flatten(index[axis:], shape[axis:])

    def launch(self, *works: Work) -> Launch:
        """One launch of all of their tasks."""
        keep = Captures()
        for work in works:
            keep.word(work.tasks)
            keep.closure(work.closure)
        tasks, cycles = sum(x.tasks for x in works), sum(x.cycles for x in works)
        return Launch(self.name, keep.close(Dispatch()), tasks, self.scratch_bytes, cycles)


@record
class Dispatch(Routine):
    """The task function for workers. Its closure has a number of tasks before each worker."""

    parameters = TASK_PARAMETERS

    def define(self, frame: Frame, arguments: Values) -> Value:
        b, (_, number, thread, context) = frame.b, arguments
        enter_task(frame)

        def try_worker(slot: Value, rest: Values) -> Values:
            tasks = frame.word(slot)
            with b.when(rest[0] < tasks):
                status = frame.invoke(slot + 1, rest[0], thread, context, gives=STATUS)
                b.return_if(rest[0] < tasks, status)
            return [rest[0] - tasks]

        b.fold(1, frame.word(2), 2, [number], try_worker)  # The first worker follows the list.
        return b.constant(Status.OK, STATUS)


def header_word(b: Builder, word: Header, type: Type = INDEX) -> Value:
    return b.load(type, b.offset(b.arguments[0], word.value, I64))


def enter_task(frame: Frame) -> None:
    """Finds the closure and the scratch memory of a task function."""
    b, (words, _, thread, _) = frame.b, frame.b.arguments
    frame.closure = b.offset(words, len(Header), I64)
    start, pitch = header_word(b, Header.SCRATCH, POINTER), header_word(b, Header.PITCH)
    frame.scratch_start = b.offset(start, pitch * thread)


def poll(b: Builder, thread: Value, context: Value) -> None:
    """Ends the task here if the run has been stopped. It costs a call and a clock reading."""
    function = b.load(POINTER, b.offset(context, Context.poll.offset))
    (status,) = b.call(function, [context, thread], STATUS)
    b.return_if(b.compare("ne", status, Status.OK), status)


def is_last_of(b: Builder, counter: Value, period: int) -> Value:
    """True once in `period` trips, a power of two, of a loop that counts in ones."""
    return b.compare("eq", counter & (period - 1), period - 1)
