"""Finding the job in one of Paddler's prompt requests."""

from collections.abc import Sequence

from nimble_worker.chat.conversations import ChatJob, chat_job_from, is_object
from nimble_worker.chat.schemas import SchemaQuestions, schema_questions
from nimble_worker.core.errors import InvalidJobError
from nimble_worker.core.job import MAX_DOCUMENT_SIZE, MAX_JOB_SIZE, Job, Question, check_size, parse_job
from nimble_worker.core.strict_json import parse_json
from nimble_worker.paddler.incoming import Grammar, Prompt, RawPrompt

# The key under which the fleet client names the only fingerprint that may score its job.
PIN_KEY = "pinned_fingerprint"
# It queues for a slot as any job does, and a worker refuses it at once: its round trip is the wait.
QUEUE_PROBE = '{"model":null,"state":"","questions":{},"logits":false}'


def check_prompt_size(prompt: Prompt) -> None:
    """By lengths alone, before anything is parsed."""
    if prompt.grammar:
        check_size(len(prompt.grammar.schema_text), ("grammar", "schema"))
    if not isinstance(prompt, RawPrompt) or (size := len(text := prompt.raw_prompt)) <= MAX_JOB_SIZE:
        return
    # Only images make a job longer than that.
    if size > MAX_DOCUMENT_SIZE or not ('"images"' in text or '"assets"' in text):
        limits = f"the limit is {MAX_JOB_SIZE}, or {MAX_DOCUMENT_SIZE} with images"
        raise InvalidJobError(
            () if is_object(text) else ("raw_prompt",), f"is {size} characters long; {limits}"
        )


def chat_job_in(prompt: Prompt, questions: Sequence[Question] | None) -> ChatJob:
    """`questions` are asked of plain text."""
    form = _schema_questions_in(prompt.grammar)
    if isinstance(prompt, RawPrompt):
        return _raw_chat_job(prompt.raw_prompt, form, questions)
    if prompt.tools:
        raise InvalidJobError(("tools",), "are not supported; give the schema as a json_schema grammar")
    return chat_job_from(
        prompt.conversation_history, schema=form, questions=questions, location=("conversation_history",)
    )


def is_queue_probe(prompt: Prompt) -> bool:
    """Its refusal is no client's mistake, so it belongs in no log or metric."""
    return isinstance(prompt, RawPrompt) and prompt.raw_prompt == QUEUE_PROBE


def pin_in(prompt: Prompt) -> str | None:
    if not isinstance(prompt, RawPrompt) or f'"{PIN_KEY}"' not in prompt.raw_prompt:
        return None
    try:
        document = parse_json(prompt.raw_prompt)
    except InvalidJobError:
        return None
    pin = document.get(PIN_KEY) if isinstance(document, dict) else None
    if not isinstance(pin, str | None):
        raise InvalidJobError((PIN_KEY,), "must be a fingerprint's id")
    return pin


def _raw_chat_job(text: str, form: SchemaQuestions | None, questions: Sequence[Question] | None) -> ChatJob:
    if form is None and not questions:
        try:
            return ChatJob(parse_job(text))
        except InvalidJobError as error:
            if is_object(text) or not text.strip() or len(text) > MAX_JOB_SIZE:
                raise
            return ChatJob(Job(text, ()), unasked=error)
    at = ("raw_prompt",)
    try:
        return chat_job_from(
            [{"role": "user", "content": text}], schema=form, questions=questions, location=at
        )
    except InvalidJobError as error:
        if error.location[:1] != at:
            raise
        # The client sent no message, so the path into one would mislead it.
        raise type(error)(at, error.reason) from None


def _schema_questions_in(grammar: Grammar | None) -> SchemaQuestions | None:
    if grammar is None:
        return None
    if grammar.type != "json_schema":
        raise InvalidJobError(("grammar", "type"), 'must be "json_schema": this worker generates no text')
    at = ("grammar", "schema")
    return schema_questions(parse_json(grammar.schema_text, at), at)
