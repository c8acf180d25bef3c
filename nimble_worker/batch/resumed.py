"""Finds the row that hung an earlier run's model, so that no later run meets it again."""

import asyncio

from nimble_worker.batch.scoring import most_open
from nimble_worker.core.errors import OverdueError, QuarantinedError, UnavailableError
from nimble_worker.core.job import Job
from nimble_worker.core.result import Result
from nimble_worker.core.scorer import Health, Scorer
from nimble_worker.fleet.quarantine import QUARANTINE_SECONDS, REFUSED
from nimble_worker.worker.loaded_model import LoadedModel


def resumed(scorer: Scorer) -> Scorer:
    """A fleet's client keeps suspects apart itself."""
    return _SuspectsAlone(scorer) if isinstance(scorer, LoadedModel) else scorer


class _SuspectsAlone:
    """The rows that the earlier run may have had open go one at a time, as a shared run blames none."""

    def __init__(self, model: LoadedModel) -> None:
        self._model, self.capacity = model, model.capacity
        self._suspects = most_open(model)
        self._turn = asyncio.Lock()
        self._overdue: Job | None = None

    async def score(self, job: Job) -> Result:
        try:
            return await self._score_in_turn(job)
        except UnavailableError:
            if job is not self._overdue:
                raise
        # It is being tried again, and its first run has never stopped.
        raise QuarantinedError(
            (), f"hung the model by itself, {REFUSED} for another {QUARANTINE_SECONDS:.0f} seconds"
        )

    async def health(self) -> Health:
        return await self._model.health()

    async def close(self) -> None:
        await self._model.close()

    async def _score_in_turn(self, job: Job) -> Result:
        async with self._turn:
            if self._suspects:
                self._suspects -= 1
                try:
                    return await self._model.score(job)
                except OverdueError:
                    self._overdue = job
                    raise
        return await self._model.score(job)
