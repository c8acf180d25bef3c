"""Getting a model ready without loading it, and judging whether there is room to."""

from collections import Counter
from pathlib import Path

from onnx import ModelProto

from nimble_worker.checkpoints.files import OnProgress, before_loading
from nimble_worker.checkpoints.tensors import RandomCheckpoint
from nimble_worker.core.settings import ModelSettings
from nimble_worker.engine.devices import Device, choose_device
from nimble_worker.engine.memory import memory_free
from nimble_worker.graph.builder import GraphBuilder
from nimble_worker.graph.inspection import read_graph
from nimble_worker.store.built import MANIFEST_FILE, read_manifest
from nimble_worker.store.bundle import BUNDLE_GRAPH_FILE
from nimble_worker.store.recipe import recipe_for
from nimble_worker.store.resolve import finished_folder, target_for
from nimble_worker.worker.router import ModelPool
from nimble_worker.worker.startup import find_tasks

# For the largest job's activations, in each lane. An estimate; CUDA's is Nimble's in the dry run.
_WORKING_BYTES = {"cpu": 2 * 10**9, "cuda": 3 * 10**9}


def prepare(settings: ModelSettings, on_progress: OnProgress, pool: ModelPool | None = None) -> bool:
    """Download, build and check the models. True if those that `pool` lacks fit in the memory that is free.

    It then keeps the others until they are used again.
    """
    with before_loading():
        by_key = {found.model.key: found for found in find_tasks(settings, on_progress).by_name.values()}
    needed = Counter[Device]()
    for key in by_key.keys() - (pool.loaded if pool else ()):
        found = by_key[key]
        needed[found.device] += _with_working_memory(
            _size_of(found.model.spec.path.parent), settings, found.device
        )
    if pool:
        pool.wanted = by_key.keys()
    return all(size <= memory_free(device) for device, size in needed.items())


def precision_of(settings: ModelSettings) -> str:
    """What `auto` comes to on this machine. A finished model has no choice, and keeps `auto`."""
    if settings.precision != "auto" or finished_folder(settings):
        return settings.precision
    return target_for(recipe_for(settings), settings, choose_device(settings.device).kind).precision


def memory_needed(settings: ModelSettings, device: Device) -> int:
    """An estimate in bytes, which downloads no weights."""
    return _with_working_memory(built_size(settings, device), settings, device)


def built_size(settings: ModelSettings, device: Device) -> int:
    """The bytes that the built model takes, on disk and on the device."""
    if folder := finished_folder(settings):
        return _size_of(folder)
    return sum(graph.weights.size for graph in _graphs_without_weights(settings, device).values())


def graphs_of(settings: ModelSettings, device: Device) -> tuple[list[ModelProto], bool]:
    """A model's graphs, and whether someone else built them. No weights are downloaded or read."""
    folder = finished_folder(settings)
    if folder is None:
        return [graph.finish() for graph in _graphs_without_weights(settings, device).values()], False
    if not (folder / MANIFEST_FILE).is_file():
        return [read_graph(folder / BUNDLE_GRAPH_FILE)], True
    return [
        read_graph(folder / name) for name in read_manifest(folder).files if name.endswith(".onnx")
    ], False


def _graphs_without_weights(settings: ModelSettings, device: Device) -> dict[str, GraphBuilder]:
    """Tensors get their places without being read, so any checkpoint of these shapes will do."""
    recipe = recipe_for(settings)
    target = target_for(recipe, settings, device.kind)
    return recipe.family.graphs(RandomCheckpoint(), target, range(2), 1024)


def _with_working_memory(weights: int, settings: ModelSettings, device: Device) -> int:
    return weights + settings.lanes * _WORKING_BYTES[device.kind]


def _size_of(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
