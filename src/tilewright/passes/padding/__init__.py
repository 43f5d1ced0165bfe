"""Computes only the tokens of a padded batch that an output can depend on.

It is the slice pass with a list of rows in place of a range. A token is left out if every attention
masks it as a key, and nothing else reads it. Which those are is worked out in each run, from the
model's own masks.

    region    which nodes can work on packed rows, found from the outputs back
    readers   which rows a pooling or a slice reads
    masks     which keys an attention can see
    packing   the rewrite
"""

from tilewright.ir.graph import Sources, merge_sources
from tilewright.ir.program import Program
from tilewright.passes.context import Context, Remark
from tilewright.passes.padding.masks import Batch, Masks
from tilewright.passes.padding.packing import pack_region
from tilewright.passes.padding.region import Obstacle, Region
from tilewright.passes.simplify import simplify
from tilewright.passes.slices import lift_slices


def skip_padding(program: Program, context: Context) -> None:
    """A stream is left alone, as later calls attend to whatever it computes."""
    if program.interface.state:
        if context.skip_padding:
            _miss(context, (), "padding is computed, as a stream keeps all of its tokens")
        return
    masks = Masks(program.graph)
    for reason, node in masks.refusals.items():
        _miss(context, node.sources, f"padding is computed, as {reason}")
    if context.skip_padding and not (masks.refusals or masks.batches()):
        _miss(context, (), "there is no padding, as no attention has a mask that an input sets")
    for batch in masks.batches():  # An encoder and its decoder each have their own tokens.
        if _pack(program, masks, batch, context):
            simplify(program.graph, context)
            if lift_slices(program.graph, context):
                simplify(program.graph, context)
            masks = Masks(program.graph)


def _miss(context: Context, sources: Sources, message: str) -> None:
    context.remarks.append(Remark("padding", "missed", sources, message))


def _pack(program: Program, masks: Masks, batch: Batch, context: Context) -> bool:
    def miss(sources: Sources, reason: str) -> bool:
        _miss(context, sources, f"padding in {batch} is computed, as {reason}")
        return False

    region = Region(masks, batch, context.skip_padding)
    if obstacle := region.obstacle():
        lasting = Region(masks, batch, zeroes_outputs=True).obstacle()
        hint = "" if lasting else ": skip_padding=True would skip it, and give zeros there"
        obstacle = lasting or obstacle
        return miss(obstacle.node.sources, _reason(program, obstacle) + hint)
    if not region.saves_work:
        return False
    thresholds = {}
    for node in region.attentions:
        if not (threshold := masks.threshold(node, on_trust=context.skip_padding)):
            reason = "a score might outweigh the mask: skip_padding=True would trust the mask"
            return miss(node.sources, reason)
        thresholds[node] = threshold
    sources = merge_sources(x.sources for x in thresholds)
    message = f"padding in {batch} is skipped: the tokens that are masked, and that nothing reads"
    context.remarks.append(Remark("padding", "applied", sources, message))
    pack_region(region, thresholds)
    return True


def _reason(program: Program, obstacle: Obstacle) -> str:
    if obstacle.is_output:
        name = program.output_names[program.graph.outputs.index(obstacle.node)]
        return f"output '{name}' holds every position"
    return f"this {obstacle.node.op.name} may read it"
