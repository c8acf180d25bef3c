"""When a model's run is hung, and when its canary is due. No I/O and no clock."""

import math
from collections import deque
from dataclasses import dataclass

from nimble_worker.core.errors import OverdueError

# How many times slower than the slowest recent one a run may be. Attention is quadratic, and
# a CPU may be shared.
_SLOWDOWN = 20
_PACES_KEPT = 64
# A first run of more tokens gets more time, in proportion.
_FIRST_RUN_TOKENS = 1000
# The share of its deadline again that an interrupted run has, to stop.
_TIME_TO_STOP = 0.5
_FAILURES_BEFORE_A_CANARY = 3
# Canaries that nothing called for take at most a hundredth of the device.
_CANARY_SHARE = 0.01


@dataclass(frozen=True)
class WatchdogTiming:
    """In seconds."""

    # Between looks at the runs in progress.
    tick: float = 0.25
    # The least time that a run is given, and all that freeing a model is.
    hung_after: float = 30.0
    # For a model's first run, before its pace is known, and for a model that starts none.
    first_run: float = 600.0
    canary_interval: float = 60.0


class Stopwatch:
    """Read at every tick, it leaves out the time for which the process was stopped or suspended."""

    def __init__(self, tick: float, now: float) -> None:
        self._longest_step = 4 * tick
        self._read_at = now
        self.seconds = 0.0

    def advance(self, now: float) -> float:
        step = min(now - self._read_at, self._longest_step)
        self._read_at = now
        self.seconds += step
        return step


@dataclass(eq=False)
class Run:
    """A job inside a pipeline, cancelled or not. Its owner keeps the first three fields current."""

    tokens: int = 0
    is_running: bool = False
    # Its part of a run that holds several jobs, whose deadline is that of them all.
    share: float = 1.0
    started_at: float | None = None
    seconds: float = 0.0
    hung_at: float = math.inf

    @property
    def is_overdue(self) -> bool:
        return self.hung_at < math.inf

    @property
    def is_hung(self) -> bool:
        return self.seconds > self.hung_at

    def overdue_error(self) -> OverdueError:
        return OverdueError(
            f"the run was stopped after {self.seconds:.0f} s, far longer than such a job takes here"
        )


class Watchdog:
    """A run past its deadline is first interrupted, and is hung only if it does not stop.

    So a job that is merely slow costs only itself, and the canary judges the worker.
    """

    def __init__(self, timing: WatchdogTiming, now: float) -> None:
        self._timing = timing
        self._stopwatch = Stopwatch(timing.tick, now)
        self._runs: set[Run] = set()
        self._seconds_per_token: deque[float] = deque(maxlen=_PACES_KEPT)
        self._failures = 0
        # For how long jobs have waited with none running.
        self._stalled = 0.0
        self._canary_at = math.inf

    def deadline(self, tokens: float) -> float:
        """In seconds of running: waiting for a lane does not count."""
        if not self._seconds_per_token:
            return self._timing.first_run * max(1, tokens / _FIRST_RUN_TOKENS)
        return self._timing.hung_after + _SLOWDOWN * max(self._seconds_per_token) * max(tokens, 1)

    def opened(self, run: Run | None = None) -> Run:
        run = run or Run()
        self._runs.add(run)
        return run

    def answered(self, run: Run, seconds: float) -> None:
        """`seconds` is the pipeline's own measure, which is finer but includes any suspension."""
        run.seconds = min(seconds, run.seconds + 4 * self._timing.tick)
        self._seconds_per_token.append(run.seconds / max(run.tokens, 1))
        self._runs.remove(run)
        self._stalled = 0.0

    def failed(self, run: Run, *, is_suspicious: bool) -> None:
        """A cancelled or invalid job says nothing about the worker."""
        self._failures += is_suspicious
        if run.is_overdue:
            # The machine is slower than was thought: the job's next try gets longer.
            self._seconds_per_token.append(run.seconds * run.share / max(run.tokens, 1))
            self._failures = _FAILURES_BEFORE_A_CANARY
        self._runs.remove(run)

    def started(self, run: Run, at: float | None) -> None:
        """A new time means that the run that it shared was stopped, and it has begun another."""
        if run.started_at not in (None, at):
            run.seconds, run.hung_at = 0.0, math.inf
        run.started_at = at

    def tick(self, now: float) -> list[Run]:
        """The runs that have just passed their deadline, and are to be interrupted."""
        step = self._stopwatch.advance(now)
        running = [run for run in self._runs if run.is_running]
        if self._runs:
            self._stalled = 0.0 if running else self._stalled + step
        overdue = []
        for run in running:
            run.seconds += step
            if not run.is_overdue and run.seconds > self.deadline(run.tokens / run.share):
                run.hung_at = run.seconds * (1 + _TIME_TO_STOP)
                overdue.append(run)
        return overdue

    @property
    def hang(self) -> str | None:
        for run in self._runs:
            if run.is_hung:
                return f"a run of {run.tokens} tokens hung: it had not stopped after {run.seconds:.0f} s"
        # By now a canary has been waiting for most of that time.
        if self._stalled > self._timing.first_run:
            return f"the model hung: it started no job in {self._stalled:.0f} s"
        return None

    @property
    def is_canary_due(self) -> bool:
        return (
            self._failures >= _FAILURES_BEFORE_A_CANARY
            or self._stalled > self._timing.hung_after
            or self._stopwatch.seconds >= self._canary_at
        )

    def canary_passed(self, seconds: float) -> None:
        """`seconds` is how long it had the device."""
        self._failures = 0
        self._canary_at = self._stopwatch.seconds + max(self._timing.canary_interval, seconds / _CANARY_SHARE)
