"""Inputs for the benchmark's rows. Text and images are real, for their outliers."""

import pydoc_data.topics
import re
from functools import cache

import numpy as np
from huggingface_hub import hf_hub_download

TOKENIZERS = {
    "distilgpt2": "distilbert/distilgpt2",
    "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "mpnet": "sentence-transformers/all-mpnet-base-v2",
}
"""Every other model of text has BERT's vocabulary."""

MEANS, DEVIATIONS = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


@cache
def sentences():
    """The prose of Python's language reference, which every installation has."""
    text = " ".join(" ".join(pydoc_data.topics.topics.values()).split())
    return list(dict.fromkeys(re.findall(r"(?<=\. )[A-Z][a-z ,-]{50,200}\.", text)))


def tokens(name, shape, draw=0):
    from tokenizers import Tokenizer

    repo = TOKENIZERS.get(name, "google-bert/bert-base-uncased")
    tokenizer, (rows, length) = Tokenizer.from_file(hf_hub_download(repo, "tokenizer.json")), shape
    tokenizer.no_padding()
    tokenizer.enable_truncation(length)
    half = len(sentences()) // 2
    drawn = np.random.default_rng(draw).integers(half // 4, half, rows)
    starts = drawn if draw else np.linspace(0, half, rows, dtype=int)
    return np.array([tokenizer.encode(" ".join(sentences()[i:])).ids for i in starts], np.int64)


def photographs(shape, draw=0):
    """Those that scikit-image and scikit-learn ship, as ImageNet's classifiers take them."""
    from skimage import data, transform
    from sklearn.datasets import load_sample_images

    if draw:
        pool = [*load_sample_images().images, data.rocket(), data.stereo_motorcycle()[0]]
    else:
        pool = [data.chelsea(), data.astronaut(), data.coffee()]
    rng, images = np.random.default_rng(draw), []
    for item in range(shape[0]):
        photo = pool[(draw + item) % len(pool)]
        side = round(min(photo.shape[:2]) * rng.uniform(0.6, 1))
        top, left = (rng.integers(size - side + 1) for size in photo.shape[:2])
        images.append(transform.resize(photo[top : top + side, left : left + side], shape[2:]))
    return np.ascontiguousarray(np.moveaxis((np.array(images) - MEANS) / DEVIATIONS, 3, 1))


def make_feed(name, inputs, shape, draw=0):
    """`inputs` maps names to types. Draw 0 is measured, and others calibrate. Sound is noise."""
    rng = np.random.default_rng(draw)
    if name == "piper":  # Phonemes, spoken without the noise that would differ between engines.
        phonemes, lengths = rng.integers(14, 60, shape), np.full(shape[:1], shape[1])
        return {"input": phonemes, "input_lengths": lengths, "scales": np.float32([0, 1, 0])}

    def array(key, dtype):
        if dtype.kind == "f":
            return photographs(shape, draw) if len(shape) == 4 else rng.standard_normal(shape)
        return tokens(name, shape, draw) if key == "input_ids" else np.full(shape, "mask" in key)

    return {key: array(key, x.dtype).astype(x.dtype) for key, x in inputs.items()}
