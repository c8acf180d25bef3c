"""Follows a recipe: reads the checkpoint, merges its adapters, and writes a built model's files."""

import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path

from nimble_worker.checkpoints.files import OnProgress, read_json_object, sha256_of
from nimble_worker.checkpoints.lora import MergedCheckpoint
from nimble_worker.checkpoints.sources import FolderSource, require, weight_files
from nimble_worker.checkpoints.tensors import Checkpoint, SafetensorsCheckpoint
from nimble_worker.core.errors import ModelError
from nimble_worker.core.logs import log
from nimble_worker.core.scorer import Progress
from nimble_worker.families.lfm2.config import Lfm2VlConfig
from nimble_worker.families.lfm2.vision_tower import VISION_WEIGHTS_FILE, build_vision_tower
from nimble_worker.families.registry import Architecture, layout_of
from nimble_worker.families.t5.graph import T5Config, build_t5
from nimble_worker.families.t5.packed_graph import build_packed_t5
from nimble_worker.graph.builder import GraphBuilder, Target
from nimble_worker.graph.decoder import build_decoder
from nimble_worker.graph.weights_file import WEIGHTS_FILE
from nimble_worker.prompts.labels import LabelsLayout
from nimble_worker.prompts.nimble import NimbleLayout
from nimble_worker.prompts.tokenizer import FileTokenizer
from nimble_worker.store.built import (
    CONTRACT_FILE,
    GRAPH_FILE,
    MANIFEST_FILE,
    TOKENIZER_FILE,
    VISION_GRAPH_FILE,
    Manifest,
    StoredFile,
)
from nimble_worker.store.recipe import ADAPTER_CONFIG, Recipe


def build_model(recipe: Recipe, target: Target, folder: Path, on_progress: OnProgress) -> None:
    # The small files come first, so that a fault in them costs no long download.
    shutil.copyfile(recipe.tokenizer_file(), folder / TOKENIZER_FILE)
    code_ids, max_tokens = _read_layout(recipe, folder / TOKENIZER_FILE)
    temperature = recipe.temperature()
    adapters = [
        (
            SafetensorsCheckpoint([require(a, "adapter_model.safetensors")]),
            read_json_object(require(a, ADAPTER_CONFIG)),
        )
        for a in recipe.adapters
    ]
    checkpoint: Checkpoint = SafetensorsCheckpoint(weight_files(recipe.weights))
    merges = []
    for factors, config in adapters:
        checkpoint = MergedCheckpoint(checkpoint, factors, config)
        merges.append(checkpoint)
    graphs = graphs_for(recipe.architecture, checkpoint, target, code_ids, max_tokens)
    for merge in merges:
        merge.check_all_merged()
    stored = write_graphs(graphs, folder, recipe.name, on_progress)
    if recipe.contract:
        (folder / CONTRACT_FILE).write_bytes(f"{recipe.contract.model_dump_json(indent=2)}\n".encode())
        stored[CONTRACT_FILE] = _stored(folder / CONTRACT_FILE)
    manifest = Manifest(
        name=recipe.name,
        sources=[
            source.folder.name if isinstance(source, FolderSource) else source.identity()
            for source in (recipe.weights, *recipe.adapters)
        ],
        layout=layout_of(recipe.architecture),
        device=target.device,
        precision=target.precision,
        tunings=list(target.tunings),
        temperature=temperature,
        max_prompt_tokens=max_tokens,
        graph=stored[GRAPH_FILE],
        weights=stored[WEIGHTS_FILE],
        tokenizer=_stored(folder / TOKENIZER_FILE),
        contract=stored.get(CONTRACT_FILE),
        vision_graph=stored.get(VISION_GRAPH_FILE),
        vision_weights=stored.get(VISION_WEIGHTS_FILE),
    )
    text = manifest.model_dump_json(indent=2, exclude_none=True)
    (folder / MANIFEST_FILE).write_text(text + "\n", encoding="utf-8")


def graphs_for(
    architecture: Architecture,
    checkpoint: Checkpoint,
    target: Target,
    code_ids: Sequence[int],
    max_tokens: int,
) -> dict[str, GraphBuilder]:
    """Each of a model's graphs, by the name of its file."""
    graphs = {GRAPH_FILE: graph_for(architecture, checkpoint, target, code_ids, max_tokens)}
    if isinstance(architecture, Lfm2VlConfig):
        width = architecture.hidden_size
        graphs[VISION_GRAPH_FILE] = build_vision_tower(architecture, checkpoint, target, width)
    return graphs


def graph_for(
    architecture: Architecture,
    checkpoint: Checkpoint,
    target: Target,
    code_ids: Sequence[int],
    max_tokens: int,
) -> GraphBuilder:
    if isinstance(architecture, T5Config):
        # The other precisions keep their graph, and so the bits that stored results have.
        build = build_packed_t5 if target.precision == "w8a8" else build_t5
        return build(architecture, checkpoint, target)
    images = isinstance(architecture, Lfm2VlConfig)
    return build_decoder(architecture.read(checkpoint), target, code_ids, max_tokens, images=images)


def write_graphs(
    graphs: Mapping[str, GraphBuilder], folder: Path, name: str, on_progress: OnProgress
) -> dict[str, StoredFile]:
    size, free = sum(graph.weights.size for graph in graphs.values()), shutil.disk_usage(folder).free
    if size > free:
        raise ModelError(
            f"building {name} needs {size / 1e9:.1f} GB in {folder.parent}, which has {free / 1e9:.1f}"
        )
    stored, before = {}, 0

    def report(done: int) -> None:
        on_progress(Progress("build", name, before + done, size))

    for file_name, graph in graphs.items():
        (folder / file_name).write_bytes(graph.finish().SerializeToString(deterministic=True))
        stored[file_name], weights = _stored(folder / file_name), graph.weights
        with (folder / weights.name).open("wb") as file:
            stored[weights.name] = StoredFile(size=weights.size, sha256=weights.write(file, report))
        before += weights.size
    return stored


def _read_layout(recipe: Recipe, tokenizer_file: Path) -> tuple[Sequence[int], int]:
    tokenizer = FileTokenizer(tokenizer_file)
    layout = recipe.layout(tokenizer)
    if isinstance(layout, LabelsLayout):
        return (), layout.max_prompt_tokens
    if isinstance(layout, NimbleLayout) and len(tokenizer.encode_template("<|im_start|>")) > 1:
        log.warning("this model does not know the nimble layout's ChatML markers, and will read them as text")
    return layout.code_ids, layout.max_prompt_tokens


def _stored(path: Path) -> StoredFile:
    return StoredFile(size=path.stat().st_size, sha256=sha256_of(path))
