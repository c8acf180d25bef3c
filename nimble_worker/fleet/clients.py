"""`Classifier`'s call, answered by a fleet."""

import asyncio
import os
import re
import threading
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any, Self

from nimble_worker.core.errors import SettingsError, UnavailableError
from nimble_worker.core.images import ImageFile, local_images
from nimble_worker.core.job import Content, Job, job_from
from nimble_worker.core.question_sets import questions_document
from nimble_worker.core.result import Result
from nimble_worker.fleet.dispatcher import OUTAGE_SECONDS, Dispatcher

Questions = Mapping[str, Any] | str | os.PathLike[str]


class _Client:
    def __init__(
        self,
        balancers: str | Sequence[str],
        *,
        fingerprint: str | None = None,
        deadline_seconds: float = 300.0,
        outage_seconds: float = OUTAGE_SECONDS,
        max_in_flight: int = 64,
    ) -> None:
        """`balancers` are Paddler's inference addresses, as HOST:PORT. Nothing is dialled yet.

        With `fingerprint`, a `Fingerprint.id`, no other worker's answer is returned. A job has
        `deadline_seconds` from the call, and is not sent again once no worker has been heard
        from for `outage_seconds`. Jobs beyond `max_in_flight` wait here, in order.
        """
        if fingerprint is not None and not (
            isinstance(fingerprint, str) and re.fullmatch("[0-9a-f]{16}", fingerprint)
        ):
            raise SettingsError("fingerprint: must be a result's fingerprint.id, 16 lower-case hex digits")
        if not (isinstance(deadline_seconds, int | float) and deadline_seconds > 0):
            raise SettingsError("deadline_seconds: must be a number above 0")
        if not (isinstance(outage_seconds, int | float) and outage_seconds >= 0):
            raise SettingsError("outage_seconds: must be a number, 0 or more")
        if not (isinstance(max_in_flight, int) and max_in_flight >= 1):
            raise SettingsError("max_in_flight: must be an integer, 1 or more")
        self._pin = fingerprint
        self._dispatcher = Dispatcher(
            balancers if isinstance(balancers, Sequence) and not isinstance(balancers, str) else [balancers],
            max_in_flight=max_in_flight,
            deadline_seconds=deadline_seconds,
            outage_seconds=outage_seconds,
        )
        self._loop: asyncio.AbstractEventLoop | None = None
        self._set_up()

    def _set_up(self) -> None:
        """For a subclass's own fields, so that the arguments are written down once."""


class AsyncFleetClassifier(_Client):
    """`FleetClassifier` for asyncio. Cancelling a call withdraws its job.

    async with AsyncFleetClassifier("127.0.0.1:8061") as fleet:
        result = await fleet.classify("I was charged twice.", "triage")
    """

    async def classify(
        self, state: Content, questions: Questions, *, images: Sequence[ImageFile] = (), logits: bool = False
    ) -> Result:
        """`questions` maps ids to questions, or names a built-in set or a file that does.

        `images` are paths, which are read here, or files' bytes.
        """
        running = asyncio.get_running_loop()
        self._loop = self._loop or running
        if self._loop is not running:
            raise SettingsError("this classifier belongs to another event loop; make one for each loop")
        read = partial(_job, state, questions, images, logits)
        return await self._dispatcher.answer(await asyncio.to_thread(read) if images else read(), self._pin)

    async def close(self) -> None:
        """Finish the jobs already begun, then close the connections."""
        await self._dispatcher.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()


class FleetClassifier(_Client):
    """Answers typed questions on a Paddler fleet. Safe to share between threads.

        with FleetClassifier("127.0.0.1:8061") as fleet:
            result = fleet.classify("I was charged twice.", "triage")

    A job that is lost on the way is sent again; see docs/clients.md. Every error raised is a
    NimbleError.
    """

    def _set_up(self) -> None:
        self._lock = threading.Lock()
        self._closing = asyncio.Event()
        self._closed = False
        # Started by the first job, so that a client made before a fork works after it.
        self._thread: threading.Thread | None = None

    def classify(
        self, state: Content, questions: Questions, *, images: Sequence[ImageFile] = (), logits: bool = False
    ) -> Result:
        """`questions` maps ids to questions, or names a built-in set or a file that does.

        `images` are paths, which are read here, or files' bytes.
        """
        ticket = self.submit(_job(state, questions, images, logits))
        try:
            return ticket.result()
        finally:
            ticket.cancel()  # withdraws the job if the wait was interrupted

    def submit(self, job: Job | Mapping[str, Any]) -> Future[Result]:
        """Queue a job without blocking. Cancelling the future withdraws the job."""
        try:
            checked = job if isinstance(job, Job) else job_from(job)
            with self._lock:
                loop = self._running_loop()
                return asyncio.run_coroutine_threadsafe(self._dispatcher.answer(checked, self._pin), loop)
        except Exception as error:
            refused: Future[Result] = Future()
            refused.set_exception(error)
            return refused

    def close(self) -> None:
        """Finish the jobs already submitted, then close the connections."""
        with self._lock:
            was_closed, self._closed = self._closed, True
        if self._loop and self._thread and not was_closed:
            # Queued behind every job's start, so that none finds the dispatcher closed.
            asyncio.run_coroutine_threadsafe(self._ask_to_close(), self._loop)
            self._thread.join()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _running_loop(self) -> asyncio.AbstractEventLoop:
        if self._closed:
            raise UnavailableError("this classifier has been closed")
        if self._loop is None:
            loop = asyncio.new_event_loop()
            self._thread = threading.Thread(target=self._run, args=[loop], name="nimble-fleet", daemon=True)
            self._thread.start()
            self._loop = loop
        elif not (self._thread and self._thread.is_alive()):
            raise SettingsError("this classifier was in use before a fork; make one in each process")
        return self._loop

    def _run(self, loop: asyncio.AbstractEventLoop) -> None:
        with asyncio.Runner(loop_factory=lambda: loop) as runner:
            runner.run(self._serve())

    async def _serve(self) -> None:
        await self._closing.wait()
        await self._dispatcher.close()

    async def _ask_to_close(self) -> None:
        self._closing.set()


def _job(state: Content, questions: Questions, images: Sequence[ImageFile], logits: bool) -> Job:
    document = {"state": state, "questions": questions_document(questions), "logits": logits}
    return job_from(document, local_images(images))
