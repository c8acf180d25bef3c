"""A built model: a folder with a graph, its weights, any tokenizer, and a manifest written last."""

import hashlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from pydantic import BaseModel, PositiveFloat, PositiveInt

from nimble_worker.checkpoints.files import (
    OnProgress,
    Stamp,
    read_json_object,
    read_validated,
    sha256_of,
    stamps_of,
    unchanged,
)
from nimble_worker.core.calibration import Calibration
from nimble_worker.core.errors import CorruptModelError, ModelError
from nimble_worker.core.job import Question
from nimble_worker.core.result import Fingerprint
from nimble_worker.engine.runner import RunnerSpec
from nimble_worker.families.family import GRAPH_FILE, VISION_GRAPH_FILE, VISION_WEIGHTS_FILE, Description
from nimble_worker.families.registry import family_named, first_release_type
from nimble_worker.graph.builder import Device, Precision
from nimble_worker.graph.weights_file import WEIGHTS_FILE
from nimble_worker.prompts.plan import Head, Layout, Tokenizer, Tokens
from nimble_worker.prompts.tokenizer import FileTokenizer
from nimble_worker.tasks.folder import questions_digest

MANIFEST_FILE = "nimble-worker.json"
TOKENIZER_FILE = "tokenizer.json"
CONTRACT_FILE = "contract.json"
CALIBRATION_FILE = "calibration.json"
FORMAT = 1
DIGEST_CHARACTERS = 16


class StoredFile(BaseModel):
    size: int
    sha256: str

    @classmethod
    def of(cls, path: Path) -> "StoredFile":
        return cls(size=path.stat().st_size, sha256=sha256_of(path))


class Manifest(BaseModel):
    format: int = FORMAT
    name: str
    sources: list[str]
    model_type: str | None = None
    layout: str
    device: Device
    precision: Precision
    tunings: list[str]
    temperature: PositiveFloat
    max_prompt_tokens: PositiveInt
    graph: StoredFile
    weights: StoredFile
    tokenizer: StoredFile | None = None
    # A layout's own, and those of a model that takes images.
    contract: StoredFile | None = None
    vision_graph: StoredFile | None = None
    vision_weights: StoredFile | None = None
    # Of an encoder's own files, so alike in all its builds. A trained head is tied to it.
    checkpoint_sha256: str | None = None
    # The one that `pull --output` was given.
    calibration: StoredFile | None = None
    # Not stored: the files as they were when they had these hashes.
    _stamps: Mapping[Path, Stamp] = {}

    def stamped(self, folder: Path) -> "Manifest":
        self._stamps = stamps_of(folder / name for name in self.files)
        return self

    @property
    def stamps(self) -> Mapping[Path, Stamp]:
        return self._stamps

    @property
    def files(self) -> dict[str, StoredFile]:
        named = {
            GRAPH_FILE: self.graph,
            TOKENIZER_FILE: self.tokenizer,
            CONTRACT_FILE: self.contract,
            CALIBRATION_FILE: self.calibration,
            VISION_GRAPH_FILE: self.vision_graph,
            VISION_WEIGHTS_FILE: self.vision_weights,
            WEIGHTS_FILE: self.weights,
        }
        return {name: stored for name, stored in named.items() if stored}


@dataclass(frozen=True)
class LoadableModel:
    """All that the engine and a classifier need of a model, whoever built it."""

    name: str
    spec: RunnerSpec
    precision: str
    layout: Layout
    own_calibration: Calibration
    graph_digest: str
    weights_digest: str
    tokenizer_digest: str
    checkpoint_digest: str | None = None
    stamps: Mapping[Path, Stamp] = field(default_factory=dict)
    # What a task, or a calibration file, puts on top of it.
    task_questions: tuple[Question, ...] = ()
    head: Head | None = None
    fit: Calibration | None = None

    @property
    def questions(self) -> tuple[Question, ...]:
        return self.task_questions or self.layout.questions

    @property
    def reads_questions(self) -> bool:
        return not (self.head or self.layout.questions)

    @property
    def key(self) -> str:
        """Models with one key run on the same engine, whatever is on top."""
        layout = self.layout
        parts = (self.graph_digest, self.weights_digest, self.tokenizer_digest, layout.version)
        return hashlib.sha256(repr((*parts, layout.max_prompt_tokens)).encode()).hexdigest()[
            :DIGEST_CHARACTERS
        ]

    @cached_property
    def calibration(self) -> Calibration:
        if self.fit is None:
            return self.own_calibration
        whole = self.fit.over(self.own_calibration)
        if not self.reads_questions:
            return replace(whole, reads="no question")
        return replace(whole, reads="each question" if self.layout.isolates_questions else "the set")

    def fingerprint(self, device: str, runtime: str = "", tunings: Iterable[str] = ()) -> Fingerprint:
        """`tunings` are those that act at run time."""
        short = slice(DIGEST_CHARACTERS)
        return Fingerprint(
            weights=self.weights_digest[short],
            tokenizer=self.tokenizer_digest[short],
            layout=self.layout.version,
            calibration=self.calibration.digest[short],
            precision=self.precision,
            graph="+".join([self.graph_digest[short], *sorted(tunings)]),
            runtime=runtime,
            device=device,
            head=self.head.digest[short] if self.head else None,
            task=questions_digest(self.task_questions)[short] if self.task_questions else None,
        )


class _NoTokenizer:
    unknown_id = None

    def frame(self, pair: bool) -> tuple[Tokens, ...]:
        return ()

    def encode(self, text: str) -> Tokens:
        raise ModelError("this model has no tokenizer")

    encode_template = encode


def open_tokenizer(path: Path | bytes | None) -> Tokenizer:
    """An image encoder has none."""
    return FileTokenizer(path) if path else _NoTokenizer()


def read_manifest(folder: Path) -> Manifest:
    path = folder / MANIFEST_FILE
    document = read_json_object(path)
    if document.get("format") != FORMAT:
        raise ModelError(f"{path} has the format {document.get('format')}, and this release reads {FORMAT}")
    return read_validated(Manifest, path)


def write_manifest(folder: Path, manifest: Manifest) -> None:
    text = manifest.model_dump_json(indent=2, exclude_none=True)
    (folder / MANIFEST_FILE).write_text(text + "\n", encoding="utf-8")


def check_files(folder: Path, on_progress: OnProgress) -> Manifest:
    """Hashed whole: damaged weights would give other answers under the same fingerprint."""
    manifest = read_manifest(folder).stamped(folder)
    for name, expected in manifest.files.items():
        path = folder / name
        if not path.is_file() or path.stat().st_size != expected.size:
            raise CorruptModelError(f"{path} is missing or cut short; it should have {expected.size} bytes")
        if sha256_of(path, on_progress) != expected.sha256:
            raise CorruptModelError(f"{path} has changed since it was built; copy or pull it again")
    return manifest


def open_built(folder: Path, manifest: Manifest) -> LoadableModel:
    at = folder / MANIFEST_FILE
    model_type = manifest.model_type or first_release_type(manifest.layout, bool(manifest.vision_graph))
    family = family_named(model_type, str(at))
    if manifest.layout not in family.contracts:
        raise ModelError(f"{at}: the layout {manifest.layout!a} is not one of {', '.join(family.contracts)}")
    needed = (*family.extra_files, *[TOKENIZER_FILE] * family.has_tokenizer)
    if missing := [name for name in needed if name not in manifest.files]:
        raise CorruptModelError(f"{at} has no hash for {missing[0]}; copy or pull it again")
    shape = family.contracts[manifest.layout]
    with unchanged(manifest.stamps):
        contract = read_validated(shape, folder / CONTRACT_FILE) if shape and manifest.contract else None
        tokenizer = open_tokenizer(folder / TOKENIZER_FILE if manifest.tokenizer else None)
    description = Description(manifest.layout, manifest.max_prompt_tokens, contract)
    layout = family.layout(description, tokenizer)
    return LoadableModel(
        name=manifest.name,
        spec=family.runner_spec(folder, description, layout.cached_prefixes),
        precision=manifest.precision,
        layout=layout,
        own_calibration=Calibration.uniform(manifest.temperature),
        # The contract says where the prefill is cut, which decides the order of sums.
        graph_digest=_digest(manifest.graph, manifest.vision_graph, manifest.contract),
        weights_digest=_digest(manifest.weights, manifest.vision_weights),
        tokenizer_digest=manifest.tokenizer.sha256 if manifest.tokenizer else "none",
        checkpoint_digest=manifest.checkpoint_sha256,
        stamps=manifest.stamps,
    )


def _digest(*files: StoredFile | None) -> str:
    """A lone file keeps its own."""
    first, *more = (stored.sha256 for stored in files if stored)
    return hashlib.sha256("".join([first, *more]).encode()).hexdigest() if more else first
