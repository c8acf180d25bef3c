"""Where a chart's marks go. The page's template draws them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from nimble_worker.core.job import Kind
from nimble_worker.evaluation.automation import OperatingPoint
from nimble_worker.evaluation.metrics import Confusion

_MOST_OPTIONS_DRAWN = 12
_MOST_PAIRS = 10


@dataclass(frozen=True)
class Frame:
    """A plot of shares: 0 to 1 across, and `low` to 1 upwards."""

    low: float = 0.0
    width, height = 340, 250
    left, right, top, bottom = 46, 324, 12, 208

    @classmethod
    def around(cls, curve: Sequence[OperatingPoint], target: float) -> "Frame":
        lowest = min(target, *(cut.accuracy or 0.0 for cut in curve))
        return cls(next((low for low in (0.8, 0.6, 0.4, 0.2) if low <= lowest - 0.02), 0.0))

    def x(self, share: float) -> float:
        return round(self.left + share * (self.right - self.left), 1)

    def y(self, share: float) -> float:
        return round(self.bottom - (share - self.low) / (1 - self.low) * (self.bottom - self.top), 1)

    @property
    def levels(self) -> list[float]:
        return [self.low + step * (1 - self.low) / 4 for step in range(5)]

    def line(self, curve: Sequence[OperatingPoint]) -> str:
        return " ".join(f"{self.x(cut.coverage)},{self.y(cut.accuracy or 0.0)}" for cut in curve)


def dot_radius(answers: int, total: int) -> float:
    return round(2.5 + 8 * math.sqrt(answers / total), 1)


def fits_a_grid(confusion: Confusion) -> bool:
    return len(confusion.options) <= _MOST_OPTIONS_DRAWN


def column_headings(confusion: Confusion, kind: Kind) -> list[str]:
    """A level's description is long, and stands beside its row."""
    return list(confusion.options if kind == "score" else confusion.options.values())


def most_confused(confusion: Confusion) -> list[tuple[str, str, int]]:
    """A label, the decision taken for it, and how often."""
    pairs = [
        (label, decision, count)
        for label, decisions in confusion.counts.items()
        for decision, count in decisions.items()
        if decision != label
    ]
    return sorted(pairs, key=lambda pair: -pair[2])[:_MOST_PAIRS]
