"""What the Python side asks of Windows, where `os` has no answer."""

import ctypes
import weakref
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from tilewright.runtime.coff import Image

_RESERVE_AND_COMMIT, _RELEASE = 0x3000, 0x8000
_READ_AND_WRITE, _EXECUTE_AND_READ = 0x04, 0x20
_FILE_OBJECT, _OWNER_INFORMATION = 1, 1
_CURRENT_PROCESS_TOKEN, _TOKEN_USER, _TOKEN_OWNER = -4, 1, 4


@cache
def _library(name: str) -> Any:
    return vars(ctypes)["WinDLL"](name)


class _Pages:
    """Dropping it frees them."""


def link(objects: Sequence[bytes], symbol: str, imports: Mapping[str, int]) -> tuple[object, int]:
    """What keeps the code in memory, and the address of `symbol` in it."""
    image = Image(objects)
    if symbol not in image.offsets:
        raise RuntimeError(f"it does not define {symbol}")
    size = ctypes.c_size_t(image.size)
    allocate, free = _library("kernel32").VirtualAlloc, _library("kernel32").VirtualFree
    allocate.restype = ctypes.c_void_p
    base = allocate(None, size, _RESERVE_AND_COMMIT, _READ_AND_WRITE)
    if not base:
        raise RuntimeError("there is not enough memory")
    owner = _Pages()
    weakref.finalize(owner, free, ctypes.c_void_p(base), None, _RELEASE).atexit = False
    linked = image.linked(base, lambda name: imports.get(name) or _address_of(name))
    ctypes.memmove(base, bytes(linked), image.size)
    span, old = (ctypes.c_void_p(base), ctypes.c_size_t(image.writable)), ctypes.c_ulong()
    if not _library("kernel32").VirtualProtect(*span, _EXECUTE_AND_READ, ctypes.byref(old)):
        raise RuntimeError("this process may not make memory executable")
    return owner, base + image.offsets[symbol]


@cache
def _address_of(name: str) -> int:
    """A process holds several C libraries, and only the universal one has every function."""
    known_as = "__chkstk" if name == "___chkstk_ms" else name  # MinGW's name for the stack probe.
    for library in (*map(_library, ("ucrtbase", "kernel32", "ntdll")), ctypes.pythonapi):
        with suppress(AttributeError):
            return ctypes.cast(library[known_as], ctypes.c_void_p).value or 0
    raise RuntimeError(f"the symbol {name} is not found")


def is_own(folder: Path) -> bool:
    """Whether it belongs to this user, or to the group that owns what this process makes."""
    security, owner, descriptor = _library("advapi32"), ctypes.c_void_p(), ctypes.c_void_p()
    wanted = ctypes.byref(owner), None, None, None, ctypes.byref(descriptor)
    if security.GetNamedSecurityInfoW(str(folder), _FILE_OBJECT, _OWNER_INFORMATION, *wanted):
        return False

    def owner_is(kind: int) -> bool:
        record, size = (ctypes.c_void_p * 32)(), ctypes.c_ulong()
        token = ctypes.c_void_p(_CURRENT_PROCESS_TOKEN)
        found = security.GetTokenInformation(
            token, kind, record, ctypes.sizeof(record), ctypes.byref(size)
        )
        return bool(found and security.EqualSid(owner, ctypes.c_void_p(record[0])))

    is_ours = owner_is(_TOKEN_USER) or owner_is(_TOKEN_OWNER)
    _library("kernel32").LocalFree(descriptor)
    return is_ours
