"""The local store of built models. A model appears in it whole, by one rename, or not at all."""

import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import filelock
import platformdirs

from nimble_worker.checkpoints.files import OnProgress, ignore_progress
from nimble_worker.core.errors import BuildError, DownloadError, ModelError
from nimble_worker.core.logs import log
from nimble_worker.core.text_files import user_path
from nimble_worker.graph.builder import Target
from nimble_worker.store.build import build_model
from nimble_worker.store.built import CONTRACT_FILE, MANIFEST_FILE, Manifest, check_files, read_manifest
from nimble_worker.store.recipe import Recipe

# Builds that were begun and not finished. Each is logged once, however often an agent tries it.
_unfinished: set[Path] = set()


def cache_root(cache_dir: str | None) -> Path:
    return user_path(cache_dir) if cache_dir else platformdirs.user_cache_path("nimble-worker")


def built_folder(recipe: Recipe, target: Target, cache_dir: str | None) -> Path:
    name = re.sub(r"[^\w.+-]", "-", recipe.name)[-64:]
    return cache_root(cache_dir) / "built" / f"{name}-{target.device}-{target.precision}-{recipe.key(target)}"


def cached_build(
    recipe: Recipe, target: Target, cache_dir: str | None, on_progress: OnProgress
) -> tuple[Path, Manifest]:
    folder = built_folder(recipe, target, cache_dir)
    # A warm cache is only read, so it may be mounted read-only.
    if manifest := _usable(folder, recipe, is_quiet=folder in _unfinished):
        return folder, manifest
    with writing(folder), _lock(folder):
        if not (manifest := _usable(folder, recipe, is_quiet=True)):
            if folder not in _unfinished:
                log.info("building the model; later starts reuse it", model=recipe.name, folder=str(folder))
            _unfinished.add(folder)
            shutil.rmtree(folder, ignore_errors=True)
            with draft_folder(folder.with_name(folder.name + ".partial")) as draft:
                build_model(recipe, target, draft, on_progress)
                draft.rename(folder)
            manifest = read_manifest(folder).stamped(folder)
    _unfinished.discard(folder)
    return folder, manifest


def _usable(folder: Path, recipe: Recipe, *, is_quiet: bool) -> Manifest | None:
    if not (folder / MANIFEST_FILE).is_file():
        return None
    try:
        manifest = check_files(folder, ignore_progress)
    except (ModelError, OSError) as error:
        if not is_quiet:
            log.warning("the cached model is damaged", reason=str(error))
        return None
    return manifest if manifest.model_type or _has_the_same_contract(folder, manifest, recipe) else None


def _has_the_same_contract(folder: Path, manifest: Manifest, recipe: Recipe) -> bool:
    """The first release built some checkpoints that are now refused, and gave others a wrong prompt."""
    try:
        return recipe.contract_bytes == ((folder / CONTRACT_FILE).read_bytes() if manifest.contract else None)
    except DownloadError as error:
        log.warning("the cached model's contract could not be checked", reason=str(error))
        return True


@contextmanager
def draft_folder(folder: Path) -> Iterator[Path]:
    """An empty folder that is gone afterwards. One left by a killed build is cleared first."""
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def _lock(folder: Path) -> Iterator[None]:
    folder.parent.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(folder.with_name(folder.name + ".lock"))
    try:
        lock.acquire(blocking=False)
    except filelock.Timeout:
        log.info("waiting for another process that is building the same model")
        lock.acquire()
    try:
        yield
    finally:
        lock.release()


@contextmanager
def writing(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise BuildError(f"cannot build the model in {folder}: {error}") from error
