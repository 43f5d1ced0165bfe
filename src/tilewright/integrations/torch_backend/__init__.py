"""The backend behind `torch.compile(model, backend="tilewright")`, found by its entry point.

Dynamo captures a graph, and AOTAutograd traces that to a functional one. `calls` runs it as one
native call, `guards` has Dynamo check what the trace took for granted, and `freezing` makes
constants of the weights.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch._dynamo.backends.common import aot_autograd

from tilewright.compiler import compile_program
from tilewright.errors import Error, UnsupportedError
from tilewright.frontends.torch import decompositions, read
from tilewright.integrations.torch_backend.calls import Computation
from tilewright.integrations.torch_backend.capture import Capture
from tilewright.integrations.torch_backend.freezing import Frozen, weights_of
from tilewright.integrations.torch_backend.guards import guard_layout
from tilewright.options import FULL_PRECISION, Precision, checked_precision
from tilewright.records import record


@record
class _Options:
    precision: Precision
    freeze: bool


def backend(module: Any, example_inputs: list[Any], options: Any = None, **settings: Any) -> Any:
    if settings:
        raise UnsupportedError(f"the tilewright backend takes no {' or '.join(settings)}")
    trace = aot_autograd(
        inference_compiler=partial(_compile, Capture(module, example_inputs), _checked(options)),
        fw_compiler=_refuse_gradients,
        decompositions=decompositions(),
    )
    return trace(module, example_inputs)


def _checked(options: Any) -> _Options:
    options = {} if options is None else options
    if not isinstance(options, Mapping):
        raise Error(f"options must be a dict, not {options!r:.80}")
    if unknown := [name for name in options if name not in ("precision", "freeze")]:
        raise UnsupportedError(f"the options are 'precision' and 'freeze', and not {unknown}")
    precision = checked_precision(options.get("precision"), may_miss=True)
    freeze = options.get("freeze", precision != FULL_PRECISION)
    if not isinstance(freeze, bool):
        raise Error(f"freeze must be True or False, not {freeze!r:.80}")
    return _Options(precision, freeze)


def _refuse_gradients(module: Any, example_inputs: list[Any]) -> None:
    raise UnsupportedError(
        "the model needs gradients, and Tilewright compiles only inference: "
        "call it under torch.no_grad() or torch.inference_mode()"
    )


def _compile(
    capture: Capture, options: _Options, module: Any, example_inputs: list[Any]
) -> Callable[[list[Any]], Any]:
    facts = torch._guards.TracingContext.get().fw_metadata
    updated = facts.mutated_inp_runtime_indices
    guard_layout(capture, module.graph, updated)
    # The graph first returns the new value of each updated input.
    copied = {i: k for k, i in enumerate(updated) if not facts.input_info[i].mutates_metadata}
    build = partial(compile_program, threads=torch.get_num_threads(), precision=options.precision)
    computation = Computation(module, build, copied)
    if options.freeze and (weights := weights_of(capture, module.graph, updated)):
        read(module)  # Refuses now what it cannot read, and settles the sizes that it must know.
        run: Callable[[list[Any]], Any] = Frozen(computation, weights)
    else:
        run = computation.compile()
    run._boxed_call = True  # type: ignore[attr-defined]
    return run
