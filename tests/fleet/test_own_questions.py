"""Models with questions of their own, behind a real balancer."""

import asyncio
import json
from pathlib import Path

import httpx
import pytest

from nimble_worker import AsyncFleetClassifier, Classifier, FleetClassifier, InvalidJobError
from nimble_worker.core.job import questions_from
from nimble_worker.core.result import Fingerprint, Result
from nimble_worker.core.scorer import ModelInfo
from nimble_worker.fleet.messages import EncodedJob, read_reply
from nimble_worker.paddler.greeting import GREETING, Greeting, models_in
from tests.evaluation.conftest import cli as cli
from tests.rigs.fakes import PATIENCE, eventually
from tests.rigs.own_models import MANY_LABELS, STRANGE, TICKETS
from tests.server.rig import PIXEL
from tests.support import command

TEXT = TICKETS[0][0]


def test_a_greetings_reply_is_read_with_or_without_its_models_by_either_side():
    own = questions_from({"heat": {"type": "score", "criteria": ["low", "high"], "threshold": 0.5}})
    model = ModelInfo("m", Fingerprint(**dict.fromkeys(Fingerprint.model_fields, "x")), questions=own)
    reply, sent = Greeting.describing([model]).to_json(), EncodedJob.of(GREETING)
    assert models_in(read_reply(reply, sent)) == [model]
    plain = Result.model_validate_json(reply)
    assert list(plain.answers) == ["greeting"]
    assert models_in(read_reply(plain.to_json(), sent)) == [ModelInfo("m", model.fingerprint)]


@pytest.mark.paddler
def test_a_model_without_its_own_refuses_a_job_without_questions(balancer, start_worker, cli):
    start_worker(balancer)
    with (
        FleetClassifier(balancer.inference) as fleet,
        pytest.raises(InvalidJobError, match="questions: is miss"),
    ):
        fleet.classify(TEXT)
    Path("in.txt").write_text(TEXT)
    assert "--questions is needed" in cli(f"batch in.txt --balancer {balancer.inference}").err


@pytest.mark.paddler
def test_a_fleet_goes_from_a_task_to_a_classifier_to_one_of_images(
    balancer, spawn, start_gateway, cli, routing, many_labels, image_classifier
):
    managed, on_fleet = f"--management-addr {balancer.management}", f"--balancer {balancer.inference}"
    for _ in range(2):
        spawn(command("agent", *managed.split(), "--model", many_labels, "--threads", 1))
    gateway = start_gateway(*on_fleet.split())

    def apply(model):
        Path("state.json").write_text(json.dumps({"model": {"LocalToAgent": str(model)}}))
        assert cli(f"fleet apply state.json {managed}").status == 0
        assert "All 2 workers give the same answer" in cli(f"fleet verify {managed}").out
        eventually(lambda: [each["name"] for each in http.get("/v1/models").json()["models"]] == [model.name])
        assert http.get("/ready").is_success
        return http.get("/v1/models").json()["models"][0]["questions"]

    async def ask():
        async with AsyncFleetClassifier(balancer.inference) as fleet:
            return await fleet.classify(TEXT, threshold=0.5)

    eventually(lambda: sum(bool(agent["slots_total"]) for agent in balancer.get("agents")["agents"]) == 2)
    with httpx.Client(base_url=gateway.url, trust_env=False, timeout=PATIENCE) as http:
        assert list(apply(routing)) == ["team", "refund"]
        with Classifier(routing) as local:
            plain, strict = local.classify(TEXT), local.classify(TEXT, threshold=0.5)
        assert asyncio.run(ask()) == strict
        assert balancer.ask(TEXT) == http.post("/v1/systemone", json={"state": TEXT}).json()
        assert balancer.ask(TEXT) == plain.model_dump(mode="json")
        Path("in.txt").write_text(f"{TEXT}\n{STRANGE}\n")
        line = "batch in.txt --output-format csv"
        assert cli(f"{line} {on_fleet}").out == cli(f"{line} --model {routing}").out != ""

        assert list(apply(many_labels)["label"]["criteria"]) == MANY_LABELS
        Path("in.csv").write_text("text,label\nlate,label 999\n")
        assert cli(f"eval in.csv {on_fleet} --json").json()["rows"]["scored"] == 1

        assert list(apply(image_classifier)) == ["label"]
        reply = http.post("/v1/systemone", data={"request": "{}"}, files={"images": PIXEL})
        with Classifier(image_classifier) as local:
            assert reply.json() == local.classify("", images=[PIXEL]).model_dump(mode="json")
