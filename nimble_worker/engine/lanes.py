"""A model on a device: lanes that share its weights, each running one job at a time."""

import queue
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import TypeVar

from nimble_worker.core.errors import NimbleError, ScoringError, SettingsError
from nimble_worker.core.logs import log
from nimble_worker.engine.cpu import return_freed_memory, usable_cores
from nimble_worker.engine.devices import Device
from nimble_worker.engine.memory import has_room
from nimble_worker.engine.runner import Runner, RunnerSpec
from nimble_worker.engine.session import Interrupt
from nimble_worker.prompts.plan import Plan, Rows, Tree

T = TypeVar("T")

_SMALL_JOB = Plan((Tree((0,) * 4, ((0, 0), (1, 0))),))


class Lane:
    """It has a thread of its own, as ONNX Runtime keeps CUDA handles and recordings by thread.

    One that `is_inline` runs on its caller's instead: beside a small model's run, waking a thread is slow.
    """

    def __init__(self, start: Callable[[], Runner], is_inline: bool) -> None:
        self._thread = ThreadPoolExecutor(1, "nimble-lane")
        self._own_thread = None if is_inline else self._thread.submit(threading.current_thread).result()
        self._runner = self._call(start)

    def run(self, plan: Plan, interrupt: Interrupt) -> list[Rows]:
        return self._call(lambda: self._runner.run(plan.trees, interrupt))

    def run_largest(self) -> None:
        self._call(lambda: self._runner.run_largest(Interrupt.for_trial()))

    def close(self) -> None:
        self._thread.shutdown()
        del self._runner

    def _call(self, work: Callable[[], T]) -> T:
        # A job that passes another starts on the lane's thread.
        if self._own_thread in (None, threading.current_thread()):
            return _without_frames(work)
        return self._thread.submit(_without_frames, work).result()


class Engine:
    def __init__(
        self,
        spec: RunnerSpec,
        device: Device,
        *,
        threads: int | None = None,
        lanes: int = 1,
        tunings: frozenset[str] = frozenset(),
    ) -> None:
        check_tunings(tunings, device.kind, lanes)
        self._device = device
        # Now, as the graph's file may be gone by the time it is needed.
        self._working_bytes = spec.working_bytes(device) if device.kind == "cpu" else None
        self.lanes, self.threads = lanes, threads or usable_cores()
        self.packed_tokens = spec.packed_tokens(device)
        self._idle: queue.SimpleQueue[Lane] = queue.SimpleQueue()
        self._load = partial(spec.load, device, self.threads, tunings)
        self._open()

    @contextmanager
    def lane(self) -> Iterator[Lane]:
        """Waits for an idle lane."""
        lane = self._idle.get()
        try:
            yield lane
        finally:
            self._idle.put(lane)

    @contextmanager
    def idle_lane(self) -> Iterator[Lane | None]:
        """None if all are busy."""
        lane = None
        try:
            with suppress(queue.Empty):
                lane = self._idle.get_nowait()
            yield lane
        finally:
            if lane:
                self._idle.put(lane)

    def run(self, plan: Plan) -> list[Rows]:
        with self.lane() as lane:
            return lane.run(plan, Interrupt())

    def warm_up(self) -> None:
        """Fails now if the device cannot serve the largest job.

        On a CPU that job takes many seconds, and differs from a small one only in its memory. So it is
        run only where the free memory is under a bound on what it needs.
        """
        if self._working_bytes and has_room(self.lanes * self._working_bytes, self._device):
            self.run(_SMALL_JOB)
        else:
            log.info("trying the largest job, to see that it fits in memory")
            self.run_largest()

    def run_largest(self) -> None:
        with ExitStack() as held:
            for _ in range(self.lanes):
                held.enter_context(self.lane()).run_largest()

    def reserve(self) -> None:
        """A GPU's arena grows by what each run lacks, and cannot join the pieces, so ever longer jobs
        would take more than twice what the largest needs. A card too small for that one may still run others.
        """
        try:
            self.run_largest()
        except ScoringError:
            # The trial's memory stays with the lane that took it, and would leave another with none.
            self.close()
            self._open()

    def close(self) -> None:
        for _ in range(self.lanes):
            self._idle.get().close()
        return_freed_memory()

    def _open(self) -> None:
        for lane in _without_frames(self._start_lanes):
            self._idle.put(lane)

    def _start_lanes(self) -> list[Lane]:
        start = self._load()
        return [Lane(start, bool(self.packed_tokens)) for _ in range(self.lanes)]


def _without_frames(work: Callable[[], T]) -> T:
    """An error's frames hold the session, and would keep its weights for as long as the error is kept."""
    try:
        return work()
    except NimbleError as error:
        link: BaseException | None = error
        while link:
            link = link.with_traceback(None).__context__
        raise error from error.__cause__


def check_tunings(tunings: frozenset[str], device: str, lanes: int) -> None:
    if tunings and device != "cuda":
        raise SettingsError("gpu_tuning: it applies to CUDA only, and the device is the CPU")
    if "cuda-graphs" in tunings and lanes > 1:
        raise SettingsError(
            "gpu_tuning: cuda-graphs needs one lane, as another's work would break a recording"
        )
