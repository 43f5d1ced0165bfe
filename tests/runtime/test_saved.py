import json
import os
import pickle
import shutil
import struct
import sys
import zlib
from dataclasses import replace
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

from tests.runtime.probe import FIRST_WEIGHT, HOST, WEIGHT, executable, in_new_process, plan, probe
from tests.runtime.probe_model import llvm_text
from tests.support import posix_only
from tilewright import Error
from tilewright.runtime import saved
from tilewright.runtime.executable import TensorSpec
from tilewright.runtime.memory import weights_buffer
from tilewright.runtime.model import Model, load
from tilewright.runtimegen.machine import object_code


@pytest.fixture
def path(tmp_path):
    probe().save(tmp_path / "m.tw")
    return tmp_path / "m.tw"


def assert_is_the_probe(model):
    original = probe()
    assert (model.inputs, model.outputs) == (original.inputs, original.outputs)
    assert model.metadata == original.metadata
    assert (model(plan())[:, FIRST_WEIGHT] == WEIGHT).all()


def test_a_model_survives_saving_and_pickling(path):
    assert_is_the_probe(load(str(path), threads=1))
    assert_is_the_probe(load(path, mapped=True))
    assert_is_the_probe(pickle.loads(pickle.dumps(load(path))))
    assert [file.name for file in path.parent.iterdir()] == ["m.tw"]


def test_odd_names_and_dtypes_and_no_weights(path):
    inputs = (TensorSpec('a"\n\0\udc80', np.dtype(ml_dtypes.bfloat16), (0, "é*2")),)
    saved.write(replace(executable(), inputs=inputs, constants=()), path)
    assert saved.read(path).variants[0].inputs == inputs
    assert saved.read(path).variants[0].constants == ()


def test_a_file_made_as_the_manual_says_for_version_1_loads(path):
    description = json.dumps(
        {
            "triple": HOST,
            "features": [],
            "entry": "probe",
            "inputs": [{"name": "plan", "dtype": "int64", "shape": [5]}],
            "outputs": [{"name": "rows", "dtype": "int64", "shape": ["tasks", 4]}],
            "metadata": {"author": "Zoë"},
        }
    ).encode()
    code = object_code(llvm_text(takes_block=True), HOST)
    body = struct.pack("<4Q", len(description), len(code), 16384, 8) + description + code
    body = body.ljust(16384 - 16, b"\0") + struct.pack("<q", WEIGHT)
    path.write_bytes(b"\x89TWM\r\n\x1a\n" + struct.pack("<II", 1, zlib.crc32(body)) + body)
    assert_is_the_probe(load(path))
    assert_is_the_probe(pickle.loads(pickle.dumps(load(path))))


@pytest.mark.parametrize("mapped", [False, pytest.param(True, marks=posix_only)])
def test_every_cut_and_flipped_byte_is_refused(path, mapped):
    whole = path.read_bytes()
    for place in [*range(64), *range(64, len(whole), 251), len(whole) - 1]:
        path.write_bytes(whole[:place])
        with pytest.raises(Error, match=r"m\.tw is cut short"):
            load(path, mapped=mapped)
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 4]) + whole[place + 1 :])
        with pytest.raises(Error, match=r"m\.tw (is not a saved|has format version|.*damaged)"):
            load(path, mapped=mapped)


@pytest.mark.parametrize("piece", [1000, 4096])
def test_a_file_that_is_read_in_pieces_is_checked_whole(path, monkeypatch, piece):
    monkeypatch.setattr(saved, "_PIECE", piece)
    assert_is_the_probe(load(path))
    whole = path.read_bytes()
    for place in piece - 1, piece, len(whole) - 1:
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 4]) + whole[place + 1 :])
        with pytest.raises(Error, match="damaged"):
            load(path)


@posix_only
def test_bad_paths_are_errors(path):
    folder = path.parent
    os.mkfifo(folder / "pipe")
    for bad in (folder / "absent" / "m.tw", folder, folder / "pipe", None, "a\0b"):
        with pytest.raises(Error):
            load(bad)
        with pytest.raises(Error):
            probe().save(bad)
    path.write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(Error, match="Git LFS pointer"):
        load(path)


def test_a_failed_save_keeps_the_old_file(path, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(Error, match="No space left"):
        Model(replace(executable(), metadata={})).save(path)
    assert list(path.parent.iterdir()) == [path]
    assert_is_the_probe(load(path))


def test_a_loaded_model_outlives_the_replacement_of_its_file(path):
    model = load(path)
    Model(replace(executable(), constants=(np.zeros(8, np.uint8),))).save(path)
    assert_is_the_probe(model)
    assert load(path)(plan())[0, FIRST_WEIGHT] == 0


def test_a_file_for_another_cpu_is_refused(path):
    Model(replace(executable(), features=frozenset({"avx2048"}))).save(path)
    with pytest.raises(Error, match=r"m\.tw cannot run here.*avx2048"):
        load(path)


def write_large(path, weight=WEIGHT):
    weights = weights_buffer(2 << 20)
    weights[0] = weight
    Model(replace(executable(), constants=(weights,))).save(path)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_only_mapped_weights_are_shared_and_they_go_with_the_model(path):
    def permissions():
        lines = Path("/proc/self/maps").read_text().splitlines()
        return [line.split()[1] for line in lines if line.endswith(str(path))]

    write_large(path)
    models = load(path), load(path, mapped=True)
    assert permissions() == ["r--s"]
    assert_is_the_probe(models[1])
    del models
    assert permissions() == []


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("keywords", [{}, {"mapped": True}])
def test_a_model_holds_no_descriptor(path, keywords):
    write_large(path)
    before = set(os.listdir("/proc/self/fd"))
    model = load(path, **keywords)
    assert set(os.listdir("/proc/self/fd")) <= before
    assert_is_the_probe(model)


@pytest.mark.parametrize("fate", ["removed", "emptied", "copied over with its time"])
def test_whatever_befalls_the_file_no_answer_changes(path, fate):
    write_large(path)
    write_large(other := path.with_name("other.tw"), weight=7)
    os.utime(other, ns=(0, path.stat().st_mtime_ns))
    model = load(path)
    if fate == "removed":
        path.unlink()
    elif fate == "emptied":
        path.write_bytes(b"")
    else:
        shutil.copy2(other, path)
    assert_is_the_probe(model)
    assert_is_the_probe(pickle.loads(pickle.dumps(model)))


@posix_only
def test_a_mapped_model_may_be_saved_over_its_own_file(path):
    model = load(path, mapped=True)
    model.save(path)
    assert_is_the_probe(model)
    assert_is_the_probe(load(path))


def test_loading_imports_neither_onnx_nor_the_compiler(path):
    script = f"""
        import sys
        from tilewright.runtime.model import load
        load({str(path)!r})({plan().tolist()})
        ours = [name.split(".")[1] for name in sys.modules if name.startswith("tilewright.")]
        print("onnx" in sys.modules, set(ours) - {{"errors", "options", "records", "runtime"}})
    """
    assert in_new_process(script, with_probe=False) == "False set()"
