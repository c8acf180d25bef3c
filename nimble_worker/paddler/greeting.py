"""How a client learns that a worker is there, and what it serves.

Paddler's inference address carries only jobs, so the client sends the smallest. A model that takes
any question answers it. One with questions of its own cannot, so its worker lists what it serves.
"""

from collections.abc import Sequence

from pydantic import BaseModel

from nimble_worker.core.job import Job, job_from
from nimble_worker.core.own_questions import OwnQuestions
from nimble_worker.core.result import Fingerprint, NoulAnswer, Result, Usage
from nimble_worker.core.scorer import ModelInfo

# Clients and workers of every release know it by these words.
GREETING = job_from({"state": "Hello.", "questions": {"greeting": {"type": "noul"}}})
_NOT_SCORED = (
    "questions: this job is a client's greeting, and was not scored; the model has its own questions"
)


class _Model(BaseModel):
    name: str
    fingerprint: Fingerprint
    questions: OwnQuestions = ()
    is_task: bool = False
    is_default: bool = True


class Greeting(Result):
    """It is a result too, which is all that a client without `models` accepts as a sign of life."""

    models: tuple[_Model, ...] = ()

    @classmethod
    def describing(cls, models: Sequence[ModelInfo], named: str | None = None) -> "Greeting":
        """It comes from the task that is `named`, or else the default, or else the first."""
        model = max(models, key=lambda each: (each.name == named, each.is_default))
        return cls(
            model=model.name,
            answers={"greeting": NoulAnswer(noul=0.5)},
            usage=Usage(input_tokens=0),
            fingerprint=model.fingerprint,
            warnings=(_NOT_SCORED,),
            models=tuple(_Model.model_validate(each, from_attributes=True) for each in models),
        )


def is_greeting(job: Job) -> bool:
    return (job.state, job.questions, job.images) == (GREETING.state, GREETING.questions, ())


def models_in(reply: Result) -> list[ModelInfo]:
    """What the worker that answered a greeting serves."""
    listed = reply.models if isinstance(reply, Greeting) else ()
    described = [ModelInfo(**dict(model)) for model in listed]
    return described or [ModelInfo(reply.model, reply.fingerprint)]
