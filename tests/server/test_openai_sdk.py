import json
import select
import socket
from typing import Literal

import openai
import pytest
from pydantic import BaseModel, Field

from tests.server.rig import PIXEL, QUESTIONS, image_part, job


class Ticket(BaseModel):
    team: Literal["sales", "billing"]
    urgent: bool
    stars: int = Field(ge=1, le=5)


class Summary(BaseModel):
    urgent: bool
    summary: str


# The fake scorer prefers the last option.
EXPECTED = Ticket(team="billing", urgent=True, stars=5)


def client(api):
    return openai.OpenAI(base_url=f"{api.url}/v1", api_key="unused", max_retries=0)


def saying(content):
    return {"model": "jev-latest", "messages": [{"role": "user", "content": content}]}


def test_parse_returns_a_typed_decision_with_its_probabilities(api, scorer):
    completion = client(api).chat.completions.parse(**saying("hello"), response_format=Ticket, temperature=0)

    assert completion.choices[0].message.parsed == EXPECTED
    assert completion.nimble["answers"]["urgent"]["noul"] == pytest.approx(0.7310585786)  # 1 / (1 + 1/e)
    assert (completion.system_fingerprint, completion.usage.total_tokens) == (scorer.fingerprint.id, 7)
    assert completion._request_id


def test_a_stream_gives_the_same_decision(api):
    options = {"response_format": Ticket, "stream_options": {"include_usage": True}}
    with client(api).chat.completions.stream(**saying("hello"), **options) as stream:
        completion = stream.get_final_completion()
    assert (completion.choices[0].message.parsed, completion.usage.prompt_tokens) == (EXPECTED, 7)


def test_a_job_in_a_message_and_plain_text_get_the_librarys_results(tiny_api, classifier):
    def reply(content):
        return client(tiny_api).chat.completions.create(**saying(content)).choices[0].message.content

    assert reply(json.dumps(job("Lovely."))) == classifier.classify("Lovely.", QUESTIONS).to_json()
    assert reply("Lovely.") == classifier.classify("Lovely.", "sentiment").to_json()


def test_an_image_part_reaches_the_model_with_or_without_a_text(api, scorer):
    for parts in ([{"type": "text", "text": "hello"}, image_part()], [image_part()]):
        completion = client(api).chat.completions.parse(**saying(parts), response_format=Ticket)
        assert completion.choices[0].message.parsed == EXPECTED
    arrived = [(job.state, [image.data for image in job.images]) for job in scorer.jobs]
    assert arrived == [("hello", [PIXEL]), ("", [PIXEL])]


def test_a_url_is_refused_and_never_fetched(api, scorer):
    with socket.create_server(("127.0.0.1", 0)) as bait:
        url = f"http://127.0.0.1:{bait.getsockname()[1]}/photo.png"
        part = {"type": "image_url", "image_url": {"url": url}}
        with pytest.raises(openai.UnprocessableEntityError, match="no URL is fetched"):
            client(api).chat.completions.parse(**saying([part]), response_format=Ticket)
        assert (select.select([bait], [], [], 0)[0], scorer.jobs) == ([], [])


def test_an_image_is_never_ignored(tiny_api):
    with pytest.raises(openai.UnprocessableEntityError, match=r"messages\[0\]\.content\[0\]: .*text"):
        client(tiny_api).chat.completions.create(**saying([image_part()]))
    with pytest.raises(openai.UnprocessableEntityError, match="images: is not read here"):
        client(tiny_api).chat.completions.create(**saying("hello"), extra_body={"images": ["AAAA"]})


def test_a_threshold_marks_answers_beside_a_reply_that_still_fits_the_schema(api):
    # The fake scorer's confidence is tanh(1/2) = 0.462 for two options, and 0.543 on five levels.
    options = {"response_format": Ticket, "extra_body": {"threshold": 0.5}}
    completion = client(api).chat.completions.parse(**saying("hello"), **options)

    assert json.loads(completion.choices[0].message.content) == EXPECTED.model_dump()
    marks = {name: answer["review"] for name, answer in completion.nimble["answers"].items()}
    assert marks == {"team": True, "urgent": True, "stars": False}


def test_plain_text_is_marked_by_the_threshold_of_the_servers_set(serve, tmp_path):
    (tmp_path / "set.json").write_text(json.dumps({"threshold": 0.5, "questions": QUESTIONS}))
    api = serve(questions=str(tmp_path / "set.json"))
    content = client(api).chat.completions.create(**saying("hello")).choices[0].message.content
    assert json.loads(content)["answers"]["q"]["review"] is True


def test_free_text_is_refused_by_its_property(api):
    with pytest.raises(
        openai.UnprocessableEntityError, match=r"response_format\.summary: needs free"
    ) as caught:
        client(api).chat.completions.parse(**saying("hello"), response_format=Summary)
    assert caught.value.code == "invalid_job"


@pytest.mark.parametrize(
    "asked", [{"n": 2}, {"logprobs": True}, {"tools": [{"type": "function", "function": {"name": "f"}}]}]
)
def test_what_needs_generation_is_refused_and_not_ignored(api, asked):
    with pytest.raises(openai.UnprocessableEntityError) as caught:
        client(api).chat.completions.create(**saying(json.dumps(job())), **asked)
    assert [caught.value.body["field"]] == [caught.value.param] == list(asked)
    assert caught.value.type == "invalid_request_error"


def test_an_error_that_has_no_field_still_has_a_type(serve):
    with pytest.raises(openai.AuthenticationError) as caught:
        client(serve(api_key="secret")).chat.completions.create(**saying("hello"))
    assert (caught.value.type, caught.value.body["param"]) == ("authentication_error", None)


@pytest.mark.parametrize("questions", [None, "sentiment"])
def test_a_guided_reply_is_exactly_a_choice_or_fits_its_schema(serve, questions):
    chat = client(serve(questions=questions)).chat.completions
    schema = {"properties": {"glad": {"type": "boolean"}}}
    for guide, content in [
        ({"guided_choice": ["happy", "sad"]}, "sad"),
        ({"structured_outputs": {"choice": ["happy", 'so "so"'], "regex": None}}, 'so "so"'),
        ({"guided_json": json.dumps(schema)}, '{"glad":true}'),
        ({"structured_outputs": {"json": schema}}, '{"glad":true}'),
    ]:
        assert chat.create(**saying("hello"), extra_body=guide).choices[0].message.content == content


@pytest.mark.parametrize(
    ("guide", "param"),
    [
        ({"guided_choice": "happy"}, "guided_choice"),
        ({"guided_choice": []}, "guided_choice"),
        ({"guided_choice": ["a", "b"], "guided_json": {"type": "boolean"}}, "guided_json"),
        ({"guided_regex": "a|b"}, "guided_regex"),
        ({"structured_outputs": {"grammar": "root ::= a"}}, "structured_outputs.grammar"),
    ],
)
def test_a_guide_that_cannot_be_followed_is_refused_by_name(api, guide, param):
    with pytest.raises(openai.UnprocessableEntityError) as caught:
        client(api).chat.completions.create(**saying("hello"), extra_body=guide)
    assert caught.value.param == param


def test_the_sdk_lists_the_model(api):
    assert [model.id for model in client(api).models.list()] == ["fake"]
