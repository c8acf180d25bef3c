"""Every error the package raises, grouped by what the caller can do about it.

NimbleError
├── InvalidJobError         change the job
│   ├── InvalidJsonError
│   ├── PromptTooLongError
│   └── QuarantinedError
├── ScoringError            this job failed on the device
│   └── OverdueError
├── DeadlineError           send it again
├── UnavailableError        send it again
│   ├── OverloadedError
│   ├── FilesChangedError
│   └── SharedHangError
├── FingerprintMismatchError  pin another fingerprint, or start a worker that has this one
├── SettingsError           change a flag, a variable or a file
├── DeviceError             repair the machine, or ask for another device
└── ModelError              name another model, or repair its files
    ├── ModelNotFoundError
    ├── ModelAccessError
    ├── DownloadError
    ├── BuildError          make room, and try again
    ├── CorruptModelError
    └── HungError           start a new process
"""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

Location = Sequence[str | int]

_LONGEST_KEY_SHOWN = 48
_PATH_STEP = re.compile(r'\[(\d{1,9})\]|\[("(?:[ !#-[\]-\x7f]|\\["\\bfnrt]|\\u[0-9a-f]{4})*")\]|([^.\[]+)')


class NimbleError(Exception):
    """An error with a stable `code`, that says whether sending the job again could help."""

    code = "internal_error"
    retryable = False

    def to_document(self) -> dict[str, Any]:
        return {"error": {"code": self.code, "message": str(self), "retryable": self.retryable}}


class InvalidJobError(NimbleError, ValueError):
    """The job breaks a rule. `field` is the path to the part at fault."""

    code = "invalid_job"

    def __init__(self, location: Location, reason: str) -> None:
        super().__init__(location, reason)
        self.location = tuple(location)
        self.reason = reason

    @property
    def field(self) -> str:
        return "".join(map(_path_step, self.location)).removeprefix(".") or "job"

    def __str__(self) -> str:
        return f"{self.field}: {self.reason}"

    def to_document(self) -> dict[str, Any]:
        return {"error": {**super().to_document()["error"], "field": self.field}}


class InvalidJsonError(InvalidJobError):
    code = "invalid_json"


class PromptTooLongError(InvalidJobError):
    code = "prompt_too_long"


class QuarantinedError(InvalidJobError):
    """Worker after worker died while it had this job, so it is kept from the others for a while."""

    code = "job_quarantined"


class ScoringError(NimbleError):
    code = "scoring_failed"

    def __init__(self, message: str, *, retryable: bool = False) -> None:
        super().__init__(message)
        self.retryable = retryable


class OverdueError(ScoringError):
    """This job's own run took far too long, or hung. Its code is its parent's, which older clients know."""

    def __init__(self, message: str) -> None:
        super().__init__(message, retryable=True)

    def to_document(self) -> dict[str, Any]:
        return {"error": {**super().to_document()["error"], "overdue": True}}


class DeadlineError(NimbleError):
    code = "deadline_exceeded"
    retryable = True


class UnavailableError(NimbleError):
    code = "unavailable"
    retryable = True


class OverloadedError(UnavailableError):
    code = "overloaded"


class FilesChangedError(UnavailableError):
    """A model's file is no longer the one that was hashed. The model must be loaded again."""


class SharedHangError(UnavailableError):
    """A run that held this job and others hung, and any of them may be the cause."""

    def to_document(self) -> dict[str, Any]:
        return {"error": {**super().to_document()["error"], "in_hung_run": True}}


class FingerprintMismatchError(NimbleError):
    code = "fingerprint_mismatch"

    @classmethod
    def between(cls, pinned: str, found: str) -> "FingerprintMismatchError":
        return cls(f"the job pins the fingerprint {pinned[:16]}; the worker that it reached has {found}")


class SettingsError(NimbleError, ValueError):
    code = "invalid_settings"


class DeviceError(NimbleError):
    code = "device_unavailable"


class ModelError(NimbleError):
    code = "model_unavailable"


class ModelNotFoundError(ModelError):
    code = "model_not_found"


class ModelAccessError(ModelError):
    code = "model_access_denied"


class DownloadError(ModelError):
    code = "download_failed"
    retryable = True


class BuildError(ModelError):
    """The build could not be written, as on a full disk."""

    retryable = True


class CorruptModelError(ModelError):
    code = "model_corrupt"


class HungError(ModelError):
    """A thread is stuck, and still has whatever memory it took."""


def error_from(document: Mapping[str, Any]) -> NimbleError:
    """The reverse of `to_document`, from what is under its "error": the same class with the same words."""
    code, message = document["code"], document["message"]
    if isinstance(field := document.get("field"), str):
        kinds = (InvalidJsonError, PromptTooLongError, QuarantinedError)
        of_job = {kind.code: kind for kind in kinds}.get(code, InvalidJobError)
        steps = [] if field == "job" else _PATH_STEP.findall(field)
        location = [name or (int(index) if index else json.loads(quoted)) for index, quoted, name in steps]
        return of_job(tuple(location), message.removeprefix(f"{field}: "))
    retryable = document.get("retryable") is True
    if code == ScoringError.code:
        return ScoringError(message, retryable=retryable)
    others = (DeadlineError, UnavailableError, OverloadedError, FingerprintMismatchError, DeviceError)
    if known := {kind.code: kind for kind in others}.get(code):
        return known(message)
    error = ModelError(message) if code.startswith("model_") else NimbleError(message)
    error.code, error.retryable = code, retryable
    return error


def drop_frames(error: BaseException) -> None:
    """For an error that has been dealt with. Its frames hold the job in cycles, until a rare collection."""
    error.__traceback__ = error.__context__ = error.__cause__ = None


def _path_step(step: str | int) -> str:
    """Keys are the caller's text: clipped and escaped, so that a message is safe to print."""
    if isinstance(step, int):
        return f"[{step}]"
    if len(step) > _LONGEST_KEY_SHOWN:
        step = step[:_LONGEST_KEY_SHOWN] + "..."
    return f".{step}" if step.isidentifier() else f"[{json.dumps(step)}]"
