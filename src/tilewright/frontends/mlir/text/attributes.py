"""Types and attributes, on top of xDSL's lexer and attribute parser.

Literals are read here. xDSL spells out splats, takes a float's hexadecimal bits for its value,
is slow on hex strings, and shares resources between all the files of a process.
"""

import math
import operator
import re
from bisect import bisect_right
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
from xdsl.context import Context
from xdsl.dialects import builtin
from xdsl.ir import Attribute, affine
from xdsl.parser import AttrParser, ParserState
from xdsl.utils.exceptions import ParseError
from xdsl.utils.lexer import Input
from xdsl.utils.mlir_lexer import MLIRLexer, MLIRToken
from xdsl.utils.mlir_lexer import MLIRTokenKind as Kind

from tilewright.frontends.mlir.syntax import (
    TYPE_NAMES,
    AffineMap,
    Literal,
    Type,
    bit_width,
    decode,
    placeholder,
)
from tilewright.ir.dtypes import BOOL, F64, FLOATS, I64, SIGNED, U64, Array, DType
from tilewright.ir.sizes import MAX_SIZE, Size, ceil_div
from tilewright.runtime.abi import MAX_RANK

T = TypeVar("T")

MAX_NESTING = 64
MAX_ELEMENTS = 2**40

OPENERS = {Kind.L_PAREN, Kind.L_SQUARE, Kind.L_BRACE}
CLOSERS = {Kind.R_PAREN, Kind.R_SQUARE, Kind.R_BRACE}

_DTYPES = {
    **{name: dtype for dtype, name in TYPE_NAMES.items()},
    **{"s" + TYPE_NAMES[dtype]: dtype for dtype in SIGNED},
    "index": I64,
}

_AFFINE: dict[affine.AffineBinaryOpKind, Callable[[Size, Size], Size]] = {
    affine.AffineBinaryOpKind.Add: operator.add,
    affine.AffineBinaryOpKind.Mul: operator.mul,
    affine.AffineBinaryOpKind.Mod: operator.mod,
    affine.AffineBinaryOpKind.FloorDiv: operator.floordiv,
    affine.AffineBinaryOpKind.CeilDiv: ceil_div,
}


class Lexer(MLIRLexer):
    """Also bounds the nesting, which recursive descent would pay for with the stack."""

    # Possessive, as xDSL's own pattern takes exponential time on a string that is never closed.
    _unescaped_characters_regex = re.compile(r'"(?:[^"\\\n]++|\\(?:["nt\\]|[0-9A-Fa-f]{2}))*+"')
    _depth = 0
    _furthest = -1

    def lex(self) -> MLIRToken:
        token = super().lex()
        if token.span.start > self._furthest:  # The parser may go back.
            self._furthest = token.span.start
            self._depth += (token.kind in OPENERS) - (token.kind in CLOSERS)
            if self._depth > MAX_NESTING:
                raise ParseError(token.span, f"brackets nest more than {MAX_NESTING} deep")
        return token


class AttributeReader(AttrParser):
    """Gives attributes as Python's strings, lists and dicts, and as the records of `syntax`."""

    def __init__(self, lexer: Lexer) -> None:
        super().__init__(ParserState(lexer), Context(allow_unregistered=True))
        self.aliases: dict[str, object] = {}

    @property
    def token(self) -> MLIRToken:
        return self._current_token

    def accept(self, text: str) -> bool:
        return self.parse_optional_characters(text) is not None

    def listed(self, brackets: str, item: Callable[[], T]) -> list[T]:
        """Items between commas, within `brackets` such as `()`, or at least one without any."""
        delimiter = self.Delimiter(tuple(brackets)) if brackets else self.Delimiter.NONE
        return self.parse_comma_separated_list(delimiter, item)

    def skip_group(self) -> None:
        """Passes one token, or everything up to the bracket that closes it."""
        depth = 0
        while True:
            if self.token.kind == Kind.EOF:
                self.raise_error("the file ends within brackets")
            kind = self._consume_token().kind
            depth += (kind in OPENERS) - (kind in CLOSERS)
            if depth <= 0:
                return

    def parse_optional_location(self) -> builtin.UnknownLoc | None:
        """Locations are dropped unread, as they may use aliases that come later."""
        if not self.accept("loc"):
            return None
        self.skip_group()
        return builtin.UnknownLoc()

    def type(self) -> Type:
        start = self.pos
        parsed = self.parse_type()
        if not isinstance(parsed, builtin.TensorType | builtin.UnrankedTensorType):
            return Type(str(parsed), _DTYPES.get(str(parsed)))
        dtype = _DTYPES.get(str(parsed.element_type))
        if isinstance(parsed, builtin.UnrankedTensorType):
            return Type(str(parsed), dtype, None, is_tensor=True)
        shape = tuple(size if size >= 0 else None for size in parsed.get_shape())
        known = [size for size in shape if size]
        if len(shape) > MAX_RANK:
            self.raise_error(f"a tensor has rank {len(shape)}, and the limit is {MAX_RANK}", start)
        if max(known, default=0) > MAX_SIZE or math.prod(known) > MAX_ELEMENTS:
            limits = f"{MAX_SIZE} along an axis and {MAX_ELEMENTS} elements"
            self.raise_error(f"{parsed} is too large: the limits are {limits}", start)
        return Type(str(parsed), dtype, shape, is_tensor=True)

    def result_types(self) -> list[Type]:
        return self.listed("()" if self.token.kind == Kind.L_PAREN else "", self.type)

    def function_type(self) -> tuple[list[Type], list[Type]]:
        inputs = self.listed("()", self.type)
        self.parse_punctuation("->")
        return inputs, self.result_types() if self.token.kind == Kind.L_PAREN else [self.type()]

    def dictionary(self) -> dict[str, object]:
        """Empty if there is none."""
        return dict(self.listed("{}", self._entry)) if self.token.kind == Kind.L_BRACE else {}

    def _entry(self) -> tuple[str, object]:
        return self.parse_identifier_or_str_literal(), self.attribute() if self.accept("=") else 1

    def attribute(self) -> object:
        match self.token.kind:
            case Kind.L_SQUARE:
                return self.listed("[]", self.attribute)
            case Kind.L_BRACE:
                return self.dictionary()
            case Kind.L_PAREN:
                return self.function_type()
            case Kind.HASH_IDENT if self.token.text in self.aliases:
                return self.aliases[self._consume_token().text]
            case Kind.INTEGER_LIT | Kind.FLOAT_LIT | Kind.MINUS:
                return self._scalar()
            case Kind.BARE_IDENT if self.token.text in ("true", "false"):
                return self._scalar()
        if self.accept("dense"):
            return self._dense()
        if self.accept("dense_resource"):
            with self.in_angle_brackets():
                key = self.parse_identifier_or_str_literal()
            return Literal(self._literal_type(), key)
        return _plain(self.parse_attribute())

    def blob(self) -> bytes:
        """The bytes of a string such as `"0x00FF"`."""
        span = self._parse_token(Kind.STRING_LIT, "expected a hex string").span
        content = self.lexer.input.content
        if not content.startswith('"0x', span.start):
            self.raise_error("a hex string starts with 0x", span.start)
        try:
            return bytes.fromhex(content[span.start + 3 : span.end - 1])
        except ValueError:
            self.raise_error("a string holds something other than pairs of hex digits", span.start)

    def _number(self) -> str:
        sign = "-" if self.accept("-") else ""
        is_number = self.token.kind in (Kind.INTEGER_LIT, Kind.FLOAT_LIT)
        if not is_number and (sign or self.token.text not in ("true", "false")):
            self.raise_error("expected a number")
        return sign + self._consume_token().text

    def _scalar(self) -> Literal:
        text = self._number()
        dtype = BOOL if text in ("true", "false") else F64 if "." in text else I64
        type = self.type() if self.accept(":") else Type(TYPE_NAMES[dtype], dtype)
        return Literal(type, _numbers(np.array(text), type.dtype))

    def _literal_type(self) -> Type:
        """Vectors count as tensors here, as strides and dilations are given as vectors."""
        self.parse_punctuation(":")
        if not self.accept("vector"):
            return self.type()
        with self.in_angle_brackets():
            shape, element = self.parse_ranked_shape()
        return Type("vector", _DTYPES.get(str(element)), tuple(shape))

    def _elements(self) -> Any:
        if self.token.kind == Kind.L_PAREN:  # A complex number, whose type is refused later.
            return self.listed("()", self._number)
        is_list = self.token.kind == Kind.L_SQUARE
        return self.listed("[]", self._elements) if is_list else self._number()

    def _dense(self) -> Literal:
        start = self.pos
        with self.in_angle_brackets():
            kind = self.token.kind
            reader = self.blob if kind == Kind.STRING_LIT else self._elements
            contents = [] if kind == Kind.GREATER else reader()
        type = self._literal_type()
        if type.dtype is None:
            return Literal(type, np.zeros(()))
        shape = tuple(size for size in type.shape or () if size is not None)
        if shape != type.shape:
            self.raise_error(f"a literal needs a static shape, and {type} has none", start)
        if isinstance(contents, bytes):
            return Literal(type, decode(contents, type.dtype, shape))
        texts = np.array(contents, object)
        if texts.size == 0 and 0 in shape:
            return Literal(type, np.zeros(shape, type.dtype))
        if texts.shape not in ((), shape):
            self.raise_error(f"a literal of shape {list(texts.shape)} is no {type}", start)
        return Literal(type, _numbers(texts, type.dtype))


def _numbers(texts: Array, dtype: DType | None) -> Array:
    if dtype is None:
        return np.zeros(())
    if dtype in FLOATS:
        with np.errstate(over="ignore"):
            values = np.array([_float(text, dtype) for text in texts.flat]).astype(dtype)
    else:
        values = np.array([_integer(text, dtype) for text in texts.flat], U64).astype(dtype)
    return values.reshape(texts.shape)


def _float(text: str, dtype: DType) -> float:
    if not text.startswith("0x"):
        return float(text)
    if int(text, 16) >> 8 * dtype.itemsize:
        raise ValueError(f"{text} has too many bits for {TYPE_NAMES[dtype]}")
    return float(np.array(int(text, 16), f"u{dtype.itemsize}").view(dtype))


def _integer(text: str, dtype: DType) -> int:
    """Signless integers may be written either signed or unsigned."""
    value = int({"true": "1", "false": "0"}.get(text, text), 16 if "x" in text else 10)
    limit: int = 2 ** bit_width(dtype)
    if not -limit // 2 <= value < limit:
        raise ValueError(f"{text} is out of range for {TYPE_NAMES[dtype]}")
    return value % limit


def _plain(attribute: Attribute) -> object:
    match attribute:
        case builtin.StringAttr():
            return attribute.data
        case builtin.BytesAttr():
            return attribute.data.decode(errors="replace")
        case builtin.SymbolRefAttr():
            return attribute.root_reference.data
        case builtin.DenseArrayBase():
            return list(attribute.get_values())
        case builtin.UnregisteredAttr():  # `#linalg.iterator_type<parallel>` gives "parallel".
            return attribute.value.data.strip()
        case builtin.AffineMapAttr(data=affine.AffineMap(dims, symbols, results)):
            return AffineMap(dims + symbols, tuple(_size(result, dims) for result in results))
    return attribute


def _size(expr: affine.AffineExpr, dims: int) -> Size:
    match expr:
        case affine.AffineDimExpr(position):
            return placeholder(position)
        case affine.AffineSymExpr(position):
            return placeholder(dims + position)
        case affine.AffineBinaryOpExpr(kind, left, right):
            divides = kind not in (affine.AffineBinaryOpKind.Add, affine.AffineBinaryOpKind.Mul)
            if divides and isinstance(right, affine.AffineConstantExpr) and right.value <= 0:
                raise ValueError(f"an affine map divides by {right.value}")
            return _AFFINE[kind](_size(left, dims), _size(right, dims))
        case affine.AffineConstantExpr(value) if abs(value) <= MAX_ELEMENTS:
            return value
    raise ValueError(f"{expr} is too large for an affine map")


class Places:
    """Turns offsets in a text into `file:line:column`."""

    def __init__(self, source: Input[str]) -> None:
        self.name = source.name
        self.starts = [0, *(match.end() for match in re.finditer("\n", source.content))]

    def __getitem__(self, offset: int) -> str:
        line = bisect_right(self.starts, offset)
        return f"{self.name}:{line}:{offset - self.starts[line - 1] + 1}"
