"""A chat request as a job, and the job's result as the assistant's reply.

With a schema, the whole conversation is read, and the reply is an object valid under it.
Without one, the last user message is a job, or a text for the default questions or the model's
own, and the reply is the result. Chat clients add greetings and system prompts, which would
move those answers; so other messages are not read, and the result's warnings say so.
"""

import hashlib
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from nimble_worker.chat.schemas import SchemaQuestions
from nimble_worker.core.errors import InvalidJobError, Location
from nimble_worker.core.images import Image, from_base64, within_limits
from nimble_worker.core.job import Job, Question, check_size, parse_job
from nimble_worker.core.result import Result
from nimble_worker.core.strict_json import parse_json

_NOT_READ = "is neither text nor an image, which are all that the models here read"
_INSTRUCTED = (
    "a system or developer message was read as part of the text, which moves a task's answers; "
    "send only the text"
)


@dataclass(frozen=True)
class Notes:
    """Warnings about a request, for its result. Those `of_task` hold only if a task answered."""

    always: tuple[str, ...] = ()
    of_task: tuple[str, ...] = ()

    def added_to(self, result: Result) -> Result:
        added = self.always + (self.of_task if result.fingerprint.task else ())
        return result.model_copy(update={"warnings": (*result.warnings, *added)}) if added else result


@dataclass(frozen=True)
class ChatJob:
    """`unasked` is the refusal of a plain text, if the model turns out to have no questions of its own."""

    job: Job
    schema: SchemaQuestions | None = None
    notes: Notes = Notes()
    unasked: InvalidJobError | None = None

    def explain(self, refusal: InvalidJobError) -> InvalidJobError:
        """In terms of what the client sent."""
        return self.unasked if self.unasked and refusal.location == ("questions",) else refusal

    def reply(self, result: Result) -> str:
        """The assistant's message."""
        if self.schema is None:
            return self.notes.added_to(result).to_json()
        filled = self.schema.filled(result)
        return str(filled) if self.schema.is_text else json.dumps(filled, separators=(",", ":"))


@dataclass(frozen=True)
class _Turn:
    role: str
    text: str
    images: tuple[Image, ...]


def chat_job_from(
    messages: object,
    *,
    schema: SchemaQuestions | None = None,
    questions: Sequence[Question] | None = None,
    location: Location = ("messages",),
) -> ChatJob:
    """`messages` is a JSON list of roles and contents, as OpenAI and Paddler both write it."""
    turns = _turns(messages, location)
    images = within_limits(image for turn in turns for image in turn.images)
    last = max((index for index, turn in enumerate(turns) if turn.role == "user"), default=None)
    if last is None:
        raise InvalidJobError(location, "has no user message to classify")
    text, at = turns[last].text, (*location, last, "content")
    if not text.strip() and not turns[last].images:
        raise InvalidJobError(at, "is blank")
    nonblank = [turn for turn in turns if turn.text.strip() or turn.images]
    if schema is not None:
        check_size(sum(len(turn.text) for turn in turns), location)
        keys = _keys(text)
        if "questions" in keys and keys & {"state", "images", "assets"}:
            raise InvalidJobError(at, "is a job with questions of its own; send it without a schema")
        state, images = _transcript(nonblank)
        return ChatJob(Job(state, schema.questions, images=images), schema, _notes(nonblank, location))
    if misplaced := [image for turn in turns if turn is not turns[last] for image in turn.images]:
        raise InvalidJobError(
            misplaced[0].location,
            "is an image outside the last user message, which alone is read; move it there, or give a schema",
        )
    unread = f"only the last user message was read, not the other {len(nonblank) - 1}"
    chat = _chat_job(text, images, questions, at)
    return replace(chat, notes=Notes((f"messages: {unread}",))) if len(nonblank) > 1 else chat


def conversation(messages: object, location: Location) -> tuple[str, tuple[Image, ...], Notes]:
    """Every message, as one state and its images."""
    turns = [turn for turn in _turns(messages, location) if turn.text.strip() or turn.images]
    if not turns:
        raise InvalidJobError(location, "has no text or image")
    check_size(sum(len(turn.text) for turn in turns), location)
    within_limits(image for turn in turns for image in turn.images)
    return *_transcript(turns), _notes(turns, location)


def _notes(turns: Sequence[_Turn], at: Location) -> Notes:
    if len(turns) > 1 and any(turn.role in ("system", "developer") for turn in turns):
        return Notes(of_task=(f"{at[0]}: {_INSTRUCTED}",))
    return Notes()


def is_object(text: str) -> bool:
    return text.lstrip("\ufeff \t\r\n").startswith("{")


def _chat_job(
    text: str, images: tuple[Image, ...], questions: Sequence[Question] | None, at: Location
) -> ChatJob:
    # A job with a typo in it must be refused, not scored as if it were prose.
    if is_object(text) and (not questions or "questions" in _keys(text)):
        return ChatJob(parse_job(text, images))
    check_size(len(text), at)
    unasked = InvalidJobError(
        at,
        f"is {'plain text' if text.strip() else 'only an image'}, and there is nothing to ask about it: "
        "send a JSON job or a JSON schema, or start the worker with --questions",
    )
    job = Job(text if text.strip() else "", tuple(questions or ()), images=images)
    return ChatJob(job, unasked=None if questions else unasked)


def _keys(text: str) -> set[str]:
    """The keys of the JSON object in `text`; for a broken one, those of a job's that it seems to have."""
    if not is_object(text):
        return set()
    try:
        return set(parse_json(text))
    except InvalidJobError:
        return {key for key in ("state", "questions") if f'"{key}"' in text or f"'{key}'" in text}


def _transcript(turns: Sequence[_Turn]) -> tuple[str, tuple[Image, ...]]:
    """Among several turns, a placeholder keeps each image in its own."""
    if len(turns) == 1:
        return turns[0].text if turns[0].text.strip() else "", turns[0].images
    # Taken from the text, so that the text cannot spell it.
    digest = hashlib.sha256("".join(turn.role + turn.text for turn in turns).encode()).hexdigest()[:30]
    lines: list[str] = []
    images: list[Image] = []
    for turn in turns:
        placeholders = [f"<image:{digest}{len(images) + index:02x}>" for index in range(len(turn.images))]
        images += [
            replace(image, placeholder=at) for image, at in zip(turn.images, placeholders, strict=True)
        ]
        lines.append(f"{turn.role}: {''.join(placeholders)}{turn.text}")
    return "\n".join(lines), tuple(images)


def _turns(messages: object, at: Location) -> list[_Turn]:
    if not isinstance(messages, list):
        raise InvalidJobError(at, "must be a list of messages")
    return [_turn(message, (*at, index)) for index, message in enumerate(messages)]


def _turn(message: object, at: Location) -> _Turn:
    if not isinstance(message, dict) or not isinstance(role := message.get("role"), str):
        raise InvalidJobError(at, "must be an object with a role and a content")
    if message.get("audio"):
        raise InvalidJobError((*at, "audio"), _NOT_READ)
    parts = [*_parts(message.get("content"), (*at, "content"))]
    # Ollama's clients put images beside the content.
    if not isinstance(listed := message.get("images"), list | None):
        raise InvalidJobError((*at, "images"), "must be a list of base64 strings")
    for index, file in enumerate(listed or ()):
        parts.append(Image(from_base64(file, (*at, "images", index)), (*at, "images", index)))
    # What an assistant said in place of content is part of the conversation too.
    parts += [
        json.dumps(message[key], ensure_ascii=False)
        for key in ("refusal", "tool_calls", "function_call")
        if message.get(key)
    ]
    text = "\n".join(part for part in parts if isinstance(part, str) and part)
    return _Turn(role, text, tuple(part for part in parts if isinstance(part, Image)))


def _parts(content: object, at: Location) -> Iterator[str | Image]:
    if isinstance(content, list):
        yield from (_part(part, (*at, index)) for index, part in enumerate(content))
    elif isinstance(content, str):
        yield content
    elif content is not None:
        raise InvalidJobError(at, "must be a string or a list of text and image_url parts")


def _part(part: object, at: Location) -> str | Image:
    match part:
        case {"type": "text", "text": str(text)} | {"type": "refusal", "refusal": str(text)}:
            return text
        case {"type": "image_url" | "input_image", "image_url": {"url": url} | url}:
            return Image(from_base64(url, (*at, "image_url")), at)
        case {"type": "image_url" | "image" | "input_image"}:
            raise InvalidJobError(at, 'must be {"type": "image_url", "image_url": {"url": "data:..."}}')
    raise InvalidJobError(at, _NOT_READ)
