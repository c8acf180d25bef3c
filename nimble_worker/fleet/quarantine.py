"""Which jobs have lost workers. No socket and no clock."""

import math
from collections import deque
from dataclasses import dataclass

from nimble_worker.core.errors import QuarantinedError

QUARANTINE_SECONDS = 600.0
# By these words `batch` knows the error in an output that has no column for its code.
REFUSED = "and is refused"
_STRIKES, _MOST_LOSSES = 3, 5
# Long enough for a machine's workers, which go down one after another, to have all gone.
_COOL_OFF_SECONDS = 3.0
# A suspect runs once no worker has died for the first, or else after the second.
_CALM_SECONDS, _LONGEST_WAIT_FOR_CALM = 1.5, 10.0
# A dead worker's jobs all hear of it within this time.
_ONE_DEATH_SECONDS = 1.0
_MOST_RECORDS = 10_000


@dataclass(frozen=True)
class _Record:
    losses: int = 0
    # The losses that nothing but the job explains.
    strikes: int = 0
    last_at: float = -math.inf
    is_proven: bool = False


class Quarantine:
    """One loss makes a job a suspect, an answer clears it, and a loss while it ran alone bars it.

    An older worker runs no job alone. There it takes three strikes, and a loss is no strike if, since
    the job's last one, a worker died while the job was on none.
    """

    def __init__(self) -> None:
        self._records: dict[bytes, _Record] = {}
        # When each was heard of, and whether by a job that was already a suspect.
        self._deaths: deque[tuple[float, bool]] = deque(maxlen=256)

    def is_suspect(self, digest: bytes, now: float) -> bool:
        return self._current(digest, now).losses > 0

    def check(self, digest: bytes, now: float) -> None:
        record = self._current(digest, now)
        if record.is_proven or record.strikes >= _STRIKES or record.losses >= _MOST_LOSSES:
            left = math.ceil(record.last_at + QUARANTINE_SECONDS - now)
            raise QuarantinedError(
                (),
                f"was on {record.losses} workers when they died or hung, "
                f"{REFUSED} for another {left} seconds",
            )

    def cool_off(self, digest: bytes, now: float) -> float:
        """The seconds for which the job should stay off the workers."""
        record = self._current(digest, now)
        return max(0.0, record.last_at + _COOL_OFF_SECONDS - now) if record.losses >= 2 else 0.0

    def calm_at(self, digest: bytes, now: float) -> float:
        """Until then, a worker that died under the job might only be the next of several."""
        if not (record := self._current(digest, now)).losses:
            return -math.inf
        return min(self._deaths[-1][0] + _CALM_SECONDS, record.last_at + _LONGEST_WAIT_FOR_CALM)

    def lost_worker(self, digest: bytes, sent_at: float, now: float, *, was_alone: bool = False) -> None:
        earlier = self._current(digest, now)
        if not was_alone and sent_at < earlier.last_at and now < earlier.last_at + _ONE_DEATH_SECONDS:
            # Copies of one job that were out together may well have been on the same worker.
            return
        is_strike = not (earlier.losses and self._died_without_a_suspect(earlier.last_at, sent_at))
        self._deaths.append((now, earlier.losses > 0))
        self._records.pop(digest, None)
        is_proven = earlier.is_proven or (was_alone and earlier.losses > 0)
        self._records[digest] = _Record(earlier.losses + 1, earlier.strikes + is_strike, now, is_proven)
        if len(self._records) > _MOST_RECORDS:
            del self._records[next(iter(self._records))]

    def clear(self, digest: bytes) -> None:
        self._records.pop(digest, None)

    def _died_without_a_suspect(self, after: float, before: float) -> bool:
        """Otherwise two jobs that kill workers would excuse each other."""
        explained = [after, *(at for at, by_suspect in self._deaths if by_suspect)]
        return any(
            after < at < before and all(abs(at - other) >= _ONE_DEATH_SECONDS for other in explained)
            for at, _ in self._deaths
        )

    def _current(self, digest: bytes, now: float) -> _Record:
        record = self._records.get(digest, _NO_RECORD)
        return record if now < record.last_at + QUARANTINE_SECONDS else _NO_RECORD


_NO_RECORD = _Record()
