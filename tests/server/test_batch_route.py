import json

import pytest

from tests.server.rig import QUESTIONS, refusal

PATH = "/v1/systemone/batch"


def test_each_text_gets_the_result_or_the_error_that_it_gets_alone(tiny_api):
    states = ["It came late.", " ", {"subject": "Hello"}, "late parcel " * 30_000, "\ud83d", 5, "Thanks."]
    shared = {"questions": QUESTIONS, "threshold": 0.9, "logits": True}

    def post(path, **fields):
        return tiny_api.http.post(path, content=json.dumps(shared | fields))

    reply = post(PATH, states=states)
    alone = [post("/v1/systemone", state=state).json() for state in states]
    assert reply.status_code == 200
    assert ["error" in each for each in alone] == [False, True, False, True, True, True, False]
    assert reply.json()["results"] == [{k: v for k, v in each.items() if k != "detail"} for each in alone]


def test_a_batch_may_be_longer_than_the_queue_and_counts_as_its_jobs(serve):
    api = serve(max_queue=2)
    results = api.http.post(PATH, json={"states": ["a"] * 50 + [""], "questions": QUESTIONS}).json()[
        "results"
    ]
    assert sum("answers" in each for each in results) == 50
    assert [api.metric("nimble_jobs_total", outcome=each) for each in ("ok", "invalid_job")] == [50, 1]


@pytest.mark.parametrize(
    ("change", "field"),
    [
        ({"states": []}, "states"),
        ({"states": "hello"}, "states"),
        ({"states": ["a"] * 1025}, "states"),
        ({"states": ["a"] * 1000, "questions": {"q": {"type": "score", "criteria": ["x" * 9000]}}}, "states"),
        ({"state": "a"}, "state"),
        ({"images": ["AAAA"]}, "images"),
        ({"questions": {"q": {"type": "box"}}}, "questions.q.type"),
        ({"treshold": 0.5}, "treshold"),
    ],
)
def test_a_fault_in_what_the_texts_share_refuses_the_request(api, change, field):
    reply = api.http.post(PATH, json={"states": ["a"], "questions": QUESTIONS} | change)
    assert (refusal(reply), reply.json()["error"]["field"]) == ((422, "invalid_job"), field)
