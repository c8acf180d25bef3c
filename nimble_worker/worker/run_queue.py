"""The threads that take work to the engine's lanes: one job a run, or several where that keeps their bits."""

import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import nullcontext, suppress
from functools import partial
from itertools import islice

from nimble_worker.core.errors import NimbleError, UnavailableError
from nimble_worker.engine.lanes import Engine, Lane
from nimble_worker.engine.session import Interrupt
from nimble_worker.prompts.plan import Plan, Rows
from nimble_worker.worker.ticket import Ticket
from nimble_worker.worker.work import Prepare, Work, job_error

# A job that has run for so long lets others pass between its runs, if it has so many times their tokens.
_HEAVY_SECONDS = 0.1
_HEAVY_RATIO = 8
# How many waiting jobs are tokenized to find those.
_LOOKAHEAD = 32
# A small job's place goes to the next only when it is answered. The heavy one waits for that, briefly.
_LINGER_SECONDS = 0.02
_LINGER_SHARE = 0.05
_POLL_SECONDS = 0.001


class RunQueue:
    """Safe to share between threads. A job is run by whoever takes it out of `_waiting`."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._waiting: deque[Work] = deque()
        # For each lane, one job runs while the next is tokenized and the last is written up.
        self._threads = ThreadPoolExecutor(2 * engine.lanes + 1, "nimble-job")
        self._closing = threading.Lock()
        self._is_closed = False

    def submit(self, prepare: Prepare, ticket: Ticket, may_block: bool = False) -> Ticket:
        """With `may_block`, a small model's job runs on the caller's thread if a lane is idle."""
        work, is_packed = Work(prepare, ticket), self._engine.packed_tokens
        if may_block and is_packed and not (self._waiting or self._is_closed):
            with self._engine.idle_lane() as lane:
                if lane:
                    if work.is_planned():
                        self._run([work].copy, lane)
                    return work.ticket
        # Weakly, as a job that passes a heavy one is over long before its call comes up.
        self._start(self._run_packs if is_packed else partial(self._run_one, weakref.ref(work)), work)
        return work.ticket

    def warm_up(self) -> None:
        self._start(self._engine.warm_up).result()

    def close(self) -> None:
        with self._closing:
            was_closed, self._is_closed = self._is_closed, True
        if not was_closed:
            self._threads.shutdown()
            self._engine.close()

    def _start(self, call: Callable[[], None], *work: Work) -> Future[None]:
        with self._closing:
            if self._is_closed:
                raise UnavailableError("this classifier has been closed")
            self._waiting.extend(work)
            return self._threads.submit(call)

    def _take(self, work: Work) -> list[Work]:
        """Empty if another thread has taken it."""
        with suppress(ValueError):
            self._waiting.remove(work)
            return [work]
        return []

    def _run_one(self, reference: weakref.ref[Work]) -> None:
        if work := reference():
            if work.is_planned():
                self._run(partial(self._take, work))
            else:
                self._take(work)

    def _run_packs(self) -> None:
        """No job waits for company: they gather while the lanes are busy."""
        while self._waiting:
            self._run(self._next_pack)

    def _next_pack(self) -> list[Work]:
        pack: list[Work] = []
        room = self._engine.packed_tokens
        with suppress(IndexError):  # none is waiting
            while room > 0:
                if not (work := self._waiting.popleft()).is_planned():
                    continue
                if pack and work.ticket.tokens > self._engine.packed_tokens:
                    # So that it holds no short job's answer back.
                    self._waiting.appendleft(work)
                    break
                pack.append(work)
                room -= work.ticket.tokens
        return pack

    def _run(self, take: Callable[[], Sequence[Work]], held: Lane | None = None) -> None:
        """`take` gives the jobs, once a lane is free."""
        with nullcontext(held) if held else self._engine.lane() as lane:
            pack = [work for work in take() if work.ticket.claim()]
            outcome = self._run_together(lane, pack) if pack else []
        if not isinstance(outcome, NimbleError):
            rows = iter(outcome)
            for work in pack:
                work.succeed([*islice(rows, len(work.plan.trees))])
        elif withdrawn := [work for work in pack if work.ticket.is_withdrawn]:
            for work in withdrawn:
                work.ticket.fail(outcome)
            if others := [work for work in pack if work not in withdrawn]:
                self._run(others.copy, held)
        elif len(pack) == 1:
            pack[0].ticket.fail(outcome)
        else:
            # So that only the job at fault fails.
            for work in pack:
                self._run([work].copy, held)

    def _run_together(self, lane: Lane, pack: Sequence[Work]) -> list[Rows] | NimbleError:
        interrupt, started = Interrupt(), time.monotonic()
        tokens = sum(work.ticket.tokens for work in pack)
        for work in pack:
            if len(pack) > 1:
                work.ticket.is_alone_on_device = partial(_is_alone, interrupt, {*map(id, work.plan.trees)})
            else:
                interrupt.give_way = partial(self._give_way, lane, work.ticket)
            work.ticket.start_run(started, work.ticket.tokens / tokens if tokens else 1.0, interrupt.set)
        try:
            return lane.run(Plan(tuple(tree for work in pack for tree in work.plan.trees)), interrupt)
        except BaseException as error:
            return job_error(error, "the run", may_pass=True)
        finally:
            ended = time.monotonic()
            interrupt.forget()
            for work in pack:
                work.ticket.run_ended_at = ended

    def _give_way(self, lane: Lane, heavy: Ticket) -> None:
        """Small jobs get the lane until they have had it for as long as the heavy one has."""
        now = time.monotonic()
        if not self._waiting or (seconds := heavy.run_seconds(now)) < _HEAVY_SECONDS:
            return
        linger = min(_LINGER_SECONDS, _LINGER_SHARE * (now - heavy.resumed_at))
        resume_at, expected_by = now + seconds - heavy.paused_seconds, now
        with heavy.paused():
            while time.monotonic() < resume_at and not heavy.is_withdrawn:
                if self._run_small(lane, heavy.tokens // _HEAVY_RATIO):
                    expected_by = time.monotonic() + linger
                elif time.monotonic() < expected_by:
                    time.sleep(_POLL_SECONDS)
                else:
                    break

    def _run_small(self, lane: Lane, most_tokens: int) -> bool:
        """False if no such job waits."""
        pack: list[Work] = []
        room = self._engine.packed_tokens
        try:
            for work in islice(self._waiting.copy(), _LOOKAHEAD):
                if not work.is_planned():
                    self._take(work)
                elif work.ticket.tokens <= most_tokens:
                    if pack and work.ticket.tokens > room:
                        break
                    pack += self._take(work)
                    room -= work.ticket.tokens
            self._run(pack.copy, lane)
        except BaseException:
            # Ctrl-C, on a caller's thread that was running other callers' jobs.
            for work in pack:
                work.ticket.fail(UnavailableError("the run was interrupted"))
            raise
        return bool(pack)


def _is_alone(interrupt: Interrupt, own_trees: set[int]) -> bool:
    running = {*map(id, interrupt.running)}
    return bool(running) and running <= own_trees
