"""Encoders, scalers and maps beside ONNX Runtime, and whole pipelines from scikit-learn."""

import numpy as np
import pytest
from onnx import TensorProto, helper

import tilewright as tw
from tests.frontends.onnx.classical import ml
from tests.frontends.onnx.support import parse, run_peer, weights
from tests.support import assert_close

X, WORDS = weights(4, 3), np.array([["b", "x"], ["a", "é"]], object)
NUMBERS, GAPS = np.array([[7, -1], [3, 99]]), np.float32([[np.nan, 1, 0], [2, np.nan, -0.0]])
COLUMN = np.array(["a", np.nan, None, 2.5, 7, True, np.float32("nan")], object)
"""As pandas leaves one."""
CATEGORIES = {"cats_strings": ["é", "a", "b"], "cats_int64s": [3, 7, 5]}

CASES = [
    ("Scaler", [X], {"offset": [1.0, 2.0, 3.0], "scale": [2.0, 3.0, 4.0]}),
    ("Scaler", [NUMBERS], {"offset": [0.5], "scale": [2.0]}),
    ("Binarizer", [X], {"threshold": 0.2}),
    ("Imputer", [GAPS], {"replaced_value_float": np.nan, "imputed_value_floats": [4.0, 5.0, 6.0]}),
    ("Imputer", [NUMBERS], {"replaced_value_int64": -1, "imputed_value_int64s": [4]}),
    *(
        ("Normalizer", [X * np.float32([[1], [0], [1], [1]])], {"norm": x})
        for x in ("MAX", "L1", "L2")
    ),
    ("ArrayFeatureExtractor", [X, np.array([2, 0])], {}),
    ("ArrayFeatureExtractor", [WORDS[0], np.array([[1], [0]])], {}),
    ("FeatureVectorizer", [X, X], {"inputdimensions": [2, 5]}),
    ("CategoryMapper", [WORDS], CATEGORIES),
    ("CategoryMapper", [NUMBERS], {**CATEGORIES, "default_string": "none"}),
    ("LabelEncoder", [WORDS], {"classes_strings": ["a", "b"]}),
    (
        "LabelEncoder",
        [GAPS],
        {"keys_floats": [np.nan, 0.0, 2.0], "values_strings": [*"nzt"], "version": 4},
    ),
    (
        "LabelEncoder",
        [NUMBERS],
        {"keys_int64s": [99, 3], "values_floats": [0.5, 1.5], "version": 2},
    ),
    ("OneHotEncoder", [WORDS], {"cats_strings": ["é", "a", "b"]}),
    ("OneHotEncoder", [NUMBERS], {"cats_int64s": [3, 7, 5]}),
    ("OneHotEncoder", [GAPS], {"cats_int64s": [0, 1, 2]}),
    ("OneHotEncoder", [COLUMN], {"cats_strings": ["nan", "None", "a", "2.5", "7", "True"]}),
]


@pytest.mark.parametrize(("op", "operands", "attributes"), CASES)
def test_matches_the_peer(op, operands, attributes):
    source, feed = ml(op, *operands, **attributes)
    assert_close(tw.compile(source).run(feed)["y0"], *run_peer(source, feed))


@pytest.mark.parametrize(
    "body",
    [
        "y = CastLike(x, x)",
        "y = OneHot(i, depth, x)",
        "y = ScatterElements(x, i, x)",
        "places = Unsqueeze(i, last)  y = ScatterND(x, places, x)",
    ],
)
def test_strings_are_moved_by_numbers(body):
    source = parse(f"""(string[2] x) => (y)
        <int64[2] i = {{1, 0}}, int64 depth = {{3}}, int64[1] last = {{1}}> {{ {body} }}""")
    feed = {"x": ["a", None]}
    assert tw.compile(source).run(feed)["y"].tolist() == run_peer(source, feed)[0].tolist()


@pytest.mark.parametrize("given", [np.float32([1, 2]), [["a"], "b"], [{}, "b"], None])
def test_what_is_no_column_of_strings_is_refused(given):
    with pytest.raises(tw.InputError, match="'x' must be strings"):
        tw.compile(parse("(string[2] x) => (y) { y = Identity(x) }"))(given)


def test_an_unknown_category_may_be_an_error():
    source, feed = ml("OneHotEncoder", WORDS, cats_strings=["a", "b"], zeros=0)
    with pytest.raises(tw.InputError, match="2 values are in no category"):
        tw.compile(source).run(feed)


@pytest.mark.parametrize(
    ("op", "given", "attributes"),
    [
        ("DictVectorizer", {"b": 1.5, "new": 2.0, "c": 3.0}, {"string_vocabulary": [*"cab"]}),
        ("DictVectorizer", {"b": True, "c": False}, {"string_vocabulary": [*"cab"]}),
        ("DictVectorizer", {4: 1.5}, {"int64_vocabulary": [9, 4]}),
        ("CastMap", {4: 1.5, 1: 2.5}, {}),
        ("CastMap", {4: 1.5, 1: 2.5}, {"map_form": "SPARSE", "max_map": 6}),
    ],
)
def test_a_map_as_input(op, given, attributes):
    source, _ = ml(op, X, **attributes)
    key = TensorProto.STRING if "b" in given else TensorProto.INT64
    values = helper.make_tensor_type_proto(TensorProto.FLOAT, [])
    source.graph.input[0].type.CopyFrom(helper.make_map_type_proto(key, values))
    assert_close(tw.compile(source)(given), *run_peer(source, {"x0": given}))


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["LogisticRegression", "RandomForestClassifier", "GradientBoostingClassifier", "SVC"]
)
def test_a_pipeline_with_string_categories_and_labels(name):
    skl2onnx = pytest.importorskip("skl2onnx")
    from skl2onnx.common.data_types import FloatTensorType, StringTensorType
    from sklearn import compose, impute, pipeline, preprocessing, utils

    rng = np.random.default_rng(0)
    numbers, colours = rng.normal(size=(90, 2)).astype(np.float32), rng.choice([*"rgb"], (90, 1))
    labels = np.array(["low", "middle", "high"])[(numbers > 0).sum(1)]
    numbers[::7, 0] = np.nan
    scaled = pipeline.make_pipeline(impute.SimpleImputer(), preprocessing.StandardScaler())
    columns = compose.make_column_transformer(
        (scaled, [0, 1]), (preprocessing.OneHotEncoder(), [2])
    )
    model = pipeline.make_pipeline(columns, dict(utils.all_estimators())[name]())
    model.fit(np.hstack([numbers.astype(object), colours]), labels)
    types = [("numbers", FloatTensorType([None, 2])), ("colour", StringTensorType([None, 1]))]
    source = skl2onnx.convert_sklearn(model, initial_types=types)
    feed = {"numbers": numbers, "colour": colours.astype(object)}
    ours = tw.InferenceSession(source.SerializeToString()).run(None, feed)
    theirs = run_peer(source, feed)
    assert ours[0].tolist() == theirs[0].tolist()
    for actual, expected in zip(ours[1], theirs[1], strict=True):
        assert actual == pytest.approx(expected, abs=1e-5)
