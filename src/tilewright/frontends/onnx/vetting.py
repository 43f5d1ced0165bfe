"""What is asked of a model before another engine may see it."""

import os
from contextlib import suppress
from pathlib import Path

import onnx
from onnx.shape_inference import InferenceError

from tilewright.errors import UnsupportedError
from tilewright.frontends import Source, check_source
from tilewright.frontends.common.errors import located
from tilewright.frontends.onnx.files import ModelFile, contents_of, tensors_of


def require_intact(source: Source, folder: str | None, is_data_given: bool) -> list[Path]:
    """Refuses a damaged or unsafe model, and gives its files. External data may be in memory."""
    check_source(source)
    own = [Path(source)] if isinstance(source, str) else []
    # It looks for a model's data beside the model, or for that of bytes in the working folder.
    file = ModelFile(source, folder or (os.getcwd() if is_data_given and not own else None))
    with located(file.label), suppress(UnsupportedError):
        if folder and own:
            ModelFile(source).load()
        for tensor in tensors_of(*contents_of(file.load())):
            with located(f"tensor '{tensor.name}'"), suppress(UnsupportedError):
                if tensor.data_location != tensor.EXTERNAL or not is_data_given:
                    file.array(tensor)
    return [*own, *file.data_paths.values()]


def passes_checker(source: Source) -> bool:
    try:
        onnx.checker.check_model(source, full_check=True)
    except (onnx.checker.ValidationError, InferenceError, ValueError, RuntimeError):
        return False
    return True
