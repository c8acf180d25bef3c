"""The builder of ONNX graphs, and the kinds of layer."""
