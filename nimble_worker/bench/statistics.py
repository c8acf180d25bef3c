"""The arithmetic of a benchmark: percentiles, and machines for a load."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

_SECONDS_A_DAY = 86_400


@dataclass(frozen=True)
class Latency:
    """In milliseconds, by nearest rank: with fewer than 100 jobs, p99 is the slowest."""

    jobs: int
    p50: float
    p95: float
    p99: float

    @classmethod
    def of(cls, seconds: Sequence[float]) -> "Latency":
        ordered = sorted(seconds)
        ranks = (math.ceil(len(ordered) * percent / 100) for percent in (50, 95, 99))
        return cls(len(ordered), *(1000 * ordered[rank - 1] for rank in ranks))


@dataclass(frozen=True)
class LoadPoint:
    jobs_per_second: float
    latency_ms: Latency
    failed: int


@dataclass(frozen=True)
class Capacity:
    """`machines` is None when not even the lightest load that was measured met the target."""

    jobs_per_day: int
    p95_ms: float
    peak_jobs_per_second: float
    jobs_per_second_per_machine: float | None
    machines: int | None
    assumption: str
    curve: Sequence[LoadPoint]


@dataclass(frozen=True)
class Demand:
    jobs_per_day: int
    p95_ms: float
    peak_factor: float


def size_fleet(curve: Iterable[LoadPoint], demand: Demand) -> Capacity:
    """`curve` rises. It is read no further than the first load that misses: a later pass would be chance."""
    measured, sustained = [], None
    for point in curve:
        measured.append(point)
        if point.failed or point.latency_ms.p95 > demand.p95_ms:
            break
        sustained = point.jobs_per_second
    peak = demand.peak_factor * demand.jobs_per_day / _SECONDS_A_DAY
    assumption = (
        f"the busiest time brings {demand.peak_factor:g} times the day's mean rate, as random arrivals "
        "of jobs like these, spread evenly over the machines; no spare machine is counted"
    )
    machines = None if sustained is None else math.ceil(peak / sustained)
    return Capacity(demand.jobs_per_day, demand.p95_ms, peak, sustained, machines, assumption, measured)
