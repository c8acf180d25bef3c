"""Runs an `AgentState` on a websocket: a task that reads, a task that writes, and one per job."""

import asyncio
import hashlib
import math
import re
import secrets
import traceback
from collections.abc import Sequence
from dataclasses import replace
from time import monotonic

from websockets.asyncio.client import ClientConnection
from websockets.exceptions import ConnectionClosed

from nimble_worker.agent.agent_state import AgentState, OpenJob, Release, Score, Wake
from nimble_worker.agent.model_host import ModelHost
from nimble_worker.agent.timing import Timing
from nimble_worker.aio import Changes, off_loop
from nimble_worker.chat.conversations import ChatJob
from nimble_worker.core.errors import (
    FingerprintMismatchError,
    InvalidJobError,
    NimbleError,
    ScoringError,
    UnavailableError,
)
from nimble_worker.core.job import Question
from nimble_worker.core.logs import log
from nimble_worker.core.result import Result
from nimble_worker.paddler import incoming, outgoing
from nimble_worker.paddler.dialect import Dialect, ProtocolError
from nimble_worker.paddler.greeting import Greeting, is_greeting
from nimble_worker.paddler.prompts import chat_job_in, check_prompt_size, is_queue_probe, pin_in
from nimble_worker.paddler.reply import Reply
from nimble_worker.paddler.terms import STARTED, AvoidedError

_SMALL_PROMPT_CHARACTERS = 2048


class Connection:
    def __init__(
        self,
        socket: ClientConnection,
        dialect: Dialect,
        host: ModelHost,
        name: str | None,
        timing: Timing,
        questions: Sequence[Question] | None,
    ) -> None:
        self._socket = socket
        self._dialect = dialect
        self._host = host
        self._timing = timing
        self._questions = questions
        self._state = AgentState(dialect, host.state, name, timing, monotonic())
        self._events = Changes()
        self._work: dict[OpenJob, asyncio.Task[None]] = {}
        self._turns: dict[OpenJob, asyncio.Event] = {}
        self._worker_id = secrets.token_hex(8)
        self._registered_at, self._heard_at = math.inf, -math.inf

    @property
    def slots(self) -> tuple[int, int]:
        """How many are offered, and how many are taken."""
        return self._state.status().slots_total, len(self._work)

    @property
    def answered_for(self) -> float:
        """From the registration's confirmation to the last pong."""
        return max(0.0, self._heard_at - self._registered_at)

    async def run(self) -> None:
        """Return after a drain; raise `ConnectionClosed` or `ProtocolError` on any other end."""
        tasks = [asyncio.create_task(loop()) for loop in (self._write, self._read, self._follow, self._ping)]
        try:
            ended, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            if not self._state.has_left:
                ended.pop().result()
        finally:
            if self._work:
                # The balancer has already told their clients, with a 502.
                log.warning("jobs lost with the connection", count=len(self._work))
            for job in self._work:
                self._released(job, UnavailableError.code)
            tasks += self._work.values()
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    def drain(self, give_up_at: float, quiet: float) -> None:
        self._state.drain(give_up_at, quiet)
        self._events.announce()

    async def _write(self) -> None:
        while not self._state.has_left:
            frames = self._state.frames(monotonic())
            self._run_commands()
            for frame in frames:
                await self._socket.send(frame)
            # Sending may have yielded, and missed an event: only an empty round may sleep.
            if not frames:
                await self._events.wait(until=self._state.next_timer)

    async def _read(self) -> None:
        while True:
            self._receive(await self._socket.recv(decode=False))

    def _receive(self, frame: bytes) -> None:
        """Apart from the loop, which would hold a large frame while the next arrives."""
        message = incoming.read_frame(frame, self._dialect)
        if message is None:
            log.warning("ignored a frame that this agent does not know", length=len(frame))
            return
        self._state.receive(message, monotonic())
        self._run_commands()
        self._events.announce()
        self._note(message)

    def _note(self, message: incoming.Incoming) -> None:
        match message:
            case incoming.Request(request_id, incoming.UnreadableRequest()):
                self._ended(request_id, InvalidJobError.code, 0.0)
            case incoming.UnreadableState(reason):
                log.error("ignored the desired state", reason=reason)
            case incoming.SetState(state):
                self._registered_at = min(self._registered_at, monotonic())
                if refusal := self._host.state.refusal:
                    log.error("refused the desired state", model=refusal.model_path, reason=refusal.reason)
                elif state.multimodal_projection != "None":
                    log.warning("multimodal_projection has no effect: a model that reads images has its own")
                self._host.changes.announce()

    async def _ping(self) -> None:
        while True:
            await asyncio.sleep(self._timing.ping_interval)
            try:
                async with asyncio.timeout(self._timing.silence):
                    await (await self._socket.ping())
            except TimeoutError:
                raise ProtocolError(f"no answer to a ping in {self._timing.silence:g} seconds") from None
            self._heard_at = monotonic()

    async def _follow(self) -> None:
        """Turn a change in the model into a status."""
        while True:
            await self._host.changes.wait()
            self._events.announce()

    def _run_commands(self) -> None:
        for command in self._state.commands():
            match command:
                case Score(job):
                    self._work[job] = asyncio.create_task(self._answer(job))
                case Wake(job) if job in self._turns:
                    self._turns.pop(job).set()
                case Release(job, outcome):
                    self._turns.pop(job, None)
                    self._work.pop(job).cancel()
                    self._released(job, outcome)

    def _released(self, job: OpenJob, outcome: str) -> None:
        if not is_queue_probe(job.prompt) and outcome != AvoidedError.code:
            self._ended(job.request_id, outcome, monotonic() - job.arrived_at)

    def _ended(self, request_id: str, outcome: str, seconds: float) -> None:
        log.info("job ended", request_id=_loggable(request_id), outcome=outcome, seconds=round(seconds, 4))
        self._host.observer.job_ended(outcome, seconds)

    async def _answer(self, open_job: OpenJob) -> None:
        try:
            reply = await self._reply_to(open_job)
        except NimbleError as error:
            reply = self._reply_of(error, open_job)
        # A panic in a dependency is no Exception.
        except BaseException as error:
            if (task := asyncio.current_task()) and task.cancelling():
                raise
            # Where it happened, but not its message, which may quote the job.
            kind, where = type(error).__name__, "".join(traceback.format_tb(error.__traceback__))
            log.error(
                "unexpected failure", request_id=_loggable(open_job.request_id), kind=kind, traceback=where
            )
            reason = f"the worker failed unexpectedly ({kind})"
            reply = self._reply_of(ScoringError(reason, retryable=isinstance(error, MemoryError)), open_job)
        if reply.outcome in (FingerprintMismatchError.code, AvoidedError.code):
            self._state.decline(open_job, reply, monotonic())
        else:
            self._state.finish(open_job, reply, monotonic())
        self._events.announce()

    def _reply_of(self, error: NimbleError, open_job: OpenJob) -> Reply:
        is_avoidable = open_job.terms and isinstance(error, ScoringError)
        return Reply.of_error(error, self._worker_id if is_avoidable else None)

    async def _reply_to(self, open_job: OpenJob) -> Reply:
        prompt = open_job.prompt
        if open_job.terms and self._worker_id in open_job.terms.avoid:
            raise AvoidedError("the job has failed on this worker before")
        check_prompt_size(prompt)
        # A schema of a few lines can expand to a thousand questions.
        is_small = (
            isinstance(prompt, incoming.RawPrompt)
            and prompt.grammar is None
            and len(prompt.raw_prompt) <= _SMALL_PROMPT_CHARACTERS
        )
        with self._host.job_open():
            await self._await_turn(open_job)
            if is_queue_probe(prompt):
                await self._await_slot(open_job, self._state.queues.longest)
            chat_job, pin = await off_loop(
                lambda: (chat_job_in(prompt, self._questions), pin_in(prompt)), is_small=is_small
            )
            if not is_greeting(job := chat_job.job):
                size = sum(len(image.data) for image in job.images)
                size += len(job.state) if isinstance(job.state, str) else 0
                await self._await_slot(open_job, self._host.slots_for(job.model, pin), size)
            result = await self._score(chat_job, pin)
        text = await off_loop(lambda: chat_job.reply(result), is_small=is_small and result.is_small)
        return Reply(text, result.usage.input_tokens)

    async def _await_slot(self, job: OpenJob, model_and_slots: tuple[str, int] | None, size: int = 0) -> None:
        if model_and_slots:
            self._state.route(job, *model_and_slots, size, monotonic())
            self._events.announce()
            await self._await_turn(job)

    async def _await_turn(self, job: OpenJob) -> None:
        while job.is_waiting:
            await self._turns.setdefault(job, asyncio.Event()).wait()
        if job.needs_notice:
            job.needs_notice = False
            try:
                await self._socket.send(outgoing.token(self._dialect, job.request_id, STARTED))
                # If the job kills this process, the notice must be on its way before the balancer sees that.
                await (await self._socket.ping())
            except ConnectionClosed:
                raise UnavailableError("the worker has lost its balancer") from None
            await asyncio.sleep(self._timing.notice_pause)

    async def _score(self, chat_job: ChatJob, pin: str | None) -> Result:
        try:
            return await self._host.score(replace(chat_job.job, pin=pin))
        except InvalidJobError as refusal:
            loaded = self._host.state.loaded
            if loaded and is_greeting(chat_job.job) and (loaded.tasks[0].questions or chat_job.job.model):
                return Greeting.describing(loaded.tasks, chat_job.job.model)
            raise chat_job.explain(refusal) from None


def _loggable(request_id: str) -> str:
    """A websocket client chooses its own ids, so all but plain, short ones are logged hashed."""
    if re.fullmatch(r"[A-Za-z0-9_-]{1,64}", request_id):
        return request_id
    return "sha256:" + hashlib.sha256(request_id.encode()).hexdigest()[:16]
