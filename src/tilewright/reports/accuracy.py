"""What a `precision` costs: the error of each output, and the products that lose the most."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from tilewright.ir.builder import Builder
from tilewright.ir.dtypes import F32, F64, Array
from tilewright.ir.graph import Node, Sources
from tilewright.ir.program import Program
from tilewright.ir.scaled import ScaledAttention
from tilewright.options import FULL_PRECISION
from tilewright.passes.context import Context
from tilewright.passes.narrow import narrowed
from tilewright.pipeline import Compiled, lower, pass_names, run_passes
from tilewright.plans.products import ScaledProduct
from tilewright.records import record
from tilewright.runtime.model import Model


@record
class ProductError:
    """That of one product alone, on the operands that it has at full precision."""

    sources: Sources
    format: str
    error: float


def l2_error(actual: Array, expected: Array) -> float:
    """The norm of the difference, as a share of the norm of what is expected."""
    if actual.shape != expected.shape:
        return np.inf
    actual, expected = actual.astype(F64).ravel(), expected.astype(F64).ravel()
    differs = (actual != expected) & ~(np.isnan(actual) & np.isnan(expected))
    size = np.linalg.norm(expected[np.isfinite(expected)]) or 1
    return float(np.linalg.norm(actual[differs] - expected[differs]) / size)


def output_errors(
    program: Program, context: Context, feed: Mapping[str, Array]
) -> dict[str, float]:
    """Of each output of generated code, against the same at full precision."""
    program = replace(program, declared=None, pairs={})
    narrow, full = (
        Model(lower(program.copy(), replace(context, precision=bits)).executable).run(feed)
        for bits in (context.precision, FULL_PRECISION)
    )
    return {name: l2_error(narrow[name], full[name]) for name in full}


def product_errors(
    program: Program, context: Context, feed: Mapping[str, Array]
) -> list[ProductError]:
    """The largest first. Products within branches and loops are left out.

    One run computes every product both ways, and goes on with the wide result.
    """
    program, names = replace(program.copy(), pairs={}), pass_names(context.optimize)
    graph, place = program.graph, names.index("narrow")
    run_passes(program, context, names[:place])
    products, norms = [], []
    for node in graph.nodes():
        b = Builder(graph, node.sources)
        narrow = narrowed(b, node, context)
        if isinstance(narrow, Node) and isinstance(narrow.op, ScaledProduct | ScaledAttention):
            products.append((node.sources, str(narrow.op.format)))
            wide = b.cast(node, F32)
            parts = b.sub(b.cast(narrow, F32), wide), wide
            norms += [b.sum(b.mul(x, x), range(x.rank)) for x in parts]
    if not products:
        return []
    Builder(graph).finish(*norms)
    run_passes(program, replace(context, precision=FULL_PRECISION), ["split", *names[place:]])
    measuring = replace(program, output_names=list(map(str, range(len(norms)))), declared=None)
    squares = iter(Model(Compiled(measuring, context).executable).run(feed).values())
    errors = [
        ProductError(*product, float(np.sqrt(next(squares) / (next(squares) or 1))))
        for product in products
    ]
    return sorted(errors, key=lambda x: -x.error)
