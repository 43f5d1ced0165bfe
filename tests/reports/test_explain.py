import pytest

import tilewright as tw
from tests.onnx_models import attention_model


@pytest.mark.parametrize("target", ["x86-64-avx2", "aarch64-neon-macos"])
def test_the_report_needs_no_such_hardware(target):
    report = tw.explain(attention_model(), target=target, shapes={"q": (1, 2, 5, 8)})
    assert report.raised == {"attention": 1}
    attention, transpose = report.kernels
    assert (attention.kind, transpose.kind) == ("attention", "transpose")
    assert set(attention.sources) == {"scores", "scale", "weights", "mix", "heads"}
    assert (attention.flops, attention.bytes) == (2 * 2 * 5 * 5 * 16, 4 * 4 * 80)
    (exposed,) = [remark for remark in report.remarks if remark.status == "missed"]
    assert (exposed.pass_name, exposed.sources) == ("tokenize", ("turn",))
    assert "does not absorb" in exposed.message


def test_symbolic_costs_are_formulas():
    assert tw.explain(attention_model()).kernels[0].flops == "64*batch*length*length"


def test_the_minimal_pipeline_raises_only_what_the_source_names():
    report = tw.explain(attention_model(), optimize=False)
    assert report.raised == {"softmax": 1}
    assert "attention" not in {kernel.kind for kernel in report.kernels}
