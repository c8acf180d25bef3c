"""The backend that scores in this process."""

import asyncio
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future

from nimble_worker.core.errors import UnavailableError
from nimble_worker.core.job import Job
from nimble_worker.core.result import Result
from nimble_worker.core.scorer import Scorer
from nimble_worker.server.errors import RequestError


class LocalBackend:
    """`load` runs in a thread, so that health checks are answered while a model downloads."""

    def __init__(self, load: Callable[[], Scorer]) -> None:
        self._load = load
        self._loading: Future[Scorer] = Future()
        self._scorer: Scorer | None = None

    @property
    def capacity(self) -> int:
        # For each lane, one job runs while the next is tokenized.
        return 2 * self._scorer.lanes if self._scorer else 0

    @property
    def is_loading(self) -> bool:
        return self._loading.running()

    async def start(self) -> None:
        self._loading.set_running_or_notify_cancel()
        threading.Thread(target=self._run_load, name="nimble-load", daemon=True).start()
        self._scorer = await asyncio.wrap_future(self._loading)

    async def answer(self, job: Job, *, fingerprint: str | None = None) -> Result:
        if self._scorer is None:
            raise UnavailableError("the model is still loading; /ready says when it can answer")
        if fingerprint not in (None, own := self._scorer.fingerprint.id):
            raise RequestError(
                "fingerprint_mismatch",
                f"the request pins the fingerprint {fingerprint}; this server's is {own}",
            )
        return await asyncio.wrap_future(self._scorer.submit(job))

    async def is_ready(self) -> bool:
        return self._scorer is not None

    async def models(self) -> Sequence[str]:
        return [self._scorer.name] if self._scorer else []

    async def close(self) -> None:
        if self._scorer is not None:
            await asyncio.to_thread(self._scorer.close)

    def _run_load(self) -> None:
        try:
            self._loading.set_result(self._load())
        except BaseException as error:
            self._loading.set_exception(error)
