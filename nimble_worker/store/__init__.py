"""Model cards, downloads, hashes and the local store of built models."""
