"""Run PyTorch's own samples of each operator under `torch.compile`, and compare with eager mode.

python -m benchmarks.torch_opinfo [NAME ...] [--samples N] [--dtype TYPE] [--native] [--dynamic]

The operator stands among others that compile, so that a graph is cut around it if it is handed
over. Compiled parts are evaluated by the reference interpreter, or with `--native` by generated
code. Compared are the results, their strides, what shares memory, the inputs afterwards and the
state of the random generator. Each operator gets its worst verdict:

  untraced  Dynamo cannot trace it as one graph, or that graph is wrong even in eager mode.
  compiled  It does all that eager mode does, with no fallback.
  handed    The same, but with a `tw.FallbackWarning`.
  strides   The same, but for the strides of a result.
  failed    It raises an exception.
  wrong     Something else differs.

The exit status is 1 if any is failed or wrong. It needs the `expecttest` package.
"""

import argparse
import logging
import random
import sys
import warnings
from collections import Counter
from itertools import islice
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch.testing._internal import common_methods_invocations
from torch.utils import _pytree as pytree

import tilewright as tw
from tilewright.integrations import torch_backend
from tilewright.ir.interpreter import interpret

VERDICTS = ["untraced", "compiled", "handed", "strides", "failed", "wrong"]
CANDIDATES = 60
"""Samples are drawn from this many of an operator's first, or more if more are asked for."""
TOLERANCES = {torch.float16: 1e-2, torch.bfloat16: 5e-2}
DEFAULT_TOLERANCE = 1e-4


def interpreted(program: Any, **_: Any) -> Any:
    def run(feed: Any) -> Any:
        return {name: np.array(x, order="C") for name, x in interpret(program, feed).items()}

    return SimpleNamespace(run=run)


def chosen_samples(op: Any, dtype: Any, count: int) -> list[Any]:
    """A seeded draw, which puts off scalars and empty tensors, as they show the least."""
    samples = list(islice(op.sample_inputs("cpu", dtype), max(CANDIDATES, count)))
    random.Random(0).shuffle(samples)
    samples.sort(key=lambda x: isinstance(x.input, torch.Tensor) and x.input.numel() <= 1)
    return samples[:count]


def is_dense(x: Any) -> bool:
    return isinstance(x, torch.Tensor) and x.layout == torch.strided


def copied(x: Any) -> Any:
    """With the same strides and offset, in a storage of its own."""
    if not is_dense(x):
        return x
    return x.new_empty(0).set_(x.untyped_storage().clone(), x.storage_offset(), x.shape, x.stride())


def observe(function: Any, sample: Any) -> SimpleNamespace:
    arguments = pytree.tree_map(copied, ((sample.input, *sample.args), sample.kwargs))
    torch.manual_seed(0)
    results = pytree.tree_leaves(function(torch.ones(2), *arguments))
    inputs = [x for x in pytree.tree_leaves(arguments) if is_dense(x)]
    tensors = [x for x in (*inputs, *results) if is_dense(x) and x.numel()]
    memory = [x.untyped_storage().data_ptr() for x in tensors]
    return SimpleNamespace(
        values=[*results, *inputs, torch.rand(1)],
        sharing=[memory.index(address) for address in memory],
        strides=[[s for s, n in zip(x.stride(), x.shape, strict=True) if n > 1] for x in tensors],
    )


def require_same_values(actual: list[Any], expected: list[Any], tolerance: float) -> None:
    for x, y in zip(actual, expected, strict=True):
        inexact = isinstance(y, float | complex) or (
            torch.is_tensor(y) and (y.is_floating_point() or y.is_complex())
        )
        limit = tolerance if inexact else 0
        if x is not None or y is not None:
            torch.testing.assert_close(x, y, rtol=limit, atol=limit, equal_nan=True)


def judge(op: Any, sample: Any, settings: Any) -> tuple[str, str]:
    verdict, reason = compare(op, sample, settings, "tilewright")
    if verdict in ("failed", "wrong") and compare(op, sample, settings, "eager")[0] == verdict:
        return "untraced", f"Dynamo's own graph is at fault: {reason}"
    return verdict, reason


def compare(op: Any, sample: Any, settings: Any, backend: str) -> tuple[str, str]:
    operator = op.inplace_variant if settings.in_place else op.op

    def function(other: Any, args: Any, kwargs: Any) -> Any:
        results = operator(*args, **kwargs)
        several = results if isinstance(results, list | tuple) else [results]
        return results, other * 2, [x.clone() for x in several if is_dense(x)]

    try:
        expected = observe(function, sample)
    except Exception as error:
        return "untraced", f"eager mode refuses it: {error!r}"
    torch._dynamo.reset_code(function.__code__)
    fast = torch.compile(function, backend=backend, fullgraph=True, dynamic=settings.dynamic)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", tw.FallbackWarning)
        try:
            actual = observe(fast, sample)
        except Exception as error:
            errors = torch._dynamo.exc
            is_dynamo = isinstance(error, errors.TorchDynamoException)
            is_ours = isinstance(error, errors.BackendCompilerFailed) or not is_dynamo
            return "failed" if is_ours else "untraced", repr(error)
    if "empty" in op.name:  # Its values are undefined.
        for seen in actual, expected:
            seen.values = [torch.zeros_like(x) for x in seen.values]
    try:
        tolerance = TOLERANCES.get(settings.dtype, DEFAULT_TOLERANCE)
        require_same_values(actual.values, expected.values, tolerance)
    except (AssertionError, TypeError, ValueError) as error:
        return "wrong", f"{error} for {sample.summary()}"
    for verdict, kind in ("wrong", "sharing"), ("strides", "strides"):
        ours, theirs = getattr(actual, kind), getattr(expected, kind)
        if ours != theirs:
            return verdict, f"{kind} {ours}, not {theirs}, for {sample.summary()}"
    causes = [str(x.message) for x in caught if x.category is tw.FallbackWarning]
    return ("handed", causes[0]) if causes else ("compiled", "")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME")
    parser.add_argument("--samples", type=int, default=2)
    parser.add_argument("--dtype", type=lambda name: getattr(torch, name), default=torch.float32)
    parser.add_argument("--native", action="store_true", help="run generated code")
    parser.add_argument("--dynamic", action="store_true", help="trace with symbolic sizes")
    parser.add_argument("--in-place", action="store_true", help="run the variants such as add_")
    settings = parser.parse_args()
    operators = common_methods_invocations.op_db
    if unknown := set(settings.names) - {op.name for op in operators}:
        parser.error(f"there is no operator {sorted(unknown)}")
    warnings.simplefilter("ignore")
    logging.disable()
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    # Random operators are wrapped to hide what they do to the generator, and Dynamo would stop.
    common_methods_invocations.wrapper_set_seed = lambda op, *args, **kwargs: op(*args, **kwargs)
    if not settings.native:
        torch_backend.compile_program = interpreted
    by_operator, by_sample = Counter[str](), Counter[str]()
    for op in operators:
        if op.name not in (settings.names or [op.name]):
            continue
        if not op.supports_dtype(settings.dtype, "cpu"):
            continue
        if settings.in_place and not op.inplace_variant:
            continue
        samples = chosen_samples(op, settings.dtype, settings.samples)
        if verdicts := [judge(op, sample, settings) for sample in samples]:
            verdict, reason = max(verdicts, key=lambda x: VERDICTS.index(x[0]))
            by_operator[verdict] += 1
            by_sample.update(x for x, _ in verdicts)
            if verdict != "compiled":
                print(f"{verdict} {op.full_name}: {' '.join(reason.split()):.400}", flush=True)
    print(f"\nPyTorch {torch.__version__}\n{'':9}{'Operators':>10}{'Samples':>10}")
    for verdict in VERDICTS:
        print(f"{verdict:9}{by_operator[verdict]:10}{by_sample[verdict]:10}")
    return int(by_operator["failed"] + by_operator["wrong"] > 0)


if __name__ == "__main__":
    sys.exit(main())
