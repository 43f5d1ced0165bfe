"""A model owns its weights, whatever is done to its files, and whenever."""

import os
import sys
import zlib
from pathlib import Path

import numpy as np
import onnx
import pytest

import tilewright as tw
from tests.frontends.onnx.support import data, single, weights
from tests.runtime.probe import in_new_process
from tests.support import assert_close
from tilewright import pipeline
from tilewright.frontends.onnx import Reader
from tilewright.runtime import files

W = weights(600, 600)
MODEL, FEED = single("MatMul", data(2, 600), W)
EXPECTED = FEED["x0"] @ W


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def write(folder, external):
    """Gives the model's file, and the one that holds its weights."""
    path, copy = folder / "m.onnx", onnx.load_from_string(MODEL.SerializeToString())
    onnx.save(copy, path, save_as_external_data=external, location="w.bin")
    return path, folder / "w.bin" if external else path


def before(monkeypatch, owner, name, action):
    original = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *x, **y: (action(), original(*x, **y))[1])


@pytest.mark.parametrize("contents", [b"", bytes(W.nbytes)], ids=["emptied", "zeroed"])
@pytest.mark.parametrize("external", [False, True])
def test_a_source_that_is_overwritten_once_it_is_read(tmp_path, monkeypatch, external, contents):
    path, holder = write(tmp_path, external)
    before(monkeypatch, pipeline, "run_passes", lambda: holder.write_bytes(contents))
    assert_close(tw.compile(path)(FEED["x0"]), EXPECTED)


def test_external_data_that_is_overwritten_while_it_is_read(tmp_path, monkeypatch):
    path, holder = write(tmp_path, external=True)
    os.utime(holder, (1, 1))
    before(monkeypatch, Reader, "program", lambda: holder.write_bytes(bytes(W.nbytes)))
    with pytest.raises(tw.Error, match=r"'w\.bin' changed while it was being read"):
        tw.compile(path)


def test_a_file_that_is_written_while_it_is_read_is_read_again(tmp_path, monkeypatch):
    (path := tmp_path / "file").write_bytes(b"old")
    versions = iter([1, 2, 2, 2])

    def version_of(_):
        if (version := next(versions)) == 2:
            path.write_bytes(b"new")
        return version

    monkeypatch.setattr(files, "version_of", version_of)
    assert files.read_file(path) == b"new"


def test_a_saved_model_that_is_emptied_during_a_call(tmp_path):
    tw.compile(MODEL).save(path := tmp_path / "m.tw")
    script = f"""
        import numpy as np, tilewright as tw
        model = tw.load({str(path)!r})

        class Input:
            def __array__(self, dtype=None, copy=None):
                open({str(path)!r}, "w").close()
                return np.eye(2, 600, dtype=np.float32)

        print(model(Input())[0, 0].item())
    """
    assert float(in_new_process(script, with_probe=False)) == W[0, 0]


def test_a_cache_hit_is_nothing_to_the_models_that_run(cache, monkeypatch):
    tw.compile(MODEL)
    model, sums = tw.compile(MODEL), []
    (entry,) = cache.glob("*.tw")
    os.utime(entry, (1, 1))
    before(monkeypatch, zlib, "crc32", lambda: sums.append(1))
    assert_close(model(FEED["x0"]), EXPECTED)
    assert not sums


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_mapped_model_shares_its_cache_entry_from_the_first_compile(cache):
    def mappings():
        return Path("/proc/self/maps").read_text().count(str(cache))

    models = []
    for mapped, count in (True, 1), (False, 1), (True, 2):
        models.append(tw.compile(MODEL, mapped=mapped))
        assert mappings() == count
        np.testing.assert_array_equal(models[-1](FEED["x0"]), models[0](FEED["x0"]))
    assert_close(models[0](FEED["x0"]), EXPECTED)
    with pytest.raises(tw.Error, match="needs cache=True"):
        tw.compile(MODEL, mapped=True, cache=False)
