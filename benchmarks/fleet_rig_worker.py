"""`nimble-worker agent`, with every flag, over a model that takes a fixed time and no CPU.

Usage: python -m benchmarks.fleet_rig_worker DELAY_SECONDS [the agent's flags]

Any name is a model. One that contains "broken" fails to load, and one that contains "slow" takes
two seconds to. A job whose state starts with "fail" fails on the device.
"""

import json
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from random import Random

from nimble_worker.core.answers import answer_job
from nimble_worker.core.calibration import Calibration
from nimble_worker.core.errors import ModelError, ScoringError
from nimble_worker.core.job import Job
from nimble_worker.core.result import Fingerprint, Result, Usage
from nimble_worker.worker.canary import CANARY
from nimble_worker.worker.pipelines import Pipelines
from nimble_worker.worker.ticket import Ticket


def fingerprint_of(model: str) -> Fingerprint:
    return Fingerprint(**dict.fromkeys(Fingerprint.model_fields, "fixed-delay") | {"weights": model})


def result_of(job: Job, model: str) -> Result:
    """What a worker with `model` answers. Each answer follows from the model, state and question."""
    state, logits = json.dumps(job.state), []
    for question in job.questions:
        random = Random(f"{model}\n{state}\n{question.id}")
        logits.append([random.uniform(-3, 3) for _ in question.options])
    return Result(
        model=model,
        answers=answer_job(job, logits, Calibration()),
        usage=Usage(input_tokens=len(state.split())),
        fingerprint=fingerprint_of(model),
    )


class FixedDelayPipeline:
    canary, jobs_per_run, questions, is_task = CANARY, 1, (), False

    def __init__(self, name: str, delay: float, lanes: int) -> None:
        if "broken" in name:
            raise ModelError(f"{name} is broken, as its name says")
        if "slow" in name:
            time.sleep(2)
        self.name, self.fingerprint, self.lanes = name, fingerprint_of(name), lanes
        self._delay = delay
        self._pool = ThreadPoolExecutor(lanes)

    def enqueue(self, job: Job) -> Ticket:
        ticket = Ticket()
        self._pool.submit(self._run, job, ticket)
        return ticket

    def close(self) -> None:
        self._pool.shutdown()

    def _run(self, job: Job, ticket: Ticket) -> None:
        if not ticket.set_running_or_notify_cancel():
            return
        ticket.run_started_at = time.monotonic()
        result = result_of(job, self.name)
        ticket.tokens = result.usage.input_tokens
        time.sleep(max(0.0, ticket.run_started_at + self._delay - time.monotonic()))
        ticket.run_ended_at = time.monotonic()
        if isinstance(job.state, str) and job.state.startswith("fail"):
            ticket.set_exception(ScoringError("this job asked to fail"))
        else:
            ticket.set_result(result)


def main() -> None:
    import typer

    from nimble_worker.cli import agent

    delay = float(sys.argv.pop(1))
    agent._load = lambda settings, pool, choice, _: Pipelines.of(
        FixedDelayPipeline(choice.name, delay, settings.lanes)
    )
    agent._prepare = lambda *_: True
    typer.run(agent.agent)


if __name__ == "__main__":
    main()
