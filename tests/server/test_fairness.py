"""One task's backlog, or one request's many jobs, beside the others."""

import asyncio
import json
from functools import cached_property
from types import SimpleNamespace

import pytest
from starlette.responses import JSONResponse

from nimble_worker.core.errors import InvalidJobError, NimbleError, OverloadedError
from nimble_worker.core.job import job_from
from nimble_worker.server import app, shedding
from nimble_worker.server.jobs import ManyCall
from nimble_worker.server.queues import Queues
from nimble_worker.server.turns import score_in_turn
from nimble_worker.worker.pipelines import Pipelines
from tests.server.rig import FakePipeline, Running, eventually, job, refusal, status_on


def test_a_task_with_a_full_queue_takes_nothing_from_one_on_another_model():
    models = {"slow": FakePipeline(), "fast": FakePipeline()}
    catalogue = Pipelines(models, {name: name for name in models}, models, is_catalogue=True)
    api = Running(lambda: catalogue, max_queue=3).when_ready()
    try:
        waiting = [api.begin(job("hold") | {"model": "slow"}) for _ in range(5)]
        eventually(lambda: api.metric("nimble_jobs_in_flight") == 5)

        assert refusal(api.post(job() | {"model": "slow"})) == (503, "overloaded")
        assert api.post(job() | {"model": "fast"}).status_code == 200
        assert refusal(api.post(job() | {"model": "neither"})) == (422, "invalid_job")
        messages = [{"role": "user", "content": json.dumps(job() | {"model": "fast"})}]
        assert api.http.post("/v1/chat/completions", json={"model": "slow", "messages": messages}).is_success
        by_path = [api.http.post(f"/tasks/{name}/predict", json={"inputs": "a"}) for name in models]
        assert ["retry-after" in reply.headers for reply in by_path] == [True, False]
        assert refusal(api.post(content=b"[")) == (400, "invalid_json")
        models["slow"].release()
        assert {status_on(connection) for connection in waiting} == {200}
    finally:
        models["slow"].release()
        api.stop()


@pytest.mark.parametrize(("names", "rests"), [(["slow"], True), (["slow", "fast"], False)])
def test_a_flooded_server_rests_only_if_no_other_task_would_wait_for_it(monkeypatch, names, rests):
    rested, models = [], {name: FakePipeline() for name in names}
    monkeypatch.setattr(shedding, "_FLOOD_GAP_SECONDS", 600)
    monkeypatch.setattr(shedding, "time", SimpleNamespace(monotonic=lambda: 0, sleep=rested.append))
    catalogue = Pipelines(models, {name: name for name in models}, models, is_catalogue=True)
    api, held = Running(lambda: catalogue, max_queue=0).when_ready(), job("hold") | {"model": "slow"}
    try:
        with api.begin(held), api.begin(held):
            eventually(lambda: len(models["slow"].held) == 2)
            assert {status_on(api.begin(held)) for _ in range(40)} == {503}
    finally:
        models["slow"].release()
        api.stop()
    assert bool(rested) == rests


def test_at_a_gateway_each_task_has_a_queue_but_made_up_names_get_no_more_than_a_few():
    queues = Queues(SimpleNamespace(capacity=1), 0, 300)
    with queues.of("slow").place(), queues.of("fast").place():
        with pytest.raises(OverloadedError), queues.of("slow").place():
            pass
        for name in range(100):
            queues.of(f"idle {name}")
        assert queues.of("slow").is_full
    places = []
    for name in range(100):
        if not (queue := queues.of(str(name))).is_full:
            places.append(queue.place())
            places[-1].__enter__()
    assert len(places) == 64


class Gated:
    """A scorer whose jobs end in order, one for each call of `finish`. A job's state is one letter."""

    def __init__(self, capacity):
        self.capacity, self.started, self._gate, self._requests = capacity, "", asyncio.Semaphore(0), []

    @cached_property
    def queues(self):
        return Queues(self, 128, 300)

    async def score(self, job):
        self.started += job.state
        await self._gate.acquire()

    async def ask(self, states, task=None):
        jobs = [job_from(job(state) | {"model": task}) for state in states]
        self._requests.append(
            asyncio.create_task(score_in_turn(self, self.queues, jobs, None, lambda *_: None))
        )
        await self._settle()

    async def finish(self, jobs):
        for _ in range(jobs):
            self._gate.release()
            await self._settle()

    async def _settle(self):
        for _ in range(50):
            await asyncio.sleep(0)


class OneModel(Gated):
    def __init__(self, capacity):
        super().__init__(capacity)
        self.tasks, self.capacities = ("slow", "fast"), {"model": capacity}

    def task_for(self, name):
        return name

    def model_of(self, task):
        return "model"


def test_a_long_list_fills_the_scorer_and_takes_turns_with_other_requests():
    async def run():
        scorer = Gated(3)
        for states in ("a" * 100, "a" * 100, "a"):
            await scorer.ask(states)
        assert (scorer.started, scorer.queues.admitted) == ("aaa", 16 + 16 + 1)
        await scorer.finish(3 + 3)
        assert scorer.queues.admitted == 16 + 16

    asyncio.run(run())


def test_tasks_on_one_model_share_its_turns_but_not_a_queue():
    async def run():
        scorer = OneModel(2)
        for _ in range(130):
            await scorer.ask("s", "slow")
        assert (scorer.queues.of("slow").is_full, scorer.queues.of("fast").is_full) == (True, False)
        for _ in range(2):
            await scorer.ask("f", "fast")
        assert scorer.started == "ss"
        await scorer.finish(5)
        assert scorer.started == "ssfsfss"

    asyncio.run(run())


def test_at_a_gateway_a_task_does_not_wait_for_the_turns_of_another():
    async def run():
        scorer = Gated(4)
        await scorer.ask("s" * 20, "slow")
        await scorer.ask("f", "fast")
        return scorer.started

    assert asyncio.run(run()) == "ssssf"


@pytest.fixture
def lists(monkeypatch):
    """The route takes a list of states, and gives each one's model or error."""

    def encode(outcomes):
        return JSONResponse([each.code if isinstance(each, NimbleError) else each.model for each in outcomes])

    def decode(body):
        states = json.loads(body.data)
        return ManyCall([job_from(job(each)) if each else InvalidJobError((), "") for each in states], encode)

    monkeypatch.setattr(app, "system_one_call", decode)


def test_each_job_of_a_list_has_its_own_outcome_and_is_counted(serve, scorer, lists):
    api = serve(job_deadline_seconds=1)
    reply = api.post(["one", "hold", "", "two", "three"])

    assert reply.json() == ["fake", "deadline_exceeded", "invalid_job", "fake", "fake"]
    assert reply.headers["x-nimble-fingerprint"] == scorer.fingerprint.id
    counts = [
        api.metric("nimble_jobs_total", outcome=each) for each in ("ok", "deadline_exceeded", "invalid_job")
    ]
    assert counts == [3, 1, 1]


def test_a_list_whose_client_has_gone_is_withdrawn(api, scorer, lists):
    with api.begin(["one", *["hold"] * 20]):
        eventually(lambda: len(scorer.held) == 2)
    eventually(lambda: api.metric("nimble_jobs_total", outcome="cancelled") == 20)
    eventually(lambda: all(ticket.cancelled() for ticket, _ in scorer.held))
    assert (len(scorer.jobs), api.metric("nimble_jobs_in_flight")) == (3, 0)
