"""Which model a desired state asks for, and how Paddler is told that it cannot be had."""

import re
from dataclasses import dataclass
from urllib.parse import unquote

from nimble_worker.core.errors import (
    CorruptModelError,
    DownloadError,
    ModelAccessError,
    ModelNotFoundError,
    NimbleError,
)
from nimble_worker.paddler.desired_state import (
    HuggingFaceModel,
    LocalModel,
    ModelReference,
    UrlModel,
)
from nimble_worker.paddler.outgoing import Issue, ModelIssue, ModelIssueKind, SlotIssue

_CHAT_BALANCER = (
    "This balancer's model is a .gguf file, so it serves chat agents. Paddler sends any request "
    "to any agent with a free slot, so nimble-worker offers none here. Run a second balancer "
    "for classification, and point this worker at it."
)
_NO_URLS = (
    "nimble-worker cannot load a model from a URL. Name a Hugging Face repository, or a folder on the agent."
)


@dataclass(frozen=True)
class ModelChoice:
    """A built-in name, a Hugging Face repository or a folder, as `--model` takes it."""

    name: str
    revision: str | None = None

    def __str__(self) -> str:
        return f"{self.name}@{self.revision}" if self.revision else self.name


@dataclass(frozen=True)
class Refusal:
    """A desired model that this agent must not, or cannot, serve."""

    model_path: str
    reason: str

    @property
    def issues(self) -> tuple[Issue, ...]:
        return _issues("ModelCannotBeLoaded", self.model_path, self.reason)


def choose(reference: ModelReference) -> ModelChoice | Refusal | None:
    """Interpret a desired state's `model`; `None` if it names none."""
    match reference:
        case HuggingFaceModel(file=file):
            if _is_gguf(file.filename):
                return Refusal(f"{file.repo_id}/{file.filename}", _CHAT_BALANCER)
            # Paddler demands a revision, so "main" is how an operator names none. That leaves
            # a built-in model at the revision whose hashes its card knows.
            return ModelChoice(file.repo_id, None if file.revision == "main" else file.revision)
        case LocalModel(path=path):
            return Refusal(path, _CHAT_BALANCER) if _is_gguf(path) else ModelChoice(path)
        case UrlModel(location=location):
            # Credentials and signed queries stay out of statuses and logs.
            url = re.sub(r"//[^/]*@", "//", re.split(r"[?#]", location.url)[0])
            return Refusal(url, _CHAT_BALANCER if _is_gguf(unquote(url)) else _NO_URLS)
    return None


def issues_of_failure(choice: ModelChoice, error: NimbleError) -> tuple[Issue, ...]:
    kind: ModelIssueKind = "ModelCannotBeLoaded"
    match error:
        case ModelNotFoundError() if re.fullmatch(r"\w[\w.-]*/[\w.-]+", choice.name):
            kind = "HuggingFaceModelDoesNotExist"
        case ModelNotFoundError():
            kind = "ModelFileDoesNotExist"
        case ModelAccessError():
            kind = "HuggingFacePermissions"
        case DownloadError():
            kind = "DownloadInterrupted"
        case CorruptModelError():
            kind = "ModelCacheIsCorrupted"
    return _issues(kind, str(choice), str(error))


def _issues(kind: ModelIssueKind, model_path: str, reason: str) -> tuple[Issue, ...]:
    return ModelIssue(kind=kind, model_path=model_path), SlotIssue(error=reason)


def _is_gguf(name: str) -> bool:
    return name.lower().endswith(".gguf")
