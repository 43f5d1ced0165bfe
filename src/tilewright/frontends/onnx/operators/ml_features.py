"""The operators of `ai.onnx.ml` that prepare features, and that name results."""

import numpy as np

from tilewright.errors import Error, UnsupportedError
from tilewright.frontends.common.shapes import pad_or_crop, size_from
from tilewright.frontends.onnx.node import OnnxNode
from tilewright.frontends.onnx.operators.ml_scores import ML, class_labels, integers, reals, rows_of
from tilewright.frontends.onnx.registry import operator
from tilewright.frontends.onnx.values import Dictionary, Records, Text, Value, kind_of, mapped
from tilewright.ir import functions as fn
from tilewright.ir import ops
from tilewright.ir.builder import Builder
from tilewright.ir.dtypes import F32, F64, FLOATS, I64, Array
from tilewright.ir.functions import Combiner
from tilewright.ir.graph import Node, expect
from tilewright.ir.sizes import product


def _for_each_feature(b: Builder, x: Node, values: Array, name: str) -> Node:
    expect(values.size > 0, f"attribute '{name}' is missing")
    if values.size > 1:
        b.require_equal(x.shape[-1], values.size, f"there are <0> features, and '{name}' has <1>")
    return b.constant(values if values.size > 1 else values[0], x.dtype)


@operator("Scaler", domain=ML)
def scaler(b: Builder, node: OnnxNode) -> Node:
    x = node[0] if node[0].dtype in FLOATS else b.cast(node[0], F32)
    offset, scale = (
        _for_each_feature(b, x, reals(node, name), name) for name in ("offset", "scale")
    )
    return b.cast(b.mul(b.sub(x, offset), scale), F32)


@operator("Binarizer", domain=ML)
def binarizer(b: Builder, node: OnnxNode) -> Node:
    x = node[0] if node[0].dtype in FLOATS else b.cast(node[0], F32)
    return b.cast(b.apply(fn.LT, node.real("threshold", 0), x), node[0].dtype)


@operator("Imputer", domain=ML)
def imputer(b: Builder, node: OnnxNode) -> Node:
    x = node[0]
    if x.dtype in FLOATS:
        missing, values = node.real("replaced_value_float", 0), reals(node, "imputed_value_floats")
    else:
        missing = node.integer("replaced_value_int64", 0)
        values = integers(node, "imputed_value_int64s")
    is_missing = b.apply(fn.IS_NAN, x) if np.isnan(missing) else b.apply(fn.EQ, x, missing)
    return b.select(is_missing, _for_each_feature(b, x, values, "imputed_value_*"), x)


@operator("Normalizer", domain=ML)
def normalizer(b: Builder, node: OnnxNode) -> Node:
    x, norm = b.cast(node[0], F32), node.choice("norm", ("MAX", "L1", "L2"))
    if norm == "MAX":
        size = b.reduce(Combiner.MAXIMUM, x, [-1], keep=True)
    elif norm == "L1":
        size = b.sum(b.apply(fn.ABS, x), [-1], keep=True)
    else:
        size = b.apply(fn.SQRT, b.sum(b.mul(x, x), [-1], keep=True))
    return b.div(x, b.select(b.apply(fn.EQ, size, 0), 1, size))


@operator("ArrayFeatureExtractor", domain=ML)
def array_feature_extractor(b: Builder, node: OnnxNode) -> Node:
    x = node[0] if node[0].rank > 1 else b.unsqueeze(node[0], [0])
    return b.take(x, b.reshape(node[1], [node[1].type.count]), -1)


@operator("FeatureVectorizer", domain=ML)
def feature_vectorizer(b: Builder, node: OnnxNode) -> Node:
    """Each input is cut or padded to its width."""
    parts = []
    for x, width in zip(node.operands, node.integers("inputdimensions"), strict=True):
        rows = x.shape[0] if x.rank > 1 else 1
        x = b.reshape(b.cast(x, F32), (rows, product(x.shape[x.rank > 1 :])))
        parts.append(pad_or_crop(b, x, (0, 0), (0, width - x.shape[1])))
    return b.concat(parts, 1)


def _place_among(b: Builder, node: OnnxNode, x: Value, keys: Array) -> Node:
    """The position of each element among `keys`, the last if several match, and else -1.

    It is a binary search, unrolled. Floats are compared by their bits, so NaN can be a key.
    """
    is_text = keys.dtype == object
    if not isinstance(x, Text if is_text else Node):
        raise UnsupportedError(
            f"its keys are {'strings' if is_text else 'numbers'}, but it is given {kind_of(x)}"
        )
    wanted = x.codes if isinstance(x, Text) else x
    assert isinstance(wanted, Node)
    if is_text:
        keys = node.scope.model.codes(keys)
    elif keys.dtype in FLOATS:
        wanted = b.cast(wanted, F64)
        wanted = b.select(b.apply(fn.IS_NAN, wanted), np.nan, wanted)
        wanted = b.emit(ops.Bitcast(I64), b.select(b.apply(fn.EQ, wanted, 0), 0, wanted))
        keys = np.where(np.isnan(keys), np.nan, keys.astype(F64) + 0.0).view(I64)
    elif wanted.dtype in FLOATS:  # NaN is no integer, though it is cast to 0.
        places = _place_among(b, node, b.cast(wanted, I64), keys)
        return b.select(b.apply(fn.IS_NAN, wanted), -1, places)
    wanted = b.cast(wanted, I64)
    if not keys.size:
        return b.full(wanted.shape, -1, I64)
    ordered, firsts = np.unique(keys[::-1].astype(I64), return_index=True)
    table, at = b.constant(ordered), b.full(wanted.shape, 0, I64)
    for level in reversed(range((ordered.size - 1).bit_length())):
        probe = b.minimum(b.add(at, 1 << level), ordered.size - 1)
        at = b.select(b.apply(fn.LE, b.take(table, probe, 0), wanted), probe, at)
    places = b.take(b.constant(keys.size - 1 - firsts), at, 0)
    return b.select(b.apply(fn.EQ, b.take(table, at, 0), wanted), places, -1)


def _translated(b: Builder, node: OnnxNode, keys: Array, values: Array, default: object) -> Value:
    expect(keys.size == values.size, f"it has {keys.size} keys, but {values.size} values")
    table = node.scope.model.constant(b, np.append(values, np.array([default], values.dtype)))
    places = _place_among(b, node, node.value(0), keys)
    return mapped(table, lambda x: b.take(x, places, 0))  # -1 is the default's place.


def _strings(node: OnnxNode, name: str) -> Array:
    return np.array(node.texts(name, ()), object)


def _between_strings_and_numbers(
    b: Builder, node: OnnxNode, strings: Array, numbers: Array
) -> Value:
    if isinstance(node.value(0), Text):
        return _translated(b, node, strings, numbers, node.integer("default_int64", -1))
    return _translated(b, node, numbers, strings, node.text("default_string", "_Unused"))


@operator("CategoryMapper", domain=ML)
def category_mapper(b: Builder, node: OnnxNode) -> Value:
    strings, numbers = _strings(node, "cats_strings"), integers(node, "cats_int64s")
    return _between_strings_and_numbers(b, node, strings, numbers)


@operator("LabelEncoder", domain=ML)
def label_encoder(b: Builder, node: OnnxNode) -> Value:
    if "classes_strings" in node.attributes:
        strings = _strings(node, "classes_strings")
        return _between_strings_and_numbers(b, node, strings, np.arange(strings.size))

    def listed(side: str) -> Array:
        if f"{side}_tensor" in node.attributes:
            return node.tensor(f"{side}_tensor").ravel()
        getters = {"strings": _strings, "int64s": integers, "floats": reals}
        kind = next((x for x in getters if f"{side}_{x}" in node.attributes), None)
        if kind is None:
            raise Error(f"it has no {side}")
        return getters[kind](node, f"{side}_{kind}")

    keys, values = listed("keys"), listed("values")
    default: object = node.integer("default_int64", -1)
    if "default_tensor" in node.attributes:
        default = node.tensor("default_tensor").flat[0]
    elif values.dtype == object:
        default = node.text("default_string", "_Unused")
    elif values.dtype in FLOATS:
        default = node.real("default_float", -0.0)
    return _translated(b, node, keys, values, default)


@operator("OneHotEncoder", domain=ML)
def one_hot_encoder(b: Builder, node: OnnxNode) -> Node:
    strings = _strings(node, "cats_strings")
    keys = strings if strings.size else integers(node, "cats_int64s")
    places = _place_among(b, node, node.value(0), keys)
    if not node.flag("zeros", True):
        unknown = b.sum(b.cast(b.apply(fn.LT, places, 0), I64), range(places.rank))
        b.require_equal(size_from(b, unknown), 0, "<0> values are in no category")
    return b.cast(b.apply(fn.EQ, b.unsqueeze(places, [-1]), b.iota([keys.size], 0)), F32)


def _spread(b: Builder, places: Node, values: Value, width: int, fill: float) -> Node:
    """A row that has `values` at `places`, of which -1 stands for nowhere."""
    if not isinstance(values, Node):
        raise UnsupportedError("the values of a map must be numbers")
    row = b.scatter(b.full([width + 1], fill, values.dtype), [places], values)
    return b.reshape(b.slice(row, 0, 0, width), (1, width))


@operator("DictVectorizer", domain=ML)
def dict_vectorizer(b: Builder, node: OnnxNode) -> Node:
    given, strings = node.compound(0, Dictionary, "a map"), _strings(node, "string_vocabulary")
    keys = strings if strings.size else integers(node, "int64_vocabulary")
    return _spread(b, _place_among(b, node, given.keys, keys), given.values, keys.size, 0)


@operator("CastMap", domain=ML)
def cast_map(b: Builder, node: OnnxNode) -> Node:
    given, to = node.compound(0, Dictionary, "a map"), node.text("cast_to", "TO_FLOAT")
    keys, values = given.keys, given.values
    if not (isinstance(keys, Node) and isinstance(values, Node) and to in ("TO_FLOAT", "TO_INT64")):
        raise UnsupportedError("a map cannot be cast to strings, or from them")
    values = b.cast(values, F32 if to == "TO_FLOAT" else I64)
    if node.choice("map_form", ("DENSE", "SPARSE")) == "SPARSE":
        width = node.integer("max_map", 1)
        return _spread(b, b.select(b.apply(fn.LT, keys, width), keys, -1), values, width, 0)
    ranks = b.sum(b.cast(b.apply(fn.LT, keys, b.unsqueeze(keys, [1])), I64), [1])
    return b.unsqueeze(b.scatter(values, [ranks], values), [0])


@operator("ZipMap", domain=ML)
def zip_map(b: Builder, node: OnnxNode) -> Value:
    labels, x = class_labels(node, "classlabels_int64s"), rows_of(b, node[0])
    b.require_equal(x.shape[1], labels.size, "there are <0> scores for <1> labels")
    return Records(tuple(labels.tolist()), x)
