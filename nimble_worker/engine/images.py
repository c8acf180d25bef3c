"""Turns a tree's tiles into embeddings, once, and hands each of a decoder's runs the ones that it holds.

An image token is written -1, -2, ... after its row of the embeddings, so it is cut and packed like any other.
"""

from dataclasses import replace
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from nimble_worker.engine.packing import Arrays
from nimble_worker.engine.session import Interrupt, Session
from nimble_worker.prompts.plan import Tree

Embeddings = NDArray[Any]


class VisionSpec(Protocol):
    """A run holds one tile, so a tile's bits do not depend on the others, and its memory is bounded."""

    @property
    def path(self) -> Path: ...

    def encode(self, session: Session, pixels: NDArray[np.uint8], interrupt: Interrupt) -> Embeddings: ...

    def run_largest(self, session: Session, interrupt: Interrupt) -> None: ...

    def working_bytes(self) -> int: ...


def embed_tiles(
    tree: Tree, vision: VisionSpec, tower: Session, interrupt: Interrupt
) -> tuple[Tree, Embeddings]:
    encoded = []
    for tile in tree.tiles:
        encoded.append(vision.encode(tower, tile.pixels, interrupt))
        interrupt.give_way()
    prefix, done = list(tree.prefix), 0
    for tile, rows in zip(tree.tiles, encoded, strict=True):
        prefix[tile.start : tile.start + len(rows)] = (~row for row in range(done, done + len(rows)))
        done += len(rows)
    return replace(tree, prefix=tuple(prefix)), np.concatenate(encoded)


def with_image_rows(feed: Arrays, embeddings: Embeddings) -> Arrays:
    """A graph takes no empty input, so a run without image tokens gets one row that nobody reads."""
    tokens = feed["tokens"]
    is_image = np.flatnonzero(tokens < 0)
    sources = np.arange(len(tokens), dtype=np.int32)
    sources[is_image] = len(tokens) + np.arange(len(is_image))
    rows = embeddings[~tokens[is_image]] if len(is_image) else embeddings[:1]
    return feed | {"tokens": np.maximum(tokens, 0), "token_sources": sources, "image_rows": rows}
