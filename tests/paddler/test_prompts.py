"""What the agent makes of plain text, grammars and pins."""

import json

import pytest

from nimble_worker import FingerprintMismatchError, InvalidJobError
from nimble_worker.core.question_sets import load_questions
from nimble_worker.paddler.incoming import Conversation, RawPrompt
from nimble_worker.paddler.prompts import chat_job_in, pin_in
from nimble_worker.paddler.reply import Reply
from tests.rigs.agent_state import Rig
from tests.rigs.fakes import job_text
from tests.rigs.stand_in import RELEASES

SENTIMENT = load_questions("sentiment")


def grammar(**properties):
    return {"type": "json_schema", "schema": json.dumps({"type": "object", "properties": properties})}


@pytest.mark.parametrize(
    ("payload", "state", "asked"),
    [
        ({"raw_prompt": "Lovely."}, "Lovely.", [question.id for question in SENTIMENT]),
        ({"raw_prompt": job_text("Own.", "mine")}, "Own.", ["mine"]),
        ({"raw_prompt": "Late.", "grammar": grammar(late={"type": "boolean"})}, "Late.", ["late"]),
    ],
)
def test_a_grammar_or_a_jobs_own_questions_outrank_the_default_set(payload, state, asked):
    job = chat_job_in(RawPrompt.model_validate(payload), SENTIMENT).job
    assert (job.state, [question.id for question in job.questions]) == (state, asked)


@pytest.mark.parametrize(
    ("payload", "field"),
    [
        ({"raw_prompt": " "}, "raw_prompt"),
        ({"raw_prompt": job_text(" ")}, "state"),
        ({"raw_prompt": "a", "grammar": {"type": "gbnf", "grammar": "", "root": ""}}, "grammar.type"),
        ({"raw_prompt": "a", "grammar": {"type": "json_schema", "schema": "{"}}, "grammar.schema"),
        ({"raw_prompt": "a", "grammar": grammar(summary={"type": "string"})}, "grammar.schema.summary"),
        ({"conversation_history": [{"role": "user", "content": "a"}], "tools": [{}]}, "tools"),
    ],
)
def test_a_refusal_names_the_field_in_paddlers_own_request(payload, field):
    prompt = (RawPrompt if "raw_prompt" in payload else Conversation).model_validate(payload)
    with pytest.raises(InvalidJobError) as caught:
        chat_job_in(prompt, SENTIMENT)
    assert caught.value.field == field


def test_only_a_jobs_own_key_is_a_pin():
    texts = [
        '{"pinned_fingerprint": "abc"}',
        '{"state": {"pinned_fingerprint": "abc"}}',
        'a "pinned_fingerprint"',
    ]
    assert [pin_in(RawPrompt(raw_prompt=text)) for text in texts] == ["abc", None, None]


@pytest.mark.parametrize("release", RELEASES)
@pytest.mark.parametrize("is_cancelled", [False, True])
def test_a_declined_job_holds_its_slot_briefly_and_gets_one_document(release, is_cancelled):
    rig, error = Rig.serving(release), FingerprintMismatchError("another")
    rig.agent.decline(rig.dispatch("pinned"), Reply.of_error(error), rig.now)
    rig.flush()
    rig.wait(0.09)
    assert any("fingerprint_mismatch" in frame for frame in rig.sent)
    assert (len(rig.working), rig.balancer.replies) == (1, {})

    if is_cancelled:
        rig.cancel("pinned")
    rig.wait(0.02)

    assert (rig.working, rig.status["slots_processing"]) == ([], 0)
    assert sum("retryable" in frame for frame in rig.sent) == 1
    assert sum("Done" in frame for frame in rig.sent) == 1
