"""A chat request as a job, and the job's result as the assistant's reply.

With a schema, the whole conversation is read, and the reply is an object valid under it.
Without one, the last user message is a job or a text for the default questions, and the reply
is the result. Chat clients add greetings and system prompts of their own, which would move
those answers; so other messages are not read, and the result's warnings say so.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass

from nimble_worker.decisions.errors import InvalidJobError, Location
from nimble_worker.decisions.job import MAX_JOB_SIZE, Job, Question, parse_job
from nimble_worker.decisions.result import Result
from nimble_worker.decisions.schemas import Form
from nimble_worker.decisions.strict_json import parse_json


@dataclass(frozen=True)
class Exchange:
    job: Job
    form: Form | None = None
    warnings: tuple[str, ...] = ()

    def with_warnings(self, result: Result) -> Result:
        return result.model_copy(update={"warnings": (*result.warnings, *self.warnings)})

    def reply(self, result: Result) -> str:
        """The assistant's message, as JSON text."""
        if self.form is None:
            return self.with_warnings(result).to_json()
        return json.dumps(self.form.filled(result), separators=(",", ":"))


@dataclass(frozen=True)
class _Turn:
    role: str
    text: str


def exchange_from(
    messages: object,
    *,
    form: Form | None = None,
    questions: Sequence[Question] | None = None,
    location: Location = ("messages",),
) -> Exchange:
    """`messages` is a JSON list of roles and contents, as OpenAI and Paddler both write it."""
    if not isinstance(messages, list):
        raise InvalidJobError(location, "must be a list of messages")
    turns = [_turn(message, (*location, index)) for index, message in enumerate(messages)]
    if (size := sum(len(turn.text) for turn in turns)) > MAX_JOB_SIZE:
        raise InvalidJobError(location, f"is {size} characters long; the limit is {MAX_JOB_SIZE}")
    last = max((index for index, turn in enumerate(turns) if turn.role == "user"), default=None)
    if last is None:
        raise InvalidJobError(location, "has no user message to classify")
    text, at = turns[last].text, (*location, last, "content")
    if not text.strip():
        raise InvalidJobError(at, "is blank")
    spoken = [turn for turn in turns if turn.text.strip()]
    if form is not None:
        if {"state", "questions"} <= _keys(text):
            raise InvalidJobError(at, "is a job with questions of its own; send it without a schema")
        return Exchange(Job(_transcript(spoken), form.questions), form)
    unread = f"only the last user message was read, not the other {len(spoken) - 1}"
    return Exchange(_job(text, questions, at), warnings=(f"messages: {unread}",) if len(spoken) > 1 else ())


def _job(text: str, questions: Sequence[Question] | None, at: Location) -> Job:
    is_object = text.lstrip("\ufeff \t\r\n").startswith("{")
    # A job with a slip in it must be refused, not scored as if it were prose.
    if is_object and (not questions or "questions" in _keys(text)):
        return parse_job(text)
    if not questions:
        raise InvalidJobError(
            at,
            "is plain text, and there is nothing to ask about it: send a JSON job or a JSON schema, "
            "or start the worker with --questions",
        )
    return Job(text, tuple(questions))


def _keys(text: str) -> set[str]:
    """The keys of the JSON object in `text`; for a broken one, those of a job's that it seems to have."""
    if not text.lstrip("\ufeff \t\r\n").startswith("{"):
        return set()
    try:
        return set(parse_json(text))
    except InvalidJobError:
        return {key for key in ("state", "questions") if f'"{key}"' in text or f"'{key}'" in text}


def _transcript(turns: Sequence[_Turn]) -> str:
    if len(turns) == 1:
        return turns[0].text
    return "\n".join(f"{turn.role}: {turn.text}" for turn in turns)


def _turn(message: object, at: Location) -> _Turn:
    if not isinstance(message, dict) or not isinstance(role := message.get("role"), str):
        raise InvalidJobError(at, "must be an object with a role and a content")
    if message.get("audio"):
        raise InvalidJobError((*at, "audio"), "is not text, and the models here read text only")
    content, at_content = message.get("content"), (*at, "content")
    if isinstance(content, list):
        pieces = [_text_of(part, (*at_content, index)) for index, part in enumerate(content)]
    elif isinstance(content, str | None):
        pieces = [content or ""]
    else:
        raise InvalidJobError(at_content, "must be a string or a list of text parts")
    # What an assistant said in place of content is part of the conversation too.
    pieces += [
        json.dumps(message[key], ensure_ascii=False)
        for key in ("refusal", "tool_calls", "function_call")
        if message.get(key)
    ]
    return _Turn(role, "\n".join(filter(None, pieces)))


def _text_of(part: object, at: Location) -> str:
    match part:
        case {"type": "text", "text": str(text)} | {"type": "refusal", "refusal": str(text)}:
            return text
        case {"type": "image_url" | "image" | "input_image"}:
            raise InvalidJobError(at, "is an image, and the models here read text only")
    raise InvalidJobError(at, "is not a text part, and the models here read text only")
