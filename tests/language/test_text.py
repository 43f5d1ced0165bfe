"""Sampling, stop strings, and the tokenizers that GGUF files describe."""

import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer

import tilewright as tw
from tilewright.language.gguf_tokenizer import tokenizer_of
from tilewright.language.sampling import Sampler
from tilewright.language.text import until_stop
from tilewright.language.vocabulary import Vocabulary


@pytest.mark.parametrize(
    ("temperature", "top_p", "top_k", "odds"),
    [
        (1, 1, None, [1, 4, 2, 3]),
        (0.5, 1, None, [1, 16, 4, 9]),
        (1, 1, 3, [0, 4, 2, 3]),
        (1, 0.75, None, [0, 4, 2, 3]),
        (1, 0.75, 3, [0, 4, 0, 3]),
        (1, 1e-9, None, [0, 1, 0, 0]),
        (1e-300, 1, 9, [0, 1, 0, 0]),
    ],
)
def test_how_often_each_token_is_drawn(temperature, top_p, top_k, odds):
    sampler, logits = Sampler(None, temperature, top_p, top_k, 0), np.log(np.float32([1, 4, 2, 3]))
    shares = np.bincount([sampler.choose(logits + 90) for _ in range(2000)], minlength=4) / 2000
    assert np.array_equal(shares > 0, np.array(odds) > 0)
    np.testing.assert_allclose(shares, np.divide(odds, sum(odds)), atol=0.035)  # Three deviations.


def test_logits_that_are_not_finite():
    with pytest.raises(tw.Error, match="not finite"):
        Sampler(None, 0, 1, None, None).choose(np.float32([1, np.nan]))


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(st.text("abc", max_size=3)), st.text("abc", min_size=1, max_size=4))
def test_text_ends_before_a_stop_string_however_it_is_cut(pieces, stop):
    assert "".join(until_stop(pieces, [stop])) == "".join(pieces).partition(stop)[0]


def test_only_what_may_begin_a_stop_string_is_held_back():
    assert list(until_stop(["a<", "b", "c<", "/", "d"], ["</d", "zz"])) == ["a", "<b", "c"]


def keys_of(architecture="llama", **keys):
    named = {f"tokenizer.ggml.{name}": x for name, x in keys.items()}
    return {"general.architecture": architecture, **named}


def sentencepiece(architecture="llama", **keys):
    scores = {"<s>": 0, "<|end|>": 0, "<0xC3>": 0, "<0xB1>": 0, "▁": -9, "a": -9, "b": -9, "c": -9}
    scores |= {"ab": -2, "bc": -1, "▁a": -3, "▁ab": -4}
    keys |= {"tokens": list(scores), "scores": list(scores.values()), "bos_token_id": 0}
    kinds = [3, 3, 6, 6] + [1] * 8
    return tokenizer_of(keys_of(architecture, model="llama", token_type=kinds, **keys))


@pytest.mark.parametrize(
    ("keys", "text", "tokens"),
    [
        ({}, "abc ab", "<s> ▁a bc ▁ab"),
        ({}, "ñ<|end|> a", "<s> ▁ <0xC3> <0xB1> <|end|> ▁ ▁a"),
        ({"architecture": "phi3"}, "<|end|>\n a", "<s> <|end|> ▁a"),
        ({"add_space_prefix": False, "add_bos_token": False}, "abc", "a bc"),
    ],
)
def test_sentencepiece_merges_by_score(keys, text, tokens):
    tokenizer = sentencepiece(**keys)
    assert [tokenizer.id_to_token(x) for x in tokenizer.encode(text).ids] == tokens.split()


def test_a_continuation_keeps_the_space_that_a_text_would_lose():
    vocabulary = Vocabulary(sentencepiece(), "", {}, frozenset())
    tokens = vocabulary.encode("ab añ")
    assert list(vocabulary.pieces(tokens)) == ["ab", " a", "ñ"]
    assert list(vocabulary.pieces(tokens[1:-1], before=tokens[:1])) == [" a"]


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("gpt-2", "I|'|M|Ġ12345|ĠaB|!|Ċ"),
        ("smollm", "I|'|M|Ġ|1|2|3|4|5|ĠaB|!|Ċ"),
        ("qwen2", "I|'M|Ġ|1|2|3|4|5|ĠaB|!Ċ"),
        ("llama-bpe", "I|'M|Ġ|123|45|ĠaB|!Ċ"),
        ("tekken", "I|'M|Ġ|1|2|3|4|5|Ġa|B|!Ċ"),
        ("gpt-4o", "I'M|Ġ|123|45|Ġa|B|!Ċ"),
    ],
)
def test_words(name, words):
    keys = keys_of(model="gpt2", pre=name, tokens=["a"], merges=[], bos_token_id=0)
    found = tokenizer_of(keys).pre_tokenizer.pre_tokenize_str("I'M 12345 aB!\n")
    assert [word for word, _ in found] == words.split("|")


def test_an_unknown_tokenizer_is_refused_by_name():
    for keys in ({"model": "bert"}, {"model": "gpt2", "pre": "bert"}):
        with pytest.raises(tw.UnsupportedError, match="'bert' is not supported"):
            tokenizer_of(keys_of(tokens=["a"], **keys))


@pytest.mark.slow
def test_smollm2s_tokens_are_those_of_its_own_tokenizer():
    from huggingface_hub import hf_hub_download

    own = Tokenizer.from_file(
        hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", "tokenizer.json")
    )
    tokens = list(map(own.id_to_token, range(own.get_vocab_size())))
    kinds = [1 + 2 * (i < len(own.get_added_tokens_decoder())) for i in range(len(tokens))]
    merges = list(map(" ".join, json.loads(own.to_str())["model"]["merges"]))
    keys = keys_of(model="gpt2", pre="smollm", tokens=tokens, token_type=kinds, merges=merges)
    pages = (Path(__file__).parents[2] / "docs").glob("*.md")
    text = "<|im_end|>".join(page.read_text("utf-8") for page in pages)
    assert tokenizer_of(keys).encode(text).ids == own.encode(text).ids
