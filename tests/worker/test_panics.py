"""Whatever a dependency throws, the job gets an answer and the lane lives."""

import asyncio
import json

import pytest

from nimble_worker import Classifier, ScoringError
from nimble_worker.checkpoints.files import ignore_progress
from nimble_worker.core.job import job_from
from nimble_worker.core.settings import model_settings
from nimble_worker.worker.loaded_model import LoadedModel
from nimble_worker.worker.pipeline import Pipeline
from tests.rigs.fakes import PATIENCE

PREPARING = "nimble_worker.worker.pipeline.with_own_questions"
RUNNING = "onnxruntime.InferenceSession.run_with_iobinding"
READING = "nimble_worker.worker.pipeline.answer_job"


class Panic(BaseException):
    pass


def throwing(kind):
    def throw(*_, **__):
        raise kind("private words")

    return throw


@pytest.fixture(scope="module", params=["tiny_llama", "routing"])
def asked(request):
    """A classifier, a job for it, and the job's result."""
    questions = {"q": {"type": "noul"}} if request.param == "tiny_llama" else None
    job = {"state": "late", "questions": questions, "logits": True}
    with Classifier(request.getfixturevalue(request.param)) as classifier:
        yield classifier, job, classifier.submit(job).result()


@pytest.mark.parametrize("kind", [Panic, SystemExit, KeyboardInterrupt, asyncio.CancelledError, MemoryError])
@pytest.mark.parametrize("step", [PREPARING, RUNNING, READING])
def test_every_job_gets_an_error_and_the_next_its_answer(asked, monkeypatch, step, kind):
    classifier, job, result = asked
    monkeypatch.setattr(step, throwing(kind))
    errors = [ticket.exception(PATIENCE) for ticket in [classifier.submit(job) for _ in range(5)]]
    monkeypatch.undo()
    may_pass = step == RUNNING or kind is MemoryError
    assert {(type(error), error.retryable) for error in errors} == {(ScoringError, may_pass)}
    assert classifier.submit(job).result(PATIENCE) == result


@pytest.mark.parametrize("step", [PREPARING, RUNNING, READING])
def test_a_blocking_call_gets_the_error_too_and_nothing_quotes_the_panic(asked, monkeypatch, caplog, step):
    classifier, job, _ = asked
    monkeypatch.setattr(step, throwing(Panic))
    with pytest.raises(ScoringError, match=r"failed unexpectedly \(Panic\)$"):
        classifier.classify(job["state"], job["questions"])
    (record,) = caplog.records
    assert "in throw" in record.frames
    assert "private words" not in record.reason


def test_a_supervised_model_answers_a_panic_and_stays_sound(tiny_llama, monkeypatch):
    job = job_from({"state": "late", "questions": {"q": {"type": "noul"}}})

    async def ask():
        model = await LoadedModel(Pipeline(model_settings(model=tiny_llama), ignore_progress)).start()
        monkeypatch.setattr(RUNNING, throwing(Panic))
        with pytest.raises(ScoringError):
            await asyncio.wait_for(model.score(job), PATIENCE)
        monkeypatch.undo()
        assert (await model.score(job)).answers
        await model.close()

    asyncio.run(ask())


def test_an_agent_shows_a_panic_in_a_load_as_an_issue(listener, start_worker):
    start_worker(listener, before_load={"configured": throwing(Panic)})
    peer = listener.greet()
    peer.until_status(state_application_status="AttemptedAndNotAppliable")
    assert "Panic" in json.dumps(peer.status["issues"])
