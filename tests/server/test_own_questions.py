import json

import pytest

from nimble_worker import Classifier
from nimble_worker.bench.remote import RemoteSubject
from nimble_worker.bench.workload import TextWorkload
from tests.rigs.own_models import TICKETS
from tests.server.rig import PIXEL, Running, refusal

TEXT = TICKETS[0][0]


@pytest.fixture(scope="module")
def task(routing):
    running = Running(lambda: Classifier(routing)._pipeline)
    yield running.when_ready()
    running.stop()


def chat(api, **more):
    return api.http.post(
        "/v1/chat/completions", json={"messages": [{"role": "user", "content": TEXT}], **more}
    )


def test_the_listed_questions_are_those_of_a_job_without_any(task):
    (model,) = task.http.get("/v1/models").json()["models"]
    answers = task.post({"state": TEXT}).json()["answers"]
    assert task.post({"state": TEXT, "questions": model["questions"]}).json()["answers"] == answers
    assert model["default"] is True
    assert (list(answers), answers["team"]["choice"]) == (["team", "refund"], "billing")
    assert refusal(task.post({"state": TEXT, "questions": {"q": {"type": "noul"}}})) == (422, "invalid_job")


def test_the_chat_route_takes_plain_text_or_a_schema_of_the_models_questions(task):
    plain = chat(task, threshold=1).json()["nimble"]["answers"]
    assert plain == task.post({"state": TEXT, "threshold": 1}).json()["answers"]

    def filled(**properties):
        schema = {"schema": {"properties": properties}}
        return chat(task, response_format={"type": "json_schema", "json_schema": schema}).json()

    reply = filled(refund={"type": "boolean"}, team={"enum": ["shipping", "billing"]})
    assert json.loads(reply["choices"][0]["message"]["content"]) == {"refund": True, "team": "billing"}
    assert 'answers only "team", "refund"' in filled(late={"type": "boolean"})["error"]["message"]


def test_a_model_without_its_own_refuses_in_the_terms_of_what_was_sent(api):
    job, message = api.post({"state": TEXT}), chat(api)
    assert refusal(job) == refusal(message) == (422, "invalid_job")
    assert job.json()["error"]["message"].startswith("questions: is missing")
    assert message.json()["error"]["message"].startswith("messages[0].content: is plain text")
    assert "questions" not in api.http.get("/v1/models").json()["models"][0]


def test_bench_finds_out_whether_a_server_has_its_own(task, api):
    own, other = (RemoteSubject(each.url, TextWorkload((), 3), None, None) for each in (task, api))
    assert (own.has_own_questions(), other.has_own_questions()) == (True, False)
    own.prepare(0)()
    assert own.answered_by == "routing"


def test_a_multipart_job_may_be_an_image_and_nothing_else(image_classifier):
    api = Running(lambda: Classifier(image_classifier)._pipeline).when_ready()
    reply = api.post(data={"request": "{}"}, files={"images": PIXEL})
    api.stop()
    assert list(reply.json()["answers"]) == ["label"]
