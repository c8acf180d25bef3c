"""Scores a request's jobs, each in its turn."""

import asyncio
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace

from nimble_worker.core.errors import NimbleError
from nimble_worker.core.job import Job
from nimble_worker.core.result import Result
from nimble_worker.core.scorer import Scorer
from nimble_worker.server.admission import Admission
from nimble_worker.server.queues import Queues


async def score_in_turn(
    scorer: Scorer,
    queues: Queues,
    jobs: Sequence[Job | NimbleError],
    pin: str | None,
    settle: Callable[[int, Result | NimbleError], None],
) -> None:
    """`settle` is told each job's index and outcome. Raises OverloadedError if a queue has no room for them.

    Only one of the jobs stands in a queue at a time, so a long list uses every free turn but takes
    no more of the others than a request of one job does.
    """

    async def score(queue: Admission, index: int, job: Job, is_new: bool, called: asyncio.Event) -> None:
        try:
            async with queue.turn(is_new=is_new):
                called.set()
                settle(index, await scorer.score(replace(job, pin=pin) if pin else job))
        except NimbleError as error:
            settle(index, error)

    async def score_each(queue: Admission, listed: dict[int, Job]) -> None:
        with _tasks() as started:
            for index, job in listed.items():
                started.append(
                    asyncio.create_task(score(queue, index, job, not started, called := asyncio.Event()))
                )
                await called.wait()
            await asyncio.gather(*started)

    by_task: dict[str | None, dict[int, Job]] = {}
    for index, job in enumerate(jobs):
        if isinstance(job, NimbleError):
            settle(index, job)
        else:
            by_task.setdefault(job.model, {})[index] = job
    with ExitStack() as places, _tasks() as started:
        by_queue: dict[Admission, dict[int, Job]] = {}
        for task, listed in by_task.items():
            by_queue.setdefault(queues.of(task), {}).update(listed)
        for queue, listed in by_queue.items():
            places.enter_context(queue.place(len(listed)))
        for queue, listed in by_queue.items():
            if len(jobs) == 1:
                await score(queue, 0, listed[0], True, asyncio.Event())
            else:
                started.append(asyncio.create_task(score_each(queue, listed)))
        await asyncio.gather(*started)


@contextmanager
def _tasks() -> Iterator[list[asyncio.Task[None]]]:
    """Cancels them at the end. A TaskGroup would hide an error's type in a group."""
    tasks: list[asyncio.Task[None]] = []
    try:
        yield tasks
    finally:
        for task in tasks:
            task.cancel()
