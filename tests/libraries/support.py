"""Runs a program that uses a library twice: with ONNX Runtime replaced, and as it is."""

import gc
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import onnxruntime

import tilewright as tw
import tilewright.pipeline
from tilewright.compiler import compile_source
from tilewright.specialization import VariantBuilder


def ours_and_theirs(program, *arguments):
    """The replacement lasts, so it is made in a child, which has the library imported already."""
    gc.collect()  # A child that finalised an ONNX Runtime session would wait for its threads.
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as child:
        ours = child.submit(_replaced, program, arguments).result()
    return ours, program(*arguments)


def _replaced(program, arguments):
    gc.freeze()
    tw.replace_onnxruntime(fallback=False)
    refusing = mock.Mock(side_effect=AssertionError("ONNX Runtime was given a model"))
    late = mock.Mock(side_effect=AssertionError("a call had to wait for a compile"))
    with (
        mock.patch.object(onnxruntime.capi._pybind_state, "InferenceSession", refusing),
        mock.patch("tilewright.compiler.compile_source", wraps=compile_source) as compile,
        mock.patch.object(VariantBuilder, "__call__", late),
    ):
        results = program(*arguments)
    assert compile.called
    return results
