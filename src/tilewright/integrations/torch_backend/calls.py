"""Runs a functional graph as one native call, or as several with eager operators between them.

PyTorch takes the views among the outputs, of bases that are computed or passed through. So outputs
share memory and have strides just as they do in eager mode, which PyTorch relies on.
"""

import operator
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, TypeAlias

import torch
from torch.utils._python_dispatch import _get_current_dispatch_mode, _pop_mode_temporarily

from tilewright.frontends.torch.coverage import is_number, unsupported
from tilewright.frontends.torch.storage import is_view
from tilewright.frontends.torch.tensors import Tensor, as_tensor, inverse, output_order
from tilewright.integrations.torch_backend.handover import Handover
from tilewright.integrations.torch_backend.parts import Part, Partition, Reading

Run: TypeAlias = Callable[[list[Any]], Any]


class Computation:
    """`build` makes a model of a program. `hand_over` is told why anything runs in eager mode.

    `updates` maps the position of an argument that is updated to that of its new value among the
    outputs. It is written before any view is taken, so that views of it have the caller's offsets.
    """

    def __init__(
        self,
        module: Any,
        build: Callable[..., Any],
        updates: Mapping[int, int],
        hand_over: Handover,
    ) -> None:
        self._module, self._build, self._hand_over = module, build, hand_over
        self._placeholders = module.graph.find_nodes(op="placeholder")
        results = module.graph.output_node().args[0]
        values = {i: results[k] for i, k in updates.items() if results[k].op != "placeholder"}
        partition = Partition(module, values.values())
        if partition.refusals:
            hand_over(unsupported(partition.refusals.values()), "part of a graph")
            # A token that one part masks may matter to another.
            self._build = partial(build, skip_padding=False)
        self._parts = [step for step in partition.steps if isinstance(step, Part)]
        self._readings = partition.readings
        self._driver = _driver(module, partition.steps, values)

    def compiled_arguments(self) -> set[int]:
        """The positions of those that generated code reads."""
        inputs = {node for part in self._parts for node in part.inputs}
        return {i for i, node in enumerate(self._placeholders) if node in inputs}

    def compile(self, frozen: Mapping[int, Tensor] | None = None) -> Run:
        """The function takes all the arguments. For those in `frozen`, it uses today's values."""
        known = {self._placeholders[i]: tensor for i, tensor in (frozen or {}).items()}
        try:
            parts = [self._compile(part, known) for part in self._parts]
        except Exception as error:
            self._hand_over(error)
            return lambda arguments: _unobserved(self._module, *arguments)
        return partial(_unobserved, self._driver, parts)

    def _compile(self, part: Part, known: Mapping[Any, Tensor]) -> Run:
        names = (node.name for node in part.module.graph.find_nodes(op="placeholder"))
        named = {name: known[x] for name, x in zip(names, part.inputs, strict=True) if x in known}
        reading = self._readings.pop(part.module, None)  # Compiling uses it up.
        if named or not reading:
            reading = Reading.of(part.module, named)
        inputs, model = reading.inputs, self._build(reading.program)
        orders = [inverse(output_order(node.meta["val"])) for node in part.outputs]

        def run(arguments: list[Any]) -> list[Tensor]:
            arrays = model.run({name: x.fetch(arguments[x.position]) for name, x in inputs.items()})
            pairs = zip(arrays.values(), orders, strict=True)
            return [as_tensor(x.transpose(order)) for x, order in pairs]

        return run


def _unobserved(function: Callable[..., Any], *arguments: Any) -> Any:
    """AOTAutograd watches a first call through a dispatch mode, under which an operator such as
    `linalg_pinv` loses the conjugates that it takes within itself."""
    if type(_get_current_dispatch_mode()).__name__ != "_AnalyzeCustomOpInputOutputMode":
        return function(*arguments)
    with _pop_mode_temporarily():
        return function(*arguments)


def _driver(module: Any, steps: Sequence[Any], updates: Mapping[int, Any]) -> Callable[..., Any]:
    """Python that takes the compiled parts and the arguments, and gives the graph's outputs."""
    graph, output = torch.fx.Graph(), module.graph.output_node()
    parts, arguments = graph.placeholder("parts"), graph.placeholder("arguments")
    placeholders = module.graph.find_nodes(op="placeholder")
    positions = {node: i for i, node in enumerate(placeholders)}
    values: dict[Any, Any] = {}

    def item(sequence: Any, position: int) -> Any:
        return graph.call_function(operator.getitem, (sequence, position))

    def value(node: Any) -> Any:
        if node not in values and node in positions:
            values[node] = item(arguments, positions[node])
        elif node not in values:
            values[node] = graph.node_copy(node, value)
            if node.target in (torch.ops.aten.view.default, torch.ops.aten._unsafe_view.default):
                # An eager operator may give other strides than were traced.
                values[node].target = torch.ops.aten.reshape.default
        return values[node]

    numbers = iter(range(len(steps)))
    for step in steps:
        if isinstance(step, Part):
            run, inputs = item(parts, next(numbers)), [*map(value, step.inputs)]
            results = graph.call_method("__call__", (run, inputs))
            values |= {node: item(results, i) for i, node in enumerate(step.outputs)}
        else:
            value(step)
    for node in filter(is_number, output.all_input_nodes):
        value(node)  # It may be an element of an argument that is about to change.
    updated = {
        x: graph.call_method("copy_", (value(placeholders[i]), value(x)))
        for i, x in updates.items()
    }
    if updated:
        values = {node: x for node, x in values.items() if not is_view(node)} | updated
    graph.node_copy(output, value)
    forward: Callable[..., Any] = torch.fx.GraphModule(module, graph).forward
    return forward
