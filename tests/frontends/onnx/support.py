"""Small ONNX models, run by the interpreter and by ONNX Runtime."""

from dataclasses import dataclass

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

import tilewright as tw
from tests.support import assert_close, random_array
from tilewright.frontends.onnx import read
from tilewright.ir.interpreter import interpret
from tilewright.ir.verifier import verify
from tilewright.runtime.guards import Request

MODES = ["static", "dynamic", "fed"]
"""Fixed sizes; named sizes for the first input; and with every constant an input as well."""


@dataclass
class Fed:
    """An operand that is an input of the model. Any other is an initialiser."""

    value: np.ndarray


def data(*shape, dtype=np.float32):
    return Fed(random_array(np.random.default_rng([1, *shape]), dtype, shape))


def weights(*shape):
    return random_array(np.random.default_rng([2, *shape]), np.float32, shape)


def floats(value):
    return np.array(value, np.float32)


def parse(text, opset=18, functions=""):
    imports = f'["" : {opset}, "local" : 1]'
    return onnx.parser.parse_model(
        f"<ir_version: 10, opset_import: {imports}> g {text} {functions}"
    )


def single(op, *operands, opset=18, outputs=1, sizes="static", domain="", **attributes):
    """A model of one node, and its feed."""
    names = ["" if x is None else f"x{i}" for i, x in enumerate(operands)]
    feed, inputs, constants = {}, [], []
    for name, operand in zip(names, operands, strict=True):
        value = np.asarray(operand.value if isinstance(operand, Fed) else operand)
        if isinstance(operand, Fed) or (name and sizes == "fed"):
            named = sizes != "static" and not feed
            shape = [f"n{i}" for i in range(value.ndim)] if named else value.shape
            code = helper.np_dtype_to_tensor_dtype(value.dtype)
            inputs.append(helper.make_tensor_value_info(name, code, shape))
            feed[name] = value
        elif name:
            constants.append(numpy_helper.from_array(value, name))
    results = [f"y{i}" for i in range(outputs)]
    node = helper.make_node(op, names, results, "the_node", domain=domain, **attributes)
    declared = [onnx.ValueInfoProto(name=name) for name in results]
    graph = helper.make_graph([node], "g", inputs, declared, constants)
    opsets = [helper.make_opsetid("", opset)] + [helper.make_opsetid(domain, 1)] * bool(domain)
    return helper.make_model(graph, opset_imports=opsets, ir_version=10), feed


def run(model, feed):
    program = read(model, call=Request(feed))
    verify(program.graph, [size for x in program.inputs.values() for size in x.shape])
    return list(interpret(program, feed).values())


def run_peer(model, feed):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feed)


def assert_matches_peer(model, feed, tolerance=1e-5):
    for actual, expected in zip(run(model, feed), run_peer(model, feed), strict=True):
        assert actual.dtype == expected.dtype
        assert_close(actual, expected, tolerance)


def assert_compiles_right(model, *feeds, optimize=True, tolerance=1e-5):
    """Generated code and the interpreter both match ONNX Runtime on each feed."""
    compiled = tw.compile(model, threads=2, optimize=optimize, cache=False)
    for feed in feeds:
        results = compiled.run(feed).values(), run(model, feed), run_peer(model, feed)
        for native, interpreted, expected in zip(*results, strict=True):
            assert native.dtype == interpreted.dtype == expected.dtype
            assert_close(interpreted, expected, tolerance)
            assert_close(native, expected, tolerance)
    return compiled
