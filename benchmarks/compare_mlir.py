"""Check MiniLM as `export_mlir.py` wrote it against PyTorch, and time it beside the ONNX one.

python -m benchmarks.compare_mlir
"""

import statistics

import numpy as np

import tilewright as tw
from benchmarks.fetch_models import DEFAULT_FOLDER, fetch
from tilewright.reports.check import TOLERANCE, relative_error
from tilewright.timing.contest import time_calls


def main():
    path = DEFAULT_FOLDER / "minilm-mlir" / "model.mlir"
    *inputs, expected = np.load(path.with_name("sample.npz")).values()
    from_mlir, from_onnx = tw.compile(path), tw.compile(fetch("minilm"))
    error = relative_error(from_mlir(*inputs), expected)
    if error > TOLERANCE:
        raise SystemExit(f"the output differs from PyTorch's by {error:.1e} of the largest")
    ratios = [
        time_calls(lambda: from_mlir(*inputs)) / time_calls(lambda: from_onnx(*inputs))
        for _ in range(10)
    ]
    print(f"Raised {tw.explain(path).raised}; within {error:.0e} of PyTorch")
    print(f"It takes {statistics.median(ratios):.2f}× the time of the ONNX model")


if __name__ == "__main__":
    main()
