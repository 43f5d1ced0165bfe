"""Edges: how an input or output that is no plain tensor maps to tensors of the compiled code.

An edge is plain data, which a saved file holds under the names of its class and fields, so those
are part of the format. To add a kind, subclass `Edge`.
"""

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from typing import Any, TypeAlias

import numpy as np

from tilewright.errors import InputError
from tilewright.records import record
from tilewright.runtime.abi import MAX_RANK
from tilewright.runtime.dtypes import DType

Array: TypeAlias = np.ndarray[Any, Any]

TEXT: DType = np.dtype(object)
"""The dtype of strings, as a caller sees them."""
CODE: DType = np.dtype(np.int64)
"""The dtype of strings, as compiled code sees them."""

_TYPE_NAMES = {
    "float32": "float",
    "float64": "double",
    "float4_e2m1fn": "float4e2m1",
    "object": "string",
}
"""The rest are NumPy's names without underscores."""


@dataclass
class Vocabulary:
    """Numbers strings in the order that they come. It can go on from another, and leave it be."""

    known: Mapping[str, int] = field(default_factory=dict)
    known_words: Sequence[str] = ()
    added: dict[str, int] = field(default_factory=dict)

    def code(self, word: str) -> int:
        if word in self.known:
            return self.known[word]
        return self.added.setdefault(word, len(self.known) + len(self.added))

    @property
    def words(self) -> Sequence[str]:
        return (*self.known_words, *self.added) if self.added else self.known_words


@dataclass
class Crossing:
    """What an edge needs in order to take one input of one call."""

    name: str
    convert: Callable[[object, DType], Array]
    """Makes an array of a dtype, by the rules for any input."""
    vocabulary: Vocabulary

    def expect(self, value: object, kinds: type | tuple[type, ...], wanted: str) -> None:
        if not isinstance(value, kinds):
            raise InputError(f"input {self.name!r} must be {wanted}, not {type(value).__name__}")


@record
class Edge:
    """A kind for inputs defines `split`, and one for outputs `join`.

    A `dtype` is that of the innermost elements: of a sequence's tensors, or of a map's values.
    """

    def split(self, value: Any, dtype: DType, crossing: Crossing) -> list[Array]:
        """The tensors for what a caller passed."""
        raise NotImplementedError

    def join(self, tensors: Iterator[Array], vocabulary: Vocabulary) -> Any:
        """What a caller gets. It takes as many tensors as it needs."""
        raise NotImplementedError

    def example(self, value: Any, dtype: DType, crossing: Crossing) -> Array | None:
        """The array whose rank and sizes stand for an input's, if there is one."""
        return self.split(value, dtype, crossing)[0]

    def type(self, dtype: DType) -> str:
        """As ONNX spells it: `seq(tensor(float))`."""
        return f"tensor({_type_name(dtype)})"


@record
class Plain(Edge):
    """An array is itself."""

    def split(self, value: Any, dtype: DType, crossing: Crossing) -> list[Array]:
        return [crossing.convert(value, dtype)]

    def join(self, tensors: Iterator[Array], vocabulary: Vocabulary) -> Any:
        return next(tensors)


PLAIN = Plain()


@record
class Strings(Edge):
    """An array of strings is one of codes. Each call gives codes of its own to unknown strings."""

    def split(self, value: Any, dtype: DType, crossing: Crossing) -> list[Array]:
        is_numbers = isinstance(value, np.ndarray) and value.dtype.kind not in "OSTU" and value.size
        if is_numbers or value is None:
            given = getattr(value, "dtype", None)
            raise InputError(f"input {crossing.name!r} must be strings, not {given}")
        array = np.asarray(value, TEXT)
        words = [x if type(x) is str else _as_word(x, crossing) for x in array.flat]
        return [np.array([*map(crossing.vocabulary.code, words)], CODE).reshape(array.shape)]

    def join(self, tensors: Iterator[Array], vocabulary: Vocabulary) -> Any:
        codes, words = next(tensors), vocabulary.words
        return np.array([words[code] for code in codes.flat], TEXT).reshape(codes.shape)


def _as_word(element: object, crossing: Crossing) -> str:
    """As in ONNX Runtime, the None or NaN that pandas leaves in a column is "None" or "nan"."""
    if isinstance(element, bytes):
        return element.decode(errors="replace")
    if isinstance(element, Collection):
        crossing.expect(element, str, "strings")
    return str(element)


@record
class Ragged(Edge):
    """A list of arrays is all their elements in a row, and a row of sizes for each array.

    That row has `MAX_RANK` numbers, and is padded with -1.
    """

    rank: int | None = None
    """What every array of an input must have, if the code counts on that."""
    element: Edge = PLAIN

    def split(self, value: Any, dtype: DType, crossing: Crossing) -> list[Array]:
        crossing.expect(value, (list, tuple), "a list of arrays")
        arrays = [self.element.split(item, dtype, crossing)[0] for item in value]
        shapes = np.full((len(arrays), MAX_RANK), -1, np.int64)
        for row, array in zip(shapes, arrays, strict=True):
            if array.ndim > MAX_RANK or self.rank not in (None, array.ndim):
                wanted = f"at most {MAX_RANK}" if self.rank is None else self.rank
                raise InputError(
                    f"input {crossing.name!r} holds an array of rank {array.ndim}, not {wanted}"
                )
            row[: array.ndim] = array.shape
        return [np.concatenate(arrays or self.element.split([], dtype, crossing), None), shapes]

    def join(self, tensors: Iterator[Array], vocabulary: Vocabulary) -> Any:
        elements = self.element.join(tensors, vocabulary)
        shapes = [[size for size in row if size >= 0] for row in next(tensors).tolist()]
        spans = pairwise(accumulate(map(math.prod, shapes), initial=0))
        return [elements[a:z].reshape(shape) for (a, z), shape in zip(spans, shapes, strict=True)]

    def example(self, value: Any, dtype: DType, crossing: Crossing) -> Array | None:
        crossing.expect(value, (list, tuple), "a list of arrays")
        return self.element.example(value[0], dtype, crossing) if value else None

    def type(self, dtype: DType) -> str:
        return f"seq({self.element.type(dtype)})"


@record
class Map(Edge):
    """A dict is a vector of its keys, which are integers or strings, and one of its values."""

    keys: Edge = PLAIN
    values: Edge = PLAIN

    def split(self, value: Any, dtype: DType, crossing: Crossing) -> list[Array]:
        crossing.expect(value, Mapping, "a dict")
        keys = self.keys.split(list(value), CODE, crossing)
        values = [int(x) if _is_flag(x, dtype) else x for x in value.values()]
        return keys + self.values.split(values, dtype, crossing)

    def join(self, tensors: Iterator[Array], vocabulary: Vocabulary) -> Any:
        keys, values = (
            edge.join(tensors, vocabulary).tolist() for edge in (self.keys, self.values)
        )
        return dict(zip(keys, values, strict=True))

    def type(self, dtype: DType) -> str:
        return f"map({'int64' if self.keys == PLAIN else 'string'},{self.values.type(dtype)})"


@record
class Records(Edge):
    """A list of dicts that all have these keys is a matrix, with a column for each key."""

    keys: tuple[int, ...] | tuple[str, ...]

    def join(self, tensors: Iterator[Array], vocabulary: Vocabulary) -> Any:
        return [dict(zip(self.keys, row, strict=True)) for row in next(tensors).tolist()]

    def type(self, dtype: DType) -> str:
        key = "string" if any(isinstance(key, str) for key in self.keys) else "int64"
        return f"seq(map({key},{PLAIN.type(dtype)}))"


@record
class Absent(Edge):
    """An optional that the code takes to be `None` is no tensor at all."""

    content: Edge = PLAIN

    def split(self, value: Any, dtype: DType, crossing: Crossing) -> list[Array]:
        crossing.expect(value, type(None), "None")
        return []

    def join(self, tensors: Iterator[Array], vocabulary: Vocabulary) -> Any:
        return None

    def example(self, value: Any, dtype: DType, crossing: Crossing) -> Array | None:
        return self.content.example(value, dtype, crossing)

    def type(self, dtype: DType) -> str:
        return f"optional({self.content.type(dtype)})"


def _is_flag(value: object, dtype: DType) -> bool:
    """Among a dict's features, True counts as 1."""
    return isinstance(value, bool | np.bool_) and dtype.kind in "fi"


def _type_name(dtype: DType) -> str:
    return _TYPE_NAMES.get(dtype.name, dtype.name.replace("_", ""))
