"""Owns the scorers: loads, swaps and frees them as `ModelState` asks, and scores jobs on the current one."""

import asyncio
import math
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial

from nimble_worker.agent.loading import AbandonedError, Attempt, HungError, Loader, Preparer, Threads
from nimble_worker.agent.model_state import LoadedModel, ModelState
from nimble_worker.agent.turn_taker import TurnTaker
from nimble_worker.core.changes import Changes
from nimble_worker.core.errors import FingerprintMismatchError, ModelError, NimbleError, UnavailableError
from nimble_worker.core.job import Job
from nimble_worker.core.logs import log
from nimble_worker.core.result import Fingerprint, Result
from nimble_worker.core.scorer import Progress
from nimble_worker.core.timing import Timing
from nimble_worker.paddler.model_choice import ModelChoice
from nimble_worker.worker.observer import Observer
from nimble_worker.worker.watched_model import WatchedModel

# ONNX Runtime and CUDA have no error type for it.
_OUT_OF_MEMORY = re.compile(r"out.of.memory|memoryerror|bad.?alloc|alloc.failed|(to|cannot) allocate", re.I)
_RELOAD_SLOWDOWN = 10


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
        self._threads = Threads(timing.tick)
        # All that are open. Any but the serving one is on its way in or out.
        self._models: list[WatchedModel] = []
        self._serving: WatchedModel | None = None
        self._is_loading_beside = False
        self._known_answers: dict[str, str] = {}
        self._load_seconds: dict[ModelChoice, float] = {}
        self._open_jobs, self._last_job_at = 0, -math.inf

    @property
    def fingerprint(self) -> Fingerprint | None:
        return self._serving.scorer.fingerprint if self._serving else None

    async def run(self) -> None:
        """Follow the desired state. Returns only if the worker is beyond repair."""
        async with asyncio.TaskGroup() as tasks:
            watchers = [tasks.create_task(self._time_runs()), tasks.create_task(self._run_canaries())]
            following = tasks.create_task(self._follow())
            while not self.state.has_given_up:
                await self.changes.wait()
            log.error("giving up", reason=self.state.fault)
            for task in (*watchers, following):
                task.cancel()

    @contextmanager
    def job_open(self) -> Iterator[None]:
        """A model is not unloaded for its successor under an open job."""
        self._open_jobs += 1
        try:
            yield
        finally:
            self._open_jobs, self._last_job_at = self._open_jobs - 1, _now()

    async def score(self, job: Job, pin: str | None = None) -> Result:
        """A job that finds no model waits for the one that is on its way."""
        while (model := self._serving) is None or model.holds_jobs:
            if obstacle := self.state.obstacle:
                raise UnavailableError(obstacle)
            await self.changes.wait()
        if pin is not None and pin != (own := model.scorer.fingerprint.id):
            raise FingerprintMismatchError.between(pin, own)
        return await model.score(self.state.with_image_limit(job), self.state.max_prompt_tokens)

    async def close(self, patience: float) -> bool:
        """Free the models. False if a load or a run is still under way after `patience` seconds."""
        for model in self._models:
            model.end_jobs("the worker shut down")
            self._threads.start(model.scorer.close)
        with suppress(TimeoutError):
            async with asyncio.timeout(patience):
                while self._threads.are_busy:
                    await asyncio.sleep(0.01)
        return not self._threads.are_busy

    async def _time_runs(self) -> None:
        while True:
            await asyncio.sleep(self._timing.tick)
            for model in self._models:
                model.tick()

    async def _run_canaries(self) -> None:
        while True:
            await asyncio.sleep(self._timing.tick)
            # A newcomer that takes all the memory must not be held against the model that serves.
            if (model := self._serving) and model.is_canary_due and not self._is_loading_beside:
                await model.check()
                self.changes.announce()

    def _on_fault(self, model: WatchedModel, reason: str) -> None:
        if model is self._serving:
            log.error("withdrawing the slots", reason=reason)
            self._serving = None
            self.state.broke_down(reason, _now())
            self.changes.announce()

    async def _follow(self) -> None:
        while True:
            if spent := next((model for model in self._models if model is not self._serving), None):
                await self._retire(spent)
            elif choice := self.state.due_load(_now()):
                await self._try(Attempt(choice, self._threads, partial(self.state.wants, choice), self._show))
            else:
                await self.changes.wait(until=self.state.next_load_at)
                continue
            self.changes.announce()

    async def _try(self, attempt: Attempt) -> None:
        log.info("loading model", model=str(attempt.choice))
        try:
            model = await (self._swap(attempt) if self._serving else self._load_tested(attempt))
        except Exception as error:
            if attempt.is_abandoned:
                log.info("load abandoned", model=str(attempt.choice))
                self.state.load_abandoned()
                return
            self.observer.happened("load_failed")
            self.state.load_failed(attempt.choice, _logged_failure(attempt.choice, error), _now())
            if isinstance(error, HungError) and self._serving is None:
                self.state.give_up(str(error))
            return
        slots = self._slots or model.scorer.lanes + 1
        if self.state.load_succeeded(LoadedModel(attempt.choice, slots, _metadata(model))):
            self._serving = model
            self.observer.happened("load_succeeded")
            log.info("model ready", model=str(attempt.choice), slots=slots, lanes=model.scorer.lanes)

    async def _swap(self, attempt: Attempt) -> WatchedModel:
        if self._prepare and await attempt.prepare(self._prepare, self._timing.longest_load):
            self._is_loading_beside = True
            try:
                return await self._load_tested(attempt)
            except Exception as error:
                if not _OUT_OF_MEMORY.search(f"{type(error).__name__}: {error}"):
                    raise
                log.warning("the two models do not fit together after all", reason=str(error))
            finally:
                self._is_loading_beside = False
        self.state.progress = None
        await self._make_way(attempt)
        return await self._load_tested(attempt)

    async def _make_way(self, attempt: Attempt) -> None:
        if not await self._turns.wait(self._show_turn, partial(self.state.wants, attempt.choice)):
            attempt.is_abandoned = True
            raise AbandonedError
        self.state.turn_taken()
        self.changes.announce()
        # Jobs that were dispatched before the balancer heard of it are still arriving.
        self._last_job_at = _now()
        while self._open_jobs or _now() < self._last_job_at + self._timing.quiet_before_leaving:
            await asyncio.sleep(self._timing.tick)
            attempt.check()
        self._serving = None
        self.state.unloaded()
        self.changes.announce()
        for model in list(self._models):
            await self._retire(model)

    async def _load_tested(self, attempt: Attempt) -> WatchedModel:
        attempt.check()
        started, patience = _now(), self._timing.longest_load
        if (seconds := self._load_seconds.get(attempt.choice)) is not None:
            patience = min(patience, self._timing.first_run + _RELOAD_SLOWDOWN * seconds)
        scorer = await attempt.load(self._load, patience)
        self._load_seconds[attempt.choice] = _now() - started
        known = self._known_answers.get(scorer.fingerprint.id)
        model = WatchedModel(scorer, known, self._timing, self.observer, self._on_fault)
        self._models.append(model)
        await model.check(at_least=2)
        if model.fault or not model.known_answer:
            reason = f"the model loaded, but {model.fault}"
            raise ModelError(reason) if await self._free(model) else HungError(reason)
        self._known_answers[scorer.fingerprint.id] = model.known_answer
        return model

    async def _retire(self, model: WatchedModel) -> None:
        if not await self._free(model):
            self._serving = None
            self.state.give_up(model.fault or "the old model hung while it was being freed")
            self.changes.announce()

    async def _free(self, model: WatchedModel) -> bool:
        """After its jobs. False if it hangs."""
        await model.until_idle()
        self._models.remove(model)
        try:
            closing = self._threads.start(model.scorer.close)
            await self._threads.wait(closing, "freeing the model", self._timing.hung_after)
        except Exception as error:
            log.error("the model could not be freed", reason=str(error))
            return False
        return True

    def _show(self, progress: Progress) -> None:
        shown, self.state.progress = self.state.progress, progress
        # A step's further bytes ride on the heartbeat's status.
        if shown is None or (shown.stage, shown.name) != (progress.stage, progress.name):
            self.changes.announce()

    def _show_turn(self, label: str) -> None:
        self.state.turn_label = label
        self.changes.announce()


def _now() -> float:
    return asyncio.get_running_loop().time()


def _logged_failure(choice: ModelChoice, error: Exception) -> NimbleError:
    if isinstance(error, NimbleError):
        log.error("model failed to load", model=str(choice), reason=str(error))
        return error
    log.error("model failed to load", model=str(choice), exc_info=error)
    return ModelError(f"{type(error).__name__}: {error}")


def _metadata(model: WatchedModel) -> dict[str, str]:
    """In the strings that Paddler's model-metadata route can carry.

    The canary's answer is also that of its latest run, since a model that gives another is dropped.
    """
    scorer = model.scorer
    fingerprint = {f"fingerprint.{key}": str(value) for key, value in scorer.fingerprint.model_dump().items()}
    return {"general.name": scorer.name, "canary.answer": model.known_answer or "", **fingerprint}
