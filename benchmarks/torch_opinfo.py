"""Run PyTorch's own samples of each operator under `torch.compile`, and compare with eager mode.

python -m benchmarks.torch_opinfo [NAME ...] [--samples N] [--dtype TYPE] [--journal FILE] ...

The operator stands among others that compile, so that a graph is cut around it if it is handed
over. Compared are the results, their strides, what shares memory, the inputs afterwards and the
state of the random generator. Each sample gets a verdict, and each operator its worst:

  untraced  Dynamo cannot trace it as one graph, or that graph is wrong even in eager mode.
  compiled  It does all that eager mode does, with no fallback.
  handed    The same, but with a `tw.FallbackWarning`.
  strides   The same, but for the strides of a result.
  failed    It raises an exception, hangs or ends the process.
  wrong     Something else differs.

The exit status is 1 if any has one of the last three. A sample takes about 0.1 s, and there are
some 19,000 in f32. A run with the `--journal` of an earlier one skips those that passed.
It needs `fork` and the `expecttest` package.
"""

import argparse
import gc
import json
import logging
import multiprocessing
import os
import random
import signal
import sys
import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.testing._internal import common_methods_invocations
from torch.utils import _pytree as pytree

import tilewright as tw
from tilewright.integrations import torch_backend
from tilewright.ir.interpreter import interpret

VERDICTS = ["untraced", "compiled", "handed", "strides", "failed", "wrong"]
FAULTS = VERDICTS[3:]
SAMPLES_PER_PROCESS = 1500
"""PyTorch keeps something of every graph that it has traced."""
MOST_CPU_SECONDS = 60
TOLERANCES = {torch.float16: 1e-2, torch.bfloat16: 5e-2}
DEFAULT_TOLERANCE = 1e-4


def interpreted(program: Any, **_: Any) -> Any:
    def run(feed: Any) -> Any:
        return {name: np.array(x, order="C") for name, x in interpret(program, feed).items()}

    return SimpleNamespace(run=run)


class Case(NamedTuple):
    op: Any
    sample: Any
    name: str
    """It tells the case from all others in a journal."""


def cases_of(op: Any, settings: Any) -> list[Case]:
    """A seeded draw, which puts off scalars and empty tensors, as they show the least."""
    if not op.supports_dtype(settings.dtype, "cpu") or (
        settings.in_place and not op.inplace_variant
    ):
        return []
    for seed in torch.manual_seed, np.random.seed, random.seed:
        seed(0)
    flags = [flag for flag in ("dynamic", "in_place", "interpret") if getattr(settings, flag)]
    cases = [
        Case(op, sample, " ".join([f"{op.full_name}[{i}]", str(settings.dtype), *flags]))
        for i, sample in enumerate(op.sample_inputs_func(op, "cpu", settings.dtype, False))
    ]
    random.Random(0).shuffle(cases)
    cases.sort(key=lambda x: torch.is_tensor(x.sample.input) and x.sample.input.numel() <= 1)
    return cases[: settings.samples]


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


def judge_each(cases: list[Case], settings: Any) -> Iterator[tuple[str, str]]:
    """In child processes, so that a crash or a hang costs only one sample."""

    def work(share: list[Case], pipe: Any) -> None:
        for case in share:
            signal.setitimer(signal.ITIMER_PROF, MOST_CPU_SECONDS)
            pipe.send(judge(case.op, case.sample, settings))
            gc.freeze()  # Or each full collection would walk all that PyTorch has kept.

    context, done = multiprocessing.get_context("fork"), 0
    while share := cases[done : done + SAMPLES_PER_PROCESS]:
        ours, theirs = context.Pipe(duplex=False)
        child, end = context.Process(target=work, args=(share, theirs)), done + len(share)
        child.start()
        theirs.close()
        with ours, suppress(EOFError):
            while done < end:
                yield ours.recv()
                done += 1
        child.join()
        if done < end:
            yield "failed", f"the process ended with status {child.exitcode}"
            done += 1


def verdicts_of(cases: list[Case], settings: Any) -> dict[str, str]:
    with open(settings.journal, "a+", buffering=1) as journal:
        journal.seek(0)
        verdicts = {name: verdict for name, verdict, _ in map(json.loads, journal)}
        left = [case for case in cases if verdicts.get(case.name, "failed") in FAULTS]
        for case, (verdict, reason) in zip(left, judge_each(left, settings), strict=True):
            verdicts[case.name], reason = verdict, f"{' '.join(reason.split()):.800}"
            print(json.dumps([case.name, verdict, reason]), file=journal)
            if verdict in FAULTS or (settings.names and verdict != "compiled"):
                print(f"{verdict} {case.name}: {reason}", flush=True)
    return verdicts


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME")
    parser.add_argument("--samples", type=int, metavar="N", help="at most N of each operator")
    parser.add_argument("--dtype", type=lambda name: getattr(torch, name), default=torch.float32)
    parser.add_argument("--journal", type=Path, default=os.devnull, help="note each verdict here")
    parser.add_argument("--interpret", action="store_true", help="interpret the graph as read")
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
    # Dynamo would flush the CPU's caches after each trace, to time its guards.
    torch._dynamo.guards.profile_guard_manager = lambda *_: 0.0
    torch._dynamo.config.log_compilation_metrics = False
    if settings.interpret:
        torch_backend.compile_program = interpreted
    chosen = [op for op in operators if op.name in (settings.names or [op.name])]
    groups = [cases for op in chosen if (cases := cases_of(op, settings))]
    verdicts = verdicts_of([case for cases in groups for case in cases], settings)
    found = [[verdicts[case.name] for case in cases] for cases in groups]
    by_operator = Counter(max(each, key=VERDICTS.index) for each in found)
    by_sample = Counter(verdict for each in found for verdict in each)
    print(f"\nPyTorch {torch.__version__}\n{'':9}{'Operators':>10}{'Samples':>10}")
    for verdict in VERDICTS:
        print(f"{verdict:9}{by_operator[verdict]:10}{by_sample[verdict]:10}")
    return int(any(by_sample[verdict] for verdict in FAULTS))


if __name__ == "__main__":
    sys.exit(main())
