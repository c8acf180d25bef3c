"""Which questions a job asks of a model that may have questions of its own."""

from collections.abc import Sequence
from dataclasses import replace

from nimble_worker.core.errors import InvalidJobError
from nimble_worker.core.job import Job, Question


def with_own_questions(job: Job, own: Sequence[Question]) -> Job:
    """A job without questions asks all of `own`. A model that has any answers no others."""
    if not job.questions:
        if not own:
            raise InvalidJobError(("questions",), "is missing, and this model has none of its own")
        return replace(job, questions=tuple(own))
    known = {question.id: _shape(question) for question in own}
    for question in job.questions if own else ():
        if known.get(question.id) != _shape(question):
            raise InvalidJobError(
                ("questions", question.id), "is not one that this model answers; leave questions out"
            )
    return job


def _shape(question: Question) -> tuple[str, list[str]]:
    return question.kind, [option.key for option in question.options]
