"""Runs LFM2-VL's vision tower on one tile."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from nimble_worker.engine.images import Embeddings
from nimble_worker.engine.memory import run_bytes
from nimble_worker.engine.session import Interrupt, Session


@dataclass(frozen=True)
class TowerSpec:
    path: Path
    most_patches: int

    def encode(self, session: Session, pixels: NDArray[np.uint8], interrupt: Interrupt) -> Embeddings:
        _, factor, _, patch, *_ = session.input_shape("pixels")
        _, grid, _ = session.input_shape("position_shares")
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
        return session.run(feed, interrupt, output="embeddings")[0]

    def run_largest(self, session: Session, interrupt: Interrupt) -> None:
        _, factor, _, patch, *_ = session.input_shape("pixels")
        side, tokens = factor * patch, self.most_patches // factor**2
        self.encode(session, np.zeros((side, side * tokens, 3), np.uint8), interrupt)

    def working_bytes(self) -> int:
        return run_bytes(self.path, rows=self.most_patches, queries=self.most_patches, keys=self.most_patches)


def resize_shares(cells: int, size: int) -> NDArray[np.float32]:
    """Each cell's share in each of `size` outputs, under PyTorch's antialiased bilinear resizing."""
    step = cells / size
    distances = np.abs(np.arange(cells) + 0.5 - (np.arange(size)[:, None] + 0.5) * step)
    shares = np.maximum(0, 1 - distances / max(step, 1))
    return np.asarray(shares / shares.sum(axis=1, keepdims=True), np.float32)
