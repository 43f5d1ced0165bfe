"""Optimum and sentence-transformers, on tiny random models that Optimum's own exporter writes."""

import numpy as np
import onnxruntime
import pytest
import torch
import transformers
from optimum import onnxruntime as optimum
from optimum.exporters.onnx import onnx_export_from_model
from sentence_transformers import SentenceTransformer

import tilewright as tw
from tests.frontends.onnx.support import weights
from tests.libraries.support import ours_and_theirs
from tests.support import assert_close

pytestmark = pytest.mark.slow

WORDS = [
    "[PAD]",
    "[UNK]",
    "[CLS]",
    "[SEP]",
    "[MASK]",
    *["the", "a", "cat", "dog", "sat", "ran", "on", "mat"],
]
TOKENS = {"vocab_size": 64, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
LAYERS = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "initializer_range": 0.3,
}
IDS = torch.tensor([[5, 9, 33, 7, 21], [0, 0, 40, 11, 6]])
TEXT = {"input_ids": IDS, "attention_mask": (IDS > 0).long()}
SOUND = {"input_features": torch.randn(2, 8, 3000, generator=torch.Generator().manual_seed(0))}


def exported(folder, model_class, config, task):
    torch.manual_seed(0)
    onnx_export_from_model(model_class(config).eval(), folder, task=task, do_validation=False)
    return folder


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bert")
    (folder / "vocab.txt").write_text("\n".join(WORDS))
    transformers.BertTokenizerFast(folder / "vocab.txt").save_pretrained(folder)
    config = transformers.BertConfig(**TOKENS, **LAYERS)
    return exported(folder, transformers.BertModel, config, "feature-extraction")


def encode(folder):
    model = optimum.ORTModelForFeatureExtraction.from_pretrained(folder).to("cpu")
    states = []
    for model.use_io_binding in (False, True):
        states.append(model(**TEXT, token_type_ids=IDS % 2).last_hidden_state.numpy())
    return np.stack(states)


def test_an_encoder(bert):
    assert_close(*ours_and_theirs(encode, bert))


def embed(folder):
    model = SentenceTransformer(str(folder), backend="onnx")
    return model.encode(["the cat sat on the mat", "a dog ran", "mat"], batch_size=2)


def test_sentence_transformers(bert):
    assert_close(*ours_and_theirs(embed, bert))


def generate(model_class, folder, prompt, options):
    """The tokens and logits of greedy search and of beams, without IO binding and with it."""
    model, runs = model_class.from_pretrained(folder, **options), []
    for model.use_io_binding in (False, True):
        for beams in (1, 3):
            run = model.generate(
                **prompt,
                num_beams=beams,
                min_new_tokens=6,
                max_new_tokens=6,
                return_dict_in_generate=True,
                output_logits=True,
            )
            runs.append((run.sequences.tolist(), torch.stack(run.logits).numpy()))
    return runs


def assert_generates_the_same(model_class, folder, prompt, **options):
    ours, theirs = ours_and_theirs(generate, model_class, folder, prompt, options)
    for (tokens, logits), (their_tokens, their_logits) in zip(ours, theirs, strict=True):
        assert tokens == their_tokens
        assert_close(logits, their_logits, 1e-4)


def test_a_decoder(tmp_path):
    config = transformers.LlamaConfig(**TOKENS, **LAYERS, num_key_value_heads=2)
    exported(tmp_path, transformers.LlamaForCausalLM, config, "text-generation-with-past")
    assert_generates_the_same(optimum.ORTModelForCausalLM, tmp_path, TEXT)
    assert_streams_share_steps(tmp_path / "model.onnx")


def assert_streams_share_steps(path):
    def feed(stream, count):
        places = np.arange(stream.length, stream.length + count)[None]
        mask = np.ones((1, stream.length + count), np.int64)
        return {"input_ids": places * 7 % 64, "position_ids": places, "attention_mask": mask}

    remarks = tw.explain(path, state="auto").remarks
    assert [x.status for x in remarks if x.pass_name == "streams"] == ["applied"]
    model = tw.compile(path, state="auto")
    streams, twins = ([model.stream() for _ in range(3)] for _ in range(2))
    for counts in (1, 5, 130), (1, 1, 1), (9, 1, 2):
        results = model.run_streams(streams, list(map(feed, streams, counts)))
        for result, twin, count in zip(results, twins, counts, strict=True):
            np.testing.assert_array_equal(result["logits"], twin.run(feed(twin, count))["logits"])
        streams = [stream.copy() for stream in streams]


@pytest.fixture(scope="module")
def t5(tmp_path_factory):
    sizes = {"d_model": 32, "d_kv": 8, "d_ff": 64, "num_layers": 2, "num_heads": 4}
    config = transformers.T5Config(**TOKENS, **sizes, decoder_start_token_id=0)
    folder, model_class = tmp_path_factory.mktemp("t5"), transformers.T5ForConditionalGeneration
    return exported(folder, model_class, config, "text2text-generation-with-past")


def test_t5_with_a_merged_decoder(t5):
    assert_generates_the_same(optimum.ORTModelForSeq2SeqLM, t5, TEXT, use_merged=True)


def test_a_merged_decoder_as_a_stream(t5):
    heard, ids, order = weights(2, 5, 32), IDS.numpy(), [1, 1, 0]

    def feed(items, tokens):
        mask = TEXT["attention_mask"].numpy()[items]
        encoded = {"encoder_hidden_states": heard[items], "encoder_attention_mask": mask}
        return {"input_ids": ids[items][:, tokens], **encoded}

    stream = tw.compile(t5 / "decoder_model_merged.onnx", state="auto").stream()
    assert all(bool(x.room) == ("decoder" in x.input) for x in stream._plan.states)
    stream.run({**feed([0, 1], [0, 1]), "use_cache_branch": [False]})
    stream.run({**feed([0, 1], [2]), "use_cache_branch": [True]})
    stream.select(order)
    stream.truncate(2)
    logits = stream.run({**feed(order, [4]), "use_cache_branch": [True]})["logits"]
    whole = onnxruntime.InferenceSession(t5 / "decoder_model.onnx")
    assert_close(logits, whole.run(["logits"], feed(order, [0, 1, 4]))[0][:, -1:], 1e-4)
    assert stream.length == 3


def test_whisper_with_a_merged_decoder(tmp_path):
    sizes = {"layers": 2, "attention_heads": 4, "ffn_dim": 64}
    config = transformers.WhisperConfig(
        **TOKENS,
        **{f"{half}_{name}": n for half in ("encoder", "decoder") for name, n in sizes.items()},
        d_model=32,
        num_mel_bins=8,
        max_source_positions=1500,
        decoder_start_token_id=1,
        begin_suppress_tokens=None,
        init_std=0.3,
    )
    model_class = transformers.WhisperForConditionalGeneration
    exported(tmp_path, model_class, config, "automatic-speech-recognition-with-past")
    assert_generates_the_same(optimum.ORTModelForSpeechSeq2Seq, tmp_path, SOUND, use_merged=True)
