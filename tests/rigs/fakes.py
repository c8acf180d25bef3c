"""Pipelines whose timing the tests control, and a real agent on a thread of its own."""

import asyncio
import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from nimble_worker.agent.agent import Agent
from nimble_worker.agent.loading import LocalLoader
from nimble_worker.agent.timing import Timing
from nimble_worker.core.errors import PromptTooLongError
from nimble_worker.core.result import Fingerprint, NoulAnswer, Result, Usage
from nimble_worker.paddler.endpoint import Endpoint
from nimble_worker.paddler.model_choice import ModelChoice
from nimble_worker.worker.canary import CANARY
from nimble_worker.worker.observer import Observer
from nimble_worker.worker.pipelines import Pipelines
from nimble_worker.worker.router import ModelPool
from nimble_worker.worker.ticket import Ticket

PATIENCE = 30
BRISK = Timing(
    heartbeat=0.1,
    quiet_before_leaving=0.3,
    first_retry=0.05,
    longest_reconnect=0.2,
    tick=0.02,
    hung_after=4 * PATIENCE,
    turn_poll=0.05,
)


def job_text(state="hello", question="q"):
    return json.dumps({"state": state, "questions": {question: {"type": "noul"}}})


def eventually(probe, seconds=PATIENCE):
    """The first true value of `probe()`."""
    deadline = time.monotonic() + seconds
    while not (value := probe()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.01)
    return value


class FakePipeline:
    """Counts a character as a token. A state that starts with "hold" runs until `release`."""

    jobs_per_run, questions, is_task = 1, (), False

    lanes, canary = 2, CANARY

    def __init__(self, name, release):
        self.name = name
        self.fingerprint = Fingerprint(**dict.fromkeys(Fingerprint.model_fields, name))
        self.submitted, self.started, self.tickets = [], [], []
        self.closed = False
        self._release = release
        self._pool = ThreadPoolExecutor(self.lanes)

    def enqueue(self, job):
        self.tickets.append(ticket := Ticket())
        self._pool.submit(self._run, job, ticket)
        self.submitted.append(job.state)
        return ticket

    def close(self):
        self._pool.shutdown()
        self.closed = True

    def _run(self, job, ticket):
        if not ticket.set_running_or_notify_cancel():
            return
        ticket.run_started_at = time.monotonic()
        try:
            result = self._score(job)
        except Exception as error:
            ticket.set_exception(error)
        else:
            ticket.run_ended_at = time.monotonic()
            ticket.set_result(result)

    def _score(self, job):
        self.started.append(job.state)
        limit = job.max_prompt_tokens
        if limit is not None and len(job.state) > limit:
            raise PromptTooLongError(["state"], f"has {len(job.state)} tokens; the limit is {limit}")
        if job.state.startswith("hold"):
            self._release.wait(PATIENCE)
        if job.state.startswith("crash"):
            raise RuntimeError(job.state)
        return Result(
            model=self.name,
            answers={question.id: NoulAnswer(noul=0.75) for question in job.questions},
            usage=Usage(input_tokens=len(job.state)),
            fingerprint=self.fingerprint,
        )


class Borrowed:
    """A shared pipeline, which its borrower must not close."""

    def __init__(self, pipeline):
        self._pipeline = pipeline

    def __getattr__(self, name):
        return getattr(self._pipeline, name)

    def close(self):
        pass


class Recorder(Observer):
    def __init__(self):
        self.jobs, self.outcomes, self.events = [], [], []

    def job_submitted(self, job, ticket, lanes):
        self.jobs.append(job)

    def job_ended(self, outcome, seconds):
        self.outcomes.append(outcome)

    def happened(self, event):
        self.events.append(event)


class FakeWorker:
    """The real agent over fake models. `before_load[name](report)` may block, report or raise.

    `prepare` is the agent's; by default any two models fit together. Other keywords are timers.
    """

    def __init__(
        self,
        management_addr,
        *,
        slots=2,
        before_load=None,
        model="configured",
        questions=None,
        prepare=lambda choice, report: True,
        allowed=(),
        observer=None,
        make_pipeline=None,
        **timing,
    ):
        self._make_pipeline = make_pipeline
        self.observer = observer or Recorder()
        self.release = threading.Event()
        self.pipelines = []
        self.before_load = before_load or {}
        timing = replace(BRISK, **timing)
        self.agent = Agent(
            Endpoint.at(management_addr) if isinstance(management_addr, str) else management_addr,
            load=LocalLoader(self._load, ModelPool(timing, self.observer), timing),
            model=ModelChoice(model),
            slots=slots,
            name="tester",
            timing=timing,
            questions=questions,
            prepare=prepare,
            allowed=allowed,
            observer=self.observer,
        )
        self._runner = asyncio.Runner()
        self._loop = self._runner.get_loop()
        self._thread = ThreadPoolExecutor(1)
        self.ended = self._thread.submit(self._runner.run, self.agent.run())

    @property
    def pipeline(self):
        return self.pipelines[-1]

    def stop(self):
        self._loop.call_soon_threadsafe(self.agent.stop)

    def close(self, *, at_once=False):
        self.release.set()
        self.stop()
        if at_once:
            self._loop.call_soon_threadsafe(self.agent._leave, 0, 0)
        self.ended.result(PATIENCE)
        self._thread.shutdown()
        self._runner.close()

    def _load(self, choice, report):
        if hook := self.before_load.get(choice.name):
            hook(report)
        self.pipelines.append((self._make_pipeline or FakePipeline)(choice.name, self.release))
        return Pipelines.of(self.pipeline)
