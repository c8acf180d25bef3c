"""Ways of loading a subject: one job at a time, at saturation, and at a given rate."""

import itertools
import random
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from nimble_worker.bench.statistics import Latency, LoadPoint
from nimble_worker.core.errors import NimbleError

Prepare = Callable[[int], Callable[[], object]]
"""Makes job number n, and returns the call that answers it. Only that call is timed."""

OnStep = Callable[[str, float], None]

_MOST_OPEN_JOBS = 256


@dataclass
class Loads:
    """Each phase lasts `seconds`, or longer if it needs that to reach `least_jobs`."""

    seconds: float
    least_jobs: int
    on_step: OnStep
    clients: int = 1
    _numbers: "itertools.count[int]" = field(default_factory=itertools.count)

    def one_at_a_time(self, phase: str, prepare: Prepare) -> Latency:
        for _ in range(2):
            prepare(next(self._numbers))()
        started = time.perf_counter()
        taken: list[float] = []
        while self._continues(phase, started, len(taken)):
            answer = prepare(next(self._numbers))
            sent = time.perf_counter()
            answer()
            taken.append(time.perf_counter() - sent)
        return Latency.of(taken)

    def saturated(self, prepare: Prepare) -> float:
        """Jobs a second, with each client sending its next job as soon as it has an answer."""
        started = time.perf_counter()
        finished: list[float] = []

        def client(_: int) -> None:
            while self._continues("saturation", started, len(finished)):
                prepare(next(self._numbers))()
                finished.append(time.perf_counter())

        with ThreadPoolExecutor(self.clients) as pool:
            list(pool.map(client, range(self.clients)))
        return len(finished) / (max(finished) - started)

    def at_rate(self, prepare: Prepare, rate: float) -> LoadPoint:
        """Random arrivals that do not wait for answers, each timed from when it was due."""
        count = max(self.least_jobs, round(rate * self.seconds))
        # Given their number, a Poisson process's arrivals are uniform, and the rate is then exact.
        draw = random.Random(count).uniform
        offsets = sorted(draw(0, count / rate) for _ in range(count))
        failures: list[NimbleError] = []

        def timed(answer: Callable[[], object], due: float) -> float:
            try:
                answer()
            except NimbleError as error:
                failures.append(error)
            return time.perf_counter() - due

        started, pending = time.perf_counter(), []
        with ThreadPoolExecutor(_MOST_OPEN_JOBS) as pool:
            for sent, offset in enumerate(offsets, start=1):
                answer = prepare(next(self._numbers))
                time.sleep(max(0.0, started + offset - time.perf_counter()))
                pending.append(pool.submit(timed, answer, started + offset))
                self.on_step(f"{rate:.3g} jobs a second", sent / count)
        return LoadPoint(rate, Latency.of([future.result() for future in pending]), len(failures))

    def _continues(self, phase: str, started: float, jobs: int) -> bool:
        share = min((time.perf_counter() - started) / self.seconds, jobs / self.least_jobs)
        self.on_step(phase, min(1.0, share))
        return share < 1
