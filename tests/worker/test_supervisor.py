"""The library's watchdog, over real tiny models."""

import sys
import threading
from concurrent.futures import wait
from functools import partial

import pytest

from nimble_worker import Classifier, ModelError, ScoringError
from nimble_worker.engine.session import Session
from nimble_worker.worker import supervisor
from nimble_worker.worker.pipeline import Pipeline
from nimble_worker.worker.watchdog import Watchdog, WatchdogTiming
from tests.reference_jobs import TICKET
from tests.rigs.fakes import PATIENCE, eventually


@pytest.fixture(autouse=True)
def quick_ticks(monkeypatch):
    monkeypatch.setattr(supervisor, "WatchdogTiming", partial(WatchdogTiming, tick=0.01))


def stall_one_run(monkeypatch, wait, deadline):
    run = Session.run

    def stalled(session, feed, interrupt, **options):
        monkeypatch.setattr(Session, "run", run)
        wait(interrupt)
        return run(session, feed, interrupt, **options)

    monkeypatch.setattr(Session, "run", stalled)
    monkeypatch.setattr(Watchdog, "deadline", lambda *_: deadline)


@pytest.mark.parametrize(("model", "questions"), [("tiny_t5", "triage"), ("routing", None)])
def test_an_overdue_run_is_stopped_and_the_next_job_has_its_usual_bits(
    request, monkeypatch, model, questions
):
    with Classifier(request.getfixturevalue(model), device="cpu") as classifier:
        usual = classifier.classify("Late again.", questions, logits=True)
        stall_one_run(monkeypatch, lambda interrupt: eventually(lambda: interrupt.options.terminate), 2)
        with pytest.raises(ScoringError, match="far longer") as caught:
            classifier.classify("Late again.", questions)
        assert caught.value.retryable
        assert classifier.classify("Late again.", questions, logits=True) == usual


def test_a_hang_fails_every_job_and_does_not_hold_up_closing(tiny_t5, monkeypatch, caplog):
    release = threading.Event()
    stall_one_run(monkeypatch, lambda _: release.wait(2 * PATIENCE), 0.1)
    try:
        with Classifier(tiny_t5, device="cpu") as classifier:
            jobs = [classifier.submit(TICKET) for _ in range(8)]
        errors = [job.exception(PATIENCE) for job in [*jobs, classifier.submit(TICKET)]]
    finally:
        release.set()
    assert [(isinstance(error, ModelError), "hung" in str(error)) for error in errors] == [(True, True)] * 9
    # The run comes back after all, and finds its job and the waiting ones settled.
    classifier._pipelines.close()
    assert [job.exception() for job in jobs] == errors[:8]
    assert [record for record in caplog.records if record.name == "concurrent.futures"] == []


def test_a_cancelled_job_and_a_callback_that_exits_strand_nobody_after_a_hang(tiny_t5, monkeypatch):
    release = threading.Event()
    stall_one_run(monkeypatch, lambda _: release.wait(2 * PATIENCE), 1)
    classifier = Classifier(tiny_t5, device="cpu")
    try:
        jobs = [classifier.submit(TICKET) for _ in range(8)]
        jobs[0].add_done_callback(lambda _: sys.exit(1))
        assert jobs[-1].cancel()
        assert wait(jobs, PATIENCE).not_done == set()
    finally:
        release.set()
        classifier._pipelines.close()


def test_closing_from_callbacks_answers_the_open_jobs_and_frees_the_model(routing, monkeypatch):
    release, freed, close = threading.Event(), threading.Event(), Pipeline.close
    monkeypatch.setattr(Pipeline, "close", lambda pipeline: (close(pipeline), freed.set()))
    stall_one_run(monkeypatch, lambda _: release.wait(PATIENCE), 600)
    classifier = Classifier(routing, device="cpu")
    jobs = [classifier.submit({"state": "Late again."}) for _ in range(50)]
    for job in jobs:
        job.add_done_callback(lambda _: classifier.close())
    release.set()
    assert [job.exception(PATIENCE) for job in jobs] == [None] * 50
    assert freed.wait(PATIENCE)


def test_closing_does_not_wait_for_a_job_that_ctrl_c_kept_from_the_queue():
    def interrupted(_):
        raise KeyboardInterrupt

    watching, freed = supervisor.Supervisor(), threading.Event()
    with pytest.raises(KeyboardInterrupt):
        watching.watch(interrupted)
    threading.Thread(target=watching.close, args=[freed.set], daemon=True).start()
    assert freed.wait(PATIENCE)


def test_an_idle_classifier_has_no_watchdog_thread(tiny_t5):
    with Classifier(tiny_t5, device="cpu") as classifier:
        classifier.classify("Late again.", "triage")
        eventually(lambda: "nimble-watchdog" not in [thread.name for thread in threading.enumerate()])


def test_a_large_first_job_gets_time_in_proportion_to_its_tokens():
    watchdog = Watchdog(WatchdogTiming(), 0.0)
    assert [watchdog.deadline(tokens) for tokens in (10, 1000, 100_000)] == [600, 600, 60_000]
