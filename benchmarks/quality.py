"""What each `precision` costs in quality, on the prose of Python's language reference.

python -m benchmarks.quality [files] [precisions] [neighbours]

files       SmolLM2-135M's perplexity on each GGUF file at `precision=8`, beside llama.cpp's
precisions  its perplexity and its saved size at each `precision`, from its Transformers folder
neighbours  how many of each sentence's ten nearest neighbours stay the same under MiniLM

`files` needs llama.cpp's `llama-perplexity` on the path.
"""

import re
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import tilewright as tw
from benchmarks.feeds import sentences, tokens
from benchmarks.fetch_models import fetch
from benchmarks.gguf_files import gguf_file, repo_of
from tilewright.options import PRECISIONS

NEIGHBOURS = 10
PASSAGES, LENGTH = 4, 512


def our_perplexity(model):
    """As llama.cpp measures it: on the second half of each passage."""
    losses, half = [], LENGTH // 2
    for ids in tokens("smollm2", (1, PASSAGES * LENGTH)).reshape(PASSAGES, LENGTH):
        logits = model.stream().run({"input_ids": ids[None]})["logits"][0, half:-1]
        sums = np.exp(logits).sum(1, dtype=float)
        losses.append(np.log(sums) - logits[np.arange(len(logits)), ids[half + 1 :]])
    return np.exp(np.mean(losses))


def their_perplexity(path):
    with tempfile.TemporaryDirectory() as folder:
        (text := Path(folder, "text")).write_text(" ".join(sentences()))
        sizes = ["-c", f"{LENGTH}", "-b", f"{LENGTH}", "--chunks", f"{PASSAGES}", "-t", "1"]
        command = ["llama-perplexity", "-m", path, "-f", text, "--no-warmup", *sizes]
        done = subprocess.run(command, check=True, capture_output=True, text=True)
    return float(re.search(r"PPL = ([\d.]+)", done.stdout + done.stderr)[1])


def of_files():
    print("| file | MiB | perplexity | llama.cpp's |\n|---|---|---|---|")
    for kind in ("Q8_0", "Q4_K_M", "Q4_0"):
        path = gguf_file("135M", kind)
        ours = our_perplexity(tw.compile(path, precision=8))
        theirs = their_perplexity(path)
        size = path.stat().st_size / 2**20
        print(f"| {kind} | {size:.0f} | {ours:.2f} | {theirs:.2f} |", flush=True)


def of_precisions():
    print("| precision | MiB | perplexity |\n|---|---|---|")
    paths = [hf_hub_download(repo_of("135M"), x) for x in ("config.json", "model.safetensors")]
    for precision in PRECISIONS:
        model = tw.compile(Path(paths[0]).parent, precision=precision)
        with tempfile.TemporaryDirectory() as folder:
            model.save(saved := Path(folder, "model.tw"))
            size = saved.stat().st_size / 2**20
        print(f"| {precision} | {size:.0f} | {our_perplexity(model):.2f} |", flush=True)


def neighbours(precision):
    tokenizer = Tokenizer.from_file(
        hf_hub_download("google-bert/bert-base-uncased", "tokenizer.json")
    )
    model, vectors = tw.compile(fetch("minilm"), precision=precision), []
    for encoded in tokenizer.encode_batch(sentences()):
        ids = np.array([encoded.ids])
        mean = model(ids, np.ones_like(ids), np.zeros_like(ids))[0].mean(0)
        vectors.append(mean / np.linalg.norm(mean))
    closest = np.argsort(-np.inner(vectors, vectors), axis=1)
    return [set(row[1 : 1 + NEIGHBOURS]) for row in closest]


def of_neighbours():
    print(f"| precision | neighbours kept, of {len(sentences())} sentences |\n|---|---|")
    exact = neighbours(None)
    for precision in PRECISIONS:
        kept = np.mean([len(a & b) for a, b in zip(exact, neighbours(precision), strict=True)])
        print(f"| {precision} | {kept / NEIGHBOURS:.1%} |", flush=True)


if __name__ == "__main__":
    tables = {"files": of_files, "precisions": of_precisions, "neighbours": of_neighbours}
    for name in sys.argv[1:] or tables:
        tables[name]()
