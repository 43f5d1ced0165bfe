import json

import numpy as np
import onnx

from tests.cli.test_commands import tilewright  # noqa: F401
from tests.frontends.onnx.support import parse, weights


def test_a_tuned_precision_is_a_file_that_other_commands_read(tilewright):  # noqa: F811
    model = parse("(float[n, 64] x) => (y) { [project] y = MatMul(x, w) }")
    model.graph.initializer.append(onnx.numpy_helper.from_array(weights(64, 32), "w"))
    onnx.save(model, "p.onnx")
    np.savez("x.npz", x=weights(40, 64))
    tilewright("tune p.onnx -i x.npz -i x.npz --error 0.002 -o p.json")
    assert json.loads(tilewright("tune p.onnx -i x.npz --error 0.002")) == {"*": 16}
    plain = tilewright("explain p.onnx --precision 16")
    assert plain != tilewright("explain p.onnx")
    assert plain == tilewright("explain p.onnx --precision p.json")
    assert plain == tilewright('explain p.onnx --precision {"pro*":16}')
    assert "'project'" in tilewright('compile p.onnx -o p.tw --precision {"projet":8}', fails=True)
    assert "x.npz" in tilewright("run p.onnx --precision x.npz", fails=True)
    assert "the inputs" in tilewright("tune p.onnx -i x.npz -o x.npz", fails=True)
