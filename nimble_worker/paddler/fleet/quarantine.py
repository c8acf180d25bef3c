"""Which jobs have lost workers. No socket and no clock."""

import math
from dataclasses import dataclass

from nimble_worker.decisions.errors import QuarantinedError

QUARANTINE_SECONDS = 600.0
_MOST_RECORDS = 10_000


@dataclass(frozen=True)
class _Record:
    losses: int
    last_at: float


class Quarantine:
    """One loss makes a job a suspect, an answer clears it, and a second loss bars it."""

    def __init__(self) -> None:
        self._records: dict[bytes, _Record] = {}

    def is_suspect(self, digest: bytes, now: float) -> bool:
        return self._current(digest, now) is not None

    def check(self, digest: bytes, now: float) -> None:
        record = self._current(digest, now)
        if record and record.losses >= 2:
            left = math.ceil(record.last_at + QUARANTINE_SECONDS - now)
            raise QuarantinedError(
                (), f"was on two workers when they died, and is refused for another {left} seconds"
            )

    def lost_worker(self, digest: bytes, sent_at: float, now: float) -> None:
        earlier = self._current(digest, now)
        if earlier and sent_at < earlier.last_at:
            # Copies of one job that were out together may well have been on the same worker.
            return
        self._records.pop(digest, None)
        self._records[digest] = _Record(earlier.losses + 1 if earlier else 1, now)
        if len(self._records) > _MOST_RECORDS:
            del self._records[next(iter(self._records))]

    def clear(self, digest: bytes) -> None:
        self._records.pop(digest, None)

    def _current(self, digest: bytes, now: float) -> _Record | None:
        record = self._records.get(digest)
        return record if record and now < record.last_at + QUARANTINE_SECONDS else None
