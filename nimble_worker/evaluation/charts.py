"""Where a chart's marks go. The page's template draws them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from nimble_worker.evaluation.automation import OperatingPoint


@dataclass(frozen=True)
class Frame:
    """A plot of shares: 0 to 1 across, and `low` to 1 upwards."""

    low: float = 0.0
    width, height = 340, 250
    left, right, top, bottom = 46, 324, 12, 208

    @classmethod
    def around(cls, curve: Sequence[OperatingPoint], target: float) -> "Frame":
        lowest = min([target, *(point.accuracy or 0.0 for point in curve)])
        return cls(next((low for low in (0.8, 0.6, 0.4, 0.2) if low <= lowest - 0.02), 0.0))

    def x(self, share: float) -> float:
        return round(self.left + share * (self.right - self.left), 1)

    def y(self, share: float) -> float:
        return round(self.bottom - (share - self.low) / (1 - self.low) * (self.bottom - self.top), 1)

    @property
    def levels(self) -> list[float]:
        return [self.low + step * (1 - self.low) / 4 for step in range(5)]

    def line(self, curve: Sequence[OperatingPoint]) -> str:
        return " ".join(f"{self.x(point.coverage)},{self.y(point.accuracy or 0.0)}" for point in curve)


def dot_radius(answers: int, total: int) -> float:
    return round(2.5 + 8 * math.sqrt(answers / total), 1)
