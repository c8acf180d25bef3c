"""An Ollaya bundle: someone else's graph, run a row per question by the contract beside it."""

import hashlib
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, Field, PositiveFloat

from nimble_worker.checkpoints.files import OnProgress, read_validated, sha256_of, stamps_of
from nimble_worker.checkpoints.sources import FolderSource, require
from nimble_worker.core.calibration import Calibration
from nimble_worker.core.errors import CorruptModelError, ModelError
from nimble_worker.core.logs import log
from nimble_worker.engine.rows_runner import ROW_MULTIPLE, RowsSpec
from nimble_worker.graph.inspection import read_graph
from nimble_worker.prompts.nimble import Contract, NimbleLayout
from nimble_worker.prompts.tokenizer import FileTokenizer
from nimble_worker.store.built import TOKENIZER_FILE, LoadableModel
from nimble_worker.store.cards import find_card

DECISION_FILE, BUNDLE_GRAPH_FILE = "decision.json", "model.onnx"


class _Tensors(BaseModel):
    seq_multiple: Literal[64]


class _Upstream(BaseModel):
    repo: str = ""
    revision: str = ""
    base: str = ""


class _Decision(Contract):
    contract: _Tensors
    upstream: _Upstream = _Upstream()
    precision: str = "as exported"


class _Temperatures(BaseModel):
    temperature: tuple[PositiveFloat, PositiveFloat, PositiveFloat] = (1.0, 1.0, 1.0)
    temperature_by_options: dict[
        Annotated[str, Field(pattern=r"^(choice|score|noul):(2|3-5|6-10|11\+)$")], PositiveFloat
    ] = {}
    temperature_range: tuple[PositiveFloat, PositiveFloat] = (0.5, 5.0)


def open_bundle(folder: Path, on_progress: OnProgress) -> LoadableModel:
    source = FolderSource(folder)
    decision = read_validated(_Decision, require(source, DECISION_FILE))
    graph_path = require(source, BUNDLE_GRAPH_FILE)
    tokenizer = FileTokenizer(require(source, TOKENIZER_FILE))
    layout = NimbleLayout(
        tokenizer, Contract.model_validate(decision.model_dump()), row_multiple=ROW_MULTIPLE
    )
    if list(layout.code_ids) != decision.codes.ids[: len(layout.code_ids)]:
        raise CorruptModelError(
            f"{folder}: the tokenizer gives the codes other ids than {DECISION_FILE} lists"
        )
    _mention_native_path(decision.upstream)
    stamps = stamps_of([graph_path])
    graph_digest, data_files = sha256_of(graph_path), _external_files(graph_path)
    stamps |= stamps_of(data_files)
    digests = [sha256_of(path, on_progress) for path in data_files] or [graph_digest]
    return LoadableModel(
        name=folder.name,
        spec=RowsSpec(graph_path, layout.max_prompt_tokens),
        precision=f"bundle: {decision.precision}",
        layout=layout,
        own_calibration=bundle_calibration(source.find("calibration.json")),
        graph_digest=graph_digest,
        weights_digest=hashlib.sha256("".join(digests).encode()).hexdigest(),
        tokenizer_digest=tokenizer.digest,
        stamps=stamps,
    )


def bundle_calibration(path: Path | None) -> Calibration:
    stored = read_validated(_Temperatures, path) if path else _Temperatures()
    by_kind = dict(zip(("choice", "score", "noul"), stored.temperature, strict=True))
    lowest, highest = stored.temperature_range
    given = by_kind | stored.temperature_by_options
    return Calibration({key: min(highest, max(lowest, value)) for key, value in given.items()})


def _external_files(graph_path: Path) -> list[Path]:
    graph = read_graph(graph_path).graph
    inputs = {value.name for value in graph.input} - {tensor.name for tensor in graph.initializer}
    if inputs != {"input_ids", "last_pos"} or "cand_logits" not in {value.name for value in graph.output}:
        raise ModelError(
            f"{graph_path} must take input_ids and last_pos and give cand_logits; it takes {sorted(inputs)}"
        )
    names = {
        entry.value
        for tensor in graph.initializer
        for entry in tensor.external_data
        if entry.key == "location"
    }
    for name in names:
        if Path(name).is_absolute() or ".." in Path(name).parts:
            raise CorruptModelError(f"{graph_path} names the data file {name}, which is outside its folder")
    return [require(FolderSource(graph_path.parent), name) for name in sorted(names)]


def _mention_native_path(upstream: _Upstream) -> None:
    card = find_card(upstream.repo)
    if card and card.home.revision == upstream.revision:
        flags = f"--model {card.name}"
    elif upstream.repo and upstream.base:
        flags = f"--model {upstream.base} --adapter {upstream.repo}"
    else:
        return
    log.info("this bundle repeats the prompt for each question; the native path computes it once", use=flags)
