"""Reads MLIR from strings, and runs it three ways: interpreted, compiled, and by MLIR itself."""

import re
import shutil
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import pytest

from tests.support import assert_close, random_inputs
from tilewright.compiler import compile_program
from tilewright.frontends.mlir import read
from tilewright.frontends.mlir.syntax import TYPE_NAMES
from tilewright.ir.interpreter import interpret
from tilewright.ir.verifier import verify

_CASES = Path(__file__).with_name("cases.mlir").read_text().split("\n\n")[1:]
CASES = {re.match(r"func\.func @(\w+)", text)[1]: text for text in _CASES}

needs_mlir = pytest.mark.skipif(not shutil.which("mlir-opt-22"), reason="needs mlir-22-tools")

_TO_LLVM = [
    "--inline=default-pipeline=",
    "--transform-interpreter",
    "--test-transform-dialect-erase-schedule",
    "--convert-elementwise-to-linalg",
    "--one-shot-bufferize=bufferize-function-boundaries "
    "function-boundary-type-conversion=identity-layout-map",
    "--convert-linalg-to-loops",
    "--convert-scf-to-cf",
    "--expand-strided-metadata",
    "--lower-affine",
    "--arith-expand",
    "--convert-math-to-funcs",
    "--convert-scf-to-cf",
    "--convert-math-to-llvm",
    "--convert-math-to-libm",
    "--convert-to-llvm",
    "--reconcile-unrealized-casts",
]
_SCHEDULE = """
transform.named_sequence @__transform_main(%root: !transform.any_op {transform.readonly}) {
  %found = transform.structured.match ops{["linalg.softmax"]} in %root
    : (!transform.any_op) -> !transform.any_op
  %parts = transform.structured.decompose_interface %found
    : (!transform.any_op) -> !transform.any_op
  transform.yield
}
func.func private @printI64(i64)
func.func private @printNewline()
"""


def read_text(text, shapes=None, function=None):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.mlir")
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        program = read(path, shapes or {}, function)
    verify(program.graph)
    return program


def function(arguments, results, body):
    """A `@main` whose arguments are %a, %b… and whose body defines %0, %1… to be returned."""
    parameters = ", ".join(f"%{chr(97 + i)}: {type}" for i, type in enumerate(arguments))
    returned, types = ", ".join(f"%{i}" for i in range(len(results))), ", ".join(results)
    return f"func.func @main({parameters}) -> ({types}) {{\n{body}\nreturn {returned} : {types}\n}}"


def tensor(shape, element="f32"):
    return f"tensor<{''.join(f'{size}x' for size in shape)}{element}>"


def named_inputs(arrays):
    return {f"arg{position}": np.asarray(x) for position, x in enumerate(arrays)}


def inputs_for(program, size=5):
    """Every dynamic size is `size`."""
    names = {str(n) for type in program.inputs.values() for n in type.shape}
    return random_inputs(program, **dict.fromkeys(names, size))


def interpreted(program, inputs):
    return list(interpret(program, inputs).values())


def compiled(program, inputs):
    """Compiling rewrites the program."""
    return list(compile_program(program, threads=1).run(inputs).values())


def assert_all_close(actual, expected, tolerance=1e-5):
    assert [x.dtype for x in actual] == [x.dtype for x in expected]
    for x, y in zip(actual, expected, strict=True):
        assert_close(x, y, tolerance)


def op_names(program):
    return [node.op.name for node in program.graph.nodes()]


def _tool(command, text):
    done = subprocess.run(command, input=text, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[:2000] + done.stdout[-200:]
    return done.stdout


def mlir_opt(text, *flags):
    return _tool(["mlir-opt-22", *flags], text)


def _constant(array, type):
    static = tensor(array.shape, type.rpartition("x")[2].removeprefix("tensor<").rstrip(">"))
    data = str(array.tolist()).lower() if array.dtype == bool else f'"0x{array.tobytes().hex()}"'
    return f"arith.constant dense<{data if array.size else ''}> : {static}", static


def _printing(result, type, like):
    """Prints a tensor's sizes, and then the bits of each element."""
    element, axes = TYPE_NAMES[like.dtype].removeprefix("u"), range(like.ndim)
    bits = "i1" if like.dtype == bool else f"i{8 * like.itemsize}"
    show = "func.call @printI64({}) : (i64) -> ()\nfunc.call @printNewline() : () -> ()".format
    lines = ["%zero = arith.constant 0 : index", "%one = arith.constant 1 : index"]
    for axis in axes:
        lines += [
            f"%axis{axis} = arith.constant {axis} : index",
            f"%n{axis} = tensor.dim {result}, %axis{axis} : {type}",
            f"%size{axis} = arith.index_cast %n{axis} : index to i64",
            show(f"%size{axis}"),
        ]
    lines += [f"scf.for %i{axis} = %zero to %n{axis} step %one {{" for axis in axes]
    lines += [
        f"%x = tensor.extract {result}[{', '.join(f'%i{axis}' for axis in axes)}] : {type}",
        f"%bits = arith.bitcast %x : {element} to {bits}",
        f"%wide = arith.{'bitcast' if bits == 'i64' else 'extui'} %bits : {bits} to i64",
        show("%wide"),
    ]
    return "\n".join(["scf.execute_region {", *lines, "}" * like.ndim, "scf.yield", "}"])


def run_with_mlir(text, name, inputs, like):
    """What `mlir-runner` makes of a function of tensors. `like` gives the dtypes and ranks."""
    text = mlir_opt(text, "--mlir-print-local-scope").strip().removeprefix("module {")[:-1]
    parameters, results = re.search(rf"@{name}\((.*?)\) -> (.*) {{", text).groups()
    argument_types, result_types = (re.findall("tensor<.*?>", x) for x in (parameters, results))
    lines = []
    for position, (array, type) in enumerate(zip(inputs.values(), argument_types, strict=True)):
        constant, static = _constant(array, type)
        lines += [f"%c{position} = {constant}"]
        lines += [f"%a{position} = tensor.cast %c{position} : {static} to {type}"]
    arguments = ", ".join(f"%a{position}" for position in range(len(inputs)))
    lines += [
        f"%r:{len(like)} = call @{name}({arguments}) : ({', '.join(argument_types)}) -> {results}"
    ]
    lines += map(_printing, [f"%r#{i}" for i in range(len(like))], result_types, like)
    text = text.replace("func.func @", "func.func private @")
    entry = "\n".join(["func.func @entry() {", *lines, "return", "}"])
    module = f"module attributes {{transform.with_named_sequence}} {{{text}{entry}{_SCHEDULE}}}"
    libraries = Path(shutil.which("mlir-runner-22")).resolve().parents[1] / "lib"
    runtime = next(libraries.glob("libmlir_c_runner_utils.so*"))
    runner = ["mlir-runner-22", "-e=entry", "--entry-point-result=void", f"--shared-libs={runtime}"]
    numbers = iter(map(int, _tool(runner, mlir_opt(module, *_TO_LLVM)).split()))
    outputs = []
    for x in like:
        shape = [next(numbers) for _ in range(x.ndim)]
        bits = np.array([next(numbers) for _ in np.ndindex(*shape)], np.int64)
        outputs.append(bits.astype(f"u{x.itemsize}").view(x.dtype).reshape(shape))
    return outputs
