import json
from typing import Literal

import openai
import pytest
from pydantic import BaseModel, Field

from tests.api.rig import QUESTIONS, job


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
    assert [caught.value.body["field"]] == list(asked)


def test_the_sdk_lists_the_model(api):
    assert [model.id for model in client(api).models.list()] == ["fake"]
