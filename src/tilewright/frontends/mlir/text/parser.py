"""Operations, in generic syntax and in the custom syntaxes of 2023 to MLIR 22.

xDSL's own dialects lack many of these syntaxes and know only one release of the others, so they
are given here as formats. An unknown op is skipped and kept by name: all of them can then be
listed at once, and one in a function that nobody calls does no harm.
"""

import re
from collections.abc import Callable, Container

from xdsl.utils.exceptions import ParseError
from xdsl.utils.lexer import Input
from xdsl.utils.mlir_lexer import MLIRTokenKind as Kind

from tilewright.errors import Error
from tilewright.frontends.mlir.syntax import DYNAMIC, Block, Module, Operation, Type
from tilewright.frontends.mlir.text.attributes import CLOSERS, AttributeReader, Lexer, Places

MAX_RESULTS = 1 << 12

_SLICE = "[static_offsets] [static_sizes] [static_strides] {}"
_AFFINE = "=map (%) [%] {}"
_FORMATS = {
    "affine.apply": _AFFINE,
    "affine.max": _AFFINE,
    "affine.min": _AFFINE,
    "arith.constant": "{} =value",
    "builtin.unrealized_conversion_cast": "% : T to R {}",
    "cf.assert": "% , =msg {}",
    "func.call": "=callee (%) {} : F",
    "linalg.index": "#dim {} : R",
    "tensor.bitcast": "% {} : T to R",
    "tensor.cast": "% {} : T to R",
    "tensor.collapse_shape": "% =reassociation {} : T into R",
    "tensor.concat": "dim ( #dim ) %* {} : F",
    "tensor.dim": "{} % , % {} : T",
    "tensor.empty": "(%) {} : R",
    "tensor.expand_shape": "% =reassociation output_shape? [static_output_shape]? {} : T into R",
    "tensor.extract": "% [%] {} : T",
    "tensor.extract_slice": f"% {_SLICE} : T to R",
    "tensor.from_elements": "%* {} : R",
    "tensor.generate": "%* region {} : R",
    "tensor.insert": "% into % [%] {} : R",
    "tensor.insert_slice": f"% into % {_SLICE} : T into R",
    "tensor.pad": "% nofold? low [static_low] high [static_high] region {} : T to R",
    "tensor.rank": "% {} : T",
    "tensor.reshape": "% (%) {} : F",
    "tensor.splat": "% [%] {} : R",
}
"""The custom syntax of ops that follow no family. A word stands for itself, except for these:

`%`, `%*`, `(%)`, `[%]`   an operand; any number; an optional list in brackets
`=name`, `#name`, `{}`    an attribute; an integer attribute; an optional dictionary
`[name]`                  a list that mixes integers and operands
`T`, `R`, `F`             the first operand's type; the result's; a function type for all
`word?`                   what may be left out
"""

_SHORT_NAMES = {
    "module": "builtin.module",
    "unrealized_conversion_cast": "builtin.unrealized_conversion_cast",
    "return": "func.return",
    "call": "func.call",
    "util.func": "func.func",
    "util.return": "func.return",
    "util.call": "func.call",
}
_ROUNDINGS = ("to_nearest_even", "downward", "upward", "toward_zero", "to_nearest_away")
_CLAUSES = ("dimension", "dimensions", "inclusive", "indexing_maps", "kind", "permutation")
_STATEMENT = re.compile(r'%[\w$.:,% -]+=|[#!][\w.]+\s*=|\w+\.\w|"[\w.]+"\(|(module|call)\b|\{-#')


def parse_module(text: str, path: str, known: Container[str]) -> Module:
    """`known` names the ops whose custom syntax is worth reading."""
    source = Input(text, path)
    lexer, places = Lexer(source), Places(source)
    try:
        return Parser(lexer, places, known).module()
    except ParseError as error:
        raise Error(f"{places[error.span.start]}: {error.msg}") from None
    except RecursionError:
        raise Error(f"{places[lexer.pos]}: an expression nests too deeply") from None
    except Exception as error:  # Bad types, maps and numbers come from xDSL and NumPy as anything.
        raise Error(f"{places[lexer.pos]}: {error or 'malformed text'}") from error


class Parser(AttributeReader):
    def __init__(self, lexer: Lexer, places: Places, known: Container[str]) -> None:
        super().__init__(lexer)
        self.places, self.known = places, known

    def module(self) -> Module:
        module = Module(self.places.name, [], {})
        while self.token.kind != Kind.EOF:
            if self.token.kind in (Kind.HASH_IDENT, Kind.EXCLAMATION_IDENT):
                self._alias()
            elif self.accept("{-#"):
                if self.token.kind != Kind.FILE_METADATA_END:
                    self.listed("", lambda: self._resource(module.resources, ()))
                self.parse_characters("#-}")
            else:
                module.operations.append(self._operation())
        return module

    def _alias(self) -> None:
        name = self._consume_token().text
        self.parse_punctuation("=")
        if name.startswith("!"):
            self.attribute_aliases[name] = self.parse_type()
        else:
            self.aliases[name] = self.attribute()

    def _resource(self, resources: dict[str, bytes], within: tuple[str, ...]) -> None:
        key = self.parse_identifier_or_str_literal()
        self.parse_punctuation(":")
        if within == ("dialect_resources", "builtin"):
            resources[key] = self.blob()
        elif self.token.kind == Kind.L_BRACE:
            self.listed("{}", lambda: self._resource(resources, (*within, key)))
        else:
            self.skip_group()

    # What all ops share

    def _operation(self) -> Operation:
        place = self.places[self.pos]
        results: list[str] = []
        if self.token.kind == Kind.PERCENT_IDENT:
            results = [name for group in self.listed("", self._result_names) for name in group]
            self.parse_punctuation("=")
        first = self.token
        name = self.parse_optional_identifier_or_str_literal() or ""
        op = Operation(_SHORT_NAMES.get(name, name), place, results)
        if "." not in op.name:
            raise ParseError(first.span, f"expected an operation, not '{first.text[:40]}'")
        (self._generic if first.kind == Kind.STRING_LIT else self._syntax_of(op.name))(op)
        self.parse_optional_location()
        return op

    def _syntax_of(self, name: str) -> Callable[[Operation], None]:
        if name == "builtin.module":
            return self._nested_module
        if name == "func.func":
            return self._function
        if name not in self.known:
            return self._skip
        if name in _FORMATS:
            return self._formatted
        if name.endswith((".return", ".yield")):
            return self._terminator
        is_plain = name.startswith(("arith.", "math.", "onednn_graph."))
        return self._plain if is_plain else self._structured

    def _value_name(self) -> str:
        return self._parse_token(Kind.PERCENT_IDENT, "expected a value such as %0").text

    def _result_names(self) -> list[str]:
        name = self._value_name()
        count = self.parse_integer(False, False) if self.accept(":") else 1
        if not 0 < count <= MAX_RESULTS:
            self.raise_error(f"an op has {count} results, and the limit is {MAX_RESULTS}")
        return [name, *(f"{name}#{position}" for position in range(1, count))]

    def _operand(self) -> str:
        name = self._value_name()
        suffix = self._parse_optional_token(Kind.HASH_IDENT)
        return name + suffix.text if suffix and suffix.text != "#0" else name

    def _operands(self) -> list[str]:
        return self.listed("", self._operand) if self.token.kind == Kind.PERCENT_IDENT else []

    def _declare(self, op: Operation, operands: list[str], types: list[Type]) -> None:
        if len(operands) != len(types):
            self.raise_error(f"{op.name} has {len(operands)} operands but {len(types)} types")
        for operand, type in zip(operands, types, strict=True):
            if op.operand_types.setdefault(operand, type) != type:
                self.raise_error(f"{op.name} gives {operand} two types")

    def _typed_operands(self, op: Operation) -> list[Type]:
        """`%a, %b : f32, f32`, or nothing."""
        operands, types = self._operands(), []
        if operands:
            self.parse_punctuation(":")
            types = self.listed("", self.type)
        self._declare(op, operands, types)
        op.operands += operands
        return types

    def _signature(self, op: Operation) -> None:
        inputs, op.result_types = self.function_type()
        self._declare(op, op.operands, inputs)

    def _annotated_type(self) -> Type:
        type = self.type()
        self.dictionary()
        self.parse_optional_location()
        return type

    def _argument(self) -> tuple[str, Type]:
        """The name is empty in a declaration that has no body."""
        name = ""
        if self.token.kind == Kind.PERCENT_IDENT:
            name = self._value_name()
            self.parse_punctuation(":")
        return name, self._annotated_type()

    def _region(self, op: Operation, arguments: list[tuple[str, Type]] | None = None) -> None:
        self.parse_punctuation("{")
        if self.token.kind != Kind.CARET_IDENT:
            op.blocks.append(Block(arguments or [], []))
        while not self.accept("}"):
            if self._parse_optional_token(Kind.CARET_IDENT):
                has_arguments = self.token.kind == Kind.L_PAREN
                arguments = self.listed("()", self._argument) if has_arguments else []
                op.blocks.append(Block(arguments, []))
                self.parse_punctuation(":")
            else:
                op.blocks[-1].operations.append(self._operation())

    # The syntaxes

    def _generic(self, op: Operation) -> None:
        """`"name"(%a) <{properties}> ({region}) {attributes} : (f32) -> f32`"""
        op.operands = self.listed("()", self._operand)
        if self.token.kind == Kind.L_SQUARE:  # The successors of a branch.
            self.skip_group()
        if self.accept("<"):
            op.attributes |= self.dictionary()
            self.parse_punctuation(">")
        if self.token.kind == Kind.L_PAREN:
            self.listed("()", lambda: self._region(op))
        op.attributes |= self.dictionary()
        self.parse_punctuation(":")
        self._signature(op)

    def _skip(self, op: Operation) -> None:
        """Passes everything up to the next line that looks like a statement."""
        text, line = self.lexer.input.content, op.place.rpartition(":")[0]
        while self.token.kind not in (*CLOSERS, Kind.EOF, Kind.CARET_IDENT):
            starts_line = self.places[self.pos].rpartition(":")[0] != line
            if starts_line and _STATEMENT.match(text, self.pos):
                return
            if self.token.text in ("return", "func.return"):
                return
            line = self.places[self.pos].rpartition(":")[0]
            self.skip_group()

    def _nested_module(self, op: Operation) -> None:
        self.parse_optional_symbol_name()
        if self.accept("attributes"):
            self.dictionary()
        self._region(op)

    def _function(self, op: Operation) -> None:
        if visibility := self.parse_optional_visibility_keyword():
            op.attributes["sym_visibility"] = visibility.data
        op.attributes["sym_name"] = self.parse_symbol_name().data
        arguments, results = self.listed("()", self._argument), []
        if self.accept("->"):
            several = self.token.kind == Kind.L_PAREN
            results = self.listed("()", self._annotated_type) if several else [self.type()]
        op.attributes["function_type"] = ([type for _, type in arguments], results)
        if self.accept("attributes"):
            self.dictionary()
        if self.token.kind == Kind.L_BRACE:
            self._region(op, arguments)

    def _terminator(self, op: Operation) -> None:
        self.dictionary()
        self._typed_operands(op)

    def _plain(self, op: Operation) -> None:
        """`arith.cmpf olt, %a, %b fastmath<fast> : f32`, and the rest of its family."""
        if op.name in ("arith.cmpf", "arith.cmpi"):
            op.attributes["predicate"] = self.parse_identifier_or_str_literal()
            self.parse_punctuation(",")
        op.operands = self.listed("", self._operand)
        if self.accept("to"):
            op.operands += self.listed("[]", self._operand)
        while self.token.kind == Kind.BARE_IDENT:  # Flags only permit what is never needed.
            flag = self.parse_identifier()
            if flag in _ROUNDINGS:
                op.attributes["roundingmode"] = _ROUNDINGS.index(flag)
            elif self.token.text == "<":
                self.listed("<>", self.parse_identifier)
        op.attributes |= self.dictionary()
        self.parse_punctuation(":")
        if self.token.kind == Kind.L_PAREN:
            return self._signature(op)
        types = self.listed("", self.type)
        self._declare(op, op.operands[-len(types) :] if len(types) == 1 else op.operands[:2], types)
        if self.accept("to"):
            op.result_types = [self.type()]

    def _structured(self, op: Operation) -> None:
        """`linalg.matmul ins(…) outs(…) -> tensor<…>`, with clauses and a body on either side."""
        if op.name in ("linalg.map", "linalg.reduce") and self.accept("{"):
            op.attributes["payload"] = Operation(self.parse_identifier(), op.place)
            op.attribute("payload", Operation).attributes = self.dictionary()
            self.parse_punctuation("}")
        self._clauses(op)
        if self.accept("ins"):
            with self.in_parens():
                self._typed_operands(op)
        self.parse_keyword("outs")
        with self.in_parens():
            op.result_types = [type for type in self._typed_operands(op) if type.is_tensor]
        if op.name in ("linalg.generic", "tm_tensor.scan"):
            if self.accept("attrs"):
                self.parse_punctuation("=")
                self.dictionary()
            self._region(op)
        else:
            self._clauses(op)
            if self.token.kind == Kind.L_PAREN:
                self._region(op, self.listed("()", self._argument))
        if self.accept("->"):
            op.result_types = self.result_types()

    def _clauses(self, op: Operation) -> None:
        while self.token.kind in (Kind.L_BRACE, Kind.HASH_IDENT) or self.token.text in _CLAUSES:
            if name := self.parse_optional_identifier():
                bracketed = not self.accept("=")
                values = self.listed("()", self.attribute) if bracketed else [self.attribute()]
                op.attributes[name] = values[0] if values else None
            elif isinstance(entries := self.attribute(), dict):
                op.attributes |= entries
            else:
                self.raise_error("expected a dictionary of attributes")

    def _formatted(self, op: Operation) -> None:
        for word in _FORMATS[op.name].split():
            match word:
                case "%":
                    op.operands.append(self._operand())
                case "%*":
                    op.operands += self._operands()
                case "(%)" | "[%]":
                    if self.token.text == word[0]:
                        op.operands += self.listed(word[::2], self._operand)
                case "{}":
                    op.attributes |= self.dictionary()
                case "T":
                    self._declare(op, op.operands[:1], [self.type()])
                case "R":
                    op.result_types = [self.type()]
                case "F":
                    self._signature(op)
                case "region":
                    self._region(op)
                case _ if word[0] == "=":
                    op.attributes[word[1:]] = self.attribute()
                case _ if word[0] == "#":
                    op.attributes[word[1:]] = self.parse_integer(allow_boolean=False)
                case _ if word[0] == "[":
                    if self.token.text == "[" or word[-1] != "?":
                        op.attributes[word.strip("[]?")] = self._mixed(op)
                case _ if word[-1] == "?":
                    self.accept(word[:-1])
                case _:
                    self.parse_characters(word)

    def _mixed(self, op: Operation) -> list[int]:
        def item() -> int:
            if self.token.kind != Kind.PERCENT_IDENT:
                return self.parse_integer(allow_boolean=False)
            op.operands.append(self._operand())
            return DYNAMIC

        return self.listed("[]", item)
