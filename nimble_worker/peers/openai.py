"""OpenAI's /v1/decisions, and the errors of all its routes."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, PlainValidator, SkipValidation

from nimble_worker.chat.conversations import Notes, conversation
from nimble_worker.chat.schemas import labels_of
from nimble_worker.core.errors import InvalidJobError, Location, NimbleError
from nimble_worker.core.images import Image, from_base64, within_limits
from nimble_worker.core.job import NO_AND_YES, Content, Job, Option, Question, check_size
from nimble_worker.core.job_schema import EXAMPLE_TEXT, MAX_OPTIONS, MAX_QUESTIONS, SharedThreshold
from nimble_worker.core.own_questions import named, own_id
from nimble_worker.core.result import Answer, ChoiceAnswer, NoulAnswer, Result
from nimble_worker.core.validation import must_be, rule
from nimble_worker.peers.classes import checked_text, label_of
from nimble_worker.peers.options import Options

_Parts = list[dict[str, Any]]
_Value = Annotated[str | bool, must_be(str | bool, "a string or a boolean")]
_SOME = Field(min_length=1, max_length=MAX_OPTIONS, fail_fast=True)
_ERROR_TYPES = {401: "authentication_error", 403: "permission_error"}


class DecisionChoice(Options):
    value: _Value
    description: str | None = None


class DecisionLevel(Options):
    label: Annotated[str, rule(lambda label: str(label).strip(), "is blank")]
    description: str | None = None


class _Question(Options):
    expected = "an object with a type"

    type: Literal["predicate", "choice", "score"]
    name: str | None = None
    instructions: Annotated[
        str | _Parts | None, must_be(str | list | None, "a string or a list of parts")
    ] = Field(None, description="For a task's question, its own words or none.")


class DecisionPredicateQuestion(_Question):
    type: Literal["predicate"]


class DecisionChoiceQuestion(_Question):
    type: Literal["choice"]
    choices: Annotated[list[DecisionChoice], _SOME]


class DecisionScoreQuestion(_Question):
    type: Literal["score"]
    levels: Annotated[list[DecisionLevel], _SOME]


def _typed(body: object) -> _Question:
    """Pydantic's tagged union would put the tag in an error's path."""
    match body:
        case {"type": "predicate"}:
            return DecisionPredicateQuestion.model_validate(body)
        case {"type": "choice"}:
            return DecisionChoiceQuestion.model_validate(body)
        case {"type": "score"}:
            return DecisionScoreQuestion.model_validate(body)
    return _Question.model_validate({"type": body.get("type")} if isinstance(body, dict) else body)


_AnyQuestion = DecisionPredicateQuestion | DecisionChoiceQuestion | DecisionScoreQuestion
_Typed = Annotated[_AnyQuestion, PlainValidator(_typed, json_schema_input_type=_AnyQuestion)]
_EXAMPLE: Any = {
    "input": EXAMPLE_TEXT,
    "questions": [{"type": "predicate", "name": "refund", "instructions": "Is a refund asked for?"}],
}


class DecisionRequest(Options, json_schema_extra={"examples": [_EXAMPLE]}):
    expected = "an object with input and questions"

    model: str | None = None
    input: SkipValidation[str | _Parts] = Field(description="A text, or messages, tool calls and outputs.")
    questions: Annotated[list[_Typed], Field(max_length=MAX_QUESTIONS, fail_fast=True)] | None = Field(
        None, description="With none, the model's own are asked."
    )
    threshold: SharedThreshold = None
    # These cannot change an answer.
    prompt_cache_key: str | None = None
    prompt_cache_options: dict[str, Any] | None = None
    safety_identifier: str | None = None


class DecisionProbability(BaseModel):
    value: str | bool | int
    label: str | None = None
    probability: float


class DecisionAnswer(BaseModel):
    type: Literal["predicate", "choice", "score"]
    name: str | None
    probability: float | None = None
    choice: str | bool | None = None
    score: float | None = Field(None, description="The expected level, counted from 0.")
    confidence: float | None = None
    probabilities: list[DecisionProbability] | None = None


class DecisionReply(BaseModel):
    model: str
    answers: list[DecisionAnswer]
    usage: dict[str, int | dict[str, int]]
    nimble: Result


class Decision:
    def __init__(self, document: object) -> None:
        request = DecisionRequest.checked(document)
        self._asked = request.questions or []
        state, images, self._notes = _state(request.input)
        self._images = list(images)
        questions: dict[str, Question] = {}
        for index, asked in enumerate(self._asked):
            name = asked.name if asked.name and asked.name.strip() else f"question_{index + 1}"
            if name in questions:
                name = f"{name} ({index + 1})"
            questions[name] = self._question(name, asked, ("questions", index))
        if len(questions) < len(self._asked):
            raise InvalidJobError(("questions",), "repeats a name; give each question its own")
        job = Job(state, tuple(questions.values()), request.model, images=within_limits(self._images))
        check_size(len(json.dumps(replace(job, images=()).to_document(), ensure_ascii=False)), ())
        self.job = job.with_threshold(request.threshold)
        self.has_unnamed = not all(asked.name for asked in self._asked)

    def name_after(self, own: Sequence[Question]) -> None:
        """A model answers its own questions by id, so one without a name gets that of the one it is."""
        questions = [
            question if asked.name else replace(question, id=own_id(question, own))
            for asked, question in zip(self._asked, self.job.questions, strict=True)
        ]
        if len({question.id for question in questions}) == len(questions):
            # Every predicate has the same options, so one about anything else is matched too.
            words = {known.id: known.instructions for known in own}
            unread = (
                f"questions[{index}]: was answered as {named([new.id])}, and its instructions were not read"
                for index, (old, new) in enumerate(zip(self.job.questions, questions, strict=True))
                if old.id != new.id and new.instructions not in (None, words[new.id])
            )
            self._notes = replace(self._notes, always=tuple(unread))
            self.job = replace(self.job, questions=tuple(questions))

    def explain(self, error: InvalidJobError) -> InvalidJobError:
        ids = [question.id for question in self.job.questions]
        match error.location:
            case ("state", *_):
                return type(error)(("input",), error.reason)
            case ("questions", str(name), *_) if name in ids:
                return type(error)(("questions", ids.index(name)), error.reason)
            case ("questions",) if not ids and type(error) is InvalidJobError:
                return InvalidJobError(("questions",), "is empty, and this model has none of its own")
        return error

    def reply(self, result: Result) -> object:
        pairs = zip(self._asked, self.job.questions, strict=True)
        answers = [_answer(asked.name, result.answers[each.id], asked, each) for asked, each in pairs]
        tokens = result.usage.input_tokens
        return {
            "model": result.model,
            "answers": answers or [_answer(name, answer) for name, answer in result.answers.items()],
            "usage": {
                "input_tokens": tokens,
                "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
                "output_tokens": 0,
                "output_tokens_details": {"reasoning_tokens": 0},
                "total_tokens": tokens,
            },
            "nimble": self._notes.added_to(result).model_dump(mode="json"),
        }

    def _question(self, name: str, asked: _AnyQuestion, at: Location) -> Question:
        wording = self._wording(asked.instructions or "", (*at, "instructions"))
        instructions = wording if wording.strip() else None
        if isinstance(asked, DecisionPredicateQuestion):
            return Question(name, "noul", instructions, NO_AND_YES)
        if isinstance(asked, DecisionScoreQuestion):
            levels = (": ".join(filter(None, (each.label, each.description))) for each in asked.levels)
            options = tuple(Option(str(index), level) for index, level in enumerate(levels))
            return Question(name, "score", instructions, options)
        keys = labels_of([choice.value for choice in asked.choices])
        if len(set(keys)) < len(keys):
            raise InvalidJobError((*at, "choices"), "repeats a value")
        descriptions = (choice.description or None for choice in asked.choices)
        return Question(name, "choice", instructions, tuple(map(Option, keys, descriptions)))

    def _wording(self, instructions: str | _Parts, at: Location) -> str:
        if isinstance(instructions, str):
            return instructions
        pieces = []
        for index, part in enumerate(map(_chat_part, instructions)):
            match part:
                case {"type": "text", "text": str(text)}:
                    pieces.append(text)
                case {"type": "input_image", "image_url": url}:
                    data = from_base64(url, (*at, index, "image_url"))
                    # Taken from the file, so that no text spells it by chance.
                    pieces.append(f"<image:{hashlib.sha256(data).hexdigest()[:30]}{len(self._images):02x}>")
                    self._images.append(Image(data, (*at, index), pieces[-1]))
                case _:
                    raise InvalidJobError((*at, index), "must be an input_text, input_image or input_json")
        return "\n".join(pieces)


def _state(given: Any) -> tuple[Content, tuple[Image, ...], Notes]:
    match given:
        case [{"role": "user", "content": [{"type": "input_json", "data": dict() | list() as data}]}]:
            return data, (), Notes()
        case list(items):
            try:
                return conversation([_chat_message(item) for item in items], ("input",))
            except InvalidJobError as error:
                match error.location:
                    case (_, int(index), "content", *rest) if "output" in items[index]:
                        raise type(error)(("input", index, "output", *rest), error.reason) from None
                raise
    return checked_text(given, ("input",)), (), Notes()


def _chat_message(item: Any) -> object:
    """What is not recognised stays, to be refused as a chat message."""
    match item:
        case {"type": "function_call" | "custom_tool_call"}:
            call = {key: item[key] for key in ("name", "arguments", "input") if key in item}
            return {"role": "assistant", "function_call": call}
        case {"type": "function_call_output" | "custom_tool_call_output", "output": content}:
            role = "tool"
        case {"role": role, "content": content}:
            pass
        case _:
            return item
    return {"role": role, "content": [*map(_chat_part, content)] if isinstance(content, list) else content}


def _chat_part(part: object) -> object:
    match part:
        case {"type": "input_text" | "output_text", "text": text}:
            return {"type": "text", "text": text}
        case {"type": "input_json", "data": data}:
            return {"type": "text", "text": json.dumps(data, ensure_ascii=False)}
    return part


def _answer(
    name: str | None, answer: Answer, asked: _AnyQuestion | None = None, question: Question | None = None
) -> dict[str, Any]:
    """In the request's values, labels and order; or in the model's, if it was asked its own questions."""
    if isinstance(answer, NoulAnswer):
        return {"type": "predicate", "name": name, "probability": answer.noul}
    shares = answer.probabilities
    common = {"type": answer.type, "name": name, "confidence": answer.confidence}
    if isinstance(answer, ChoiceAnswer):
        values: dict[str, str | bool] = {key: key for key in shares}
        if isinstance(asked, DecisionChoiceQuestion) and question:
            pairs = zip(question.options, asked.choices, strict=True)
            values = {option.key: choice.value for option, choice in pairs}
        listed = [{"value": value, "probability": shares[key]} for key, value in values.items()]
        return common | {"choice": values[answer.choice], "probabilities": listed}
    labels = [label_of(answer, key) for key in shares]
    if isinstance(asked, DecisionScoreQuestion):
        labels = [level.label for level in asked.levels]
    listed = [
        {"value": level, "label": label, "probability": shares[str(level)]}
        for level, label in enumerate(labels)
    ]
    return common | {"score": answer.score, "probabilities": listed}


def error_fields(error: NimbleError, status: int) -> dict[str, str | None]:
    """What OpenAI's clients read of an error, besides its code and message."""
    kind = "server_error" if status >= 500 else _ERROR_TYPES.get(status, "invalid_request_error")
    return {"type": kind, "param": error.field if isinstance(error, InvalidJobError) else None}


def refusal(error: NimbleError, status: int) -> tuple[int, object]:
    document = {"error": error.to_document()["error"] | error_fields(error, status)}
    return 400 if status == 422 else status, document
