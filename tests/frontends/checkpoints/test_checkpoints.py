"""Folders and GGUF files: their meaning, the compile cache, and what is wrong with them."""

import json
import logging
import re
import struct
import tracemalloc

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from typer.testing import CliRunner

import tilewright as tw
from tests.checkpoints import (
    CONFIG,
    first_logits,
    llama_logits,
    llama_weights,
    write_folder,
    write_gguf,
)
from tests.support import assert_close
from tilewright.cli import app
from tilewright.frontends import read
from tilewright.frontends.checkpoints.files import Files
from tilewright.frontends.checkpoints.gguf import read_container
from tilewright.frontends.checkpoints.weights import Weights

WEIGHTS = llama_weights()
IDS = np.random.default_rng(0).integers(0, 50, 14)
EXPECTED = llama_logits(WEIGHTS, IDS)
LAST = {"outputs": ["logits[:, -1]"], "shapes": {"input_ids": (1, None)}}
quickly = settings(max_examples=80, derandomize=True, deadline=None, database=None)


def interpreted(source):
    return first_logits(source, IDS[None])[0]


@pytest.mark.parametrize("window", [None, 4])
def test_a_stream_keeps_its_cache_and_its_positions(window, tmp_path):
    model = tw.compile(write_folder(tmp_path, WEIGHTS, model_type="mistral", sliding_window=window))
    assert model.inputs == (tw.TensorSpec("input_ids", np.int64, ("batch", "length")),)
    assert model.outputs == (tw.TensorSpec("logits", np.float32, ("batch", "length", 50)),)
    stream, ids = model.stream(), np.stack([IDS, IDS[::-1]])
    expected = np.stack([llama_logits(WEIGHTS, x, window) for x in ids])
    parts = [stream.run({"input_ids": x})["logits"] for x in np.split(ids, [2, 9, 10], 1)]
    assert_close(np.concatenate(parts, 1), expected)
    stream.truncate(6)
    assert_close(stream.run({"input_ids": ids[:, 6:]})["logits"], expected[:, 6:])
    with pytest.raises(tw.InputError, match=r"context is full: it holds 96 tokens.* needs 97"):
        stream.run({"input_ids": np.zeros((2, 83), np.int64)})


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize("shards", [1, 3])
def test_types_and_shards(dtype, shards, tmp_path):
    weights = WEIGHTS | {"lm_head.weight": WEIGHTS["model.embed_tokens.weight"][::-1].copy()}
    stored = {name: x.astype(dtype) for name, x in weights.items()}
    expected, most = llama_logits(stored, IDS), 7 if shards > 1 else 0
    assert_close(interpreted(write_folder(tmp_path, stored, shards)), expected)
    assert_close(
        interpreted(write_gguf(tmp_path / "m.gguf", stored, split_max_tensors=most)), expected
    )


def test_large_matrices_are_read_ahead(tmp_path):
    weights = llama_weights(2000)
    weights["lm_head.weight"] = weights["model.embed_tokens.weight"][::-1].copy()
    assert_close(interpreted(write_folder(tmp_path, weights)), llama_logits(weights, IDS))


def test_only_the_last_logits_are_computed_and_no_cache_is_copied(tmp_path):
    report = tw.explain(write_gguf(tmp_path / "m.gguf", WEIGHTS), **LAST)
    assert report.raised == {"attention": 2, "rms_norm": 5, "rotary": 4, "silu": 2}
    (head,) = (x for x in report.kernels if x.kind == "matmul" and "lm_head" in x.sources)
    assert "length" not in str(head.flops)
    assert not [x for x in report.kernels if x.kind != "attention" and "past" in str(x.bytes)]


def test_the_cache_knows_every_file_of_a_folder(tmp_path, caplog):
    def last_logits():
        caplog.clear()
        return tw.compile(tmp_path, **LAST).run({"input_ids": [IDS]})["logits"][0]

    caplog.set_level(logging.INFO, "tilewright")
    write_folder(tmp_path, WEIGHTS, shards=2)
    last_logits()
    assert_close(last_logits(), EXPECTED[-1])
    assert "in the compile cache" in caplog.text
    for seed, shards in [(1, 2), (2, 1)]:  # A whole file wins over the shards that remain.
        write_folder(tmp_path, other := llama_weights(seed=seed), shards)
        assert_close(last_logits(), llama_logits(other, IDS)[-1])


def test_the_cache_tells_apart_models_whose_first_shards_are_the_same(tmp_path):
    for seed in (1, 2):
        weights = llama_weights(seed=seed)
        splitting = {"split_max_tensors": 20, "small_first_shard": True}
        model = tw.compile(write_gguf(tmp_path / f"{seed}.gguf", weights, **splitting), **LAST)
        assert_close(model.run({"input_ids": [IDS]})["logits"][0], llama_logits(weights, IDS)[-1])


@pytest.mark.parametrize("size", [0, 1 << 20])
def test_a_file_that_is_overwritten_while_it_is_read(size, tmp_path, monkeypatch):
    path, loading = write_gguf(tmp_path / "m.gguf", llama_weights(2000)), Weights.loading

    def overwrite_first(*arguments):
        path.write_bytes(bytes(size))
        return loading(*arguments)

    monkeypatch.setattr(Weights, "loading", overwrite_first)
    with pytest.raises(tw.Error, match=r"'m\.gguf' changed while it was being read"):
        tw.compile(path)


def test_no_command_writes_over_a_shard(tmp_path):
    shard = write_folder(tmp_path, WEIGHTS, shards=2) / "model-1.safetensors"
    result = CliRunner().invoke(app, ["compile", str(tmp_path), "-o", str(shard)])
    assert "holds a part of the model" in str(result.exception)


@pytest.mark.parametrize(
    ("config", "named"),
    [
        ({"model_type": "mamba"}, "model_type 'mamba'"),
        ({"hidden_act": "relu"}, "hidden_act 'relu'"),
        ({"rope_scaling": {"type": "yarn", "factor": 4}}, "'yarn'"),
        ({"rope_parameters": {"rope_type": "dynamic"}}, "'dynamic'"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"layer_types": ["full_attention", "linear_attention"]}, "linear_attention"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "SequenceClassification"),
        ({"num_hidden_layers": 1}, "model.layers.1."),
    ],
)
def test_a_folder_is_refused_by_name(config, named, tmp_path):
    with pytest.raises(tw.UnsupportedError, match=re.escape(named)):
        read(write_folder(tmp_path, WEIGHTS, **config))


@pytest.mark.parametrize(
    ("keys", "more", "architecture", "named"),
    [
        ({}, {}, "gpt2", "architecture 'gpt2'"),
        ({".expert_count": 8}, {}, "llama", "llama.expert_count"),
        ({".rope.scaling.type": "yarn"}, {}, "llama", "'yarn'"),
        ({".attention.causal": False}, {}, "llama", "not causal"),
        ({}, {"blk.0.attn_sinks.weight": np.ones(4, np.float32)}, "llama", "attn_sinks"),
        ({}, {"odd": np.ones(4, np.float64)}, "llama", "'odd' has type F64"),
    ],
)
def test_a_gguf_file_is_refused_by_name(keys, more, architecture, named, tmp_path):
    with pytest.raises(tw.UnsupportedError, match=re.escape(named)):
        read(write_gguf(tmp_path / "m.gguf", WEIGHTS | more, keys, architecture))


def test_what_is_missing_is_named(tmp_path):
    def refuses(source, problem):
        with pytest.raises(tw.Error, match=f"{re.escape(str(source))}: .*{re.escape(problem)}"):
            tw.compile(source)

    refuses(tmp_path, "'config.json' is missing")
    refuses(write_folder(tmp_path, WEIGHTS, 2, tie_word_embeddings=False), "'lm_head.weight'")
    refuses(write_folder(tmp_path, WEIGHTS, 2, head_dim=4), "has shape [32, 32]")
    (tmp_path / "model-1.safetensors").write_text("version https://git-lfs.github.com/spec/v1")
    refuses(tmp_path, "git lfs pull")
    (tmp_path / "model-1.safetensors").unlink()
    refuses(tmp_path, "'model-1.safetensors' is missing")
    first = write_gguf(tmp_path / "m.gguf", WEIGHTS, split_max_tensors=7)
    refuses(tmp_path / "m-00002-of-00003.gguf", f"give '{first.name}'")
    (tmp_path / "m-00003-of-00003.gguf").unlink()
    refuses(first, "'m-00003-of-00003.gguf' is missing")
    refuses(first.rename(tmp_path / "m.gguf"), "one of 3 shards")


def test_a_shard_lies_within_the_folder(tmp_path):
    write_folder(tmp_path / "other", WEIGHTS)
    index = write_folder(tmp_path / "model", WEIGHTS, 2) / "model.safetensors.index.json"
    index.write_text(
        json.dumps({"weight_map": dict.fromkeys(WEIGHTS, "../other/model.safetensors")})
    )
    with pytest.raises(tw.Error, match="climbs out of the model's folder"):
        read(index.parent)


@pytest.fixture(scope="module", params=["m.gguf", "model.safetensors"])
def sound(request, tmp_path_factory):
    """A source, the file to damage, its bytes, and how many of them are its header."""
    folder = write_folder(tmp_path_factory.mktemp("sound"), WEIGHTS)
    path = write_gguf(folder / "m.gguf", WEIGHTS, {"words": ["a", "bc"], "numbers": [1.5, 2.5]})
    data = (file := folder / request.param).read_bytes()
    header = len(data) - sum(x.nbytes for x in WEIGHTS.values())
    return path if file == path else folder, file, data, header


@quickly
@given(st.data())
def test_a_file_that_is_cut_anywhere_is_an_error(sound, data):
    source, file, whole, header = sound
    file.write_bytes(whole[: data.draw(st.integers(4, header) | st.integers(4, len(whole) - 1))])
    with pytest.raises(tw.Error, match="cut short"):
        read(source)


@quickly
@given(st.data())
def test_a_damaged_header_is_read_or_refused_in_little_memory(sound, data):
    source, file, whole, header = sound
    huge = st.sampled_from([0, 1 << 24, 1 << 31, 1 << 40, (1 << 64) - 1])
    patch = data.draw(st.binary(min_size=1, max_size=4) | huge.map(struct.Struct("<Q").pack))
    at = data.draw(st.integers(0, header))
    file.write_bytes(whole[:at] + patch + whole[at + len(patch) :])
    tracemalloc.start()
    try:
        read(source)
    except tw.Error as error:
        assert str(source) in str(error)
    finally:
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak < 20 << 20


ODD = st.sampled_from([None, True, -1, 0, 3, 1 << 24, 1 << 80, 0.5, "x", [], [1], {}, {"type": []}])
NAMES = [*CONFIG, "head_dim", "rope_scaling", "rope_parameters", "layer_types", "architectures"]


@quickly
@given(st.dictionaries(st.sampled_from([*NAMES, "partial_rotary_factor"]), ODD, max_size=2))
def test_any_configuration_is_read_or_refused(tmp_path_factory, config):
    folder = write_folder(tmp_path_factory.getbasetemp() / "odd", WEIGHTS, **config)
    try:
        assert read(folder).output_names[0] == "logits"
    except tw.Error as error:
        assert str(folder) in str(error)


SCALARS = [
    st.text("a ñ→😀"),
    st.booleans(),
    st.integers(0, 1 << 30),
    st.floats(allow_nan=False, width=32),
]


@quickly
@given(st.lists(st.one_of(*SCALARS, *(st.lists(x, min_size=1) for x in SCALARS)), max_size=4))
def test_keys_are_what_the_writer_was_given(tmp_path_factory, values):
    keys = {f"key {i}": x for i, x in enumerate(values)}
    path = write_gguf(tmp_path_factory.getbasetemp() / "keys.gguf", {}, keys)
    assert read_container(Files(path))[0].items() >= keys.items()


def test_a_long_list_of_strings_is_read_or_skipped(tmp_path):
    keys = {"words": ["ñ" * (i % 23) for i in range(30_000)] + ["long" * 50_000, ""], "next": 7}
    path = write_gguf(tmp_path / "keys.gguf", {}, keys)
    assert read_container(Files(path))[0].items() >= keys.items()
    assert read_container(Files(path), texts=False)[0].items() >= {"words": [], "next": 7}.items()
