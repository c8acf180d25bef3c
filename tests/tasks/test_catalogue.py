"""A folder of tasks as one model: in the library, the commands and an agent."""

import json
import shutil
from functools import partial
from pathlib import Path

import httpx
import pytest

from nimble_worker import Classifier, FleetClassifier, InvalidJobError
from nimble_worker.core.errors import ModelError
from nimble_worker.worker import pipeline
from tests.rigs.fakes import eventually
from tests.rigs.own_models import TICKETS
from tests.server.rig import Running
from tests.support import command

TEXT = TICKETS[0][0]
NAMES = ["mood", "refunds", "routing"]


def alone(folder):
    with Classifier(folder, threads=1) as classifier:
        return classifier.classify(TEXT)


def described(reply):
    return [(each["name"], each["fingerprint"], each["default"]) for each in reply.json()["models"]]


@pytest.fixture
def engines(monkeypatch):
    started, start = [], pipeline.start_engine
    monkeypatch.setattr(pipeline, "start_engine", lambda *given: started.append(start(*given)) or started[-1])
    return started


def test_tasks_share_their_models_and_keep_their_bits(catalogue, engines):
    with Classifier(catalogue, threads=1) as classifier:
        together = {name: classifier.classify(TEXT, task=name) for name in classifier.tasks}
    assert len(engines) == 2
    assert together == {name: alone(catalogue / name) for name in NAMES}


def test_a_pulled_catalogue_has_each_model_once_and_copies_of_a_model_are_shared(cli, catalogue, engines):
    assert cli(f"pull --model {catalogue} --output carried").status == 0
    assert len(list(Path("carried").rglob("weights.bin"))) == 2
    cli(f"pull --model {catalogue / 'routing'} --output carried/copy")
    with Classifier("carried") as classifier:
        assert len(engines) == 2
        assert classifier.classify(TEXT, task="copy").answers == alone(catalogue / "routing").answers
        assert classifier.classify(TEXT, task="mood") == alone(catalogue / "mood")


@pytest.mark.parametrize(
    ("name", "fault"), [(None, "is missing"), ("jev-latest", "is missing"), ("x", '"x" is not')]
)
def test_a_job_that_names_no_task_is_refused_with_the_names(catalogue, name, fault):
    listed = f'model: {fault}.*"mood", "refunds", "routing"'
    with Classifier(catalogue) as classifier, pytest.raises(InvalidJobError, match=listed):
        classifier.classify(TEXT, task=name)


def test_a_marked_default_or_the_only_task_needs_no_name(copied):
    (marker := copied / "nimble-catalogue.json").write_text('{"format": 1, "default": "refunds"}')
    assert alone(copied).model == "refunds"
    (copied / "refunds").rename(copied / "_refunds")
    with pytest.raises(ModelError, match='the default, "refunds", is not one of its tasks'):
        alone(copied)
    marker.unlink()
    shutil.rmtree(copied / "routing")
    assert alone(copied).model == "mood"


def test_a_link_is_a_task_of_its_own_name(catalogue, tmp_path):
    (tmp_path / "tasks").mkdir()
    (tmp_path / "tasks" / "live").symlink_to(catalogue / "routing")
    assert alone(tmp_path / "tasks").model == "live"


@pytest.mark.parametrize("lost", ["nimble-task.json", "head-*"])
def test_a_broken_task_names_itself(copied, lost):
    next((copied / "refunds").glob(lost)).unlink()
    with pytest.raises(ModelError, match=r"^task refunds: "):
        Classifier(copied)


def test_the_commands_take_a_task(cli, catalogue, copied, routing):
    expected, rows = alone(catalogue / "routing").model_dump(mode="json"), routing.with_name("tickets.csv")
    Path("job.json").write_text(json.dumps({"model": "routing", "state": TEXT}))
    assert cli(f"classify --job job.json --model {catalogue} --json").json() == expected
    first = cli(f"batch {rows} --model {catalogue} --task routing").out.splitlines()[0]
    assert json.loads(first)["answers"] == expected["answers"]
    compared = cli(f"eval {rows} --model {catalogue} --task refunds --against {copied} --json").json()
    assert (compared["model"], compared["against"]["model"]) == ("refunds", "refunds")
    assert "--task: is missing, and no task is the default" in cli(f"classify hi --model {catalogue}").err
    assert "--task: it names a task of a catalogue" in cli(f"classify hi --model {routing} --task mood").err
    assert "is a catalogue of" in cli(f"doctor --model {catalogue}").out


def test_prompt_shows_what_a_packed_task_reads(cli, catalogue, tiny_llama):
    questions, task = catalogue.with_name("mood.json"), f"--model {catalogue} --task mood"
    loose = cli(f"prompt hi -q {questions} --model {tiny_llama} --json").json()
    assert cli(f"prompt hi {task} --json").json() == loose
    assert "is not one of this model's questions" in cli(f"prompt hi -q sentiment {task}").err


def test_a_server_routes_by_a_jobs_model(catalogue):
    api = Running(lambda: Classifier(catalogue, threads=1)._pipelines).when_ready()
    try:
        assert described(api.http.get("/v1/models")) == [
            (name, alone(catalogue / name).fingerprint.model_dump(), False) for name in NAMES
        ]
        for name in NAMES:
            assert api.post({"model": name, "state": TEXT}).json() == alone(catalogue / name).model_dump(
                mode="json"
            )
        assert api.post({"state": TEXT}).status_code == 422
    finally:
        api.stop()


@pytest.mark.paddler
def test_an_agent_changes_one_task_without_loading_a_model_and_outlasts_a_broken_one(
    balancer, spawn, start_gateway, cli, copied, routing
):
    agent = spawn(
        command("agent", "--management-addr", balancer.management, "--model", copied, "--threads", 1)
    )
    gateway = start_gateway("--balancer", balancer.inference)
    balancer.agent(state_application_status="Applied")

    def listed():
        return described(httpx.get(f"{gateway.url}/v1/models", trust_env=False))

    def on_disk(*names):
        return [(name, alone(copied / name).fingerprint.model_dump(), False) for name in names]

    with FleetClassifier(balancer.inference) as fleet:
        ask = partial(fleet.classify, TEXT)
        assert [ask(task=name) for name in NAMES] == [alone(copied / name) for name in NAMES]
        assert listed() == on_disk(*NAMES)
        cli(f"pack --model {copied}/refunds --threshold 1 -o {copied}/refunds --overwrite")
        shutil.copytree(copied / "routing", copied / "spare")
        balancer.desire("None")
        changed = alone(copied / "refunds")
        eventually(lambda: ask(task="refunds") == changed)
        served = on_disk(*NAMES, "spare")
        eventually(lambda: listed() == served)
        assert agent.log_path.read_text().count("model loaded") == 2

        next((copied / "spare").glob("head-*")).unlink()
        balancer.desire("None")
        assert "task spare: " in str(
            balancer.agent(state_application_status="AttemptedAndNotAppliable")["issues"]
        )
        assert ask(task="spare").model == "spare"

    shutil.rmtree(copied / "spare")
    on_fleet, rows = f"--balancer {balancer.inference}", routing.with_name("tickets.csv")
    for line in (f"batch {rows} --task refunds", "classify hello --json --task mood"):
        assert cli(f"{line} {on_fleet}").out == cli(f"{line} --model {copied} --threads 1").out != ""
    assert '--task: "x" is not a task here' in cli(f"eval {rows} --task x {on_fleet}").err
