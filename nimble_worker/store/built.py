"""A built model: a folder with a graph, its weights, a tokenizer, and a manifest written last."""

import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, PositiveFloat, PositiveInt

from nimble_worker.checkpoints.files import OnProgress, read_json_object, read_validated, sha256_of
from nimble_worker.core.calibration import Calibration
from nimble_worker.core.errors import CorruptModelError, ModelError
from nimble_worker.families.lfm2.contract import Lfm2Contract, chat_layout
from nimble_worker.families.lfm2.vision_tower import VISION_WEIGHTS_FILE
from nimble_worker.families.registry import LayoutName
from nimble_worker.graph.builder import Device, Precision
from nimble_worker.graph.weights_file import WEIGHTS_FILE
from nimble_worker.prompts.labels import LabelsLayout
from nimble_worker.prompts.nimble import NimbleLayout
from nimble_worker.prompts.plan import Layout
from nimble_worker.prompts.tokenizer import FileTokenizer

MANIFEST_FILE = "nimble-worker.json"
GRAPH_FILE = "graph.onnx"
TOKENIZER_FILE = "tokenizer.json"
CONTRACT_FILE = "contract.json"
VISION_GRAPH_FILE = "vision.onnx"
FORMAT = 1


class StoredFile(BaseModel):
    size: int
    sha256: str


class Manifest(BaseModel):
    format: int = FORMAT
    name: str
    sources: list[str]
    layout: LayoutName
    device: Device
    precision: Precision
    tunings: list[str]
    temperature: PositiveFloat
    max_prompt_tokens: PositiveInt
    graph: StoredFile
    weights: StoredFile
    tokenizer: StoredFile
    # The chat layout's, and those of a model that takes images.
    contract: StoredFile | None = None
    vision_graph: StoredFile | None = None
    vision_weights: StoredFile | None = None

    @property
    def files(self) -> dict[str, StoredFile]:
        named = {
            GRAPH_FILE: self.graph,
            TOKENIZER_FILE: self.tokenizer,
            CONTRACT_FILE: self.contract,
            VISION_GRAPH_FILE: self.vision_graph,
            VISION_WEIGHTS_FILE: self.vision_weights,
            WEIGHTS_FILE: self.weights,
        }
        return {name: stored for name, stored in named.items() if stored}


@dataclass(frozen=True)
class VisionGraph:
    """`most_tokens` is what the largest tile becomes."""

    path: Path
    most_tokens: int

    @classmethod
    def of(cls, folder: Path, contract: Lfm2Contract) -> "VisionGraph | None":
        if contract.sight is None:
            return None
        tiling = contract.sight.tiling
        return cls(folder / VISION_GRAPH_FILE, tiling.max_num_patches // tiling.downsample_factor**2)


@dataclass(frozen=True)
class LoadableModel:
    """All that the engine and a classifier need of a model, whoever built it."""

    name: str
    graph_path: Path
    kind: Literal["decoder", "encoder-decoder", "rows"]
    precision: str
    layout: Layout
    calibration: Calibration
    graph_digest: str
    weights_digest: str
    tokenizer_digest: str
    prefill_tokens: int | None = None
    vision: VisionGraph | None = None


def read_manifest(folder: Path) -> Manifest:
    path = folder / MANIFEST_FILE
    document = read_json_object(path)
    if document.get("format") != FORMAT:
        raise ModelError(f"{path} has the format {document.get('format')}, and this release reads {FORMAT}")
    return read_validated(Manifest, path)


def check_files(folder: Path, on_progress: OnProgress) -> Manifest:
    """Hashed whole: damaged weights would give other answers under the same fingerprint."""
    manifest = read_manifest(folder)
    for name, expected in manifest.files.items():
        path = folder / name
        if not path.is_file() or path.stat().st_size != expected.size:
            raise CorruptModelError(f"{path} is missing or cut short; it should have {expected.size} bytes")
        if sha256_of(path, on_progress) != expected.sha256:
            raise CorruptModelError(f"{path} has changed since it was built; copy or pull it again")
    return manifest


def open_built(folder: Path, manifest: Manifest) -> LoadableModel:
    tokenizer = FileTokenizer(folder / TOKENIZER_FILE)
    contract = _read_contract(folder, manifest) if manifest.layout == "chat" else None
    layout: Layout
    if contract:
        layout = chat_layout(contract, tokenizer)
    elif manifest.layout == "nimble":
        layout = NimbleLayout(tokenizer, None, manifest.max_prompt_tokens)
    else:
        layout = LabelsLayout(tokenizer)
    return LoadableModel(
        name=manifest.name,
        graph_path=folder / GRAPH_FILE,
        kind="encoder-decoder" if manifest.layout == "labels" else "decoder",
        precision=manifest.precision,
        layout=layout,
        calibration=Calibration.uniform(manifest.temperature),
        # The contract says where the prefill is cut, which decides the order of sums.
        graph_digest=_digest(manifest.graph, manifest.vision_graph, manifest.contract),
        weights_digest=_digest(manifest.weights, manifest.vision_weights),
        tokenizer_digest=manifest.tokenizer.sha256,
        prefill_tokens=contract.prefill_length if contract else None,
        vision=VisionGraph.of(folder, contract) if contract else None,
    )


def _read_contract(folder: Path, manifest: Manifest) -> Lfm2Contract:
    contract = read_validated(Lfm2Contract, folder / CONTRACT_FILE)
    for name in (CONTRACT_FILE, *((VISION_GRAPH_FILE, VISION_WEIGHTS_FILE) if contract.sight else ())):
        if name not in manifest.files:
            raise CorruptModelError(f"{folder / MANIFEST_FILE} has no hash for {name}; copy or pull it again")
    return contract


def _digest(*files: StoredFile | None) -> str:
    """A lone file keeps its own."""
    first, *more = (stored.sha256 for stored in files if stored)
    return hashlib.sha256("".join([first, *more]).encode()).hexdigest() if more else first
