"""A model on a device: lanes that share its weights, each running one job at a time."""

import queue
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Literal, Protocol, TypeVar

from nimble_worker.core.errors import NimbleError, ScoringError, SettingsError
from nimble_worker.core.logs import log
from nimble_worker.engine.cpu import return_freed_memory, usable_cores
from nimble_worker.engine.decoder_runner import DecoderRunner
from nimble_worker.engine.devices import Device
from nimble_worker.engine.images import ImageEncoder, patches_a_token
from nimble_worker.engine.memory import has_room, run_bytes
from nimble_worker.engine.rows_runner import RowsRunner
from nimble_worker.engine.runtime import Runtime
from nimble_worker.engine.schedule import Limits
from nimble_worker.engine.session import Interrupt
from nimble_worker.engine.t5_runner import T5Runner
from nimble_worker.prompts.plan import Plan, Rows, Tokens, Tree
from nimble_worker.store.built import LoadableModel, VisionGraph

T = TypeVar("T")

_SMALL_JOB = Plan((Tree((0,) * 4, ((0, 0), (1, 0))),))


@dataclass(frozen=True)
class Graph:
    path: Path
    kind: Literal["decoder", "encoder-decoder", "rows"]
    max_tokens: int
    openings: Sequence[Tokens] = ()
    prefill_tokens: int | None = None
    vision: VisionGraph | None = None

    @classmethod
    def of(cls, model: LoadableModel) -> "Graph":
        longest, openings = model.layout.max_prompt_tokens, model.layout.openings
        return cls(model.graph_path, model.kind, longest, openings, model.prefill_tokens, model.vision)


class _Runner(Protocol):
    def run(self, trees: Sequence[Tree], interrupt: Interrupt) -> list[Rows]: ...

    def try_largest(self, interrupt: Interrupt) -> None: ...


class Lane:
    """It has a thread of its own, as ONNX Runtime keeps CUDA handles and recordings by thread."""

    def __init__(self, start: Callable[[], _Runner]) -> None:
        self._thread = ThreadPoolExecutor(1, "nimble-lane")
        self._runner = self._call(start)

    def run(self, plan: Plan, interrupt: Interrupt) -> list[Rows]:
        return self._call(lambda: self._runner.run(plan.trees, interrupt))

    def try_largest(self) -> None:
        self._call(lambda: self._runner.try_largest(Interrupt.for_trial()))

    def close(self) -> None:
        self._thread.shutdown()
        del self._runner

    def _call(self, work: Callable[[], T]) -> T:
        return self._thread.submit(_without_frames, work).result()


class Engine:
    def __init__(
        self,
        graph: Graph,
        device: Device,
        *,
        threads: int | None = None,
        lanes: int = 1,
        tunings: frozenset[str] = frozenset(),
    ) -> None:
        check_tunings(tunings, device.kind, lanes)
        self._graph, self._device = graph, device
        self.lanes, self.threads = lanes, threads or usable_cores()
        self._idle: queue.SimpleQueue[Lane] = queue.SimpleQueue()
        self._start = partial(_start_lanes, graph, device, self.threads, lanes, tunings)
        self._open()

    @contextmanager
    def lane(self) -> Iterator[Lane]:
        """Waits for an idle lane."""
        lane = self._idle.get()
        try:
            yield lane
        finally:
            self._idle.put(lane)

    def run(self, plan: Plan) -> list[Rows]:
        with self.lane() as lane:
            return lane.run(plan, Interrupt())

    def warm_up(self) -> None:
        """Fails now if the device cannot serve the largest job.

        On a CPU that job takes many seconds, and differs from a small one only in its memory. So it is
        run only where the free memory is under a bound on what it needs.
        """
        is_bounded = self._device.kind == "cpu" and self._graph.kind != "rows"
        if is_bounded and has_room(self.lanes * largest_job_bytes(self._graph, self._device), self._device):
            self.run(_SMALL_JOB)
        else:
            log.info("trying the largest job, to see that it fits in memory")
            self.try_largest()

    def try_largest(self) -> None:
        with ExitStack() as held:
            for _ in range(self.lanes):
                held.enter_context(self.lane()).try_largest()

    def reserve(self) -> None:
        """A GPU's arena grows by what each run lacks, and cannot join the pieces, so ever longer jobs
        would take more than twice what the largest needs. A card too small for that one may still run others.
        """
        try:
            self.try_largest()
        except ScoringError:
            # The trial's memory stays with the lane that took it, and would leave another with none.
            self.close()
            self._open()

    def close(self) -> None:
        for _ in range(self.lanes):
            self._idle.get().close()
        return_freed_memory()

    def _open(self) -> None:
        for lane in _without_frames(self._start):
            self._idle.put(lane)


def _start_lanes(
    graph: Graph, device: Device, threads: int, count: int, tunings: frozenset[str]
) -> list[Lane]:
    replays = "cuda-graphs" in tunings and graph.kind == "decoder"
    runtime = Runtime(graph.path, device, threads, foreign=graph.kind == "rows", replays=replays)
    tower = Runtime(graph.vision.path, device, threads, tower=True) if graph.vision else None
    return [Lane(partial(_start_runner, runtime, tower, graph, tunings)) for _ in range(count)]


def _start_runner(runtime: Runtime, tower: Runtime | None, graph: Graph, tunings: frozenset[str]) -> _Runner:
    session = runtime.session()
    if graph.kind == "rows":
        return RowsRunner(session, graph.max_tokens)
    if graph.kind == "encoder-decoder":
        return T5Runner(session, graph.max_tokens)
    limits, paged = _limits_of(graph, runtime.device, tunings), runtime.device.kind == "cuda"
    images = ImageEncoder(tower.session(), graph.vision.most_tokens) if tower and graph.vision else None
    return DecoderRunner(
        session, graph.openings, graph.max_tokens, limits, paged=paged, replays=runtime.replays, images=images
    )


def _limits_of(graph: Graph, device: Device, tunings: frozenset[str]) -> Limits:
    limits = limits_for(device, tunings)
    if graph.prefill_tokens:
        return replace(limits, prefix_tokens=max(limits.block, limits.whole_blocks(graph.prefill_tokens)))
    return limits


def largest_job_bytes(graph: Graph, device: Device) -> int:
    """A bound on the working memory of one lane, for a graph that we built for a CPU."""
    longest = graph.max_tokens
    if graph.kind == "encoder-decoder":
        return run_bytes(graph.path, rows=longest, queries=longest, keys=longest)
    limits = _limits_of(graph, device, frozenset())
    prefix, branches = min(longest, limits.prefix_tokens), limits.branch_tokens
    needed = run_bytes(
        graph.path,
        rows=prefix + branches,
        queries=branches,
        keys=longest + branches,
        branches=limits.branches,
    )
    if graph.vision:
        patches = graph.vision.most_tokens * patches_a_token(graph.vision.path)
        needed += run_bytes(graph.vision.path, rows=patches, queries=patches, keys=patches)
    return needed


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


def limits_for(device: Device, tunings: frozenset[str]) -> Limits:
    if device.kind == "cpu":
        # No part is then one token long: attention splits such a query's sum by the thread count.
        return Limits(block=2, prefix_tokens=2048)
    return Limits(
        # PagedAttention takes its flash kernel only with large blocks; how large depends on the heads.
        block=256 if "blocks-256" in tunings else 64 if "blocks-64" in tunings else 16,
        prefix_tokens=8192,
        # GatedDeltaNet's fast kernel needs a mean of 32 tokens; recordings need few distinct shapes.
        branch_multiple=32 if tunings & {"long-branches", "cuda-graphs"} else 1,
    )
