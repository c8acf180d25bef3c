"""How long the device has worked."""

import threading

from nimble_worker.core.scorer import Trace


class BusyTime:
    """Each lane counts for its share of the device, so the total grows by at most a second a second.

    A run counts as it goes: one that outlasts the scrape interval would otherwise look idle.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._open: dict[int, tuple[Trace, int]] = {}
        self._ended = self._reported = 0.0

    def open(self, trace: Trace, lanes: int) -> None:
        with self._lock:
            self._open[id(trace)] = trace, lanes

    def close(self, trace: Trace, now: float) -> None:
        with self._lock:
            self._ended += _share(*self._open.pop(id(trace)), now)

    def seconds(self, now: float) -> float:
        with self._lock:
            total = self._ended + sum(_share(*run, now) for run in self._open.values())
            # A run may end between two readings of the clock, and Prometheus takes any dip for a restart.
            self._reported = max(self._reported, total)
            return self._reported


def _share(trace: Trace, lanes: int, now: float) -> float:
    if trace.run_started_at is None:
        return 0.0
    return max(0.0, (trace.run_ended_at or now) - trace.run_started_at) / lanes
