"""The questions of a model that answers no others: a fine-tuned classifier's, or a task's."""

import json
from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import islice, starmap
from typing import Annotated, Any

from pydantic import BaseModel, Field, PlainSerializer, PlainValidator, TypeAdapter

from nimble_worker.core.errors import InvalidJobError
from nimble_worker.core.job import Job, Kind, Option, Question, documents_of

NEEDS_TRAINING = (
    "is an encoder with no labels of its own, and answers no question; "
    "run `nimble-worker train` on labelled rows, and name its output as the model"
)
_MOST_NAMED = 8
_LONGEST_NAME = 48


def with_own_questions(job: Job, own: Sequence[Question], *, are_read: bool = False) -> Job:
    """A job without questions asks all of `own`. One that names some gets them as the model has them.

    Where they `are_read` by the model, other words would be another question.
    """
    if not job.questions:
        if not own:
            raise InvalidJobError(
                ("questions",),
                "is missing or null; it must be an object that maps ids to questions, "
                "as this model has none of its own",
            )
        return replace(job, questions=tuple(own))
    if not own or job.questions is own:
        return job
    by_id = {question.id: question for question in own}
    return replace(job, questions=tuple(_as_known(asked, by_id, are_read) for asked in job.questions))


def own_id(unnamed: Question, own: Sequence[Question]) -> str:
    """That of the only own question with its type and options, or else its words too. Or else its own."""
    alike = [known for known in own if not _difference(unnamed, known)]
    if len(alike) > 1:
        alike = [known for known in alike if known.wording == unnamed.instructions]
    return alike[0].id if len(alike) == 1 else unnamed.id


def _as_known(asked: Question, by_id: dict[str, Question], is_read: bool) -> Question:
    known = by_id.get(asked.id)
    if known is None:
        difference = "is not one of this model's questions"
    elif not (difference := _difference(asked, known) or (_rewording(asked, known) if is_read else "")):
        return known if asked.threshold is None else replace(known, threshold=asked.threshold)
    remedy = f"it answers only {named(by_id)}, so leave questions out"
    raise InvalidJobError(("questions", asked.id), f"{difference}; {remedy}")


def _difference(asked: Question, known: Question) -> str:
    """Only a score's options have an order."""
    if asked.kind != known.kind:
        return f"is a {asked.kind}, and this model's is a {known.kind}"
    if asked.options is known.options:
        return ""
    if asked.kind == "score":
        levels = [option.description for option in known.options]
        is_same = levels == [option.description for option in asked.options]
        return "" if is_same else f"has other levels than this model's, which are {named(levels)}"
    given, has = (dict.fromkeys(option.key for option in each.options) for each in (asked, known))
    if unknown := [key for key in given if key not in has]:
        return f"has options that this model lacks ({named(unknown)}; its own are {named(has)})"
    missing = [key for key in has if key not in given]
    return f"lacks options that this model has ({named(missing)})" if missing else ""


def _rewording(asked: Question, known: Question) -> str:
    """Words may be left out."""
    descriptions = {option.key: option.description for option in known.options}
    is_same = asked.instructions in (None, known.instructions) and all(
        option.description in (None, descriptions[option.key]) for option in asked.options
    )
    return "" if is_same else "is worded otherwise than this task's"


def named(names: Collection[object], most: int = _MOST_NAMED) -> str:
    """Clipped and escaped, so that a message is short, and safe to print."""
    shown = ", ".join(json.dumps(str(name)[:_LONGEST_NAME]) for name in islice(names, most))
    return shown + f" and {len(names) - most} more" * (len(names) > most)


class OwnQuestion(BaseModel):
    """As in a job, but with no limit on its options."""

    type: Kind
    instructions: Any = None
    criteria: dict[str, Any] | list[Any]
    threshold: float | None = Field(None, ge=0, le=1)


_DOCUMENTS = TypeAdapter(dict[str, OwnQuestion])


def own_questions_from(documents: object) -> tuple[Question, ...]:
    if isinstance(documents, tuple):
        return documents
    return tuple(starmap(_question, _DOCUMENTS.validate_python(documents).items()))


def _question(name: str, body: OwnQuestion) -> Question:
    pairs = body.criteria.items() if isinstance(body.criteria, dict) else enumerate(body.criteria)
    options = tuple(Option(str(key), description) for key, description in pairs)
    return Question(name, body.type, body.instructions, options, body.threshold)


# A field that is written as a job's `questions` are, and left out when there are none.
OwnQuestions = Annotated[
    tuple[Question, ...],
    PlainValidator(own_questions_from),
    PlainSerializer(documents_of),
    Field(
        exclude_if=lambda questions: not questions, description="The model's own, if it answers no others."
    ),
]
