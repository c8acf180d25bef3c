"""A whole benchmark, phase after phase, and its report."""

import sys
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path

import psutil

from nimble_worker.bench.loads import Loads, Prepare
from nimble_worker.bench.local import Built, LocalSubject
from nimble_worker.bench.remote import RemoteSubject
from nimble_worker.bench.statistics import Capacity, Demand, Latency, size_fleet
from nimble_worker.engine.cuda_driver import gpu_memory_in_use

_SHARES_OF_SATURATION = (0.2, 0.4, 0.6, 0.75, 0.9)


@dataclass(frozen=True)
class Report:
    """What cannot be known of a remote server is None."""

    model: str
    job: str
    latency_ms: Latency
    jobs_per_second: float
    clients: int
    capacity: Capacity | None
    device: str | None = None
    precision: str | None = None
    tokens: int | None = None
    ready_seconds: float | None = None
    peak_memory_bytes: int | None = None
    gpu_memory_bytes: int | None = None
    floor_ms: float | None = None
    latency_over_floor: float | None = None
    saturation_over_floor: float | None = None
    format: int = 1


def measure_remote(subject: RemoteSubject, job: str, loads: Loads, demand: Demand | None) -> Report:
    with closing(subject):
        return replace(_measure(subject.prepare, job, loads, demand), model=subject.answered_by)


def measure_local(
    subject: LocalSubject, built: Built, job: str, loads: Loads, demand: Demand | None
) -> Report:
    on_gpu = subject.device.kind == "cuda"
    before = gpu_memory_in_use() if on_gpu else 0
    with subject.loaded(built) as (prepare, ready_seconds):
        report = replace(
            _measure(prepare, job, loads, demand),
            model=built.name,
            device=subject.device.model + ("" if on_gpu else f", {subject.threads} threads"),
            precision=built.precision,
            tokens=built.plan(0).token_count,
            ready_seconds=ready_seconds,
            peak_memory_bytes=peak_memory(),
            # ONNX Runtime keeps what it has taken, so the figure at the end is the peak.
            gpu_memory_bytes=gpu_memory_in_use() - before if on_gpu else None,
        )
    # Only now, so that the device never holds the weights twice.
    products = subject.floor(built)
    if products is None:
        return report
    floor_ms = loads.one_at_a_time("floor", products).p50
    return replace(
        report,
        floor_ms=floor_ms,
        latency_over_floor=report.latency_ms.p50 / floor_ms,
        saturation_over_floor=1000 / report.jobs_per_second / floor_ms,
    )


def peak_memory() -> int:
    """The most that this process has had resident, in bytes."""
    if sys.platform == "win32":
        return int(psutil.Process().memory_info().peak_wset)
    if sys.platform == "linux":
        # Not getrusage, whose figure starts from that of the process that launched this one.
        return 1024 * int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def _measure(prepare: Prepare, job: str, loads: Loads, demand: Demand | None) -> Report:
    latency = loads.one_at_a_time("latency", prepare)
    saturation = loads.saturated(prepare)
    curve = (loads.at_rate(prepare, share * saturation) for share in _SHARES_OF_SATURATION)
    return Report("", job, latency, saturation, loads.clients, size_fleet(curve, demand) if demand else None)
