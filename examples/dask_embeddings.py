"""Embeds a corpus with MiniLM across a Dask cluster.

pip install "dask[distributed]" huggingface_hub tokenizers
python examples/dask_embeddings.py corpus.txt vectors.npy [--scheduler tcp://HOST:8786]

The corpus has one text a line. The model is compiled once, here, and travels to the workers by
pickle. Without a scheduler, two workers start on this machine.
"""

import argparse
from contextlib import nullcontext
from pathlib import Path

import numpy as np
from distributed import Client, LocalCluster
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import tilewright as tw

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
BATCH = 32


def embed(feed, model):
    """Runs on a worker: the mean of each text's tokens, as a unit vector."""
    totals = np.einsum("btd,bt->bd", model.run(feed)["last_hidden_state"], feed["attention_mask"])
    return (totals / np.linalg.norm(totals, axis=1, keepdims=True)).astype(np.float32)


def feeds(tokenizer, texts):
    tokenizer.enable_padding()
    for start in range(0, len(texts), BATCH):
        encoded = tokenizer.encode_batch(texts[start : start + BATCH])
        fields = np.array([(x.ids, x.attention_mask, x.type_ids) for x in encoded]).swapaxes(0, 1)
        yield dict(zip(("input_ids", "attention_mask", "token_type_ids"), fields, strict=True))


def embed_corpus(client, model, tokenizer, texts):
    """One row for each text, in order."""
    everywhere = client.scatter(model, broadcast=True, hash=False)
    batches = client.map(embed, list(feeds(tokenizer, texts)), model=everywhere)
    return np.concatenate(client.gather(batches))


def local_cluster():
    """Two workers that only this machine can reach, with no dashboard."""
    return LocalCluster(
        n_workers=2,
        threads_per_worker=1,
        host="127.0.0.1",
        dashboard_address=None,
        scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("corpus", type=Path)
    parser.add_argument("output", type=Path)
    parser.add_argument("--scheduler", help="the address of a running cluster")
    parser.add_argument("--target", default="host", help="one that every worker can run")
    arguments = parser.parse_args()
    texts = arguments.corpus.read_text("utf-8").splitlines()
    if not texts:
        parser.error(f"{arguments.corpus} is empty")
    # Dask gives each core a task of its own, so a run needs no more threads than that one.
    source = hf_hub_download(REPOSITORY, "onnx/model.onnx")
    model = tw.compile(source, target=arguments.target, threads=1, skip_padding=True)
    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
    with (
        nullcontext(arguments.scheduler) if arguments.scheduler else local_cluster() as cluster,
        Client(cluster) as client,
    ):
        np.save(arguments.output, embed_corpus(client, model, tokenizer, texts))
    print(f"Embedded {len(texts)} texts into {arguments.output}")


if __name__ == "__main__":
    main()
