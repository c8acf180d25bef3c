import json

import pytest

from tests.rigs.fakes import eventually
from tests.support import command, run_command

pytestmark = pytest.mark.paddler


def test_a_fleet_calibrates_and_evaluates_as_one_process_does(balancer, spawn, tiny_t5, tmp_path):
    rows, local, fitted = tmp_path / "rows.csv", tmp_path / "local.json", tmp_path / "fleet.json"
    lines = [f"Ticket number {number},{number % 10 == 0}" for number in range(40)]
    rows.write_text("\n".join(["text,spam", *lines]))
    asked, fleet = (rows, "--questions", "moderation", "--json"), ("--balancer", balancer.inference)
    model = ("--model", tiny_t5, "--threads", 1)

    def start_agent(*flags):
        agent = spawn(command("agent", "--management-addr", balancer.management, *model, *flags))
        eventually(lambda: any(each["slots_total"] for each in balancer.get("agents")["agents"]), 120)
        return agent

    def report(*arguments):
        done = run_command(*arguments)
        assert done.returncode == 0, done.stdout + done.stderr
        return json.loads(done.stdout)

    agent = start_agent()
    on_fleet = report("calibrate", *asked, *fleet, "--output", fitted)
    assert on_fleet == report("calibrate", *asked, *model, "--output", local)
    expected = json.loads(local.read_text())
    # A fleet does not say which files its model was built from.
    expected["model"]["origin"] = None
    assert json.loads(fitted.read_text()) == expected
    agent.terminate()
    eventually(lambda: not balancer.get("agents")["agents"])

    start_agent("--calibration", fitted)
    found = report("eval", *asked, *fleet, *model, "--against", fitted)
    assert found["fingerprint"] == found["against"]["fingerprint"] != on_fleet["fingerprint"]
    assert found["against"]["largest_probability_gap"] == 0
