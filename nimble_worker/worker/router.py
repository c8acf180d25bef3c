"""The scorer that a server or an agent has: it gives each job to its task, on a model that tasks share."""

import asyncio
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING

from nimble_worker.aio import Changes, in_daemon_thread
from nimble_worker.core.errors import (
    FingerprintMismatchError,
    InvalidJobError,
    ModelError,
    NimbleError,
    UnavailableError,
)
from nimble_worker.core.job import Job
from nimble_worker.core.logs import log
from nimble_worker.core.result import Result
from nimble_worker.core.scorer import Health, ModelInfo
from nimble_worker.worker.loaded_model import LoadedModel, info_of
from nimble_worker.worker.observer import Observer
from nimble_worker.worker.pipelines import Pipelines
from nimble_worker.worker.watchdog import WatchdogTiming

if TYPE_CHECKING:
    from nimble_worker.worker.pipeline import Pipeline


class Router:
    """A fault in one model is an obstacle for all, since a balancer sends any job to any worker."""

    def __init__(
        self,
        pipelines: Pipelines,
        models: Mapping[str, LoadedModel],
        tasks: list[ModelInfo],
        pool: "ModelPool",
    ) -> None:
        self.capacities = {key: model.capacity for key, model in models.items()}
        self.capacity = sum(self.capacities.values())
        self.tasks, self.task_for = list(pipelines.by_task), pipelines.task_for
        self._pipelines, self._models, self._tasks, self._pool = pipelines, models, tasks, pool
        self._open_jobs, self._is_closed = 0, False
        self._all_ended = Changes()

    def model_of(self, task: str | None) -> str:
        return self._pipelines.keys[self._pipelines.task_for(task)]

    async def score(self, job: Job) -> Result:
        if self._is_closed:
            raise UnavailableError("this classifier has been closed")
        try:
            task = self._pipelines.task_for(job.model)
        except InvalidJobError:
            if job.pin and job.model and all(each.fingerprint.id != job.pin for each in self._tasks):
                # In a rollout, another worker may have it.
                raise FingerprintMismatchError.between(job.pin, "no such task") from None
            raise
        self._open_jobs += 1
        try:
            return await self._models[self._pipelines.keys[task]].score(job, self._pipelines.by_task[task])
        finally:
            self._open_jobs -= 1
            if self._is_closed and not self._open_jobs:
                self._all_ended.announce()

    async def health(self) -> Health:
        faults = (model.fault for model in self._models.values())
        return Health(self._tasks, next(filter(None, faults), None), self._pipelines.warnings)

    async def close(self) -> None:
        """Raises HungError if a thread stays stuck."""
        if self._is_closed:
            return
        self._is_closed = True
        while self._open_jobs:
            await self._all_ended.wait()
        await self._pool.release(self._models)


class ModelPool:
    """The loaded models. Each is supervised once, and freed with the last router that uses it.

    A task that is loaded again must give the canary's answer of before. While `may_check` is false,
    canaries wait. `on_fault` is told why a model takes no more jobs.
    """

    def __init__(
        self,
        timing: WatchdogTiming | None = None,
        observer: Observer | None = None,
        on_fault: Callable[[str], None] | None = None,
    ) -> None:
        self._timing, self._observer, self._on_fault = timing, observer, on_fault
        self._models: dict[str, LoadedModel] = {}
        self._routers = Counter[LoadedModel]()
        self._known_answers: dict[str, str] = {}
        self.may_check = True
        # The keys of the models that the next router will use, which outlast the present one.
        self.wanted: Collection[str] = ()

    @property
    def loaded(self) -> dict[str, "Pipeline"]:
        """By key, those that are sound."""
        return {key: model.pipeline for key, model in list(self._models.items()) if not model.fault}

    async def start(self, pipelines: Pipelines) -> Router:
        """Raises ModelError if a task fails its canary. What was opened for it is then freed."""
        models: dict[str, LoadedModel] = {}
        waiting = dict(pipelines.opened)
        try:
            for name, key in pipelines.keys.items():
                if key not in models:
                    is_new = waiting.pop(key, None) is not None
                    models[key] = await self._started(pipelines, name) if is_new else self._shared(key)
                    self._routers[models[key]] += 1
            tasks = [await self._checked(pipelines, name, models) for name in pipelines.by_task]
        except Exception:
            for pipeline in waiting.values():
                await asyncio.wrap_future(in_daemon_thread(pipeline.close))
            await self.release(models)
            raise
        return Router(replace(pipelines, opened={}), models, tasks, self)

    async def release(self, models: Mapping[str, LoadedModel]) -> None:
        self._routers.subtract(models.values())
        await self.free_unused()

    async def free_unused(self) -> None:
        kept = {self._models[key] for key in self.wanted if key in self.loaded}
        unused = [model for model, routers in self._routers.items() if not routers and model not in kept]
        self._models = {key: model for key, model in self._models.items() if model not in unused}
        for model in unused:
            del self._routers[model]
        await asyncio.gather(*(model.close() for model in unused))

    def _shared(self, key: str) -> LoadedModel:
        if key not in self.loaded:
            raise UnavailableError("a model that was to stay has failed meanwhile")
        return self._models[key]

    async def _started(self, pipelines: Pipelines, name: str) -> LoadedModel:
        pipeline = pipelines.by_task[name]
        known = self._known_answers.get(pipeline.fingerprint.id, "")
        model = LoadedModel(pipeline, self._timing, self._observer, known, lambda: self.may_check)
        try:
            await model.start(self._on_fault)
        except ModelError as error:
            raise (type(error)(f"task {name}: {error}") if pipelines.is_catalogue else error) from None
        self._known_answers[pipeline.fingerprint.id] = model.known_answer
        self._models[pipelines.keys[name]] = model
        log.info("model loaded", first_task=name, lanes=pipeline.lanes)
        return model

    async def _checked(self, pipelines: Pipelines, name: str, models: Mapping[str, LoadedModel]) -> ModelInfo:
        pipeline = pipelines.by_task[name]
        if (known := self._known_answers.get(pipeline.fingerprint.id)) is None:
            try:
                known = await models[pipelines.keys[name]].canary_answer(pipeline)
            except NimbleError as error:
                raise ModelError(f"task {name}: it loaded, but its canary failed: {error}") from error
            self._known_answers[pipeline.fingerprint.id] = known
        is_default = name == pipelines.default or len(pipelines.by_task) == 1
        return replace(info_of(pipeline, known), is_default=is_default)
