"""Owns the scorers: loads, swaps and frees them as `ModelState` asks, and scores jobs on the current one."""

import asyncio
import gc
import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from time import monotonic

from nimble_worker.agent.loading import AbandonedError, Attempt, Loader, Preparer
from nimble_worker.agent.model_state import ModelState, ServingModel
from nimble_worker.agent.timing import Timing
from nimble_worker.agent.turn_taker import TurnTaker
from nimble_worker.aio import Changes
from nimble_worker.core.errors import HungError, InvalidJobError, ModelError, NimbleError, UnavailableError
from nimble_worker.core.job import Job
from nimble_worker.core.logs import log
from nimble_worker.core.result import Result
from nimble_worker.core.scorer import LocalModels, Progress, Scorer
from nimble_worker.engine.cpu import return_freed_memory
from nimble_worker.paddler.model_choice import ModelChoice
from nimble_worker.worker.observer import Observer

# ONNX Runtime and CUDA have no error type for it.
_OUT_OF_MEMORY = re.compile(r"out.of.memory|memoryerror|bad.?alloc|alloc.failed|(to|cannot) allocate", re.I)
# For a model that packs its jobs. More add little throughput, and much waiting.
_MOST_PACKED_SLOTS = 16


class ModelHost:
    def __init__(
        self,
        state: ModelState,
        *,
        load: Loader,
        prepare: Preparer | None,
        slots: int | None,
        turns: TurnTaker,
        timing: Timing,
        observer: Observer,
    ) -> None:
        self.state, self.observer = state, observer
        self.changes = Changes()
        self._load, self._prepare, self._slots = load, prepare, slots
        self._turns, self._timing = turns, timing
        # All that are open. Any but the serving one is on its way out.
        self._scorers: list[Scorer] = []
        self._serving: Scorer | None = None
        self._attempt: Attempt | None = None
        self._open_jobs, self._last_job_at = 0, -math.inf

    async def run(self) -> None:
        """Follow the desired state. Returns only if the worker is beyond repair."""
        async with asyncio.TaskGroup() as tasks:
            following = tasks.create_task(self._follow())
            while not self.state.has_given_up:
                await self._withdraw_if_broken()
                await asyncio.sleep(self._timing.tick)
            log.error("giving up", reason=self.state.fault)
            following.cancel()

    @contextmanager
    def job_open(self) -> Iterator[None]:
        """A model is not unloaded for its successor under an open job."""
        self._open_jobs += 1
        try:
            yield
        finally:
            self._open_jobs, self._last_job_at = self._open_jobs - 1, monotonic()

    async def score(self, job: Job) -> Result:
        """A job that finds no model waits for the one that is on its way."""
        while self._serving is None:
            if obstacle := self.state.obstacle:
                raise UnavailableError(obstacle)
            await self.changes.wait()
        try:
            return await self._serving.score(self.state.with_limits(job))
        except UnavailableError:
            # Now, so that the job's next try does not come back here.
            await self._withdraw_if_broken()
            raise

    def slots_for(self, task: str | None, pin: str | None) -> tuple[str, int] | None:
        """A job's model and that model's slots. None if all are one model's, or the job will be refused."""
        scorer, loaded = self._serving, self.state.loaded
        if loaded is None or not isinstance(scorer, LocalModels) or len(scorer.capacities) < 2:
            return None
        if pin and all(each.fingerprint.id != pin for each in loaded.tasks):
            return None
        try:
            return (model := scorer.model_of(task)), self._slots_of(scorer.capacities[model])
        except InvalidJobError:
            return None

    async def close(self, timeout: float) -> bool:
        """Free the models. False if a load or a run is still under way after `timeout` seconds."""
        ends: list[asyncio.Future[None]] = [asyncio.ensure_future(scorer.close()) for scorer in self._scorers]
        if self._attempt and self._attempt.latest_step:
            ends.append(asyncio.wrap_future(self._attempt.latest_step))
        try:
            await asyncio.wait_for(asyncio.gather(*ends, return_exceptions=True), timeout)
        except TimeoutError:
            return False
        return True

    async def _withdraw_if_broken(self) -> None:
        scorer = self._serving
        if scorer and (reason := (await scorer.health()).obstacle) and scorer is self._serving:
            log.error("withdrawing the slots", reason=reason)
            self._serving = None
            self.state.broke_down(reason, monotonic())
            self.changes.announce()

    async def _follow(self) -> None:
        while True:
            await self._free_replaced()
            if choice := self.state.due_load(monotonic()):
                self._attempt = Attempt(choice, partial(self.state.wants, choice), self._show, self._timing)
                await self._try(self._attempt)
                self._attempt = None
                self.changes.announce()
            else:
                await self.changes.wait(until=self.state.next_load_at)

    async def _try(self, attempt: Attempt) -> None:
        repeated = self.state.failure_to_retry(attempt.choice)
        (log.debug if repeated else log.info)("loading model", model=str(attempt.choice))
        self.state.begin_attempt()
        try:
            scorer = await (self._swap(attempt) if self._serving else self._load(attempt))
        except Exception as error:
            if attempt.is_abandoned:
                log.info("load abandoned", model=str(attempt.choice))
                self.state.end_attempt()
                return
            self.observer.happened("load_failed")
            self.state.load_failed(
                attempt.choice, _logged_failure(attempt.choice, error, repeated), monotonic()
            )
            if isinstance(error, HungError) and self._serving is None:
                self.state.give_up(str(error))
            return
        self._scorers.append(scorer)
        health = await scorer.health()
        capacities = scorer.capacities.values() if isinstance(scorer, LocalModels) else [scorer.capacity]
        slots = sum(map(self._slots_of, capacities))
        if self.state.load_succeeded(ServingModel(attempt.choice, slots, health.models, health.warnings)):
            self.observer.now_serving(health.models)
            self._serving = scorer
            self.observer.happened("load_succeeded")
            log.info("model ready", model=str(attempt.choice), slots=slots)

    async def _swap(self, attempt: Attempt) -> Scorer:
        if self._prepare is not None and await attempt.run(self._prepare, self._timing.longest_load):
            try:
                return await self._load(attempt)
            except Exception as error:
                if not _OUT_OF_MEMORY.search(f"{type(error).__name__}: {error}"):
                    raise
                log.warning("the two models do not fit together after all", reason=str(error))
        self.state.progress = None
        await self._unload_in_turn(attempt)
        return await self._load(attempt)

    async def _unload_in_turn(self, attempt: Attempt) -> None:
        if not await self._turns.wait(self._show_turn, attempt.is_wanted):
            attempt.is_abandoned = True
            raise AbandonedError
        self.state.turn_taken()
        self.changes.announce()
        # Jobs that were dispatched before the balancer heard of it are still arriving.
        self._last_job_at = monotonic()
        while self._open_jobs or monotonic() < self._last_job_at + self._timing.quiet_before_leaving:
            await asyncio.sleep(self._timing.tick)
            attempt.check()
        self._serving = None
        self.state.unloaded()
        self.changes.announce()
        await self._free_replaced()

    async def _free_replaced(self) -> None:
        while replaced := next((scorer for scorer in self._scorers if scorer is not self._serving), None):
            try:
                await replaced.close()
            except Exception as error:
                log.error("the model could not be freed", reason=str(error))
                self._serving = None
                self.state.give_up(str(error))
                self.changes.announce()
            self._scorers.remove(replaced)
            # Cycles keep its tokenizer, which can be larger than its weights.
            del replaced
            gc.collect()
            return_freed_memory()

    def _show(self, progress: Progress) -> None:
        shown, self.state.progress = self.state.progress, progress
        # A step's further bytes ride on the heartbeat's status.
        if shown is None or (shown.stage, shown.name) != (progress.stage, progress.name):
            self.changes.announce()

    def _show_turn(self, label: str) -> None:
        self.state.turn_label = label
        self.changes.announce()

    def _slots_of(self, capacity: int) -> int:
        """A model's capacity counts two runs' jobs a lane. Here one spare is enough to keep all lanes fed."""
        return self._slots or min(capacity // 2, _MOST_PACKED_SLOTS) + 1


def _logged_failure(choice: ModelChoice, error: Exception, repeated: type[NimbleError] | None) -> NimbleError:
    if isinstance(error, NimbleError):
        (log.debug if type(error) is repeated else log.error)(
            "model failed to load", model=str(choice), reason=str(error)
        )
        return error
    log.error("model failed to load", model=str(choice), exc_info=error)
    return ModelError(f"{type(error).__name__}: {error}")
