"""Files of every format version keep loading. Add to `saved/`, and never regenerate it."""

import sys
from pathlib import Path

import numpy as np
import pytest

import tilewright as tw
from tilewright.runtime import cpu

FILES = sorted((Path(__file__).parent / "saved").glob(f"*-{cpu.host_architecture()}-*.tw"))


@pytest.mark.skipif(sys.platform != "linux", reason="the files hold code for Linux")
@pytest.mark.parametrize("path", FILES, ids=lambda path: path.stem)
def test_an_old_file_runs(path):
    model = tw.load(path)
    assert model.metadata == {"made": "version 1"}
    assert model.inputs == (tw.TensorSpec("ids", np.dtype(np.int64), ("n",)),)
    assert model([2, 0]).tolist() == [[11, 12], [3, 4]]
    with pytest.raises(tw.InputError, match="out of range at node 'lookup'"):
        model([3])
