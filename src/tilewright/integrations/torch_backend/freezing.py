"""Compiles a graph with its parameters and buffers as constants, and again when they change.

Dynamo gives all modules of a class one graph, and passes their weights as arguments. So each set
of weights gets code of its own, which every call looks up by their identities and versions, and
then checks against `samples` of their elements.
"""

import weakref
from collections.abc import Callable, Collection, Hashable
from itertools import count
from typing import Any

import torch

from tilewright.frontends.torch.tensors import Tensor, address_of
from tilewright.integrations.torch_backend.calls import Computation
from tilewright.integrations.torch_backend.capture import Capture
from tilewright.integrations.torch_backend.samples import samples_of
from tilewright.integrations.torch_backend.writes import page_faults
from tilewright.records import record


@record
class Weight:
    position: int
    is_buffer: bool


def _stamp(tensor: Tensor) -> tuple[Hashable, ...]:
    """Its identity first, and then whatever differs after an edit that PyTorch counts."""
    return id(tensor), address_of(tensor), tensor.is_inference() or tensor._version


def weights_of(capture: Capture, graph: Any, eligible: Collection[int]) -> list[Weight]:
    """The parameters and buffers that have fixed shapes, among the `eligible` arguments.

    A table that is only looked up gains nothing as a constant, and is read where it lies.
    """
    weights = []
    for position, node in enumerate(graph.find_nodes(op="placeholder")):
        index = capture.position_of(node)
        if index is None or position not in eligible:
            continue
        if all(x.target is torch.ops.aten.embedding.default for x in node.users):
            continue
        origin = capture.origins[index]
        is_buffer = bool(origin.source) and "._buffers[" in origin.source.name
        if not (is_buffer or isinstance(origin.example, torch.nn.Parameter)):
            continue
        if all(isinstance(n, int) for n in (*node.meta["val"].shape, *node.meta["val"].stride())):
            weights.append(Weight(position, is_buffer))
    return weights


class _Variant:
    """The code for one set of weights. It goes with the first of them to be freed."""

    def __init__(self, computation: Computation, tensors: dict[Weight, Tensor]) -> None:
        self._stamps = {weight: _stamp(x) for weight, x in tensors.items()}
        self._samples, self._turns = samples_of(tensors), count()
        self._blocks = [block for sample in self._samples.values() for block in sample.blocks]
        code = [computation.compile({weight.position: x for weight, x in tensors.items()})]
        self.code: list[Callable[[list[Any]], Any]] = code
        self._storages = {
            weight: weakref.ref(x.untyped_storage(), lambda _: code.clear())
            for weight, x in tensors.items()
        }

    def is_current(self, arguments: list[Any]) -> bool:
        """For arguments that have its stamps."""
        turn = next(self._turns)
        if self._blocks and self._blocks[turn % len(self._blocks)].has_changed():
            return False
        faults, samples = page_faults(), self._samples.items()
        return not any(x.has_changed(arguments[w.position], turn, faults) for w, x in samples)

    def outdated(self, arguments: list[Any]) -> set[Weight]:
        """Those of its weights that are gone, or are among `arguments` and have been edited."""
        found = {weight for weight, storage in self._storages.items() if storage() is None}
        for weight, old in self._stamps.items():
            new = _stamp(tensor := arguments[weight.position])
            if new[0] == old[0] and (new != old or self._samples[weight].has_changed(tensor)):
                found.add(weight)
        return found


class Frozen:
    """Calls the variant for the weights among the arguments."""

    def __init__(self, computation: Computation, weights: list[Weight]) -> None:
        self._computation, self._weights = computation, weights
        self._variants: dict[Hashable, _Variant] = {}

    def __call__(self, arguments: list[Any]) -> Any:
        variant = self._variants.get(self._key(self._weights, arguments))
        run = next(iter(variant.code), None) if variant and variant.is_current(arguments) else None
        return (run or self._compile(arguments))(arguments)

    @staticmethod
    def _key(weights: list[Weight], arguments: list[Any]) -> Hashable:
        return tuple([_stamp(arguments[weight.position]) for weight in weights])

    def _compile(self, arguments: list[Any]) -> Callable[[list[Any]], Any]:
        for key, variant in list(self._variants.items()):
            if outdated := variant.outdated(arguments):
                self._variants.pop(key, None)
                if all(weight.is_buffer for weight in outdated):
                    # These are state, which may well change again before every call.
                    self._weights = [weight for weight in self._weights if weight not in outdated]
                    self._variants.clear()
        weights = self._weights
        key = self._key(weights, arguments)
        variant = _Variant(self._computation, {x: arguments[x.position] for x in weights})
        self._variants[key] = variant
        return variant.code[0]
