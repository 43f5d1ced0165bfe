"""Language models that come as weights and a few numbers: GGUF files and Transformers' folders.

Each reader gives a `Decoder` and its `Weights`, from which `graph` writes the one kind of graph.
"""

from dataclasses import replace
from pathlib import Path

from tilewright.frontends.checkpoints.decoder import Decoder
from tilewright.frontends.checkpoints.files import Files
from tilewright.frontends.checkpoints.folder import read_folder
from tilewright.frontends.checkpoints.gguf_decoder import read_gguf
from tilewright.frontends.checkpoints.graph import write_graph
from tilewright.frontends.checkpoints.weights import Weights
from tilewright.frontends.common.errors import located
from tilewright.frontends.outputs import with_outputs
from tilewright.ir.program import Program
from tilewright.options import Options


def read(source: Path, options: Options) -> Program:
    files = Files(source)
    with located(str(source)):
        decoder, weights = _open(source, files)
        with weights.loading():
            program = write_graph(decoder, weights, options.shapes)
    program.data_files = files.further
    return with_outputs(program, replace(options, state=options.state or "auto"))


def data_files_of(source: Path) -> list[Path]:
    files = Files(source)
    with located(str(source)):
        _open(source, files)
    return list(files.paths.values())


def _open(source: Path, files: Files) -> tuple[Decoder, Weights]:
    return read_folder(files) if source.is_dir() else read_gguf(files)
