"""A model's watchdog for callers without an event loop. `LoadedModel` is the one for those with one."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from nimble_worker.core.errors import HungError, UnavailableError
from nimble_worker.core.logs import log
from nimble_worker.worker.ticket import Ticket, is_in_callback
from nimble_worker.worker.watchdog import Run, Watchdog, WatchdogTiming

_POLL_SECONDS = 0.005


class Supervisor:
    """Safe to share between threads. Its own thread lives only while jobs are open."""

    def __init__(self) -> None:
        timing = WatchdogTiming()
        self._tick, self._watchdog = timing.tick, Watchdog(timing, time.monotonic())
        self._open: dict[Run, Ticket] = {}
        self._lock = threading.RLock()
        self._thread: threading.Thread | None = None
        self._hang: str | None = None
        self._is_closed = False

    def watch(self, enqueue: Callable[[Ticket], object]) -> Ticket:
        """Watched from before `enqueue`, which may run the job. Raises HungError after a hang."""
        ticket, run = Ticket(), Run()
        ticket.add_done_callback(partial(self._ended, run))
        try:
            self._begin(run, ticket)
            enqueue(ticket)
        except BaseException:
            # Ctrl-C can leave it unsettled, and `close` must not wait for it.
            self._ended(run, ticket)
            raise
        return ticket

    def close(self, free: Callable[[], None]) -> None:
        """Waits for the open jobs. After a hang `free` is not called, as it would never end."""
        with self._lock:
            was_closed, self._is_closed = self._is_closed, True
        if is_in_callback():
            # The open jobs may need this very thread.
            if not was_closed:
                threading.Thread(target=self.close, args=[free], name="nimble-closing").start()
            return
        while self._open:
            time.sleep(_POLL_SECONDS)
        if not self._hang:
            free()

    def _begin(self, run: Run, ticket: Ticket) -> None:
        with self._lock:
            if self._hang:
                raise HungError(self._hang)
            if self._is_closed:
                raise UnavailableError("this classifier has been closed")
            if not (self._thread and self._thread.is_alive()):
                self._thread = threading.Thread(
                    target=self._keep_ticking, name="nimble-watchdog", daemon=True
                )
                self._thread.start()
            self._watchdog.opened(run)
            self._open[run] = ticket

    def _ended(self, run: Run, _: object) -> None:
        with self._lock:
            if (ticket := self._open.pop(run, None)) is None:
                return
            run.tokens, run.share = ticket.tokens, ticket.run_share
            if ticket.is_answered:
                self._watchdog.answered(run, ticket.run_seconds(time.monotonic()) * ticket.run_share)
            else:
                self._watchdog.failed(run, is_suspicious=False)

    def _keep_ticking(self) -> None:
        while not self._hang:
            time.sleep(self._tick)
            with self._lock:
                if not self._open:
                    self._thread = None
                    return
                self._look()
        log.error("the model takes no more jobs", reason=self._hang)
        with self._lock:
            stranded = list(self._open.values())
        # A caller's callbacks run here: so not under the lock, and one that exits must not strand the rest.
        for ticket in stranded:
            with suppress(BaseException):
                ticket.abandon(HungError(self._hang))

    def _look(self) -> None:
        for run, ticket in self._open.items():
            self._watchdog.started(run, ticket.run_started_at)
            run.tokens, run.is_running, run.share = ticket.tokens, ticket.is_on_device, ticket.run_share
        for run in self._watchdog.tick(time.monotonic()):
            log.warning("interrupting a run that is overdue", tokens=run.tokens, seconds=round(run.seconds))
            if run.share < 1:
                self._open[run].interrupt()
            else:
                self._open[run].withdraw(run.overdue_error())
        # With no canary to start a run, a model that starts none may only be refusing jobs.
        if any(run.is_hung for run in self._open):
            self._hang = self._watchdog.hang
