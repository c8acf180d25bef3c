"""How waiting jobs share a run. A decoder stands in, as it runs each tree of a call by itself."""

import queue
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from nimble_worker import Classifier, InvalidJobError, ScoringError, UnavailableError
from nimble_worker.checkpoints.files import ignore_progress
from nimble_worker.core.settings import model_settings
from nimble_worker.engine.decoder_runner import DecoderRunner, DecoderSpec
from nimble_worker.worker.pipeline import Pipeline

PATIENCE = 60
PACKED_TOKENS = 3000


def job(state):
    return {"state": state, "questions": {"late": {"type": "noul"}}}


class Runs:
    """Holds each run until the test lets it go. A run fails if it holds a tree that `is_poisoned`."""

    def __init__(self):
        self.started, self.released, self.is_held = queue.Queue(), queue.Queue(), True
        self.is_poisoned = lambda _: False

    def enter(self, trees):
        self.started.put(len(trees))
        if self.is_held:
            self.released.get(timeout=PATIENCE)
        if any(map(self.is_poisoned, trees)):
            raise ScoringError("poisoned")

    def next_size(self):
        return self.started.get(timeout=PATIENCE)

    def release(self, *, for_good=False):
        self.is_held = not for_good
        self.released.put(None)


@pytest.fixture
def runs(monkeypatch):
    runs, run = Runs(), DecoderRunner.run

    def held(runner, trees, interrupt):
        runs.enter(trees)
        return run(runner, trees, interrupt)

    monkeypatch.setattr(DecoderRunner, "run", held)
    monkeypatch.setattr(DecoderSpec, "packed_tokens", lambda *_: PACKED_TOKENS)
    return runs


@pytest.fixture
def busy(runs, tiny_llama):
    """Its lane is held by a first job."""
    with Classifier(tiny_llama) as classifier:
        classifier.submit(job("first"))
        assert runs.next_size() == 1
        yield classifier
        runs.release(for_good=True)


def test_jobs_that_wait_share_the_next_run_and_each_gets_its_own_answer(runs, busy):
    jobs = [job("late " * count) for count in range(1, 6)]
    futures = [busy.submit(each) for each in jobs]
    runs.release(for_good=True)
    assert runs.next_size() == 5
    assert [future.result() for future in futures] == [busy.submit(each).result() for each in jobs]
    assert sum(future.run_share for future in futures) == pytest.approx(1)


def test_a_long_job_does_not_join_short_ones(runs, busy):
    futures = [busy.submit(job(state)) for state in ("a", "b", "x" * PACKED_TOKENS, "c")]
    runs.release(for_good=True)
    assert [runs.next_size() for _ in range(3)] == [2, 1, 1]
    assert all(future.result() for future in futures)


def test_a_job_that_is_refused_or_fails_harms_no_neighbour(runs, busy):
    runs.is_poisoned = lambda tree: len(tree.prefix) > 1000
    first, refused, poisoned, last = (busy.submit(job("x" * count)) for count in (1, 9000, 1000, 2))
    runs.release(for_good=True)
    assert runs.next_size() == 3
    assert isinstance(refused.exception(), InvalidJobError)
    assert isinstance(poisoned.exception(), ScoringError)
    assert first.result().answers
    assert last.result().answers


def test_cancelling_any_job_of_a_run_stops_it_and_the_others_run_again_together(runs, busy):
    first, cancelled, last = (busy.submit(job(state)) for state in "abc")
    runs.release()
    assert runs.next_size() == 3
    cancelled.cancel()
    runs.release(for_good=True)
    assert runs.next_size() == 2
    assert isinstance(cancelled.exception(), UnavailableError)
    assert first.result().answers
    assert last.result().answers


def test_a_blocking_call_that_finds_no_idle_lane_waits_its_turn(runs, busy):
    with ThreadPoolExecutor(1) as caller:
        answered = caller.submit(busy.classify, **job("a"))
        runs.release(for_good=True)
        assert answered.result(PATIENCE) == busy.submit(job("a")).result()


def test_a_blocking_call_after_closing_is_refused(runs, tiny_llama):
    classifier = Classifier(tiny_llama)
    classifier.close()
    with pytest.raises(UnavailableError, match="closed"):
        classifier.classify(**job("a"))


@pytest.mark.parametrize(("given", "lanes"), [({}, 3), ({"threads": 2}, 1), ({"lanes": 2}, 2)])
def test_in_bulk_each_core_has_a_lane_unless_the_user_chose(runs, tiny_llama, monkeypatch, given, lanes):
    monkeypatch.setattr("nimble_worker.worker.startup.usable_cores", lambda: 3)
    settings = model_settings(model=tiny_llama, device="cpu", **given)
    with closing(Pipeline(settings, ignore_progress, in_bulk=True)) as pipeline:
        assert pipeline.lanes == lanes
