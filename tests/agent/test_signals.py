"""How the agent's process ends."""

import json
import os
import signal
import sys
import time
from pathlib import Path

import pytest

from nimble_worker.agent.configured_model import allowed_patterns, settings_for
from nimble_worker.core.settings import Settings
from nimble_worker.paddler.model_choice import ModelChoice
from tests.rigs.fakes import PATIENCE, job_text


@pytest.fixture
def start(listener, spawn):
    def start(*flags, **timing):
        timers = {"heartbeat": 0.1, "quiet_before_leaving": 0.2, "tick": 0.02} | timing
        command = [sys.executable, "-m", "tests.rigs.faked_command", "agent", *flags]
        return spawn(
            [*command, "--management-addr", listener.management],
            env=os.environ | {"TIMING": json.dumps(timers)},
            cwd=Path(__file__).parents[2],
        )

    return start


def holding(listener):
    peer = listener.greet().until_serving()
    peer.send(peer.prompt("held", job_text("hold")))
    peer.until(lambda: peer.open["held"])
    return peer


def test_the_grace_period_bounds_a_drain(listener, start):
    process, peer = start("--drain-grace-seconds", "0.2"), holding(listener)

    process.terminate()

    assert "shut down" in peer.reply("held")["error"]["message"]
    peer.until(lambda: peer.deregistered)
    assert process.wait(PATIENCE) == 0


def test_a_second_signal_waits_for_neither_the_grace_nor_the_quiet_period(listener, start):
    process, peer = start("--drain-grace-seconds", "600", quiet_before_leaving=600), holding(listener)
    process.terminate()
    peer.until_status(slots_total=0)
    assert "answers" in peer.ask("still arriving")

    process.send_signal(signal.SIGINT)

    assert peer.reply("held")["error"]["code"] == "unavailable"
    assert process.wait(PATIENCE) == 0


def test_a_signal_during_a_load_that_is_stuck_deregisters_and_exits(listener, start):
    process, peer = start(), listener.greet(model={"LocalToAgent": "/stuck"})
    peer.metadata()

    process.terminate()

    peer.until(lambda: peer.deregistered)
    assert process.wait(PATIENCE) == 0


def test_time_spent_stopped_is_no_hang_but_a_real_one_exits_with_1(listener, start):
    process, peer = start(hung_after=1), holding(listener)

    process.send_signal(signal.SIGSTOP)
    time.sleep(1)
    process.send_signal(signal.SIGCONT)

    assert peer.reply("held")["error"]["code"] == "scoring_failed"
    assert process.wait(PATIENCE) == 1
    logged = {line["event"]: line for line in map(json.loads, process.log_path.read_text().splitlines())}
    assert logged["job ended"]["seconds"] > 1.8
    assert "hung" in logged["giving up"]["reason"]


def test_what_describes_the_configured_model_is_not_applied_to_another():
    own = {"layout": "nimble", "adapter": "acme/lora", "calibration": "fit.json"}
    settings = Settings(model="nimble", lanes=2, **own)
    repository = allowed_patterns(Settings(allow_model=["nimble"]))[-1]

    same, other = (settings_for(settings, ModelChoice(name)) for name in (repository, "acme/other"))

    assert same.model_dump(include={*own, "model"}) == {**own, "model": "nimble"}
    assert other.model_dump(include=set(own)) == dict.fromkeys(own)
    assert (other.model, other.lanes) == ("acme/other", 2)
