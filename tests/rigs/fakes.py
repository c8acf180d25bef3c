"""Scorers whose timing the tests control, and a real agent on a thread of its own."""

import asyncio
import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from nimble_worker.agent.agent import Agent
from nimble_worker.core.errors import PromptTooLongError
from nimble_worker.core.result import Fingerprint, NoulAnswer, Result, Usage
from nimble_worker.core.timing import Timing
from nimble_worker.paddler.model_choice import ModelChoice
from nimble_worker.worker.observer import Observer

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


class FakeScorer:
    """Counts a character as a token. A state that starts with "hold" runs until `release`."""

    lanes = 2

    def __init__(self, name, release):
        self.name = name
        self.fingerprint = Fingerprint(**dict.fromkeys(Fingerprint.model_fields, name))
        self.submitted, self.started, self.futures = [], [], []
        self.closed = False
        self._release = release
        self._pool = ThreadPoolExecutor(self.lanes)

    def submit(self, job, *, max_prompt_tokens=None):
        self.futures.append(self._pool.submit(self._score, job, max_prompt_tokens))
        self.submitted.append(job.state)
        return self.futures[-1]

    def close(self):
        self._pool.shutdown()
        self.closed = True

    def _score(self, job, limit):
        self.started.append(job.state)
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
        make_scorer=None,
        **timing,
    ):
        self._make_scorer = make_scorer
        self.observer = observer or Recorder()
        self.release = threading.Event()
        self.scorers = []
        self.before_load = before_load or {}
        self.agent = Agent(
            management_addr,
            load=self._load,
            model=ModelChoice(model),
            slots=slots,
            name="tester",
            timing=replace(BRISK, **timing),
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
    def scorer(self):
        return self.scorers[-1]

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
        self.scorers.append((self._make_scorer or FakeScorer)(choice.name, self.release))
        return self.scorer
