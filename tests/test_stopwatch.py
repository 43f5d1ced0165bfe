"""A compile logs the time of each of its stages."""

import logging

from tests.onnx_models import attention_model
from tilewright import compile
from tilewright.pipeline import PASSES


def test_every_pass_and_stage_is_logged(caplog):
    with caplog.at_level(logging.DEBUG, "tilewright.time"):
        compile(attention_model(), cache=False)
    stages = {x.lap.stage for x in caplog.records if x.name == "tilewright.time"}
    assert {*PASSES, "bufferize", "emit", "legalize", "write", "llvm"} <= stages
