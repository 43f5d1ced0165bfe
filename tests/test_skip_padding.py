"""`skip_padding` at each door, on ONNX Runtime's fused attention and its mask of -10000."""

import subprocess
import sys

import numpy as np
import onnx.parser
import onnxruntime
import pytest
from typer.testing import CliRunner

import tilewright as tw
from tests.support import assert_close
from tilewright.cli import app
from tilewright.frontends import read
from tilewright.options import Options
from tilewright.passes.context import Context
from tilewright.pipeline import lower
from tilewright.timing.profile import costs

TEXT = """
<ir_version: 10, opset_import: ["": 20, "com.microsoft": 1]>
encode (float[batch, n, 16] x, int32[batch, n] mask) => (float[batch, n, 16] hidden) {
    a = LayerNormalization(x, scale)
    b = com.microsoft.Attention <num_heads = 2> (a, first, bias, mask)
    c = com.microsoft.SkipLayerNormalization(a, b, scale)
    [last] hidden = com.microsoft.Attention <num_heads = 2> (c, second, bias, mask)
}
"""
MASK = np.array([[1, 1, 0, 0, 0], [0, 0, 1, 0, 1]], np.int32)
FEED = {"x": np.random.default_rng(0).standard_normal((2, 5, 16), np.float32), "mask": MASK}


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    model, rng = onnx.parser.parse_model(TEXT), np.random.default_rng(1)
    for name, shape in {"scale": 16, "bias": 48, "first": (16, 48), "second": (16, 48)}.items():
        value = rng.standard_normal(shape, np.float32) / 2
        model.graph.initializer.append(onnx.numpy_helper.from_array(value, name))
    onnx.save(model, path := tmp_path_factory.mktemp("padding") / "model.onnx")
    np.savez(path.with_name("in.npz"), **FEED)
    return path


@pytest.fixture(scope="module")
def whole(path):
    return onnxruntime.InferenceSession(path).run(None, FEED)[0]


def test_the_cache_tells_the_option_apart(path, whole):
    for skips in (False, True, False):
        (hidden,) = tw.InferenceSession(path, skip_padding=skips).run(None, FEED)
        assert_close(hidden, whole * MASK[..., None] if skips else whole)


@pytest.mark.slow
def test_replaced_sessions_take_it(path, whole, tmp_path):
    script = """
import sys, numpy, onnxruntime, tilewright
tilewright.replace_onnxruntime(skip_padding=True)
session = onnxruntime.InferenceSession(sys.argv[1])
numpy.save(sys.argv[3], session.run(None, dict(numpy.load(sys.argv[2])))[0])
"""
    files = path, path.with_name("in.npz"), tmp_path / "out.npy"
    subprocess.run([sys.executable, "-c", script, *files], check=True)
    assert_close(np.load(files[-1]), whole * MASK[..., None])


def test_the_command_line_takes_it(path, whole, tmp_path):
    def printed(*words):
        result = CliRunner().invoke(app, list(map(str, words)))
        assert result.exit_code == 0, result.output
        return " ".join(result.output.split())

    feed, out = ("-i", path.with_name("in.npz")), tmp_path / "out.npz"
    printed("run", path, *feed, "--skip-padding", "-o", out)
    assert_close(np.load(out)["hidden"], whole * MASK[..., None])
    assert "skip_padding=True would skip it" in printed("explain", path)
    assert "Padding in [batch, n] is skipped" in printed("explain", path, "--skip-padding")
    assert "generated code: within" in printed("check", path, *feed, "--skip-padding")


def test_a_first_position_needs_no_option(path, whole):
    outputs = ["hidden[:, 0]"]
    remarks = tw.explain(path, outputs=outputs).remarks
    assert [x.status for x in remarks if x.pass_name == "padding"] == ["applied"]
    assert_close(tw.compile(path, outputs=outputs).run(FEED)["hidden"], whole[:, 0])


def test_a_profile_counts_the_real_tokens(path):
    compiled = lower(read(path), Context.of(Options(skip_padding=True)))
    kinds = [node.op.kind for node, _ in compiled.launched]
    flops, _ = costs(compiled, FEED)[kinds.index("matmul")]
    assert flops == MASK.sum() * 48 * (2 * 16 + 1)


def test_it_needs_the_optimisations(path):
    with pytest.raises(tw.Error, match="skip_padding=True needs optimize=True"):
        tw.compile(path, skip_padding=True, optimize=False)
