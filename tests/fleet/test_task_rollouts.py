"""The fleet commands by task, against a real balancer and agents on tiny models."""

import json
import os
import shutil

import pytest

from benchmarks.fleet_rig import Fleet
from nimble_worker import NimbleError, SettingsError
from nimble_worker.cli.main import app
from tests.rigs.own_models import run_command
from tests.test_manual import ROOT

pytestmark = pytest.mark.paddler


@pytest.fixture
def fleet(tmp_path, monkeypatch):
    with Fleet(os.environ["PADDLER_BINARY"], folder=tmp_path) as fleet:
        monkeypatch.setenv("NIMBLE_MANAGEMENT_ADDR", fleet.management)
        yield fleet


@pytest.fixture
def run(capsys, monkeypatch):
    """What a `fleet` command prints."""
    monkeypatch.setattr("nimble_worker.cli.logs.configure_logging", lambda level: None)

    def run(*arguments, status=0):
        capsys.readouterr()
        assert (app(["fleet", *map(str, arguments)], standalone_mode=False) or 0) == status
        return capsys.readouterr().out

    return run


def with_other_threshold(folder):
    file = folder / "mood" / "nimble-task.json"
    file.write_text(file.read_text().replace('"threshold": 0.5', '"threshold": 0.9'))
    return folder


def served(run):
    return [agent["tasks"] for agent in json.loads(run("status", "--json"))["agents"]]


def test_workers_that_differ_in_a_task_are_told_apart_united_and_returned_each_to_its_own(
    fleet, run, catalogue, tmp_path
):
    other = with_other_threshold(shutil.copytree(catalogue, tmp_path / "other"))
    shutil.rmtree(other / "refunds")
    first = fleet.add_worker("--threads", 1, delay=None, model=catalogue, metrics=True)
    fleet.add_worker("--threads", 1, delay=None, model=other)
    fleet.await_serving(2)
    own = served(run)

    status = json.loads(run("status", "--json"))
    assert sorted((task["name"], *task["workers"]) for task in status["tasks"]) == [
        ("mood", "worker-1"),
        ("mood", "worker-2"),
        ("refunds", "worker-1"),
        ("routing", "worker-1", "worker-2"),
    ]
    metrics = fleet.http.get(f"{first.url}/metrics").text.splitlines()
    (info,) = (line for line in metrics if line.startswith("nimble_model_info"))
    assert f'fingerprint="{status["agents"][0]["fingerprint"]["id"]}"' in info

    verdict = json.loads(run("verify", "--json", status=1))
    agreed = {name: task["agreed"] for name, task in verdict["tasks"].items()}
    assert agreed == {"mood": False, "refunds": False, "routing": True}
    assert "changed mood: thresholds (worker-2)" in verdict["summary"]
    assert "not verified: worker-2 lacks this task" in run("verify", status=1)

    run("apply", "--model", catalogue)
    assert served(run) == [own[0], own[0]]
    assert run("verify").endswith("All 2 workers give the same answer.\n")

    assert f"back to their own --model, {other} (worker-2)" in run("rollback")
    assert served(run) == own
    with pytest.raises(NimbleError, match="nothing to roll back to"):
        run("rollback")


def test_a_broken_or_overwritten_task_is_named_and_the_old_catalogue_serves_on(
    fleet, run, catalogue, tmp_path, capsys
):
    old, new, broken = (shutil.copytree(catalogue, tmp_path / name) for name in ("old", "new", "broken"))
    with_other_threshold(new)
    (broken / "refunds" / "nimble-task.json").write_text("{}")
    fleet.add_worker("--threads", 1, delay=None, model=catalogue)
    fleet.await_serving(1)
    run("apply", "--model", old)
    state, tasks = fleet.get("balancer_desired_state"), served(run)

    foreseen = run("apply", "--model", new, "--dry-run")
    assert foreseen.endswith("To change:\n  changed mood: thresholds\nNothing was stored.\n")
    assert "not checked: /no/such/folder" in run("apply", "--model", "/no/such/folder", "--dry-run")
    with pytest.raises(SettingsError, match=r"^task refunds: .*Nothing was stored"):
        run("apply", "--model", broken)
    with pytest.raises(SettingsError, match=r"has no config\.json.*Nothing was stored"):
        run("apply", "--model", tmp_path)
    assert fleet.get("balancer_desired_state") == state

    with pytest.raises(NimbleError, match="not every worker could apply it"):
        run("apply", "--model", broken, "--no-local-check")
    assert f"failed: still serves {old}" in (printed := capsys.readouterr().out)
    assert ("task refunds: " in printed, served(run)) == (True, tasks)
    assert run("rollback").endswith("back on the earlier state, with its fingerprints.\n")
    assert fleet.get("balancer_desired_state")["model"] == state["model"]

    run("apply", "--model", new)
    with_other_threshold(old)
    with pytest.raises(
        NimbleError, match=r"changed mood: thresholds\. It was overwritten.*Nothing was stored"
    ):
        run("rollback")
    with pytest.raises(NimbleError, match=r"^the state is stored, but .*changed mood: thresholds"):
        run("rollback", "--no-local-check")


def test_a_calibration_follows_its_weights_and_is_otherwise_warned_of(
    fleet, run, tiny_llama, tiny_qwen, tmp_path
):
    rows, questions = (ROOT / "examples" / "export" / name for name in ("march.csv", "questions.json"))
    fitted, copy = tmp_path / "fit.json", tmp_path / "copy"
    run_command("calibrate", rows, "-q", questions, "--model", tiny_llama, "--output", fitted)
    run_command("pull", "--model", tiny_llama, "--output", copy)
    fleet.add_worker("--threads", 1, "--calibration", fitted, delay=None, model=tiny_llama)
    fleet.await_serving(1)
    own = served(run)

    assert "warning: " not in run("apply", "--model", copy)
    assert [*served(run)[0].values()] == [*own[0].values()]

    warning = f"warning: the calibration {fitted} is not applied to {tiny_qwen}"
    assert warning in run("apply", "--model", tiny_qwen)
    assert warning in run("status")

    assert "warning: " not in run("apply", "--model", "None")
    assert served(run) == own
