"""Non-maximum suppression of boxes."""

import numpy as np

from tilewright.ir.dtypes import F32, F64, I64, Array
from tilewright.ir.graph import Op, TensorType, expect
from tilewright.ir.sizes import Size
from tilewright.records import record


@record
class Suppress(Op):
    """`suppress(edges, scores, overlap, floor)` picks boxes in each class of each image.

    `edges` are `[images, 4, boxes]`: the low and the high one along each axis. `scores` are
    `[images, classes, boxes]`. Boxes are visited from the highest score down, unless that is NaN
    or at most `floor`. One is picked unless its intersection over union with an earlier pick
    exceeds `overlap`. The result has the positions of the first `most` picks, and then -1.
    """

    most: Size
    arithmetic = True

    def infer(self, *operands: TensorType) -> TensorType:
        edges, scores, *limits = operands
        expect(scores.rank == 3 and scores.dtype in (F32, F64), f"{scores} does not hold scores")
        images, classes, boxes = scores.shape
        expect(edges == TensorType(scores.dtype, (images, 4, boxes)), f"{edges} are no edges")
        expect(limits == [TensorType(scores.dtype, ())] * 2, f"{limits} are no limits")
        return TensorType(I64, (images, classes, self.most))

    def evaluate(self, *operands: Array) -> Array:
        edges, scores, overlap, floor = operands
        assert isinstance(self.most, int)
        picks = np.full((*scores.shape[:2], self.most), -1, I64)
        for image, label in np.ndindex(scores.shape[:2]):
            own, low, high = scores[image, label], edges[image, ::2], edges[image, 1::2]
            areas = np.maximum(high - low, 0).prod(0)
            waiting = np.flatnonzero(~(own <= floor) & ~np.isnan(own))
            waiting = waiting[np.argsort(-own[waiting], kind="stable")]
            for slot in range(self.most):
                if not len(waiting):
                    break
                best, waiting = waiting[:1], waiting[1:]
                picks[image, label, slot] = best[0]
                ends = np.minimum(high[:, best], high[:, waiting])
                shared = np.maximum(ends - np.maximum(low[:, best], low[:, waiting]), 0).prod(0)
                waiting = waiting[~(shared / (areas[best] + areas[waiting] - shared) > overlap)]
        return picks
