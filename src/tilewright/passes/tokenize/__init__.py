"""Groups ops into kernels.

Products come first, and take their siblings and epilogues. Transposes that the target will not
absorb get kernels of their own. What is left is fused, from the outputs back, into loop nests.
"""

from tilewright.ir.algorithms.recurrence import Recurrence
from tilewright.ir.graph import Graph
from tilewright.passes.context import Context
from tilewright.passes.tokenize.bands import join_bands
from tilewright.passes.tokenize.families import share_code
from tilewright.passes.tokenize.loops import group_loops
from tilewright.passes.tokenize.outline import outline
from tilewright.passes.tokenize.partition import Partition
from tilewright.passes.tokenize.products import (
    absorb_padding,
    absorb_scales,
    group_products,
    store_images,
)
from tilewright.passes.tokenize.separable import join_separable
from tilewright.passes.tokenize.transposes import expose_transposes


def tokenize(graph: Graph, context: Context) -> None:
    partition = Partition(graph)
    for node in partition.nodes:
        if isinstance(node.op, Recurrence):  # The microkernel reads its weights.
            partition.store(node.operands[0])
    group_products(partition, context)
    join_bands(partition, context)
    join_separable(partition, context)
    expose_transposes(partition, context)
    absorb_padding(partition, context)
    absorb_scales(partition, context)
    store_images(partition)
    group_loops(partition, context)
    graph.become(outline(partition))
    if context.optimize:
        share_code(graph)
