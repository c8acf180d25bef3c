"""Getting a model ready without loading it, and judging whether there is room to."""

from pathlib import Path

import psutil

from nimble_worker.decisions.errors import ModelAccessError
from nimble_worker.engine.cuda_driver import gpu_memory_in_use
from nimble_worker.engine.devices import Device, choose_device
from nimble_worker.graphs.checkpoint import RandomCheckpoint
from nimble_worker.models.build import graphs_for
from nimble_worker.models.files import OnProgress
from nimble_worker.models.recipe import recipe_for
from nimble_worker.models.resolve import device_wanted, finished_folder, open_model, target_for
from nimble_worker.settings import ModelSettings

# For the largest job's activations, in each lane. An estimate; CUDA's is Nimble's in the dry run.
_WORKING_BYTES = {"cpu": 2 * 10**9, "cuda": 3 * 10**9}
# For each version of the interface: the limit, the usage, and the part of it that can be reclaimed.
_CGROUP_FILES = (
    ("memory.max", "memory.current", "inactive_file"),
    ("memory/memory.limit_in_bytes", "memory/memory.usage_in_bytes", "total_inactive_file"),
)


def prepare(settings: ModelSettings, on_progress: OnProgress) -> bool:
    """Download, build and check the model. True if it should fit in the memory that is free now."""
    try:
        device = choose_device(device_wanted(settings))
        folder = open_model(settings, device.kind, on_progress).graph_path.parent
        return _with_working_memory(_size_of(folder), settings, device) <= memory_free(device)
    except OSError as error:
        raise ModelAccessError(f"cannot read the model: {error}") from error


def memory_needed(settings: ModelSettings, device: Device) -> int:
    """An estimate in bytes, which downloads no weights."""
    return _with_working_memory(built_size(settings, device), settings, device)


def built_size(settings: ModelSettings, device: Device) -> int:
    """The bytes that the built model takes, on disk and on the device."""
    if folder := finished_folder(settings):
        return _size_of(folder)
    recipe = recipe_for(settings)
    target = target_for(recipe, settings, device.kind)
    # Tensors get their places without being read, so any checkpoint of these shapes will do.
    graphs = graphs_for(recipe.architecture, RandomCheckpoint(), target, range(2), 1024)
    return sum(graph.weights.size for graph in graphs.values())


def memory_free(device: Device, cgroup: Path = Path("/sys/fs/cgroup")) -> int:
    """In bytes. In a container, its own limit counts as well as the machine's."""
    if device.kind == "cuda":
        return device.memory_bytes - gpu_memory_in_use()
    free: int = psutil.virtual_memory().available
    for limit, usage, reclaimable in _CGROUP_FILES:
        try:
            statistics = (cgroup / limit).with_name("memory.stat").read_text()
            counts = dict(line.split() for line in statistics.splitlines())
            used = int((cgroup / usage).read_text()) - int(counts.get(reclaimable, 0))
            free = min(free, max(0, int((cgroup / limit).read_text()) - used))
        except (OSError, ValueError):  # the other version of the interface, or "max"
            continue
    return free


def _with_working_memory(weights: int, settings: ModelSettings, device: Device) -> int:
    return weights + settings.lanes * _WORKING_BYTES[device.kind]


def _size_of(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
