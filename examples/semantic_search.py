"""Ranks sentences by how close their meaning is to a query, with MiniLM.

pip install huggingface_hub tokenizers
python examples/semantic_search.py "How do I get my money back?"
"""

import sys

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import tilewright as tw

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
SENTENCES = [
    "Refunds reach your card within five working days.",
    "The night train to Vienna leaves from platform four.",
    "Knead the dough for ten minutes, then let it rise.",
    "A compiler turns a program into machine code.",
    "Reset your password from the sign-in page.",
    "Heavy rain is expected along the coast tomorrow.",
]


def embed(model, tokenizer, texts):
    """One unit vector for each text: the mean of its tokens' vectors."""
    encoded = tokenizer.encode_batch(texts)
    ids = np.array([item.ids for item in encoded])
    mask = np.array([item.attention_mask for item in encoded])
    feed = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
    vectors = model.run(feed)["last_hidden_state"].sum(axis=1)  # Padding has zeros.
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def main(query="How do I get my money back?"):
    model = tw.compile(hf_hub_download(REPOSITORY, "onnx/model.onnx"), skip_padding=True)
    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
    tokenizer.enable_padding()
    scores = embed(model, tokenizer, SENTENCES) @ embed(model, tokenizer, [query])[0]
    for score, sentence in sorted(zip(scores, SENTENCES, strict=True), reverse=True):
        print(f"{score:6.3f}  {sentence}")


if __name__ == "__main__":
    main(*sys.argv[1:2])
