"""Operators that only move or compare elements work on strings too, by way of their codes."""

from dataclasses import replace

from onnx import TensorProto

from tilewright.errors import UnsupportedError
from tilewright.frontends.onnx.node import OnnxNode
from tilewright.frontends.onnx.registry import Operator, Values
from tilewright.frontends.onnx.values import Text
from tilewright.ir.builder import Builder
from tilewright.ir.graph import Node

MOVING = {
    *("ArrayFeatureExtractor", "Compress", "Concat", "Expand", "Flatten", "Gather"),
    *("GatherElements", "GatherND", "Reshape", "ReverseSequence", "Slice", "Split", "Squeeze"),
    *("Tile", "Transpose", "Unsqueeze", "Where", "OneHot", "ScatterElements", "ScatterND"),
}
MEASURING = {"Equal", "Shape", "Size"}


def run_on_strings(meaning: Operator, b: Builder, node: OnnxNode) -> Values:
    """`meaning(b, node)`, whether or not the node's operands are strings."""
    if not node.compounds:
        return meaning(b, node)
    texts = {i: x.codes for i, x in node.compounds.items() if isinstance(x, Text)}
    if texts and node.op_type == "Cast":
        if node.integer("to") != TensorProto.STRING:
            raise UnsupportedError("strings cannot be read as numbers")
        return node.value(0)
    if node.op_type == "CastLike" and len(texts) == 2:
        return node.value(0)
    if texts and node.text("reduction", "none") != "none":
        raise UnsupportedError("strings cannot be combined")
    if not texts or node.op_type not in MOVING | MEASURING or len(texts) < len(node.compounds):
        return meaning(b, node)
    inputs = [texts.get(i, x) for i, x in enumerate(node.inputs)]
    results = meaning(b, replace(node, inputs=inputs, compounds={}))
    if node.op_type in MEASURING:
        return results
    listed = results if isinstance(results, list) else [results]
    return [Text(x) if isinstance(x, Node) else None for x in listed]
