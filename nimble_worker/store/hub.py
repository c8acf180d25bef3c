"""A repository on Hugging Face, read at one commit, through the hub's own cache."""

import io
import re
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache
from huggingface_hub.utils import tqdm  # type: ignore[attr-defined]

from nimble_worker.checkpoints.files import OnProgress, sha256_of
from nimble_worker.core.errors import (
    CorruptModelError,
    DownloadError,
    ModelAccessError,
    ModelError,
    ModelNotFoundError,
)
from nimble_worker.core.logs import log
from nimble_worker.core.scorer import Progress
from nimble_worker.store.cards import Pin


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

    def find(self, *names: str) -> Path | None:
        names = tuple(name for name in names if name in self.pin.sha256) or names
        cached = {name: self._cached(name, self._commit) for name in names}
        path = next((Path(found) for found in cached.values() if isinstance(found, str)), None)
        for name, found in cached.items():
            # The cache answers None when it does not know, and a marker for a file known to be absent.
            if path is None and found is None:
                path = self._download(name, self._commit)
        if path is not None and path.name not in self._verified:
            self._verify(path)
        return path

    @cached_property
    def _commit(self) -> str:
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

    def _verify(self, path: Path) -> None:
        name = path.name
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
        try:
            return Path(
                hf_hub_download(
                    self.pin.repository,
                    name,
                    revision=revision,
                    cache_dir=self.cache_dir,
                    force_download=again,
                    tqdm_class=_reporting_bar(name, self.on_progress),
                )
            )
        except errors.RemoteEntryNotFoundError:
            return None
        except Exception as error:  # the hub's own, its HTTP client's, and the file system's
            raise _translated(error, self.label, name, revision) from error


def _translated(error: Exception, repository: str, name: str, revision: str) -> ModelError:
    cause = (
        error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__ else error
    )
    status = getattr(getattr(cause, "response", None), "status_code", None)
    if isinstance(cause, errors.RevisionNotFoundError):
        return ModelNotFoundError(f"{repository} has no revision {revision}")
    if isinstance(cause, errors.GatedRepoError) or status == 403:
        return ModelAccessError(
            f"{repository} is not a folder, and Hugging Face refused its {name}; if it is gated, set HF_TOKEN"
        )
    if isinstance(cause, errors.RepositoryNotFoundError | errors.HFValidationError) or status in (401, 404):
        return ModelNotFoundError(
            f"{repository} is neither a folder nor on Hugging Face; if it is private, set HF_TOKEN"
        )
    reason = str(cause).partition("\n")[0] or type(cause).__name__
    return DownloadError(f"{name} of {repository} is not in the cache and could not be downloaded: {reason}")


def _reporting_bar(name: str, on_progress: OnProgress) -> Any:
    """The hub reports progress only to a tqdm class. This one draws nothing."""

    class Bar(tqdm):
        def __init__(self, *args: Any, **options: Any) -> None:
            super().__init__(*args, **{**options, "name": None, "file": io.StringIO(), "disable": True})  # type: ignore[no-untyped-call]
            self._done = int(options.get("initial") or 0)

        def update(self, n: float | None = 1) -> None:
            self._done += int(n or 0)
            on_progress(Progress("download", name, self._done, int(self.total or 0)))

    return Bar
