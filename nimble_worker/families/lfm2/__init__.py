"""LFM2, and LFM2-VL with its vision tower."""
