"""The running agent over models that go wrong."""

import itertools
import json
import math
import threading

import pytest

from nimble_worker.core.errors import ModelError, ScoringError, UnavailableError
from nimble_worker.core.result import NoulAnswer
from nimble_worker.worker.canary import CANARY
from nimble_worker.worker.ticket import Ticket
from tests.rigs.fakes import PATIENCE, FakePipeline, eventually, job_text


class Ailing(FakePipeline):
    """Its logit can be moved, and `ailment(job)` runs before each job."""

    logit = 1.0

    def ailment(self, job):
        pass

    def _score(self, job):
        self.ailment(job)
        answer = NoulAnswer(noul=0.75, logits={"false": 0.0, "true": self.logit})
        result = super()._score(job)
        return result.model_copy(update={"answers": dict.fromkeys(result.answers, answer)})


class Stoppable(Ticket):
    """A run that goes on until it is interrupted, as a real one that is merely slow."""

    def __init__(self):
        super().__init__()
        self.tokens, self.run_started_at = 1, 1.0
        self.set_running_or_notify_cancel()

    def cancel(self):
        self.set_exception(UnavailableError("the job was cancelled"))
        return False


def broken(job):
    raise ScoringError("the device is gone", retryable=True)


def reasons(peer):
    return json.dumps(peer.status["issues"])


@pytest.fixture
def serving(listener, start_worker):
    def start(**options):
        worker = start_worker(listener, **{"make_pipeline": Ailing} | options)
        return worker, listener.greet().until_serving()

    return start


def test_one_changed_bit_withdraws_an_idle_worker_until_a_reload_gives_the_old_bits(serving):
    worker, peer = serving(canary_interval=0.05)
    known = peer.metadata()["canary.answer"]
    worker.before_load["configured"] = lambda report: worker.release.wait(PATIENCE)

    worker.pipeline.logit = math.nextafter(1.0, 2.0)

    peer.until_status(slots_total=0)
    assert f"answer changed from {known}" in reasons(peer)
    assert "canary" in worker.agent.health().fault
    assert peer.ask("late")["error"]["code"] == "unavailable"
    worker.release.set()
    peer.until_status(slots_total=2, issues=[], state_application_status="Applied")
    assert (peer.metadata()["canary.answer"], worker.agent.health().obstacle) == (known, None)
    assert [pipeline.closed for pipeline in worker.pipelines] == [True, False]
    assert worker.observer.jobs == []


def test_a_worker_whose_reloads_give_other_bits_gives_up(serving, monkeypatch):
    worker, peer = serving(canary_interval=0.05)

    monkeypatch.setattr(Ailing, "logit", 2.0)

    peer.until(lambda: peer.deregistered)
    worker.ended.result(PATIENCE)
    assert (worker.agent.has_given_up, len(worker.pipelines), peer.slots_shown) == (True, 3, [0, 2, 0])
    assert "3 faults" in reasons(peer)


def test_a_model_whose_bits_vary_is_never_offered(listener, start_worker, monkeypatch):
    logits = itertools.count()
    monkeypatch.setattr(Ailing, "logit", property(lambda _: next(logits)))
    start_worker(listener, make_pipeline=Ailing)
    peer = listener.greet()

    peer.until_status(state_application_status="AttemptedAndNotAppliable")

    assert (peer.slots_shown, "answer changed" in reasons(peer)) == ([0], True)


def test_repeated_failures_call_the_canary_which_withdraws_a_broken_worker(serving):
    worker, peer = serving()
    worker.pipeline.ailment = broken

    assert [peer.ask(str(number))["error"]["code"] for number in range(3)] == ["scoring_failed"] * 3

    peer.until(lambda: peer.slots_shown == [0, 2, 0, 2])
    assert worker.observer.events.count("canary_failed") == 1
    assert "answers" in peer.ask("after")


def test_bad_jobs_never_withdraw_a_sound_worker(serving):
    worker, peer = serving()

    for number in range(9):
        assert peer.ask(str(number), "crash")["error"]["code"] == "scoring_failed"

    eventually(lambda: worker.observer.events.count("canary_passed") > 1)
    assert "answers" in peer.ask("good")
    assert (peer.slots_shown, len(worker.pipelines)) == ([0, 2], 1)


def test_a_canary_that_fails_only_beside_a_greedy_job_withdraws_nothing(serving):
    worker, peer = serving()
    starved = threading.Event()

    def starve(job):
        if job is CANARY and not worker.release.is_set():
            starved.set()
            raise ScoringError("out of memory")

    worker.pipeline.ailment = starve
    peer.send(peer.prompt("greedy", job_text("hold")))
    eventually(lambda: "hold" in worker.pipeline.started)
    for number in range(3):
        peer.ask(str(number), "crash")
    assert starved.wait(PATIENCE)
    peer.send(peer.prompt("behind", job_text()))
    peer.until(lambda: len(peer.open["behind"]) >= 2)
    worker.release.set()

    assert "answers" in peer.reply("greedy")
    assert "answers" in peer.reply("behind")
    assert peer.slots_shown == [0, 2]


def test_a_slow_job_that_can_be_stopped_costs_only_itself(serving):
    worker, peer = serving(hung_after=1)
    usual = worker.pipeline.enqueue
    worker.pipeline.enqueue = lambda job: Stoppable() if job.state == "slow" else usual(job)

    error = peer.ask("slow", "slow")["error"]

    assert (error["code"], error["retryable"], error["overdue"]) == ("scoring_failed", True, True)
    eventually(lambda: worker.observer.events.count("canary_passed") == 2)
    assert "answers" in peer.ask("next")
    assert peer.slots_shown == [0, 2]


def test_a_hung_run_fails_the_open_jobs_and_the_worker_recovers_if_it_ever_ends(serving):
    worker, peer = serving(hung_after=1, slots=3)
    for state in ("hold 1", "hold 2"):
        peer.send(peer.prompt(state, job_text(state)))
    eventually(lambda: {"hold 1", "hold 2"} <= set(worker.pipeline.started))

    error = peer.ask("queued")["error"]
    peer.until_status(slots_total=0)
    worker.release.set()

    assert (error["code"], error["retryable"], "hung" in error["message"]) == ("unavailable", True, True)
    assert all(peer.reply(state)["error"]["retryable"] for state in ("hold 1", "hold 2"))
    peer.until_status(slots_total=3, issues=[], slots_processing=0)
    assert worker.observer.events.count("run_hung") == 1


@pytest.mark.parametrize("stuck_in", ["a cancelled job", "the canary", "close", "the reload"])
def test_a_worker_with_a_thread_that_stays_stuck_gives_up(serving, stuck_in):
    worker, peer = serving(hung_after=0.4, canary_interval=0.05 if stuck_in[0] == "t" else 600, first_run=1)

    def stick(*_):
        worker.release.wait(PATIENCE)

    if stuck_in == "a cancelled job":
        peer.send(peer.prompt("a", job_text("hold")))
        eventually(lambda: "hold" in worker.pipeline.started)
        peer.send(peer.stop("a"))
    elif stuck_in == "the canary":
        worker.pipeline.ailment = stick
    elif stuck_in == "close":
        worker.pipeline.close = stick
        peer.send(peer.set_state({"LocalToAgent": "/next"}))
    else:
        worker.before_load["configured"], worker.pipeline.ailment = stick, broken

    peer.until(lambda: peer.deregistered)
    assert (peer.status["slots_total"], "hung" in reasons(peer)) == (0, True)
    assert worker.agent.has_given_up
    assert worker.agent.health().fault


def test_a_worker_that_cannot_reload_gives_up(serving):
    def gone(report):
        raise ModelError("the device is gone")

    worker, peer = serving(canary_interval=0.05)
    worker.before_load["configured"], worker.pipeline.ailment = gone, broken

    peer.until(lambda: peer.deregistered)

    assert "could not be loaded again: the device is gone" in reasons(peer)
    assert worker.observer.events.count("load_failed") == 2
