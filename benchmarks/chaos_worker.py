"""`nimble-worker`, on a device that fails on a signal or on a marked text."""

import os
import signal
import threading
from collections import Counter
from dataclasses import dataclass

import numpy as np

FAIL, NAN, HANG = signal.SIGUSR1, signal.SIGUSR2, signal.SIGALRM
# How many runs each signal spoils.
_RUNS = {FAIL: 20, NAN: 2, HANG: 1}
KILLS, HANGS, PANICS = "kill the worker ! ! !", "hang the worker ? ? ?", "panic"


class PanicException(BaseException):
    """As a Rust library raises it."""


def main() -> None:
    from nimble_worker.agent import timing
    from nimble_worker.cli.main import main
    from nimble_worker.core.errors import ScoringError
    from nimble_worker.engine.session import Session
    from nimble_worker.worker.pipeline import Pipeline

    due, marked = Counter[int](), dict[str, bytes]()
    prepare, run = Pipeline._prepare, Session.run

    def is_due(fault: int) -> bool:
        due[fault] -= 1
        return due[fault] >= 0

    def prepare_marked(pipeline, job):
        if job.state == PANICS:
            raise PanicException
        plan, finish = prepare(pipeline, job)
        if job.state in (KILLS, HANGS):
            marked[job.state] = np.array(plan.trees[0].prefix, np.int64).tobytes()
        return plan, finish

    def run_badly(session, feed, *arguments, **options):
        # By its tokens, since a job may share its run.
        fed = [array.astype(np.int64).tobytes() for array in feed.values()] if marked else []
        held = {text for text, tokens in marked.copy().items() if any(tokens in each for each in fed)}
        if KILLS in held:
            os._exit(139)
        if HANGS in held or is_due(HANG):
            threading.Event().wait()
        if is_due(FAIL):
            raise ScoringError("the run failed on the device: as was asked", retryable=True)
        output, kept = run(session, feed, *arguments, **options)
        return output * np.nan if is_due(NAN) else output, kept

    @dataclass(frozen=True)
    class Impatient(timing.Timing):
        # The usual 30 seconds would only lengthen the run.
        hung_after: float = 3.0

    for fault in _RUNS:
        signal.signal(fault, lambda number, _: due.__setitem__(number, _RUNS[number]))
    Pipeline._prepare, Session.run, timing.Timing = prepare_marked, run_badly, Impatient
    main()


if __name__ == "__main__":
    main()
