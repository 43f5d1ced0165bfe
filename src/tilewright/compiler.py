"""`tilewright.compile`. The compiler itself is imported only when the cache misses."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from tilewright.cache.models import Found, ModelCache
from tilewright.cache.origin import Origin
from tilewright.errors import Error
from tilewright.frontends import Source, check_source, format_of, read
from tilewright.frontends.values import CallNeededError
from tilewright.options import Bits, Options, Precision, Shapes, StatePairs, Targets
from tilewright.progress import LOGGER, compiling
from tilewright.runtime.executable import Executable
from tilewright.runtime.model import Model
from tilewright.runtime.sharing import joined
from tilewright.runtime.shield import shielded
from tilewright.runtime.threads import thread_count
from tilewright.shipping.sources import Provenance, provenance_of
from tilewright.specialization import VariantBuilder, generate, settings_of

if TYPE_CHECKING:
    from tilewright.ir.program import Program


def compile(
    source: Source,
    *,
    target: Targets = "host",
    threads: int | None = None,
    shapes: Shapes | None = None,
    function: str | None = None,
    optimize: bool = True,
    cache: bool = True,
    precision: Bits = None,
    outputs: Sequence[str] | None = None,
    state: StatePairs | None = None,
    strict: bool = True,
    skip_padding: bool = False,
    mapped: bool = False,
    operators: Sequence[object] = (),
) -> Model:
    """Compiles a model: a path, ONNX bytes, a `ModelProto` or PyTorch's `ExportedProgram`.

    A list as `target` gives code for each, of which a machine takes the first that it can run.
    `shapes` pins the sizes of inputs, as in `{"input_ids": (1, 128)}`, and `function` picks one of
    an MLIR file's functions. Without `optimize` nothing is raised or fused. `precision` says
    how many bits the operands of products need: 16, 8 and 6 to 4 trade accuracy for speed. A dict
    says it by node, as in `{"*": 8, "/stem/*": 16}`.

    `outputs` lists what to compute, as in `["logits[:, -1:]"]`. `state` maps outputs to the inputs
    that they feed in a stream, or is `"auto"`. Without `strict`, sizes that share a name may
    differ. A call that breaks what the code assumes gets a variant, which is compiled then.

    With `skip_padding`, tokens that every attention masks are not computed even for outputs that
    hold them, which then have zeros there.

    With `mapped`, the weights stay in the cache's file, where processes share them.
    `operators` are ONNX functions that define an ONNX model's custom nodes.
    """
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
    return compile_source(source, options, threads, cache, mapped)


@shielded()
def compile_source(
    source: Source,
    options: Options,
    threads: int | None = None,
    cache: bool = True,
    mapped: bool = False,
) -> Model:
    check_source(source)
    thread_count(threads)
    if mapped and not cache:
        raise Error("mapped=True shares weights through the compile cache, so it needs cache=True")
    models = ModelCache(bool(mapped)) if cache else None
    origin = Origin(source, options.data_folder)
    if origin.is_live:
        return _compile_live(origin, options, threads, cache, mapped)
    versions: dict[str, object] = {}

    def read_noting_files() -> Program:
        program = read(origin.source, options)
        versions.update({**program.data_files, **versions})
        return program

    def build() -> tuple[Executable, Mapping[str, object]]:
        with compiling(origin.label):
            return generate(read_noting_files, options, cache=bool(cache)), versions

    try:
        settings = f"{format_of(source)} {settings_of(options)}"
        found = models.find(origin, settings, build) if models else Found(build()[0], None)
    except CallNeededError as error:
        LOGGER.info("%s has no code until it is called: %s", origin.label, error)
        builder = VariantBuilder.with_copy(origin, options, models)
        provenance = provenance_of(origin, options, builder.data_files, None, builder.data_files)
        return Model(builder.without_code(str(error)), threads, builder, provenance)
    files = found.data_files or versions
    provenance = provenance_of(origin, options, files, found.fingerprint, versions)
    if all(guard.strict for guard in found.executable.guards):
        return Model(found.executable, threads, source=provenance)
    builder = VariantBuilder.rereading(origin, found.fingerprint, versions, options, models)
    return Model(found.executable, threads, builder, provenance)


def _compile_live(
    origin: Origin, options: Options, threads: int | None, cache: bool, mapped: bool
) -> Model:
    """Its source cannot be read again, so the model keeps the lowered graph for an export."""
    from tilewright.pipeline import lower_each

    if mapped:
        raise Error("mapped=True needs a file: write the program with torch.export.save")
    with compiling(origin.label):
        each = list(lower_each(lambda: read(origin.source, options), options, bool(cache)))
        return Model(joined(x.executable for x in each), threads, source=Provenance(lambda: each))


@shielded()
def compile_program(
    program: Program,
    target: str = "host",
    threads: int | None = None,
    optimize: bool = True,
    precision: Precision | None = None,
    skip_padding: bool = False,
    cache: bool = False,
) -> Model:
    """Rewrites the program's graph in place. With `cache`, kernels are shared with other models."""
    options = Options.checked(
        target=target, optimize=optimize, precision=precision, skip_padding=skip_padding
    )
    with compiling("a graph"):
        return Model(generate(lambda: program, options, consume=False, cache=cache), threads)
