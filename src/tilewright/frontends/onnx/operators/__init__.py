"""ONNX's operators as decompositions, a family to a file."""
