"""`nimble-worker serve --balancer` as a process."""

import asyncio
import os
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import httpx
import psutil
import pytest
from typesafe_sdk import AsyncTypeSafeClient, TypeSafeClient

from nimble_worker import Classifier
from tests.rigs.fakes import PATIENCE, eventually
from tests.rigs.real_balancer import free_addresses
from tests.support import command, run_command

QUESTIONS = {"q": {"type": "noul", "instructions": "Is it late?"}}


@pytest.fixture
def http():
    with httpx.Client(trust_env=False, timeout=PATIENCE) as client:
        yield client


def ask(http, gateway, state, **options):
    return http.post(f"{gateway.url}/v1/systemone", json={"state": state, "questions": QUESTIONS}, **options)


def test_without_a_balancer_it_lives_is_not_ready_and_has_imported_no_runtime(start_gateway, http):
    environment = {"NIMBLE_BALANCER": ", ".join(free_addresses(2)), "PYTHONPROFILEIMPORTTIME": "1"}
    gateway = start_gateway("--job-deadline-seconds", 0.3, env=os.environ | environment)

    assert http.get(f"{gateway.url}/ready").status_code == 503
    assert http.get(f"{gateway.url}/v1/models").json()["models"] == []
    assert [ask(http, gateway, state).status_code for state in (" ", "hello")] == [422, 504]
    gateway.terminate()
    assert gateway.wait(PATIENCE) == 0
    log = gateway.log_path.read_text()
    assert log.count("no connection to the balancer") == 2
    assert "uvicorn" in log
    assert "onnxruntime" not in log


def test_outage_seconds_ends_a_job_that_the_default_would_hold_to_its_deadline(start_gateway, http):
    flags = "--outage-seconds", 0.05, "--job-deadline-seconds", 10
    reply = ask(http, start_gateway("--balancer", *free_addresses(1), *flags), "hello")
    assert (reply.status_code, reply.json()["error"]["code"]) == (503, "unavailable")


def test_a_bad_balancer_address_exits_2():
    ended = run_command("serve", "--addr", "127.0.0.1:0", "--balancer", "http://127.0.0.1:8061")
    assert ended.returncode == 2
    assert "balancer: expected HOST:PORT" in ended.stderr


@pytest.mark.paddler
def test_it_is_ready_only_while_a_worker_can_answer(start_balancer, start_worker, start_gateway, http):
    balancer = start_balancer("--max-buffered-requests", "1")
    gateway = start_gateway("--balancer", free_addresses(1)[0], "--balancer", balancer.inference)

    def readiness():
        return http.get(f"{gateway.url}/ready").status_code

    assert readiness() == 503
    worker = start_worker(balancer, slots=1)
    eventually(lambda: readiness() == 200)
    assert [model["id"] for model in http.get(f"{gateway.url}/v1/models").json()["data"]] == ["configured"]

    with ThreadPoolExecutor() as clients:
        held = [clients.submit(ask, http, gateway, f"hold {n}") for n in range(2)]
        eventually(lambda: balancer.get("buffered_requests")["buffered_requests_current"])
        time.sleep(1.2)
        assert readiness() == 200, "a fleet that is busy with this gateway's jobs is ready"
        worker.release.set()
    assert [reply.result().status_code for reply in held] == [200, 200]

    worker.stop()
    eventually(lambda: readiness() == 503)


@pytest.mark.paddler
def test_the_typesafe_sdk_and_each_kind_of_refusal(balancer, start_worker, start_gateway, http, spawn):
    gateway = start_gateway("--balancer", balancer.inference)
    mortal = [sys.executable, "-m", "tests.rigs.mortal_worker", balancer.management, "1"]
    for _ in range(3):
        spawn(mortal, cwd=Path(__file__).parents[2])
    balancer.await_slots(3)
    options = {"api_key": "unused", "base_url": gateway.url}

    async def ask_async():
        async with AsyncTypeSafeClient(**options) as client:
            return await client.system_one(state="hello", questions=QUESTIONS)

    with TypeSafeClient(**options) as client:
        assert client.system_one(state="hello", questions=QUESTIONS).answers["q"].noul == 0.75
    assert asyncio.run(ask_async()).answers["q"].noul == 0.75

    own = ask(http, gateway, "hello").headers["x-nimble-fingerprint"]
    replies = [
        ask(http, gateway, "hello", headers={"x-nimble-fingerprint": own}),
        ask(http, gateway, "hello", headers={"x-nimble-fingerprint": "0" * 16}),
        ask(http, gateway, "x" * 9000),
        ask(http, gateway, "poison"),
        ask(http, gateway, "poison"),
        ask(http, gateway, "hello"),
    ]
    assert [(reply.status_code, reply.json().get("error", {}).get("code")) for reply in replies] == [
        (200, None),
        (412, "fingerprint_mismatch"),
        (422, "prompt_too_long"),
        (422, "job_quarantined"),
        (422, "job_quarantined"),
        (200, None),
    ]
    assert replies[2].json()["detail"][0]["loc"] == ["body", "state"]
    assert "poison" not in gateway.log_path.read_text()


@pytest.mark.paddler
def test_a_client_that_leaves_frees_its_slot_and_sigterm_finishes_the_rest(
    balancer, start_worker, start_gateway, http
):
    worker, gateway = start_worker(balancer), start_gateway("--balancer", balancer.inference)
    with ThreadPoolExecutor() as clients:
        staying = clients.submit(ask, http, gateway, "hold on")
        with pytest.raises(httpx.ReadTimeout):
            ask(http, gateway, "hold", timeout=1)
        eventually(lambda: {"hold", "hold on"} <= set(worker.pipeline.started))
        balancer.agent(slots_processing=1, seconds=10)

        gateway.terminate()
        threading.Timer(0.5, worker.release.set).start()

        assert staying.result().status_code == 200
    assert gateway.wait(PATIENCE) == 0


@pytest.mark.paddler
def test_killing_one_of_two_workers_under_load_costs_no_job_and_moves_no_answer(
    balancer, start_gateway, spawn, http, tiny_llama
):
    states = [f"Parcel {n} is late. " * (1 + n % 7) for n in range(200)]
    with Classifier(tiny_llama, device="cpu") as idle:
        alone = [idle.classify(state, QUESTIONS).to_json() for state in states]
    flags = "--management-addr", balancer.management, "--model", tiny_llama, "--slots", 4, "--threads", 1
    doomed, spared = (
        psutil.Process(spawn(command("agent", *flags, "--name", name)).pid) for name in ("doomed", "spared")
    )
    gateway = start_gateway("--balancer", balancer.inference)
    balancer.await_slots(8)

    def is_doomed_busy():
        return any(a["name"] == "doomed" and a["slots_processing"] for a in balancer.get("agents")["agents"])

    with ThreadPoolExecutor(16) as clients:
        replies = [clients.submit(ask, http, gateway, state) for state in states[:40]]
        wait(replies)
        # Stopped while idle, so that a busy slot is a job in hand, and not one that it has just answered.
        eventually(lambda: not is_doomed_busy())
        doomed.suspend()
        # Paddler may see the death only at its next ping, in 3 s. Until then, no copy must be answered.
        spared.suspend()
        eventually(lambda: doomed.status() == spared.status() == psutil.STATUS_STOPPED)
        replies += [clients.submit(ask, http, gateway, state) for state in states[40:]]
        eventually(is_doomed_busy)
        doomed.kill()
        try:
            eventually(lambda: "WORKER_LOST" in gateway.log_path.read_text())
        finally:
            spared.resume()

    assert [reply.result().text for reply in replies] == alone
    balancer.agent(name="spared", slots_processing=0)
