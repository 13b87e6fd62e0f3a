"""Runs an ONNX file as a module of torch's operators. Only `reading` needs the `onnx` package."""
