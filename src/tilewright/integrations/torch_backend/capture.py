"""What Dynamo knows of the arguments of the functional graph."""

from typing import Any

from torch._functorch._aot_autograd.descriptors import PlainAOTInput

from tilewright.records import record


@record
class Origin:
    """One of the inputs of Dynamo's graph."""

    example: Any
    source: Any
    """How a guard finds it in the frame, or None if the graph did not come from Dynamo."""


class Capture:
    def __init__(self, module: Any, examples: list[Any]) -> None:
        found = (node.meta.get("grapharg") for node in module.graph.find_nodes(op="placeholder"))
        self.origins = [
            Origin(example, argument and argument.source)
            for example, argument in zip(examples, found, strict=True)
        ]

    def position_of(self, placeholder: Any) -> int | None:
        """Which of `origins` a placeholder stands for. Of several that are merged, the first."""
        description = placeholder.meta.get("desc")
        description = getattr(description, "base_of", description)
        return description.idx if isinstance(description, PlainAOTInput) else None


def is_merged(placeholder: Any) -> bool:
    """Whether it is the common base of inputs that overlap, one of which is updated."""
    return hasattr(placeholder.meta.get("desc"), "base_of")
