"""What a compile imports, since that is much of the time to a first result."""

import subprocess
import sys


def test_a_graph_of_numpys_own_types_compiles_without_the_slow_imports():
    script = """
import sys
from tilewright.compiler import compile_program
from tilewright.ir.builder import Builder
from tilewright.ir.dtypes import F16, F32
from tilewright.ir.program import Program

b = Builder()
x = b.input(F16, [4, 8])
y = b.matmul(b.cast(x, F32), b.constant([[1.0] * 16] * 8, F32))
compile_program(Program(b.finish(b.div(y, b.sum(y, [1], keep=True))), {"x": x.type}, ["y"]), "host")
print(*sys.modules)
"""
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert "tilewright.pipeline" in loaded.split()
    assert not {"ml_dtypes", "onnx", "rich", "typer", "xdsl"} & set(loaded.split())


def test_only_the_operators_that_a_model_uses_are_imported():
    script = """
import sys, onnx.parser, tilewright
header = '<ir_version: 8, opset_import: ["" : 18]>'
text = "g (float[n, 4] x, float[4, 4] w) => (float[n, 4] y) { p = MatMul(x, w)  y = Relu(p) }"
tilewright.compile(onnx.parser.parse_model(header + text), cache=False)
print(*sys.modules)
"""
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    families = {x.rpartition(".")[2] for x in loaded if ".onnx.operators." in x}
    assert families == {"activations", "products"}
