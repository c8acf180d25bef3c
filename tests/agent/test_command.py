"""`nimble-worker agent` as a process, with real models."""

import json
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import pytest

from nimble_worker import Classifier
from nimble_worker.core.job import parse_job
from tests.rigs.fakes import PATIENCE, eventually
from tests.rigs.real_balancer import free_addresses
from tests.support import run_command

COMMAND = [str(Path(sys.executable).with_name("nimble-worker")), "agent"]
CONFIG = Path(__file__).parents[2] / "agent_config"
# A cold cache has to download the default model and build its graph.
LOAD_SECONDS = 600

QUESTIONS = {
    "team": {
        "type": "choice",
        "instructions": "Which team should handle this?",
        "criteria": ["shipping", "billing"],
    },
    "refund": {"type": "noul", "instructions": "Does the customer ask for a refund?"},
}
TICKET = "My card was charged twice for one invoice. Please refund the second payment."
JOB = json.dumps({"state": TICKET, "questions": QUESTIONS})


@pytest.fixture
def start_agent(tmp_path):
    started = []

    def start(*flags):
        with (tmp_path / "agent.log").open("w") as log:
            started.append(subprocess.Popen([*COMMAND, *map(str, flags)], stderr=log))
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.wait()


def serving(balancer, model_path):
    """Wait for a model, but not for one that has failed."""

    def settled():
        agents = balancer.get("agents")["agents"]
        assert not any(agent["issues"] for agent in agents), agents
        return [agent for agent in agents if agent["model_path"] == model_path and agent["slots_total"]]

    return eventually(settled, LOAD_SECONDS)[0]


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ([], "--management-addr"),
        (["--management-addr", "127.0.0.1"], "HOST:PORT"),
        (["--management-addr", "127.0.0.1:1", "--tls-ca-file", "ca.pem"], "wss://"),
        (["--drain-grace-seconds", "-1"], "--drain-grace-seconds"),
        (["--slots", "0"], "--slots"),
    ],
)
def test_a_bad_flag_exits_2_and_is_named(flags, named):
    ended = subprocess.run([*COMMAND, *flags], capture_output=True, text=True, timeout=PATIENCE)
    assert ended.returncode == 2
    assert named in ended.stderr
    assert "Traceback" not in ended.stderr


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_an_agent_without_a_balancer_keeps_trying_until_a_signal(start_agent, tmp_path, number):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        agent = start_agent("--management-addr", f"127.0.0.1:{deaf.getsockname()[1]}")
        eventually(lambda: (tmp_path / "agent.log").read_text().count("no connection") >= 2)

        agent.send_signal(number)

        assert agent.wait(PATIENCE) == 0


@pytest.mark.paddler
def test_an_export_has_the_same_bits_through_an_agent_with_no_flags_as_here(balancer, start_agent):
    start_agent("--management-addr", balancer.management)
    serving(balancer, "google/flan-t5-base")
    batch = ("batch", CONFIG.parent / "examples/export/may.csv", "--questions", "triage", "--logits")
    here, there = run_command(*batch), run_command(*batch, "--balancer", balancer.inference)
    assert (here.returncode, there.returncode) == (0, 0), here.stderr + there.stderr
    assert here.stdout == there.stdout
    assert here.stdout.count('"logits"') == 3 * 4
    assert balancer.ask(JOB)["fingerprint"]["precision"] == "w8a8"


@pytest.mark.paddler
def test_the_default_model_answers_through_the_balancer_up_to_sigterm(balancer, start_agent, tmp_path):
    agent = start_agent("--management-addr", balancer.management, "--slots", 2, "--name", "laptop")
    status = serving(balancer, "google/flan-t5-base")
    assert (status["name"], status["slots_total"]) == ("laptop", 2)

    result = balancer.ask(JOB)
    assert result["answers"]["team"]["choice"] == "billing"
    assert result["answers"]["refund"]["noul"] > 0.5

    balancer.desire("None", context_size=8)
    assert eventually(lambda: balancer.ask(JOB).get("error"))["code"] == "prompt_too_long"
    balancer.desire("None", context_size=8192, temperature=5.0, top_k=1)
    assert eventually(lambda: balancer.ask(JOB).get("answers")) == result["answers"]

    balancer.agent(slots_processing=0)
    with ThreadPoolExecutor() as clients:
        last = clients.submit(balancer.ask, JOB)
        eventually(lambda: last.done() or balancer.agent()["slots_processing"])
        agent.terminate()
        assert last.result() == result
    assert agent.wait(PATIENCE) == 0
    assert balancer.get("agents") == {"agents": []}
    assert "charged twice" not in (tmp_path / "agent.log").read_text()


@pytest.mark.paddler
def test_a_real_swap_gives_each_models_own_answers(balancer, start_agent, tiny_llama, tiny_qwen, tmp_path):
    cache, (metrics,) = tmp_path / "cache", free_addresses(1)
    start_agent(
        *("--config", CONFIG / "cpu.toml", "--management-addr", balancer.management),
        *("--model", tiny_llama, "--layout", "nimble", "--cache-dir", cache, "--metrics-addr", metrics),
        *("--allow-model", f"{tiny_qwen}*", "--allow-model", tmp_path / "*"),
    )
    status = serving(balancer, str(tiny_llama))
    assert status["name"] == socket.gethostname()
    agent_id = status["id"]
    before = balancer.ask(JOB)

    balancer.desire({"LocalToAgent": str(tiny_qwen)})
    assert serving(balancer, str(tiny_qwen))["id"] == agent_id
    after = balancer.ask(JOB)

    assert before["answers"] != after["answers"]
    for folder, result in ((tiny_llama, before), (tiny_qwen, after)):
        alone = Classifier(str(folder), layout="nimble", device="cpu", cache_dir=str(cache))
        assert json.loads(alone.submit(parse_job(JOB)).result().to_json()) == result
        alone.close()

    balancer.desire({"LocalToAgent": str(tmp_path / "absent")})
    status = balancer.agent(state_application_status="AttemptedAndNotAppliable")
    assert {"ModelFileDoesNotExist": {"model_path": str(tmp_path / "absent")}} in status["issues"]
    assert balancer.ask(JOB) == after

    balancer.desire({"LocalToAgent": f"{tiny_qwen}/../{tiny_llama.name}"})
    eventually(lambda: "--allow-model" in json.dumps(balancer.agent()["issues"]))
    assert balancer.ask(JOB) == after
    with httpx.Client(base_url=f"http://{metrics}", trust_env=False) as probes:
        assert probes.get("/health").is_success
        assert probes.get("/ready").is_success
        exposition = probes.get("/metrics").text
    assert 'nimble_jobs_total{outcome="ok"} 4.0' in exposition
    assert 'nimble_model_loads_total{outcome="failed"} 1.0' in exposition
    assert f'fingerprint="{after["fingerprint"]["id"]}"' in exposition
