"""Whose fault a run is that takes too long, when an encoder has packed several jobs into it."""

import asyncio
import threading
import time

import pytest

from nimble_worker.checkpoints.files import ignore_progress
from nimble_worker.core.job import job_from
from nimble_worker.core.result import Result
from nimble_worker.core.settings import model_settings
from nimble_worker.engine.session import Session
from nimble_worker.worker.loaded_model import LoadedModel
from nimble_worker.worker.pipeline import Pipeline
from nimble_worker.worker.watchdog import WatchdogTiming
from tests.rigs.fakes import PATIENCE

SHORT, LONG = job_from({"state": "a"}), job_from({"state": "my card was charged twice " * 5})


def kind_of(outcome):
    if isinstance(outcome, Result):
        return "answered"
    error = outcome.to_document()["error"]
    assert error["retryable"]
    return next((mark for mark in ("overdue", "in_hung_run") if error.get(mark)), error["code"])


@pytest.mark.parametrize(
    ("can_stop", "jobs", "expected"),
    [
        (True, [SHORT, LONG, SHORT], ["answered", "overdue", "answered"]),
        (False, [SHORT, LONG, SHORT], ["unavailable", "overdue", "unavailable"]),
        (False, [LONG, LONG], ["in_hung_run", "in_hung_run"]),
    ],
)
def test_only_the_job_known_to_be_at_fault_is_overdue(routing, monkeypatch, can_stop, jobs, expected):
    pipeline = Pipeline(model_settings(model=routing, device="cpu"), ignore_progress)
    run, release = Session.run, threading.Event()

    def stuck_on_the_long_job(session, feed, interrupt):
        while len(feed["columns"]) > 16 and not release.is_set():
            time.sleep(0.005)
            if can_stop:
                interrupt.check()
        return run(session, feed, interrupt)

    async def outcomes():
        model = await LoadedModel(pipeline, WatchdogTiming(tick=0.02, hung_after=0.4)).start()
        monkeypatch.setattr(model._watchdog, "deadline", lambda _: 0.4)
        monkeypatch.setattr(model, "_may_check", lambda: False)
        monkeypatch.setattr(Session, "run", stuck_on_the_long_job)
        with pipeline._queue._engine.lane():
            scoring = asyncio.gather(*map(model.score, jobs), return_exceptions=True)
            await asyncio.sleep(0)
        return await asyncio.wait_for(scoring, PATIENCE)

    try:
        assert [*map(kind_of, asyncio.run(outcomes()))] == expected
    finally:
        release.set()
        pipeline.close()
