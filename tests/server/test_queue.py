import asyncio
import threading
from collections import deque

import pytest

from nimble_worker.core.job import parse_job
from nimble_worker.server import jobs
from nimble_worker.server.admission import Admission, Turns
from tests.server.rig import PATIENCE, Running, eventually, job, refusal, status_on


def busy(api, scorer):
    connections = [api.begin(job("hold")), api.begin(job("hold"))]
    eventually(lambda: len(scorer.held) == 2)
    return connections


def test_a_full_queue_refuses_before_the_body_and_finishes_the_rest(serve, scorer):
    api = serve(max_queue=1)
    accepted = [*busy(api, scorer), api.begin(job())]
    eventually(lambda: api.metric("nimble_jobs_in_flight") == api.metric("nimble_jobs_in_flight_limit") == 3)

    assert status_on(api.begin(job(), unsent=2**14)) == 503
    assert refusal(api.post(job())) == (503, "overloaded")
    assert api.http.get("/ready").status_code == 200
    scorer.release()
    assert [status_on(connection) for connection in accepted] == [200, 200, 200]
    assert api.metric("nimble_jobs_total", outcome="overloaded") == 2
    assert (
        api.metric("nimble_jobs_total", outcome="ok") == api.metric("nimble_job_duration_seconds_count") == 3
    )
    assert api.metric("nimble_input_tokens_total") == 21


def test_a_waiting_job_whose_client_has_gone_never_runs(api, scorer):
    running = busy(api, scorer)
    with api.begin(job("abandoned")):
        eventually(lambda: api.metric("nimble_jobs_in_flight") == 3)
    eventually(lambda: api.metric("nimble_jobs_total", outcome="cancelled") == 1)
    scorer.release()

    assert [*map(status_on, running), api.post(job("next")).status_code] == [200, 200, 200]
    assert [each.state for each in scorer.jobs] == ["hold", "hold", "next"]


def test_a_running_job_whose_client_has_gone_is_stopped(api, scorer):
    for connection in busy(api, scorer):
        connection.close()
    eventually(lambda: all(future.cancelled() for future, _ in scorer.held))
    assert api.post(job()).status_code == 200


def test_large_bodies_are_checked_one_at_a_time_and_hold_up_no_small_one(api, monkeypatch):
    begun, may_finish = [], threading.Event()

    def slow_if_large(body):
        if len(body) > 2**18:
            begun.append(len(body))
            may_finish.wait(2 * PATIENCE)
        return parse_job(body)

    monkeypatch.setattr(jobs, "parse_job", slow_if_large)
    # More than the threads that asyncio has on any machine.
    large = [api.begin(job("x" * 2**18)) for _ in range(33)]
    try:
        eventually(lambda: begun and api.metric("nimble_jobs_in_flight") == 33)
        assert (api.post(job()).status_code, len(begun)) == (200, 1)
    finally:
        may_finish.set()
    assert {status_on(connection) for connection in large} == {200}


def test_a_job_past_its_deadline_is_stopped_and_says_so(serve, scorer):
    assert refusal(serve(job_deadline_seconds=0.5).post(job("hold"))) == (504, "deadline_exceeded")
    assert scorer.held[0][0].cancelled()


def test_while_the_model_loads_the_server_is_alive_but_not_ready(scorer):
    loaded = threading.Event()
    api = Running(lambda: loaded.wait(PATIENCE) and scorer)
    try:
        assert api.http.get("/health").status_code == 200
        assert refusal(api.http.get("/ready")) == refusal(api.post(job())) == (503, "unavailable")
        loaded.set()
        assert api.when_ready().post(job()).status_code == 200
    finally:
        api.stop()
    assert scorer.closed


@pytest.mark.parametrize(
    ("leaves", "freed_at", "expected"), [(False, 10, "abcd"), (True, 19, "adc"), (True, 21, "acd")]
)
def test_the_newest_job_goes_first_only_for_a_while_after_a_client_gave_up(leaves, freed_at, expected):
    async def run():
        now, order, freed = 0, [], asyncio.Event()
        admission = Admission(Turns(1, lambda: now), 10, 300)

        async def take_turn(name):
            with admission.place():
                async with admission.turn():
                    order.append(name)
                    await freed.wait()

        tasks = [asyncio.create_task(take_turn(name)) for name in "abcd"]
        await asyncio.sleep(0)
        now = 10
        if leaves:
            tasks[1].cancel()
            await asyncio.wait([tasks[1]])
        now = freed_at
        freed.set()
        await asyncio.wait(tasks)
        return "".join(order)

    assert asyncio.run(run()) == expected


@pytest.mark.parametrize(("leavers", "queue"), [(8, 100), (9, 2)])
def test_the_queue_is_short_for_a_while_once_many_clients_gave_up(leavers, queue):
    async def run():
        now, gate = 0, asyncio.Semaphore(4)
        admission = Admission(Turns(1, lambda: now), 100, 300)

        async def ask():
            with admission.place():
                async with admission.turn():
                    await gate.acquire()

        await gate.acquire()
        async with admission.turn():  # the fourth to finish, and it lets all the others line up
            tasks = [asyncio.create_task(ask()) for _ in range(4 + leavers)]
            await asyncio.sleep(0)
        await asyncio.wait(tasks[:3])
        now = 10
        for task in tasks[4:]:
            task.cancel()
        await asyncio.wait(tasks[4:])
        now = 111
        after = admission.limit
        now = 100
        during = admission.limit
        gate.release()
        await tasks[3]
        now = 102
        return [during, after, admission.limit]

    # During the ten waits, after them, and within them once idle.
    assert asyncio.run(run()) == [1 + queue, 101, 101]


def test_a_job_cancelled_just_as_its_turn_comes_passes_the_turn_on():
    async def run():
        admission = Admission(Turns(1), 10, 300)

        async def take_turn():
            async with admission.turn():
                return "ran"

        async with admission.turn():
            second, third = asyncio.create_task(take_turn()), asyncio.create_task(take_turn())
            await asyncio.sleep(0)
        second.cancel()
        return await asyncio.wait_for(third, PATIENCE), second.cancelled()

    assert asyncio.run(run()) == ("ran", True)


def test_the_queue_holds_no_more_than_can_be_answered_within_the_deadline():
    async def run():
        now = 0
        admission = Admission(Turns(2, lambda: now), 100, 60)
        with admission.place():
            for seconds in (10, 10, 10, 10, 10, 10, 10, 50):
                async with admission.turn():
                    now += seconds
            return admission.limit

    # Six rounds of two jobs.
    assert asyncio.run(run()) == 12


@pytest.mark.parametrize(("capacity", "job_seconds"), [(2, 0.3), (128, 0.1), (128, 0.3)])
def test_under_a_long_overload_the_device_works_for_clients_who_still_wait(capacity, job_seconds):
    """Time is simulated. The device takes its jobs in order, and clients leave after 10 seconds."""

    async def run():
        now, device, clients, answered = 0, deque(), deque(), []
        admission = Admission(Turns(capacity, lambda: now), 128, 300)

        async def ask():
            with admission.place():
                async with admission.turn():
                    device.append(done := asyncio.Future())
                    await done
            answered.append(now)

        running = None
        for step in range(round(300 / job_seconds)):
            now = step * job_seconds
            while clients and clients[0][0] + 10 < now:
                clients.popleft()[1].cancel()
            if running and not running.done():
                running.set_result(None)
            for _ in range(10):
                await asyncio.sleep(0)
                if not admission.is_full:
                    clients.append((now, asyncio.create_task(ask())))
            while device and (running := device.popleft()).done():
                pass
        return sum(at > 30 for at in answered) * job_seconds / 270

    assert asyncio.run(run()) > 0.98
