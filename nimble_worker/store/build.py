"""Follows a recipe: reads the checkpoint, merges its adapters, and writes a built model's files."""

import hashlib
import shutil
from collections.abc import Mapping
from pathlib import Path

from nimble_worker.checkpoints.files import OnProgress, read_json_object, sha256_of
from nimble_worker.checkpoints.lora import MergedCheckpoint
from nimble_worker.checkpoints.sources import FolderSource, require, weight_files
from nimble_worker.checkpoints.tensors import Checkpoint, SafetensorsCheckpoint
from nimble_worker.core.errors import BuildError
from nimble_worker.core.scorer import Progress
from nimble_worker.families.family import GRAPH_FILE, VISION_GRAPH_FILE, VISION_WEIGHTS_FILE
from nimble_worker.graph.builder import GraphBuilder, Target
from nimble_worker.graph.weights_file import WEIGHTS_FILE
from nimble_worker.prompts.plan import Embedder
from nimble_worker.store.built import (
    CONTRACT_FILE,
    TOKENIZER_FILE,
    Manifest,
    StoredFile,
    open_tokenizer,
    write_manifest,
)
from nimble_worker.store.recipe import ADAPTER_CONFIG, Recipe


def build_model(recipe: Recipe, target: Target, folder: Path, on_progress: OnProgress) -> None:
    # The small files come first, so that a fault in them costs no long download.
    files, description = recipe.files, recipe.description
    family = recipe.family.described_as(description)
    if source := recipe.tokenizer_file():
        (folder / TOKENIZER_FILE).write_bytes(source.read_bytes() if isinstance(source, Path) else source)
    layout = family.layout(description, open_tokenizer(source))
    temperature = recipe.temperature()
    adapters = [
        (
            SafetensorsCheckpoint([require(a, "adapter_model.safetensors")]),
            read_json_object(require(a, ADAPTER_CONFIG)),
        )
        for a in files.adapters
    ]
    checkpoint: Checkpoint = SafetensorsCheckpoint(weight_files(files.weights))
    merges = []
    for factors, config in adapters:
        checkpoint = MergedCheckpoint(checkpoint, factors, config)
        merges.append(checkpoint)
    graphs = family.graphs(checkpoint, target, layout.code_ids, description.max_prompt_tokens)
    for merge in merges:
        merge.check_all_merged()
    stored = write_graphs(graphs, folder, recipe.name, on_progress)
    if recipe.contract_bytes:
        (folder / CONTRACT_FILE).write_bytes(recipe.contract_bytes)
        stored[CONTRACT_FILE] = StoredFile.of(folder / CONTRACT_FILE)
    manifest = Manifest(
        name=recipe.name,
        sources=[
            source.folder.name if isinstance(source, FolderSource) else source.identity()
            for source in files.sources
        ],
        model_type=family.model_type,
        layout=description.layout,
        device=target.device,
        precision=target.precision,
        tunings=list(target.tunings),
        temperature=temperature,
        max_prompt_tokens=description.max_prompt_tokens,
        graph=stored[GRAPH_FILE],
        weights=stored[WEIGHTS_FILE],
        tokenizer=StoredFile.of(folder / TOKENIZER_FILE) if source else None,
        contract=stored.get(CONTRACT_FILE),
        vision_graph=stored.get(VISION_GRAPH_FILE),
        vision_weights=stored.get(VISION_WEIGHTS_FILE),
        checkpoint_sha256=_checkpoint_digest(recipe, folder) if isinstance(layout, Embedder) else None,
    )
    write_manifest(folder, manifest)


def write_graphs(
    graphs: Mapping[str, GraphBuilder], folder: Path, name: str, on_progress: OnProgress
) -> dict[str, StoredFile]:
    size, free = sum(graph.weights.size for graph in graphs.values()), shutil.disk_usage(folder).free
    if size > free:
        raise BuildError(
            f"building {name} needs {size / 1e9:.1f} GB in {folder.parent}, which has {free / 1e9:.1f}"
        )
    stored, before = {}, 0

    def report(done: int) -> None:
        on_progress(Progress("build", name, before + done, size))

    for file_name, graph in graphs.items():
        (folder / file_name).write_bytes(graph.finish().SerializeToString(deterministic=True))
        stored[file_name], weights = StoredFile.of(folder / file_name), graph.weights
        with (folder / weights.name).open("wb") as file:
            stored[weights.name] = StoredFile(size=weights.size, sha256=weights.write(file, report))
        before += weights.size
    return stored


def _checkpoint_digest(recipe: Recipe, built: Path) -> str:
    """A repository's small files are named by its commit, and a card does not download them."""
    weights, adapters = recipe.files.weights, recipe.files.adapters
    paths = [*weight_files(weights), *(require(each, "adapter_model.safetensors") for each in adapters)]
    paths += [built / TOKENIZER_FILE, built / CONTRACT_FILE]
    if isinstance(weights, FolderSource):
        paths += [weights.folder / "config.json", *sorted(weights.folder.glob("[0-9]_*/config.json"))]
    return hashlib.sha256("".join(sha256_of(path) for path in paths if path.exists()).encode()).hexdigest()
