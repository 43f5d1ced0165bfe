"""The backend behind `torch.compile(model, backend="tilewright")`, found by its entry point.

PyTorch traces the model to a functional graph, which runs as one native call. An output that is
a view is the exception: its base is computed or passed through, and PyTorch takes the view. So
outputs share memory and have strides just as they do in eager mode, which PyTorch relies on.
"""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch._dynamo.backends.common import aot_autograd

from tilewright.compiler import compile_program
from tilewright.errors import UnsupportedError
from tilewright.frontends.torch import decompositions, read
from tilewright.frontends.torch.tensors import (
    as_array,
    as_tensor,
    inverse,
    memory_order,
    output_order,
    spanned,
)
from tilewright.ir.dtypes import Array


def backend(module: Any, example_inputs: list[Any], **settings: Any) -> Any:
    if settings:
        raise UnsupportedError(f"the tilewright backend takes no {' or '.join(settings)}")
    trace = aot_autograd(
        inference_compiler=_compile, fw_compiler=_refuse_gradients, decompositions=decompositions()
    )
    return trace(module, example_inputs)


def _refuse_gradients(module: Any, example_inputs: list[Any]) -> None:
    raise UnsupportedError(
        "the model needs gradients, and Tilewright compiles only inference: "
        "call it under torch.no_grad() or torch.inference_mode()"
    )


def _compile(module: Any, example_inputs: list[Any]) -> Callable[[list[Any]], Any]:
    placeholders = module.graph.find_nodes(op="placeholder")
    take_views, computed = _split_off_views(module)
    program = read(module)
    model = compile_program(program, threads=torch.get_num_threads())
    feeds = [
        (x.name, i, _feeder(x)) for i, x in enumerate(placeholders) if x.name in program.inputs
    ]
    orders = [inverse(output_order(node.meta["val"])) for node in computed]

    def run(arguments: list[Any]) -> Any:
        arrays = model.run({name: feed(arguments[position]) for name, position, feed in feeds})
        pairs = zip(arrays.values(), orders, strict=True)
        return take_views(*arguments, *(as_tensor(x.transpose(order)) for x, order in pairs))

    run._boxed_call = True  # type: ignore[attr-defined]
    return run


def _feeder(placeholder: Any) -> Callable[[Any], Array]:
    """How an argument becomes the array that the front end declared for it."""
    traced = placeholder.meta["val"]
    if not isinstance(traced, torch.Tensor):
        return np.asarray
    order = memory_order(traced)
    if order is None:
        return lambda tensor: as_array(spanned(tensor))
    if order == tuple(range(traced.ndim)):
        return as_array
    return lambda tensor: as_array(tensor).transpose(order)


def _is_view_or_number(node: Any) -> bool:
    if node.target is operator.getitem:
        return _is_view_or_number(node.args[0])
    is_tensor = isinstance(node.meta.get("val"), torch.Tensor | list | tuple)
    return getattr(node.target, "is_view", False) or not is_tensor


def _split_off_views(module: Any) -> tuple[Callable[..., Any], list[Any]]:
    """Makes `module` return only the tensors that need computing, which are listed.

    The function takes the module's arguments and then those tensors, and gives the old outputs.
    """
    graph, tail = module.graph, torch.fx.Graph()
    output, arguments = graph.output_node(), graph.find_nodes(op="placeholder")
    needed, computed = set(output.all_input_nodes), []
    for node in reversed(graph.nodes):
        if node in needed and node.op != "placeholder":
            if node.op == "call_function" and _is_view_or_number(node):
                needed.update(node.all_input_nodes)
            else:
                computed.append(node)
    copies = {node: tail.placeholder(node.name) for node in (*arguments, *computed)}
    for node in graph.nodes:
        if node is output or (node in needed and node not in copies):
            copies[node] = tail.node_copy(node, copies.__getitem__)
    output.args = (tuple(computed),)
    graph.eliminate_dead_code()
    return torch.fx.GraphModule({}, tail).forward, computed
