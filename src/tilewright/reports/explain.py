"""`tilewright.explain`: what was raised, which kernels run, and what was missed."""

from collections import Counter
from collections.abc import Sequence

from tilewright.frontends import Source, read
from tilewright.ir import ops
from tilewright.ir.composites import Attention, Composite, Conv
from tilewright.ir.dtypes import short_name
from tilewright.ir.graph import Node, Sources
from tilewright.ir.origins import module_of
from tilewright.ir.program import Program
from tilewright.ir.scaled import ScaledAttention
from tilewright.options import Bits, Options, Shapes, StatePairs, Targets
from tilewright.passes.context import Context, Remark
from tilewright.pipeline import Compiled, pass_names, run_passes
from tilewright.plans.products import ScaledProduct
from tilewright.records import record
from tilewright.reports.costs import chief_sources, cost_of
from tilewright.runtime.shield import shielded

RAISED = ("attention", "softmax", "log_softmax", "layer_norm", "rms_norm", "gelu", "silu", "rotary")


@record
class KernelReport:
    """One launch. Launches of the same code have the same name."""

    name: str
    kind: str
    sources: Sources
    dtype: str
    """What its products multiply, such as `f32`, `u8*i8`, or `i8*i4/32` in scaled blocks of 32.

    Without any, its first result's.
    """
    flops: int | str
    """A formula, where sizes are symbolic."""
    bytes: int | str
    """The size of its operands and results."""
    reads: tuple[int, ...]
    """The positions of the launches whose results it reads."""
    modules: tuple[str, ...] = ()
    """The paths of the modules that its sources lie in, if PyTorch's exporter has recorded them."""


@record
class Report:
    raised: dict[str, int]
    kernels: tuple[KernelReport, ...]
    remarks: tuple[Remark, ...]


@shielded()
def explain(
    source: Source,
    *,
    target: Targets = "host",
    shapes: Shapes | None = None,
    function: str | None = None,
    optimize: bool = True,
    precision: Bits = None,
    outputs: Sequence[str] | None = None,
    state: StatePairs | None = None,
    strict: bool = True,
    skip_padding: bool = False,
    operators: Sequence[object] = (),
) -> Report:
    """Says how a model is compiled for `target`, which need not be this machine."""
    options = Options.checked(
        target=target,
        shapes=shapes,
        function=function,
        optimize=optimize,
        precision=precision,
        outputs=outputs,
        state=state,
        strict=strict,
        skip_padding=skip_padding,
        operators=operators,
    )
    context = Context.of(options)
    return lower_and_report(read(source, options), context)[1]


def lower_and_report(program: Program, context: Context) -> tuple[Compiled, Report]:
    names = pass_names(context.optimize)
    asked = context.precision
    if program.allowed_precision and isinstance(asked, int) and program.allowed_precision < asked:
        message = (
            f"the model allows narrower products: ask for precision={program.allowed_precision}"
        )
        context.remarks.append(Remark("narrow", "missed", (), message))
    run_passes(program, context, names[: names.index("decompose")])
    counts = Counter(
        node.op.name for node in program.graph.all_nodes() if isinstance(node.op, Composite)
    )
    run_passes(program, context, names[names.index("decompose") :])
    compiled = Compiled(program, context)
    places = {node: place for place, (node, _) in enumerate(compiled.launched)}
    kernels = tuple(_describe(node, launch.name, places) for node, launch in compiled.launched)
    raised = {name: counts[name] for name in RAISED if counts[name]}
    return compiled, Report(raised, kernels, tuple(context.remarks))


def _describe(node: Node, name: str, places: dict[Node, int]) -> KernelReport:
    assert isinstance(node.op, ops.Kernel)
    body = node.op.body
    products = [x for x in body.nodes() if isinstance(x.op, ops.MatMul | Attention | Conv)]
    multiplied = products[0].operands[:2] if products else body.outputs[:1]
    dtype = "*".join(dict.fromkeys(short_name(x.dtype) for x in multiplied))
    if products and isinstance(products[0].op, ScaledProduct | ScaledAttention):
        dtype = str(products[0].op.format)
    reads = sorted({places[x] for x in map(_producer, node.operands) if x in places})
    flops, nbytes = (size if isinstance(size, int) else str(size) for size in cost_of(body))
    sources = chief_sources(node)
    modules = tuple(dict.fromkeys(filter(None, map(module_of, sources))))
    return KernelReport(name, node.op.kind, sources, dtype, flops, nbytes, tuple(reads), modules)


def _producer(node: Node) -> Node:
    return _producer(node.operands[0]) if isinstance(node.op, ops.Reshape | ops.Result) else node
