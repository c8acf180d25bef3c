"""How much a run takes on, with no fleet and no clock."""

import asyncio
from itertools import count

from nimble_worker.batch.concurrency import ConcurrencyLimit
from nimble_worker.batch.scoring import score_in_order
from nimble_worker.core.job import Job
from tests.batch.rig import InstantScorer
from tests.rigs.fakes import eventually


def room(pace, now):
    """How many jobs an idle run that has just ended one would have out."""
    pace.in_flight = 1
    pace.end(now)
    while pace.start(now):
        pass
    return pace.in_flight


def test_the_window_doubles_up_to_the_limit_while_slots_are_free():
    for most, expected in [(None, [1, 2, 4, 4, 4]), (6, [1, 2, 4, 6, 6])]:
        pace, seen = ConcurrencyLimit(most), []
        for _ in expected:
            seen.append(room(pace, 0))
            pace.saw_free_slot(0)
        assert seen == expected


def test_a_queue_stops_new_jobs_and_halves_the_window_which_then_grows_slowly():
    pace = ConcurrencyLimit(8)
    for _ in range(3):
        pace.saw_free_slot(0)
    pace.saw_queue(10)
    assert room(pace, 10) == 0
    seen = []
    for now in (10.2, 10.9, 11.0, 11.2, 12.0):
        pace.saw_free_slot(now)
        seen.append(room(pace, now))
    assert seen == [4, 4, 5, 5, 6]


def test_a_fleet_that_always_queues_still_gets_a_job_now_and_then():
    pace = ConcurrencyLimit(8)
    pace.saw_queue(0)
    assert room(pace, 0) == 0
    assert [pace.start(now) for now in (1.9, 2.0, 60.0)] == [False, True, False]


def test_counted_slots_give_half_the_fleet_and_leave_one_free():
    def allowed(most=None, ours=0, **counts):
        pace = ConcurrencyLimit(most)
        pace.in_flight = ours
        pace.counted(**{"queued": 0, "busy": 0} | counts, now=0)
        return room(pace, 0)

    assert [allowed(slots=slots) for slots in (0, 1, 2, 40)] == [0, 1, 1, 20]
    assert [allowed(slots=40, busy=busy, ours=5) for busy in (5, 35, 45)] == [20, 9, 0]
    assert (allowed(3, slots=40), allowed(64, slots=40), allowed(slots=40, queued=1)) == (3, 39, 0)


def test_only_a_few_jobs_are_held_and_stopping_withdraws_them():
    held = []

    class Stalling(InstantScorer):
        async def score(self, job):
            if len(self.jobs) >= 100:
                held.append(asyncio.Future())
                await held[-1]
            return await super().score(job)

    endless = ((number, Job(f"text {number}", ())) for number in count())
    outcomes = score_in_order(Stalling(), endless)
    assert [next(outcomes)[0] for _ in range(100)] == list(range(100))
    eventually(lambda: len(held) >= 2)
    outcomes.close()
    eventually(lambda: all(job.cancelled() for job in held))
    assert len(held) <= 10
