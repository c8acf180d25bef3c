"""What the engine needs of any model: how to load its graphs, and how to run trees on them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, Protocol

from nimble_worker.engine.devices import Device
from nimble_worker.engine.session import Interrupt
from nimble_worker.prompts.plan import Plan, Rows, Tree


class Runner(Protocol):
    """One lane's own. One thread at a time calls it."""

    def run(self, trees: Sequence[Tree], interrupt: Interrupt) -> list[Rows]: ...

    def run_largest(self, interrupt: Interrupt) -> None:
        """Takes as much memory as any job can."""


@dataclass(frozen=True)
class RunnerSpec(ABC):
    path: Path
    max_tokens: int

    # A graph that we did not build: its shapes bound nothing, and its products are not marked.
    is_foreign: ClassVar[bool] = False

    @property
    def graph_paths(self) -> list[Path]:
        return [self.path]

    @abstractmethod
    def load(self, device: Device, threads: int, tunings: frozenset[str]) -> Callable[[], Runner]:
        """Loads the weights once. Each lane calls the result, on its own thread."""

    def working_bytes(self, device: Device) -> int | None:
        """A bound on one lane's working memory on a CPU, if one is known."""
        return None

    def packed_tokens(self, device: Device) -> int:
        """How many tokens of different jobs fill a call of `run`. 0 where company would move a job's bits."""
        return 0

    def product_rows(self, plan: Plan) -> list[dict[str, int]]:
        """For the benchmark's floor: in each run, the rows of each of `GraphBuilder.rows`' groups."""
        return [{"all": Plan((tree,)).token_count} for tree in plan.trees]
