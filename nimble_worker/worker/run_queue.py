"""The threads that take work to the engine's lanes: one job a run, or several where that keeps their bits."""

import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from typing import Any

from nimble_worker.core.errors import NimbleError, ScoringError, UnavailableError
from nimble_worker.engine.lanes import Engine, Lane
from nimble_worker.engine.session import Interrupt
from nimble_worker.prompts.plan import Plan, Rows
from nimble_worker.worker.ticket import Ticket

Finish = Callable[[Sequence[Rows]], Any]
# Tokenizes a job, and says how its rows become its outcome.
Prepare = Callable[[], tuple[Plan, Finish]]

_UNPLANNED = Plan(())


@dataclass(eq=False, slots=True)
class _Work:
    prepare: Prepare
    ticket: Ticket = field(default_factory=Ticket)
    plan: Plan = _UNPLANNED
    finish: Finish = list

    def is_planned(self) -> bool:
        """Plans it, if that is still to do. A job that cannot be planned fails here."""
        if self.plan is not _UNPLANNED:
            return True
        ticket, started = self.ticket, time.monotonic()
        try:
            if ticket.is_withdrawn:
                raise UnavailableError("the job was cancelled")
            self.plan, self.finish = self.prepare()
        except Exception as error:
            self.fail(error)
            return False
        ticket.tokenize_seconds = time.monotonic() - started
        ticket.tokens, ticket.tokens_saved = self.plan.tokens_computed, self.plan.tokens_saved
        return True

    def is_wanted(self) -> bool:
        return self.ticket.running() or self.ticket.set_running_or_notify_cancel()

    def succeed(self, rows: Sequence[Rows]) -> None:
        try:
            outcome = self.finish(rows)
        except Exception as error:
            self.fail(error)
        else:
            self.ticket.set_result(outcome)

    def fail(self, error: Exception) -> None:
        if self.is_wanted():
            self.ticket.set_exception(error)


class RunQueue:
    """Safe to share between threads."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._waiting: deque[_Work] = deque()
        # For each lane, one job runs while the next is tokenized and the last is written up.
        self._threads = ThreadPoolExecutor(2 * engine.lanes + 1, "nimble-job")
        self._closing = threading.Lock()
        self._is_closed = False

    def submit(self, prepare: Prepare, may_block: bool = False) -> Ticket:
        """With `may_block`, a small model's job runs on the caller's thread if a lane is idle."""
        work = _Work(prepare)
        if may_block and self._engine.packed_tokens and not (self._waiting or self._is_closed):
            with self._engine.idle_lane() as lane:
                if lane:
                    _run_alone(lane, work)
                    return work.ticket
        self._start(self._run_packs if self._engine.packed_tokens else self._run_next, work)
        return work.ticket

    def warm_up(self) -> None:
        self._start(self._engine.warm_up).result()

    def close(self) -> None:
        with self._closing:
            was_closed, self._is_closed = self._is_closed, True
        if not was_closed:
            self._threads.shutdown()
            self._engine.close()

    def _start(self, call: Callable[[], None], *work: _Work) -> Future[None]:
        with self._closing:
            if self._is_closed:
                raise UnavailableError("this classifier has been closed")
            self._waiting.extend(work)
            return self._threads.submit(call)

    def _run_next(self) -> None:
        if (work := self._waiting.popleft()).is_planned():
            self._run([work].copy)

    def _run_packs(self) -> None:
        """No job waits for company: they gather while the lanes are busy."""
        while self._waiting:
            self._run(self._next_pack)

    def _next_pack(self) -> list[_Work]:
        pack: list[_Work] = []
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

    def _run(self, take: Callable[[], Sequence[_Work]]) -> None:
        """`take` gives the jobs, once a lane is free."""
        with self._engine.lane() as lane:
            pack = [work for work in take() if work.is_wanted()]
            outcome = _run_together(lane, pack) if pack else []
        if not isinstance(outcome, Exception):
            rows = iter(outcome)
            for work in pack:
                work.succeed([*islice(rows, len(work.plan.trees))])
        elif withdrawn := [work for work in pack if work.ticket.is_withdrawn]:
            for work in withdrawn:
                work.fail(outcome)
            if others := [work for work in pack if work not in withdrawn]:
                self._run(others.copy)
        elif len(pack) == 1:
            pack[0].fail(outcome)
        else:
            # So that only the job at fault fails.
            for work in pack:
                self._run([work].copy)


def _run_alone(lane: Lane, work: _Work) -> None:
    if work.is_planned() and work.is_wanted():
        outcome = _run_together(lane, [work])
        if isinstance(outcome, Exception):
            work.fail(outcome)
        else:
            work.succeed(outcome)


def _is_alone(interrupt: Interrupt, own_trees: set[int]) -> bool:
    running = {*map(id, interrupt.running)}
    return bool(running) and running <= own_trees


def _run_together(lane: Lane, pack: Sequence[_Work]) -> list[Rows] | Exception:
    interrupt, started = Interrupt(), time.monotonic()
    tokens = sum(work.ticket.tokens for work in pack)
    for work in pack:
        if len(pack) > 1:
            work.ticket.is_alone_on_device = partial(_is_alone, interrupt, {*map(id, work.plan.trees)})
        work.ticket.start_run(started, work.ticket.tokens / tokens if tokens else 1.0, interrupt.set)
    try:
        return lane.run(Plan(tuple(tree for work in pack for tree in work.plan.trees)), interrupt)
    except NimbleError as error:
        return error
    except Exception as error:
        return ScoringError(f"the run failed unexpectedly ({type(error).__name__})", retryable=True)
    finally:
        ended, interrupt.running = time.monotonic(), ()
        for work in pack:
            work.ticket.run_ended_at = ended
