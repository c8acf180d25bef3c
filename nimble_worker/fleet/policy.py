"""Where a job goes, and whether it goes again. No socket and no clock.

The caller asks `begin` for an attempt, reports on it with `heard`, `answered` or `failed`, and
always calls `end`. While an attempt is open, `copy_due` says when to begin another beside it.
"""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from random import Random

from nimble_worker.core.backoff import backoff
from nimble_worker.fleet.failures import Cause, Failure
from nimble_worker.fleet.hedging import MOST_COPIES, SILENCE_SECONDS, HedgeDelay, copy_interval
from nimble_worker.fleet.quarantine import Quarantine
from nimble_worker.fleet.shares import Shares, Task
from nimble_worker.paddler.terms import STARTED, USUAL_TERMS, WAITING, Terms

_FIRST_DELAY, _LONGEST_DELAY = 0.05, 2.0
_FIRST_BACKOFF, _LONGEST_BACKOFF = 1.0, 30.0
_MOST_FAULTS = 3
_DECLINES = (Cause.DECLINED, Cause.AVOIDED)
# Longer than the second between a working job's keep-alives.
_SEARCH_SECONDS = 2.0
_FEWEST_DECLINES = 16
# Enough to fill a worker's slots. After them the job goes to any worker, as there may be no other.
_MOST_AVOIDED = 20
# Of a job that had not started. Beyond these, its notices may be what is being lost.
_MOST_EXCUSED_LOSSES = 16
# Below the budget's share, so that growing the window cannot exhaust the budget.
_WINDOW_GROWTH = 0.1
_RETRIES_PER_ANSWER, _RETRIES_PER_SECOND = 0.2, 5.0


@dataclass(eq=False)
class _Balancer:
    address: str
    # How many of this client's jobs it has shown room for.
    window: float
    out: Shares = field(default_factory=Shares)
    failures: int = 0
    backoff_until: float = -math.inf
    hedge_delay: HedgeDelay = field(default_factory=HedgeDelay)

    @property
    def in_flight(self) -> int:
        return self.out.total


@dataclass(eq=False)
class Delivery:
    """One job, over all its attempts."""

    digest: bytes
    pin: str | None = None
    size: int = 0
    task: Task = None
    failures: Counter[Cause] = field(default_factory=Counter)
    tries: Counter[str] = field(default_factory=Counter)
    searching_since: float = math.inf
    open: list["Attempt"] = field(default_factory=list)
    # When it was last sent or heard of.
    active_at: float = -math.inf
    # Between its copies, once it is known to have met a silent worker.
    copy_seconds: float = math.inf
    failed_on: tuple[str, ...] = ()


@dataclass(eq=False)
class Attempt:
    delivery: Delivery
    balancer: _Balancer
    sent_at: float
    terms: Terms = USUAL_TERMS
    heard_at: float | None = None
    # The furthest that its worker has said it is.
    notice: str = ""

    @property
    def ran_alone(self) -> bool:
        return self.terms.alone and self.notice == STARTED


class _Budget:
    """Retries are earned by answers and by time, so they cannot multiply an overload."""

    def __init__(self, most: float) -> None:
        self._most = self._left = most
        self._counted_at = -math.inf

    def earn(self, retries: float) -> None:
        self._left = min(self._most, self._left + retries)

    def spend(self, now: float) -> bool:
        self.earn((now - self._counted_at) * _RETRIES_PER_SECOND)
        self._counted_at = now
        if self._left < 1:
            return False
        self._left -= 1
        return True


class Policy:
    def __init__(
        self, addresses: Sequence[str], *, max_in_flight: int, outage_seconds: float, random: Random
    ) -> None:
        self._balancers = [_Balancer(address, max_in_flight) for address in addresses]
        self._max_in_flight, self._outage_seconds, self._random = max_in_flight, outage_seconds, random
        self._budget = _Budget(max(100, 2 * max_in_flight))
        self._quarantine = Quarantine()
        self._suspect: Delivery | None = None
        self._suspects_out: dict[bytes, Delivery] = {}
        self._outage_since = math.inf
        self._failed_at = -math.inf
        self._fingerprints_heard_at: dict[str, float] = {}

    def begin(self, delivery: Delivery, now: float) -> Attempt | None:
        """None if the job must wait for another attempt to end. Raises QuarantinedError."""
        self._quarantine.check(delivery.digest, now)
        is_suspect = self._quarantine.is_suspect(delivery.digest, now)
        # An older worker does not keep suspects apart, so they go one at a time until a notice comes.
        if is_suspect and self._suspect not in (None, delivery):
            return None
        # Submitted twice, it would take down a worker each before either loss was known.
        if is_suspect and self._suspects_out.get(delivery.digest, delivery) is not delivery:
            return None
        balancer = self._choose(delivery, now)
        if balancer is None:
            return None
        balancer.out.add(delivery.task)
        delivery.tries[balancer.address] += 1
        # A job whose worker fell silent may be what froze it.
        alone = is_suspect or bool(delivery.open or delivery.failures[Cause.WORKER_SILENT])
        avoid = delivery.failed_on if delivery.failures[Cause.AVOIDED] < _MOST_AVOIDED else ()
        terms = Terms(alone=alone, avoid=avoid) if alone or avoid else USUAL_TERMS
        attempt = Attempt(delivery, balancer, now, terms)
        delivery.open.append(attempt)
        delivery.active_at = now
        if is_suspect:
            self._suspect = self._suspects_out[delivery.digest] = delivery
        return attempt

    def end(self, attempt: Attempt) -> None:
        delivery = attempt.delivery
        attempt.balancer.out.remove(delivery.task)
        delivery.open.remove(attempt)
        if not delivery.open and self._suspects_out.get(delivery.digest) is delivery:
            del self._suspects_out[delivery.digest]
            self._suspect = None if self._suspect is delivery else self._suspect

    def calm_at(self, delivery: Delivery, now: float) -> float:
        """No attempt should begin before this."""
        return self._quarantine.calm_at(delivery.digest, now)

    def copy_due(self, delivery: Delivery, now: float) -> float:
        """When the open attempts will have been silent for too long."""
        if not 0 < len(delivery.open) < MOST_COPIES or self._is_outage(now):
            return math.inf
        if any(attempt.ran_alone for attempt in delivery.open):
            return math.inf
        newest = delivery.open[-1]
        if newest.heard_at is not None:
            return delivery.active_at + SILENCE_SECONDS
        if delivery.copy_seconds < math.inf:
            return delivery.active_at + delivery.copy_seconds
        # It may only be queued, and then each copy of a suspect could take a worker down.
        if self._quarantine.is_suspect(delivery.digest, now):
            return math.inf
        delay = newest.balancer.hedge_delay.seconds(delivery.size, now)
        return delivery.active_at + delay * len(delivery.open)

    def heard(self, attempt: Attempt, fingerprint: str | None, now: float, notice: str = "") -> None:
        """A worker is at work on the job. Give its fingerprint, if that is known."""
        if notice and attempt.notice != STARTED:
            attempt.notice = notice
            if self._suspect is attempt.delivery:
                self._suspect = None
        if attempt.heard_at is None:
            attempt.balancer.hedge_delay.note_wait(now - attempt.sent_at, now)
        attempt.heard_at = attempt.delivery.active_at = now
        self._worker_replied(attempt.balancer)
        attempt.balancer.window = min(self._max_in_flight, attempt.balancer.window + _WINDOW_GROWTH)
        if fingerprint:
            self._fingerprints_heard_at[fingerprint] = now

    def answered(self, attempt: Attempt, fingerprint: str, now: float) -> None:
        self.heard(attempt, fingerprint, now)
        self._quarantine.clear(attempt.delivery.digest)
        self._budget.earn(_RETRIES_PER_ANSWER)

    def failed(self, attempt: Attempt, failure: Failure, now: float) -> float:
        """The seconds to wait before the next attempt. Raises the job's error if there is none."""
        delivery, cause = attempt.delivery, failure.cause
        delivery.failures[cause] += 1
        if failure.worker:
            delivery.failed_on = (*delivery.failed_on[-_MOST_FAULTS:], failure.worker)
        self._learn(attempt, cause, now)
        self._blame(attempt, cause, now)
        self._quarantine.check(delivery.digest, now)
        others = [other for other in delivery.open if other is not attempt]
        if others and cause is not Cause.REFUSED:
            # Those may yet be answered. If not, the last of them decides.
            is_searching = cause in _DECLINES and all(other.sent_at < attempt.sent_at for other in others)
            return 0.0 if is_searching and self._may_retry(delivery, cause, now) else math.inf
        if not self._may_retry(delivery, cause, now):
            raise failure.error
        if cool_off := self._quarantine.cool_off(delivery.digest, now):
            # Spread, so that other clients' suspects do not meet it on an older worker again.
            return cool_off * self._random.uniform(1.0, 2.0)
        # A worker that declines holds its slot for a moment, which steers the next attempt past it.
        if cause in _DECLINES or self._can_fail_over(delivery, now):
            return 0.0
        failures = delivery.failures.total() - sum(delivery.failures[each] for each in _DECLINES)
        return backoff(failures, _FIRST_DELAY, _LONGEST_DELAY) * self._random.uniform(0.5, 1.0)

    def _choose(self, delivery: Delivery, now: float) -> _Balancer | None:
        # After its backoff, a balancer that failed is given one job, to see whether it is back.
        usable = [
            balancer
            for balancer in self._balancers
            if not balancer.failures or (now >= balancer.backoff_until and not balancer.in_flight)
        ]
        if all(balancer.failures for balancer in self._balancers):
            usable = self._balancers
        return min(
            # A copy must not wait for room, which only the silent attempts might be able to give.
            (
                balancer
                for balancer in usable
                if delivery.open or balancer.out.has_room(delivery.task, balancer.window)
            ),
            key=lambda balancer: (delivery.tries[balancer.address], balancer.in_flight),
            default=None,
        )

    def _learn(self, attempt: Attempt, cause: Cause, now: float) -> None:
        balancer, delivery = attempt.balancer, attempt.delivery
        if cause in (Cause.REFUSED, Cause.OVERDUE, *_DECLINES):
            self._worker_replied(balancer)
        else:
            self._note_silence(attempt, now)
        silent_for = now - (attempt.sent_at if attempt.heard_at is None else attempt.heard_at)
        if cause is Cause.WORKER_SILENT:
            delivery.copy_seconds = min(delivery.copy_seconds, copy_interval(silent_for))
        elif cause is Cause.UNSERVED:
            balancer.hedge_delay.note_wait(silent_for, now)
        match cause:
            case Cause.DECLINED:
                delivery.searching_since = min(delivery.searching_since, now)
            case Cause.WORKER_LOST:
                # A worker was there until now, though it may have died before its first keep-alive.
                self._outage_since = now
            case Cause.QUEUE_FULL:
                balancer.window = max(1, min(self._max_in_flight, balancer.in_flight - 1))
                balancer.hedge_delay.note_full_queue(now)
            case Cause.BALANCER_LOST | Cause.UNSERVED | Cause.WORKER_SILENT if now >= balancer.backoff_until:
                balancer.failures += 1
                balancer.backoff_until = now + backoff(balancer.failures, _FIRST_BACKOFF, _LONGEST_BACKOFF)

    def _blame(self, attempt: Attempt, cause: Cause, now: float) -> None:
        """Tell the quarantine of a loss that the job may have caused."""
        delivery = attempt.delivery
        if cause is Cause.WORKER_LOST:
            if attempt.notice == WAITING and delivery.failures[cause] <= _MOST_EXCUSED_LOSSES:
                return
        elif not (cause is Cause.OVERDUE or (cause is Cause.WORKER_SILENT and attempt.ran_alone)):
            return
        # Silence counts only now, as most who meet a frozen worker have nothing to do with it.
        met_silence = delivery.failures[Cause.WORKER_SILENT] > (cause is Cause.WORKER_SILENT)
        if attempt.ran_alone and met_silence and not self._quarantine.is_suspect(delivery.digest, now):
            self._quarantine.lost_worker(delivery.digest, attempt.sent_at, now)
        self._quarantine.lost_worker(delivery.digest, attempt.sent_at, now, was_alone=attempt.ran_alone)

    def _worker_replied(self, balancer: _Balancer) -> None:
        balancer.failures, balancer.backoff_until = 0, -math.inf
        self._outage_since = math.inf

    def _note_silence(self, attempt: Attempt, now: float) -> None:
        # Nothing is known of a long stretch in which nothing was sent.
        was_idle = attempt.sent_at - self._failed_at > max(self._outage_seconds, _LONGEST_DELAY)
        if was_idle or self._outage_since == math.inf:
            # A lost balancer may have served this job until a moment ago.
            self._outage_since = now
        self._failed_at = now

    def _may_retry(self, delivery: Delivery, cause: Cause, now: float) -> bool:
        match cause:
            case Cause.REFUSED:
                return False
            case Cause.WORKER_LOST | Cause.OVERDUE | Cause.AVOIDED:
                # The quarantine bounds the first two, and `begin` the third.
                return True
            case Cause.DECLINED:
                heard_at = self._fingerprints_heard_at.get(delivery.pin or "", -math.inf)
                searched = now - max(delivery.searching_since, heard_at)
                return searched < _SEARCH_SECONDS or delivery.failures[cause] < _FEWEST_DECLINES
            case Cause.FAULT if delivery.failures[cause] >= _MOST_FAULTS:
                return False
        if self._is_outage(now) and not self._can_fail_over(delivery, now):
            return False
        # Dialling a balancer that is not there adds no load.
        return cause is Cause.BALANCER_LOST or self._budget.spend(now)

    def _is_outage(self, now: float) -> bool:
        return now - self._outage_since >= self._outage_seconds

    def _can_fail_over(self, delivery: Delivery, now: float) -> bool:
        """Whether a balancer that the job has not tried would take it now."""
        balancer = self._choose(delivery, now)
        return balancer is not None and not delivery.tries[balancer.address]
