"""Model files, external data and the ways they go wrong."""

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper, numpy_helper

import tilewright as tw
from tests.frontends.onnx.support import data, floats, parse, run, single, weights
from tests.support import posix_only
from tilewright.errors import Error, UnsafeError
from tilewright.frontends.onnx import Reader, read
from tilewright.options import Options

W = weights(40, 30)
LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 4800\n"


def write_external(folder, location="w.bin", offset=0, length=W.nbytes):
    model, _ = single("Identity", W)
    (tensor,) = model.graph.initializer
    onnx.external_data_helper.set_external_data(tensor, location, offset, length)
    tensor.ClearField("raw_data")
    (folder / "w.bin").write_bytes(bytes(offset) + W.tobytes())
    (folder / "m.onnx").write_bytes(model.SerializeToString())
    return folder / "m.onnx"


def test_every_kind_of_source_loads(tmp_path):
    model, feed = single("MatMul", data(2, 40), W)
    onnx.save(model, path := tmp_path / "m.onnx")
    for source in model, model.SerializeToString(), path, str(path):
        np.testing.assert_array_equal(run(source, feed)[0], feed["x0"] @ W)


def test_a_model_that_once_had_external_data_loads(tmp_path):
    """`onnx.load` leaves a `data_location` in each tensor, which is written after its data."""
    model, feed = single("MatMul", data(2, 400), large := weights(400, 300))
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True)
    onnx.save(onnx.load(tmp_path / "m.onnx"), tmp_path / "one.onnx")
    np.testing.assert_array_equal(run(tmp_path / "one.onnx", feed)[0], feed["x0"] @ large)


@pytest.mark.parametrize("length", [W.nbytes, 0, None])
@pytest.mark.parametrize("offset", [0, 3, 64])
def test_external_data_at_any_offset_with_or_without_a_length(tmp_path, offset, length):
    path = write_external(tmp_path, offset=offset, length=length)
    np.testing.assert_array_equal(onnxruntime.InferenceSession(path).run(None, {})[0], W)
    np.testing.assert_array_equal(run(path, {})[0], W)


def hub_snapshot(cache, shared):
    """As Hugging Face's cache has it. Large files may lie in a store that repositories share."""
    blobs, snapshot = cache / "models--a--b/blobs", cache / "models--a--b/snapshots/main/onnx"
    for folder in blobs, snapshot, cache / "blobs/ab":
        folder.mkdir(parents=True)
    write_external(blobs, "model.onnx_data")
    if shared:
        (blobs / "w.bin").rename(cache / "blobs/ab/abcd")
        (blobs / "w.bin").symlink_to("../../blobs/ab/abcd")
    (snapshot / "model.onnx").symlink_to("../../../blobs/m.onnx")
    (snapshot / "model.onnx_data").symlink_to("../../../blobs/w.bin")
    return snapshot / "model.onnx"


@posix_only
@pytest.mark.parametrize("shared", [False, True])
def test_a_snapshot_of_links_loads(tmp_path, shared):
    path = hub_snapshot(tmp_path, shared)
    np.testing.assert_array_equal(run(path, {})[0], W)
    program = Reader(path.read_bytes(), Options(data_folder=str(path.parent))).program()
    np.testing.assert_array_equal(program.graph.outputs[0].op.value, W)


@posix_only
def test_links_within_the_folder_to_it_and_to_both_files_are_followed(tmp_path):
    for name in "real", "farm":
        (tmp_path / name).mkdir()
    write_external(tmp_path / "real", "link.bin")
    (tmp_path / "real/link.bin").symlink_to("w.bin")
    (tmp_path / "alias").symlink_to("real")
    for name in "m.onnx", "link.bin":
        (tmp_path / "farm" / name).symlink_to(tmp_path / "real" / name)
    for folder in "real", "alias", "farm":
        np.testing.assert_array_equal(run(tmp_path / folder / "m.onnx", {})[0], W)


@posix_only
@pytest.mark.parametrize("link", ["file", "folder", "chain", "snapshot", "blobs"])
def test_a_link_out_of_the_folder_is_refused(tmp_path, link):
    secret = tmp_path / "model-secrets"
    for folder in secret, tmp_path / "model":
        folder.mkdir()
    write_external(secret)
    path = write_external(tmp_path / "model", "out/w.bin" if link == "folder" else "out")
    target = {"folder": secret, "chain": "next"}.get(link, secret / "w.bin")
    (path.parent / "out").symlink_to(target)
    (path.parent / "next").symlink_to(secret / "w.bin")
    if link in ("snapshot", "blobs"):
        path = hub_snapshot(cache := tmp_path / "hub", shared=False)
        (data := path.with_name("model.onnx_data")).unlink()
        (cache / "blobs").rename(cache / "unused")
        (cache / "blobs").symlink_to(secret)
        data.symlink_to((cache / "blobs" if link == "blobs" else secret) / "w.bin")
    with pytest.raises(UnsafeError, match="is a link out of the model's folder"):
        read(path)


@posix_only
def test_the_cache_does_not_excuse_a_link(tmp_path):
    (inner := tmp_path / "inner").mkdir()
    tw.compile(path := write_external(inner))
    (inner / "w.bin").rename(tmp_path / "w.bin")
    (inner / "w.bin").symlink_to("../w.bin")
    with pytest.raises(UnsafeError, match="is a link"):
        tw.compile(path)


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("m.onnx", lambda data: data[: len(data) // 2], "cut short"),
        ("m.onnx", lambda data: b"", "empty"),
        ("m.onnx", lambda data: b"<html>Not found</html>", "not an ONNX model"),
        ("m.onnx", lambda data: LFS, "Git LFS pointer"),
        ("m.onnx", None, "No such file|not found"),
        ("w.bin", lambda data: data[:100], "tensor 'x0'.*cut short.*has only 100"),
        ("w.bin", lambda data: b"", "has only 0"),
        ("w.bin", lambda data: LFS, "'w.bin' is a Git LFS pointer"),
        ("w.bin", None, "'w.bin' is missing"),
    ],
)
def test_damaged_files_name_their_cause(tmp_path, name, damage, message):
    model, path = write_external(tmp_path), tmp_path / name
    path.write_bytes(damage(path.read_bytes())) if damage else path.unlink()
    with pytest.raises(Error, match=f"m.onnx: .*{message}"):
        read(model)


def test_a_model_cut_anywhere_is_an_error():
    whole = single("Add", data(2), floats([1, 2]))[0].SerializeToString()
    for length in range(len(whole)):
        with pytest.raises(Error, match=r"cut short|empty"):
            read(whole[:length])


def test_external_data_stays_within_the_folder(tmp_path):
    (inner := tmp_path / "inner").mkdir()
    write_external(tmp_path)
    with pytest.raises(UnsafeError, match="climbs out"):
        read(write_external(inner, "../w.bin"))
    with pytest.raises(UnsafeError, match="absolute"):
        read(write_external(inner, str(tmp_path / "w.bin")))
    with pytest.raises(Error, match="given by its path"):
        read(write_external(inner).read_bytes())


def test_a_tensor_with_too_little_data_is_an_error():
    model, _ = single("Identity", W)
    model.graph.initializer[0].dims[0] = 2**40
    with pytest.raises(Error, match="has 4800 bytes of data"):
        read(model)


def test_packed_elements_take_a_byte_each():
    (y,) = run(*single("Identity", np.array([-8, 7, 1], ml_dtypes.int4)))
    assert (y.tolist(), y.nbytes) == ([-8, 7, 1], 3)


@pytest.mark.parametrize("indices", [[1, 2], [[0, 1], [1, 0]]])
def test_sparse_initialisers(indices):
    model = parse("() => (y) { y = Identity(w) }")
    parts = numpy_helper.from_array(floats([5, 6]), "w"), numpy_helper.from_array(np.array(indices))
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(*parts, [2, 2]))
    assert run(model, {})[0].tolist() == [[0, 5], [6, 0]]
