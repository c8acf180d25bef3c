"""The fleet client's rules, on a clock that the test moves."""

from random import Random

import pytest

from nimble_worker import NimbleError, QuarantinedError
from nimble_worker.paddler.fleet.failures import Cause, Failure
from nimble_worker.paddler.fleet.policy import Delivery, Policy


class GaveUpError(NimbleError):
    pass


class Fleet:
    def __init__(self, *addresses, outage_seconds=15, max_in_flight=64):
        self.now = 0.0
        self.policy = Policy(
            addresses or ["a"], max_in_flight=max_in_flight, outage_seconds=outage_seconds, random=Random(0)
        )

    def begin(self, job=None):
        return self.policy.begin(job or Delivery(b"other"), self.now)

    def fail(self, attempt, cause):
        self.now += 0.001
        try:
            return self.policy.failed(attempt, Failure(cause, GaveUpError()), self.now)
        finally:
            self.policy.end(attempt)

    def answer(self, attempt, fingerprint="f"):
        self.policy.answered(attempt, fingerprint, self.now)
        self.policy.end(attempt)

    def delays_until_given_up(self, job, cause):
        delays = []
        while len(delays) < 10_000:
            try:
                delays.append(self.fail(self.begin(job), cause))
            except GaveUpError:
                return delays
            self.now += delays[-1]
        raise AssertionError("the job was never given up")


def test_delays_double_with_jitter_up_to_two_seconds_until_the_outage_is_too_long():
    fleet = Fleet()
    delays = fleet.delays_until_given_up(Delivery(b"job"), Cause.BALANCER_LOST)
    ceilings = [0.05, 0.1, 0.2, 0.4, 0.8, 1.6, *[2] * len(delays)]

    assert all(most / 2 <= delay <= most for delay, most in zip(delays, ceilings, strict=False))
    assert len(set(delays[6:])) == len(delays[6:]) > 3
    assert 15 <= fleet.now <= 17.1


def test_in_a_long_outage_jobs_fail_at_once_but_a_later_one_is_retried_afresh():
    fleet = Fleet()
    fleet.delays_until_given_up(Delivery(b"first"), Cause.BALANCER_LOST)
    assert fleet.delays_until_given_up(Delivery(b"second"), Cause.BALANCER_LOST) == []
    fleet.now += 3600
    assert len(fleet.delays_until_given_up(Delivery(b"third"), Cause.BALANCER_LOST)) > 5


def test_a_busy_fleet_is_not_an_outage():
    fleet, job = Fleet(), Delivery(b"job")
    for _ in range(10):
        assert fleet.fail(fleet.begin(job), Cause.UNSERVED) > 0
        fleet.now += 10
        fleet.answer(fleet.begin())


@pytest.mark.parametrize(("cause", "retries"), [(Cause.REFUSED, 0), (Cause.FAULT, 2)])
def test_a_refusal_is_final_and_a_fault_gets_three_attempts(cause, retries):
    assert len(Fleet().delays_until_given_up(Delivery(b"job"), cause)) == retries


def test_retries_run_out_and_five_answers_earn_one():
    fleet = Fleet(max_in_flight=8)

    def retries_granted():
        for count in range(1000):
            fleet.now -= 0.001  # time stands still
            try:
                fleet.fail(fleet.begin(), Cause.QUEUE_FULL)
            except GaveUpError:
                return count
        return None

    assert retries_granted() == 100
    for _ in range(51):
        fleet.answer(fleet.begin())
    assert retries_granted() == 10
    fleet.now += 2
    assert retries_granted() == 10


def test_a_full_queue_narrows_the_window_and_answers_widen_it():
    fleet = Fleet()
    attempts = [fleet.begin() for _ in range(3)]
    fleet.fail(attempts.pop(), Cause.QUEUE_FULL)
    assert fleet.begin() is None

    for _ in range(11):
        fleet.answer(attempts.pop())
        attempts.append(fleet.begin())
    assert fleet.begin() is not None
    assert fleet.begin() is None


def test_jobs_spread_over_balancers_and_avoid_a_lost_one_until_it_answers_a_trial():
    fleet = Fleet("a", "b")
    first, second = fleet.begin(), fleet.begin()
    assert [attempt.balancer.address for attempt in (first, second)] == ["a", "b"]

    assert fleet.fail(first, Cause.BALANCER_LOST) == 0
    assert {fleet.begin().balancer.address for _ in range(5)} == {"b"}

    fleet.now += 1
    trial = fleet.begin()
    assert [trial.balancer.address, fleet.begin().balancer.address] == ["a", "b"]
    fleet.answer(trial)
    assert {fleet.begin().balancer.address for _ in range(5)} == {"a"}


def test_a_resting_balancer_is_no_reason_to_skip_the_delay_at_another():
    fleet = Fleet("a", "b")
    fleet.fail(fleet.begin(), Cause.BALANCER_LOST)
    assert fleet.fail(fleet.begin(), Cause.QUEUE_FULL) > 0


def test_a_job_that_lost_two_workers_is_refused_for_ten_minutes():
    fleet, job = Fleet(), Delivery(b"poison")
    fleet.fail(fleet.begin(job), Cause.WORKER_LOST)
    with pytest.raises(QuarantinedError):
        fleet.fail(fleet.begin(job), Cause.WORKER_LOST)

    fleet.now += 599.5
    assert fleet.begin() is not None
    with pytest.raises(QuarantinedError, match="another 1 seconds"):
        fleet.begin(Delivery(b"poison"))
    fleet.now += 1
    assert fleet.begin(Delivery(b"poison")) is not None


def test_jobs_that_lost_a_worker_together_are_sent_again_one_at_a_time():
    fleet, jobs = Fleet(), [Delivery(b"poison"), Delivery(b"bystander")]
    for attempt in [fleet.begin(job) for job in jobs]:
        fleet.fail(attempt, Cause.WORKER_LOST)

    poison = fleet.begin(jobs[0])
    assert fleet.begin(jobs[1]) is None
    assert fleet.begin() is not None
    with pytest.raises(QuarantinedError):
        fleet.fail(poison, Cause.WORKER_LOST)
    assert fleet.begin(jobs[1]) is not None


def test_copies_lost_together_lost_balancers_and_losses_before_an_answer_do_not_add_up():
    fleet = Fleet()
    for _ in range(3):
        for attempt in [fleet.begin(Delivery(b"job")) for _ in range(3)]:
            fleet.fail(attempt, Cause.WORKER_LOST)
        for cause in (Cause.BALANCER_LOST, Cause.UNSERVED):
            fleet.fail(fleet.begin(Delivery(b"job")), cause)
        attempt = fleet.begin(Delivery(b"job"))
        assert attempt is not None
        fleet.answer(attempt)


def test_the_search_for_a_pin_ends_after_two_seconds_unless_its_worker_is_heard_from():
    fleet, job = Fleet(), Delivery(b"job", pin="wanted")
    for _ in range(30):
        assert fleet.fail(fleet.begin(job), Cause.DECLINED) == 0
        fleet.now += 1
        fleet.answer(fleet.begin(), "wanted")

    fleet.delays_until_given_up(job, Cause.DECLINED)
    assert fleet.now == pytest.approx(32, abs=0.1)
