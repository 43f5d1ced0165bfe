"""Joins ELF object files into one, as `ld -r` does, so that no linker for the target is needed.

Sections of one name are laid end to end. Relocations are only renumbered, and never applied, so
this serves every architecture.
"""

import struct
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

_HEADER = struct.Struct("<40sQ12sHH")
"""Among others: where the sections' headers are, how many, and which section has their names."""
_SECTION = struct.Struct("<IIQQQQIIQQ")
_SYMBOL = struct.Struct("<IBBHQQ")
_RELOCATION = struct.Struct("<QIIq")

_PROGBITS, _SYMTAB, _STRTAB, _RELA, _NOBITS = 1, 2, 3, 4, 8
_ALLOCATED, _MERGEABLE = 0x2, 0x30
_SECTION_SYMBOL = 3
_PLAIN_STACK = b".note.GNU-stack"
"""Without this empty section, a linker makes the program's stack executable."""


class _Header(NamedTuple):
    name: int
    type: int
    flags: int = 0
    address: int = 0
    offset: int = 0
    size: int = 0
    link: int = 0
    info: int = 0
    alignment: int = 8
    entry_size: int = 0


@dataclass(eq=False)
class _Symbol:
    name: bytes
    binding: int = 0
    """0 for a local one."""
    type: int = 0
    visibility: int = 0
    section: int = 0
    """0 for one that another file defines."""
    value: int = 0
    size: int = 0


@dataclass
class _Section:
    number: int
    type: int = _PROGBITS
    flags: int = 0
    alignment: int = 1
    data: bytearray = field(default_factory=bytearray)
    relocations: list[tuple[int, int, _Symbol, int]] = field(default_factory=list)


def join_objects(
    public: bytes, groups: Sequence[tuple[Sequence[bytes], Mapping[str, str]]]
) -> bytes:
    """Only what `public` defines is visible from outside.

    The objects of a group see one another. Its mapping gives the names by which `public` imports
    some of their symbols.
    """
    joined = _Joined()
    imports = joined.add([public], hidden=False)
    for objects, aliases in groups:
        defined = joined.add(objects, hidden=True)
        for alias, name in aliases.items():
            vars(imports[alias.encode()]).update(vars(defined[name.encode()]))
    return joined.write(public)


class _Joined:
    def __init__(self) -> None:
        self._sections = {_PLAIN_STACK: _Section(1)}
        self._symbols: list[_Symbol] = []

    def add(self, objects: Sequence[bytes], hidden: bool) -> dict[bytes, _Symbol]:
        """Gives the symbols that they share or import."""
        shared: dict[bytes, _Symbol] = {}
        for code in objects:
            self._add_object(code, shared)
        for symbol in shared.values():
            if hidden and symbol.section:
                symbol.binding = 0
        return shared

    def _add_object(self, code: bytes, shared: dict[bytes, _Symbol]) -> None:
        _, table, _, count, names = _HEADER.unpack_from(code)
        headers = [
            _Header(*_SECTION.unpack_from(code, table + i * _SECTION.size)) for i in range(count)
        ]

        def text(strings: int, at: int) -> bytes:
            start = headers[strings].offset + at
            return code[start : code.index(0, start)]

        def contents(x: _Header) -> bytes:
            return bytes(x.size) if x.type == _NOBITS else code[x.offset : x.offset + x.size]

        places = {
            number: self._append(text(names, x.name), x, contents(x))
            for number, x in enumerate(headers)
            if x.flags & _ALLOCATED
        }
        (listing,), symbols = (x for x in headers if x.type == _SYMTAB), []
        for at, info, visibility, home, value, size in _SYMBOL.iter_unpack(contents(listing)):
            name, (binding, type) = text(listing.link, at), divmod(info, 16)
            symbol = _Symbol(name, binding, 0 if type == _SECTION_SYMBOL else type, visibility)
            if home in places:
                section, start = places[home]
                symbol.section, symbol.value, symbol.size = section.number, start + value, size
            if binding and shared.setdefault(name, symbol) is not symbol:
                if symbol.section:
                    vars(shared[name]).update(vars(symbol))
            elif binding or symbol.section:
                self._symbols.append(symbol)
            symbols.append(shared[name] if binding else symbol)
        for x in headers:
            if x.type == _RELA and x.info in places:
                section, start = places[x.info]
                for offset, kind, number, addend in _RELOCATION.iter_unpack(contents(x)):
                    section.relocations.append((start + offset, kind, symbols[number], addend))

    def _append(self, name: bytes, header: _Header, data: bytes) -> tuple[_Section, int]:
        fresh = _Section(len(self._sections) + 1, header.type, header.flags & ~_MERGEABLE)
        section, alignment = self._sections.setdefault(name, fresh), max(header.alignment, 1)
        section.alignment = max(section.alignment, alignment)
        section.data += bytes(-len(section.data) % alignment) + data
        return section, len(section.data) - len(data)

    def write(self, like: bytes) -> bytes:
        """`like` is an object file for the same machine."""
        file, headers = bytearray(_HEADER.size), []
        for header, data in self._tables():
            file += bytes(-len(file) % max(header.alignment, 1))
            headers.append(header._replace(offset=len(file), size=len(data)))
            file += b"" if header.type == _NOBITS else data
        file += bytes(-len(file) % 8)
        start, _, middle, *_ = _HEADER.unpack_from(like)
        _HEADER.pack_into(file, 0, start, len(file), middle, len(headers) + 1, len(headers))
        return b"".join([file, bytes(_SECTION.size), *(_SECTION.pack(*x) for x in headers)])

    def _tables(self) -> Iterator[tuple[_Header, bytes | bytearray]]:
        """Each section of the result. The last two hold the symbols and all names."""
        strings = bytearray(1)

        def named(name: bytes) -> int:
            strings.extend(name + b"\0")
            return len(strings) - len(name) - 1

        symbols = sorted([_Symbol(b""), *self._symbols], key=lambda x: x.binding != 0)
        numbers = {symbol: number for number, symbol in enumerate(symbols)}
        relocated = {name: x for name, x in self._sections.items() if x.relocations}
        listing = len(self._sections) + len(relocated) + 1
        for name, x in self._sections.items():
            yield _Header(named(name), x.type, x.flags, alignment=x.alignment), x.data
        for name, x in relocated.items():
            header = _Header(named(b".rela" + name), _RELA, link=listing, info=x.number)
            rows = (_RELOCATION.pack(at, kind, numbers[to], n) for at, kind, to, n in x.relocations)
            yield header._replace(entry_size=_RELOCATION.size), b"".join(rows)
        rows = (
            _SYMBOL.pack(
                named(x.name) if x.name else 0,
                16 * x.binding + x.type,
                x.visibility,
                x.section,
                x.value,
                x.size,
            )
            for x in symbols
        )
        header = _Header(named(b".symtab"), _SYMTAB, link=listing + 1, entry_size=_SYMBOL.size)
        yield header._replace(info=sum(not x.binding for x in symbols)), b"".join(rows)
        yield _Header(named(b".strtab"), _STRTAB, alignment=1), strings
