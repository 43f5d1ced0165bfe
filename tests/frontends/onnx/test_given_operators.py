"""`operators`: custom nodes that the caller defines by ONNX functions."""

import numpy as np
import onnx
import pytest

import tilewright as tw
from tests.frontends.onnx.support import parse
from tilewright import onnx_backend

X = np.float32([[1, -2, 3]])
HEADER = '<domain: "local", opset_import: ["": 18, "local": 1]>'
SCALED = f"""{HEADER} Scaled <by: float = 5.0> (x) => (y) {{
    k = Constant<value_float: float = @by>()  p = Mul(x, k)  y = %s(p)
}}"""
SOURCE = parse("(float[n, 3] x) => (y) { s = local.Scaled<by = 2.0>(x)  y = local.Scaled(s) }")


def scaled(last="Relu"):
    return onnx.parser.parse_function(SCALED % last)


def test_every_door_takes_them_and_they_fuse(tmp_path):
    given, expected = {"operators": [scaled()]}, [[10, 0, 30]]
    model = tw.compile(SOURCE, **given)
    model.save(tmp_path / "m.tw")
    assert model(X).tolist() == tw.load(tmp_path / "m.tw")(X).tolist() == expected
    session = tw.InferenceSession(SOURCE.SerializeToString(), **given)
    assert session.run(None, {"x": X})[0].tolist() == expected
    assert onnx_backend.run_model(SOURCE, X, **given)[0].tolist() == expected
    assert len(tw.explain(SOURCE, **given).kernels) == 1
    assert model.export(tmp_path)
    with pytest.raises(tw.Error, match="already compiled"):
        tw.InferenceSession(tmp_path / "m.tw", **given)


def test_an_edit_is_never_served_from_the_cache_nor_seen_by_a_variant():
    source = parse("(float[n, 3] x) => (y) { s = local.Scaled(x)  y = Squeeze(s) }")
    function = scaled()
    before = tw.compile(source, operators=[function])
    function.node[-1].op_type = "Abs"
    after = tw.compile(source, operators=[function])
    assert before(X).tolist() == [5, 0, 15] and after(X).tolist() == [5, 10, 15]
    with pytest.raises(tw.UnsupportedError, match=r"local\.Scaled"):
        tw.compile(source)


def test_one_replaces_the_models_own_and_may_call_another():
    own = parse("(float[n, 3] x) => (y) { y = local.Scaled(x) }", functions=SCALED % "Neg")
    inner = onnx.parser.parse_function(f"{HEADER} Inner (x) => (y) {{ y = Abs(x) }}")
    assert tw.compile(own, operators=[scaled("local.Inner"), inner])(X).tolist() == [[5, 10, 15]]


@pytest.mark.parametrize(
    ("operators", "cause"),
    [
        (scaled(), "must be a list"),
        ([print], "each of operators"),
        ([scaled(), scaled("Abs")], r"local\.Scaled is defined twice"),
        ([scaled("local.Absent")], r"unsupported operators: local\.Absent"),
        ([scaled("local.Scaled")], "without end"),
        (
            [onnx.parser.parse_function(f"{HEADER} Scaled () => (y) {{ y = Abs(y) }}")],
            "more inputs",
        ),
    ],
)
def test_bad_ones_are_refused(operators, cause):
    with pytest.raises(tw.Error, match=cause):
        tw.compile(SOURCE, operators=operators)
