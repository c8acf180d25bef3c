"""Checkpoint in, ONNX graph out: the layer kinds, and a short file per family."""
