"""The delay before another try."""


def backoff(failures: int, first: float, longest: float) -> float:
    """After `failures` in a row: doubling from `first`, and never above `longest`."""
    return min(longest, first * 2.0 ** min(failures - 1, 32))
