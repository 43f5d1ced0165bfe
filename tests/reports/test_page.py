import re
from html.parser import HTMLParser

import pytest

import tilewright as tw
from tests.cli.test_commands import tilewright  # noqa: F401
from tests.onnx_models import attention_model
from tilewright.passes.context import Remark
from tilewright.reports.explain import KernelReport, Report
from tilewright.reports.page import Fold, Timing, folds, render


class Parsed(HTMLParser):
    def __init__(self, page):
        super().__init__()
        self.tags, self.attributes, self.texts = [], [], []
        self.feed(page.decode())

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes += attributes

    def handle_data(self, text):
        self.texts.append(text)

    def values(self, attribute):
        return [value for name, value in self.attributes if name == attribute]


def launches(names, reads=lambda place: (place - 1,)):
    """A kernel for each letter."""
    return tuple(
        KernelReport(name, "matmul", (f"node{i}",), "f32", 10, "4*n", reads(i) if i else ())
        for i, name in enumerate(names)
    )


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ("", []),
        ("xabcabcabcy", [Fold(1, 3, 3)]),
        ("xaaaabcbc", [Fold(1, 1, 4), Fold(5, 2, 2)]),
        ("xbcabcabc", [Fold(3, 3, 2)]),
        ("xabacabac", [Fold(1, 4, 2)]),
    ],
)
def test_repeated_layers_fold(names, expected):
    found = folds(launches(names))
    assert [fold for fold in found if fold.repeats > 1] == expected
    assert sorted(x for fold in found for row in fold.rows() for x in row) == [*range(len(names))]


def test_layers_fold_only_if_they_are_wired_alike():
    with_mask = launches("mxabab", lambda i: (0, i - 1))
    assert Fold(2, 2, 2) in folds(with_mask)
    rewired = launches("mxabab", lambda i: (1,) if i == 5 else (i - 1,))
    assert {fold.repeats for fold in folds(rewired)} == {1}


def test_a_folded_row_has_the_sources_and_the_time_of_every_repeat():
    miss = Remark("raise", "missed", ("node4",), "not a softmax")
    report = Report({}, launches("xabab"), (miss, Remark("raise", "applied", (), "unshown")))
    page = Parsed(render(report, "m", "host", Timing("x=1", [0.002, 0.001, 0.002, 0.001, 0.004])))
    assert page.values("id") == ["row0", "row1", "row2"]
    assert {f"node{i}" for i in range(5)} | {"× 2", "not a softmax"} <= set(page.texts)
    assert "unshown" not in page.texts
    assert page.texts.count("6.000 ms") == page.texts.count("60.0%") == 2
    assert page.values("class").count("flag") == 2  # The miss, and its row.


def test_names_stay_text_and_nothing_is_fetched():
    name = '"><script>x</script><img src=y>&amp;'
    model = attention_model()
    model.graph.node[1].name = name
    report = tw.explain(model)
    report = Report(report.raised, report.kernels, (Remark("raise", "missed", (name,), name),))
    content = render(report, name + "\udcff", name)
    page = Parsed(content)
    assert page.texts.count(name) >= 3
    assert not {"script", "img", "link", "iframe"} & set(page.tags)
    assert {x.removeprefix("#") for x in page.values("href")} <= set(page.values("id"))
    assert not re.search(rb"url\(|@import|://", content)


def test_a_model_without_kernels():
    assert "0.000 ms" in Parsed(render(Report({}, (), ()), "m", "host", Timing("", []))).texts


def test_the_command(tilewright, tmp_path):  # noqa: F811
    assert "Wrote p.html" in tilewright("explain m.onnx --html p.html --target aarch64-sme")
    assert "Where the time goes" not in Parsed((tmp_path / "p.html").read_bytes()).texts
    tilewright("explain m.onnx --html p.html --profile -i in.npz --threads 1")
    assert "q=2x2x7x8" in (tmp_path / "p.html").read_text()
    for line, cause in [
        ("--profile", "needs --html"),
        ("--html p.html -i in.npz", "are for --profile"),
        ("--html absent/p.html", "cannot be written"),
        ("--html p.html --profile --target aarch64-sme-macos", "cannot run"),
    ]:
        assert cause in tilewright(f"explain m.onnx {line}", fails=True)
