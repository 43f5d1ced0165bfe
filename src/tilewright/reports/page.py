"""A report as one HTML page, which runs no script and fetches nothing.

Names come from models. `_tag` escapes every child and attribute that is not already `_Markup`.
"""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from html import escape
from importlib.resources import files
from pathlib import PurePath

from tilewright.ir.origins import labels_of, module_of
from tilewright.passes.context import Remark
from tilewright.records import record
from tilewright.reports.explain import KernelReport, Report

LONGEST_LAYER = 256
"""The most launches that fold into one repeated layer."""

SHOWN_KERNELS = 10

# The graph's measures, in pixels. page.css has the same height for a row.
ROW, LANE, WIDEST_GUTTER = 40, 14, 140


@record
class Timing:
    conditions: str
    """The inputs' shapes and the thread count."""
    seconds: Sequence[float]
    """For each of the report's launches."""


@record
class Fold:
    """`period` launches from `start` on, which run `repeats` times in a row."""

    start: int
    period: int
    repeats: int

    def rows(self) -> list[range]:
        """For each launch of the layer, its position in every repeat."""
        end = self.start + self.period * self.repeats
        return [range(self.start + i, end, self.period) for i in range(self.period)]


def folds(kernels: Sequence[KernelReport]) -> list[Fold]:
    """Covers the launches in order. A layer's first repeat is often special, so it works back."""

    def repeats_earlier(place: int, period: int) -> bool:
        late, early = kernels[place], kernels[place - period]
        if late.name != early.name or len(late.reads) != len(early.reads):
            return False
        return all(x in early.reads or x - period in early.reads for x in late.reads)

    def ending_at(end: int, period: int) -> Fold:
        first = end
        while first > period and repeats_earlier(first - 1, period):
            first -= 1
        repeats = 1 + (end - first) // period
        return Fold(end - period * repeats, period, repeats)

    found, end = [], len(kernels)
    while end:
        choices = (ending_at(end, period) for period in range(1, min(end, LONGEST_LAYER) + 1))
        found.append(max(choices, key=lambda fold: fold.period * (fold.repeats - 1)))
        end = found[-1].start
    return found[::-1]


class _Markup(str):
    __slots__ = ()


def _tag(name: str, *children: object, **attributes: object) -> _Markup:
    """`name` may end in classes, as in `div.row.open`."""
    name, *classes = name.split(".")
    attributes |= {"class": " ".join(classes)} if classes else {}
    listed = "".join(f' {key}="{escape(str(value))}"' for key, value in attributes.items())
    inner = "".join(x if isinstance(x, _Markup) else escape(str(x)) for x in children)
    return _Markup(f"<{name}{listed}>{inner}</{name}>")


class _Wiring:
    """The edges between rows. One that passes over a row runs down a lane of its own."""

    def __init__(self, reads: Sequence[set[int]]) -> None:
        self.reads = reads
        far = ((x, row) for row, sources in enumerate(reads) for x in sources if x != row - 1)
        self.last_reader = dict(sorted(far))
        self.lane: dict[int, int] = {}
        busy_until: list[int] = []
        for source, last in self.last_reader.items():
            lane = next((i for i, end in enumerate(busy_until) if end <= source), len(busy_until))
            busy_until[lane : lane + 1] = [last]
            self.lane[source] = lane + 1
        self.step = min(LANE, WIDEST_GUTTER / (len(busy_until) + 1))
        self.width = round(self.step * len(busy_until)) + 2 * LANE

    def _x(self, lane: int) -> float:
        return round(self.width - LANE - self.step * lane, 1)

    def picture(self, row: int) -> _Markup:
        """A row's slice of the graph. Its lines stretch when the row is opened."""
        dot, middle = self._x(0), ROW // 2

        def line(x: float, top: object, bottom: object) -> _Markup:
            return _tag("line", x1=x, x2=x, y1=top, y2=bottom)

        def bend(x: float, y: int) -> _Markup:
            return _tag("path", d=f"M{x} {y}Q{x} {middle} {dot} {middle}")

        parts = [line(dot, 0, middle)] if row - 1 in self.reads[row] else []
        if row + 1 < len(self.reads) and row in self.reads[row + 1]:
            parts.append(line(dot, middle, "100%"))
        for source, lane in self.lane.items():
            x = self._x(lane)
            if source == row:
                parts += [bend(x, ROW), line(x, ROW, "100%")]
            elif source < row < self.last_reader[source]:
                parts.append(line(x, 0, "100%"))
            if source in self.reads[row] and source != row - 1:
                parts.append(bend(x, 0))
        return _tag("svg", *parts, _tag("circle", cx=dot, cy=middle, r=6), width=self.width)


def _counted(count: int, one: str, many: str = "") -> str:
    return f"{count} {one if count == 1 else many or one + 's'}"


def _milliseconds(seconds: float) -> str:
    return f"{seconds * 1e3:.3f} ms"


def _amount(size: int | str, unit: str) -> str:
    if isinstance(size, str):
        return f"{size} {unit}"
    power = min((len(str(size)) - 1) // 3, 4)
    return f"{size / 1000**power:.4g} {['', 'k', 'M', 'G', 'T'][power]}{unit}"


def _names(sources: Iterable[str]) -> _Markup:
    texts = (f"{module_of(x)}: {x}" if module_of(x) else x for x in sources)
    return _tag("span.names", *(_tag("code", text) for text in texts))


def _gist(sources: Sequence[str]) -> list[_Markup]:
    """The names, led by the deepest scope that most of them share, which is said once."""
    separator = r"\." if any(map(module_of, sources)) else "/"
    sources = labels_of(sources)
    scopes = Counter(name[: x.end()] for name in sources for x in re.finditer(separator, name))
    scope = max((x for x, n in scopes.items() if 2 * n > len(sources)), key=len, default="")
    ordered = sorted(sources, key=lambda name: not name.startswith(scope))
    names = ", ".join(name.removeprefix(scope) for name in ordered)
    return [_tag("span.scope", scope), _tag("span", names)]


class _Page:
    def __init__(self, report: Report, timing: Timing | None) -> None:
        self.report, self.kernels, self.timing = report, report.kernels, timing
        self.seconds = timing.seconds if timing else [0.0] * len(self.kernels)
        self.total = sum(self.seconds)
        self.missed = [remark for remark in report.remarks if remark.status == "missed"]
        self.folds = folds(self.kernels)
        self.rows = [launches for fold in self.folds for launches in fold.rows()]
        self.row_of = {place: row for row, launches in enumerate(self.rows) for place in launches}
        self.rows_by_source: dict[str, int] = {}
        for place, kernel in enumerate(self.kernels):
            for name in kernel.sources:
                self.rows_by_source.setdefault(name, self.row_of[place])
        self.flagged = {row for remark in self.missed for row in self.rows_of(remark)}
        self.slowest = max(map(self.time_of, self.rows), default=0)

    def time_of(self, launches: Iterable[int]) -> float:
        return sum(self.seconds[place] for place in launches)

    def rows_of(self, remark: Remark) -> list[int]:
        return sorted({self.rows_by_source[x] for x in remark.sources if x in self.rows_by_source})

    def link(self, row: int) -> _Markup:
        return _tag("a", self.kernels[self.rows[row][0]].name, href=f"#row{row}")

    def share(self, seconds: float) -> str:
        return f"{seconds / (self.total or 1):.1%}"

    def measure(self, seconds: float, longest: float) -> list[_Markup]:
        bar = _tag("i", style=f"width:{seconds / (longest or 1):.1%}")
        numbers = (_tag("span.number", x) for x in (_milliseconds(seconds), self.share(seconds)))
        return [_tag("span.bar", bar), *numbers]

    def summary(self) -> _Markup:
        figures: list[tuple[object, str]] = [
            (len(self.kernels), "launches"),
            (len({kernel.name for kernel in self.kernels}), "distinct kernels"),
            *((count, f"{name} raised") for name, count in self.report.raised.items()),
            (len(self.missed), "near miss" if len(self.missed) == 1 else "near misses"),
        ]
        figures += [(_milliseconds(self.total), "in kernels")] if self.timing else []
        return _tag("div.figures", *(_tag("div", _tag("b", n), label) for n, label in figures))

    def profile(self) -> Iterator[_Markup]:
        if not self.timing:
            return
        by_kind: dict[str, list[int]] = {}
        by_name: dict[str, list[int]] = {}
        for place, kernel in enumerate(self.kernels):
            by_kind.setdefault(kernel.kind, []).append(place)
            by_name.setdefault(kernel.name, []).append(place)
        kinds = sorted(((self.time_of(x), kind) for kind, x in by_kind.items()), reverse=True)
        ranked = sorted(by_name.values(), key=self.time_of, reverse=True)
        yield _tag("h2", "Where the time goes")
        yield _tag("p", f"The median of several runs, with {self.timing.conditions}.")
        yield _tag(
            "div.card.profile",
            _tag("div.stack", *(_tag(f"i.{x}", style=f"width:{self.share(t)}") for t, x in kinds)),
            _tag("div.legend", *(_tag(f"span.{x}", f"{x} {self.share(t)}") for t, x in kinds)),
            *(self.timed_kernel(x, self.time_of(ranked[0])) for x in ranked[:SHOWN_KERNELS]),
        )
        if rest := ranked[SHOWN_KERNELS:]:
            share = self.share(sum(map(self.time_of, rest)))
            yield _tag("p", f"The remaining {share} is in {_counted(len(rest), 'kernel')}.")

    def timed_kernel(self, launches: list[int], longest: float) -> _Markup:
        kernel = self.kernels[launches[0]]
        return _tag(
            f"div.line.{kernel.kind}",
            _tag("span.name", self.link(self.row_of[launches[0]])),
            _tag("span.type", f"× {len(launches)}"),
            _tag("span.gist", *_gist(kernel.sources)),
            *self.measure(self.time_of(launches), longest),
        )

    def misses(self) -> Iterator[_Markup]:
        yield _tag("h2", "Near misses")
        if not self.missed:
            yield _tag("p", "None: no pass gave up on something that it nearly matched.")
        alike: dict[tuple[str, str], list[Remark]] = {}
        for remark in self.missed:
            alike.setdefault((remark.pass_name, remark.message), []).append(remark)
        for (pass_name, message), remarks in alike.items():
            times = f" ({len(remarks)} times)" if len(remarks) > 1 else ""
            places = (
                _tag("li", _names(x.sources), *map(self.link, self.rows_of(x))) for x in remarks
            )
            heading = _tag("summary", _tag("span.flag", pass_name), message + times)
            yield _tag("details.card.miss", heading, _tag("ul", *places))

    def graph(self) -> Iterator[_Markup]:
        yield _tag("h2", "Kernels")
        yield _tag("p", "In the order that they run. Lines carry results down. Click for sources.")
        wiring = _Wiring([{self.row_of[x] for x in self.kernels[r[0]].reads} for r in self.rows])
        blocks = []
        for fold in self.folds:
            rows = [self.row(self.row_of[launches[0]], wiring) for launches in fold.rows()]
            if fold.repeats == 1:
                blocks += rows
                continue
            label = f"{_counted(fold.period, 'launch', 'launches')}, repeated {fold.repeats} times"
            blocks.append(
                _tag("div.fold", _tag("span.count", f"× {fold.repeats}", title=label), *rows)
            )
        yield _tag("div.card.graph", *blocks, style=f"--gutter:{wiring.width}px")

    def row(self, row: int, wiring: _Wiring) -> _Markup:
        launches = self.rows[row]
        kernel = self.kernels[launches[0]]
        flag = [_tag("span.flag", "near miss")] if row in self.flagged else []
        heading = _tag(
            "summary.line",
            _tag("span.name", kernel.name),
            _tag("span.type", kernel.dtype),
            _tag("span.gist", *flag, *_gist(kernel.sources)),
            *(self.measure(self.time_of(launches), self.slowest) if self.timing else []),
        )
        facts = [
            ("Work", _amount(kernel.flops, "FLOP")),
            ("Memory", _amount(kernel.bytes, "B")),
            ("Reads", _tag("span", *map(self.link, sorted(wiring.reads[row])))),
        ]
        facts = facts if wiring.reads[row] else facts[:-1]
        facts += [(f"Launch {place}", _names(self.kernels[place].sources)) for place in launches]
        listed = _tag(
            "dl", *(x for term, text in facts for x in (_tag("dt", term), _tag("dd", text)))
        )
        content = wiring.picture(row), _tag("details", heading, listed)
        return _tag(f"div.row.{kernel.kind}", *content, id=f"row{row}")


_HEAD = """<!DOCTYPE html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
"""


def render(report: Report, model: str, target: str, timing: Timing | None = None) -> bytes:
    page = _Page(report, timing)
    style = _Markup(files(__package__).joinpath("page.css").read_text("utf-8"))
    about = f"{model}, compiled by Tilewright for {target}"
    heading = _tag("header", _tag("h1", PurePath(model).name), _tag("p", about))
    body = _tag("main", heading, page.summary(), *page.profile(), *page.misses(), *page.graph())
    parts = [_HEAD, _tag("title", model), _tag("style", style), body, "\n</html>\n"]
    return "".join(parts).encode(errors="backslashreplace")
