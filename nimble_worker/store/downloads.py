"""Downloads one file into the hub's cache, with progress, cancellation and errors of our own."""

import io
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from huggingface_hub import constants, errors, hf_hub_download
from huggingface_hub.file_download import repo_folder_name
from huggingface_hub.utils import WeakFileLock, tqdm  # type: ignore[attr-defined]
from huggingface_hub.utils._xet import abort_xet_session

from nimble_worker.checkpoints.files import OnProgress
from nimble_worker.core.errors import DownloadError, ModelAccessError, ModelError, ModelNotFoundError
from nimble_worker.core.scorer import Progress

# Xet can only be stopped for the whole process, which must not end another load's download.
_one_at_a_time = threading.Lock()


class UnexplainedNotFoundError(ModelNotFoundError):
    """A mirror's bare 404, which does not say whether the file or the whole repository is absent."""


def download(
    repository: str, name: str, revision: str, cache_dir: Path | None, on_progress: OnProgress, *, again: bool
) -> Path | None:
    """None if the repository has no such file. An exception from `on_progress` stops the transfer."""
    cancellations: list[BaseException] = []

    def report(done: int, total: int) -> None:
        try:
            on_progress(Progress("download", name, done, total))
        except BaseException as error:
            # Xet reports from a thread of its own, where an exception ends only the reports.
            cancellations.append(error)
            abort_xet_session()  # type: ignore[no-untyped-call]
            raise

    try:
        with _one_at_a_time:
            return Path(
                hf_hub_download(
                    repository,
                    name,
                    revision=revision,
                    cache_dir=cache_dir,
                    force_download=again,
                    tqdm_class=_reporting_bar(report),
                )
            )
    except errors.RemoteEntryNotFoundError:
        return None
    except Exception as error:  # the hub's own, its HTTP client's, and the file system's
        raise _translated(error, repository, name, revision) from error
    finally:
        delete_partial_files(repository, cache_dir)
        if cancellations:
            raise cancellations[0] from None


def delete_partial_files(repository: str, cache_dir: Path | None) -> None:
    """A killed download leaves `<etag>.<attempt>.incomplete`, which the hub neither resumes nor deletes."""
    cache = Path(cache_dir or constants.HF_HUB_CACHE)
    folder = repo_folder_name(repo_id=repository, repo_type="model")
    for partial in (cache / folder / "blobs").glob("*.incomplete"):
        lock = cache / ".locks" / folder / f"{partial.name.rsplit('.', 2)[0]}.lock"
        # A running download holds the lock, and a cache may be read-only.
        with suppress(OSError), WeakFileLock(lock, timeout=0.2):
            partial.unlink()


def _translated(error: Exception, repository: str, name: str, revision: str) -> ModelError:
    is_wrapper = isinstance(error, errors.LocalEntryNotFoundError | ValueError)
    cause = error.__cause__ if is_wrapper and error.__cause__ else error
    failed = f"{name} of {repository} is not in the cache and could not be downloaded"
    if isinstance(error, errors.HFValidationError):
        return ModelNotFoundError(f"{repository} is neither a folder nor a repository's name: {error}")
    if not isinstance(cause, errors.HfHubHTTPError):
        reason = str(cause).partition("\n")[0] or type(cause).__name__
        return DownloadError(f"{failed} from {_host(constants.ENDPOINT)}: {reason}")
    response, status = cause.response, cause.response.status_code
    has_token = response.request.headers.get("Authorization", "").startswith("Bearer")
    reason = (cause.server_message or response.reason_phrase).partition("\n")[0]
    sent = "with a token" if has_token else "without a token"
    answer = f"({_host(str(response.url))} answered {status} to a request {sent}: {reason})"
    if isinstance(cause, errors.RevisionNotFoundError):
        return ModelNotFoundError(f"{repository} has no revision {revision} {answer}")
    if isinstance(cause, errors.GatedRepoError):
        remedy = "the token's account needs access to it" if has_token else "set HF_TOKEN"
        return ModelAccessError(f"{repository} is gated; {remedy} {answer}")
    if status == 401 and has_token:
        return ModelAccessError(f"the token was rejected for {repository} {answer}")
    if status == 401 or isinstance(cause, errors.RepositoryNotFoundError):
        hint = "" if has_token else "; if it is private, set HF_TOKEN"
        return ModelNotFoundError(f"{repository} is neither a folder nor on Hugging Face{hint} {answer}")
    if status == 403:
        return ModelAccessError(f"{repository} is not a folder, and its {name} was refused {answer}")
    if status == 404:
        return UnexplainedNotFoundError(
            f"{repository} is not a folder, and its {name} was not found {answer}"
        )
    return DownloadError(f"{failed} {answer}")


def _host(url: str) -> str:
    """The rest of a URL can hold a password or a signature."""
    return urlsplit(url).netloc.rpartition("@")[2]


def _reporting_bar(report: Callable[[int, int], None]) -> Any:
    """The hub reports progress only to a tqdm class. This one draws nothing."""

    class Bar(tqdm):
        def __init__(self, *args: Any, **options: Any) -> None:
            super().__init__(*args, **{**options, "name": None, "file": io.StringIO(), "disable": True})  # type: ignore[no-untyped-call]
            self._done = int(options.get("initial") or 0)

        def update(self, n: float | None = 1) -> None:
            self._done += int(n or 0)
            report(self._done, int(self.total or 0))

        def update_transfer(self, _: int) -> None:
            """Without this, Xet counts bytes received on a second bar. They only show that it is alive."""
            self.update(0)

        def set_transfer_postfix_str(self, *args: Any, **options: Any) -> None:
            pass

    return Bar
