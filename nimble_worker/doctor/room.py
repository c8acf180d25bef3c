"""Is there room for the model, in memory and in the cache? No weights are downloaded."""

import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from huggingface_hub import constants
from huggingface_hub.file_download import repo_folder_name

from nimble_worker.core.settings import ModelSettings
from nimble_worker.doctor.findings import Finding, fault, gigabytes, ok, warning
from nimble_worker.engine.devices import Device
from nimble_worker.engine.memory import memory_free
from nimble_worker.store.built import MANIFEST_FILE
from nimble_worker.store.cache import built_folder
from nimble_worker.store.cards import DEFAULT_MODEL
from nimble_worker.store.hub import HubSource
from nimble_worker.store.recipe import recipe_for
from nimble_worker.store.resolve import finished_folder, target_for
from nimble_worker.worker.preparation import built_size, memory_needed, precision_of

_MOVE_THE_CACHE = "name another folder with --cache-dir, or bring a model made by `pull --output`"


def check_memory(settings: ModelSettings, device: Device) -> Finding:
    needed, free = memory_needed(settings, device), memory_free(device)
    where = " on the GPU" * (device.kind == "cuda")
    detail = f"{_name(settings)} needs about {gigabytes(needed)}{where}, and {gigabytes(free)} are free"
    if needed <= free:
        return ok("memory", detail)
    remedies = ["free some (a running worker holds its model)"]
    remedies += ["use fewer --lanes"] * (settings.lanes > 1)
    remedies += ["use --precision int8"] * (precision_of(settings) not in ("int8", "w8a8"))
    repair = f"{', '.join(remedies)}, or choose a smaller model"
    if built_size(settings, device) <= free:
        return warning("memory", f"{detail}: the weights fit, but the largest job may not", repair)
    return fault("memory", detail, repair)


def check_cache(settings: ModelSettings, device: Device) -> Finding:
    needs = list(_space_needed(settings, device))
    if not needs:
        return ok("cache", f"{_name(settings)} is built, and needs no more space")
    by_disk: dict[int, tuple[Path, int]] = {}
    for folder, size in needs:
        existing = next(path for path in (folder, *folder.absolute().parents) if os.path.lexists(path))
        if not existing.is_dir() or not os.access(existing, os.W_OK | os.X_OK):
            detail = f"{_name(settings)} is not built yet, and {existing} is not a folder that can be written"
            return fault("cache", detail, f"make it writable, {_MOVE_THE_CACHE}")
        first, earlier = by_disk.get(disk := existing.stat().st_dev, (existing, 0))
        by_disk[disk] = first, earlier + size
    spaces = [(folder, size, shutil.disk_usage(folder).free) for folder, size in by_disk.values()]
    parts = [
        f"about {gigabytes(size)} in {at}, which has {gigabytes(free)} free" for at, size, free in spaces
    ]
    detail = f"{_name(settings)} is not built yet, and needs {', and '.join(parts)}"
    if any(size > free for _, size, free in spaces):
        return fault("cache", detail, f"free some space, {_MOVE_THE_CACHE}")
    return ok("cache", detail)


def _space_needed(settings: ModelSettings, device: Device) -> Iterator[tuple[Path, int]]:
    if finished_folder(settings):
        return
    recipe = recipe_for(settings)
    folder = built_folder(recipe, target_for(recipe, settings, device.kind), settings.cache_dir)
    if os.path.isfile(folder / MANIFEST_FILE):  # noqa: PTH113 (Path's own raises if it may not look)
        return
    yield folder.parent, built_size(settings, device)
    if isinstance(source := recipe.files.weights, HubSource):
        hub = Path(source.cache_dir or constants.HF_HUB_CACHE)
        blobs = hub / repo_folder_name(repo_id=source.pin.repository, repo_type="model") / "blobs"
        # A checkpoint has 16 bits a weight, or more.
        download = built_size(settings.model_copy(update={"precision": "fp16"}), device)
        missing = download - sum(blob.stat().st_size for blob in blobs.glob("*"))
        if missing > 0:
            yield hub, missing


def _name(settings: ModelSettings) -> str:
    return settings.model or DEFAULT_MODEL
