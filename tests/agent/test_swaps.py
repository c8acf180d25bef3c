"""Swapping models in the running agent: alone with the stand-in, and in turns at a real balancer."""

import gc
import json
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest

from nimble_worker.core.errors import DownloadError, ModelError
from nimble_worker.core.scorer import Progress
from tests.rigs.fakes import PATIENCE, FakePipeline, eventually, job_text

NEXT = {"LocalToAgent": "/next"}
# The stand-in has no list of agents, so there a turn comes after the jitter.
NO_ROOM = {"prepare": lambda choice, report: False, "swap_jitter": 0.1}


def raising(error):
    def step(*_):
        raise error

    return step


def test_a_replaced_model_leaves_memory_without_waiting_for_a_collection(listener, start_worker):
    worker = start_worker(listener)
    peer = listener.greet().until_serving()
    assert peer.ask("before")["model"] == "configured"
    old = weakref.ref(worker.pipelines.pop())
    gc.disable()
    try:
        peer.send(peer.set_state(NEXT))
        eventually(lambda: old() is None)
    finally:
        gc.enable()


def test_the_old_model_serves_through_the_download_and_the_load_and_finishes_its_jobs(listener, start_worker):
    downloaded, loaded = threading.Event(), threading.Event()

    def download(choice, report):
        report(Progress("download", "weights", 1, 2))
        return downloaded.wait(PATIENCE)

    def load(report):
        report(Progress("verify", "weights", 1, 2))
        loaded.wait(PATIENCE)

    worker = start_worker(listener, prepare=download, before_load={"/next": load})
    peer = listener.greet().until_serving()
    peer.send(peer.prompt("long", job_text("hold")))
    eventually(lambda: "hold" in worker.pipeline.started)

    peer.send(peer.set_state(NEXT))
    for label, end in (("weights", downloaded), ("weights (verify)", loaded)):
        peer.until_status(download_filename=label, model_path="configured", state_application_status="Fresh")
        assert peer.ask(label)["model"] == "configured"
        end.set()

    peer.until_status(model_path="/next", state_application_status="Applied", download_filename=None)
    assert peer.ask("after")["model"] == "/next"
    worker.release.set()
    assert peer.reply("long")["model"] == "configured"
    eventually(lambda: worker.pipelines[0].closed)
    assert peer.slots_shown == [0, 2]


@pytest.mark.parametrize(
    "options",
    [
        {"prepare": raising(ModelError("unsound"))},
        {"before_load": {"/next": raising(RuntimeError("unsound"))}},
        {"before_load": {"/next": raising(DownloadError("unsound"))}},
    ],
)
def test_a_new_model_that_fails_costs_no_slot(listener, start_worker, options):
    worker = start_worker(listener, **options)
    peer = listener.greet().until_serving()

    peer.send(peer.set_state(NEXT))
    peer.until(lambda: "unsound" in json.dumps(peer.status["issues"]))

    assert peer.ask("a")["model"] == "configured"
    assert (peer.slots_shown, worker.agent.health().obstacle) == ([0, 2], None)


def test_a_new_model_that_hangs_costs_no_slot(listener, start_worker):
    class Hanging(FakePipeline):
        def _score(self, job):
            if self.name == "/next":
                self._release.wait(PATIENCE)
            return super()._score(job)

    start_worker(listener, make_pipeline=Hanging, first_run=1, hung_after=0.5)
    peer = listener.greet().until_serving()

    peer.send(peer.set_state(NEXT))
    peer.until(lambda: "hung" in json.dumps(peer.status["issues"]))

    assert (peer.ask("a")["model"], peer.slots_shown) == ("configured", [0, 2])


@pytest.mark.parametrize(("fails", "model"), [(False, "/next"), (True, "configured")])
def test_without_room_for_both_no_job_fails_and_the_two_are_never_loaded_together(
    listener, start_worker, fails, model
):
    loading, finish, open_beside = threading.Event(), threading.Event(), []

    def load(report):
        open_beside.extend(pipeline for pipeline in worker.pipelines if not pipeline.closed)
        loading.set()
        finish.wait(PATIENCE)
        if fails:
            raise ModelError("unsound")

    worker = start_worker(listener, before_load={"/next": load}, **NO_ROOM)
    peer = listener.greet().until_serving()
    peer.send(peer.prompt("running", job_text("hold")))

    peer.send(peer.set_state(NEXT))
    peer.until_status(slots_total=0)
    assert peer.ask("crossing")["model"] == "configured"
    worker.release.set()
    assert loading.wait(PATIENCE)
    peer.send(peer.prompt("very late", job_text()))
    peer.until(lambda: peer.open["very late"])
    finish.set()

    assert (peer.reply("running")["model"], peer.reply("very late")["model"]) == ("configured", model)
    status = peer.until_status(slots_total=2, model_path=model, download_filename=None)
    assert (open_beside, bool(status["issues"]), worker.agent.health().fault) == ([], fails, None)


def test_a_model_that_was_thought_to_fit_and_does_not_gets_the_device_alone(listener, start_worker):
    def load(report):
        if not worker.pipelines[0].closed:
            raise ModelError("Failed to allocate memory for requested buffer of size 33554432")

    worker = start_worker(listener, before_load={"/next": load}, swap_jitter=0.1)
    peer = listener.greet().until_serving()

    peer.send(peer.set_state(NEXT))

    peer.until_status(model_path="/next", slots_total=2, issues=[])


@pytest.mark.parametrize("shown", ["waiting to swap", "swapping: finishing"])
def test_a_swap_that_is_called_off_in_time_unloads_nothing(listener, start_worker, shown):
    worker = start_worker(listener, prepare=None, swap_jitter=6000 if "waiting" in shown else 0.1)
    peer = listener.greet().until_serving()
    peer.send(peer.prompt("running", job_text("hold")))
    peer.send(peer.set_state(NEXT))
    peer.until(lambda: shown in (peer.status["download_filename"] or ""))

    peer.send(peer.set_state({"LocalToAgent": "configured"}))

    peer.until_status(slots_total=2, download_filename=None, state_application_status="Applied")
    assert [pipeline.closed for pipeline in worker.pipelines] == [False]


@pytest.mark.paddler
@pytest.mark.parametrize("fails", [False, True])
def test_three_agents_swap_one_at_a_time_under_clients_that_never_retry(balancer, start_worker, fails):
    without_a_model, over = [], threading.Event()

    def load(report):
        time.sleep(0.1)
        without_a_model.append(sum(worker.pipeline.closed for worker in workers))
        if fails:
            raise ModelError("unsound")

    def ask_on():
        models = set()
        while not over.is_set():
            models.add(balancer.ask(job_text())["model"])
        return models

    def have_settled():
        agents = balancer.get("agents")["agents"]
        assert any(agent["slots_total"] for agent in agents)
        end = ("configured", "AttemptedAndNotAppliable") if fails else ("/next", "Applied")
        return all((agent["model_path"], agent["state_application_status"]) == end for agent in agents)

    workers = [start_worker(balancer, prepare=None, before_load={"/next": load}) for _ in range(3)]
    balancer.await_slots(6)
    with ThreadPoolExecutor() as clients:
        asking = clients.submit(ask_on)
        try:
            balancer.desire(NEXT)
            eventually(have_settled)
        finally:
            over.set()

    assert asking.result() == {"configured"} | (set() if fails else {"/next"})
    assert without_a_model == [1, 1, 1]
    balancer.await_slots(6)
