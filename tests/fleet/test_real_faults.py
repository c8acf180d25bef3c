"""Jobs and workers that go wrong, and a slow task beside a fast one, through a real balancer."""

import json
import math
import sys
from pathlib import Path

import pytest

from nimble_worker import FleetClassifier, QuarantinedError, ScoringError
from nimble_worker.worker.pipelines import Pipelines
from tests.rigs.fakes import PATIENCE, FakePipeline, FakeWorker
from tests.support import command

pytestmark = pytest.mark.paddler

QUESTIONS = {"q": {"type": "noul"}}


def job(state, **fields):
    return {"state": state, "questions": QUESTIONS} | fields


@pytest.fixture
def batch(tmp_path, spawn, balancer):
    """The exit status, and each row's error code or else None."""
    (tmp_path / "q.json").write_text(json.dumps(QUESTIONS))

    def run(texts):
        (tmp_path / "in.txt").write_text("\n".join(texts))
        arguments = "batch", "in.txt", "-q", "q.json", "-o", "out.jsonl", "--balancer", balancer.inference
        status = spawn(command(*arguments, "--resume"), cwd=tmp_path).wait(4 * PATIENCE)
        rows = map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines())
        return status, [row.get("error", {}).get("code") for row in rows]

    return run


class Faulty(FakePipeline):
    """While `is_faulty`, it fails each state that starts with "nan"."""

    is_faulty = True

    def _score(self, job):
        result = super()._score(job)
        if self.is_faulty and job.state.startswith("nan"):
            raise ScoringError("a logit is NaN", retryable=True)
        return result


def test_a_device_fault_is_tried_on_each_other_worker_whichever_paddler_prefers(balancer, start_worker):
    workers = [start_worker(balancer, model=name, make_pipeline=Faulty) for name in "abc"]
    balancer.await_slots(6)

    with FleetClassifier(balancer.inference) as fleet:
        for sound in workers:
            for worker in workers:
                worker.pipeline.is_faulty = worker is not sound
            state = f"nan but on {sound.pipeline.name}"
            assert fleet.classify(state, QUESTIONS).model == sound.pipeline.name
            assert max(worker.pipeline.started.count(state) for worker in workers) == 1


def test_a_lone_worker_gets_a_fault_again_and_then_its_caller_hears_of_it(balancer, start_worker):
    worker = start_worker(balancer, make_pipeline=Faulty, decline_hold=0.01)
    balancer.await_slots(2)
    with FleetClassifier(balancer.inference) as fleet, pytest.raises(ScoringError, match="NaN"):
        fleet.classify("nan", QUESTIONS)
    assert worker.pipeline.started.count("nan") == 3


def test_a_job_that_hangs_workers_takes_two_also_when_it_is_sent_again(balancer, start_worker):
    # A fake run cannot be interrupted, so "hold" hangs it.
    workers = [start_worker(balancer, hung_after=2) for _ in range(3)]
    balancer.await_slots(6)

    with FleetClassifier(balancer.inference, outage_seconds=math.inf) as fleet:
        for _ in range(2):
            assert isinstance(fleet.submit(job("hold")).exception(2 * PATIENCE), QuarantinedError)
        assert fleet.classify("hello", QUESTIONS).model == "configured"

    runs = [sum(pipeline.started.count("hold") for pipeline in worker.pipelines) for worker in workers]
    assert sorted(runs) == [0, 1, 1]


@pytest.fixture
def start_mortal(balancer, spawn):
    arguments = [sys.executable, "-m", "tests.rigs.mortal_worker", balancer.management, "4"]
    return lambda: spawn(arguments, cwd=Path(__file__).parents[2])


def test_a_job_that_kills_workers_takes_two_and_no_gateway_blames_a_bystander(balancer, start_mortal):
    workers = [start_mortal()]
    balancer.await_slots(4)
    # The fleet is empty while each process starts, which a busy machine can make into an outage.
    patient = {"outage_seconds": math.inf, "deadline_seconds": 4 * PATIENCE}
    with (
        FleetClassifier(balancer.inference, **patient) as first,
        FleetClassifier(balancer.inference, **patient) as second,
    ):
        bystanders = [fleet.submit(job(f"slow {n}")) for n, fleet in enumerate([second, first])]
        poison = first.submit(job("poison"))
        # One worker at a time, so that all three meet on each.
        for _ in range(2):
            workers[-1].wait(2 * PATIENCE)
            assert "Traceback" not in workers[-1].log_path.read_text(), "it died, but not of the job"
            workers.append(start_mortal())

        assert isinstance(poison.exception(PATIENCE), QuarantinedError)
        assert [each.result(2 * PATIENCE).usage.input_tokens for each in bystanders] == [6, 6]
        with pytest.raises(QuarantinedError):
            first.classify("poison", QUESTIONS, logits=True)
    assert [worker.poll() for worker in workers] == [1, 1, None]


def test_a_row_that_kills_workers_takes_two_also_after_a_resume(balancer, start_mortal, batch):
    workers = [start_mortal() for _ in range(3)]
    balancer.await_slots(12)

    for _ in range(2):
        assert batch(["slow", "poison", "row"]) == (3, [None, "job_quarantined", None])
    assert [worker.poll() for worker in workers].count(None) == 1


def test_a_resume_finishes_the_rows_that_every_worker_failed(balancer, start_worker, batch):
    worker, texts = start_worker(balancer, make_pipeline=Faulty, decline_hold=0.01), ["row", "nan", "last"]
    assert batch(texts) == (3, [None, "scoring_failed", None])
    worker.pipeline.is_faulty = False
    assert batch(texts) == (0, [None] * 3)
    assert worker.pipeline.started.count("row") == 1


@pytest.mark.parametrize(("slots", "offered"), [(None, 6), (2, 4)])
def test_a_fast_task_is_answered_while_a_slow_one_has_more_jobs_than_any_limit(
    balancer, start_worker, monkeypatch, slots, offered
):
    def two_models(worker, choice, report):
        worker.pipelines += [FakePipeline(name, worker.release) for name in ("fast", "slow")]
        by_task = {pipeline.name: pipeline for pipeline in worker.pipelines}
        return Pipelines(by_task, {name: name for name in by_task}, by_task, is_catalogue=True)

    monkeypatch.setattr(FakeWorker, "_load", two_models)
    worker = start_worker(balancer, slots=slots)
    balancer.await_slots(offered)

    with FleetClassifier(balancer.inference, max_in_flight=16) as fleet:
        slow = [fleet.submit(job(f"hold {n}", model="slow")) for n in range(40)]
        balancer.agent(slots_processing=16)
        fast = [fleet.submit(job(f"job {n}", model="fast")) for n in range(40)]

        assert {ticket.result(PATIENCE).model for ticket in fast} == {"fast"}
        assert not any(ticket.done() for ticket in slow)
        worker.release.set()
    assert {ticket.result(0).model for ticket in slow} == {"slow"}
    balancer.await_slots(offered)
