"""The backend behind `torch.compile(model, backend="tilewright")`, found by its entry point.

Dynamo captures a graph, and AOTAutograd traces that to a functional one. `calls` runs it as one
native call, or as the `parts` that compile with eager operators between them. `guards` has Dynamo
check what the trace took for granted, and `freezing` makes constants of the weights.
"""

from collections.abc import Callable, Mapping
from dataclasses import fields
from functools import partial
from typing import Any

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.exc import RestartAnalysis, SkipFrame

from tilewright.compiler import compile_program
from tilewright.errors import Error, FallbackWarning, UnsupportedError
from tilewright.integrations.torch_backend.calls import Computation
from tilewright.integrations.torch_backend.capture import Capture
from tilewright.integrations.torch_backend.freezing import Frozen, weights_of
from tilewright.integrations.torch_backend.guards import guard_layout
from tilewright.integrations.torch_backend.handover import Handover
from tilewright.integrations.torch_backend.tracing import expansions, prepared
from tilewright.options import FULL_PRECISION, Precision, checked_precision
from tilewright.records import record
from tilewright.runtime.shield import shielded


@record
class _Options:
    precision: Precision
    freeze: bool
    fallback: bool
    skip_padding: bool


def backend(module: Any, example_inputs: list[Any], options: Any = None, **settings: Any) -> Any:
    if settings:
        raise UnsupportedError(f"the tilewright backend takes no {' or '.join(settings)}")
    options = _checked(options)
    hand_over = Handover(options.fallback)
    trace = aot_autograd(
        inference_compiler=partial(_compile, Capture(module, example_inputs), options, hand_over),
        fw_compiler=_refuse_gradients,
        decompositions=expansions(),
    )
    try:
        if options.fallback and _gives_gradients(module):
            _refuse_gradients()
        with shielded(), prepared(module.graph):
            return trace(module, example_inputs)
    except (FallbackWarning, RestartAnalysis, SkipFrame):
        raise
    except Exception as error:
        hand_over(error)
    return module.forward


def _checked(options: Any) -> _Options:
    options = {} if options is None else options
    if not isinstance(options, Mapping):
        raise Error(f"options must be a dict, not {options!r:.80}")
    known = [field.name for field in fields(_Options)]
    if unknown := [name for name in options if name not in known]:
        raise UnsupportedError(f"the options are {known}, and not {unknown}")
    precision = checked_precision(options.get("precision"), may_miss=True)
    defaults = {"freeze": precision != FULL_PRECISION, "fallback": True, "skip_padding": False}
    flags = {name: options.get(name, default) for name, default in defaults.items()}
    for name, flag in flags.items():
        if not isinstance(flag, bool):
            raise Error(f"{name} must be True or False, not {flag!r:.80}")
    return _Options(precision, **flags)


def _gives_gradients(module: Any) -> bool:
    """If this misses them, AOTAutograd finds them, but only by tracing the backward pass."""
    results = (x for x in module.graph.output_node().all_input_nodes if x.op != "placeholder")
    values = (node.meta.get("example_value") for node in results)
    return torch.is_grad_enabled() and any(getattr(x, "grad_fn", None) for x in values)


def _refuse_gradients(*_: Any) -> None:
    raise UnsupportedError(
        "the model needs gradients, and Tilewright compiles only inference: "
        "call it under torch.no_grad() or torch.inference_mode()"
    )


def _compile(
    capture: Capture, options: _Options, hand_over: Handover, module: Any, example_inputs: list[Any]
) -> Callable[[list[Any]], Any]:
    facts = torch._guards.TracingContext.get().fw_metadata
    tokens = len(facts.tokens)  # These order side effects, and lead the inputs and the outputs.
    updated = [tokens + i for i in facts.mutated_inp_runtime_indices]
    guard_layout(capture, module.graph, updated)
    # The graph first returns the new value of each updated input.
    copied = {
        i: k
        for k, i in enumerate(updated, tokens)
        if not facts.input_info[i - tokens].mutates_metadata
    }
    build = partial(
        compile_program,
        threads=torch.get_num_threads(),
        precision=options.precision,
        skip_padding=options.skip_padding,
        cache=True,
    )
    computation = Computation(module, build, copied, hand_over)
    eligible = computation.compiled_arguments() - {*updated}
    if options.freeze and (weights := weights_of(capture, module.graph, eligible)):
        run: Callable[[list[Any]], Any] = Frozen(computation, weights)
    else:
        run = computation.compile()
    run._boxed_call = True  # type: ignore[attr-defined]
    return run
