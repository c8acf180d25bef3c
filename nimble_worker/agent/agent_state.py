"""One connection to a balancer, as a state machine with no socket and no clock.

The caller feeds in what happened, with the time, and after each event collects `commands()`
and `frames()`. It also calls `frames()` at `next_timer`. In return, every request gets exactly
one terminal frame and frees its slot, however it ends.
"""

import math
from dataclasses import dataclass, replace

from nimble_worker.agent.job_queues import JobQueues
from nimble_worker.agent.model_state import ModelState
from nimble_worker.agent.status_reporter import StatusReporter
from nimble_worker.agent.timing import Timing
from nimble_worker.core.errors import (
    DeadlineError,
    InvalidJobError,
    NimbleError,
    UnavailableError,
)
from nimble_worker.paddler import incoming, outgoing
from nimble_worker.paddler.dialect import Dialect, ProtocolError
from nimble_worker.paddler.outgoing import SlotIssue, Status
from nimble_worker.paddler.reply import Reply
from nimble_worker.paddler.terms import WAITING, Terms, split_terms

# The rest of a job's deadline is left for its run, and for a pace that was misjudged.
_WAITING_SHARE = 0.9


@dataclass(eq=False)
class OpenJob:
    """Known by identity: a client may reuse a request id while cancelled work still runs."""

    request_id: str
    prompt: incoming.Prompt
    arrived_at: float
    keep_alive_at: float
    terms: Terms | None = None
    is_waiting: bool = False
    # Its client must be told before it runs.
    needs_notice: bool = False
    # Once declined, it has had its document and only holds its slot.
    declined: Reply | None = None
    held_until: float = math.inf


@dataclass(frozen=True)
class Score:
    """Score this job, and pass the reply to `AgentState.finish`."""

    job: OpenJob


@dataclass(frozen=True)
class Wake:
    """This job's wait is over."""

    job: OpenJob


@dataclass(frozen=True)
class Release:
    """This job has ended: drop whatever work on it remains."""

    job: OpenJob
    outcome: str


class AgentState:
    def __init__(
        self, dialect: Dialect, models: ModelState, name: str | None, timing: Timing, now: float
    ) -> None:
        self._dialect = dialect
        self._models = models
        self._timing = timing
        self._jobs: dict[str, OpenJob] = {}
        self._commands: list[Score | Wake | Release] = []
        self.queues = JobQueues[OpenJob](_WAITING_SHARE * timing.job_deadline)
        self._extra_slots, self._extra_slots_until = 0, -math.inf
        self._state_issue: SlotIssue | None = None
        self._confirm_by = now + timing.handshake
        self._draining = False
        self._give_up_at = math.inf
        self._quiet = timing.quiet_before_leaving
        self._idle_since = math.inf
        self.has_left = False
        status = self.status()
        self._reporter = StatusReporter(dialect, status, timing.heartbeat, now)
        self._frames = [outgoing.register(dialect, name, status)]

    def receive(self, message: incoming.Incoming, now: float) -> None:
        match message:
            case incoming.Request():
                self._open(message, now)
            case incoming.StopRespondingTo(request_id) if request_id in self._jobs:
                # 4.1 holds the slot until it sees a terminal frame.
                reply = Reply.of_error(UnavailableError("the job was cancelled"))
                self.finish(self._jobs[request_id], replace(reply, outcome="cancelled"), now)
            case incoming.SetState(desired_state):
                self._models.desire(desired_state, is_greeting=not self._is_confirmed)
                self._confirm_by, self._state_issue = math.inf, None
            case incoming.UnreadableState(reason):
                self._confirm_by = math.inf
                self._state_issue = SlotIssue(error=f"The desired state was ignored: {reason}")

    def route(self, job: OpenJob, model: str, slots: int, size: int, now: float) -> None:
        """The job needs one of this model's `slots`, and may be waiting afterwards."""
        if self._jobs.get(job.request_id) is job and not (job.terms and job.terms.alone):
            self.queues.route(job, model, slots, size)
            self._wait_for_turn(job, now)

    def finish(self, job: OpenJob, reply: Reply, now: float) -> None:
        """Send a job's reply, unless it has had one by way of a cancellation or its deadline."""
        if self._jobs.get(job.request_id) is job:
            reply = replace(job.declined, document="") if job.declined else reply
            self._send(job.request_id, reply)
            self._release(job, reply.outcome, now)

    def decline(self, job: OpenJob, reply: Reply, now: float) -> None:
        """Send the reply now and its `Done` a moment later, while the client tries another worker."""
        if self._jobs.get(job.request_id) is job:
            self._frames.append(outgoing.token(self._dialect, job.request_id, reply.document))
            job.declined, job.held_until = reply, now + self._timing.decline_hold
            job.keep_alive_at, job.is_waiting = math.inf, False
            self.queues.leave(job)
            self._wake(self.queues.due(now))

    def drain(self, give_up_at: float, quiet: float = math.inf) -> None:
        """Withdraw the slots and leave once idle; jobs still open at `give_up_at` are failed.

        `quiet` shortens the time for which it must have been idle.
        """
        self._draining, self._quiet = True, min(self._quiet, quiet)
        self._give_up_at = min(self._give_up_at, give_up_at)

    def commands(self) -> list[Score | Wake | Release]:
        commands, self._commands = self._commands, []
        return commands

    def frames(self, now: float) -> list[str]:
        """What to send now. Call it only when ready to send, so that the slot count is fresh."""
        if self.has_left:
            return []
        if now >= self._confirm_by:
            raise ProtocolError("the balancer did not confirm the registration with SetState")
        for job in list(self._jobs.values()):
            self._watch(job, now)
        frames, self._frames = self._frames, []
        # They fall only now and then, as each change costs a status.
        if (extra := self.queues.extra_slots) > self._extra_slots or now >= self._extra_slots_until:
            self._extra_slots, self._extra_slots_until = extra, now + self._timing.heartbeat
        frames += self._reporter.frames(self.status(), len(self._jobs), now)
        if self._draining and not self._jobs:
            self._idle_since = min(self._idle_since, now)
            if now >= self._idle_since + self._quiet:
                self.has_left = True
                frames.append(outgoing.deregister())
        return frames

    @property
    def next_timer(self) -> float:
        timers = [self._reporter.next_timer, self._confirm_by, self._idle_since + self._quiet]
        for job in self._jobs.values():
            timers += job.keep_alive_at, job.held_until, self._deadline(job), self._give_up_at
        return min(timers)

    def status(self) -> Status:
        status = self._models.status()
        # Not before the balancer's state is read, as its parameters apply from the first job on.
        if self._draining or not self._is_confirmed:
            status = status.model_copy(update={"slots_total": 0})
        elif self._extra_slots and status.slots_total:
            status = status.model_copy(update={"slots_total": status.slots_total + self._extra_slots})
        if self._state_issue:
            unapplied = {
                "issues": (*status.issues, self._state_issue),
                "state_application_status": "AttemptedAndNotAppliable",
            }
            status = status.model_copy(update=unapplied)
        return status

    @property
    def _is_confirmed(self) -> bool:
        return self._confirm_by == math.inf

    def _open(self, request: incoming.Request, now: float) -> None:
        if earlier := self._jobs.get(request.id):
            # The balancer reuses an id only once it has forgotten the earlier request, whose
            # reply would now be taken for this one's.
            self._release(earlier, "superseded", now)
        match request.body:
            case incoming.RawPrompt() | incoming.Conversation() as prompt:
                terms, bare = split_terms(prompt)
                job = OpenJob(request.id, bare, now, now + self._timing.heartbeat, terms)
                self._jobs[request.id] = job
                self._commands.append(Score(job))
                job.needs_notice = bool(terms and terms.alone)
                self.queues.arrive(job, alone=job.needs_notice)
                self._wait_for_turn(job, now)
                if terms and job.is_waiting:
                    # What it waits for may be about to kill this worker.
                    job.keep_alive_at = now
                if now < self._give_up_at:
                    self._idle_since = math.inf
            case incoming.EmbeddingBatch():
                reason = "this agent classifies text, and produces no embeddings"
                self._frames.append(outgoing.embedding_error(request.id, reason))
                self._reporter.slot_freed()
            case incoming.UnreadableRequest(reason):
                self._send(request.id, Reply.of_error(InvalidJobError(["request"], reason)))
                self._reporter.slot_freed()
            case incoming.GetModelMetadata():
                self._frames.append(outgoing.model_metadata(request.id, self._models.metadata()))
            case incoming.GetChatTemplateOverride():
                self._frames.append(outgoing.no_chat_template(request.id))

    def _wait_for_turn(self, job: OpenJob, now: float) -> None:
        due = self.queues.due(now)
        job.is_waiting = job not in due
        self._wake([other for other in due if other is not job])

    def _wake(self, jobs: list[OpenJob]) -> None:
        for job in jobs:
            job.is_waiting = False
            self._commands.append(Wake(job))

    def _watch(self, job: OpenJob, now: float) -> None:
        if job.declined and now >= job.held_until:
            self.finish(job, job.declined, now)
        elif fault := self._models.fault:
            self._fail(job, UnavailableError(f"the worker has withdrawn itself: {fault}"), now)
        elif now >= self._deadline(job):
            limit = self._timing.job_deadline
            self._fail(job, DeadlineError(f"the job was not answered within {limit:g} seconds"), now)
        elif now >= self._give_up_at:
            self._fail(job, UnavailableError("the worker shut down before it could answer"), now)
        elif now >= job.keep_alive_at:
            # Any token restarts Paddler's item timeout, and an empty one adds no text.
            token = WAITING if job.terms and job.is_waiting else ""
            job.needs_notice |= token == WAITING
            self._frames.append(outgoing.token(self._dialect, job.request_id, token))
            job.keep_alive_at = now + self._timing.heartbeat

    def _deadline(self, job: OpenJob) -> float:
        return job.arrived_at + self._timing.job_deadline

    def _fail(self, job: OpenJob, error: NimbleError, now: float) -> None:
        self.finish(job, Reply.of_error(error), now)

    def _send(self, request_id: str, reply: Reply) -> None:
        self._frames += outgoing.document(self._dialect, request_id, reply.document, reply.prompt_tokens)

    def _release(self, job: OpenJob, outcome: str, now: float) -> None:
        del self._jobs[job.request_id]
        self._commands.append(Release(job, outcome))
        self.queues.leave(job, now if outcome == "ok" else None)
        self._wake(self.queues.due(now))
        self._reporter.slot_freed()
