"""`fleet` and `doctor`, as an operator runs them against a real balancer and real agents."""

import asyncio
import json
import os
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
from websockets.sync.client import connect

from benchmarks.fleet_rig import PATIENCE, Fleet
from nimble_worker.doctor.balancer import check_balancer
from nimble_worker.paddler import outgoing
from nimble_worker.paddler.dialect import dialect_of
from nimble_worker.paddler.endpoint import Endpoint
from nimble_worker.paddler.incoming import read_version
from tests.support import command, run_command

pytestmark = pytest.mark.paddler


@pytest.fixture
def fleet(tmp_path):
    with Fleet(os.environ["PADDLER_BINARY"], folder=tmp_path) as fleet:
        yield fleet


def run(fleet, *arguments, state=None, **environment):
    stdin = json.dumps(state).encode()
    return run_command(*arguments, "--management-addr", fleet.management, stdin=stdin, **environment)


def model(name):
    return {"model": {"LocalToAgent": name}}


def test_the_odd_one_out_is_found_and_a_new_state_brings_it_into_line(fleet):
    fleet.add_worker()
    fleet.add_worker(name="\x1b[2J[red]")
    fleet.add_worker(name="odd", model="model-b")
    fleet.await_serving(3)

    table, verdict = run(fleet, "fleet", "status").stdout, run(fleet, "fleet", "verify")
    assert "3 agents, 0 of 6 slots busy, 0 queued" in table
    assert "\\x1b[2J[red]" in table
    assert "\x1b" not in table + verdict.stdout
    assert verdict.returncode == 1
    assert "weights: model-b, where" in verdict.stdout
    assert verdict.stdout.endswith("Odd one out: odd.\n")

    applied = run(fleet, "fleet", "apply", "-", state=model("slow-c"))
    assert [agent["model_path"] for agent in fleet.agents()] == ["slow-c"] * 3
    assert (applied.returncode, applied.stdout.count("ready: serves slow-c")) == (0, 3)
    assert '- model: "None"\n+ model: {"LocalToAgent": "slow-c"}\n' in applied.stdout

    verdict = run(fleet, "fleet", "verify", "--json")
    assert (verdict.returncode, json.loads(verdict.stdout)["agreed"]) == (0, True)


def test_a_model_that_fails_is_reported_with_its_cause_and_the_next_is_judged_afresh(fleet):
    fleet.add_worker()
    fleet.await_serving(1)

    failed = run(fleet, "fleet", "apply", "-", state=model("broken"))
    assert failed.returncode == 1
    assert "worker-1: failed: still serves model-a" in failed.stdout
    assert "as its name says" in failed.stdout
    findings, _ = asyncio.run(check_balancer(Endpoint.at(fleet.management)))
    assert [finding.status for finding in findings] == ["ok", "warning"]
    assert "worker-1" in findings[1].detail

    assert run(fleet, "fleet", "apply", "-", state=model("model-b")).returncode == 0


def test_a_dry_run_and_an_invalid_file_store_nothing(fleet):
    before = fleet.get("balancer_desired_state")

    dry = run(fleet, "fleet", "apply", "-", "--dry-run", state=model("b"))
    invalid = run(fleet, "fleet", "apply", "-", state=model("b") | {"inference_parameters": {"top_k": "1"}})

    assert (dry.returncode, invalid.returncode) == (0, 2)
    assert "inference_parameters.top_k" in invalid.stderr
    assert fleet.get("balancer_desired_state") == before


def test_a_stock_agent_is_warned_of_and_its_model_is_left_alone(fleet, tiny_t5):
    def answer_as_paddlers_agent():
        for frame in socket:
            if request := json.loads(frame).get("Request"):
                socket.send(outgoing.model_metadata(request["id"], {"general.architecture": "llama"}))

    with (
        ThreadPoolExecutor(1) as thread,
        connect(f"ws://{fleet.management}/api/v1/agent_socket/a.b", proxy=None) as socket,
    ):
        dialect = dialect_of(read_version(socket.recv()))
        socket.send(outgoing.register(dialect, "chat", outgoing.Status(slots_total=4)))
        thread.submit(answer_as_paddlers_agent)
        fleet.await_serving(1)

        status = run(fleet, "fleet", "status", "--json")
        refused = run(fleet, "fleet", "apply", "-", state=model("b"))
        doctor = run(fleet, "doctor", "--model", tiny_t5)

    assert "stock agents share this balancer (chat)" in json.loads(status.stdout)["warnings"][0]
    assert (refused.returncode, fleet.get("balancer_desired_state")["model"]) == (2, "None")
    assert doctor.returncode == 1
    assert "repair: give classification a balancer of its own" in doctor.stdout


def test_doctor_weighs_the_balancers_model_if_the_worker_may_load_it(fleet, tiny_t5, tiny_llama):
    fleet.desire(tiny_llama)

    doctor = run(fleet, "doctor", "--model", tiny_t5, "--json")

    details = {finding["check"]: finding["detail"] for finding in json.loads(doctor.stdout)["findings"]}
    assert details["balancer"].startswith("Paddler ")
    assert details["memory"].startswith(f"{tiny_llama} needs")

    limited = run(fleet, "doctor", "--model", tiny_t5, NIMBLE_ALLOW_MODEL="acme/*")
    assert (limited.returncode, "--allow-model" in limited.stdout) == (1, True)
    assert f"{tiny_t5} needs" in limited.stdout


def test_watching_outlives_the_balancer_and_ends_quietly(fleet, spawn):
    arguments = command("fleet", "status", "--watch", "--json", "--management-addr", fleet.management)
    watcher = spawn(arguments, stdout=subprocess.PIPE)
    documents = map(json.loads, watcher.stdout)

    assert next(documents)["agents"] == []
    fleet.balancer.end()
    assert any("error" in document for document in documents)
    fleet.start_balancer()
    assert any("agents" in document for document in documents)
    watcher.send_signal(signal.SIGINT)

    assert (watcher.wait(PATIENCE), watcher.log_path.read_text()) == (0, "")
    watcher.stdout.close()
