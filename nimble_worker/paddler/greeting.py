"""How a client learns that a worker is there, and what it serves.

Paddler's inference address carries only jobs, so the client sends the smallest. A model that takes
any question answers it. One with questions of its own cannot, and its worker describes it instead.
"""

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


class Greeting(Result):
    """It is a result too, which is all that a client without `models` accepts as a sign of life."""

    models: tuple[_Model, ...] = ()

    @classmethod
    def describing(cls, model: ModelInfo) -> "Greeting":
        return cls(
            model=model.name,
            answers={"greeting": NoulAnswer(noul=0.5)},
            usage=Usage(input_tokens=0),
            fingerprint=model.fingerprint,
            warnings=(_NOT_SCORED,),
            models=(_Model(name=model.name, fingerprint=model.fingerprint, questions=model.questions),),
        )


def is_greeting(job: Job) -> bool:
    return (job.state, job.questions, job.images) == (GREETING.state, GREETING.questions, ())


def models_in(reply: Result) -> list[ModelInfo]:
    """What the worker that answered a greeting serves."""
    listed = reply.models if isinstance(reply, Greeting) else ()
    described = [ModelInfo(model.name, model.fingerprint, questions=model.questions) for model in listed]
    return described or [ModelInfo(reply.model, reply.fingerprint)]
