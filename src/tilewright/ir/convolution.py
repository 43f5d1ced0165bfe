"""The forms in which direct convolutions and pools reach their kernels, on a padded image."""

from math import gcd

from tilewright.ir.graph import Node, TensorType, expect
from tilewright.ir.indexing import Index, unflatten
from tilewright.ir.ops import Reduce, Windows
from tilewright.ir.sizes import Shape, Size, product
from tilewright.records import record


@record
class Patches(Windows):
    """The windows over `[n, *space, groups*inputs]` as the matrices `[groups, pixels, depth]`.

    A row holds one window of one group's channels, so a convolution is a product with this view.
    """

    groups: int

    def infer(self, *operands: TensorType) -> TensorType:
        (x,) = operands
        expect(self.axis == 1 and x.rank == len(self.window) + 2, f"{x} is not an image")
        depth = product(self.window) * (x.shape[-1] // self.groups)
        return TensorType(x.dtype, (self.groups, x.shape[0] * product(self.counts), depth))

    def source_index(self, index: Index, source: Shape) -> Index:
        (group, row, column), inputs = index, source[-1] // self.groups
        pixel = unflatten(row, (source[0], *self.counts))
        *tap, channel = unflatten(column, (*self.window, inputs))
        return super().source_index((*pixel, *tap, group * inputs + channel), source)


def is_pool(node: Node) -> bool:
    """Whether it reduces each window over `[n, *space, channels]`."""
    if not isinstance(node.op, Reduce) or type(windows := node.operands[0].op) is not Windows:
        return False
    rank = len(windows.window)
    is_image = windows.axis == 1 and node.operands[0].rank == 2 * rank + 2
    return is_image and node.op.axes == tuple(range(rank + 1, 2 * rank + 1))


def outputs_abreast(outputs: Size, lanes: int) -> int:
    """How many outputs of a narrow group lie side by side in a vector. The others take turns."""
    return gcd(outputs, lanes) if isinstance(outputs, int) else 1
