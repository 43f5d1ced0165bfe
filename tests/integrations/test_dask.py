"""The Dask example, on a cluster of two processes."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from tests.support import assert_close

EXAMPLE = Path(__file__).parents[2] / "examples" / "dask_embeddings.py"
REPOSITORY = "Xenova/all-MiniLM-L6-v2"


@pytest.mark.slow
def test_two_workers_embed_a_corpus_in_order(tmp_path):
    pytest.importorskip("distributed")
    texts = [f"Parcel {n} is {'very ' * (n % 5)}late." for n in range(70)]
    (tmp_path / "corpus.txt").write_text("\n".join(texts))
    subprocess.run([sys.executable, EXAMPLE, "corpus.txt", "vectors.npy"], cwd=tmp_path, check=True)
    vectors = np.load(tmp_path / "vectors.npy")
    assert len(vectors) == len(texts)

    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
    tokenizer.no_padding()
    peer = onnxruntime.InferenceSession(hf_hub_download(REPOSITORY, "onnx/model.onnx"))
    for row in (0, 31, 32, 69):
        ids = np.array([tokenizer.encode(texts[row]).ids])
        feed = {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
        mean = peer.run(None, feed)[0][0].mean(axis=0)
        assert_close(vectors[row], mean / np.linalg.norm(mean), 1e-4)
