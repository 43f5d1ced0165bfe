"""The example that runs Whisper, which needs `transformers` to be imported."""

import runpy
from pathlib import Path

import numpy as np

RATE = 16000


def test_long_sound_is_cut_at_its_pauses_and_none_is_dropped():
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "transcribe.py"))
    sound = np.random.default_rng(0).uniform(-1, 1, 70 * RATE)
    for second in 24, 52:
        sound[second * RATE : (second + 1) * RATE] = 0
    pieces = list(example["pieces"](sound))
    np.testing.assert_array_equal(np.concatenate(pieces), sound)
    assert (np.cumsum([len(piece) for piece in pieces]) // RATE).tolist() == [24, 52, 70]
