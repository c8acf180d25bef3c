import json

import pytest

from nimble_worker.chat.conversations import chat_job_from
from nimble_worker.chat.schemas import schema_questions
from nimble_worker.core.errors import InvalidJobError
from nimble_worker.core.question_sets import load_questions
from nimble_worker.core.result import Fingerprint, Result, Usage

JOB = json.dumps({"state": "hello", "questions": {"own": {"type": "noul"}}})
DEFAULTS = load_questions("sentiment")
SCHEMA = schema_questions({"properties": {"urgent": {"type": "boolean"}}})
IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
RESULT = Result(
    model="m",
    answers={},
    usage=Usage(input_tokens=1),
    fingerprint=Fingerprint(**dict.fromkeys(Fingerprint.model_fields, "x")),
)


def said(content, role="user"):
    return {"role": role, "content": content}


def test_a_job_keeps_its_own_questions():
    chat = chat_job_from([said(JOB)], questions=DEFAULTS)
    assert (chat.job.state, chat.job.questions[0].id) == ("hello", "own")
    assert chat.reply(RESULT) == RESULT.to_json()


@pytest.mark.parametrize("text", ["Lovely.", '{"state": "CA", "city": "Fresno"}', "{unclosed"])
def test_any_other_text_gets_the_default_questions(text):
    job = chat_job_from([said(text)], questions=DEFAULTS).job
    assert (job.state, job.questions) == (text, DEFAULTS)


def test_messages_that_were_not_read_are_reported():
    messages = [said("Be kind.", "system"), said("Hi"), said("Hello!", "assistant"), said("Lovely.")]
    chat = chat_job_from(messages, questions=DEFAULTS)
    assert chat.job.state == "Lovely."
    assert json.loads(chat.reply(RESULT))["warnings"] == [
        "messages: only the last user message was read, not the other 3"
    ]


def test_with_a_schema_every_message_is_read():
    parts = [{"type": "text", "text": "It broke."}, {"type": "text", "text": "Help!"}]
    call = {"role": "assistant", "content": None, "tool_calls": ["look_up"]}
    assert chat_job_from([said("Triage.", "system"), said(parts), call], schema=SCHEMA).job.state == (
        'system: Triage.\nuser: It broke.\nHelp!\nassistant: ["look_up"]'
    )
    assert chat_job_from([said("It broke.")], schema=SCHEMA).job.state == "It broke."


@pytest.mark.parametrize(
    ("messages", "options", "says"),
    [
        ([said(JOB[:-1])], {"questions": DEFAULTS}, "not valid JSON"),
        ([said(JOB)], {"schema": SCHEMA}, "without a schema"),
        ([said([IMAGE]), said(JOB)], {}, r"messages\[0\]\.content\[0\]: is an image"),
        ([said([{"type": "input_audio"}])], {"schema": SCHEMA}, "neither text nor an image"),
        ([said("Hi", "system")], {"schema": SCHEMA}, "no user message"),
        ([said("Hi"), said(" ")], {"schema": SCHEMA}, r"messages\[1\]\.content: is blank"),
    ],
)
def test_a_conversation_that_cannot_be_scored_as_it_stands_is_refused(messages, options, says):
    with pytest.raises(InvalidJobError, match=says):
        chat_job_from(messages, **options)
