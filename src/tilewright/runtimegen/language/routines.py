"""Functions: the runtime's own, and those of libraries."""

import inspect
from collections.abc import Callable
from typing import Annotated, Any, Generic, TypeAlias, TypeVar, cast, get_args, get_origin

from tilewright.ir.dtypes import I32
from tilewright.runtimegen.language import ops
from tilewright.runtimegen.language.code import FLAG, Addressable, Argument, Code, Runtime
from tilewright.runtimegen.language.records import Ref
from tilewright.vector import ir
from tilewright.vector.ir import INDEX, POINTER, Type, Value

Int: TypeAlias = Annotated[Value, INDEX]
Int32: TypeAlias = Annotated[Value, Type(I32)]
Flag: TypeAlias = Annotated[Value, FLAG]
Pointer: TypeAlias = Annotated[Value, POINTER]

R = TypeVar("R")


class Routine(Addressable, Generic[R]):
    """A native function, whose signature is that of the Python function that emits its body.

    It joins a runtime when it is first called, or its address taken. Keyword-only parameters are
    Python's own: they shape the code, and must be the same throughout a runtime.
    """

    def __init__(self, emit: Callable[..., R]) -> None:
        self._emit = emit
        self._name = f"{emit.__module__.rpartition('.')[2]}.{emit.__name__}"
        signature = inspect.signature(emit)
        _, *parameters = signature.parameters.values()
        self._parameters = [x.annotation for x in parameters if x.kind != x.KEYWORD_ONLY]
        self._result = signature.return_annotation

    def __call__(self, b: Code, *arguments: Argument, **known: object) -> R:
        callee = CFunction(self._joined(b.runtime, known), self._result, *self._parameters)
        return cast(R, _viewed(b, self._result, callee(b, *arguments)))

    def address_in(self, b: Code) -> Value:
        return b.emit(ir.AddressOf(self._joined(b.runtime, {})), [], POINTER)

    def export(self, runtime: Runtime, symbol: str, **known: object) -> None:
        self._define(runtime, symbol, known)
        runtime.functions[symbol].exported = True

    def _joined(self, runtime: Runtime, known: dict[str, object]) -> str:
        if self._name not in runtime.functions:
            self._define(runtime, self._name, known)
        return self._name

    def _define(self, runtime: Runtime, name: str, known: dict[str, object]) -> None:
        result = _type_of(self._result) if self._result else None
        b = Code(runtime, name, [_type_of(x) for x in self._parameters], result)
        arguments = [_viewed(b, *pair) for pair in zip(self._parameters, b.arguments, strict=True)]
        returned: Any = self._emit(b, *arguments, **known)
        if result:
            b.finish(b.coerce(returned, result))


def routine(emit: Callable[..., R]) -> Routine[R]:
    return Routine(emit)


class CFunction:
    """A function by its symbol, such as one of the C library's or an intrinsic of LLVM's.

    The result and the parameters are annotations, as for a routine, and the last may be `...`.
    """

    def __init__(self, symbol: str, result: Any, *parameters: Any) -> None:
        self._results = [_type_of(result)] if result else []
        self._parameters = [_type_of(x) for x in parameters if x is not ...]
        self._is_variadic = ... in parameters
        self._op = (
            ops.CallVariadic(symbol, len(self._parameters))
            if self._is_variadic
            else ir.Call(symbol)
        )

    def __call__(self, b: Code, *arguments: Argument) -> Value:
        """The result, which must not be used if there is none."""
        rest = [None] * (len(arguments) - len(self._parameters)) if self._is_variadic else []
        typed = zip(arguments, [*self._parameters, *rest], strict=True)
        results = b.perform(self._op, [b.coerce(*pair) for pair in typed], self._results)
        return results[0] if results else b.coerce(None)


def _type_of(annotation: Any) -> Type:
    return POINTER if get_origin(annotation) is Ref else cast(Type, get_args(annotation)[1])


def _viewed(b: Code, annotation: Any, value: Value) -> Ref[Any] | Value:
    return Ref(b, get_args(annotation)[0], value) if get_origin(annotation) is Ref else value
