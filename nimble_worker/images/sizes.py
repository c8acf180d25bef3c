"""An image's size in pixels."""

from typing import NamedTuple


class Size(NamedTuple):
    width: int
    height: int


def within(size: Size, max_side: int | None) -> Size:
    """Scaled down, never up, until the longer side is at most `max_side`."""
    if max_side is None or max(size) <= max_side:
        return size
    return Size(*(max(1, round(side * max_side / max(size))) for side in size))
