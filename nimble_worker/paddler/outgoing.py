"""Frames to the balancer.

These must be exact: Paddler drops a frame that it cannot parse, and tells the agent nothing.
"""

import json
from collections.abc import Mapping
from typing import Literal

from nimble_worker.paddler.dialect import Dialect
from nimble_worker.paddler.wire import I32, U32, U64, WireModel

# Paddler's Python client reads at most 1 MiB a message, and escaping can double a token.
TOKEN_CHARACTERS = 256 * 1024

Application = Literal["Fresh", "Applied", "AttemptedAndRetrying", "AttemptedAndNotAppliable"]
ModelIssueKind = Literal[
    "HuggingFaceModelDoesNotExist",
    "HuggingFacePermissions",
    "ModelCannotBeLoaded",
    "ModelFileDoesNotExist",
    "DownloadInterrupted",
    "ModelCacheIsCorrupted",
]
_ISSUES_NEW_IN_4 = {"DownloadInterrupted", "ModelCacheIsCorrupted"}


class ModelIssue(WireModel):
    kind: ModelIssueKind
    model_path: str


class SlotIssue(WireModel):
    """`SlotCannotStart`, the one issue that can carry a reason in words."""

    error: str
    slot_index: U32 = 0


Issue = ModelIssue | SlotIssue


class Status(WireModel):
    """An agent's status, less its `version` and the fields that never change here."""

    desired_slots_total: I32 = 0
    download_current: U64 = 0
    download_filename: str | None = None
    download_total: U64 = 0
    issues: tuple[Issue, ...] = ()
    model_path: str | None = None
    slots_processing: I32 = 0
    slots_total: I32 = 0
    state_application_status: Application = "Fresh"


class Usage(WireModel):
    prompt_tokens: U64
    cached_prompt_tokens: U64 = 0
    input_image_tokens: U64 = 0
    input_audio_tokens: U64 = 0
    content_tokens: U64 = 0
    reasoning_tokens: U64 = 0
    tool_call_tokens: U64 = 0
    undeterminable_tokens: U64 = 0


def register(dialect: Dialect, name: str | None, status: Status) -> str:
    return _notification({"RegisterAgent": {"name": name, **_snapshot(dialect, status, 0)}})


def update_status(dialect: Dialect, status: Status, version: int) -> str:
    return _notification({"UpdateAgentStatus": _snapshot(dialect, status, version)})


def deregister() -> str:
    return _notification("DeregisterAgent")


def token(dialect: Dialect, request_id: str, text: str) -> str:
    variant = "Token" if dialect.major == 3 else "ContentToken"
    return _response(request_id, {"GeneratedToken": {variant: text}})


def document(dialect: Dialect, request_id: str, text: str, prompt_tokens: int) -> list[str]:
    """A whole reply to a prompt: its text as tokens, then the terminal frame."""
    done: object = "Done"
    if dialect.major == 4:
        done = {"Done": {"usage": Usage(prompt_tokens=prompt_tokens).model_dump()}}
    tokens = [
        token(dialect, request_id, text[start : start + TOKEN_CHARACTERS])
        for start in range(0, len(text), TOKEN_CHARACTERS)
    ]
    return [*tokens, _response(request_id, {"GeneratedToken": done})]


def embedding_error(request_id: str, reason: str) -> str:
    return _response(request_id, {"Embedding": {"Error": reason}})


def model_metadata(request_id: str, metadata: Mapping[str, str] | None) -> str:
    payload = None if metadata is None else {"metadata": dict(metadata)}
    return _response(request_id, {"ModelMetadata": payload})


def no_chat_template(request_id: str) -> str:
    return _response(request_id, {"ChatTemplateOverride": None})


def _snapshot(dialect: Dialect, status: Status, version: int) -> dict[str, object]:
    fields = status.model_dump(exclude={"issues"}) | {
        "issues": [_issue(dialect, issue) for issue in status.issues],
        "uses_chat_template_override": False,
        "version": version,
    }
    if dialect.major == 4:
        busy = status.download_filename is not None
        fields["download_indeterminate"] = busy and status.download_total == 0
    return {"slot_aggregated_status_snapshot": fields}


def _issue(dialect: Dialect, issue: Issue) -> dict[str, object]:
    if isinstance(issue, SlotIssue):
        return {"SlotCannotStart": issue.model_dump()}
    too_new = dialect.major == 3 and issue.kind in _ISSUES_NEW_IN_4
    return {"ModelCannotBeLoaded" if too_new else issue.kind: {"model_path": issue.model_path}}


def _notification(notification: object) -> str:
    return _encode({"Notification": notification})


def _response(request_id: str, response: object) -> str:
    return _encode({"Response": {"request_id": request_id, "response": response}})


def _encode(frame: object) -> str:
    text = json.dumps(frame, separators=(",", ":"), ensure_ascii=False)
    # A path that is not UTF-8 reaches Python with lone surrogates, which Paddler refuses.
    return text if text.isascii() else text.encode(errors="replace").decode()
