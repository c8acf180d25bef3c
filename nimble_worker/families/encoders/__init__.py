"""Encoders: one pass over a text or an image gives a vector, or the checkpoint's own class logits."""
