"""A benchmark's report, for people."""

from collections.abc import Iterator

from nimble_worker.bench.report import Report
from nimble_worker.bench.statistics import Capacity, Latency
from nimble_worker.cli.terminal import printable


def print_report(report: Report) -> None:
    for label, value in _rows(report):
        print(f"{label:<12}{printable(value)}")


def _rows(report: Report) -> Iterator[tuple[str, str]]:
    yield "model", ", ".join(filter(None, (report.model, report.precision)))
    if report.device:
        yield "device", report.device
    yield "job", report.job + (f" ({report.tokens} tokens in all)" if report.tokens else "")
    yield "latency", _latency(report.latency_ms)
    yield "saturation", f"{report.jobs_per_second:.2f} jobs a second, with {report.clients} in flight"
    if report.floor_ms:
        ratios = (
            f"latency is {report.latency_over_floor:.2f} x, saturation {report.saturation_over_floor:.2f} x"
        )
        yield "floor", f"{report.floor_ms:.1f} ms for the matrix products alone; {ratios}"
    if report.peak_memory_bytes:
        on_gpu = f", and {report.gpu_memory_bytes / 1e9:.1f} GB on the GPU" if report.gpu_memory_bytes else ""
        yield "peak memory", f"{report.peak_memory_bytes / 1e9:.2f} GB{on_gpu}"
    if report.ready_seconds:
        yield "ready in", f"{report.ready_seconds:.1f} s from a warm cache"
    if report.capacity:
        yield from _capacity_rows(report.capacity)


def _capacity_rows(capacity: Capacity) -> Iterator[tuple[str, str]]:
    for point in capacity.curve:
        failed = f", {point.failed} failed" if point.failed else ""
        yield f"at {point.jobs_per_second:.3g}/s", _latency(point.latency_ms) + failed
    goal = f"{capacity.jobs_per_day:,} jobs a day with p95 under {capacity.p95_ms:g} ms"
    if capacity.machines is None:
        yield "machines", f"no number can be given for {goal}: the lightest load measured missed it"
    else:
        each = f"{capacity.jobs_per_second_per_machine:.3g} each"
        yield (
            "machines",
            f"{capacity.machines} for {goal} ({capacity.peak_jobs_per_second:.3g} a second, {each})",
        )
    yield "assuming", capacity.assumption


def _latency(latency: Latency) -> str:
    return f"p50 {latency.p50:.1f}, p95 {latency.p95:.1f}, p99 {latency.p99:.1f} ms over {latency.jobs} jobs"
