"""How long the device has worked."""

import threading

from nimble_worker.worker.ticket import Ticket


class BusyTime:
    """Each lane counts for its share of the device, so the total grows by at most a second a second.

    A run counts as it goes: one that outlasts the scrape interval would otherwise look idle.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._open: dict[Ticket, int] = {}
        self._ended = self._reported = 0.0

    def open(self, ticket: Ticket, lanes: int) -> None:
        with self._lock:
            self._open[ticket] = lanes

    def close(self, ticket: Ticket, now: float) -> None:
        with self._lock:
            self._ended += _share(ticket, self._open.pop(ticket), now)

    def seconds(self, now: float) -> float:
        with self._lock:
            total = self._ended + sum(_share(ticket, lanes, now) for ticket, lanes in self._open.items())
            # A run may end between two readings of the clock, and Prometheus takes any dip for a restart.
            self._reported = max(self._reported, total)
            return self._reported


def _share(ticket: Ticket, lanes: int, now: float) -> float:
    return ticket.run_seconds(now) * ticket.run_share / lanes
