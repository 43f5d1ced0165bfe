"""Measure what padding costs: in MiniLM alone, and through sentence-transformers.

python -m benchmarks.padding [batches] [embedding] [reranking] [--threads 2] [--rounds 5]

The last two need the packages of tests/libraries/requirements.txt.
"""

import argparse
import multiprocessing
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import partial

import numpy as np

import tilewright as tw
from benchmarks.fetch_models import fetch
from tilewright.timing.contest import PAUSE, time_calls

LENGTHS = (7, 9, 10, 12, 14, 15, 17, 19, 22, 24, 27, 31, 38, 47, 60, 96)
"""As many tokens as 16 texts of 28."""

SENTENCE = "the river runs past an old mill where people still come to buy bread and talk"
QUESTION = "where is bread sold"
LIBRARY_MODELS = {
    "embedding": ("SentenceTransformer", "sentence-transformers/all-MiniLM-L6-v2"),
    "reranking": ("CrossEncoder", "cross-encoder/ms-marco-MiniLM-L6-v2"),
}


def in_turns(turns, rounds):
    """The median seconds of each. Short turns spread a noisy machine's moods evenly."""
    times = {name: [] for name in turns}
    for _ in range(rounds):
        for name, turn in turns.items():
            time.sleep(PAUSE)
            times[name].append(turn())
    return {name: statistics.median(x) for name, x in times.items()}


def tokens(lengths):
    mask = (np.arange(max(lengths)) < np.array(lengths)[:, None]).astype(np.int64)
    ids = np.random.default_rng(0).integers(1000, 20000, mask.shape) * mask
    return {"input_ids": ids, "attention_mask": mask, "token_type_ids": 0 * mask}


def batches(threads, rounds):
    plain, ragged = (
        tw.compile(fetch("minilm"), threads=threads, skip_padding=x) for x in (False, True)
    )
    padded = tokens(LENGTHS)
    (whole,), (skipped,) = (x.run(padded).values() for x in (plain, ragged))
    difference = np.abs(whole * padded["attention_mask"][..., None] - skipped).max()
    print(f"the real tokens differ by at most {difference:.1e}")
    feeds = {"16 of 7 to 96": padded}
    feeds |= {f"{n} of {m}": tokens([m] * n) for n, m in [(16, 28), (1, 16), (1, 128), (8, 128)]}
    turns = {
        (name, model): partial(time_calls, partial(model.run, feed), 0.1)
        for name, feed in feeds.items()
        for model in (plain, ragged)
    }
    seconds = in_turns(turns, rounds)
    for name in feeds:
        before, after = (seconds[name, model] * 1e3 for model in (plain, ragged))
        print(f"{name:>14} tokens: {before:6.1f} ms, and {after:6.1f} ms with skip_padding")


def library_model(task, source, **options):
    import sentence_transformers

    kind = getattr(sentence_transformers, LIBRARY_MODELS[task][0])
    return kind(str(source), backend="onnx", **options)


def export(task, destination):
    library_model(task, LIBRARY_MODELS[task][1]).save_pretrained(str(destination))


def texts():
    """32 of them, of which the longest makes a batch two thirds padding."""
    counts = np.maximum(np.array([*LENGTHS[:-1], *LENGTHS[2:-1], 70, 80, 85, 96]) - 2, 1)
    return [" ".join(np.random.default_rng(n).choice(SENTENCE.split(), n)) for n in counts]


_request = []
"""In an engine's process, the call that is timed."""


def _open(task, folder, threads, replaced):
    import onnxruntime
    import torch

    torch.set_num_threads(threads)
    if replaced:
        tw.replace_onnxruntime(skip_padding=task == "embedding", fallback=False)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    model = library_model(task, folder, model_kwargs={"session_options": options})
    if task == "embedding":
        items = texts()
        _request.append(partial(model.encode, items))
    else:
        # A question takes the place of some of each text's words.
        items = [(QUESTION, text.split(" ", len(QUESTION.split()))[-1]) for text in texts()]
        _request.append(partial(model.predict, items))
    mask = model.tokenizer(items, padding=True, return_tensors="np")["attention_mask"]
    return _request[0](), mask


def _take_turn():
    return time_calls(_request[0])


def through_library(task, threads, rounds):
    folder = fetch(f"minilm-{task}", make=partial(export, task), file="model")
    with ExitStack() as stack:
        fresh = multiprocessing.get_context("spawn")
        engines = [stack.enter_context(ProcessPoolExecutor(1, fresh)) for _ in range(2)]
        opened = [x.submit(_open, task, folder, threads, x is engines[0]) for x in engines]
        (ours, mask), (theirs, _) = (x.result() for x in opened)
        turns = {x: lambda x=x: x.submit(_take_turn).result() for x in engines}
        fast, slow = (x * 1e3 for x in in_turns(turns, rounds).values())
    print(
        f"{task} of {list(mask.shape)} tokens, {1 - mask.mean():.0%} padding: {fast:.1f} ms, "
        f"and {slow:.1f} ms with ONNX Runtime: {slow / fast:.2f}x. "
        f"They differ by at most {np.abs(ours - theirs).max():.1e}"
    )


def main():
    parts = {"batches": batches} | {x: partial(through_library, x) for x in LIBRARY_MODELS}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=", ".join(parts))
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    for name in arguments.parts or parts:
        parts[name](arguments.threads, arguments.rounds)


if __name__ == "__main__":
    main()
