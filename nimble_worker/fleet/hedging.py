"""How long a job may go unheard of before a copy is sent beside it. No socket and no clock.

Paddler gives a job to the least busy worker, and always the same one of equals. A frozen worker
stays connected, and looks idle again as soon as its job times out: a plain retry would go straight
back to it. A copy goes elsewhere, because the first sending still holds the slot there.
"""

import math

# Three of a working job's keep-alives.
SILENCE_SECONDS = 3.0
MOST_COPIES = 4

_SHORTEST_INTERVAL = 0.5
_SLOW_BYTES_PER_SECOND = 2**21
_LONGEST_WAIT = 10.0
_HALF_LIFE = 30.0


def copy_interval(item_timeout: float) -> float:
    """The seconds between copies at which all are out before the first times out."""
    return min(SILENCE_SECONDS, max(_SHORTEST_INTERVAL, item_timeout / MOST_COPIES))


class HedgeDelay:
    """One balancer's. A queued job is silent too, so where jobs queue, the delay grows."""

    def __init__(self) -> None:
        self._longest_wait = 0.0
        self._noted_at = -math.inf

    def seconds(self, size: int, now: float) -> float:
        """For a job of `size` bytes, which must first reach its worker."""
        return max(SILENCE_SECONDS, 2 * self._recent_wait(now)) + size / _SLOW_BYTES_PER_SECOND

    def note_wait(self, seconds: float, now: float) -> None:
        self._longest_wait = max(self._recent_wait(now), min(seconds, _LONGEST_WAIT))
        self._noted_at = now

    def note_full_queue(self, now: float) -> None:
        self.note_wait(_LONGEST_WAIT / 2, now)

    def _recent_wait(self, now: float) -> float:
        return self._longest_wait * math.exp2((self._noted_at - now) / _HALF_LIFE)
