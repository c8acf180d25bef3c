"""The fleet client, through a real balancer, to real agents over fake pipelines."""

import threading

import pytest

from nimble_worker import (
    FingerprintMismatchError,
    FleetClassifier,
    InvalidJobError,
    UnavailableError,
)
from tests.rigs.fakes import PATIENCE, eventually

pytestmark = pytest.mark.paddler

QUESTIONS = {"q": {"type": "noul"}}


def job(state):
    return {"state": state, "questions": QUESTIONS}


def test_far_more_jobs_than_the_queue_holds_are_all_answered(start_balancer, start_worker):
    balancer = start_balancer("--max-buffered-requests", "2")
    start_worker(balancer)
    balancer.await_slots(2)

    with FleetClassifier(balancer.inference) as fleet:
        tickets = [fleet.submit(job("x" * length)) for length in range(1, 301)]

    assert [ticket.result(0).usage.input_tokens for ticket in tickets] == list(range(1, 301))
    assert "Too many buffered requests" in balancer.log_path.read_text()


def test_a_job_above_paddlers_http_limit_crosses_intact_and_one_above_ours_is_refused(balancer, start_worker):
    worker = start_worker(balancer)
    balancer.desire("None", context_size=0)
    state, question = 'é\u2028"\n' * 700_000, "a\u2028b\x85"

    with FleetClassifier(balancer.inference) as fleet:
        balancer.await_slots(2)
        eventually(lambda: not fleet.submit(job("x" * 9000)).exception())
        assert list(fleet.classify(state, {question: {"type": "noul"}}).answers) == [question]
        with pytest.raises(InvalidJobError, match="the limit is 8388608"):
            fleet.classify("x" * 2**23, QUESTIONS)

    assert worker.pipeline.started[-1] == state


def test_cancelling_frees_the_slot(balancer, start_worker):
    worker = start_worker(balancer)
    with FleetClassifier(balancer.inference) as fleet:
        ticket = fleet.submit(job("hold"))
        eventually(lambda: worker.pipelines and "hold" in worker.pipeline.started)

        assert ticket.cancel()

        balancer.agent(slots_processing=0, seconds=10)


def test_a_pin_finds_its_worker_whichever_paddler_prefers_and_no_other_runs_the_job(balancer, start_worker):
    workers = [start_worker(balancer, model=name) for name in "abcd"]
    balancer.await_slots(8)

    for worker in workers:
        name = worker.pipeline.name
        with FleetClassifier(balancer.inference, fingerprint=worker.pipeline.fingerprint.id) as fleet:
            assert fleet.classify(name, QUESTIONS).model == name
            assert {ticket.result().model for ticket in [fleet.submit(job(name)) for _ in range(8)]} == {name}
    with FleetClassifier(balancer.inference, fingerprint="0" * 16) as fleet:
        assert isinstance(fleet.submit(job("nobody's")).exception(PATIENCE), FingerprintMismatchError)

    scored = [
        [state for state in worker.pipeline.started if state in (*"abcd", "nobody's")] for worker in workers
    ]
    assert scored == [[name] * 9 for name in "abcd"]
    eventually(lambda: balancer.busy_slots() == 0)


@pytest.mark.parametrize("gracefully", [False, True])
def test_a_job_outlives_two_restarts_of_its_balancer(balancer, start_worker, gracefully):
    worker = start_worker(balancer, slots=4)

    def worker_runs(count):
        eventually(lambda: worker.pipelines and worker.pipeline.submitted.count("hold") == count)

    with FleetClassifier(balancer.inference) as fleet:
        ticket = fleet.submit(job("hold"))
        for count in (1, 2):
            worker_runs(count)
            if gracefully:
                balancer.terminate()
            balancer.kill(after_seconds=1 if gracefully else 0)
            balancer.start()
        worker_runs(3)
        worker.release.set()

        assert ticket.result(PATIENCE).model == "configured"


def test_jobs_fail_over_to_a_second_balancer(start_balancer, start_worker):
    balancers = [start_balancer(), start_balancer()]
    first, second = (
        start_worker(balancer, model=name) for balancer, name in zip(balancers, "ab", strict=True)
    )
    second.release.set()
    with FleetClassifier([balancer.inference for balancer in balancers]) as fleet:
        ticket = fleet.submit(job("hold"))
        eventually(lambda: first.pipelines and "hold" in first.pipeline.started)

        balancers[0].kill()

        assert ticket.result(PATIENCE).model == "b"


@pytest.mark.parametrize("item_timeout", ["30000", "1500"])
def test_jobs_get_past_the_frozen_worker_that_paddler_prefers(start_balancer, start_worker, item_timeout):
    balancer = start_balancer("--inference-item-timeout", item_timeout)
    workers = {name: start_worker(balancer, model=name, slots=1) for name in "ab"}
    balancer.await_slots(2)
    thaw = threading.Event()

    try:
        with FleetClassifier(balancer.inference, max_in_flight=1, deadline_seconds=20) as fleet:
            preferred = workers.pop(fleet.classify("who is first?", QUESTIONS).model)
            eventually(lambda: balancer.busy_slots() == 0)
            preferred._loop.call_soon_threadsafe(thaw.wait)

            assert {fleet.classify(f"job {n}", QUESTIONS).model for n in range(3)} == set(workers)
            if item_timeout == "30000":
                # The first job's first sending, which kept the other two away.
                eventually(lambda: balancer.busy_slots() == 1)
        if balancer.version == "3.0.0" or (balancer.version >= "4.1" and item_timeout == "30000"):
            # Only the worker's word frees a withdrawn job's slot, or on 4.1 one more item timeout.
            assert balancer.busy_slots() == 1
            thaw.set()
        eventually(lambda: balancer.busy_slots() == 0, seconds=10)
    finally:
        thaw.set()


def test_the_management_address_is_recognised_as_the_wrong_one(balancer):
    fleet = FleetClassifier(balancer.management, outage_seconds=0)
    with fleet, pytest.raises(UnavailableError, match="--inference-addr"):
        fleet.classify("hello", QUESTIONS)
