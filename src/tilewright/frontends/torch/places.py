"""Says in an error which node it concerns, and which line of the model made that node."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from tilewright.errors import Error
from tilewright.ir.origins import SourceName


def source_name(node: Any) -> SourceName:
    """Dynamo writes a module's path as an expression, such as `L['self'].layers[0]`."""
    name = SourceName(node.name)
    for path, _ in node.meta.get("nn_module_stack", {}).values():
        steps = re.findall(r"[^.\[\]'()]+", re.sub(r"^[LG]\['\w+'\]", "", path))
        name.module = ".".join(step for step in steps if step != "_modules")
    return name


def place_of(node: Any) -> str:
    frames = [line.strip() for line in (node.stack_trace or "").splitlines() if 'File "' in line]
    return f"node '{node.name}'" + "".join(f" ({frame})" for frame in frames[-1:])


@contextmanager
def located(node: Any) -> Iterator[None]:
    try:
        yield
    except Error as error:
        error.args = (f"{place_of(node)}: {error}",)
        error.node_name = node.name  # type: ignore[attr-defined]
        raise
