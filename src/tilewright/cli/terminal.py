"""Output. Names come from models, so they are never read as markup or as control codes."""

import re
import shutil
import sys
from collections.abc import Iterable, Sequence

PIPE_WIDTH = 160
SHOWN_SOURCES = 3


def printable(text: str) -> str:
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)


def say(text: str) -> None:
    print(printable(text))


def say_wrapped(text: str, indent: int) -> None:
    """Lines break only at a space or after a `*`, so never within a name or a number."""
    width, line = _width(), " " * indent
    for piece in re.findall(r"[^ *]+[ *]*|[ *]+", printable(text)):
        if line.strip() and len(line + piece.rstrip()) > width:
            print(line.rstrip())
            line = " " * (indent + 2)
        line += piece
    print(line.rstrip())


def name_some(sources: Sequence[str]) -> str:
    from tilewright.ir.origins import labels_of

    labels = labels_of(sources)
    more = len(labels) - SHOWN_SOURCES
    return ", ".join(labels[:SHOWN_SOURCES]) + (f" and {more} more" if more > 0 else "")


def show_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """A heading that starts with a space is that of a column of numbers.

    No cell is cut. While the table is too wide, its widest column moves to a line below each row.
    """
    titles = [heading.strip() for heading in headings]
    cells = [[printable(str(cell)) for cell in row] for row in rows]
    widths = {i: max(map(len, column)) for i, column in enumerate(zip(titles, *cells, strict=True))}
    while len(widths) > 1 and sum(widths.values()) + 2 * (len(widths) - 1) > _width():
        del widths[max(list(widths)[1:], key=widths.__getitem__)]

    def aligned(row: Sequence[str]) -> str:
        return "  ".join(
            row[i].rjust(width) if headings[i].startswith(" ") else row[i].ljust(width)
            for i, width in widths.items()
        )

    print(aligned(titles).rstrip(), "-" * len(aligned(titles)), sep="\n")
    for row in cells:
        print(aligned(row).rstrip())
        for i, cell in enumerate(row):
            if cell and i not in widths:
                say_wrapped(f"{titles[i]}: {cell}", indent=4)


def _width() -> int:
    return shutil.get_terminal_size().columns if sys.stdout.isatty() else PIPE_WIDTH
