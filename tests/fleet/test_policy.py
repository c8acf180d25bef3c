"""The fleet client's rules, on a clock that the test moves."""

import math
from random import Random

import pytest

from nimble_worker import NimbleError, QuarantinedError
from nimble_worker.fleet.failures import Cause, Failure
from nimble_worker.fleet.policy import Delivery, Policy
from nimble_worker.paddler.terms import STARTED, WAITING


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

    def told(self, job, notice):
        attempt = self.begin(job)
        self.policy.heard(attempt, None, self.now, notice)
        return attempt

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


def test_an_outage_is_timed_from_the_last_worker_that_died_even_if_none_was_heard_from():
    fleet, poison, bystander = Fleet(), Delivery(b"poison"), Delivery(b"bystander")
    for attempt in [fleet.begin(poison), fleet.begin(bystander)]:
        fleet.fail(attempt, Cause.WORKER_LOST)
    # Each successor takes eleven seconds to start, one more than Paddler queues a job for.
    for job, last in ((poison, Cause.WORKER_LOST), (bystander, Cause.UNSERVED)):
        fleet.now += 10
        assert fleet.fail(fleet.begin(job), Cause.UNSERVED) > 0
        fleet.now += 1
        assert fleet.fail(fleet.begin(job), last) > 0

    fleet.now += 4
    with pytest.raises(GaveUpError):
        fleet.fail(fleet.begin(bystander), Cause.UNSERVED)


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


@pytest.mark.parametrize("cause", [Cause.WORKER_LOST, Cause.OVERDUE])
def test_a_job_is_barred_at_its_second_loss_for_which_it_ran_alone(cause):
    fleet, job = Fleet(), Delivery(b"poison")
    fleet.fail(fleet.begin(job), cause)
    second = fleet.told(job, STARTED)
    assert second.terms.alone
    assert fleet.begin(Delivery(b"poison")) is None, "a resubmission waits for the verdict"

    with pytest.raises(QuarantinedError, match="on 2 workers"):
        fleet.fail(second, cause)
    with pytest.raises(QuarantinedError):
        fleet.begin(Delivery(b"poison"))


def test_deaths_that_a_job_only_waited_through_do_not_count():
    fleet, job = Fleet(), Delivery(b"innocent")
    fleet.fail(fleet.begin(job), Cause.WORKER_LOST)
    for _ in range(10):
        fleet.now += 5
        fleet.fail(fleet.told(job, WAITING), Cause.WORKER_LOST)

    fleet.answer(fleet.told(job, STARTED))
    assert not fleet.begin(Delivery(b"innocent")).terms.alone


def test_a_suspect_waits_until_workers_have_stopped_dying_but_not_for_ever():
    fleet, job = Fleet(), Delivery(b"job")
    fleet.fail(fleet.begin(job), Cause.WORKER_LOST)
    waits = []
    for second in range(1, 12):
        fleet.now = second
        fleet.fail(fleet.begin(Delivery(b"other %d" % second)), Cause.WORKER_LOST)
        waits.append(fleet.policy.calm_at(job, fleet.now))
    assert waits == pytest.approx([2.5, 3.5, 4.5, 5.5, 6.5, 7.5, 8.5, 9.5, 10, 10, 10], abs=0.01)


def test_a_task_that_fills_the_window_leaves_another_its_share():
    fleet = Fleet(max_in_flight=8)

    def taken(task):
        return sum(fleet.begin(Delivery(b"job", task=task)) is not None for _ in range(20))

    assert [taken("slow"), taken("fast"), taken("slow")] == [8, 4, 0]


def test_a_job_that_lost_three_older_workers_is_refused_for_ten_minutes():
    fleet, job = Fleet(), Delivery(b"poison")
    assert fleet.fail(fleet.begin(job), Cause.WORKER_LOST) < 0.1
    assert 3 <= fleet.fail(fleet.begin(job), Cause.WORKER_LOST) <= 6
    fleet.now += 3
    with pytest.raises(QuarantinedError, match="on 3 workers"):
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
    fleet.fail(poison, Cause.WORKER_LOST)
    assert fleet.begin(jobs[1]) is not None


def losses_until_quarantined(while_it_cools_off):
    fleet, job = Fleet(), Delivery(b"job")
    for losses in range(1, 10):
        try:
            delay = fleet.fail(fleet.begin(job), Cause.WORKER_LOST)
        except QuarantinedError:
            return losses
        fleet.now += delay / 2
        while_it_cools_off(fleet, losses)
        fleet.now += delay / 2
    return None


def test_a_job_is_given_more_chances_while_workers_also_die_without_it():
    def another_death(fleet, losses):
        fleet.fail(fleet.begin(Delivery(b"bystander %d" % losses)), Cause.WORKER_LOST)

    assert losses_until_quarantined(lambda *_: None) == 3
    assert losses_until_quarantined(another_death) == 5


def test_a_death_that_another_suspect_explains_excuses_nothing():
    def another_poison(fleet, losses):
        if losses <= 2:
            attempts = [fleet.begin(Delivery(name)) for name in (b"bystander %d" % losses, b"other poison")]
            for attempt in attempts:
                fleet.fail(attempt, Cause.WORKER_LOST)

    assert losses_until_quarantined(another_poison) == 3


def copy_times(fleet, job):
    times = []
    while (due := fleet.policy.copy_due(job, fleet.now)) < math.inf:
        fleet.now = due
        times.append(fleet.begin(job).sent_at)
    return times


def test_a_silent_job_is_copied_three_times_ever_more_slowly_even_with_no_room():
    fleet, job = Fleet(max_in_flight=1), Delivery(b"job")
    fleet.begin(job)
    assert copy_times(fleet, job) == [3, 9, 18]


def test_a_large_job_is_given_time_to_travel():
    fleet, job = Fleet(), Delivery(b"job", size=32 * 2**20)
    fleet.begin(job)
    assert fleet.policy.copy_due(job, 0) == 3 + 16


def test_keep_alives_put_a_copy_off():
    fleet, job = Fleet(), Delivery(b"job")
    attempt = fleet.begin(job)
    for second in range(1, 60):
        fleet.policy.heard(attempt, None, second)
        assert fleet.policy.copy_due(job, second) == second + 3


def test_where_jobs_queue_silence_is_borne_for_longer_until_they_no_longer_do():
    fleet, job, slow = Fleet(), Delivery(b"job"), Delivery(b"slow")
    attempt = fleet.begin(slow)
    fleet.now = 4
    fleet.answer(attempt)
    fleet.begin(job)
    assert fleet.policy.copy_due(job, fleet.now) == 4 + 8
    assert fleet.policy.copy_due(job, fleet.now + 60) == 4 + 3


def test_a_suspect_is_copied_only_once_a_silent_worker_is_certain_and_then_within_the_item_timeout():
    fleet, job = Fleet(), Delivery(b"job")
    fleet.fail(fleet.begin(job), Cause.WORKER_LOST)
    attempt = fleet.begin(job)
    assert copy_times(fleet, job) == []

    fleet.now += 2
    fleet.fail(attempt, Cause.WORKER_SILENT)
    sent_at = fleet.begin(job).sent_at
    assert [at - sent_at for at in copy_times(fleet, job)] == pytest.approx([0.5, 1, 1.5], abs=0.01)


@pytest.mark.parametrize("cause", sorted(set(Cause) - {Cause.REFUSED, Cause.DECLINED}, key=str))
def test_a_copy_that_fails_neither_ends_its_job_nor_is_sent_again(cause):
    fleet, job = Fleet(outage_seconds=0), Delivery(b"job")
    fleet.begin(job)
    assert fleet.fail(fleet.begin(job), cause) == math.inf


def test_copies_that_kill_workers_one_after_another_all_count():
    fleet, job = Fleet(), Delivery(b"poison")
    *first, last = [fleet.begin(job) for _ in range(3)]
    for attempt in first:
        fleet.fail(attempt, Cause.WORKER_LOST)
        fleet.now += 2
    with pytest.raises(QuarantinedError):
        fleet.fail(last, Cause.WORKER_LOST)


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
