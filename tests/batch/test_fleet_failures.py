"""Which of a fleet's failures a run waits out, writes down or stops at. No socket is opened."""

import asyncio

import pytest

from nimble_worker.batch.scoring import open_scorer, score_in_order
from nimble_worker.core import errors
from nimble_worker.core.job import Job
from nimble_worker.core.settings import Settings
from tests.batch.rig import InstantScorer

OUTAGE, OTHER_MODEL = errors.UnavailableError("no worker"), errors.FingerprintMismatchError("another")
QUARANTINE, LATE = errors.QuarantinedError((), "lost two workers"), errors.DeadlineError("too slow")


@pytest.fixture
def outcome_after(monkeypatch):
    """A row's outcome, when its sendings first meet these failures."""
    scorer, left = InstantScorer(), []

    async def score(_, job):
        if job.state == "row":
            assert job.pin == scorer.fingerprint.id
            if left:
                raise left.pop(0)
        return await scorer.score(job)

    monkeypatch.setattr("nimble_worker.fleet.scorer.FleetScorer.score", score)
    monkeypatch.setattr("nimble_worker.batch.queue_watch.QueueWatch.run", lambda _: asyncio.Event().wait())
    monkeypatch.setattr("nimble_worker.batch.fleet._RETRY_SECONDS", 0)

    def outcome(failures, **options):
        left[:] = failures
        with open_scorer(Settings(balancer=["127.0.0.1:8061"]), **options) as fleet:
            ((_, found),) = score_in_order(fleet, [(1, Job("row", ()))])
        return found

    return outcome


@pytest.mark.parametrize("failures", [[OUTAGE] * 20, [OTHER_MODEL] * 20])
def test_a_failure_that_may_pass_leaves_no_error_row(outcome_after, failures):
    assert outcome_after(failures).model == "instant"


@pytest.mark.parametrize("failures", [[QUARANTINE], [LATE], [errors.InvalidJobError((), "is bad")]])
def test_a_failure_that_follows_the_job_is_its_rows_error(outcome_after, failures):
    assert outcome_after(failures) is failures[-1]


def test_a_fleet_that_keeps_another_model_or_stays_away_ends_the_run(outcome_after, monkeypatch):
    monkeypatch.setattr("nimble_worker.batch.fleet._OTHER_MODEL_SECONDS", 0)
    for failures, options in (([OTHER_MODEL], {}), ([OUTAGE], {"max_wait_seconds": 0})):
        with pytest.raises(errors.UnavailableError, match=f"gave up on the fleet .*: {failures[0]}"):
            outcome_after(failures, **options)
