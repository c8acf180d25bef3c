"""All that the rest of the package may ask of an architecture."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Literal, Self, TypeVar

from onnx import GraphProto
from pydantic import BaseModel, model_validator

from nimble_worker.checkpoints.files import read_json_object
from nimble_worker.checkpoints.sources import Source
from nimble_worker.checkpoints.tensors import Checkpoint
from nimble_worker.core.errors import CorruptModelError, SettingsError
from nimble_worker.engine.runner import RunnerSpec
from nimble_worker.graph.builder import Device, GraphBuilder, Precision, Target
from nimble_worker.prompts.plan import Layout, Plan, Tokenizer, Tokens

GRAPH_FILE = "graph.onnx"
VISION_GRAPH_FILE, VISION_WEIGHTS_FILE = "vision.onnx", "vision.bin"

# A property of the model, not of free memory, which would make the bits depend on the machine.
_MOST_PARAMETERS_IN_FP32 = 2 * 10**9

_Contract = TypeVar("_Contract", bound=BaseModel)


@dataclass(frozen=True)
class ModelFiles:
    """`adapters` are merged in order. The first `pinned` of all the sources are a built-in model's own."""

    weights: Source
    adapters: tuple[Source, ...] = ()
    pinned: int = 0

    @property
    def sources(self) -> tuple[Source, ...]:
        return (self.weights, *self.adapters)

    def find(self, name: str) -> Path | None:
        """An adapter that ships a file was trained with it, so the last source that has one wins."""
        return next(filter(None, (source.find(name) for source in reversed(self.sources))), None)

    def json(self, name: str) -> dict[str, Any]:
        """Empty if there is no such file."""
        path = self.find(name)
        return read_json_object(path) if path else {}


@dataclass(frozen=True)
class Description:
    """What a built model keeps of its checkpoint's small files. `contract` is stored as contract.json."""

    layout: str
    max_prompt_tokens: int
    contract: BaseModel | None = None
    # The built-in model whose tokenizer it was trained with, if its adapters ship none.
    tokenizer_of: str | None = None

    def required_contract(self, kind: type[_Contract]) -> _Contract:
        if not isinstance(self.contract, kind):
            raise CorruptModelError(
                "the manifest has no hash for contract.json; copy or pull the model again"
            )
        return self.contract


class Family(BaseModel, ABC):
    """An instance is a checkpoint's config.json. A built folder has none, so the class alone opens one.

    A field that takes a `Literal` is a setting that changes the arithmetic: other values are refused.
    """

    model_types: ClassVar[tuple[str, ...]]
    # The classes of transformers whose arithmetic this is.
    model_classes: ClassVar[tuple[str, ...]]
    # Each layout, the default first, with the type of its contract.
    contracts: ClassVar[Mapping[str, type[BaseModel] | None]]
    # What a built folder must hold besides a graph, its weights and a tokenizer.
    extra_files: ClassVar[tuple[str, ...]] = ()
    has_tokenizer: ClassVar[bool] = True

    model_type: str
    architectures: list[str] | None = None

    @model_validator(mode="after")
    def _is_a_known_class(self) -> Self:
        """Under the same model_type, a reward model or an embedding model has weights that would load."""
        known = {name.lower() for name in self.model_classes}
        if self.architectures and known.isdisjoint(name.lower() for name in self.architectures):
            raise ValueError(
                f"architectures: {self.architectures[0]!a} is not {' or '.join(self.model_classes)}"
            )
        return self

    @property
    def layouts(self) -> tuple[str, ...]:
        return tuple(self.contracts)

    @property
    @abstractmethod
    def rough_parameters(self) -> int: ...

    def target(
        self, device: Device, precision: Precision | Literal["auto"], tunings: Sequence[str]
    ) -> Target:
        if device == "cuda" and precision == "w8a8":
            raise SettingsError("precision: w8a8 runs on a CPU only; on CUDA, int8 has the small weights")
        if precision == "auto":
            precision = "fp32" if self._runs_in_fp32(device) else "fp16"
        return Target(device, precision, tuple(tunings))

    def _runs_in_fp32(self, device: Device) -> bool:
        return device == "cpu" and self.rough_parameters <= _MOST_PARAMETERS_IN_FP32

    @abstractmethod
    def describe(self, files: ModelFiles, layout: str) -> Description:
        """Refuses a checkpoint that would load and answer wrongly. It reads no weights."""

    def described_as(self, description: Description) -> Self:
        """For a family whose graphs depend on more than config.json."""
        return self

    def made_tokenizer(self, files: ModelFiles) -> bytes | None:
        """A tokenizer.json, where the checkpoint has only older files."""
        return None

    @abstractmethod
    def graphs(
        self, checkpoint: Checkpoint, target: Target, code_ids: Sequence[int], max_tokens: int
    ) -> dict[str, GraphBuilder]:
        """Each graph, by the name of its file."""

    @classmethod
    @abstractmethod
    def layout(cls, description: Description, tokenizer: Tokenizer) -> Layout: ...

    @classmethod
    @abstractmethod
    def runner_spec(
        cls, folder: Path, description: Description, cached_prefixes: Sequence[Tokens]
    ) -> RunnerSpec: ...

    @classmethod
    @abstractmethod
    def miniature(cls, graphs: Sequence[GraphProto]) -> dict[str, Any] | None:
        """For the known-answer test: the config of a tiny model with the operators of these CUDA graphs.

        None if this family's layers cannot stand in for theirs.
        """

    @abstractmethod
    def trial_plan(self, block: int) -> Plan:
        """A job for that tiny model. `block` is the attention cache's, in tokens."""
