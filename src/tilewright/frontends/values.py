"""How a reader asks for the values of inputs. It imports nothing heavy, so anyone can catch it."""

from collections.abc import Sequence

from tilewright.errors import UnsupportedError


class ValuesNeededError(UnsupportedError):
    """The model compiles only once the values of `inputs` are given, as they decide its form."""

    def __init__(self, message: str, inputs: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.inputs = tuple(inputs)
