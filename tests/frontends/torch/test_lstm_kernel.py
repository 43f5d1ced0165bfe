"""`nn.LSTM` gets the kernel that ONNX's layers do."""

import pytest

from tests.native import kinds_of, lowered

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.slow


def test_each_direction_is_one_kernel(programs):
    layer, x = torch.nn.LSTM(6, 40, bidirectional=True).eval(), torch.randn(7, 3, 6)
    with torch._dynamo.config.patch(allow_rnn=True):
        compiled = torch.compile(layer, backend="tilewright", fullgraph=True)
        torch.testing.assert_close(compiled(x), layer(x), rtol=1e-5, atol=1e-5)
    (program,) = programs
    assert kinds_of(lowered(program)).count("recurrent") == 2
