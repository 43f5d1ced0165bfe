"""The built-in model of `demo` and `report`, in ONNX so that other engines can run it too."""

import math

import numpy as np
from numpy.typing import ArrayLike
from onnx import ModelProto, NodeProto, TensorProto, helper, numpy_helper

LAYERS, HEADS, WIDTH, VOCABULARY = 4, 8, 256, 1000


def transformer(layers: int = LAYERS) -> ModelProto:
    """An encoder with random weights, written the long way, as an old exporter would."""
    nodes: list[NodeProto] = []
    constants: list[TensorProto] = []
    rng = np.random.default_rng(0)

    def op(kind: str, *operands: str, **attributes: list[int]) -> str:
        nodes.append(helper.make_node(kind, operands, [f"{kind}{len(nodes)}"]))
        nodes[-1].attribute.extend(map(helper.make_attribute, attributes, attributes.values()))
        return str(nodes[-1].output[0])

    def constant(value: ArrayLike, dtype: str = "float32") -> str:
        constants.append(numpy_helper.from_array(np.asarray(value, dtype), f"c{len(constants)}"))
        return str(constants[-1].name)

    def weights(*shape: int) -> str:
        return constant(rng.standard_normal(shape) / math.sqrt(shape[0]))

    def dense(x: str, inputs: int = WIDTH, outputs: int = WIDTH) -> str:
        return op("Add", op("MatMul", x, weights(inputs, outputs)), weights(outputs))

    def norm(x: str) -> str:
        centred = op("Sub", x, op("ReduceMean", x, axes=[-1]))
        variance = op("ReduceMean", op("Pow", centred, constant(2)), axes=[-1])
        scaled = op("Div", centred, op("Sqrt", op("Add", variance, constant(1e-5))))
        return op("Add", op("Mul", scaled, constant(1 + rng.random(WIDTH) / 8)), weights(WIDTH))

    def heads(x: str, order: list[int]) -> str:
        split = op("Reshape", dense(x), constant([0, 0, HEADS, WIDTH // HEADS], "int64"))
        return op("Transpose", split, perm=order)

    def attend(x: str) -> str:
        scores = op("MatMul", heads(x, [0, 2, 1, 3]), heads(x, [0, 2, 3, 1]))
        shares = op("Softmax", op("Div", scores, constant(math.sqrt(WIDTH // HEADS))))
        mixed = op("Transpose", op("MatMul", shares, heads(x, [0, 2, 1, 3])), perm=[0, 2, 1, 3])
        return dense(op("Reshape", mixed, constant([0, 0, WIDTH], "int64")))

    def feed_forward(x: str) -> str:
        x = dense(x, WIDTH, 4 * WIDTH)
        gate = op("Add", op("Erf", op("Div", x, constant(math.sqrt(2)))), constant(1))
        return dense(op("Mul", op("Mul", x, gate), constant(0.5)), 4 * WIDTH, WIDTH)

    x = norm(op("Gather", weights(VOCABULARY, WIDTH), "ids"))
    for _ in range(layers):
        x = norm(op("Add", x, attend(x)))
        x = norm(op("Add", x, feed_forward(x)))
    nodes[-1].output[0] = "hidden"
    ids = helper.make_tensor_value_info("ids", TensorProto.INT64, ["batch", "length"])
    hidden = helper.make_tensor_value_info("hidden", TensorProto.FLOAT, ["batch", "length", WIDTH])
    graph = helper.make_graph(nodes, "transformer", [ids], [hidden], constants)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=8)
