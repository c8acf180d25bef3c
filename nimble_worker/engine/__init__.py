"""Runs Plans on ONNX Runtime. It knows tokens and tensors, and nothing of questions."""
