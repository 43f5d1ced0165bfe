"""Tiny ONNX models, as bytes. Importing `onnx` for them would double the time of a cached load.

The numbers are those of the fields in `onnx.proto`.
"""

from collections.abc import Iterable, Sequence

FLOAT, UINT8 = 1, 2
_IR_VERSION, _OPSET, _EXTERNAL = 10, 21, 1


def model(outputs: Iterable[str], inputs: Iterable[bytes], weights: Iterable[bytes]) -> bytes:
    """It has no nodes: each output is the input or the weight of its name."""
    graph = _message(
        (2, "probe"),
        *((5, x) for x in weights),
        *((11, x) for x in inputs),
        *((12, _message((1, name))) for name in outputs),
    )
    return _message((1, _IR_VERSION), (7, graph), (8, _message((2, _OPSET))))


def weight(name: str) -> bytes:
    """A scalar, which only stands in for another value."""
    return _message((2, UINT8), (8, name), (9, b"\0"))


def external_weight(name: str, location: str) -> bytes:
    """The first byte of a file."""
    entries = [("location", location), ("length", "1")]
    where = ((13, _message((1, key), (2, value))) for key, value in entries)
    return _message((2, UINT8), (8, name), *where, (14, _EXTERNAL))


def named_sizes_input(name: str, sizes: Sequence[str]) -> bytes:
    shape = _message(*((1, _message((2, size))) for size in sizes))
    return _message((1, name), (2, _message((1, _message((1, FLOAT), (2, shape))))))


def optional_input(name: str, element_type: int) -> bytes:
    tensor = _message((1, _message((1, element_type))))
    return _message((1, name), (2, _message((9, _message((1, tensor))))))


def _message(*fields: tuple[int, int | str | bytes]) -> bytes:
    parts = []
    for number, value in fields:
        if isinstance(value, int):
            parts += [_varint(number << 3), _varint(value)]
        else:
            data = value.encode() if isinstance(value, str) else value
            parts += [_varint(number << 3 | 2), _varint(len(data)), data]
    return b"".join(parts)


def _varint(value: int) -> bytes:
    return bytes([value & 127 | 128]) + _varint(value >> 7) if value > 127 else bytes([value])
