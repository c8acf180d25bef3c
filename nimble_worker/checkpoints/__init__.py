"""A checkpoint's files and tensors, and the adapters that are merged into it."""
