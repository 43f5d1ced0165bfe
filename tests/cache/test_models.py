import os
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest

import tilewright as tw
from tests.frontends.onnx.support import data, single
from tests.runtime.probe import FIRST_WEIGHT, WEIGHT, executable, plan
from tests.support import posix_only
from tilewright.cache import models, origin, store
from tilewright.cache.origin import Origin
from tilewright.runtime.files import version_of
from tilewright.runtime.model import Model


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def compiles(source, settings="", meanwhile=lambda: None, files=()):
    """Whether the source misses the cache. The model must work either way."""
    calls = []

    def compile():
        versions = {name: version_of(source.parent / name) for name in files}
        calls.append(meanwhile())
        return executable(), versions

    found = models.ModelCache().find(
        Origin(source.encode() if isinstance(source, str) else source), settings, compile
    )
    assert Model(found.executable, 1)(plan())[0, FIRST_WEIGHT] == WEIGHT
    return bool(calls)


def test_only_the_same_material_and_compiler_hit(folder, monkeypatch):
    assert compiles(b"ab", "c")
    assert not compiles(b"ab", "c")
    assert compiles(b"a", "bc")
    assert folder.stat().st_mode & 0o777 == 0o700 or os.name == "nt"
    monkeypatch.setattr(store, "_compiler_digest", lambda: b"edited")
    assert compiles(b"ab", "c")


def test_a_file_counts_by_all_of_its_content(tmp_path, monkeypatch):
    monkeypatch.setattr(origin, "_PIECE", 16)
    first, second = tmp_path / "first", tmp_path / "second"
    first.write_bytes(bytes(100))
    second.write_bytes(bytes(100))
    assert compiles(first) and not compiles(second)
    first.write_bytes(bytes(99) + b"1")
    assert compiles(first)
    assert compiles(tmp_path / "absent") and compiles(tmp_path)


@pytest.mark.parametrize("location", ["weights.bin", "é" * 100])
def test_external_data_counts(tmp_path, location):
    model, _ = single("Add", data(1000), np.arange(1000, dtype=np.float32))
    path, x = tmp_path / "m.onnx", np.zeros(1000, np.float32)
    onnx.save(model, path, save_as_external_data=True, location=location)
    assert tw.compile(path)(x)[7] == tw.compile(path)(x)[7] == 7
    (tmp_path / location).write_bytes(bytes(4000))
    assert tw.compile(path)(x)[7] == 0


def test_data_that_changes_during_a_compile_is_not_kept(tmp_path):
    path, weights = tmp_path / "model", tmp_path / "weights"
    path.write_text("model")
    weights.write_text("old")
    assert compiles(path, files=["weights"], meanwhile=lambda: weights.write_text("newer"))
    assert compiles(path, files=["weights"]) and not compiles(path, files=["weights"])


def test_a_model_that_changes_during_its_compile_is_not_kept(tmp_path):
    path = tmp_path / "model"
    path.write_text("old")
    assert compiles(path, meanwhile=lambda: path.write_text("newer"))
    path.write_text("old")
    assert compiles(path)


def test_the_least_recently_used_entries_go_and_nothing_else(folder, monkeypatch):
    compiles("a")
    compiles("b")
    entries = list(folder.iterdir())
    mine, abandoned = folder / "mine.tw", folder / ".tilewright-0.partial"
    for file in (mine, abandoned, *entries):
        file.touch()
        os.utime(file, (1, 1))
    monkeypatch.setattr(store, "SIZE_LIMIT", 2 * entries[0].stat().st_size + 100)
    assert not compiles("a") and compiles("c")
    assert not compiles("a") and compiles("b")
    assert mine.exists() and not abandoned.exists()


def test_small_writes_share_a_scan_of_the_folder(folder, monkeypatch):
    monkeypatch.setattr(store, "SIZE_LIMIT", 1000)
    monkeypatch.setattr(store, "_SCAN_INTERVAL", 250)
    cache, foreign = store.Store.open(), folder / ("0" * 64 + ".unit")
    cache.write({"1" * 64 + ".unit": [bytes(100)]})
    foreign.write_bytes(bytes(1000))
    cache.write({"2" * 64 + ".unit": [bytes(100)]})
    assert foreign.exists()
    cache.write({"3" * 64 + ".unit": [bytes(100)]})
    assert not foreign.exists()


def test_a_damaged_entry_warns_and_is_replaced(folder):
    compiles("a")
    (entry,) = folder.iterdir()
    entry.write_bytes(entry.read_bytes()[:-1] + b"x")
    with pytest.warns(RuntimeWarning, match="damaged"):
        assert compiles("a")
    assert not compiles("a")


@pytest.mark.parametrize("fault", ["no folder", "shared", "full"])
@posix_only
def test_an_unusable_cache_warns_once_and_compiles(folder, monkeypatch, fault):
    def full(*_):
        raise OSError(28, "No space left on device")

    if fault == "no folder":
        folder.touch()
    elif fault == "shared":
        compiles("a")
        folder.chmod(0o777)
    else:
        monkeypatch.setattr("pathlib.Path.replace", full)
    with pytest.warns(RuntimeWarning, match="compile cache") as caught:
        assert compiles("a") and compiles("a")
    assert len(caught) == 1


@posix_only
def test_writers_readers_and_evictions_may_race(monkeypatch):
    monkeypatch.setattr(store, "SIZE_LIMIT", 50_000)
    with warnings.catch_warnings(action="error"), ThreadPoolExecutor(4) as pool:
        assert any(list(pool.map(lambda i: compiles(str(i % 5)), range(100))))


def seen_as(monkeypatch, owner):
    """This process is user 1000, and every file is `owner`'s."""

    def owned(stat):
        def changed(*arguments, **keywords):
            status = stat(*arguments, **keywords)
            times = {x: getattr(status, x) for x in ("st_mtime_ns", "st_ctime_ns")}
            return os.stat_result((*status[:4], owner, *status[5:]), times)

        return changed

    monkeypatch.setattr(os, "geteuid", lambda: 1000)
    monkeypatch.setattr(os, "stat", owned(os.stat))
    monkeypatch.setattr(os, "fstat", owned(os.fstat))


@posix_only
def test_a_cache_that_only_root_can_write_is_read(monkeypatch):
    compiles("a")
    seen_as(monkeypatch, owner=0)
    with warnings.catch_warnings(action="error"):
        assert not compiles("a")


@posix_only
def test_another_users_cache_is_not_read(monkeypatch):
    compiles("a")
    seen_as(monkeypatch, owner=1001)
    with pytest.warns(RuntimeWarning, match="other users can write"):
        assert compiles("a")


@posix_only
def test_an_entry_that_others_can_write_is_replaced_whatever_the_umask(folder):
    compiles("a")
    (entry,) = folder.iterdir()
    entry.chmod(0o666)
    umask = os.umask(0)
    try:
        with pytest.warns(RuntimeWarning, match="other users can write"):
            assert compiles("a")
    finally:
        os.umask(umask)
    assert not compiles("a")
