"""A repository on Hugging Face, read at one commit, through the hub's own cache."""

import re
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from huggingface_hub import is_offline_mode, try_to_load_from_cache

from nimble_worker.checkpoints.files import OnProgress, sha256_of
from nimble_worker.core.errors import CorruptModelError, ModelNotFoundError
from nimble_worker.core.logs import log
from nimble_worker.store.cards import Pin
from nimble_worker.store.downloads import UnexplainedNotFoundError, delete_partial_files, download


@dataclass
class HubSource:
    """`anchor` is a file that the repository must have; fetching it resolves a branch to a commit.

    A branch stays at the commit in the cache unless `refresh` is set, so that a restart needs
    no network and cannot change the answers.
    """

    pin: Pin
    anchor: str
    cache_dir: Path | None
    on_progress: OnProgress
    refresh: bool = False
    _verified: set[str] = field(default_factory=set, init=False)

    @property
    def label(self) -> str:
        return self.pin.repository

    def identity(self) -> str:
        return f"{self.pin.repository}@{self._commit}"

    def find(self, *names: str, required: bool = False) -> Path | None:
        names = tuple(name for name in names if name in self.pin.sha256) or names
        cached = {name: self._cached(name, self._commit) for name in names}
        path = next((Path(found) for found in cached.values() if isinstance(found, str)), None)
        for name, found in cached.items():
            # The cache answers None when it does not know, and a marker for a file known to be absent.
            if path is not None or found is not None:
                continue
            is_pinned = name in self.pin.sha256 or name in self.pin.probable_sha256
            if is_offline_mode() and not required and not is_pinned:
                log.warning("offline, an uncached file counts as absent", repository=self.label, file=name)
                continue
            try:
                path = self._download(name, self._commit)
            except UnexplainedNotFoundError:
                if is_pinned or name == self.anchor:
                    raise
        for name in set(names) - self._verified:
            if path is not None and path.match(name):
                self._verify(path, name)
        return path

    @cached_property
    def _commit(self) -> str:
        delete_partial_files(self.label, self.cache_dir)  # here, as every use of a source begins with this
        if re.fullmatch("[0-9a-f]{40}", self.pin.revision):
            return self.pin.revision
        cached = None if self.refresh else self._cached(self.anchor, self.pin.revision)
        path = Path(cached) if isinstance(cached, str) else self._download(self.anchor, self.pin.revision)
        if path is None:
            hint = "; a LoRA is named with --adapter" if self.anchor == "config.json" else ""
            raise ModelNotFoundError(f"{self.label} has no {self.anchor}{hint}")
        return path.parent.name

    def _cached(self, name: str, revision: str) -> object:
        return try_to_load_from_cache(self.pin.repository, name, cache_dir=self.cache_dir, revision=revision)

    def _verify(self, path: Path, name: str) -> None:
        if (expected := self.pin.sha256.get(name)) and sha256_of(path, self.on_progress) != expected:
            log.warning("a file has the wrong hash; downloading it again", repository=self.label, file=name)
            self._download(name, self._commit, again=True)
            if (found := sha256_of(path, self.on_progress)) != expected:
                raise CorruptModelError(f"{name} of {self.label} has the SHA-256 {found}, not {expected}")
        if (probable := self.pin.probable_sha256.get(name)) and sha256_of(path) != probable:
            log.warning(
                "a file is not the one this release was tested with", repository=self.label, file=name
            )
        self._verified.add(name)

    def _download(self, name: str, revision: str, *, again: bool = False) -> Path | None:
        return download(self.label, name, revision, self.cache_dir, self.on_progress, again=again)
