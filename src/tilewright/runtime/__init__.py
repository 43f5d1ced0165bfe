"""Loads compiled code and runs it. Nothing here imports the compiler, nor `onnx`."""
