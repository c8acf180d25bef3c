"""Owns the scorer: loads what `ModelState` asks for, off the event loop, and scores jobs on it."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import TypeVar

from nimble_worker.decisions.errors import FingerprintMismatchError, ModelError, NimbleError, UnavailableError
from nimble_worker.decisions.job import Job, parse_job
from nimble_worker.decisions.result import Result
from nimble_worker.decisions.scorer import Progress, Scorer
from nimble_worker.logs import log
from nimble_worker.paddler.changes import Changes
from nimble_worker.paddler.model_choice import ModelChoice
from nimble_worker.paddler.model_state import LoadedModel, ModelState

# Blocks until the model is ready. It may report its progress from any thread, and lets the
# exception through with which a report ends a load that is no longer wanted.
Loader = Callable[[ModelChoice, Callable[[Progress], None]], Scorer]

_TEST_JOB = """{
    "state": "I was charged twice for one order.",
    "questions": {"billing": {"type": "noul", "instructions": "Is this about billing?"}}
}"""

T = TypeVar("T")


class _AbandonedError(Exception):
    """Raised in a loader's thread, so that a long download does not hold up the next model."""


class ModelHost:
    def __init__(self, state: ModelState, load: Loader, slots: int | None) -> None:
        self.state = state
        self.changes = Changes()
        self._load = load
        self._slots = slots
        self._scorer: Scorer | None = None
        self._threads: list[threading.Thread] = []
        self._closed = False

    async def run(self) -> None:
        """Follow the desired state, until cancelled."""
        clock = asyncio.get_running_loop().time
        while True:
            if choice := self.state.due_load(clock()):
                await self._replace_model(choice)
            else:
                await self.changes.wait(until=self.state.next_load_at)

    async def score(self, job: Job, pin: str | None = None) -> Result:
        """Score on the wanted model. A job dispatched just before a swap waits for the new one."""
        while self._scorer is None or not self.state.is_serving:
            if obstacle := self.state.obstacle:
                raise UnavailableError(obstacle)
            await self.changes.wait()
        if pin is not None and pin != (own := self._scorer.fingerprint.id):
            raise FingerprintMismatchError.between(pin, own)
        # Cancelling this task cancels the future, which drops the job if it has yet to start.
        pending = self._scorer.submit(job, max_prompt_tokens=self.state.max_prompt_tokens)
        return await asyncio.wrap_future(pending)

    async def close(self, patience: float) -> bool:
        """Free the model. False if a load or a run is still under way after `patience` seconds."""
        self._closed = True
        with suppress(TimeoutError):
            async with asyncio.timeout(patience):
                await self._unload()
                while any(thread.is_alive() for thread in self._threads):
                    await asyncio.sleep(0.01)
                return True
        return False

    async def _replace_model(self, choice: ModelChoice) -> None:
        loop = asyncio.get_running_loop()
        abandoned = threading.Event()

        def report(progress: Progress) -> None:
            if self._closed or not self.state.wants(choice):
                abandoned.set()
                raise _AbandonedError
            loop.call_soon_threadsafe(show, progress)

        def show(progress: Progress) -> None:
            shown, self.state.progress = self.state.progress, progress
            # A step's further bytes ride on the heartbeat's status.
            if shown is None or (shown.stage, shown.name) != (progress.stage, progress.name):
                self.changes.announce()

        log.info("loading model", model=str(choice))
        self.state.load_started()
        self.changes.announce()
        try:
            await self._unload()
            scorer = await self._in_thread(lambda: _tested(self._load(choice, report)))
        except Exception as error:
            if abandoned.is_set():
                log.info("load abandoned", model=str(choice))
                self.state.load_abandoned()
            else:
                self.state.load_failed(choice, _logged_failure(choice, error), loop.time())
        else:
            self._scorer = scorer
            slots = self._slots_for(scorer)
            self.state.load_succeeded(LoadedModel(choice, slots, _metadata(scorer)))
            log.info("model ready", model=str(choice), slots=slots)
        self.changes.announce()

    async def _unload(self) -> None:
        scorer, self._scorer = self._scorer, None
        if scorer is not None:
            await self._in_thread(scorer.close)

    def _slots_for(self, scorer: Scorer) -> int:
        if self._slots is not None:
            return self._slots
        log.info(
            "--slots is not set: using one for each lane, and one to prepare the next job",
            lanes=scorer.lanes,
        )
        return scorer.lanes + 1

    async def _in_thread(self, work: Callable[[], T]) -> T:
        """Unlike `asyncio.to_thread`, let the event loop end while `work` is still blocked."""
        outcome: Future[T] = Future()
        outcome.set_running_or_notify_cancel()

        def run() -> None:
            try:
                outcome.set_result(work())
            except Exception as error:
                outcome.set_exception(error)

        thread = threading.Thread(target=run, name="model-host", daemon=True)
        self._threads = [*filter(threading.Thread.is_alive, self._threads), thread]
        thread.start()
        return await asyncio.wrap_future(outcome)


def _tested(scorer: Scorer) -> Scorer:
    try:
        scorer.submit(parse_job(_TEST_JOB)).result()
    except Exception as error:
        scorer.close()
        raise ModelError(f"the model loaded, but failed its test job: {error}") from error
    return scorer


def _logged_failure(choice: ModelChoice, error: Exception) -> NimbleError:
    if isinstance(error, NimbleError):
        log.error("model failed to load", model=str(choice), reason=str(error))
        return error
    log.error("model failed to load", model=str(choice), exc_info=error)
    return ModelError(f"{type(error).__name__}: {error}")


def _metadata(scorer: Scorer) -> dict[str, str]:
    """The fingerprint, in the strings that Paddler's model-metadata route can carry."""
    fingerprint = {f"fingerprint.{key}": str(value) for key, value in scorer.fingerprint.model_dump().items()}
    return {"general.name": scorer.name, "agent": "nimble-worker", **fingerprint}
