"""How many jobs a batch run may have on a fleet that live traffic shares. No socket and no clock."""

import math

DEFAULT_SLOTS = 4
# The window grows slowly, since live jobs pay for each step too far.
_GROWTH_SECONDS = 1.0
# A fleet that is never idle still gets a job this often. It is also what notices an outage.
_TRICKLE_SECONDS = 2.0


class ConcurrencyLimit:
    """The window starts at one job and doubles while slots are free; a queue halves it, down to none."""

    def __init__(self, most: int | None) -> None:
        """`most` is the user's limit, if one was given."""
        self._most = most
        self._ceiling = most or DEFAULT_SLOTS
        self._window = 1
        self._has_met_a_queue = self._is_held = False
        self._changed_at = self._idle_since = -math.inf
        self.in_flight = 0

    @property
    def trickle_at(self) -> float:
        return math.inf if self.in_flight else self._idle_since + _TRICKLE_SECONDS

    @property
    def is_yielding(self) -> bool:
        return self._is_held or not self._window

    def start(self, now: float) -> bool:
        """Whether a job may be sent now. If so it counts until `end`."""
        has_room = not self._is_held and self.in_flight < min(self._window, self._ceiling)
        if not (has_room or now >= self.trickle_at):
            return False
        self.in_flight += 1
        return True

    def end(self, now: float) -> None:
        self.in_flight -= 1
        self._idle_since = now

    def saw_free_slot(self, now: float) -> None:
        self._is_held = False
        if not self._has_met_a_queue:
            grown = 2 * self._window
        elif not self._window or now - self._changed_at >= _GROWTH_SECONDS:
            grown = self._window + max(1, self._window // 10)
        else:
            return
        self._window, self._changed_at = min(grown, self._ceiling), now

    def saw_queue(self, now: float) -> None:
        """Nothing more is sent until a free slot has been seen."""
        self._has_met_a_queue = self._is_held = True
        self._window, self._changed_at = min(self._window, self._ceiling) // 2, now

    def counted(self, *, slots: int, busy: int, queued: int, now: float) -> None:
        """What the balancer's management routes say. One slot is left free for the next live job."""
        if queued or not slots:
            self.saw_queue(now)
            return
        left_by_others = slots - max(0, busy - self.in_flight)
        self._ceiling = max(1, min(self._most or slots // 2, left_by_others - 1))
        if left_by_others > 0:
            # There is no need to grow slowly into slots that have been counted.
            self._is_held, self._window = False, self._ceiling
        else:
            self.saw_queue(now)
