"""An operator's file, merged into a balancer's desired state and checked in that release's dialect."""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from difflib import get_close_matches
from typing import Any

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from nimble_worker.core.errors import InvalidJobError, SettingsError
from nimble_worker.core.strict_json import parse_json
from nimble_worker.fleet.operations.survey import state_faults
from nimble_worker.paddler.desired_state import BalancerDesiredState, HuggingFaceModel, LocalModel, UrlModel
from nimble_worker.paddler.dialect import V3_0, V3_1, V4, Dialect, dialect_of

_PARAMETERS = "inference_parameters"
_REFERENCES = ("model", "multimodal_projection")
_MODEL_KINDS: dict[str, type[BaseModel]] = {
    "HuggingFace": HuggingFaceModel,
    "LocalToAgent": LocalModel,
    "Url": UrlModel,
}
_MODEL_FORMS = (
    'must be "None", {"LocalToAgent": "/path"}, or '
    '{"HuggingFace": {"repo_id": "owner/name", "revision": "main", "filename": "config.json"}}'
)


@dataclass(frozen=True)
class Change:
    """`old` and `new` are JSON text."""

    field: str
    old: str
    new: str


def read_state(text: str, source: str) -> dict[str, Any]:
    try:
        document = parse_json(text)
    except InvalidJobError as error:
        raise SettingsError(f"{source}: {error}" if error.location else f"{source} {error.reason}") from None
    if not isinstance(document, dict):
        raise SettingsError(f'{source} must hold a JSON object, such as {{"model": "None"}}')
    return document


def model_reference(name: str) -> dict[str, Any]:
    """How a state names a folder, or a repository with any @revision."""
    if found := re.fullmatch(r"(\w[\w.-]*/\w[\w.-]*)(?:@(.+))?", name):
        return {
            "HuggingFace": {"filename": "config.json", "repo_id": found[1], "revision": found[2] or "main"}
        }
    return {"LocalToAgent": name}


def merged_state(
    current: Mapping[str, Any], given: Mapping[str, Any], release: str, source: str
) -> dict[str, Any]:
    """The whole state to store. Raises SettingsError, naming every field at fault."""
    state = {**current, **given}
    if isinstance(given.get(_PARAMETERS), dict):
        state[_PARAMETERS] = {**current.get(_PARAMETERS, {}), **given[_PARAMETERS]}
    if faults := list(_faults(state, current, dialect_of(release))) or state_faults(state):
        listed = "".join(f"\n  {fault}" for fault in faults)
        raise SettingsError(f"{source} was not applied to this balancer, Paddler {release}:{listed}")
    return state


def changes_between(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[Change]:
    before, after = _flat(old), _flat(new)
    return [
        Change(field, *(json.dumps(value, ensure_ascii=False) for value in (before.get(field), after[field])))
        for field in sorted(after)
        if before.get(field) != after[field]
    ]


def _flat(state: Mapping[str, Any]) -> dict[str, Any]:
    fields = dict(state)
    return {f"{_PARAMETERS}.{key}": value for key, value in fields.pop(_PARAMETERS, {}).items()} | fields


def _faults(state: Mapping[str, Any], current: Mapping[str, Any], dialect: Dialect) -> Iterator[str]:
    for field in _REFERENCES:
        yield from _reference_faults(field, state.get(field))
    shape = BalancerDesiredState[dialect.parameters]  # type: ignore[name-defined]
    known = _flat(current)
    for fault in _validate(shape, {**state, **dict.fromkeys(_REFERENCES, "None")}):
        field = _path(*fault["loc"])
        if fault["type"] != "extra_forbidden":
            yield f"{field}: {_reason(fault)}"
        # A field that the balancer itself has is one that a later release added.
        elif field not in known:
            yield f"{field}: {_unknown(field, known)}"


def _reference_faults(field: str, reference: object) -> Iterator[str]:
    """Checked apart, since a union reports a fault for each of its alternatives."""
    if isinstance(reference, dict) and (kind := _MODEL_KINDS.get(next(iter(reference), ""))):
        for fault in _validate(kind, reference):
            yield f"{_path(field, *fault['loc'])}: {_reason(fault)}"
        yield from _blank_faults(reference, field)
    elif reference != "None":
        yield f"{field}: {_MODEL_FORMS}"


def _blank_faults(value: object, *path: str) -> Iterator[str]:
    if isinstance(value, dict):
        for key, inner in value.items():
            yield from _blank_faults(inner, *path, key)
    elif isinstance(value, str) and not value.strip():
        yield f"{_path(*path)}: is blank"


def _validate(shape: type[BaseModel], value: object) -> list[ErrorDetails]:
    try:
        shape.model_validate(value)
    except ValidationError as error:
        return error.errors(include_url=False, include_input=False)
    return []


def _reason(fault: ErrorDetails) -> str:
    plain = {
        "model_type": "must be an object",
        "missing": "is missing",
        "extra_forbidden": "is not a field here",
    }
    return plain.get(fault["type"]) or fault["msg"].replace("Input should", "must", 1)


def _unknown(field: str, known: Mapping[str, Any]) -> str:
    name = field.removeprefix(f"{_PARAMETERS}.")
    if f"{_PARAMETERS}.{name}" in known:
        return f"belongs under {_PARAMETERS}"
    if others := [other.name for other in (V3_0, V3_1, V4) if name in other.parameters.model_fields]:
        return f"belongs to Paddler {' and '.join(others)}, not to this release"
    names = [_PARAMETERS, *(key.removeprefix(f"{_PARAMETERS}.") for key in known)]
    return "is not a field" + "".join(
        f"; did you mean {close}?" for close in get_close_matches(name, names, n=1)
    )


def _path(*steps: str | int) -> str:
    return InvalidJobError(steps, "").field
