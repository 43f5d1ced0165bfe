"""Tokens a second of SmolLM2 beside llama.cpp, on the same GGUF file, and a process each.

python -m benchmarks.decode [135M 360M 1B] [--files Q4_K_M Q8_0 Q4_0 int4] [--threads N]
python -m benchmarks.decode 135M --streams 8 [--files checkpoint Q4_0]

`int4` is the ONNX file that ONNX Runtime GenAI's model builder writes, and is timed beside GenAI.
`--streams` times so many streams of different lengths in one step, beside one of them alone.
`checkpoint` is the Transformers folder, at `precision=4`.
Build llama.cpp for this CPU: pip install --no-binary :all: llama-cpp-python
"""

import argparse
import multiprocessing
import statistics
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack

import numpy as np

import tilewright as tw
from benchmarks.fetch_models import fetch
from benchmarks.gguf_files import gguf_file, repo_of
from tilewright.language.sources import local_path
from tilewright.timing.contest import PAUSE
from tilewright.timing.limits import peak_bandwidth

PROMPT, CONTEXT, STEPS = 128, 1024, 32
TOKENS = np.random.default_rng(0).integers(1000, 20000, CONTEXT + STEPS)


def built_by_genai(size):
    def build(path):
        builder = [sys.executable, "-m", "onnxruntime_genai.models.builder", "-m", repo_of(size)]
        options = ["-p", "int4", "-e", "cpu", "--extra_options", "hf_token=false"]
        subprocess.run(
            [*builder, "-o", path.parent, "-c", path.parent / "cache", *options], check=True
        )

    return fetch(f"smollm2-{size}-int4", make=build)


class Tilewright:
    def __init__(self, path, threads):
        options = {"precision": 8, "outputs": ["logits[:, -1]"], "state": "auto"}
        self.stream = tw.compile(path, threads=threads, **options).stream()
        self.has_mask = path.suffix == ".onnx"

    def reset(self):
        self.stream.reset()
        self.length = 0

    def read(self, tokens):
        self.length += len(tokens)
        mask = {"attention_mask": np.ones((1, self.length), np.int64)} if self.has_mask else {}
        return self.stream.run({"input_ids": tokens[None], **mask})["logits"][0]


class GenAI:
    def __init__(self, path, threads):
        import onnxruntime_genai as genai

        config = genai.Config(str(path.parent))
        options = f'{{"intra_op_num_threads": {threads}}}'
        config.overlay(f'{{"model": {{"decoder": {{"session_options": {options}}}}}}}')
        self.genai, self.model = genai, genai.Model(config)

    def reset(self):
        parameters = self.genai.GeneratorParams(self.model)
        parameters.set_search_options(max_length=len(TOKENS) + 1)
        self.generator = self.genai.Generator(self.model, parameters)

    def read(self, tokens):
        self.generator.append_tokens(tokens)


class LlamaCpp:
    """Its C interface, so that Python adds nothing."""

    flash_attention = 1

    def __init__(self, path, threads):
        import llama_cpp
        from llama_cpp._logger import set_verbose

        set_verbose(False)
        model = llama_cpp.llama_model_load_from_file(
            bytes(path), llama_cpp.llama_model_default_params()
        )
        options = llama_cpp.llama_context_default_params()
        options.n_ctx, options.n_threads, options.n_threads_batch = 2048, threads, threads
        options.flash_attn_type = self.flash_attention
        self.api, self.context = llama_cpp, llama_cpp.llama_init_from_model(model, options)

    def reset(self):
        self.api.llama_memory_clear(self.api.llama_get_memory(self.context), False)

    def read(self, tokens):
        array = (self.api.llama_token * len(tokens))(*tokens)
        if self.api.llama_decode(self.context, self.api.llama_batch_get_one(array, len(tokens))):
            raise SystemExit("llama.cpp has failed")
        self.api.llama_synchronize(self.context)


class PlainLlamaCpp(LlamaCpp):
    """Which kind of attention is faster depends on the CPU and on the length."""

    flash_attention = 0


_engine = []


def start(engine, path, threads):
    _engine.append(engine(path, threads))
    one_round()


def one_round():
    """Tokens a second: of a prompt, after it, and after a long context."""
    (engine,) = _engine

    def seconds(first, count):
        before = time.perf_counter()
        engine.read(TOKENS[first : first + count])
        return time.perf_counter() - before

    def steps(first):
        return 1 / statistics.median(seconds(first + i, 1) for i in range(STEPS))

    engine.reset()
    rates = [PROMPT / seconds(0, PROMPT), steps(PROMPT)]
    seconds(PROMPT + STEPS, CONTEXT - PROMPT - STEPS)
    return [*rates, steps(CONTEXT)]


def measure(size, kind, arguments):
    is_onnx = kind == "int4"
    path = built_by_genai(size) if is_onnx else gguf_file(size, kind)
    with ExitStack() as stack:
        fresh, turns = multiprocessing.get_context("spawn"), []
        for engine in [Tilewright, GenAI] if is_onnx else [Tilewright, LlamaCpp, PlainLlamaCpp]:
            turns.append((stack.enter_context(ProcessPoolExecutor(1, fresh)), []))
            turns[-1][0].submit(start, engine, path, arguments.threads).result()
        for number in range(arguments.rounds):
            for process, rates in turns[:: -1 if number % 2 else 1]:
                time.sleep(PAUSE)
                rates.append(process.submit(one_round).result())
    ours, *peers = (np.array(rates) for _, rates in turns)
    stored = sum(x.stat().st_size for x in path.parent.glob("model.*"))
    bandwidth = peak_bandwidth(arguments.threads)
    for i, case in enumerate([f"a prompt of {PROMPT}", f"after {PROMPT}", f"after {CONTEXT}"]):
        best = max(peers, key=lambda x: np.median(x[:, i]))
        rates = [np.median(x[:, i]) for x in (ours, best)]
        speed, share = np.median(ours[:, i] / best[:, i]), stored * rates[0] / bandwidth
        cells = [f"{size} {kind}, {case}", *(f"{x:.1f}" for x in rates), f"{speed:.2f}×"]
        print("|", " | ".join([*cells, f"{share:.0%}" if i else ""]), "|", flush=True)


def measure_streams(size, kind, arguments):
    """The streams hold from 32 to 256 tokens. Each has a twin that runs alone, and must agree."""
    if kind == "checkpoint":
        path, precision = local_path(repo_of(size)), 4
    else:
        path, precision = built_by_genai(size) if kind == "int4" else gguf_file(size, kind), 8
    options = {"precision": precision, "outputs": ["logits[:, -1]"], "state": "auto"}
    model = tw.compile(path, threads=arguments.threads, **options)

    def feed(stream, tokens):
        mask = np.ones((1, stream.length + len(tokens)), np.int64)
        return {"input_ids": tokens[None], **({"attention_mask": mask} if kind == "int4" else {})}

    def timed(step):
        """The median seconds of a step, and each step's logits."""
        seconds, logits = [], []
        for number in range(STEPS):
            before = time.perf_counter()
            logits.append(step(TOKENS[number : number + 1]))
            seconds.append(time.perf_counter() - before)
        return statistics.median(seconds), np.array(logits)

    def together(tokens):
        return [x["logits"] for x in model.run_streams(streams, [feed(x, tokens) for x in streams])]

    lengths = np.linspace(32, 256, arguments.streams).astype(int).tolist()
    streams, twins = ([model.stream() for _ in lengths] for _ in range(2))
    prompts = [TOKENS[length : 2 * length] for length in lengths]
    model.run_streams(streams, list(map(feed, streams, prompts)))
    for twin, prompt in zip(twins, prompts, strict=True):
        twin.run(feed(twin, prompt))
    rates = []
    for _ in range(arguments.rounds):
        shared, logits = timed(together)
        alone = [timed(lambda tokens, x=x: x.run(feed(x, tokens))["logits"]) for x in twins]
        if not all(np.array_equal(logits[:, i], own) for i, (_, own) in enumerate(alone)):
            raise SystemExit("a stream's logits differ from those of its run alone")
        rates.append([len(streams) / shared, 1 / statistics.mean(x for x, _ in alone)])
        for stream, length in zip([*streams, *twins], lengths * 2, strict=True):
            stream.truncate(length)
    cells = [f"{size} {kind}", *(f"{x:.1f}" for x in np.median(rates, 0))]
    print("|", " | ".join([*cells, f"{statistics.median(x / y for x, y in rates):.2f}×"]), "|")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sizes", nargs="*", default=["135M", "1B"])
    parser.add_argument("--files", nargs="+", default=["Q4_K_M", "Q8_0"])
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--streams", type=int)
    arguments = parser.parse_args()
    headings = ["tokens a second", "Tilewright", "peer", "speed", "weights, of memory bandwidth"]
    if arguments.streams:
        headings = ["tokens a second", f"{arguments.streams} streams", "one", "speed"]
    print("|", " | ".join(headings), "|\n" + "|---" * len(headings) + "|")
    for size in arguments.sizes:
        for kind in arguments.files:
            (measure_streams if arguments.streams else measure)(size, kind, arguments)


if __name__ == "__main__":
    main()
