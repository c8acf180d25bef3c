"""Follows a recipe: reads the checkpoint, merges its adapters, and writes a built model's files."""

import shutil
from collections.abc import Sequence
from pathlib import Path

from nimble_worker.decisions.errors import ModelError
from nimble_worker.decisions.scorer import Progress
from nimble_worker.graphs.builder import GraphBuilder, Target
from nimble_worker.graphs.checkpoint import Checkpoint, SafetensorsCheckpoint
from nimble_worker.graphs.decoder import build_decoder
from nimble_worker.graphs.families import Architecture, layout_of
from nimble_worker.graphs.lora import MergedCheckpoint
from nimble_worker.graphs.t5 import T5Config, build_t5
from nimble_worker.graphs.weights_file import WEIGHTS_FILE
from nimble_worker.layouts.nimble import NimbleLayout
from nimble_worker.logs import log
from nimble_worker.models.built import GRAPH_FILE, MANIFEST_FILE, TOKENIZER_FILE, Manifest, StoredFile
from nimble_worker.models.files import OnProgress, read_json_object, sha256_of
from nimble_worker.models.recipe import ADAPTER_CONFIG, Recipe
from nimble_worker.models.sources import FolderSource, require, weight_files
from nimble_worker.models.tokenizer import FileTokenizer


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
    graph = graph_for(recipe.architecture, checkpoint, target, code_ids, max_tokens)
    for merge in merges:
        merge.check_all_merged()
    weights = write_graph(graph, folder, recipe.name, on_progress)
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
        graph=_stored(folder / GRAPH_FILE),
        weights=weights,
        tokenizer=_stored(folder / TOKENIZER_FILE),
    )
    (folder / MANIFEST_FILE).write_text(manifest.model_dump_json(indent=2) + "\n", encoding="utf-8")


def graph_for(
    architecture: Architecture,
    checkpoint: Checkpoint,
    target: Target,
    code_ids: Sequence[int],
    max_tokens: int,
) -> GraphBuilder:
    if isinstance(architecture, T5Config):
        return build_t5(architecture, checkpoint, target)
    return build_decoder(architecture.read(checkpoint), target, code_ids, max_tokens)


def write_graph(graph: GraphBuilder, folder: Path, name: str, on_progress: OnProgress) -> StoredFile:
    size, free = graph.weights.size, shutil.disk_usage(folder).free
    if size > free:
        raise ModelError(
            f"building {name} needs {size / 1e9:.1f} GB in {folder.parent}, which has {free / 1e9:.1f}"
        )
    (folder / GRAPH_FILE).write_bytes(graph.finish().SerializeToString(deterministic=True))
    with (folder / WEIGHTS_FILE).open("wb") as file:
        digest = graph.weights.write(file, lambda done: on_progress(Progress("build", name, done, size)))
    return StoredFile(size=size, sha256=digest)


def _read_layout(recipe: Recipe, tokenizer_file: Path) -> tuple[Sequence[int], int]:
    tokenizer = FileTokenizer(tokenizer_file)
    layout = recipe.layout(tokenizer)
    if not isinstance(layout, NimbleLayout):
        return (), layout.max_prompt_tokens
    if len(tokenizer.encode_template("<|im_start|>")) > 1:
        log.warning("this model does not know the nimble layout's ChatML markers, and will read them as text")
    return layout.code_ids, layout.max_prompt_tokens


def _stored(path: Path) -> StoredFile:
    return StoredFile(size=path.stat().st_size, sha256=sha256_of(path))
