"""A built model: a folder with a graph, its weights, a tokenizer, and a manifest written last."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, PositiveFloat, PositiveInt

from nimble_worker.decisions.calibration import Calibration
from nimble_worker.decisions.errors import CorruptModelError, ModelError
from nimble_worker.graphs.builder import Device, Precision
from nimble_worker.graphs.weights_file import WEIGHTS_FILE
from nimble_worker.layouts.labels import LabelsLayout
from nimble_worker.layouts.nimble import NimbleLayout
from nimble_worker.layouts.plan import Layout
from nimble_worker.models.files import OnProgress, read_json_object, read_validated, sha256_of
from nimble_worker.models.tokenizer import FileTokenizer

MANIFEST_FILE = "nimble-worker.json"
GRAPH_FILE = "graph.onnx"
TOKENIZER_FILE = "tokenizer.json"
FORMAT = 1


class StoredFile(BaseModel):
    size: int
    sha256: str


class Manifest(BaseModel):
    format: int = FORMAT
    name: str
    sources: list[str]
    layout: Literal["nimble", "labels"]
    device: Device
    precision: Precision
    tunings: list[str]
    temperature: PositiveFloat
    max_prompt_tokens: PositiveInt
    graph: StoredFile
    weights: StoredFile
    tokenizer: StoredFile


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


def read_manifest(folder: Path) -> Manifest:
    path = folder / MANIFEST_FILE
    document = read_json_object(path)
    if document.get("format") != FORMAT:
        raise ModelError(f"{path} has the format {document.get('format')}, and this release reads {FORMAT}")
    return read_validated(Manifest, path)


def check_files(folder: Path, on_progress: OnProgress) -> Manifest:
    """Hashed whole: damaged weights would give other answers under the same fingerprint."""
    manifest = read_manifest(folder)
    stored = {GRAPH_FILE: manifest.graph, TOKENIZER_FILE: manifest.tokenizer, WEIGHTS_FILE: manifest.weights}
    for name, expected in stored.items():
        path = folder / name
        if not path.is_file() or path.stat().st_size != expected.size:
            raise CorruptModelError(f"{path} is missing or cut short; it should have {expected.size} bytes")
        if sha256_of(path, on_progress) != expected.sha256:
            raise CorruptModelError(f"{path} has changed since it was built; copy or pull it again")
    return manifest


def open_built(folder: Path, manifest: Manifest) -> LoadableModel:
    tokenizer = FileTokenizer(folder / TOKENIZER_FILE)
    is_decoder = manifest.layout == "nimble"
    return LoadableModel(
        name=manifest.name,
        graph_path=folder / GRAPH_FILE,
        kind="decoder" if is_decoder else "encoder-decoder",
        precision=manifest.precision,
        layout=NimbleLayout(tokenizer, None, manifest.max_prompt_tokens)
        if is_decoder
        else LabelsLayout(tokenizer),
        calibration=Calibration.uniform(manifest.temperature),
        graph_digest=manifest.graph.sha256,
        weights_digest=manifest.weights.sha256,
        tokenizer_digest=manifest.tokenizer.sha256,
    )
