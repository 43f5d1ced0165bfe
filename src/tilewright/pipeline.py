"""The road from a graph to object code, in order.

PASSES      graph IR, until each region is a kernel     passes/
bufferize   launches over buffers                       bufferize/
emit        vector IR, one unit a kernel                kernels/, codegen/
legalize    vector IR on registers and tiles            vector/
lower       LLVM IR, then object code                   codegen/
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import cached_property
from typing import TypeAlias

from tilewright.bufferize import bufferize
from tilewright.bufferize.verifier import verify as verify_schedule
from tilewright.bufferize.weights import Weights
from tilewright.codegen.background import Background
from tilewright.codegen.entry import ENTRY, emit_entry
from tilewright.codegen.llvm import write_llvm
from tilewright.codegen.machine import emit_assembly
from tilewright.codegen.objects import Objects
from tilewright.codegen.units import Collection, Listing, Units
from tilewright.ir import ops
from tilewright.ir.graph import Graph, Node
from tilewright.ir.origins import labels_of
from tilewright.ir.program import Program
from tilewright.ir.verifier import MalformedGraphError, verify
from tilewright.kernels.launches import Launch
from tilewright.options import ByNode, Options
from tilewright.passes.assemble import assemble_concats
from tilewright.passes.budgets import product_names
from tilewright.passes.context import Context
from tilewright.passes.decompose import decompose
from tilewright.passes.narrow import narrow_products
from tilewright.passes.narrow.importance import weigh_products
from tilewright.passes.pack import pack_weights
from tilewright.passes.padding import skip_padding
from tilewright.passes.quantize import lower_quantization
from tilewright.passes.raising import raise_ops
from tilewright.passes.recur import fuse_recurrences
from tilewright.passes.simplify import simplify
from tilewright.passes.slices import lift_slices
from tilewright.passes.split import split_reductions
from tilewright.passes.state import hold_state
from tilewright.passes.streams import serve_streams
from tilewright.passes.tie import tie_embeddings
from tilewright.passes.tokenize import tokenize
from tilewright.passes.transposes import MOST_ROUNDS, move_transposes
from tilewright.passes.transposes.gathers import gather_pixels
from tilewright.passes.unify import unify_sizes
from tilewright.progress import reached
from tilewright.runtime.executable import Executable
from tilewright.stopwatch import timed
from tilewright.vector.ir import Module
from tilewright.vector.lowering import lower_module

Pass: TypeAlias = Callable[[Program, Context], None]


def on_each_graph(rewrite: Callable[[Graph, Context], None]) -> Pass:
    """A pass over the bodies of a program's branches and loops, and then its main graph."""

    def run(program: Program, context: Context) -> None:
        for graph in _innermost_first(program.graph):
            rewrite(graph, context)

    return run


def then_simplify(rewrite: Callable[[Graph, Context], bool], rounds: int = 1) -> Pass:
    """For a pass that says whether it changed the graph. It repeats while it does."""

    def run(graph: Graph, context: Context) -> None:
        for _ in range(rounds):
            if not rewrite(graph, context):
                return
            simplify(graph, context)

    return on_each_graph(run)


PASSES: dict[str, Pass] = {
    "weigh": weigh_products,
    "state": hold_state,
    "unify": lambda program, context: unify_sizes(program.graph, context),
    "simplify": on_each_graph(simplify),
    "raise": then_simplify(raise_ops),
    "quantize": then_simplify(lower_quantization),
    "slices": then_simplify(lift_slices),
    "gathers": then_simplify(gather_pixels),
    "padding": skip_padding,
    "transposes": then_simplify(move_transposes, MOST_ROUNDS),
    "decompose": then_simplify(decompose),
    "split": on_each_graph(split_reductions),
    "narrow": on_each_graph(narrow_products),
    "recur": on_each_graph(fuse_recurrences),
    "pack": on_each_graph(pack_weights),
    "tie": on_each_graph(tie_embeddings),
    "tokenize": on_each_graph(tokenize),
    "assemble": on_each_graph(assemble_concats),
    "streams": serve_streams,
}

OPTIMIZATIONS = (
    "raise",
    "quantize",
    "slices",
    "padding",
    "gathers",
    "transposes",
    "recur",
    "tie",
    "assemble",
)
"""The minimal pipeline skips these, tokenizes without fusing, and bufferizes without aliases."""


def pass_names(optimize: bool) -> list[str]:
    return [name for name in PASSES if optimize or name not in OPTIMIZATIONS]


def run_passes(program: Program, context: Context, names: Iterable[str] | None = None) -> None:
    if isinstance(context.precision, ByNode) and not context.products:
        context.products = product_names(program.graph)
    for name in pass_names(context.optimize) if names is None else names:
        reached(f"pass {name}")
        with timed(name):
            PASSES[name](program, context)
        if context.verify:
            try:
                verify(program.graph)
            except MalformedGraphError as error:
                raise MalformedGraphError(f"after pass {name}, {error}") from None


def _innermost_first(graph: Graph) -> list[Graph]:
    holders = [x.op for x in graph.nodes() if isinstance(x.op, ops.MultiResult)]
    regions = [
        region for op in holders if not isinstance(op, ops.Kernel) for region in op.regions()
    ]
    return [*(inner for region in regions for inner in _innermost_first(region)), graph]


class Compiled:
    """The stages that follow the passes. Those after bufferization are made on demand.

    With `consume`, the program gives up each weight once that is packed, so memory holds it once.
    """

    def __init__(self, program: Program, context: Context, consume: bool = False) -> None:
        self._consume = consume
        self.program, self.context, self.target = program, context, context.target
        self.weights = Weights()
        with timed("bufferize"):
            self.schedule = bufferize(program.graph, self.weights, aliases=context.optimize)
        if context.verify:
            verify_schedule(self.schedule)

    def emit(self, collection: Collection) -> Units:
        """Adds every function that the collection lacks. The entry is the last."""
        units, steps = Units(self.target, collection), list(self.schedule.launches())
        for number, step in enumerate(steps, 1):
            reached(f"kernel {number} of {len(steps)}")
            units.add(step)
        with timed("emit entry"):
            entry = emit_entry(self.program, self.schedule, units)
        collection.add(entry, None)
        return units

    @cached_property
    def _listed(self) -> tuple[Module, Units]:
        listing = Listing()
        return listing.module, self.emit(listing)

    @property
    def module(self) -> Module:
        return self._listed[0]

    @cached_property
    def legal(self) -> Module:
        return lower_module(self.module, self.target)

    @cached_property
    def llvm(self) -> str:
        """As one module, in which only the entry is visible from outside."""
        return write_llvm(self.legal)

    @cached_property
    def assembly(self) -> str:
        return emit_assembly([self.llvm], self.target)

    @cached_property
    def executable(self) -> Executable:
        """LLVM and NumPy release the GIL, so both work while Python emits the next unit."""
        with Objects(self.target, self.context.cache) as objects, Background[None]() as packer:
            constants, jobs = self.weights.packing(self._consume)
            for job in jobs:
                packer.submit(timed("weights")(job))
            launches = self.emit(objects).launches
            packer.results()
            codes = {name: unit.code for name, unit in objects.finish().items()}
        return Executable(
            code=codes.pop(ENTRY),
            entry=ENTRY,
            constants=tuple(constants),
            inputs=self.program.input_specs,
            outputs=self.program.output_specs,
            metadata=self.program.metadata,
            triple=self.target.triple,
            features=self.target.features,
            units=tuple(codes.values()),
            declared=self.program.declared and self.program.interface,
            guards=self.program.guards,
            launches=tuple((x.name, labels_of(s.node.sources)) for s, x in launches.items()),
            mixtures=self.weights.mixtures,
        )

    @cached_property
    def launched(self) -> list[tuple[Node, Launch]]:
        """Each launch's node and unit, in the order of the launches' numbers."""
        return [(step.node, launch) for step, launch in self._listed[1].launches.items()]


def lower(program: Program, context: Context, consume: bool = False) -> Compiled:
    """Rewrites the program in place, and leaves the later stages to be asked for."""
    run_passes(program, context)
    return Compiled(program, context, consume=consume)


def lower_each(
    read: Callable[[], Program], options: Options, cache: bool = False, consume: bool = True
) -> Iterator[Compiled]:
    """For each target in turn, from a program of its own."""
    for target in Context.of(options).fleet:
        yield lower(read(), replace(Context.of(options, cache), target=target), consume)
