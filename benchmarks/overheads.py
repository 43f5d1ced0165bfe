"""Measure what surrounds a run: the cost of a call, compile time, load time and memory.

python -m benchmarks.overheads
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx
import onnx.parser

import tilewright as tw
from benchmarks.fetch_models import fetch
from tilewright.compiler import compile_program
from tilewright.frontends.onnx import read
from tilewright.timing.contest import Entrant, contest
from tilewright.timing.sample import transformer

HEADER = '<ir_version: 10, opset_import: ["": 20]>\n'
TINY = """tiny (float[n, 4] x) => (float[n, 4] y)
    <float[4, 4] w = {1, 2, 3, 4, 5, 6, 7, 8, 9, 8, 7, 6, 5, 4, 3, 2}>
    { h = MatMul(x, w)  r = Relu(h)  y = MatMul(r, w) }"""
ATTENTION = """attention (float[12, n, 64] x) => (float[12, n, 64] y)
    { t = Transpose <perm = [0, 2, 1]> (x)  s = MatMul(x, t)  p = Softmax(s)  y = MatMul(p, x) }"""

TOKENS = "{x.name: numpy.ones((1, 128), 'int64') for x in model.get_inputs()}"
PEAK = "print(next(int(x.split()[1]) for x in open('/proc/self/status') if 'VmHWM' in x) // 1024)"


def in_new_process(script):
    """The seconds that a script takes after NumPy is imported, and its peak memory in MiB."""
    timed = f"import numpy, time; t = time.perf_counter(); {script}; print(time.perf_counter() - t)"
    seconds, peak = subprocess.check_output([sys.executable, "-c", f"{timed}; {PEAK}"]).split()
    return float(seconds), int(peak)


def calls(folder):
    onnx.save(onnx.parser.parse_model(HEADER + TINY), folder / "tiny.onnx")
    entrants = [Entrant("tilewright"), Entrant("onnxruntime")]
    ours, peer = contest(entrants, folder / "tiny.onnx", {"x": np.ones((1, 4), "f")}, 2, 6)
    print(f"A tiny MLP: {ours.seconds * 1e6:.1f} µs; ONNX Runtime {peer.seconds * 1e6:.1f} µs")


def compile_time():
    compile_program(read(transformer(1)))
    for layers in (12, 120):
        program, start = read(transformer(layers)), time.perf_counter()
        compile_program(program)
        print(f"Compiling {layers} layers: {time.perf_counter() - start:.2f} s")


def models(folder, name):
    source, saved = fetch(name), folder / f"{name}.tw"
    size = sum(file.stat().st_size for file in source.parent.iterdir()) >> 20
    _, peak = in_new_process(
        f"import tilewright as tw; tw.compile('{source}', cache=False).save('{saved}')"
    )
    print(f"{name}: {size} MiB of weights; compiling peaks at {peak} MiB")
    for engine, path in (("tilewright", saved), ("onnxruntime", source)):
        strict = ", fallback=False" * (engine == "tilewright")
        opening = f"import {engine}; model = {engine}.InferenceSession('{path}'{strict})"
        seconds = min(in_new_process(opening)[0] for _ in range(3))
        _, peak = in_new_process(f"{opening}; model.run(None, {TOKENS})")
        print(f"  {engine}: imports and opens in {seconds:.2f} s; a run peaks at {peak} MiB")


def attention_memory(folder):
    tw.compile(onnx.parser.parse_model(HEADER + ATTENTION)).save(folder / "attention.tw")
    for tokens in (1, 512, 5120):
        feed = f"numpy.ones((12, {tokens}, 64), 'f')"
        _, peak = in_new_process(
            f"import tilewright as tw; tw.load('{folder}/attention.tw')({feed})"
        )
        print(f"Attention over {tokens} tokens peaks at {peak} MiB")


def main():
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        calls(folder)
        compile_time()
        for model in ("minilm", "bert"):
            models(folder, model)
        attention_memory(folder)


if __name__ == "__main__":
    main()
