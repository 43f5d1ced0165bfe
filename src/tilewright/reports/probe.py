"""Code that has each product both wide and narrow, and takes an input that says which to use.

So what each product does to a model's outputs takes one compile, and then a run for each.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from tilewright.ir import functions as fn
from tilewright.ir.builder import Builder
from tilewright.ir.composites import Attention
from tilewright.ir.dtypes import I64
from tilewright.ir.formats import NumberFormat
from tilewright.ir.graph import Node, Sources
from tilewright.ir.program import Program, spec_of
from tilewright.ir.scaled import ScaledAttention
from tilewright.ir.sizes import Size, Symbol, estimate, product, substitute
from tilewright.options import FULL_PRECISION, PRECISIONS
from tilewright.passes.budgets import own_names
from tilewright.passes.context import Context
from tilewright.passes.narrow import narrowed
from tilewright.passes.narrow.defaults import chosen_bits
from tilewright.pipeline import Compiled, pass_names, run_passes
from tilewright.plans.products import ScaledProduct
from tilewright.records import record
from tilewright.runtime.executable import Port
from tilewright.runtime.model import Model

_CHOICE = "the products that are narrow"


@record
class Site:
    """A product that can be narrowed, with its sizes for one feed."""

    names: Sources
    bits: int
    """The precision that the probe gives it."""
    formats: Mapping[int, NumberFormat]
    """By precision, the widest first. One at which it stays wide is left out."""
    multiplications: int
    weights: int


class Probe:
    """Products within branches and loops are left out."""

    def __init__(
        self,
        program: Program,
        context: Context,
        feed: Mapping[str, Any],
        threads: int | None = None,
    ) -> None:
        program, names = program.copy(), pass_names(context.optimize)
        place = names.index("narrow")
        run_passes(program, context, names[:place])
        self.sites: list[Site] = []
        self._feed, self._sizes = feed, _sizes_in(program, feed)
        program = self._with_choice(program, context)
        wide = replace(context, precision=FULL_PRECISION)
        # A lookup must not read the narrow copy of weights that are meant to be wide.
        run_passes(program, wide, [name for name in names[place:] if name != "tie"])
        self._model = Model(Compiled(program, wide).executable, threads)

    def run(self, narrow: range) -> dict[str, Any]:
        """The outputs with these sites narrow, and the others wide."""
        return self._model.run({**self._feed, _CHOICE: np.array([narrow.start, narrow.stop], I64)})

    def _with_choice(self, program: Program, context: Context) -> Program:
        old, b = program.graph, Builder()
        copies = {x: b.input(x.dtype, x.shape) for x in old.inputs}
        choice = b.input(I64, (2,))
        start, stop = (b.index(choice, 0, i) for i in range(2))
        for node in old.nodes()[len(copies) :]:
            b.sources = node.sources
            copies[node] = wide = b.emit(node.op, *(copies[x] for x in node.operands))
            if site := self._site(Builder(old), node, context):
                number, narrow = len(self.sites), narrowed(b, wide, context, site.bits)
                assert isinstance(narrow, Node)
                chosen = b.apply(fn.LE, start, number), b.apply(fn.LT, number, stop)
                copies[node] = b.select(b.apply(fn.AND, *chosen), narrow, wide)
                self.sites.append(site)
        b.graph.checks |= old.checks
        ports = (*program.interface.inputs, Port(spec_of(_CHOICE, choice.type)))
        return replace(
            program,
            graph=b.finish(*(copies[x] for x in old.outputs)),
            inputs=program.inputs | {_CHOICE: choice.type},
            declared=replace(program.interface, inputs=ports),
        )

    def _site(self, b: Builder, node: Node, context: Context) -> Site | None:
        formats = {}
        for bits in PRECISIONS:
            narrow = narrowed(b, node, context, bits)
            if isinstance(narrow, Node) and isinstance(narrow.op, ScaledProduct | ScaledAttention):
                formats[bits] = narrow.op.format
            b.graph.sweep()
        bits = chosen_bits(node, context) if formats else FULL_PRECISION
        if formats.get(bits) == formats.get(FULL_PRECISION):
            return None
        work, weights = (estimate(substitute(x, self._sizes)) for x in _work_and_weights(node))
        return Site(own_names(node, context), bits, formats, work, weights)


def _work_and_weights(node: Node) -> tuple[Size, Size]:
    a, *others = node.operands
    if isinstance(node.op, Attention):
        k, v = others[:2]
        return product(a.shape[:-1]) * k.shape[-2] * (a.shape[-1] + v.shape[-1]), 0
    return node.type.count * a.shape[-1], a.shape[-1] * node.shape[-1]


def _sizes_in(program: Program, feed: Mapping[str, Any]) -> dict[Symbol, int]:
    inputs = zip(program.inputs, program.graph.inputs, strict=True)
    shapes = [(x.shape, getattr(feed.get(name), "shape", ())) for name, x in inputs]
    pairs = (pair for own, fed in shapes for pair in zip(own, fed, strict=False))
    return {size: number for size, number in pairs if isinstance(size, Symbol)}
