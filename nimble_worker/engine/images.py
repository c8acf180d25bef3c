"""Turns a tree's tiles into embeddings, once, and hands each run the ones that it holds.

An image token is written -1, -2, ... after its row of the embeddings, so it is cut and packed like any other.
"""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

from nimble_worker.engine.packing import Arrays
from nimble_worker.engine.session import Interrupt, Session
from nimble_worker.prompts.plan import Tree

Embeddings = NDArray[Any]


class ImageEncoder:
    """A run holds one tile, so a tile's bits do not depend on the others, and its memory is bounded."""

    def __init__(self, session: Session, most_tokens: int) -> None:
        self._session, self._most_tokens = session, most_tokens
        _, self._factor, _, self._patch, *_ = session.input_shape("pixels")
        _, self._grid, _ = session.input_shape("position_shares")

    def embed(self, tree: Tree, interrupt: Interrupt) -> tuple[Tree, Embeddings]:
        encoded = [self._encode(tile.pixels, interrupt) for tile in tree.tiles]
        prefix, done = list(tree.prefix), 0
        for tile, rows in zip(tree.tiles, encoded, strict=True):
            prefix[tile.start : tile.start + len(rows)] = (~row for row in range(done, done + len(rows)))
            done += len(rows)
        return replace(tree, prefix=tuple(prefix)), np.concatenate(encoded)

    def try_largest(self, interrupt: Interrupt) -> None:
        side = self._factor * self._patch
        self._encode(np.zeros((side, side * self._most_tokens, 3), np.uint8), interrupt)

    def _encode(self, pixels: NDArray[np.uint8], interrupt: Interrupt) -> Embeddings:
        factor, patch, grid = self._factor, self._patch, self._grid
        rows, columns = (size // (factor * patch) for size in pixels.shape[:2])
        by_token = pixels.reshape(rows, factor, patch, columns, factor, patch, 3).transpose(
            0, 3, 1, 4, 2, 5, 6
        )
        down = resize_shares(grid, rows * factor).reshape(rows, 1, factor, 1, grid, 1)
        across = resize_shares(grid, columns * factor).reshape(1, columns, 1, factor, 1, grid)
        feed = {
            "pixels": np.ascontiguousarray(by_token).reshape(-1, *by_token.shape[2:]),
            "position_shares": (down * across).reshape(-1, grid, grid),
        }
        return self._session.run(feed, interrupt, output="embeddings")[0]


def patches_a_token(tower_path: Path) -> int:
    inputs = onnx.load(tower_path, load_external_data=False).graph.input
    pixels = next(value for value in inputs if value.name == "pixels")
    _, down, across, *_ = (size.dim_value for size in pixels.type.tensor_type.shape.dim)
    return int(down * across)


def resize_shares(cells: int, size: int) -> NDArray[np.float32]:
    """Each cell's share in each of `size` outputs, under PyTorch's antialiased bilinear resizing."""
    step = cells / size
    distances = np.abs(np.arange(cells) + 0.5 - (np.arange(size)[:, None] + 0.5) * step)
    shares = np.maximum(0, 1 - distances / max(step, 1))
    return np.asarray(shares / shares.sum(axis=1, keepdims=True), np.float32)


def with_image_rows(feed: Arrays, embeddings: Embeddings) -> Arrays:
    """A graph takes no empty input, so a run without image tokens gets one row that nobody reads."""
    tokens = feed["tokens"]
    pictured = np.flatnonzero(tokens < 0)
    sources = np.arange(len(tokens), dtype=np.int32)
    sources[pictured] = len(tokens) + np.arange(len(pictured))
    rows = embeddings[~tokens[pictured]] if len(pictured) else embeddings[:1]
    return feed | {"tokens": np.maximum(tokens, 0), "token_sources": sources, "image_rows": rows}
