"""Transcribes English speech with Whisper tiny, in pieces of up to 30 seconds.

    python examples/transcribe.py speech.wav

The file holds one channel of 16-bit samples at 16 kHz. This needs `torch` and `transformers`, and
the first run takes a minute to export the encoder and one step of the decoder to ONNX.
"""

import argparse
import tempfile
import wave
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from platformdirs import user_cache_path
from transformers import (
    DynamicCache,
    EncoderDecoderCache,
    WhisperForConditionalGeneration,
    WhisperProcessor,
)

import tilewright as tw

REPO = "openai/whisper-tiny"
HOME = user_cache_path("tilewright-models") / "whisper-steps"
LAYERS, HEADS, HEAD_SIZE, RATE, MOST_TOKENS = 4, 6, 64, 16000, 440
LONGEST_PIECE, SHORTEST_PIECE, PAUSE = 30 * RATE, 20 * RATE, RATE // 5
PARTS = [f"{layer}.{part}" for layer in range(LAYERS) for part in ("key", "value")]
PROMPT = ["<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"]


class Encoder(torch.nn.Module):
    """Gives the keys and values through which each layer of the decoder hears the sound."""

    def __init__(self, whisper: Any) -> None:
        super().__init__()
        self.model = whisper.model

    def forward(self, features: Any) -> list[Any]:
        sound = self.model.encoder(features)[0]
        attentions = [layer.encoder_attn for layer in self.model.decoder.layers]
        projected = [project(sound) for x in attentions for project in (x.k_proj, x.v_proj)]
        return [x.unflatten(2, (HEADS, HEAD_SIZE)).transpose(1, 2) for x in projected]


class Step(torch.nn.Module):
    def __init__(self, whisper: Any) -> None:
        super().__init__()
        self.whisper = whisper

    def forward(self, ids: Any, heard: list[Any], past: list[Any]) -> Any:
        own, other = (DynamicCache(zip(x[::2], x[1::2], strict=True)) for x in (past, heard))
        unused = (torch.zeros(1, 1, HEADS * HEAD_SIZE),)
        cache = EncoderDecoderCache(own, other)
        logits = self.whisper(decoder_input_ids=ids, encoder_outputs=unused, past_key_values=cache)[
            0
        ]
        return logits, *(x for layer in own.layers for x in (layer.keys, layer.values))


def export(folder: Path) -> None:
    whisper = WhisperForConditionalGeneration.from_pretrained(REPO, dtype=torch.float32).eval()
    heard, past, present = ([f"{x}.{part}" for part in PARTS] for x in ("heard", "past", "present"))
    encoder, features = Encoder(whisper).eval(), (torch.zeros(1, 80, 3000),)
    torch.onnx.export(encoder, features, folder / "encoder.onnx", output_names=heard, verbose=False)
    caches = ([torch.zeros(1, HEADS, length, HEAD_SIZE) for _ in PARTS] for length in (1500, 5))
    torch.onnx.export(
        Step(whisper).eval(),
        (torch.arange(3)[None], *caches),
        folder / "step.onnx",
        input_names=["ids", *heard, *past],
        output_names=["logits", *present],
        dynamic_shapes=({1: "length"}, [None] * len(PARTS), [{2: "past"}] * len(PARTS)),
        verbose=False,
    )


def pieces(samples: Any) -> Iterator[Any]:
    """All of the sound. Whisper hears 30 seconds at a time, so it is cut where it is quietest."""
    while len(samples) > LONGEST_PIECE:
        loudness = np.square(samples[SHORTEST_PIECE:LONGEST_PIECE]).reshape(-1, PAUSE).sum(1)
        end = SHORTEST_PIECE + int(loudness.argmin()) * PAUSE + PAUSE // 2
        yield samples[:end]
        samples = samples[end:]
    yield samples


def main() -> None:
    parser = argparse.ArgumentParser(description="Transcribes speech with Whisper tiny.")
    parser.add_argument("file", help="a .wav file")
    with wave.open(parser.parse_args().file) as file:
        if file.getparams()[:3] != (1, 2, RATE):
            parser.error("the file must hold one channel of 16-bit samples at 16 kHz")
        samples = np.frombuffer(file.readframes(file.getnframes()), np.int16) / 2**15
    if not HOME.exists():
        HOME.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=HOME.parent) as scratch:
            (staged := Path(scratch, HOME.name)).mkdir()
            export(staged)
            staged.rename(HOME)

    processor = WhisperProcessor.from_pretrained(REPO)
    encoder = tw.compile(HOME / "encoder.onnx", precision=16)
    step = tw.compile(HOME / "step.onnx", precision=16, outputs=["logits[:, -1]"], state="auto")
    for piece in pieces(samples):
        features = processor(piece, sampling_rate=RATE, return_tensors="np")["input_features"]
        heard = encoder.run({"features": features})
        stream, tokens = step.stream(), processor.tokenizer.convert_tokens_to_ids(PROMPT)
        while tokens[-1] != processor.tokenizer.eos_token_id and len(tokens) < MOST_TOKENS:
            logits = stream.run({"ids": np.array([tokens[stream.length :]]), **heard})["logits"]
            tokens.append(int(logits.argmax()))
        print(processor.decode(tokens, skip_special_tokens=True).strip(), flush=True)


if __name__ == "__main__":
    main()
