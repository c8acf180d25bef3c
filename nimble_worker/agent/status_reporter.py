"""When to send a status, and how often, so that each release's balancer acts on it."""

import math

from nimble_worker.paddler import outgoing
from nimble_worker.paddler.dialect import Dialect
from nimble_worker.paddler.outgoing import Status
from nimble_worker.paddler.wire import I32_MAX

# Paddler 3.1 frees a slot only once it has forwarded the reply, so a status sent right behind
# the reply may wake the queue too early. A second one follows after this many seconds.
_SECOND_WAKING = 0.05


class StatusReporter:
    def __init__(self, dialect: Dialect, registered: Status, heartbeat: float, now: float) -> None:
        self._dialect = dialect
        self._heartbeat = heartbeat
        self._reported = registered
        self._version = 0
        self._flip = 0
        self._slot_freed = False
        self._heartbeat_at = now + heartbeat
        self._waking_at = math.inf

    @property
    def next_timer(self) -> float:
        return min(self._heartbeat_at, self._waking_at)

    def slot_freed(self) -> None:
        dialect = self._dialect
        self._slot_freed = dialect.counts_slots_from_status or dialect.queue_needs_waking

    def frames(self, status: Status, open_jobs: int, now: float) -> list[str]:
        """Report `status` if it is news, or if the balancer needs to hear it again.

        A job's arrival is no news. Every release counts it at dispatch, and on 3.0.0 each
        needless status could erase a dispatch that is still on the wire.
        """
        if status != self._reported or now >= self._heartbeat_at:
            copies = self._dialect.status_copies
            self._reported, self._heartbeat_at = status, now + self._heartbeat
        elif self._slot_freed or now >= self._waking_at:
            copies = 1
        else:
            return []

        changes = {"slots_processing": open_jobs}
        if self._dialect.queue_needs_waking:
            if self._slot_freed:
                self._waking_at = now + _SECOND_WAKING
            elif now >= self._waking_at:
                self._waking_at = math.inf
            # A change that wakes the queue but shows nowhere, since the download's total is 0.
            if status.download_total == 0:
                self._flip ^= 1
                changes["download_current"] = self._flip
        self._slot_freed = False
        # An equal version is accepted, so the count may stop where an i32 does.
        self._version = min(self._version + 1, I32_MAX)
        frame = outgoing.update_status(self._dialect, status.model_copy(update=changes), self._version)
        return [frame] * copies
