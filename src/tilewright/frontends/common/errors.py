"""How a reader refuses a model, and says where the fault lies."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache

from tilewright.errors import Error
from tilewright.ir.dtypes import DType
from tilewright.ir.graph import Node
from tilewright.ir.sizes import Shape, bounds, product

MAX_BYTES = 1 << 56

_MALFORMED = (ValueError, IndexError, ArithmeticError, MemoryError, RecursionError)


@contextmanager
def located(place: str, *malformed: type[Exception]) -> Iterator[None]:
    """Puts `place` before any error's message.

    Operators take for granted what the format requires of a node, such as a stride for each axis.
    A node that breaks this trips one of Python's own errors, or a library's among `malformed`,
    which is as much the model's fault.
    """
    faults = _MALFORMED + malformed
    try:
        yield
    except Error as error:
        error.args = (f"{place}: {error}",)
        raise
    except faults as error:
        raise Error(f"{place}: it is malformed ({error})") from error


def require_storable(result: Node) -> None:
    if _least_bytes(result.dtype, result.shape) >= MAX_BYTES:
        raise Error(f"its result {result.type} is too large for any machine")


@lru_cache(maxsize=1 << 10)
def _least_bytes(dtype: DType, shape: Shape) -> float:
    return bounds(product(shape) * dtype.itemsize)[0]
