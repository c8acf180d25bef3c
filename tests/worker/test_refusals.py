"""A refused job's memory is freed at once, though the collector of cycles seldom runs."""

import asyncio
import gc
import tracemalloc
from contextlib import contextmanager

import pytest

from nimble_worker import Classifier, InvalidJobError
from nimble_worker.core.job import job_from
from nimble_worker.paddler.reply import Reply
from nimble_worker.worker.pipelines import Pipelines
from nimble_worker.worker.router import ModelPool
from tests.server.rig import Running, eventually, job

SIZE = 4 * 2**20


@contextmanager
def nothing_kept():
    gc.disable()
    tracemalloc.start()
    try:
        yield
        ours = [tracemalloc.Filter(False, "*/httpx/*"), tracemalloc.Filter(False, "*/json/encoder.py")]
        eventually(
            lambda: all(each.size < SIZE for each in tracemalloc.take_snapshot().filter_traces(ours).traces)
        )
    finally:
        tracemalloc.stop()
        gc.enable()


@pytest.fixture
def pipeline(tiny_t5):
    with Classifier(tiny_t5, threads=1) as classifier:
        yield classifier._pipeline


@pytest.mark.parametrize("more", [{}, {"logits": "yes"}], ids=["too long", "invalid"])
def test_the_server_keeps_nothing_of_a_refused_job(pipeline, more):
    running = Running(lambda: pipeline).when_ready()
    try:
        with nothing_kept():
            assert running.post(job("a" * SIZE) | more).status_code == 422
    finally:
        running.stop()


def test_an_agents_reply_keeps_nothing_of_a_refused_job(pipeline):
    async def refuse():
        router = await ModelPool().start(Pipelines.of(pipeline))
        with nothing_kept():
            try:
                await router.score(job_from(job("a" * SIZE)))
            except InvalidJobError as error:
                reply = Reply.of_error(error)
            await asyncio.sleep(0)
        await router.close()
        return reply

    assert asyncio.run(refuse()).outcome == "prompt_too_long"


@pytest.mark.parametrize(
    "ask",
    [
        lambda classifier: classifier.classify(**job("a" * SIZE)),
        lambda classifier: classifier.submit(job("a" * SIZE)).result(),
        lambda classifier: classifier.submit(job("a" * SIZE) | {"logits": "yes"}).result(),
    ],
    ids=["classify", "submit", "invalid"],
)
def test_the_library_keeps_nothing_of_a_refused_job(tiny_t5, ask):
    refusal = None
    with Classifier(tiny_t5, threads=1) as classifier, nothing_kept():
        try:
            ask(classifier)
        except InvalidJobError as error:
            refusal = error.field
    assert refusal in ("state", "logits")
