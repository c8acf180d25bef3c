"""Deadlines for runs, and when the canary is due, on a clock that the test moves."""

import pytest

from nimble_worker.worker.watchdog import Watchdog, WatchdogTiming


class Bench:
    """A model whose canary, of 100 tokens, took `canary_seconds`."""

    def __init__(self, canary_seconds=None):
        self.now, self.interrupted = 0.0, []
        self.dog = Watchdog(WatchdogTiming(tick=1), self.now)
        if canary_seconds:
            self.answer(100, canary_seconds)
            self.dog.canary_passed(canary_seconds)

    def start(self, tokens, *, is_running=True):
        run = self.dog.opened()
        run.tokens, run.is_running = tokens, is_running
        return run

    def answer(self, tokens, seconds):
        run = self.start(tokens)
        self.wait(int(seconds))
        self.dog.answered(run, seconds)

    def wait(self, seconds):
        for _ in range(seconds):
            self.now += 1
            self.interrupted += self.dog.tick(self.now)


@pytest.mark.parametrize(
    ("canary_seconds", "tokens", "deadline"),
    [(0.02, 100, 30), (0.02, 8000, 62), (10, 100, 230), (10, 1000, 2030), (None, 100, 600)],
)
def test_the_deadline_follows_the_pace_and_the_tokens(canary_seconds, tokens, deadline):
    bench = Bench(canary_seconds)
    run = bench.start(tokens)
    bench.wait(deadline - 1)
    assert bench.interrupted == []

    bench.wait(2)
    assert (bench.interrupted, bench.dog.hang) == ([run], None)

    bench.wait(deadline // 2 + 2)
    assert f"{tokens} tokens hung" in bench.dog.hang
    assert bench.interrupted == [run]


def test_a_slow_run_that_stops_is_no_hang_but_calls_the_canary_and_lengthens_the_deadline():
    bench = Bench(0.02)
    run = bench.start(100)
    bench.wait(32)

    bench.dog.failed(run, is_suspicious=False)
    assert bench.dog.is_canary_due
    bench.start(100)
    bench.wait(300)

    assert (bench.interrupted, bench.dog.hang) == ([run], None)


def test_waiting_for_a_lane_does_not_count():
    bench = Bench(1)
    bench.start(8000)
    waiting = bench.start(10, is_running=False)
    bench.wait(1000)
    assert (bench.interrupted, bench.dog.hang, waiting.seconds) == ([], None, 0)


def test_a_suspension_is_neither_a_hang_nor_the_models_pace():
    bench = Bench(0.02)
    run = bench.start(100)

    bench.now += 86400
    bench.wait(1)
    assert bench.interrupted == []
    bench.dog.answered(run, 86400)

    assert bench.dog.deadline(100) < 200


def test_a_scorer_that_starts_nothing_gets_a_canary_and_then_counts_as_hung():
    bench = Bench(0.02)
    bench.start(0, is_running=False)
    bench.wait(31)
    assert (bench.dog.is_canary_due, bench.dog.hang) == (True, None)
    bench.wait(570)
    assert "started no job" in bench.dog.hang


def test_three_failures_call_the_canary_though_others_succeed_and_invalid_jobs_never_do():
    bench = Bench(0.02)
    for _ in range(50):
        bench.dog.failed(bench.start(10), is_suspicious=False)
    for _ in range(3):
        assert not bench.dog.is_canary_due
        bench.dog.failed(bench.start(10), is_suspicious=True)
        bench.answer(10, 0.01)
    assert bench.dog.is_canary_due


@pytest.mark.parametrize(("canary_seconds", "interval"), [(0.02, 60), (5, 500)])
@pytest.mark.parametrize("is_busy", [False, True])
def test_the_canary_is_rare_and_comes_whatever_the_load(canary_seconds, interval, is_busy):
    bench = Bench(canary_seconds)
    if is_busy:
        bench.start(10**6)
    bench.wait(interval - 1)
    assert not bench.dog.is_canary_due
    bench.wait(1)
    assert bench.dog.is_canary_due
